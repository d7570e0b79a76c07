"""Samples with unbiased pathwise gradients.

The gradient in the concentration is implicit: the angle keeps its quantile. The gradient in the
direction moves the sample by the smallest rotation. Neither is a finite difference at a fixed seed.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Generator, Tensor

from .._geometry import across, expanded, polar, row_dot, unit
from .._kernels import ops, portable
from .._kernels.backends import backend_for
from .._kernels.formulas import Source
from .._precision import cast, precise, widened
from .._validation import check_generator
from .rule import Rule, Underivable, is_differentiated

_CONCENTRATION, _NATURAL, _HALF_TANGENT = map(int, Source)
_NO_SECOND_DERIVATIVE = "samples have no second derivative in the concentration or in `natural`"


def draw(
    loc: Tensor, concentration: Tensor | None, shape: torch.Size, generator: Generator | None
) -> Tensor:
    """Samples of shape (*shape, dim). Without a concentration, `loc` is the natural parameter."""
    natural, seed = concentration is None, new_seed(loc, generator)
    k = expanded(loc.new_ones(()) if concentration is None else concentration, shape)
    if not is_differentiated(loc, k):
        return ops.draw(loc, k, seed, generator, _NATURAL if natural else _CONCENTRATION, False)[0]
    # The pullback reads the tangent off the sample, which half precision would have rounded away.
    sample, _ = (DrawNatural if natural else Draw).apply(widened(loc), k, seed, generator)
    return cast(sample, loc.dtype)


def place(loc: Tensor, half_tangent: Tensor, generator: Generator | None) -> Tensor:
    """A point for each tan(theta / 2), at that angle from `loc` in a uniform direction."""
    seed = new_seed(loc, generator)
    if not is_differentiated(loc, half_tangent):
        return ops.draw(loc, half_tangent, seed, generator, _HALF_TANGENT, False)[0]
    return cast(Place.apply(widened(loc), half_tangent, seed, generator)[0], loc.dtype)


def new_seed(like: Tensor, generator: Generator | None) -> Tensor:
    if generator is None:
        return torch.randint(2**63 - 1, (), device=like.device)
    check_generator(generator, like.device)
    return torch.randint(2**63 - 1, (), device=like.device, generator=generator)


def draw_uniform(shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
    """Values in [0, 1). Dynamo cannot trace `generator=None` beside symbolic sizes."""
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    return torch.rand(shape, dtype=like.dtype, device=like.device, **source)


def _drift(concentration: Tensor, half_tangent: Tensor, sample: Tensor) -> Tensor:
    return ops.angle_drift(concentration.detach(), half_tangent, sample.shape[-1], sample.dtype)


class Draw(Rule):
    tensors = 3
    keeps_outputs = True

    @staticmethod
    def forward(
        loc: Tensor, concentration: Tensor, seed: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        return ops.draw(loc, concentration, seed, generator, _CONCENTRATION, True)

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        loc: Tensor,
        concentration: Tensor,
        seed: Tensor,
        generator: Generator | None,
        sample: Tensor,
        half_tangent: Tensor,
    ) -> tuple[Tensor | None, Tensor | None]:
        # The pullback is unbiased at every `loc`, so its own derivative through the sample is too.
        # Only the drift's derivative in the concentration is missing.
        drift = None
        if needs[1]:
            guard = 0 * Underivable.apply(concentration, _NO_SECOND_DERIVATIVE)
            drift = _drift(concentration, half_tangent, sample) + guard
        grad_loc, grad_k = portable.draw_cotangents(grad, sample, loc, half_tangent, drift)
        return grad_loc if needs[0] else None, grad_k

    @classmethod
    def fused_pullback(cls, *args: Any) -> tuple[Tensor | None, Tensor | None]:
        grad, needs, loc, k, _, _, sample, half_tangent = args
        pull = backend_for(grad).draw_pullback
        return pull(grad, sample, loc, k, half_tangent, _CONCENTRATION, needs[1])


class DrawNatural(Rule):
    """Its gradient is right, and bounded, also at and near zero. `ones` gives the batch shape."""

    tensors = 3
    keeps_outputs = True

    @staticmethod
    def forward(
        natural: Tensor, ones: Tensor, seed: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        return ops.draw(natural, ones, seed, generator, _NATURAL, True)

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        natural: Tensor,
        ones: Tensor,
        seed: Tensor,
        generator: Generator | None,
        sample: Tensor,
        half_tangent: Tensor,
    ) -> tuple[Tensor]:
        direction, k = polar(Underivable.apply(natural, _NO_SECOND_DERIVATIVE))
        drift = _drift(k.expand_as(ones), half_tangent, sample)
        grad, x, mu, k = precise(grad), precise(sample), unit(direction), k.unsqueeze(-1)
        turn, grad_k = portable.draw_cotangents(grad, x, mu, half_tangent, drift)
        assert grad_k is not None
        # The chain rule gives turn / k, whose noise has no bound near zero. This field moves the
        # density in the same way, and stays bounded.
        small = k.clamp(torch.finfo(k.dtype).tiny, 1)
        exponent = small * row_dot(x, mu)
        flow = across(across(grad, x), mu) - turn * (exponent + torch.expm1(-exponent)) / small
        grad_across = torch.where(k < 1, flow / (x.shape[-1] - 1), turn / k.clamp(min=1))
        return (grad_across + grad_k.unsqueeze(-1) * mu,)


class Place(Rule):
    tensors = 3
    keeps_outputs = True

    @staticmethod
    def forward(
        loc: Tensor, half_tangent: Tensor, seed: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        return ops.draw(loc, half_tangent, seed, generator, _HALF_TANGENT, False)

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        loc: Tensor,
        half_tangent: Tensor,
        seed: Tensor,
        generator: Generator | None,
        sample: Tensor,
        _: Tensor,
        backend: ModuleType = portable,
    ) -> tuple[Tensor | None, Tensor | None]:
        args = grad, sample, loc, half_tangent, half_tangent
        grad_loc, grad_log = backend.draw_pullback(*args, _HALF_TANGENT, needs[1])
        return grad_loc if needs[0] else None, None if grad_log is None else grad_log / half_tangent

    @classmethod
    def fused_pullback(cls, *args: Any) -> tuple[Tensor | None, Tensor | None]:
        return cls.pullback(*args, backend=backend_for(args[0]))  # type: ignore[misc]
