"""The log-normaliser L of a density exp(<natural, T(x)>), and its first three derivatives.

They are the cumulants of the statistic T, a matrix of the shape of `natural`:

    "frames", "rotations"    T(X) = X
    "axes"                   T(x) = xx'
    "diagonal"               T(x) has the rows x and x^2

None is differentiated through a decomposition, whose backward pass fails at ties. A cumulant is
symmetric in its directions, so a pullback swaps one direction for the cotangent, or adds the
cotangent to the next cumulant.
"""

from collections.abc import Callable

from torch import Tensor

from ..._geometry import dot
from ..._precision import not_negative
from ..._stop_gradient import stop_gradient
from ..core import Gradients, KnownValue, Matrices, Needs, Op, Scalars, is_differentiated
from ..limits import limit_derivatives
from ..masking import finite_rows
from . import portable

_NO_FOURTH_CUMULANT = (
    "this derivative needs the fourth derivative of the normaliser, "
    "and torch_vmf has only the first three"
)


class Cumulants:
    """Differentiable results from one evaluation, for parameters in the widest dtype.

    Those that are not finite are replaced, and `is_valid` is the mask to put on the results.
    """

    def __init__(self, natural: Tensor, family: str) -> None:
        self.natural, self.is_valid = finite_rows(natural, 2)
        self._family = family
        self._log_partition, self._mean, self._saved = FirstCumulants.apply(
            stop_gradient(self.natural), is_differentiated(natural), self._family
        )

    def log_partition(self) -> Tensor:
        """The log of the mean of exp(<natural, T>) under the uniform distribution."""
        return LogPartition.apply(
            self.natural, self._log_partition, self._mean, self._saved, self._family
        )

    def mean(self) -> Tensor:
        return Mean.apply(self.natural, self._mean, self._saved, self._family)

    def covariance(self, direction: Tensor) -> Tensor:
        """The covariance of T with <direction, T>."""
        return Covariance.apply(self.natural, self._saved, direction, self._family)

    def kl_to_uniform(self) -> Tensor:
        return not_negative(inner(self.natural, self.mean()) - self.log_partition())

    def kl_from_uniform(self) -> Tensor:
        """Under the uniform distribution T has the mean 0, but for its squares of coordinates."""
        if self._family == "axes":
            expected = self.natural.diagonal(0, -2, -1).mean(-1)
        elif self._family == "diagonal":
            expected = self.natural[..., 1, :].mean(-1)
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


class FirstCumulants(Op, name="FirstCumulants"):
    """L, the mean, and `saved`, which spares the covariance a second decomposition.

    The other ops only pass that on. It is empty unless `saves` is set and the family has a use for
    it.
    """

    natural: Matrices
    saves: bool
    family: str
    outputs, waits = 3, True

    def forward(self) -> tuple[Tensor, ...]:
        return portable.moments(*self.arguments)

    def fake(self) -> tuple[Tensor, ...]:
        saved = self.natural.new_empty(portable.saved_shape(*self.arguments))
        return self.empty(), self.empty(*self.natural.shape[-2:]), saved


class LogPartition(KnownValue, name="LogPartition"):
    """Of a value from `FirstCumulants`."""

    natural: Matrices
    value: Scalars
    mean: Matrices
    saved: Matrices
    family: str

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        mean = Mean.apply(self.natural, self.mean, self.saved, self.family)
        return (grad[..., None, None] * mean,)


class Mean(KnownValue, name="Mean"):
    """Of a value from `FirstCumulants`."""

    natural: Matrices
    value: Matrices
    saved: Matrices
    family: str

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return (Covariance.apply(self.natural, self.saved, grad, self.family),)


class Covariance(Op, name="Covariance"):
    natural: Matrices
    saved: Matrices
    direction: Matrices
    family: str
    waits = True

    def forward(self) -> Tensor:
        return portable.covariance(*self.arguments)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        natural, saved, direction, family = self.arguments
        last = limit_derivatives(natural, 0, _NO_FOURTH_CUMULANT)
        return (
            ThirdCumulant.apply(last, direction, grad, family) if needs[0] else None,
            None,
            Covariance.apply(natural, saved, grad, family) if needs[2] else None,
        )


class ThirdCumulant(Op, name="ThirdCumulant"):
    """`natural` comes through `limit_derivatives`, which raises if its gradient is ever used."""

    natural: Matrices
    first: Matrices
    second: Matrices
    family: str
    waits = True

    def forward(self) -> Tensor:
        return portable.third_cumulant((self.natural, self.first, self.second), self.family)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        along = lambda other: ThirdCumulant.apply(self.natural, other, grad, self.family)
        return (
            0 * grad,
            along(self.second) if needs[1] else None,
            along(self.first) if needs[2] else None,
        )
