"""Fit round, oval and axial distributions to directions in three dimensions, and compare them.

Prints each fit's BIC, and draws the contours that hold 50%, 90% and 99% of its mass. Without a file
the directions are real too: the normals of a patch of hills, from the elevation model of the
Jacksboro fault that comes with Matplotlib.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from direction_files import read_directions
from matplotlib import cbook
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import normalize

import torch_vmf as tv
from torch_vmf.plot import sphere

PARAMETERS = {tv.VonMisesFisher: 3, tv.Kent: 5, tv.Bingham: 5}  # free ones, in three dimensions
METRES_PER_DEGREE = 111_200


def terrain_normals() -> Tensor:
    """Upward normals (east, north, up) in the north-east corner, at every fourth grid point."""
    terrain = cbook.get_sample_data("jacksboro_fault_dem.npz")
    north = METRES_PER_DEGREE * terrain["dy"]
    east = METRES_PER_DEGREE * terrain["dx"] * np.cos(np.radians(terrain["ymin"]))
    southward, eastward = np.gradient(terrain["elevation"].astype(float), north, east)
    normals = np.stack([-eastward, southward, np.ones_like(eastward)], -1)
    return normalize(torch.from_numpy(normals[:88:4, -100::4]).flatten(0, 1), dim=-1)


def log_density(fit: Distribution, x: Tensor, folded: bool) -> Tensor:
    """If `folded`, on a hemisphere: that of x and of -x together."""
    return torch.logaddexp(fit.log_prob(x), fit.log_prob(-x)) if folded else fit.log_prob(x)


def save_plot(x: Tensor, fits: dict[str, Distribution], folded: bool, path: Path) -> None:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    is_compact = (x @ tv.summarize(x).mean_direction).min() > 0.5  # A globe hides its far side.
    projection = "globe" if is_compact else "stereonet" if folded else "sky"
    for axes, (title, fit) in zip(figure.subplots(1, len(fits)), fits.items(), strict=True):
        sphere(fit, points=x, ax=axes, projection=projection, c="0.3").set_title(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        help="CSV, with the columns x, y, z or declination, inclination",
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the file's three components, or its declination and inclination in degrees",
    )
    parser.add_argument("--axes", action="store_true", help="x and -x are the same observation")
    parser.add_argument("--output", type=Path, default="contours.png")
    args = parser.parse_args(arguments)
    if args.columns and not 2 <= len(set(args.columns)) == len(args.columns) <= 3:
        parser.error("--columns takes two or three different names, after the file's")
    torch.manual_seed(0)
    try:
        x = terrain_normals() if args.file is None else read_directions(args.file, args.columns)
        if args.axes:  # The distributions of directions get the end that is nearer the centre.
            x = x * torch.where(x @ tv.summarize_axes(x).axis < 0, -1, 1)[:, None]
        fits = {kind: kind.fit(x) for kind in PARAMETERS}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"{len(x)} {'axes' if args.axes else 'directions'}. A smaller BIC is better.")
    titled = {}
    for kind, fit in fits.items():
        log_likelihood = log_density(fit, x, args.axes).sum()
        bic = PARAMETERS[kind] * math.log(len(x)) - 2 * log_likelihood
        print(f"  {kind.__name__:15} log-likelihood {log_likelihood:9.2f}   BIC {bic:9.2f}")
        titled[f"{kind.__name__}, BIC {bic:.1f}"] = fit
    save_plot(x, titled, args.axes, args.output)
    print(f"Saved the contours to {args.output}")


if __name__ == "__main__":
    main()
