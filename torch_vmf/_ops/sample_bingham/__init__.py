"""Exact samples of exp(x'Bx) on the sphere, with an unbiased pathwise gradient.

`form` names the kind of parameter in `spectrum.FORMS`: a Bingham matrix, or that of a
rotation, whose samples are then its quaternions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._numerics.float64 import in_float64, seeded_generator
from ..._stop_gradient import stop_gradient
from ..batching import mapped_first
from ..core import Gradients, Matrices, Needs, Op, Scalars, Vectors
from ..limits import forbid_derivative
from ..spectrum import FORMS
from . import portable

_NO_SECOND_DERIVATIVE = "samples have no second derivative in `matrix` or in `natural`"


class SampleBingham(Op, name="sample_bingham_SampleBingham"):
    """A unit vector for each entry of `rows`, which gives only its shape.

    The further output has B's eigenvectors as columns, above a last row of their depths.
    """

    natural: Matrices
    rows: Scalars
    seed: Scalars
    form: str
    outputs, waits, keeps_result = 2, True, True

    def forward(self) -> tuple[Tensor, Tensor]:
        generator = seeded_generator(self.seed)
        draw = partial(portable.draw, FORMS[self.form], self.rows.shape, generator)
        return in_float64(draw, self.natural)

    def fake(self) -> tuple[Tensor, Tensor]:
        batch, dim = self.natural.shape[:-2], FORMS[self.form].dimension(self.natural)
        return self.empty(dim), self.natural.new_empty((*batch, dim + 1, dim))

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor, spectrum: Tensor) -> Gradients:
        gradient = FORMS[self.form].adjoint(Pullback.apply(spectrum, stop_gradient(x), grad))
        return (forbid_derivative(gradient, self.natural, _NO_SECOND_DERIVATIVE),)


class Pullback(Op, name="sample_bingham_Pullback"):
    """The gradient in B, summed over the samples that share it. It is linear in the cotangent.

    A sample's Jacobian has d^3 entries, so it is applied and never stored.
    """

    spectrum: Matrices
    x: Vectors
    cotangent: Vectors

    def forward(self) -> Tensor:
        return in_float64(portable.pull_back, *self.arguments)

    def fake(self) -> Tensor:
        return self.spectrum.new_empty(self.spectrum[..., :-1, :].shape)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        """Each member gets a copy of the spectrum, so that their gradients are not summed."""
        spectrum, x, cotangent = args
        spectrum = mapped_first(spectrum, axes[0], info.batch_size)
        result, _ = super().vmap(info, (0, *axes[1:]), spectrum, x, cotangent)
        return result.reshape(spectrum[..., :-1, :].shape), 0

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return None, None, Pushforward.apply(self.spectrum, self.x, grad)


class Pushforward(Op, name="sample_bingham_Pushforward"):
    """The samples' change along a tangent of B: the transpose of `Pullback`."""

    spectrum: Matrices
    x: Vectors
    tangent: Matrices

    def forward(self) -> Tensor:
        return in_float64(portable.push_forward, *self.arguments)

    def fake(self) -> Tensor:
        return self.empty(self.x.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return None, None, Pullback.apply(self.spectrum, self.x, grad)
