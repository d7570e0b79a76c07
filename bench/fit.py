"""Fitting one distribution, with its checks, beside a sum over the rows and beside SciPy."""

from collections.abc import Iterator
from functools import partial

import torch
from scipy import stats

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    scale, window = (100, 0.02) if quick else (1, 1.0)
    for rows, dim in [(10**5, 384), (10**6, 32), (10**4, 4096)]:
        x = _points(rows // scale, dim, torch.float32)
        pair = {"torch-vmf": partial(tv.VonMisesFisher.fit, x), "x.sum(0)": partial(x.sum, 0)}
        yield Result("fit, float32", f"{len(x):,} x {dim}", median_seconds(pair, window))
    for rows, dim in [(10**6, 2), (10**6, 3), (10**5, 16)]:
        x = _points(rows // scale, dim, torch.float64).numpy()
        methods = {"torch-vmf": tv.VonMisesFisher.fit, "SciPy": stats.vonmises_fisher.fit}
        pair = {name: partial(method, x) for name, method in methods.items()}
        yield Result("fit, float64", f"{len(x):,} x {dim}", median_seconds(pair, window))
    x = tv.SphericalUniform(3).sample((10**6 // scale**2,))
    pair = {"torch-vmf": partial(tv.uniformity_test, x), "summarize": partial(tv.summarize, x)}
    yield Result("uniformity_test", f"{len(x):,} x 3", median_seconds(pair, window))


def _points(rows: int, dim: int, dtype: torch.dtype) -> torch.Tensor:
    loc = torch.full((dim,), dim**-0.5, dtype=dtype)
    return tv.VonMisesFisher(loc, 10.0 * dim).sample((rows,))
