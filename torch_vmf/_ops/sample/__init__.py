"""Points on the sphere, with unbiased pathwise gradients.

A point is an angle from its family, a uniform tangent and one reflection. `formulas` has the
reflection and the gradient, neither of which is a finite difference at a fixed seed.
"""

from typing import Any

import torch
from torch import Generator, Tensor

from ..._geometry import direction_or_zero, expanded
from ..._precision import result_dtype, upcast
from ..._stop_gradient import stop_gradient
from ..angle import AngleDerivative, ImplicitAngle
from ..core import (
    Gradients,
    Needs,
    Op,
    Scalars,
    Vectors,
    is_differentiated,
    new_seed,
)
from ..limits import limit_derivatives
from ..parameters import Natural, Parameters
from . import portable

_NO_SECOND_DERIVATIVE = "samples have no second derivative in `natural`"


def draw(
    law: Parameters, shape: torch.Size, generator: Generator | None, family: str = "vmf"
) -> Tensor:
    """Samples of shape (*shape, d)."""
    loc, natural = law.vector, isinstance(law, Natural)
    seed = new_seed(loc, generator)
    k = expanded((Natural(stop_gradient(loc)) if natural else law).concentration(), shape)
    op = Rsample if loc.dtype.itemsize > 2 else RsampleInHalf
    return (op if is_differentiated(loc, k) else Sample).apply(
        loc, k, seed, generator, family, natural
    )


class Sample(Op, name="sample_Sample"):
    """With `natural`, `k` is the length of `loc`."""

    loc: Vectors
    k: Scalars
    seed: Scalars
    generator: Generator | None
    family: str
    natural: bool

    def forward(self) -> Any:
        arguments: Any = *self.arguments, self.outputs
        results = portable.draw(*arguments)
        return results[0] if self.outputs == 1 else results

    def fake(self) -> Any:
        x, chord = self.empty(self.loc.shape[-1]), self.empty(self.loc.shape[-1])
        t = self.empty(dtype=portable.angle_dtype(self.loc.dtype, self.k.dtype, self.natural))
        return x if self.outputs == 1 else (x, t, chord)[: self.outputs]


class Rsample(Sample, name="sample_Rsample"):
    """It also returns t, the tangent of half the angle."""

    outputs, keeps_result = 2, True

    def pullback(
        self, grad: Tensor, needs: Needs, x: Tensor, t: Tensor, chord: Tensor | None = None
    ) -> Gradients:
        """It is unbiased at every `loc` and `k`, so its own derivative through x and t is too."""
        loc, k, natural, x = self.loc, self.k, self.natural, upcast(x)
        constants = self.family, loc.shape[-1], result_dtype(loc.dtype)
        if natural:
            loc = limit_derivatives(loc, 0, _NO_SECOND_DERIVATIVE)
        if chord is not None:
            x = x + stop_gradient(direction_or_zero(loc)[0] + chord - x)
        t = ImplicitAngle.apply(k, upcast(t), *constants)
        dy_dk = AngleDerivative.apply(k, t, *constants) if needs[1] or natural else 0 * t
        grad_loc, grad_k = portable.pull_back(grad, x, loc, k, t, dy_dk, False, natural)
        return grad_loc if needs[0] else None, grad_k if needs[1] else None

    def fused_pullback(
        self, grad: Tensor, needs: Needs, x: Tensor, t: Tensor, chord: Tensor | None = None
    ) -> Gradients:
        flags = needs[1] or self.natural, chord is not None, self.natural
        x = x if chord is None else chord
        return SampleBackward.apply(grad, x, self.loc, self.k, t, self.family, *flags)


class RsampleInHalf(Rsample, name="sample_RsampleInHalf"):
    """Half precision rounds a tight sample's tangent away, so this also returns x - mu."""

    outputs = 3


class SampleBackward(Op, name="sample_SampleBackward"):
    """Each row's gradient in `loc` and in `k`. With `is_chord`, `x` holds x - mu."""

    grad: Vectors
    x: Vectors
    loc: Vectors
    k: Scalars
    t: Scalars
    family: str
    needs_k: bool
    is_chord: bool
    natural: bool
    outputs = 2

    def forward(self) -> tuple[Tensor, Tensor]:
        return portable.backward(*self.arguments)

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(self.x.shape[-1], dtype=self.x.dtype), self.empty(dtype=self.t.dtype)
