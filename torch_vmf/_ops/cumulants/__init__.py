"""The log-normaliser L of a density exp(<natural, T(x)>), and its first three derivatives.

They are the cumulants of the statistic T, a matrix of the shape of `natural`:

    "frames", "rotations"    T(X) = X
    "axes"                   T(x) = xx'
    "diagonal"               T(x) has the rows x and x^2; only this family takes `counts`

None is differentiated through a decomposition, whose backward pass fails at ties. A cumulant is
symmetric in its directions, so a pullback swaps one direction for the cotangent, or adds the
cotangent to the next cumulant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape, dot
from ..._precision import constant, not_negative
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Op, is_differentiated
from ..limits import limit_derivatives
from ..masking import finite_rows
from . import portable

_NO_FOURTH_CUMULANT = (
    "this derivative needs the fourth derivative of the normaliser, "
    "and torch_vmf has only the first three"
)
_FAMILY = "str family, int[] counts"


class Cumulants:
    """Differentiable results from one evaluation, for parameters in the widest dtype.

    Those that are not finite are replaced, and `is_valid` is the mask to put on the results.
    """

    def __init__(self, natural: Tensor, family: str, counts: Sequence[int] = ()) -> None:
        self.natural, self.is_valid = finite_rows(natural, 2)
        self._family = family, list(counts)
        self._log_partition, self._mean, self._saved = FirstCumulants.apply(
            stop_gradient(self.natural), is_differentiated(natural), *self._family
        )

    def log_partition(self) -> Tensor:
        """The log of the mean of exp(<natural, T>) under the uniform distribution."""
        return LogPartition.apply(
            self.natural, self._log_partition, self._mean, self._saved, *self._family
        )

    def mean(self) -> Tensor:
        return Mean.apply(self.natural, self._mean, self._saved, *self._family)

    def covariance(self, direction: Tensor) -> Tensor:
        """The covariance of T with <direction, T>."""
        return Covariance.apply(self.natural, self._saved, direction, *self._family)

    def kl_to_uniform(self) -> Tensor:
        return not_negative(inner(self.natural, self.mean()) - self.log_partition())

    def kl_from_uniform(self) -> Tensor:
        """Under the uniform distribution T has the mean 0, but for its squares of coordinates."""
        family, counts = self._family
        if family == "axes":
            expected = self.natural.diagonal(0, -2, -1).mean(-1)
        elif family == "diagonal":
            counts = counts or [1] * self.natural.shape[-1]
            expected = dot(self.natural[..., 1, :], constant(counts, self.natural)) / sum(counts)
        else:
            return not_negative(self.log_partition())
        return not_negative(self.log_partition() - expected)

    def kl_to(
        self, other: "Cumulants", convert: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`convert` gives the mean of the other's statistic from this one's, if they differ."""
        mean = self.mean()
        own = inner(self.natural, mean) - self.log_partition()
        cross = (
            inner(other.natural, mean if convert is None else convert(mean)) - other.log_partition()
        )
        return not_negative(own - cross)


def inner(first: Tensor, second: Tensor) -> Tensor:
    """The inner products of broadcast matrices."""
    return dot(first.flatten(-2), second.flatten(-2))


def _empty_matrices(*matrices: Tensor) -> Tensor:
    return matrices[0].new_empty(functools.reduce(broadcast_shape, [m.shape for m in matrices]))


class FirstCumulants(Op):
    """`saved` spares the covariance a second decomposition. The other ops only pass it on.

    It is empty unless `saves` is set and the family has a use for it.
    """

    name = "cumulants_FirstCumulants"
    schema = f"(Tensor natural, bool saves, {_FAMILY}) -> (Tensor log, Tensor mean, Tensor saved)"
    event_ranks = (2,)
    waits = True

    @staticmethod
    def forward(natural: Tensor, saves: bool, *family: Any) -> tuple[Tensor, ...]:
        return portable.moments(natural, saves, *family)

    @staticmethod
    def fake(natural: Tensor, saves: bool, family: str, _: Sequence[int]) -> tuple[Tensor, ...]:
        shapes = natural.shape[:-2], natural.shape, portable.saved_shape(natural, saves, family)
        return tuple(natural.new_empty(shape) for shape in shapes)


class LogPartition(Op):
    """Attaches the derivative to a value from `FirstCumulants`."""

    name = "cumulants_LogPartition"
    schema = f"(Tensor natural, Tensor value, Tensor mean, Tensor saved, {_FAMILY}) -> Tensor"
    event_ranks = 2, 0, 2, 2

    @staticmethod
    def forward(natural: Tensor, value: Tensor, *_: Any) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        natural, _, mean, saved, *family = args
        return (grad[..., None, None] * Mean.apply(natural, mean, saved, *family),)


class Mean(Op):
    """Attaches the derivative to a value from `FirstCumulants`."""

    name = "cumulants_Mean"
    schema = f"(Tensor natural, Tensor value, Tensor saved, {_FAMILY}) -> Tensor"
    event_ranks = 2, 2, 2

    @staticmethod
    def forward(natural: Tensor, value: Tensor, *_: Any) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        natural, _, saved, *family = args
        return (Covariance.apply(natural, saved, grad, *family),)


class Covariance(Op):
    name = "cumulants_Covariance"
    schema = f"(Tensor natural, Tensor saved, Tensor direction, {_FAMILY}) -> Tensor"
    event_ranks = 2, 2, 2
    waits = True

    @staticmethod
    def forward(natural: Tensor, saved: Tensor, direction: Tensor, *family: Any) -> Tensor:
        return portable.covariance(natural, saved, direction, *family)

    @staticmethod
    def fake(natural: Tensor, saved: Tensor, direction: Tensor, *family: Any) -> Tensor:
        return _empty_matrices(natural, direction)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        natural, saved, direction, *family = args
        return (
            _third_cumulant(natural, direction, grad, *family) if needs[0] else None,
            None,
            Covariance.apply(natural, saved, grad, *family) if needs[2] else None,
        )


def _third_cumulant(natural: Tensor, first: Tensor, second: Tensor, *family: Any) -> Tensor:
    last = limit_derivatives(natural, 0, _NO_FOURTH_CUMULANT)
    return ThirdCumulant.apply(last, first, second, *family)


class ThirdCumulant(Op):
    """`natural` comes through `limit_derivatives`, which raises if its gradient is ever used."""

    name = "cumulants_ThirdCumulant"
    schema = f"(Tensor natural, Tensor first, Tensor second, {_FAMILY}) -> Tensor"
    event_ranks = 2, 2, 2
    waits = True

    @staticmethod
    def forward(natural: Tensor, first: Tensor, second: Tensor, *family: Any) -> Tensor:
        return portable.third_cumulant((natural, first, second), *family)

    @staticmethod
    def fake(natural: Tensor, first: Tensor, second: Tensor, *family: Any) -> Tensor:
        return _empty_matrices(natural, first, second)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        natural, first, second, *family = args
        return (
            0 * grad,
            ThirdCumulant.apply(natural, second, grad, *family) if needs[1] else None,
            ThirdCumulant.apply(natural, first, grad, *family) if needs[2] else None,
        )
