"""Losses on rotations, axes and ellipses against a simpler peer, and the normaliser of frames."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

import torch_vmf as tv

from .result import Result
from .step import CASES, direction_step
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 2.0
    natural = (10 * torch.randn(1024, 3, 3)).requires_grad_()
    matrix = (10 * torch.randn(1024, 4, 4)).requires_grad_()
    scalars = (10 * torch.rand(2, 1024)).requires_grad_()
    frame = tv.StiefelUniform(3, 3).sample((1024,)).requires_grad_()
    svd, eigh = (
        partial(_decompose, torch.linalg.svd, natural),
        partial(_decompose, torch.linalg.eigh, matrix),
    )
    for work, build, parameters, peer in [
        ("SO(3)", tv.MatrixFisherSO3, [natural], {"svd": svd}),
        ("Bingham", tv.Bingham, [matrix], {"eigh": eigh}),
        ("Kent", tv.Kent, [frame, *scalars.unbind()], {"svd": svd}),
    ]:
        loss = partial(_loss, build, parameters, build(*parameters).sample())
        seconds = median_seconds({"torch-vmf": loss, **peer}, window)
        yield Result(f"{work} loss, forward and back", "batch 1024", seconds)

    step = partial(_step, natural, tv.MatrixFisherSO3(natural).sample())
    seconds = median_seconds({"torch-vmf": step, "svd": svd}, window)
    yield Result("SO(3) step with rsample and entropy", "batch 1024", seconds)

    yield from _beside_vmf(window / 2)

    for batch, dim in CASES[:1] if quick else CASES:
        laws = {"torch-vmf": tv.Watson, "vMF": tv.VonMisesFisher}
        steps = {name: direction_step(law, batch, dim) for name, law in laws.items()}
        yield Result("Watson step", f"batch={batch} d={dim}", median_seconds(steps, window / 4))

    frame = tv.MatrixVonMisesFisher(torch.zeros(10, 3, dtype=torch.float64)).sample()
    for case, ratios in {"equal": (1, 1, 1), "1 : 0.5 : 0.1": (1, 0.5, 0.1)}.items():
        calls = {
            f"s = {size:.0e}": partial(_score, size * frame * torch.tensor(ratios), frame)
            for size in (1e6, 100)
        }
        yield Result("10 x 3 normaliser", f"singular values {case}", median_seconds(calls, window))


def _beside_vmf(window: float) -> Iterator[Result]:
    """SO(3) and Bingham, with validation off."""
    for batch in (20, 3000):
        natural = (10 * torch.randn(batch, 3, 3)).requires_grad_()
        step = partial(_step, natural, torch.randn(batch, 3, 3), False)
        calls = {"torch-vmf": step, "vMF": direction_step(tv.VonMisesFisher, batch, 3)}
        yield Result("SO(3) step", f"batch={batch}", median_seconds(calls, window))

    axes = tv.Bingham(torch.tensor([0.0, -4.0, -20.0]).diag(), False)
    vmf = tv.VonMisesFisher(torch.eye(3)[0], 20.0, False)
    for count in (1, 100_000):
        calls = {"torch-vmf": axes.sample, "vMF": vmf.sample}
        draws = {name: partial(call, (count,)) for name, call in calls.items()}
        yield Result("Bingham draws", f"n={count}", median_seconds(draws, window))

    for work, law, size in [("SO(3)", tv.MatrixFisherSO3, 3), ("Bingham", tv.Bingham, 4)]:
        laws = law(10 * torch.randn(64, size, size), False)
        grid = law(torch.zeros(size, size)).sample((36864, 1))
        calls = {"torch-vmf": partial(laws.log_prob, grid)}
        for dtype in ("float64", "float32"):
            left, right = (torch.randn(n, 9, dtype=getattr(torch, dtype)) for n in (36864, 64))
            calls[f"{dtype} product"] = partial(torch.mm, left, right.T)
        yield Result(f"{work} on a grid", "36,864 x 64", median_seconds(calls, window))


def _loss(build: Callable[..., Distribution], parameters: list[Tensor], target: Tensor) -> object:
    return torch.autograd.grad(-build(*parameters).log_prob(target).mean(), parameters)


def _step(natural: Tensor, target: Tensor, validate_args: bool = True) -> object:
    """A variational step under a uniform prior."""
    rotations = tv.MatrixFisherSO3(natural, validate_args)
    loss = (rotations.rsample() * target).sum() + rotations.entropy().sum()
    return torch.autograd.grad(loss, natural)


def _decompose(decomposition: Callable[[Tensor], Any], matrix: Tensor) -> object:
    """Gradients reach all the factors, as they do in a loss that is written with them."""
    factors = decomposition(matrix)
    return torch.autograd.grad(factors, matrix, [factor.detach() for factor in factors])


def _score(natural: Tensor, frame: Tensor) -> Tensor:
    return tv.MatrixVonMisesFisher(natural).log_prob(frame)
