"""Chart the error of `log_prob` against mpmath, over dimension and concentration, beside SciPy."""

import argparse
import itertools
from pathlib import Path

import mpmath as mp
import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor
from tqdm import tqdm

import torch_vmf as tv

DIMS = (2, 3, 8, 32, 128, 512, 2048, 8192, 32768)
KAPPAS = (0, 1e-8, 1e-4, 1e-2, 1, 10, 100, 1e3, 1e4, 1e6, 1e8, 1e10, 1e12)
DTYPES = ("float64", "float32", "bfloat16", "float16")
POINTS = 4


def exact_log_peak(dim: int, kappa: float) -> mp.mpf:
    """The log-density at the mode, from the integral over the angle."""
    root = dim - 1 + mp.hypot(dim - 1, 2 * kappa)
    centre = mp.atan2(mp.sqrt(2 * (dim - 1) / root), 2 * kappa / root)
    width = (kappa * mp.cos(centre) + dim - 1) ** -0.5

    def log_mass(angle: mp.mpf) -> mp.mpf:
        return -2 * kappa * mp.sin(angle / 2) ** 2 + (dim - 2) * mp.log(abs(mp.sin(angle)))

    cuts = sorted({min(max(centre + n * width, 0), +mp.pi) for n in (-20, -8, -3, 0, 3, 8, 20)})
    integral = mp.quad(lambda angle: mp.exp(log_mass(angle) - log_mass(centre)), cuts)
    half = mp.mpf(dim - 1) / 2
    return -log_mass(centre) - mp.log(2 * integral * mp.pi**half / mp.gamma(half))


def exact_versine(first: Tensor, second: Tensor) -> mp.mpf:
    x, y = first.tolist(), second.tolist()
    return 1 - mp.fdot(x, y) / mp.sqrt(mp.fdot(x, x) * mp.fdot(y, y))


def errors(dim: int, kappa: float) -> dict[str, float]:
    """The worst error at some samples, over 1 + |log_prob|, with the inputs taken as exact."""
    kappa, direction = float(np.float32(kappa)), torch.randn(dim, dtype=torch.float64)
    peak, found = exact_log_peak(dim, kappa), {}
    for name in DTYPES:
        loc = (direction / direction.norm()).to(getattr(torch, name))
        law = tv.VonMisesFisher(loc, kappa)
        x = law.sample((POINTS,))
        exact = [peak - kappa * exact_versine(point, loc) for point in x]
        values = {name: law.log_prob(x).tolist()}
        if name == "float64":
            values["SciPy"] = scipy_log_prob(x.numpy(), loc.numpy(), kappa)
        for candidate, numbers in values.items():
            misses = [abs(a - b) / (1 + abs(b)) for a, b in zip(numbers, exact, strict=True)]
            found[candidate] = np.max(np.array(misses, dtype=float))
    return found


@np.errstate(all="ignore")
def scipy_log_prob(x: np.ndarray, loc: np.ndarray, kappa: float) -> list[float]:
    if kappa == 0:  # SciPy refuses it.
        return [np.nan] * len(x)
    return stats.vonmises_fisher.logpdf(x, loc, kappa).tolist()


def save_chart(grids: dict[str, np.ndarray], dims: tuple, kappas: tuple, path: Path) -> None:
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    panels = figure.subplots(1, len(grids), sharey=True)
    colours = colormaps["viridis"].with_extremes(bad="crimson")
    for panel, (name, grid) in zip(panels, grids.items(), strict=True):
        image = panel.imshow(
            grid.T + 1e-20, colours, LogNorm(1e-16, 1e-2), origin="lower", aspect="auto"
        )
        panel.set_xticks(range(len(dims)), dims, rotation=90)
        panel.set(title=name, xlabel="dimension")
    panels[0].set_yticks(range(len(kappas)), [f"{kappa:g}" for kappa in kappas])
    panels[0].set_ylabel("concentration")
    figure.colorbar(image, ax=panels, label="error / (1 + |log_prob|)\nred: no finite result")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a coarse grid")
    parser.add_argument("--output", type=Path, default="bench_output/accuracy.png")
    args = parser.parse_args()
    dims, kappas = (DIMS[::5], KAPPAS[::6]) if args.quick else (DIMS, KAPPAS)

    torch.manual_seed(0)
    with mp.workdps(40):
        cells = [errors(*cell) for cell in tqdm(list(itertools.product(dims, kappas)))]
    grids = {
        name: np.reshape([cell[name] for cell in cells], (len(dims), -1))
        for name in (*DTYPES, "SciPy")
    }
    for name, grid in grids.items():
        finite = np.isfinite(grid)
        print(f"{name:>9}: worst {grid[finite].max():.1e}, finite in {finite.sum()} of {grid.size}")
    save_chart(grids, dims, kappas, args.output)


if __name__ == "__main__":
    main()
