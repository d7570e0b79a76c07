"""The Kent distribution of directions with elliptical contours."""

import functools
import math
import operator
from typing import ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import register_kl
from torch.distributions.constraints import Constraint, nonnegative, real

from ._core import validation
from ._core.distribution import SphericalDistribution
from ._core.gradients import Masked, all_of, directions, finite_rows, nan_unless
from ._exponential import Cumulants, ExponentialDistribution, inner, kl_from_uniform
from ._oval import KentMarginal
from ._quadratic import kent
from ._quadratic.kent_sample import SampleKent
from ._symmetric.distribution import DistributionWithAngle
from ._tensors.geometry import across, dot, expanded, row_dot
from ._tensors.precision import cast, constant, result_dtype, to_widest
from .estimation.axis import mean_and_scatter
from .estimation.data import ArrayLike, as_points
from .estimation.kent import FitKent
from .matrix._base import check_support
from .matrix.constraints import frames
from .uniform import SphericalUniform


class Kent(ExponentialDistribution, DistributionWithAngle, SphericalDistribution):
    r"""The distribution of directions in three dimensions with elliptical contours.

    .. math::
        p(x) = \frac{1}{c} \exp\left(\kappa\, g_1^\top x
            + \beta \left[(g_2^\top x)^2 - (g_3^\top x)^2\right]\right), \quad
        c = 2 \pi \int_{-1}^1 e^{\kappa t} I_0\left(\beta (1 - t^2)\right) dt

    It has one mode while :math:`2 |\beta| \le \kappa`, and two beyond that. See
    `Kent (1982) <https://doi.org/10.1111/j.2517-6161.1982.tb01189.x>`_.

    Args:
        frame: orthonormal matrices of shape (..., 3, 3). The columns are the mean direction g1, the
            major axis g2 and the minor axis g3.
        concentration: :math:`\kappa`, from 0 to 1e8; a number or a tensor of shape (...).
        ovalness: :math:`\beta`, of size up to 1e8; a number or a tensor of shape (...). At 0 this
            is `VonMisesFisher`. A negative one swaps the major and minor axes.
        validate_args: whether to check the values.

    Example:
        >>> directions = Kent(torch.eye(3), 10.0, 5.0)
        >>> directions.mean
        tensor([0.8228, 0.0000, 0.0000])
        >>> directions.variance
        tensor([0.0286, 0.2484, 0.0461])
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "frame": frames,
        "concentration": nonnegative,
        "ovalness": real,
    }
    _broadcasts_columns = False
    _event_ranks: ClassVar[dict[str, int]] = {"_frame": 2, "_concentration": 0, "_ovalness": 0}

    def __init__(
        self,
        frame: Tensor,
        concentration: Tensor | float,
        ovalness: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        validation.check_vectors("frame", frame)
        if [operator.index(size) for size in frame.shape[-2:]] != [3, 3]:
            raise ValueError(f"frame must have shape (..., 3, 3), but has {tuple(frame.shape)}")
        k = validation.as_scalars("concentration", concentration, frame.dtype, frame.device)
        beta = validation.as_scalars("ovalness", ovalness, frame.dtype, frame.device)
        validation.check_same_device("concentration", k, "frame", frame)
        validation.check_same_device("ovalness", beta, "frame", frame)
        join = functools.partial(validation.joint_shape, "frame, concentration and ovalness")
        super().__init__(join(join(frame.shape[:-2], k.shape), beta.shape), 3, validate_args)
        self._frame, self._concentration, self._ovalness = frame, k, beta
        if not self._broadcasts_columns:
            named = ("concentration", k), ("ovalness", beta)
            for (label, scalars), (name, other) in (named, named[::-1]):
                validation.refuse_column("frame[..., 0]", frame[..., 0], scalars, label)
                validation.refuse_column(f"{name}[..., None]", other[..., None], scalars, label)
        if self._validate_args:
            self._check_parameters()

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The maximum-likelihood distribution, which may be bimodal. It has no derivative.

        Its frame is a rotation, and its ovalness is not negative.

        Args:
            x: unit vectors of shape (n, ..., 3).
            weights: relative weights of shape (n, ...), whose batch broadcasts with x's.
        """
        points = as_points(x)
        if points.shape[-1] != 3:
            raise ValueError(f"x must have shape (n, ..., 3), but has {tuple(points.shape)}")
        fitted = FitKent.apply(*mean_and_scatter(points, weights))
        frame, parameters = (cast(part, result_dtype(points.dtype)) for part in fitted)
        return cls(frame, parameters[..., 0], parameters[..., 1])

    def __repr__(self) -> str:
        return self._printed(frame=(3, 3), concentration=(), ovalness=())

    @property
    def frame(self) -> Tensor:
        """The columns g1, g2 and g3, of shape (..., 3, 3)."""
        return expanded(self._frame, (*self._batch_shape, 3, 3))

    @property
    def concentration(self) -> Tensor:
        """The concentrations, with the batch's shape."""
        return expanded(self._concentration, self._batch_shape)

    @property
    def ovalness(self) -> Tensor:
        """The ovalness, with the batch's shape."""
        return expanded(self._ovalness, self._batch_shape)

    @property
    def mean(self) -> Tensor:
        """E[x], which lies along g1 inside the sphere."""
        cumulants, (frame, is_valid) = self._cumulants(), self._axes()
        return self._as_moment(
            cumulants.mean()[..., 0, :1] * frame[..., 0], cumulants.is_valid, is_valid
        )

    @property
    def mode(self) -> Tensor:
        """g1 or, of two modes, the one towards the major axis."""
        (parameters, is_finite), (frame, is_valid) = finite_rows(self._pairs(), 1), self._axes()
        k, ovalness = parameters.split(1, -1)
        is_bimodal = 2 * ovalness.abs() > k
        cosine = k.where(is_bimodal, 0) / (2 * ovalness.abs()).where(is_bimodal, 1)
        major = frame[..., 1].where(ovalness > 0, frame[..., 2])
        side = cosine * frame[..., 0] + (1 - cosine**2).sqrt() * major
        return self._as_moment(side.where(is_bimodal, frame[..., 0]), is_finite, is_valid)

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        return self.covariance_matrix.diagonal(0, -2, -1)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the coordinates, of shape (..., 3, 3)."""
        cumulants, (frame, is_valid) = self._cumulants(), self._axes()
        # E[t^2] - E[t]^2 would cancel in a tight distribution.
        along = cumulants.covariance(kent.as_natural(constant([1, 0], frame)))[..., 0, :1]
        variances = torch.cat([along, cumulants.mean()[..., 1, 1:]], -1)
        scaled = (frame * variances[..., None, :])[..., None, :]
        covariance = dot(scaled, frame[..., None, :, :])
        covariance = nan_unless(covariance, cumulants.is_valid, is_valid, event_rank=2)
        return expanded(cast(covariance, self._frame.dtype), self.frame.shape)

    @property
    def _like(self) -> Tensor:
        return self._frame

    @property
    def _dtype(self) -> torch.dtype:
        return result_dtype(self._frame.dtype, self._concentration.dtype, self._ovalness.dtype)

    def _marginal(self) -> KentMarginal:
        return KentMarginal(self)

    def _check_parameters(self) -> None:
        check_support("frame", self._frame, frames)
        validation.check_finite("concentration", self._concentration)
        validation.check_within("concentration", self._concentration, nonnegative)
        validation.check_finite("ovalness", self._ovalness)

    def _axes(self) -> Masked:
        """The frame, made exactly orthonormal by Gram and Schmidt's method, which keeps g1."""
        frame, is_finite = finite_rows(to_widest(self._frame), 2)
        g1, g2, g3 = frame.unbind(-1)
        g1, has_first = directions(g1)
        g2, has_second = directions(across(g2, g1))
        normal = torch.linalg.cross(g1, g2)
        g3 = normal * torch.where(row_dot(normal, g3) < 0, -1, 1)
        return Masked(torch.stack([g1, g2, g3], -1), all_of(is_finite, has_first, has_second))

    def _pairs(self) -> Tensor:
        """Vectors of the concentration, which is NaN if it is negative, and the ovalness."""
        k, ovalness = torch.broadcast_tensors(
            to_widest(self._concentration), to_widest(self._ovalness)
        )
        return torch.stack([k.where(k >= 0, math.nan), ovalness], -1)

    def _cumulants(self) -> Cumulants:
        return Cumulants(kent.as_natural(self._pairs()), "diagonal")

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        (parameters, is_finite), (frame, is_valid) = finite_rows(self._pairs(), 1), self._axes()
        local = SampleKent.apply(parameters, *self._rows_and_seed(shape, generator))
        return self._as_samples(dot(frame, local[..., None, :]), is_finite, is_valid)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        cumulants, (frame, is_valid), (x, is_unit) = (
            self._cumulants(),
            self._axes(),
            directions(to_widest(value)),
        )
        local = dot(frame.mT, x[..., None, :])
        density = (
            inner(cumulants.natural, torch.stack([local, local * local], -2))
            - cumulants.log_partition()
        )
        return self._as_log_density(density + offset, value, cumulants.is_valid, is_valid, is_unit)

    def _divergence(self, other: Self) -> Tensor:
        p, q, axes, others = self._cumulants(), other._cumulants(), self._axes(), other._axes()
        # In the other's frame, x has the mean C E[x] and the squares C^2 E[x^2].
        cosines = dot(others.values.mT[..., None, :], axes.values.mT[..., None, :, :])
        mixing = torch.stack([cosines, cosines * cosines], -3)
        kl = p.kl_to(q, lambda mean: dot(mixing, mean[..., None, :]))
        return nan_unless(kl, p.is_valid, q.is_valid, axes.is_valid, others.is_valid)


register_kl(Kent, Kent)(Kent._kl_to)
register_kl(SphericalUniform, Kent)(kl_from_uniform)
