"""Results as text, as a CSV file and as a plot."""

import csv
import os
import platform
import statistics
import tomllib
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy import stats

from .result import Result

Table = dict[str, dict[str, float]]  # case, then candidate


def tables(results: list[Result]) -> dict[tuple[str, str], Table]:
    """For each work and unit, the median over repeats."""
    repeats: dict = defaultdict(lambda: defaultdict(list))
    for result in results:
        repeats[result.work, result.unit][result.case].append(result.values)
    return {
        work: {
            case: {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for case, runs in cases.items()
        }
        for work, cases in repeats.items()
    }


def as_text(results: list[Result]) -> str:
    lines = []
    for (work, unit), table in tables(results).items():
        names = list(next(iter(table.values())))
        rows = [["", *names]]
        for case, values in table.items():
            peer = values[names[-1]]
            rows.append([case, *(f"{values[n]:.3g} ({values[n] / peer:.2f}x)" for n in names)])
        means = [stats.gmean([row[n] for row in table.values()]) for n in names]
        rows.append(
            ["geometric mean", *(f"{mean:.3g} ({mean / means[-1]:.2f}x)" for mean in means)]
        )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{work}, in {unit} (and over {names[-1]})"]
        lines += ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join(lines)


def save_csv(results: list[Result], path: Path) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    machine = {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "cores": os.cpu_count(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "torch-vmf": project["project"]["version"],  # The clone need not be installed.
        **{name: version(name) for name in ("torch", "numba", "numpy", "scipy")},
    }
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["work", "case", "candidate", "cost", "unit", *machine])
        for work, case, values, unit in results:
            for name, value in values.items():
                writer.writerow([work, case, name, f"{value:.4g}", unit, *machine.values()])


def save_plot(results: list[Result], path: Path) -> None:
    """Needs the sweep and the training step."""
    found = tables(results)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))

    sweep = found["sweep", "ns/element"]
    dims = [int(case.removeprefix("d=")) for case in sweep]
    for name in next(iter(sweep.values())):
        style = {"torch-vmf": {"lw": 3}, "torch.randn": {"c": "black", "ls": ":"}}.get(name, {})
        left.loglog(dims, [values[name] for values in sweep.values()], label=name, **style)
    left.set(title="Sampling in float64, one thread", xlabel="dimension", ylabel="ns per element")
    left.legend(ncols=2, fontsize="small")

    ratios: dict[str, dict[int, float]] = defaultdict(dict)
    for case, values in found["training step", "s"].items():
        batch, dim = (part.partition("=")[2] for part in case.split())
        ratios[f"batch of {batch}"][int(dim)] = values["torch-vmf"] / values["Normal"]
    for label, line in ratios.items():
        right.semilogx(line.keys(), line.values(), marker="o", label=label)
    right.axhline(1, c="black", ls=":")
    right.set(title="A training step in float32", xlabel="dimension", ylim=(0, None))
    right.set(ylabel="time over a Normal's")
    right.legend(fontsize="small")
    figure.savefig(path, dpi=110)
