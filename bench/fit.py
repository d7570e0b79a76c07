"""Fitting one distribution, with its checks, beside sums over the rows and beside SciPy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from scipy import stats
from torch import Tensor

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
    x = _points(20_000 // scale, 128, torch.float32)
    labels = torch.randperm(len(x)) % (len(x) // 40)
    for work, call in ("fit by labels", _forward), ("fit by labels and backward", _backward):
        for validate in (True, False):
            methods = {
                "torch-vmf": partial(_by_labels, labels=labels, validate=validate),
                "index_add": partial(_by_hand, labels=labels, classes=len(x) // 40),
            }
            pair = {name: partial(call, method, x) for name, method in methods.items()}
            case = f"{len(x):,} x 128, {len(x) // 40} classes" + ", validated" * validate
            yield Result(work, case, median_seconds(pair, window / 4))


def _by_labels(x: Tensor, labels: Tensor, validate: bool) -> tuple[Tensor, Tensor]:
    law = tv.VonMisesFisher.fit(x, labels=labels, validate_args=validate)
    return law.loc, law.concentration


def _by_hand(x: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """In float32, with no checks."""
    sums = x.new_zeros(classes, x.shape[1]).index_add(0, labels, x)
    lengths = sums.norm(dim=-1)
    ratios = lengths / labels.bincount(minlength=classes)
    return sums / lengths[:, None], tv.special.inverse_bessel_ratio(x.shape[1], ratios)


def _forward(method: Callable, x: Tensor) -> object:
    return method(x)


def _backward(method: Callable, x: Tensor) -> object:
    loc, concentration = method(x := x.detach().requires_grad_())
    return torch.autograd.grad(loc.sum() + concentration.sum(), x)


def _points(rows: int, dim: int, dtype: torch.dtype) -> Tensor:
    loc = torch.full((dim,), dim**-0.5, dtype=dtype)
    return tv.VonMisesFisher(loc, 10.0 * dim).sample((rows,))
