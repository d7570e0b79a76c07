"""Tails, quantiles and draws of the angle, in float64, beside SciPy's incomplete beta function."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from scipy import special

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 0.25
    for dim in (32,) if quick else (3, 32, 768):
        a, cosine = (dim - 1) / 2, tv.dot_product_laws(dim, dtype=torch.float64).cosine
        loc = tv.SphericalUniform(dim, dtype=torch.float64).sample()
        for count in (10**4,) if quick else (10**4, 10**6):
            case = f"{count:,} values, d={dim}"
            t, mass = cosine.sample((count,)), torch.rand(count, dtype=torch.float64)
            each = tv.VonMisesFisher(loc, 10 * dim * torch.rand_like(mass))
            tail = partial(special.betainc, a, a, ((1 - t) / 2).numpy())
            quantile = partial(special.betaincinv, a, a, mass.numpy())
            pair = {"torch-vmf": partial(cosine.survival, t), "betainc": tail}
            yield Result("survival", case, median_seconds(pair, window))
            calls = {
                "torch-vmf": partial(cosine.icdf, mass),
                "a vMF in each row": partial(each.angle.icdf, mass),
                "betaincinv": quantile,
            }
            yield Result("icdf", case, median_seconds(calls, window))

        one = tv.VonMisesFisher(loc, 50.0)
        calls = {
            "survival": lambda one=one: one.angle.survival(0.5),
            "icdf": lambda one=one: one.angle.icdf(0.95),
            "log_prob": partial(one.log_prob, one.sample()),
        }
        yield Result("one value", f"d={dim}", median_seconds(calls, window))

    for dim, count in itertools.product((3, 8, 64), (256,) if quick else (256, 10**5)):
        one = tv.VonMisesFisher.from_direction(torch.ones(dim), 50.0)
        draws = {"angle.sample": one.angle.sample, "sample": one.sample}
        draws = {name: partial(draw, (count,)) for name, draw in draws.items()}
        yield Result("angle.sample", f"{count:,} draws, d={dim}", median_seconds(draws, window))

    for rows in (256,) if quick else (1, 256):
        matrices, k = 20 * torch.randn(rows, 3, 3), 50 + 100 * torch.rand(rows)
        for law in (
            tv.MatrixFisherSO3(matrices),
            tv.Bingham(matrices),
            tv.Kent(torch.eye(3), k, 20.0),
        ):
            calls = {
                "angle.icdf": partial(law.angle.icdf, 0.95),
                "1,000 samples": partial(law.sample, (1000,)),
            }
            case = f"{type(law).__name__}, batch {rows}"
            yield Result("error bound", case, median_seconds(calls, window))
