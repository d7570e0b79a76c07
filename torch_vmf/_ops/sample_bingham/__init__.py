"""Exact samples of exp(x'Bx) on the sphere, with an unbiased pathwise gradient.

`form` names the kind of parameter in `spectrum.FORMS`: a Bingham matrix, or that of a
rotation, whose samples are then its quaternions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._geometry import broadcast_shape
from ..._numerics.float64 import in_float64, seeded_generator
from ..._stop_gradient import stop_gradient
from ..batching import mapped_first
from ..core import Gradients, Op
from ..limits import limit_derivatives
from ..spectrum import FORMS
from . import portable

_NO_SECOND_DERIVATIVE = "samples have no second derivative in `matrix` or in `natural`"


class SampleBingham(Op):
    """A unit vector for each entry of `rows`, which gives only its shape.

    The further output has B's eigenvectors as columns, above a last row of their depths.
    """

    name = "sample_bingham_SampleBingham"
    schema = "(Tensor natural, Tensor rows, Tensor seed, str form) -> (Tensor x, Tensor spectrum)"
    event_ranks = 2, 0, 0
    waits = True
    is_random = keeps_result = True

    @staticmethod
    def forward(natural: Tensor, rows: Tensor, seed: Tensor, form: str) -> tuple[Tensor, Tensor]:
        draw = partial(portable.draw, FORMS[form], rows.shape, seeded_generator(seed))
        return in_float64(draw, natural)

    @staticmethod
    def fake(natural: Tensor, rows: Tensor, seed: Tensor, form: str) -> tuple[Tensor, Tensor]:
        batch, dim = natural.shape[:-2], FORMS[form].dimension(natural)
        return natural.new_empty((*rows.shape, dim)), natural.new_empty((*batch, dim + 1, dim))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        natural, _, _, form, x, spectrum = args
        gradient = FORMS[form].adjoint(Pullback.apply(spectrum, stop_gradient(x), grad))
        # As a factor, the guard also reaches derivatives of this gradient's transpose.
        return (gradient * (1 + 0 * limit_derivatives(natural, 0, _NO_SECOND_DERIVATIVE)),)


class Pullback(Op):
    """The gradient in B, summed over the samples that share it. It is linear in the cotangent.

    A sample's Jacobian has d^3 entries, so it is applied and never stored.
    """

    name = "sample_bingham_Pullback"
    schema = "(Tensor spectrum, Tensor x, Tensor cotangent) -> Tensor"
    event_ranks = 2, 1, 1

    @staticmethod
    def forward(spectrum: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
        return in_float64(portable.pull_back, spectrum, x, cotangent)

    @staticmethod
    def fake(spectrum: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
        return spectrum.new_empty(spectrum[..., :-1, :].shape)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        """Each member gets a copy of the spectrum, so that their gradients are not summed."""
        spectrum = mapped_first(args[0], axes[0], info.batch_size)
        result, _ = super().vmap(info, (0, *axes[1:]), spectrum, *args[1:])
        return result.reshape(spectrum[..., :-1, :].shape), 0

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        return None, None, Pushforward.apply(*args[:2], grad)


class Pushforward(Op):
    """The samples' change along a tangent of B: the transpose of `Pullback`."""

    name = "sample_bingham_Pushforward"
    schema = "(Tensor spectrum, Tensor x, Tensor tangent) -> Tensor"
    event_ranks = 2, 1, 2

    @staticmethod
    def forward(spectrum: Tensor, x: Tensor, tangent: Tensor) -> Tensor:
        return in_float64(portable.push_forward, spectrum, x, tangent)

    @staticmethod
    def fake(spectrum: Tensor, x: Tensor, tangent: Tensor) -> Tensor:
        return x.new_empty((*broadcast_shape(x.shape[:-1], tangent.shape[:-2]), x.shape[-1]))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        return None, None, Pullback.apply(*args[:2], grad)
