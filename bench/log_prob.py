"""`log_prob` and the KL in float32, for paired rows and for all pairs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.distributions import Independent, Normal, kl_divergence
from torch.nn.functional import normalize

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 1.0
    for dim in (8, 64, 512):
        yield _paired(4096, dim, window)
    for rows in (256,) if quick else (256, 50_000):
        yield _with_backward(rows, 16, window)
    yield _pairwise(2000 if quick else 20000, 100, 384, window)
    for first, second in [(200, 200)] if quick else [(2000, 2000), (20000, 100)]:
        yield _divergences(first, second, 384, window)
    for dim in (300,) if quick else (64, 300, 768):
        yield _vocabulary(500 if quick else 50000, 32, dim, window)
    for batch, dim in [(16, 128)] if quick else [(256, 512), (512, 128)]:
        yield _classifier(batch, 10**4, dim, window)


def _laws(count: int, dim: int) -> tv.VonMisesFisher:
    loc = normalize(torch.randn(count, dim), dim=-1)
    return tv.VonMisesFisher(loc, 1000 * torch.rand(count), validate_args=False)


def _paired(batch: int, dim: int, window: float) -> Result:
    law = _laws(batch, dim)
    x, normal = law.sample(), Independent(Normal(law.loc, 1 + torch.rand(batch, dim), False), 1)
    functions = {"torch-vmf": lambda: law.log_prob(x), "Normal": lambda: normal.log_prob(x)}
    return Result("paired log_prob", f"batch={batch} d={dim}", median_seconds(functions, window))


def _with_backward(rows: int, dim: int, window: float) -> Result:
    given = _laws(rows, dim)
    x, leaves = given.sample(), [given.loc.requires_grad_(), given.concentration.requires_grad_()]

    def step(law: type) -> None:
        torch.autograd.grad(law(*leaves, False).log_prob(x).sum(), leaves)

    laws = tv.Watson, tv.PowerSpherical, tv.SphericalCauchy, tv.VonMisesFisher
    seconds = median_seconds({law.__name__: partial(step, law) for law in laws}, window / 2)
    return Result("log_prob and backward", f"batch={rows} d={dim}", seconds)


def _pairwise(points: int, count: int, dim: int, window: float) -> Result:
    law = _laws(count, dim)
    x, loc = law.sample((points // count,)).flatten(0, 1), law.loc
    functions = {"torch-vmf": lambda: law.log_prob(x[:, None]), "product": lambda: x @ loc.T}
    case = f"{points} x {count} x {dim}"
    return Result("pairwise log_prob", case, median_seconds(functions, window))


def _divergences(first: int, second: int, dim: int, window: float) -> Result:
    p, q = _laws(first, dim), _laws(second, dim)
    functions = {
        "torch-vmf": partial(kl_divergence, p[:, None], q),
        "product": partial(torch.mm, p.loc, q.loc.T),
    }
    return Result("pairwise KL", f"{first} x {second} x {dim}", median_seconds(functions, window))


def _vocabulary(words: int, count: int, dim: int, window: float) -> Result:
    """An output layer: every word under each of a few natural parameters."""
    x, natural = normalize(torch.randn(words, dim), dim=-1), torch.randn(count, dim)
    functions = {
        "torch-vmf": lambda: tv.VonMisesFisher.from_natural(natural, False).log_prob(x[:, None]),
        "product": lambda: x @ natural.T,
    }
    case = f"{words} x {count} x {dim}"
    return Result("pairwise log_prob, from_natural", case, median_seconds(functions, window))


def _classifier(batch: int, classes: int, dim: int, window: float) -> Result:
    """Forward and backward under bfloat16 autocast, with float32 parameters."""
    x, weight = normalize(torch.randn(batch, dim), dim=-1).bfloat16(), torch.randn(classes, dim)
    k, grad = 20 + torch.rand(classes), torch.randn(batch, classes)
    leaves = [tensor.requires_grad_() for tensor in (x, weight, k)]
    scores = {
        "torch-vmf": lambda: tv.VonMisesFisher.from_direction(weight, k).log_prob(x[:, None]),
        "product": lambda: (
            k * (x @ normalize(weight, dim=-1).T) + tv.special.log_normalizing_constant(dim, k)
        ),
    }
    step = lambda score: torch.autograd.grad(torch.autocast("cpu")(score)(), leaves, grad)
    functions = {name: partial(step, score) for name, score in scores.items()}
    case = f"{batch} x {classes} x {dim}"
    return Result("a classifier under autocast", case, median_seconds(functions, window))
