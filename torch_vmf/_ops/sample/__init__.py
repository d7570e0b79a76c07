"""Points on the sphere, with unbiased pathwise gradients.

A point is an angle from its family, a uniform tangent and one reflection. `formulas` has the
reflection and the gradient, neither of which is a finite difference at a fixed seed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ..._geometry import broadcast_shape, direction_or_zero, expanded
from ..._precision import result_dtype, upcast
from ..._runtime.backends import dispatch
from ..._stop_gradient import stop_gradient
from ..angle import AngleDerivative, ImplicitAngle
from ..core import Gradients, Op, is_differentiated, new_seed
from ..direction import Length
from ..limits import limit_derivatives
from . import portable

_ARGUMENTS = "(Tensor loc, Tensor k, Tensor seed, Generator? generator, str family, bool natural)"
_NO_SECOND_DERIVATIVE = "samples have no second derivative in `natural`"


def draw(
    loc: Tensor,
    k: Tensor | None,
    shape: torch.Size,
    generator: Generator | None,
    family: str = "vmf",
) -> Tensor:
    """Samples of shape (*shape, d). `loc` may have any length; without `k` it is natural."""
    natural, seed = k is None, new_seed(loc, generator)
    k = expanded(Length.apply(stop_gradient(loc)) if k is None else k, shape)
    if not is_differentiated(loc, k):
        return Sample.apply(loc, k, seed, generator, family, natural)
    op = Rsample if loc.dtype.itemsize > 2 else RsampleInHalf
    return op.apply(loc, k, seed, generator, family, natural)


def _fake(loc: Tensor, k: Tensor, natural: bool) -> tuple[Tensor, Tensor]:
    shape = broadcast_shape(loc.shape[:-1], k.shape)
    dtype = portable.angle_dtype(loc.dtype, k.dtype, natural)
    return loc.new_empty((*shape, loc.shape[-1])), loc.new_empty(shape, dtype=dtype)


class Sample(Op):
    """With `natural`, `k` is the length of `loc`. A back end's `draw` gives its first `outputs`."""

    name = "sample_Sample"
    schema = _ARGUMENTS + " -> Tensor"
    event_ranks = 1, 0, 0
    is_random = True

    @staticmethod
    def forward(loc: Tensor, *args: Any) -> Tensor:
        return dispatch(__name__, "draw", loc, 1, loc, *args)[0]

    @staticmethod
    def fake(loc: Tensor, k: Tensor, *args: Any) -> Tensor:
        return _fake(loc, k, args[-1])[0]


class Rsample(Op):
    """It also returns t, the tangent of half the angle."""

    name = "sample_Rsample"
    schema = _ARGUMENTS + " -> (Tensor, Tensor)"
    event_ranks = 1, 0, 0
    is_random = keeps_result = True

    @staticmethod
    def forward(loc: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return dispatch(__name__, "draw", loc, 2, loc, *args)

    @staticmethod
    def fake(loc: Tensor, k: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return _fake(loc, k, args[-1])

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        """It is unbiased at every `loc` and `k`, so its own derivative through x and t is too."""
        loc, k, _, _, family, natural, x, t, *chord = args
        dim, dtype = loc.shape[-1], result_dtype(loc.dtype)
        if natural:
            loc = limit_derivatives(loc, 0, _NO_SECOND_DERIVATIVE)
        x = upcast(x)
        if chord:
            x = x + stop_gradient(direction_or_zero(loc)[0] + chord[0] - x)
        t = ImplicitAngle.apply(k, upcast(t), family, dim, dtype)
        dy_dk = AngleDerivative.apply(k, t, family, dim, dtype) if needs[1] or natural else 0 * t
        grad_loc, grad_k = portable.pull_back(grad, x, loc, k, t, dy_dk, False, natural)
        return grad_loc if needs[0] else None, grad_k if needs[1] else None

    @classmethod
    def fused_pullback(cls, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        loc, k, _, _, family, natural, x, t, *chord = args
        flags = needs[1] or natural, bool(chord), natural
        return SampleBackward.apply(grad, chord[0] if chord else x, loc, k, t, family, *flags)


class RsampleInHalf(Rsample):
    """Half precision rounds a tight sample's tangent away, so this also returns x - mu."""

    name = "sample_RsampleInHalf"
    schema = _ARGUMENTS + " -> (Tensor, Tensor, Tensor)"

    @staticmethod
    def forward(loc: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return dispatch(__name__, "draw", loc, 3, loc, *args)

    @staticmethod
    def fake(loc: Tensor, k: Tensor, *args: Any) -> tuple[Tensor, ...]:
        x, t = _fake(loc, k, args[-1])
        return x, t, torch.empty_like(x)


class SampleBackward(Op):
    """Each row's gradient in `loc` and in `k`. With `is_chord`, `x` holds x - mu."""

    name = "sample_SampleBackward"
    schema = (
        "(Tensor grad, Tensor x, Tensor loc, Tensor k, Tensor t, str family, bool needs_k,"
        " bool is_chord, bool natural) -> (Tensor, Tensor)"
    )
    event_ranks = 1, 1, 1, 0, 0

    @staticmethod
    def forward(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        return dispatch(__name__, "backward", grad, grad, *args)

    @staticmethod
    def fake(grad: Tensor, x: Tensor, loc: Tensor, k: Tensor, t: Tensor, *_: Any) -> tuple:
        return x.new_empty(x.shape), t.new_empty(t.shape)
