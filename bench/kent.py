"""Kent's steps and draws beside the vMF's, its fits beside Bingham's, and its memory."""

import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torch_vmf as tv

from .memory import added_mebibytes
from .result import Result
from .timing import median_seconds


def results(quick: bool) -> Iterator[Result]:
    window = 0.02 if quick else 0.5
    for rows in (20, 3000):
        law = _ellipses(rows)
        ours = [p.clone().requires_grad_() for p in (law.frame, law.concentration, law.ovalness)]
        peers = [p.clone().requires_grad_() for p in (law.frame[..., 0], law.concentration)]
        steps = {
            "torch-vmf": partial(_step, tv.Kent, ours, law.mode),
            "vMF": partial(_step, tv.VonMisesFisher, peers, law.mode),
        }
        yield Result("Kent step", f"batch={rows}", median_seconds(steps, window))

    law, vmf = tv.Kent(torch.eye(3), 20.0, 5.0), tv.VonMisesFisher(torch.eye(3)[0], 20.0)
    for count in (1, 100_000):
        draws = {"torch-vmf": partial(law.sample, (count,)), "vMF": partial(vmf.sample, (count,))}
        yield Result("Kent draws", f"n={count}", median_seconds(draws, window))

    x = _ellipses(400).sample((80,))
    fits = {"torch-vmf": partial(tv.Kent.fit, x), "Bingham": partial(tv.Bingham.fit, x)}
    yield Result("Kent fits", "400 of 80 points", median_seconds(fits, window))

    if sys.platform == "linux":
        law = _ellipses(20_000)
        peaks = {"torch-vmf": added_mebibytes(lambda: law.variance), "allowed": 67.0}
        yield Result("Kent variance, added memory", "20,000 rows", peaks, "MiB")


def _ellipses(rows: int) -> tv.Kent:
    k = 1 + 40 * torch.rand(rows)
    return tv.Kent(tv.StiefelUniform(3, 3).sample((rows,)), k, k * torch.rand(rows) / 2)


def _step(build: type, leaves: list[Tensor], target: Tensor) -> object:
    """A variational step under a uniform prior, with validation off."""
    law = build(*leaves, validate_args=False)
    return torch.autograd.grad((law.rsample() * target).sum() + law.entropy().sum(), leaves)
