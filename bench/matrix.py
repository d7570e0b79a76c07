"""The loss on rotations against an SVD, and the normaliser of frames as the law tightens."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torch_vmf as tv

from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 2.0
    natural = (10 * torch.randn(1024, 3, 3)).requires_grad_()
    target = tv.MatrixFisherSO3(natural).sample()
    steps = {"torch-vmf": partial(_loss, natural, target), "svd": partial(_svd, natural, target)}
    yield Result("SO(3) loss, forward and back", "batch 1024", median_seconds(steps, window))

    frame = tv.MatrixVonMisesFisher(torch.zeros(10, 3, dtype=torch.float64)).sample()
    for case, ratios in {"equal": (1, 1, 1), "1 : 0.5 : 0.1": (1, 0.5, 0.1)}.items():
        calls = {
            f"s = {size:.0e}": partial(_score, size * frame * torch.tensor(ratios), frame)
            for size in (1e6, 100)
        }
        yield Result("10 x 3 normaliser", f"singular values {case}", median_seconds(calls, window))


def _loss(natural: Tensor, target: Tensor) -> object:
    return torch.autograd.grad(-tv.MatrixFisherSO3(natural).log_prob(target).mean(), natural)


def _svd(natural: Tensor, target: Tensor) -> object:
    """Gradients reach all three factors, as they do in a loss that is written with an SVD."""
    u, s, vh = torch.linalg.svd(natural)
    return torch.autograd.grad((u, s, vh), natural, (target, target[:, 0], target))


def _score(natural: Tensor, frame: Tensor) -> Tensor:
    return tv.MatrixVonMisesFisher(natural).log_prob(frame)
