"""A batch of mixtures, as a network's head gives it, beside a `MixtureSameFamily` of Normals."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal

import torch_vmf as tv

from .result import Result
from .timing import median_seconds

SIZES = [(256, 4, 3), (256, 8, 64), (4096, 8, 16), (50_000, 4, 3), (50_000, 4, 16)]


def results(quick: bool) -> Iterator[Result]:
    for rows, count, dim in SIZES[: 1 if quick else None]:
        for work, pair in calls(rows, count, dim).items():
            seconds = median_seconds(pair, 0.02 if quick else 0.4)
            yield Result(f"mixtures, {work}", f"batch={rows} K={count} d={dim}", seconds)


def calls(rows: int, count: int, dim: int) -> dict[str, dict[str, Callable]]:
    """Each call constructs the distribution, with validation on."""
    logits, x = torch.randn(rows, count), tv.SphericalUniform(dim).sample((rows,))
    loc = tv.SphericalUniform(dim).sample((rows, count))
    heads: dict[str, tuple[Callable, list[Tensor]]] = {
        "torch-vmf": (tv.VonMisesFisherMixture, [logits, loc, 1 + 100 * torch.rand(rows, count)]),
        "Normal": (_normals, [logits, loc, 1 + torch.rand_like(loc)]),
    }
    return {
        work: {name: partial(method, *head, x) for name, head in heads.items()}
        for work, method in [("log_prob and backward", _step), ("mean", _mean)]
    }


def _normals(logits: Tensor, loc: Tensor, scale: Tensor) -> Distribution:
    return MixtureSameFamily(Categorical(logits=logits), Independent(Normal(loc, scale), 1))


def _step(build: Callable, given: list[Tensor], x: Tensor) -> object:
    leaves = [tensor.detach().requires_grad_() for tensor in given]
    return torch.autograd.grad(build(*leaves).log_prob(x).sum(), leaves)


def _mean(build: Callable, given: list[Tensor], x: Tensor) -> Tensor:
    return build(*given).mean
