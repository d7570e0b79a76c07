"""The laws of a point's angle theta from the mode, and of functions of that angle."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution, constraints

from . import _angle, _validation
from ._geometry import expanded
from ._precision import precise, result_dtype

if TYPE_CHECKING:
    from ._symmetric import SymmetricDistribution


class AngularDistribution(Distribution):
    """The law of a monotone function of theta, under a rotationally symmetric law.

    A subclass relates its values to y = log tan(theta / 2). Arguments may be numbers or tensors.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    has_rsample = True

    _increases: ClassVar[bool]
    # |d value / dy| is _scale * sin(theta) ** _power.
    _scale: ClassVar[float]
    _power: ClassVar[int]

    def __init__(self, law: "SymmetricDistribution") -> None:
        self.law = law
        self._batch_shape, self._event_shape = law.batch_shape, torch.Size()
        self._validate_args = law._validate_args

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.law})"

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        new = type(self).__new__(type(self)) if _instance is None else _instance
        AngularDistribution.__init__(new, self.law.expand(batch_shape))
        return new

    def rsample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        _validation.check_generator(generator, self.law._rows().device)
        shape = _validation.as_sample_shape(sample_shape) + self._batch_shape
        return self._from_y(self.law._draw_y(shape, generator)).to(self.law._sample_dtype)

    def sample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape, generator).detach()

    def log_prob(self, value: Tensor | float) -> Tensor:
        value, dtype, shape = self._read(value, self.support)
        y, limit = self._guarded_y(value), _angle.y_limit(value.dtype)
        inside, power = y.clamp(-limit, limit), self.law.dim - 1 - self._power
        constant = _angle.log_sine_integral(self.law.dim) + math.log(self._scale)
        density = self.law._profile(inside) - self.law._log_mass() - constant
        beyond = _angle.overshoot(self.law._profile, power, y.expand(shape), limit)
        density = density + power * _angle.log_sine(inside) + beyond.masked_fill(density.isinf(), 0)
        return expanded(density.to(dtype), shape)

    def cdf(self, value: Tensor | float) -> Tensor:
        return self._tail(value, upper=False, log=False)

    def log_cdf(self, value: Tensor | float) -> Tensor:
        return self._tail(value, upper=False, log=True)

    def survival(self, value: Tensor | float) -> Tensor:
        """1 - cdf, with relative accuracy however small it is."""
        return self._tail(value, upper=True, log=False)

    def log_survival(self, value: Tensor | float) -> Tensor:
        return self._tail(value, upper=True, log=True)

    def icdf(self, value: Tensor | float) -> Tensor:
        return self._quantile(value, upper=False)

    def inverse_survival(self, value: Tensor | float) -> Tensor:
        """`icdf(1 - value)`, also where that difference would round to 1."""
        return self._quantile(value, upper=True)

    def entropy(self) -> Tensor:
        y, weights, log_density = self._nodes()
        log_density = log_density - self._power * _angle.log_sine(y) - math.log(self._scale)
        return expanded(-(weights * log_density).sum(0).to(self.law._dtype), self._batch_shape)

    @property
    def mean(self) -> Tensor:
        return expanded(self._mean_and_variance()[0].to(self.law._sample_dtype), self._batch_shape)

    @property
    def variance(self) -> Tensor:
        return expanded(self._mean_and_variance()[1].to(self.law._sample_dtype), self._batch_shape)

    def _to_y(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _from_y(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _guarded_y(self, value: Tensor) -> Tensor:
        """At an end of the support y is infinite. Its derivative is then 0, as outside, not NaN."""
        y = self._to_y(value.detach())
        return torch.where(y.isinf(), y, self._to_y(value.masked_fill(y.isinf(), 0.5)))

    def _mean_and_variance(self) -> tuple[Tensor, Tensor]:
        y, weights, _ = self._nodes()
        values = self._from_y(y)
        mean = (weights * values).sum(0)
        return mean, (weights * (values - mean).square()).sum(0)

    def _nodes(self) -> tuple[Tensor, Tensor, Tensor]:
        """Nodes in y, their probabilities, and the log-density of y where that is not 0."""
        table = self.law._table()
        y, log_weights = table.nodes()
        log_density = table.log_density(y)
        return y, (log_density + log_weights).softmax(0), log_density.clamp(min=-1e4)

    def _tail(self, value: Tensor | float, upper: bool, log: bool) -> Tensor:
        value, dtype, shape = self._read(value, self.support)
        tails = self.law._table(far=True).log_cdf_and_survival(self._guarded_y(value))
        tail = tails[upper == self._increases]
        return expanded((tail if log else tail.exp()).to(dtype), shape)

    def _quantile(self, value: Tensor | float, upper: bool) -> Tensor:
        mass, dtype, shape = self._read(value, constraints.unit_interval)
        masses = (1 - mass, mass) if upper == self._increases else (mass, 1 - mass)
        y = _angle.quantile(self.law._table(far=True), *masses)
        return expanded(self._from_y(y).to(dtype), shape)

    def _read(self, value: Tensor | float, support: Any) -> tuple[Tensor, torch.dtype, torch.Size]:
        """The checked value in the precise dtype, and the dtype and shape of the result."""
        rows, dtype = self.law._rows(), self.law._dtype
        tensor = _validation.as_scalars("value", value, rows.dtype, rows.device)
        _validation.check_same_device("value", tensor, "the distribution", rows)
        if isinstance(value, Tensor) and value.is_floating_point():
            dtype = result_dtype(dtype, value.dtype)
        if self._validate_args:
            _validation.check_within("value", tensor, support)
        shape = _validation.joint_shape(
            "value and the distribution", tensor.shape, self._batch_shape
        )
        return precise(tensor), dtype, shape


class Angle(AngularDistribution):
    """The law of theta, in radians."""

    support = constraints.interval(0.0, math.pi)
    _increases, _scale, _power = True, 1.0, 1

    def _to_y(self, value: Tensor) -> Tensor:
        return (value.clamp(min=0) / 2).tan().abs().masked_fill(value >= math.pi, math.inf).log()

    def _from_y(self, y: Tensor) -> Tensor:
        return 2 * y.clamp(max=_angle.y_limit(y.dtype)).exp().atan()


class Radial(AngularDistribution):
    """The law of t = cos(theta)."""

    support = constraints.interval(-1.0, 1.0)
    _increases, _scale, _power = False, 1.0, 2

    def _to_y(self, value: Tensor) -> Tensor:
        return -value.clamp(-1, 1).atanh()

    def _from_y(self, y: Tensor) -> Tensor:
        return -y.tanh()

    def _mean_and_variance(self) -> tuple[Tensor, Tensor]:
        moments = self.law._moments()
        return moments.mean, moments.along


class UnitRadial(AngularDistribution):
    """The law of (t + 1) / 2."""

    support = constraints.unit_interval
    _increases, _scale, _power = False, 0.5, 2

    def _to_y(self, value: Tensor) -> Tensor:
        return value.clamp(0, 1).logit() / -2

    def _from_y(self, y: Tensor) -> Tensor:
        return torch.sigmoid(-2 * y)

    def _mean_and_variance(self) -> tuple[Tensor, Tensor]:
        moments = self.law._moments()
        return (1 + moments.mean) / 2, moments.along / 4


class LogitRadial(AngularDistribution):
    """The law of the logit of (t + 1) / 2."""

    support = constraints.real
    _increases, _scale, _power = False, 2.0, 0

    def _to_y(self, value: Tensor) -> Tensor:
        return value / -2

    def _from_y(self, y: Tensor) -> Tensor:
        return -2 * y
