"""The log-normaliser L of a density exp(<natural, T(x)>), and its first three derivatives.

They are the cumulants of the statistic T, a matrix of the shape of `natural`:

    "frames", "rotations"    T(X) = X
    "axes"                   T(x) = xx'

None is differentiated through a decomposition, whose backward pass fails at ties. A cumulant is
symmetric in its directions, so a pullback swaps one direction for the cotangent, or adds the
cotangent to the next cumulant.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from ._backends.onnx import keeps_digits
from ._core.distribution import ManifoldDistribution, UniformDistribution
from ._core.gradients import finite_rows, limit_derivatives, nan_unless
from ._core.op import (
    Gradients,
    KnownValue,
    Matrices,
    Needs,
    Op,
    Scalars,
    is_differentiated,
    new_seed,
)
from ._frames import cumulants as frames
from ._quadratic import bingham, small
from ._quadratic.contour import NODES
from ._quadratic.kent import NO_FOURTH_CUMULANT
from ._quadratic.spectrum import FORMS
from ._tensors.chunks import in_chunks, rows_per_chunk
from ._tensors.geometry import as_matrices, broadcast_shape, dot, expanded, is_pairwise
from ._tensors.precision import cast, in_float64, not_negative
from ._tensors.stop_gradient import stop_gradient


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

    @keeps_digits
    def log_density(self, statistic: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
        """<natural, statistic> - L + offset, whose terms are summed in the widest dtype."""
        first, second = statistic.flatten(-2), self.natural.flatten(-2)
        shift = offset - self.log_partition()
        is_simple = first.dtype == torch.float64 and not is_differentiated(first, second)
        if is_simple and is_pairwise(first.shape, second.shape):
            return dot_table(first, second, shift, dtype)
        return cast(dot(first, second) + shift, dtype)

    def mean(self) -> Tensor:
        return Mean.apply(self.natural, self._mean, self._saved, self._family)

    def covariance(self, direction: Tensor) -> Tensor:
        """The covariance of T with <direction, T>."""
        return covariance(self.natural, self._saved, direction, self._family)

    def kl_to_uniform(self) -> Tensor:
        return not_negative(inner(self.natural, self.mean()) - self.log_partition())

    def kl_from_uniform(self) -> Tensor:
        """Under the uniform distribution T has the mean 0, but for its squares of coordinates."""
        if self._family == "axes":
            expected = self.natural.diagonal(0, -2, -1).mean(-1)
            return not_negative(self.log_partition() - expected)
        return not_negative(self.log_partition())

    def kl_to(self, other: "Cumulants") -> Tensor:
        mean = self.mean()
        to_uniform = inner(self.natural, mean) - self.log_partition()
        cross = inner(other.natural, mean) - other.log_partition()
        return not_negative(to_uniform - cross)


class SmallCumulants(Cumulants):
    """Of "rotations", and of "axes" up to four dimensions, from one kernel and with no wait.

    A parameter past the range is a bad row too, unless `validates` is set: then it raises.
    """

    def __init__(self, natural: Tensor, family: str, validates: bool) -> None:
        self._summary, self.is_valid = small.summarize(natural, family, True, validates)
        if self.is_valid is not None:  # Unlike `where`, this passes a gradient of NaN on.
            natural = (natural * self.is_valid[..., None, None]).nan_to_num(0, 0, 0)
        self.natural, self._family, self._saved = natural, family, self._summary.spectrum()
        self._log_partition, self._mean = self._summary.log_partition(), self._summary.mean()

    def kl_to_uniform(self) -> Tensor:
        value = self._summary.kl_to_uniform()
        return KlToUniform.apply(self.natural, value, self._saved, self._family)


def covariance(natural: Tensor, saved: Tensor, direction: Tensor, family: str) -> Tensor:
    """`SmallCumulants` saves the spectrum alone, which has one more row than it has columns."""
    op = SmallCovariance if saved.shape[-2] - 1 == saved.shape[-1] > 0 else Covariance
    return op.apply(natural, saved, direction, family)


def inner(first: Tensor, second: Tensor) -> Tensor:
    """The inner products of broadcast matrices."""
    return dot(first.flatten(-2), second.flatten(-2))


def dot_table(points: Tensor, weights: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """`dot(points, weights) + shift` for many pairs, rounded a piece at a time, in the cache."""
    shape = broadcast_shape(points.shape[:-1], weights.shape[:-1])
    left, right, restore = as_matrices(points, weights, (*shape, 1))
    shifts = as_matrices(points[..., :1], shift[..., None], (*shape, 1))[1].mT
    table = left.new_empty((len(left), left.shape[1], right.shape[1]), dtype=dtype)
    size = rows_per_chunk(64 * len(right) * right.shape[1], table.device)
    for part, rows in zip(table.split(size, 1), left.split(size, 1), strict=True):
        part.copy_(torch.baddbmm(shifts, rows, right.mT))
    return restore(table)[..., 0]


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
        if self.family in FORMS and self.saves:
            return _evaluate("moments_and_saved", [self.natural], self.family)
        return *_evaluate("moments", [self.natural], self.family), self.fake()[2]

    def fake(self) -> tuple[Tensor, ...]:
        form = FORMS.get(self.family)
        dim = form.dimension(self.natural) if form and self.saves else 0
        return self.empty(), self.empty(*self.natural.shape[-2:]), self.empty(2 * dim + 1, dim)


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
        return (covariance(self.natural, self.saved, grad, self.family),)


class KlToUniform(KnownValue, name="KlToUniform"):
    """<natural, mean> - L, in whose gradient the mean cancels."""

    natural: Matrices
    value: Scalars
    saved: Matrices
    family: str

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        direction = grad[..., None, None] * self.natural
        return (covariance(self.natural, self.saved, direction, self.family),)


class Covariance(Op, name="Covariance"):
    natural: Matrices
    saved: Matrices
    direction: Matrices
    family: str
    waits = True

    def forward(self) -> Tensor:
        if self.saved.shape[-1]:
            return _evaluate("covariance_from_saved", [self.saved, self.direction], self.family)
        return _evaluate("covariance", [self.natural, self.direction], self.family)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        natural, saved, direction, family = self.arguments
        last = limit_derivatives(natural, 0, NO_FOURTH_CUMULANT)
        return (
            ThirdCumulant.apply(last, direction, grad, family) if needs[0] else None,
            None,
            self.apply(natural, saved, grad, family) if needs[2] else None,
        )


class SmallCovariance(Covariance, name="SmallCovariance"):
    waits = False

    def forward(self) -> Tensor:
        return small.covariance(FORMS[self.family], self.saved, self.direction)


class ThirdCumulant(Op, name="ThirdCumulant"):
    """`natural` comes through `limit_derivatives`, which raises if its gradient is ever used."""

    natural: Matrices
    first: Matrices
    second: Matrices
    family: str
    waits = True

    def forward(self) -> Tensor:
        return _evaluate("third_cumulant", self.arguments[:3], self.family)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        along = lambda other: ThirdCumulant.apply(self.natural, other, grad, self.family)
        return (
            0 * grad,
            along(self.second) if needs[1] else None,
            along(self.first) if needs[2] else None,
        )


def _evaluate(name: str, matrices: Sequence[Tensor], family: str) -> Any:
    """Call the function of this name in the family's module."""
    if family == "frames":
        return in_float64(getattr(frames, name), *matrices)
    function = partial(getattr(bingham, name), FORMS[family])
    size = matrices[0].shape[-1] + 1  # A rotation's quaternion has one more coordinate.
    return in_float64(partial(in_chunks, function, 16 * size * max(size, NODES), 2), *matrices)


class ExponentialDistribution(ManifoldDistribution):
    """Its entropy, moments and divergences all come from the cumulants of the statistic T."""

    @property
    def log_partition(self) -> Tensor:
        """The log of the unnormalised density's mean under the uniform distribution.

        `log_prob_wrt_uniform(x)` is the exponent at x, less this.
        """
        cumulants = self._cumulants()
        log = nan_unless(cumulants.log_partition(), cumulants.is_valid)
        return expanded(cast(log, self._dtype), self._batch_shape)

    def _cumulants(self) -> Cumulants:
        raise NotImplementedError

    def _rows_and_seed(self, shape: torch.Size, generator: Generator | None) -> tuple[Tensor, ...]:
        """The arguments that every sampling op takes after the parameter."""
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return zero.expand(shape), new_seed(zero, generator)

    def _as_samples(self, points: Tensor, *masks: Tensor | None) -> Tensor:
        """In the dtype of samples, with NaN where a mask is false."""
        return cast(nan_unless(points, *masks, event_rank=len(self._event_shape)), self.dtype)

    def _as_moment(self, points: Tensor, *masks: Tensor | None) -> Tensor:
        return expanded(self._as_samples(points, *masks), self._batch_shape + self._event_shape)

    def _kl_to_uniform(self) -> Tensor:
        cumulants = self._cumulants()
        return cast(nan_unless(cumulants.kl_to_uniform(), cumulants.is_valid), self._dtype)


def kl_within_family(
    p: ExponentialDistribution, q: ExponentialDistribution, dtype: torch.dtype
) -> Tensor:
    first, second = p._cumulants(), q._cumulants()
    return nan_unless(first.kl_to(second), first.is_valid, second.is_valid)


def kl_from_uniform(
    p: UniformDistribution, q: ExponentialDistribution, dtype: torch.dtype
) -> Tensor:
    cumulants = q._cumulants()
    return nan_unless(cumulants.kl_from_uniform(), cumulants.is_valid)
