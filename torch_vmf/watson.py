"""The Watson distribution of axes."""

import math
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, real

from . import constraints
from ._backends.onnx import keeps_digits
from ._core.distribution import register_divergence
from ._core.gradients import multiply, nan_unless
from ._core.op import is_differentiated
from ._core.rows import Scale
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import AxialMarginal, Marginal, Moments
from ._symmetric.normalizer import term, terms
from ._symmetric.versine import versine
from ._tensors.geometry import across, direction_or_zero, expanded
from ._tensors.precision import (
    at_least_float32,
    cast,
    not_negative,
    result_dtype,
    to_widest,
    widest_dtype,
)
from ._tensors.torch_internals import can_read_values
from .estimation.axis import Shape, fit_axis
from .estimation.data import ArrayLike, as_points
from .uniform import SphericalUniform


class Watson(DirectedDistribution):
    r"""The distribution of axes, for which x and -x are the same, with round contours.

    .. math:: p(x) = \frac{\exp(\kappa (\mu \cdot x)^2)}{{}_1F_1(1/2;\, d/2;\, \kappa)\; \omega_d}

    Here :math:`{}_1F_1` is Kummer's function, and :math:`\omega_d` the area of the unit sphere in d
    dimensions. See Watson (1965), *Equatorial distributions on a sphere*, and
    `Sra and Karp <https://arxiv.org/abs/1104.4422>`_ for high dimensions.

    Args:
        loc: the axes :math:`\mu`, as unit vectors of shape (..., d) with d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of shape (...). A positive one gives two
            poles, at `loc` and `-loc`, and a negative one a girdle around them. 0 is uniform.
        validate_args: whether to check the values.

    Example:
        >>> girdle = Watson(torch.tensor([0.0, 0.0, 1.0]), -50.0)
        >>> girdle.variance
        tensor([0.4950, 0.4950, 0.0100])
        >>> girdle.rsample((5,)).shape
        torch.Size([5, 3])
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "loc": constraints.sphere,
        "concentration": real,
    }
    _family = "watson"
    _is_signed = True

    @classmethod
    def fit(
        cls,
        x: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        shape: Shape = None,
        validate_args: bool | None = None,
    ) -> Self:
        """The maximum-likelihood distribution. It has no derivative.

        Args:
            x: unit vectors of shape (n, ..., d).
            weights: relative weights of shape (n, ...), whose batch broadcasts with x's.
            shape: "bipolar" or "girdle" to fix the concentration's sign, or None for the likelier.
                Only "bipolar" can fit points that do not span all d dimensions.
            validate_args: whether to check the values. If not, a member of the batch that has no
                estimate gets NaN.
        """
        checks = cls._validates(validate_args)
        points = as_points(x, checks=checks)
        (axis, k), dtype = fit_axis(points, weights, shape, checks), result_dtype(points.dtype)
        return cls(cast(axis, dtype), cast(k, dtype), validate_args)

    @property
    def mode(self) -> Tensor:
        """The unit vector along `loc`, or for a negative concentration one point of the girdle."""
        k = self._concentration
        if can_read_values(k) and ((k >= 0) & (k < math.inf)).all():
            return self._axis()
        axis = direction_or_zero(self._vector)[0]
        farthest = torch.arange(self.dim, device=axis.device) == axis.abs().argmin(-1, keepdim=True)
        on_girdle = direction_or_zero(across(farthest.to(axis.dtype), axis))[0]
        mode = torch.where(k[..., None] < 0, on_girdle, axis)
        is_valid = (axis != 0).any(-1) & k.isfinite()
        return self._per_coordinate(nan_unless(mode, is_valid, event_rank=1))

    @property
    def log_partition(self) -> Tensor:
        """The log of the mean of exp(concentration (loc . x)^2) under the uniform distribution."""
        return expanded(cast(self._log_partition(), self._dtype), self._batch_shape)

    def _log_partition(self) -> Tensor:
        k = to_widest(self._concentration)
        return k.masked_fill(k < 0, 0) - term("log_peak", k, self.dim, family=self._family)

    def _marginal(self) -> Marginal:
        return AxialMarginal(self._family, self._concentration, self.dim, self._dtype)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        if self._vector.dtype.itemsize > 2:
            return super()._draw(shape, generator)
        # In half precision the gradient reads x - loc, which is small at only one of the poles.
        return cast(self._widened()._draw(shape, generator), self._vector.dtype)

    def _mean(self) -> Tensor:
        """Zero, or NaN in a bad row. If each row's sum is finite and not zero, none is bad."""
        vector, k = self._vector, self._concentration
        if can_read_values(vector) and not is_differentiated(vector, k):
            sums = vector @ vector.new_ones(self.dim)
            if math.isfinite((sums.div_(sums) + k).sum()):
                return vector.new_zeros(())
        return Scale.apply(vector, 0 * k, True)

    @keeps_digits
    def _moments(self) -> Moments:
        along, rest = self._mean_squares()
        return Moments(0 * along, 1 + 0 * along, along, rest / (self.dim - 1))

    def _mean_squares(self) -> "_Squares":
        k = to_widest(self._concentration)
        return _Squares(*terms(("cosine_square", "sine_square"), k, self.dim, self._family))


class _Squares(NamedTuple):
    """The squares of an angle's cosine and sine, or their means. Each keeps its digits near 0."""

    cosine: Tensor
    sine: Tensor

    def statistic(self, k: Tensor) -> Tensor:
        """T, as in `_symmetric.families.watson`."""
        return torch.where(k < 0, -self.cosine, self.sine)


def _squares(first: Tensor, second: Tensor) -> _Squares:
    """Of the angle between two axes, in the widest dtype, from the chord to each pole."""
    first, second = at_least_float32(first), at_least_float32(second)
    near, far = (versine(first, pole, widest_dtype(first.device)) for pole in (second, -second))
    cosine = (far - near) / 2
    return _Squares(multiply(cosine, cosine), multiply(near, far))


def _kl(to_uniform: Tensor | float, means: _Squares, q: Watson) -> Tensor:
    """From p's divergence from the uniform distribution, and its mean squares about q's axis."""
    k = to_widest(q._concentration)
    kl, mean = terms(("kl", "mean"), k, q.dim, q._family)
    return not_negative(to_uniform - kl + multiply(k, means.statistic(k) - mean))


@register_divergence(SphericalUniform, Watson)
@keeps_digits
def _kl_uniform_watson(p: SphericalUniform, q: Watson, dtype: torch.dtype) -> Tensor:
    share = to_widest(q._concentration.new_ones(())) / q.dim
    return _kl(0.0, _Squares(share, 1 - share), q)


@register_divergence(Watson, Watson)
@keeps_digits
def _kl_watson_watson(p: Watson, q: Watson, dtype: torch.dtype) -> Tensor:
    p, q = p._upcast(), q._upcast()
    (along, rest), (cosine, sine) = p._mean_squares(), _squares(p._vector, q._vector)
    share = 1 / (p.dim - 1)  # of p's scatter across its own axis, in any one direction
    means = _Squares(
        multiply(cosine, along) + multiply(sine, rest * share),
        multiply(cosine, rest) + multiply(sine, along + rest * (1 - share)),
    )
    return _kl(p._kl_to_uniform(), means, q)
