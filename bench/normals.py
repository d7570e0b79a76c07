"""Test the fused kernel's normal generator on 10^9 values, through the tangents that it makes.

Around the first axis, a sample's other n coordinates are n normal values over their length. So each
statistic below has an exact mean. The result is its distance from that, in standard errors.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from tqdm import trange

import torch_vmf as tv

DIM, ROWS = 256, 4096
N = DIM - 1
# The kernel fills tiles of 8 rows in blocks of 256. Values 4 rows apart share a radius, and those
# 1 to 3 coordinates apart or 4 rows apart share a counter.
COORDINATE_LAGS, ROW_LAGS = (1, 2, 3, 4, 16, 128), (1, 2, 4, 8, 256, 2048)
SIGMAS, BINS = (1, 2, 3, 4, 4.5, 5), 240
LIMIT = 4.5  # Of the 80 results, one passes this with probability 0.0005.


def tangents(dtype: torch.dtype) -> Tensor:
    """One call's unit tangents, scaled to a variance of 1."""
    x = tv.SphericalUniform(DIM, dtype=dtype).sample((ROWS,))[:, 1:].double()
    return x * (N / x.square().sum(1, keepdim=True)).sqrt()


def row_means(z: Tensor, previous: Tensor) -> dict[str, Tensor]:
    """Statistics of mean zero: for each row, or each pair of rows, independently."""
    found = {}
    for label, (a, b), within in [
        ("values", (z, previous), 0),
        ("squares", (z * z - 1, previous * previous - 1), -2 / (N + 2)),
    ]:
        for lag in COORDINATE_LAGS:
            found[f"{label}, {lag} coordinates apart"] = (a[:, lag:] * a[:, :-lag]).mean(1) - within
        for lag in ROW_LAGS:
            found[f"{label}, {lag} rows apart"] = (a[lag:] * a[:-lag]).mean(1)
        found[f"{label}, successive calls"] = (a * b).mean(1)
    return found | {"mean": z.mean(1)}


def scores(draw: Callable[[], Tensor], values: int) -> dict[str, float]:
    sums, counts = defaultdict(lambda: np.zeros(2)), np.zeros(BINS)
    previous, largest = draw(), 0.0
    for _ in trange(math.ceil(values / (ROWS * N)), leave=False):
        z = draw()
        for name, means in row_means(z, previous).items():
            sums[name] += means.sum().item(), means.square().sum().item()
        counts += z.clamp(-5.99, 5.99).histc(BINS, -6, 6).numpy()
        previous, largest = z, max(largest, z.abs().max().item())

    found = {name: total / math.sqrt(squares) for name, (total, squares) in sums.items()}
    edges = np.linspace(-6, 6, BINS + 1)
    edges[[0, -1]] = -np.inf, np.inf
    half = (N - 1) / 2
    expected = counts.sum() * np.diff(stats.beta.cdf((1 + edges / math.sqrt(N)) / 2, half, half))
    for sigma in SIGMAS:
        for side, tail in [
            ("above", edges[:-1] > sigma - 1e-9),
            ("below", edges[1:] < 1e-9 - sigma),
        ]:
            seen, mean = counts[tail].sum(), expected[tail].sum()
            found[f"count {side} {sigma} sigma"] = 2 * (math.sqrt(seen) - math.sqrt(mean))
    full = expected > 20
    misfit = ((counts - expected)[full] ** 2 / expected[full]).sum()
    # Rows have unit length, so the counts vary a little less than independent ones would.
    found["histogram"] = max(0.0, stats.norm.isf(stats.chi2.sf(misfit, full.sum() - 1)))
    print(f"{counts.sum():.3g} values, the largest {largest:.2f}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.normals", description=__doc__)
    parser.add_argument("--values", type=float, default=1e9, help="for each dtype")
    values = int(parser.parse_args().values)
    torch.manual_seed(0)
    worst = 0.0
    for dtype in (torch.float32, torch.float64):  # Half precision rounds the float32 stream.
        print(dtype)
        for name, score in scores(lambda dtype=dtype: tangents(dtype), values).items():
            print(f"  {name:<36}{score:6.2f}")
            worst = np.maximum(worst, abs(score))
    print(f"The worst is {worst:.2f} standard errors from its mean; the limit is {LIMIT}.")
    raise SystemExit(not worst < LIMIT)


if __name__ == "__main__":
    main()
