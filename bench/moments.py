"""The mean and the variance of a large batch in float32, beside one pass or a quantile."""

from collections.abc import Iterator
from functools import partial

import torch

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    for rows, dim in [(1000, 64)] if quick else [(10**6, 3), (10**5, 64), (10**4, 768)]:
        loc = tv.SphericalUniform(dim).sample((rows,))
        law = tv.VonMisesFisher(loc, 10 * dim * torch.rand(rows))
        calls = {name: partial(getattr, law, name) for name in ("mean", "variance")}
        seconds = median_seconds(calls | {"loc * 2": partial(loc.mul, 2)}, 0.02 if quick else 0.5)
        yield Result("moments", f"{rows:,} x {dim}", seconds)

    rows = 1000 if quick else 50_000
    loc, k, mass = tv.SphericalUniform(16).sample((rows,)), 100 * torch.rand(rows), torch.rand(rows)
    calls = {"Watson.mean": partial(getattr, tv.Watson(loc, k), "mean")}
    seconds = median_seconds(calls | {"loc * 2": partial(loc.mul, 2)}, 0.02 if quick else 0.25)
    yield Result("moments of axes", f"{rows:,} x 16", seconds)

    for dim in (16,) if quick else (3, 16, 768):
        angle = tv.VonMisesFisher.from_direction(torch.ones(dim), k).angle
        calls = {name: partial(getattr, angle, name) for name in ("mean", "variance")}
        calls["icdf"] = partial(angle.icdf, mass)
        seconds = median_seconds(calls, 0.02 if quick else 0.5)
        yield Result("moments of the angle", f"{rows:,} rows, d={dim}", seconds)
