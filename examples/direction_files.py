"""A user's own table of directions. An unusable file raises a ValueError that says why."""

import csv
import re
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

SPELLINGS = {
    "dec": "declination",
    "decl": "declination",
    "inc": "inclination",
    "incl": "inclination",
}
LAYOUTS = ["x", "y", "z"], ["declination", "inclination"]
SUMMARIES = "total", "sum", "mean", "average"
HEADER = "a header in its first line, with x, y and z, or with declination and inclination"


def read_directions(path: Path, columns: list[str] | None = None) -> Tensor:
    """Unit vectors, from three columns of components or two of angles in degrees."""
    try:
        # With the header as a row, pandas neither renames repeats nor takes a column as the index.
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
            encoding_errors="replace",  # Numbers are the same in Windows' encodings.
        )
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a table ({error}). It needs {HEADER}, "
            "as many cells in every row, and UTF-8."
        ) from None
    table = table[table.fillna("").map(str.strip).ne("").any(axis=1)].reset_index(drop=True)
    if len(table) < 2:
        raise ValueError(f"{path} needs {HEADER}, and rows of data below it")
    header, rows = table.iloc[0].fillna("").tolist(), table.iloc[1:]
    chosen = choose_columns(header, columns, path)
    if len(short := rows.index[rows.isna().any(axis=1)]):
        raise ValueError(f"data row {short[0]} of {path} has fewer cells than the header")
    is_summary = rows.map(lambda cell: cell.strip().lower() in SUMMARIES).any(axis=1)
    if len(summaries := rows.index[is_summary]):
        raise ValueError(f"data row {summaries[0]} of {path} is a total or a mean: remove it")
    cells = rows[chosen].map(str.strip)

    def refuse(bad: pd.DataFrame, fault: str) -> None:
        for row, column in zip(*bad.to_numpy().nonzero(), strict=True):
            name, cell = header[chosen[column]], cells.iat[row, column]
            raise ValueError(f"data row {row + 1} of {path} has {cell!r} for {name!r}, {fault}")

    def matching(pattern: str) -> pd.DataFrame:
        return cells.apply(lambda column: column.str.fullmatch(pattern))

    plain = cells.replace({",": ".", "\N{MINUS SIGN}": "-"}, regex=True)
    numbers = plain.apply(pd.to_numeric, errors="coerce").astype(float)
    refuse(~numbers.abs().lt(float("inf")), "which is not a finite number")
    values = torch.tensor(numbers.to_numpy().copy())
    if len(chosen) == 2:
        limits = "but declinations lie from -360 to 360 degrees, and inclinations from -90 to 90"
        refuse(numbers.abs().gt([360, 90]), limits)
        bearing, dip = values.deg2rad().T
        return torch.stack([dip.cos() * bearing.sin(), dip.cos() * bearing.cos(), -dip.sin()], -1)

    # Components have any scale, so only the other cells can tell what 1,234 and -999 mean.
    grouped = matching(r"\D?[1-9]\d{0,2},\d{3}")
    if not (matching(".*,.*") & ~grouped).any(axis=None):
        refuse(grouped, "whose comma may mark decimals or thousands: save it without commas")
    nines = matching(r"\D?99+([.,](0*|9*))?")
    usual = numbers.mask(nines).abs().max(axis=None)
    refuse(nines & numbers.abs().gt(10 * usual), "which marks a missing value: remove the row")
    lengths = values.norm(dim=-1, keepdim=True)
    if len(zero := (lengths == 0).nonzero()):
        raise ValueError(f"data row {zero[0, 0] + 1} of {path} is zero, and has no direction")
    return values / lengths


def choose_columns(header: list[str], columns: list[str] | None, path: Path) -> list[int]:
    """The places of the columns that were asked for, or else of the only layout in the header."""
    names = [plain_name(name) for name in header]
    wanted = [[plain_name(name) for name in columns]] if columns else LAYOUTS
    layouts = [layout for layout in wanted if set(layout) <= set(names)]
    if not layouts:
        needs = f"the columns {columns}" if columns else f"{HEADER} (or pass --columns)"
        raise ValueError(f"{path} needs {needs}, in UTF-8. Its first line has {header}.")
    if len(layouts) > 1:
        raise ValueError(
            f"{path} has both x, y and z, and declination and inclination. Say which are the "
            "directions, with --columns x y z or --columns declination inclination."
        )
    for name in layouts[0]:
        if names.count(name) > 1:
            raise ValueError(
                f"{path} has {names.count(name)} columns for {name}: rename the others"
            )
    return [names.index(name) for name in layouts[0]]


def plain_name(name: str) -> str:
    """Without case, punctuation and a unit of degrees: "Dec. (deg)" is "declination"."""
    name = re.sub(r"[^\w\0]|_|deg(rees)?\W*$", "", name.lower())  # NUL stays, to fail UTF-16.
    return SPELLINGS.get(name, name)
