"""The von Mises-Fisher distribution."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ._core import validation
from ._core.distribution import SphericalDistribution, register_divergence
from ._core.gradients import multiply
from ._core.op import is_differentiated
from ._core.rows import CoordinateVariance, normalized
from ._symmetric.density import LogProb
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import FamilyMarginal, Marginal, Moments
from ._symmetric.normalizer import terms
from ._symmetric.overlap import MGF, Overlap
from ._symmetric.parameters import SMOOTH_BELOW, Natural, Parameters, parameters
from ._symmetric.vmf_kl import Divergence, kl_from_moments
from ._tensors.geometry import expanded
from ._tensors.precision import result_dtype, to_widest
from .estimation.data import ArrayLike
from .estimation.ranks import Group
from .estimation.resultant import estimate_parameters
from .uniform import SphericalUniform


class VonMisesFisher(DirectedDistribution):
    r"""The von Mises-Fisher distribution on the unit vectors :math:`x` of :math:`d` dimensions.

    .. math:: p(x) = \frac{\kappa^{d/2-1}}{(2\pi)^{d/2} I_{d/2-1}(\kappa)} \exp(\kappa \mu \cdot x)

    Here :math:`I` is the modified Bessel function of the first kind. See
    `Fisher (1953) <https://doi.org/10.1098/rspa.1953.0064>`_, and
    `Davidson et al. (2018) <https://arxiv.org/abs/1804.00891>`_ for its use in a VAE.

    Args:
        loc: the mean directions :math:`\mu`, as unit vectors of shape (..., d) with d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of shape (...); 0 is uniform.
        validate_args: whether to check the values.

    Example:
        >>> vmf = VonMisesFisher.from_direction(torch.ones(768), 50.0)
        >>> vmf.rsample((5,)).shape
        torch.Size([5, 768])
        >>> round(vmf.log_prob(vmf.loc).item(), 3)
        1507.097
    """

    _family = "vmf"
    _concentration: Any = None  # `from_natural` sets only `_vector`.

    @classmethod
    def from_natural(cls, natural: Tensor, validate_args: bool | None = None) -> Self:
        """The distribution with `concentration * loc = natural`.

        Zero is the uniform distribution, whose `loc` is the first axis. Gradients are right there,
        so `natural` can be the output of a layer that starts at zero.

        Args:
            natural: vectors of shape (..., d), of any finite length.
            validate_args: whether to check the values.

        Example:
            >>> VonMisesFisher.from_natural(torch.tensor([3.0, 4.0])).concentration
            tensor(5.)
        """
        validation.check_vectors("natural", natural)
        law = cls.__new__(cls)
        SphericalDistribution.__init__(law, natural.shape[:-1], natural.size(-1), validate_args)
        law._vector = natural
        if law._validate_args:
            validation.check_natural(natural)
        return law

    @classmethod
    def fit(
        cls,
        x: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        classes: int | None = None,
        bias_corrected: bool = False,
        group: Group = None,
        validate_args: bool | None = None,
    ) -> Self:
        """The maximum-likelihood estimate.

        Args:
            x: unit vectors (n, ..., d): a tensor, an array, a DataFrame or a sparse matrix.
            weights: relative weights of shape (n, ...), whose batch broadcasts with x's.
            labels: each row's class, of shape (n,), counted from 0. The batch then has one
                distribution for each class, on a new first axis.
            classes: how many classes there are; by default the largest label plus 1.
            bias_corrected: whether to correct the concentration, which maximum likelihood
                overstates when points are few for their dimension.
            group: a `torch.distributed` process group whose ranks each pass some of the rows.
            validate_args: whether to check the values. If not, a member of the batch that has no
                estimate gets NaN.

        Example:
            >>> VonMisesFisher.fit(torch.tensor([[0.6, 0.8], [0.8, 0.6]])).loc
            tensor([0.7071, 0.7071])
        """
        checks = cls._validates(validate_args)
        loc, k = estimate_parameters(x, weights, bias_corrected, group, labels, classes, checks)
        return cls(loc, k, validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean directions (..., d). A `loc` given to the constructor comes back as it was."""
        # Dynamo cannot trace `super().loc`.
        is_given = self._is_unit and not isinstance(self._parameters, Natural)
        return self._per_coordinate(self._vector) if is_given else self._axis()

    @property
    def concentration(self) -> Tensor:
        """The concentrations, with the batch's shape."""
        k = self._parameters.concentration()
        return expanded(k if k is self._concentration else k.to(self._dtype), self._batch_shape)

    @property
    def natural(self) -> Tensor:
        """`concentration * loc`, in float32 at least. Its gradient is right at zero."""
        return expanded(
            self._parameters.natural(self._dtype), self._batch_shape + self._event_shape
        )

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        law = self._parameters
        is_smoothed = isinstance(law, Natural) and is_differentiated(law.vector)
        if is_smoothed:
            law = Natural(to_widest(law.vector))
        vector, k = law.polar(SMOOTH_BELOW * is_smoothed)
        variance = CoordinateVariance.apply(vector, *terms(("variance", "a_over_k"), k, self.dim))
        if is_smoothed:
            stretch = multiply(law.elongation()[..., None], multiply(law.vector, law.vector))
            smooth = law.term("a_over_k")[..., None] + stretch
            variance = torch.where(k[..., None] < SMOOTH_BELOW, smooth, variance)
        return self._per_coordinate(variance)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the coordinates, of shape (..., d, d)."""
        # Up to k = d the two variances cancel, and far beyond it the elongation underflows.
        law, dim = self._upcast()._parameters, self.dim
        axis, k = law.polar(dim)
        along, across = terms(("variance", "a_over_k"), k, dim)
        scale = torch.where(k < dim, law.elongation() * dim**2, along - across)
        vector = torch.where(k[..., None] < dim, law.natural() / dim, normalized(axis))
        return self._covariance(scale, vector, self.variance)

    @property
    def log_partition(self) -> Tensor:
        """The log of the mean of exp(natural . x) under the uniform distribution."""
        return expanded(self._parameters.term("log_partition", self._dtype), self._batch_shape)

    def log_mgf(self, v: Tensor) -> Tensor:
        r"""The log of the moment-generating function, which bounds an expected softmax loss.

        .. math:: \log E[e^{v \cdot x}] = \log C_d(\kappa) - \log C_d(\lVert \kappa \mu + v \rVert)

        Here :math:`C_d` is the normalising constant.

        Args:
            v: any finite vectors of shape (..., d), which broadcast against the batch.

        Example:
            >>> VonMisesFisher(torch.tensor([1.0, 0.0, 0.0]), 10.0).log_mgf(torch.eye(2, 3))
            tensor([0.9047, 0.0449])
        """
        validation.check_vectors("v", v)
        if v.size(-1) != self.dim:
            raise ValueError(f"v has dimension {v.size(-1)}, but the distribution has {self.dim}")
        self._check_device("v", v)
        shape = validation.joint_shape("v and the distribution", v.shape[:-1], self._batch_shape)
        if self._validate_args:
            validation.check_finite("v", v)
        dtype = result_dtype(self._dtype, v.dtype)
        return expanded(Overlap.apply(*self._parameters, v, None, MGF, dtype), shape)

    @property
    def _parameters(self) -> Parameters:
        return parameters(self._vector, self._concentration)

    @property
    def _dtype(self) -> torch.dtype:
        k = self._vector if self._concentration is None else self._concentration
        return result_dtype(self._vector.dtype, k.dtype)

    @classmethod
    def _in_one_form(cls, laws: Sequence[Self]) -> Sequence[Self]:
        """Natural parameters if any has them, since only those have a gradient at zero."""
        laws = cls._true_of_all("_is_unit", laws)
        if any(law._concentration is None for law in laws):
            for law in laws:
                if law._concentration is not None:
                    law._vector, law._concentration = law.natural, None
                law._is_unit = True
        return laws

    def _axis(self) -> Tensor:
        return self._per_coordinate(normalized(self._parameters.polar().vector))

    def _marginal(self) -> Marginal:
        return FamilyMarginal("vmf", self._parameters.concentration(), self.dim, self._dtype)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        dtype = result_dtype(self._dtype, value.dtype)
        return LogProb.apply(value, self._vector, self._concentration, offset != 0, dtype)

    def _kl_to_uniform(self) -> Tensor:
        return self._parameters.term("kl", self._dtype)

    def _moments(self) -> Moments:
        names = "a", "mean", "variance", "a_over_k"
        return Moments(*terms(names, self._parameters.concentration(), self.dim))

    def _mean(self) -> Tensor:
        return self._parameters.mean(self._vector.dtype)


@register_divergence(SphericalUniform, VonMisesFisher)
def _kl_uniform_vmf(p: SphericalUniform, q: VonMisesFisher, dtype: torch.dtype) -> Tensor:
    return q._parameters.term("log_partition", dtype)


@register_divergence(DirectedDistribution, VonMisesFisher)
def _kl_to_vmf(p: DirectedDistribution, q: VonMisesFisher, dtype: torch.dtype) -> Tensor:
    if isinstance(p, VonMisesFisher):
        return Divergence.apply(p._vector, p._concentration, q._vector, q._concentration, dtype)
    p, law = p._upcast(), q._upcast()._parameters
    to_uniform, moments = p._marginal().kl_to_uniform(), p._moments()
    return kl_from_moments(p._vector, to_uniform, moments.cosine, moments.versine, law, dtype)
