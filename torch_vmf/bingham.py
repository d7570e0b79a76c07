"""The Bingham distribution of axes."""

import operator
from typing import ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, independent, real

from ._backends.onnx import keeps_digits
from ._core import validation
from ._core.distribution import SphericalDistribution, register_divergence
from ._core.gradients import directions, finite_rows, multiply, nan_unless
from ._core.op import is_differentiated
from ._core.rows import normalized
from ._exponential import (
    Cumulants,
    ExponentialDistribution,
    SmallCumulants,
    dot_table,
    inner,
    kl_from_uniform,
    kl_within_family,
)
from ._frames.nearest import principal_axis
from ._quadratic.bingham_sample import draw
from ._quadratic.marginal import BinghamMarginal
from ._quadratic.small import MOST_DIMENSIONS, as_linear, has_kernels
from ._symmetric.distribution import DistributionWithAngle
from ._tensors.geometry import dot, expanded, is_pairwise
from ._tensors.precision import cast, not_negative, result_dtype, to_widest
from .estimation.axis import mean_and_scatter
from .estimation.data import ArrayLike, as_points
from .estimation.natural import fit_natural
from .radial import Angle
from .uniform import SphericalUniform
from .watson import Watson

# Each call decomposes the matrix, and a sample's gradient sums 16 d^2 terms: 3e8 at this size.
_MOST_DIMENSIONS = 4096


class _NoAngleError(ValueError, AttributeError):
    """As an `AttributeError`, it lets `hasattr` tell whether there is an angle."""


class Bingham(ExponentialDistribution, DistributionWithAngle, SphericalDistribution):
    r"""The distribution of axes, for which x and -x are the same, with elliptical contours.

    .. math::
        p(x) = \frac{\exp(x^\top M x)}{{}_1F_1(1/2;\, d/2;\, M)\; \omega_d}

    Here :math:`{}_1F_1` is the confluent hypergeometric function of a matrix, and :math:`\omega_d`
    the area of the unit sphere in d dimensions. Adding a multiple of the identity to M changes
    nothing. See `Bingham (1974) <https://doi.org/10.1214/aos/1176342874>`_.

    Args:
        matrix: M, of shape (..., d, d), with d from 2 to 4096. Only its symmetric part counts,
            whose eigenvalues may have sizes up to 1e8. Zero is the uniform distribution.
        validate_args: whether to check the values.

    Example:
        >>> axes = Bingham(torch.diag(torch.tensor([0.0, -40.0, -900.0])))
        >>> axes.variance
        tensor([9.8678e-01, 1.2665e-02, 5.5587e-04])
        >>> axes.rsample((5,)).shape
        torch.Size([5, 3])
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {"matrix": independent(real, 2)}  # type: ignore[misc]
    _event_ranks: ClassVar[dict[str, int]] = {"_matrix": 2}

    def __init__(self, matrix: Tensor, validate_args: bool | None = None) -> None:
        validation.check_vectors("matrix", matrix)
        dim = operator.index(matrix.size(-1))
        if matrix.dim() < 2 or operator.index(matrix.size(-2)) != dim:
            raise ValueError(f"matrix must have shape (..., d, d), but has {tuple(matrix.shape)}")
        _check_dimension("matrix", dim)
        super().__init__(matrix.shape[:-2], dim, validate_args)
        self._matrix = matrix
        if self._validate_args:
            validation.check_finite("matrix", matrix)

    @classmethod
    def fit(
        cls, x: ArrayLike, weights: ArrayLike | None = None, *, validate_args: bool | None = None
    ) -> Self:
        """The maximum-likelihood distribution, with a top eigenvalue of 0. It has no derivative.

        Args:
            x: unit vectors of shape (n, ..., d), which must span all d dimensions.
            weights: relative weights of shape (n, ...), whose batch broadcasts with x's.
            validate_args: whether to check the values. If not, a member of the batch that has no
                estimate gets NaN.
        """
        checks = cls._validates(validate_args)
        points = as_points(x, checks=checks)
        _check_dimension("x", points.shape[-1])
        matrix = fit_natural(mean_and_scatter(points, weights, checks)[1], "axes", checks)
        return cls(cast(matrix, result_dtype(points.dtype)), validate_args)

    def __repr__(self) -> str:
        return self._printed(matrix=(self.dim, self.dim))

    @property
    def matrix(self) -> Tensor:
        """M as it was given, of shape (..., d, d)."""
        return expanded(self._matrix, self._batch_shape + self._event_shape + self._event_shape)

    @property
    def angle(self) -> Angle:
        """The distribution of the angle from `mode`, from 0 to pi, for d up to 4.

        `angle.icdf(0.95 / 2)` is the radius of the two opposite caps that hold 95% of the mass.
        """
        if self.dim > 4:
            raise _NoAngleError(
                f"Bingham has an angle up to dimension 4, but this one has dimension {self.dim}: "
                "measure the angles of its samples from its mode"
            )
        return super().angle

    def _marginal(self) -> BinghamMarginal:
        return BinghamMarginal(self)

    @property
    def mean(self) -> Tensor:
        """Zero, since x and -x are equally likely."""
        matrix, is_valid = finite_rows(self._matrix, 2)
        return self._as_moment(0 * matrix[..., 0] + 0, is_valid)  # Adding 0 turns -0 into 0.

    @property
    def mode(self) -> Tensor:
        """The top eigenvector, signed so that its largest coordinate is positive."""
        return self._as_moment(principal_axis(to_widest(self._matrix)))

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        return self.covariance_matrix.diagonal(0, -2, -1)

    @property
    def covariance_matrix(self) -> Tensor:
        """E[xx'], which is also called the scatter matrix or the orientation tensor."""
        cumulants = self._cumulants()
        scatter = nan_unless(cumulants.mean(), cumulants.is_valid, event_rank=2)
        return expanded(cast(scatter, self._matrix.dtype), self.matrix.shape)

    def _cumulants(self) -> Cumulants:
        if self.dim <= MOST_DIMENSIONS:
            return SmallCumulants(to_widest(self._matrix), "axes", self._validate_args)
        return Cumulants(to_widest(self._matrix), "axes")

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        matrix, (rows, seed) = to_widest(self._matrix), self._rows_and_seed(shape, generator)
        return self._as_samples(*draw(matrix, rows, seed, generator, "axes", self._validate_args))

    @keeps_digits
    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        cumulants, dtype = self._cumulants(), result_dtype(self._dtype, value.dtype)
        matrix, is_small = cumulants.natural, self.dim <= MOST_DIMENSIONS
        shift = offset - cumulants.log_partition()
        is_fused = is_small and not is_differentiated(matrix, value) and has_kernels(value)
        if is_fused and is_pairwise(value.shape, matrix.shape[:-1]):
            (products, is_valid), weights = as_linear(matrix, value)
            density = dot_table(products, weights, shift, dtype)
        else:
            x, is_valid = directions(to_widest(value))
            # Where xx' is small, all pairs take one matrix product.
            exponent = (
                inner(x[..., None] * x[..., None, :], matrix)
                if is_small
                else _quadratic_form(matrix, x)
            )
            density = cast(exponent + shift, dtype)
        return nan_unless(density, cumulants.is_valid, is_valid)


def _check_dimension(name: str, dim: int) -> None:
    if dim > _MOST_DIMENSIONS:
        raise ValueError(
            f"{name} has dimension {dim}, above the Bingham distribution's limit of "
            f"{_MOST_DIMENSIONS}. Watson has axes of any dimension."
        )


def _along_and_across(matrix: Tensor, law: Watson) -> tuple[Tensor, Tensor, Tensor | None]:
    """The parts of the matrix's trace along the axis and across it, and the mask of good axes."""
    axis, is_valid = finite_rows(normalized(law._vector), 1)
    along = _quadratic_form(matrix, axis)
    return along, matrix.diagonal(0, -2, -1).sum(-1) - along, is_valid


def _quadratic_form(matrix: Tensor, x: Tensor) -> Tensor:
    return dot(dot(matrix, x[..., None, :]), x)


@register_divergence(Watson, Bingham)
def _kl_watson_bingham(p: Watson, q: Bingham, dtype: torch.dtype) -> Tensor:
    p, cumulants = p._upcast(), q._cumulants()
    (along, across, is_valid), means = _along_and_across(cumulants.natural, p), p._mean_squares()
    exponent = multiply(along, means.cosine) + multiply(across, means.sine / (p.dim - 1))
    kl = not_negative(p._kl_to_uniform() - exponent + cumulants.log_partition())
    return nan_unless(kl, cumulants.is_valid, is_valid)


@register_divergence(Bingham, Watson)
def _kl_bingham_watson(p: Bingham, q: Watson, dtype: torch.dtype) -> Tensor:
    cumulants, q = p._cumulants(), q._upcast()
    along, _, is_valid = _along_and_across(cumulants.mean(), q)
    cross = multiply(q._concentration, along) - q._log_partition()
    kl = not_negative(cumulants.kl_to_uniform() - cross)
    return nan_unless(kl, cumulants.is_valid, is_valid)


register_divergence(Bingham, Bingham)(kl_within_family)
register_divergence(SphericalUniform, Bingham)(kl_from_uniform)
