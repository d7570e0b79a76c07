"""A training step of `SphericalCauchy`, beside the same step written by hand in plain torch."""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import normalize, softplus

import torch_vmf as tv

from .result import Result
from .step import Step, direction_step
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    for batch in (256,) if quick else (256, 4096):
        for dim in (8,) if quick else (3, 8, 64, 512):
            steps = {
                "SphericalCauchy": direction_step(tv.SphericalCauchy, batch, dim),
                "VonMisesFisher": direction_step(tv.VonMisesFisher, batch, dim),
                "by hand": hand_written_step(batch, dim),
            }
            seconds = median_seconds(steps, 0.02 if quick else 0.25)
            yield Result("training step of SphericalCauchy", f"batch={batch} d={dim}", seconds)


def hand_written_step(batch: int, dim: int) -> Step:
    """A Moebius map of uniform points, and the KL by the trapezoid rule on 24 nodes."""
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((batch, dim), (batch,))]
    weights = torch.randn(batch, dim)
    sine = 1 / ((torch.arange(24) + 0.5) * (0.5 / math.sqrt(dim - 1))).cosh()
    squares, masses = sine.square(), (sine.log() * (dim - 1)).softmax(0) * (dim - 1) / 2

    def step() -> None:
        c = dim / (dim - 1) * softplus(leaves[1])[:, None]
        s = (1 + 2 * c).sqrt()
        rho = (s - 1) / (s + 1)
        centre = rho * normalize(leaves[0], dim=-1)
        moved = normalize(torch.randn(batch, dim), dim=-1) + centre
        x = centre + moved * ((1 - rho.square()) / moved.square().sum(-1, keepdim=True))
        kl = ((c / s).square() * squares).log1p() @ masses
        torch.autograd.grad((x * weights).sum() + kl.sum(), leaves)

    return step
