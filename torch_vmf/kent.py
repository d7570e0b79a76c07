"""The Kent distribution of directions with elliptical contours."""

import functools
import math
import operator
from typing import ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, nonnegative, real
from torch.nn.functional import pad

from ._backends.onnx import keeps_digits
from ._core import validation
from ._core.distribution import SphericalDistribution, register_divergence
from ._core.gradients import Masked, all_of, finite_rows, multiply, nan_unless
from ._core.rows import normalized
from ._exponential import ExponentialDistribution
from ._quadratic import kent
from ._quadratic.kent_frame import Exponent, Turn, mean_exponent, orthonormal
from ._quadratic.kent_sample import SampleKent
from ._quadratic.marginal import KentMarginal
from ._symmetric.distribution import DistributionWithAngle
from ._symmetric.normalizer import term
from ._symmetric.vmf_kl import kl_from_moments
from ._tensors.geometry import dot, expanded
from ._tensors.precision import cast, not_negative, result_dtype, to_widest
from .estimation.data import ArrayLike, as_points
from .estimation.kent import fit_kent
from .matrix._base import check_support
from .matrix.constraints import frames
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher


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
        concentration: :math:`\kappa`, from 0 to 1e14; a number or a tensor of shape (...).
        ovalness: :math:`\beta`, of size up to 1e14; a number or a tensor of shape (...). At 0 this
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
    def fit(
        cls, x: ArrayLike, weights: ArrayLike | None = None, *, validate_args: bool | None = None
    ) -> Self:
        """The maximum-likelihood distribution, which may be bimodal. It has no derivative.

        Its frame is a rotation, and its ovalness is not negative.

        Args:
            x: unit vectors of shape (n, ..., 3).
            weights: relative weights of shape (n, ...), whose batch broadcasts with x's.
            validate_args: whether to check the values. If not, a member of the batch that has no
                estimate gets NaN.
        """
        checks = cls._validates(validate_args)
        points = as_points(x, checks=checks)
        if points.shape[-1] != 3:
            raise ValueError(f"x must have shape (n, ..., 3), but has {tuple(points.shape)}")
        fitted = fit_kent(points, weights, checks)
        frame, parameters = (cast(part, result_dtype(points.dtype)) for part in fitted)
        return cls(frame, parameters[..., 0], parameters[..., 1], validate_args)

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
    def log_partition(self) -> Tensor:
        """The log of the unnormalised density's mean under the uniform distribution.

        `log_prob_wrt_uniform(x)` is the exponent at x, less this.
        """
        return expanded(cast(self._term("log_partition"), self._dtype), self._batch_shape)

    @property
    def mean(self) -> Tensor:
        """E[x], which lies along g1 inside the sphere."""
        return self._as_moment(Turn.apply(self._frame, pad(self._terms("mean"), (0, 2))))

    @property
    def mode(self) -> Tensor:
        """g1 or, of two modes, the one towards the major axis."""
        k, ovalness = to_widest(self.concentration), to_widest(self.ovalness)
        pairs, is_valid = finite_rows(torch.stack([k.where(k >= 0, math.nan), ovalness], -1), 1)
        k, ovalness = pairs.unbind(-1)
        is_bimodal = 2 * ovalness.abs() > k
        cosine = k.where(is_bimodal, 0) / (2 * ovalness.abs()).where(is_bimodal, 1)
        sine = (1 - cosine**2).sqrt().where(is_bimodal, 0)
        local = cosine.where(is_bimodal, 1), sine * (ovalness > 0), sine * (ovalness < 0)
        return self._as_moment(Turn.apply(self._frame, torch.stack(local, -1)), is_valid)

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        (variances, is_valid), (frame, is_frame) = self._variances(), orthonormal(self._frame)
        return self._as_moment(dot(frame * frame, variances[..., None, :]), is_valid, is_frame)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the coordinates, of shape (..., 3, 3)."""
        (variances, is_valid), (frame, is_frame) = self._variances(), orthonormal(self._frame)
        scaled = (frame * variances[..., None, :])[..., None, :]
        covariance = dot(scaled, frame[..., None, :, :])
        covariance = nan_unless(covariance, is_valid, is_frame, event_rank=2)
        return expanded(cast(covariance, self._frame.dtype), self.frame.shape)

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

    def _scalars(self) -> tuple[Tensor, Tensor]:
        """The concentration and the ovalness. With validation on, raises if they are too large."""
        k, ovalness = self._concentration, self._ovalness
        insists = not torch.compiler.is_compiling() and validation.insists_on_range.get()
        if self._validate_args or insists:
            sizes = torch.maximum(k.detach(), ovalness.detach().abs())
            validation.check_range(
                "the concentration or the ovalness has a value", sizes, kent.LARGEST
            )
        return k, ovalness

    def _terms(self, names: str) -> Tensor:
        return kent.terms(*self._scalars(), names)

    def _term(self, name: str) -> Tensor:
        return self._terms(name).squeeze(-1)

    def _variances(self) -> Masked:
        """Along the frame's axes. The first is the slope of E[x_1] in the concentration."""
        along = kent.terms(*self._scalars(), "mean", order=1)[..., 0, :]
        return finite_rows(torch.cat([along, self._terms("x2x2 x3x3")], -1), 1)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        rows, seed = self._rows_and_seed(shape, generator)
        local = SampleKent.apply(*self._scalars(), rows, seed, generator)
        return cast(Turn.apply(self._frame, local), self._frame.dtype)

    @keeps_digits
    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        exponent = Exponent.apply(self._frame, value, self._concentration, self._ovalness)
        return cast(exponent + (offset - self._term("log")), result_dtype(self._dtype, value.dtype))

    def _kl_to_uniform(self) -> Tensor:
        return cast(self._term("kl"), self._dtype)

    def _kl_from(
        self, to_uniform: Tensor, mean: Tensor, variances: Tensor, is_valid: Tensor | None
    ) -> Tensor:
        """From any law with this divergence to the uniform law, and these moments in the frame."""
        exponent, is_in_range = mean_exponent(self._concentration, self._ovalness, mean, variances)
        kl = not_negative(to_uniform + self._term("log") - exponent)
        return nan_unless(kl, is_valid, is_in_range)


@register_divergence(Kent, Kent)
def _kl_kent_kent(p: Kent, q: Kent, dtype: torch.dtype) -> Tensor:
    terms, is_valid = finite_rows(p._terms("kl mean u uu x2x2 x3x3"), 1)
    to_uniform, mean, offset = terms[..., :3].unbind(-1)
    variances = terms[..., 3:] - pad((offset * offset)[..., None], (0, 2))
    axes, others = orthonormal(p._frame), orthonormal(q._frame)
    cosines = dot(others.values.mT[..., None, :], axes.values.mT[..., None, :, :])
    moments = cosines[..., 0] * mean[..., None], dot(cosines * cosines, variances[..., None, :])
    return q._kl_from(to_uniform, *moments, all_of(is_valid, axes.is_valid, others.is_valid))


@register_divergence(SphericalUniform, Kent)
def _kl_uniform_kent(p: SphericalUniform, q: Kent, dtype: torch.dtype) -> Tensor:
    """Under the uniform distribution the exponent has the mean 0."""
    return not_negative(q._term("log_partition"))


_SHORT = 1e-4  # Below this concentration, the leading term of a series serves.


@register_divergence(VonMisesFisher, Kent)
def _kl_vmf_kent(p: VonMisesFisher, q: Kent, dtype: torch.dtype) -> Tensor:
    p, (axes, is_frame) = p._upcast(), orthonormal(q._frame)
    # The covariance is across I + stretch vv'. `p.covariance_matrix` has only one derivative.
    law = p._parameters
    axis, k = law.polar(_SHORT)
    across, versine = law.term("a_over_k"), term("mean", k, 3)
    stretch = torch.where(k < _SHORT, -2 / 45, multiply(versine, 2 - versine) - 3 * across)
    vector = torch.where(k[..., None] < _SHORT, law.natural(), normalized(axis))
    moments = torch.broadcast_tensors(p.mean, vector, across[..., None], stretch[..., None])
    rows, is_valid = finite_rows(torch.stack(moments, -2), 2)
    mean, vector = dot(axes.mT[..., None, :, :], rows[..., :2, None, :]).unbind(-2)
    variances = rows[..., 2, :] + rows[..., 3, :] * vector * vector
    return q._kl_from(p._kl_to_uniform(), mean, variances, all_of(is_frame, is_valid))


@register_divergence(Kent, VonMisesFisher)
def _kl_kent_vmf(p: Kent, q: VonMisesFisher, dtype: torch.dtype) -> Tensor:
    terms, is_valid = finite_rows(p._terms("kl mean versine"), 1)
    (axes, is_frame), law = orthonormal(p._frame), q._upcast()._parameters
    to_uniform, cosine, versine = terms.unbind(-1)
    kl = kl_from_moments(axes[..., 0], to_uniform, cosine, versine, law, dtype)
    return nan_unless(kl, is_valid, is_frame)
