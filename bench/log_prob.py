"""`log_prob` in float32: each point under its own law, and every point under every law."""

from collections.abc import Iterator

import torch
from torch.distributions import Independent, Normal
from torch.nn.functional import normalize

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 1.0
    for dim in (8, 64, 512):
        yield _paired(4096, dim, window)
    yield _pairwise(2000 if quick else 20000, 100, 384, window)


def _laws(count: int, dim: int) -> tv.VonMisesFisher:
    loc = normalize(torch.randn(count, dim), dim=-1)
    return tv.VonMisesFisher(loc, 1000 * torch.rand(count), validate_args=False)


def _paired(batch: int, dim: int, window: float) -> Result:
    law = _laws(batch, dim)
    x, normal = law.sample(), Independent(Normal(law.loc, 1 + torch.rand(batch, dim), False), 1)
    functions = {"torch-vmf": lambda: law.log_prob(x), "Normal": lambda: normal.log_prob(x)}
    return Result("paired log_prob", f"batch={batch} d={dim}", median_seconds(functions, window))


def _pairwise(points: int, count: int, dim: int, window: float) -> Result:
    law = _laws(count, dim)
    x, loc = law.sample((points // count,)).flatten(0, 1), law.loc
    functions = {"torch-vmf": lambda: law.log_prob(x[:, None]), "product": lambda: x @ loc.T}
    case = f"{points} x {count} x {dim}"
    return Result("pairwise log_prob", case, median_seconds(functions, window))
