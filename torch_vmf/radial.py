"""The distributions of a point's angle theta from the mode, and of functions of that angle."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import constraints

from ._backends.onnx import keeps_digits
from ._core import validation
from ._core.distribution import BaseDistribution, without_gradients
from ._core.gradients import nan_unless
from ._core.op import is_differentiated
from ._symmetric.tails import ANGLE, COSINE, LOGIT, UNIT, from_t
from ._tensors.geometry import expanded
from ._tensors.precision import cast, result_dtype, widest_dtype

if TYPE_CHECKING:
    from ._symmetric.distribution import DistributionWithAngle, SymmetricDistribution


class AngularDistribution(BaseDistribution):
    r"""The distribution of the angle theta of a sample from the centre, or of a function of it.

    If the density on a sphere is :math:`f(\cos \theta)`, that of the angle is

    .. math:: p(\theta) = \frac{2 \pi^{(d - 1) / 2}}{\Gamma((d - 1) / 2)}
        f(\cos \theta) \sin^{d - 2} \theta

    Get one from a distribution's `angle` or `radial`, or from `torch_vmf.dot_product_laws`.
    Arguments may be numbers, or tensors that broadcast against the batch. Tails have relative
    accuracy, however small they are.

    Example:
        >>> import torch_vmf as tv
        >>> angle = tv.VonMisesFisher(torch.tensor([0.0, 0.0, 1.0]), 20.0).angle
        >>> angle.icdf(0.95).rad2deg().round()
        tensor(32.)
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    has_rsample = True

    _event_ranks: ClassVar[dict[str, int]] = {"law": 0}
    _ends: ClassVar[tuple[float, float] | None] = None  # of the support
    _variable: ClassVar[int]
    _increases: ClassVar[bool]  # with theta
    # With y = log tan(theta / 2), |d value / dy| is 2 ** _log2_scale * sin(theta) ** _sine_power.
    _log2_scale: ClassVar[int]
    _sine_power: ClassVar[int]

    def __init__(self, law: "DistributionWithAngle") -> None:
        self.law = law
        self._batch_shape, self._event_shape = law.batch_shape, torch.Size()
        self._validate_args = law._validate_args

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.law})"

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distribution with a larger batch shape."""
        new = self._copy(_instance)
        new.law = self.law.expand(batch_shape)
        new._batch_shape = new.law.batch_shape
        return new

    def rsample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        """Draw values with unbiased gradients in the parameters."""
        return self.law._repeatably(self._draw, sample_shape, generator=generator)

    def sample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        """Draw values without gradients."""
        return self.law._repeatably(
            without_gradients, self._draw, sample_shape, generator=generator
        )

    @keeps_digits
    def _draw(self, sample_shape: Sequence[int], generator: Generator | None) -> Tensor:
        law = self.law._for_drawing()
        shape, dtype = law._draw_shape(sample_shape), law.dtype
        t = law._marginal().draw(shape, law._dtype, generator)
        if not is_differentiated(t):
            return self._inside(cast(from_t(t, self._variable), dtype))
        value = from_t(t.masked_fill(t.isnan(), 1), self._variable)
        return self._inside(cast(nan_unless(value, ~t.isnan()), dtype))

    @keeps_digits
    def log_prob(self, value: Tensor | float) -> Tensor:
        """The log-density."""
        value, dtype, shape = self._read(value, self.support)
        flags = self._variable, self._log2_scale, self._sine_power
        return self.law._marginal().log_prob(expanded(value, shape), dtype, *flags)

    def cdf(self, value: Tensor | float) -> Tensor:
        """The probability of `value` or less."""
        return self._tail(value, upper=False, log=False)

    def log_cdf(self, value: Tensor | float) -> Tensor:
        """The log of `cdf`, also where that underflows."""
        return self._tail(value, upper=False, log=True)

    def survival(self, value: Tensor | float) -> Tensor:
        """1 - cdf, with relative accuracy however small it is."""
        return self._tail(value, upper=True, log=False)

    def log_survival(self, value: Tensor | float) -> Tensor:
        """The log of `survival`, also where that underflows."""
        return self._tail(value, upper=True, log=True)

    def icdf(self, value: Tensor | float) -> Tensor:
        """The quantile at the probability `value`."""
        return self._quantile(value, upper=False)

    def inverse_survival(self, value: Tensor | float) -> Tensor:
        """`icdf(1 - value)`, also where that difference would round to 1."""
        return self._quantile(value, upper=True)

    @keeps_digits
    def entropy(self) -> Tensor:
        """The differential entropy."""
        entropy = self.law._marginal().entropy(self._log2_scale, self._sine_power)
        return expanded(entropy.to(self.law._dtype), self._batch_shape)

    @property
    @keeps_digits
    def mean(self) -> Tensor:
        return expanded(cast(self._mean(), self.law.dtype), self._batch_shape)

    @property
    @keeps_digits
    def variance(self) -> Tensor:
        return expanded(cast(self._variance(), self.law.dtype), self._batch_shape)

    def _inside(self, value: Tensor) -> Tensor:
        """Move samples that were rounded to an end, where the density may be 0 or infinite."""
        if self._ends is None:
            return value
        (low, up), (high, down) = (_next_inside(end, value.dtype) for end in self._ends)
        if not is_differentiated(value):
            return value.clamp(low, high)
        # A clamp would cut the gradient, which for a tight law is that of most samples.
        return torch.where(value < low, value + up, torch.where(value > high, value + down, value))

    def _mean(self) -> Tensor:
        return self.law._marginal().mean(self._variable)

    def _variance(self) -> Tensor:
        return self.law._marginal().variance(self._variable)

    @keeps_digits
    def _tail(self, value: Tensor | float, upper: bool, log: bool) -> Tensor:
        value, dtype, shape = self._read(value, self.support)
        side = upper == self._increases
        return expanded(self.law._marginal().tail(value, dtype, self._variable, side, log), shape)

    @keeps_digits
    def _quantile(self, value: Tensor | float, upper: bool) -> Tensor:
        mass, dtype, shape = self._read(value, constraints.unit_interval)
        side = upper == self._increases
        return expanded(self.law._marginal().quantile(mass, dtype, self._variable, side), shape)

    def _read(self, value: Tensor | float, support: Any) -> tuple[Tensor, torch.dtype, torch.Size]:
        """The checked value, and the dtype and shape of the result."""
        device, dtype = self.law.device, self.law._dtype
        tensor = validation.as_scalars("value", value, widest_dtype(device), device)
        validation.check_same_device("value", tensor, "the distribution", self.law)
        if isinstance(value, Tensor) and value.is_floating_point():
            dtype = result_dtype(dtype, value.dtype)
        # A number that passes costs no tensor operation.
        if self._validate_args and not (isinstance(value, float) and support.check(value)):
            validation.check_within("value", tensor, support)
        shape = validation.joint_shape(
            "value and the distribution", tensor.shape, self._batch_shape
        )
        return tensor, dtype, shape


def _next_inside(end: float, dtype: torch.dtype) -> tuple[float, float]:
    """The dtype's nearest number inside an end of a support, and the step to it from outside."""
    info = torch.finfo(dtype)
    if end == 0:  # Only float16 needs its subnormal numbers: the angles of tight laws lie there.
        least = info.tiny * info.eps if dtype == torch.float16 else info.tiny
        return least, least
    spacing = math.copysign(info.eps * 2.0 ** (math.ceil(math.log2(abs(end))) - 1), end)
    return (math.ceil(end / spacing) - 1) * spacing, -spacing


class Angle(AngularDistribution):
    """The distribution of theta, in radians."""

    _ends = 0.0, math.pi
    support = constraints.interval(*_ends)
    _variable, _increases, _log2_scale, _sine_power = ANGLE, True, 0, 1


class Radial(AngularDistribution):
    """The distribution of t = cos(theta)."""

    law: "SymmetricDistribution"
    _ends = -1.0, 1.0
    support = constraints.interval(*_ends)
    _variable, _increases, _log2_scale, _sine_power = COSINE, False, 0, 2

    def _mean(self) -> Tensor:
        return self.law._moments().cosine

    def _variance(self) -> Tensor:
        return self.law._moments().along


class UnitRadial(AngularDistribution):
    """The distribution of (cos(theta) + 1) / 2."""

    law: "SymmetricDistribution"
    _ends = 0.0, 1.0
    support = constraints.unit_interval
    _variable, _increases, _log2_scale, _sine_power = UNIT, False, -1, 2

    def _mean(self) -> Tensor:
        return (1 + self.law._moments().cosine) / 2

    def _variance(self) -> Tensor:
        return self.law._moments().along / 4


class LogitRadial(AngularDistribution):
    """The distribution of the logit of (cos(theta) + 1) / 2."""

    support = constraints.real
    _variable, _increases, _log2_scale, _sine_power = LOGIT, False, 1, 0
