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
from matplotlib.patches import Circle
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import normalize

import torch_vmf as tv

PARAMETERS = {tv.VonMisesFisher: 3, tv.Kent: 5, tv.Bingham: 5}  # free ones, in three dimensions
SHARES = torch.tensor([0.99, 0.9, 0.5], dtype=torch.float64)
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


def view_from(x: Tensor, folded: bool) -> Tensor:
    """A frame whose last column is the data's principal axis or mean direction."""
    pole = torch.linalg.eigh(x.T @ x).eigenvectors[:, -1] if folded else tv.Kent.fit(x).frame[:, 0]
    across = torch.linalg.svd(pole[None]).Vh[1]
    return torch.stack([across, torch.linalg.cross(pole, across), pole], -1)


def save_plot(
    x: Tensor, fits: dict[str, Distribution], frame: Tensor, folded: bool, path: Path
) -> None:
    """Lambert's equal-area view of the sphere, from above the data's centre."""
    local = x @ frame
    points = local[:, :2] * (2 / (1 + local[:, 2:]).clamp(min=1e-12)).sqrt()
    rim = math.sqrt(2) if folded else 2.0
    reach = min(rim, 1.5 * points.norm(dim=-1).max().item())
    steps = torch.linspace(-reach, reach, 200, dtype=x.dtype)
    plane = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    square = plane.square().sum(-1, keepdim=True).clamp(max=4)
    grid = normalize(torch.cat([plane * (1 - square / 4).sqrt(), 1 - square / 2], -1), dim=-1)

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for axes, (title, fit) in zip(figure.subplots(1, len(fits)), fits.items(), strict=True):
        levels = log_density(fit, fit.sample((20000,)), folded).quantile(1 - SHARES)
        heights = log_density(fit, grid @ frame.T, folded)
        axes.plot(*points.T, ".", color="0.55", markersize=3)
        heights = heights.masked_fill(square[..., 0] >= rim**2, math.nan)
        lines = axes.contour(steps, steps, heights, levels, colors="C0", linestyles="solid")
        axes.clabel(lines, fmt=dict(zip(lines.levels, map("{:.0%}".format, SHARES), strict=True)))
        axes.add_patch(Circle((0, 0), rim, fill=False))
        axes.set(
            title=title,
            aspect="equal",
            xticks=[],
            yticks=[],
            xlim=(-reach, reach),
            ylim=(-reach, reach),
        )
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
        frame = view_from(x, args.axes)
        if args.axes:  # The distributions of directions get the end that is nearer the centre.
            x = x * torch.where(x @ frame[:, 2:] < 0, -1, 1)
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
    save_plot(x, titled, frame, args.axes, args.output)
    print(f"Saved the contours to {args.output}")


if __name__ == "__main__":
    main()
