"""What the Bingham, Kent and matrix distributions share: a density exp(<natural, T(x)> - L)."""

from typing import Self

import torch
from torch import Generator, Tensor

from . import _validation
from ._base import ManifoldDistribution
from ._geometry import expanded
from ._ops.core import new_seed
from ._ops.cumulants import Cumulants
from ._ops.masking import nan_unless
from ._precision import cast, result_dtype
from ._uniform import UniformDistribution


class ExponentialDistribution(ManifoldDistribution):
    """Its entropy, moments and divergences all come from the cumulants of the statistic T."""

    @property
    def _like(self) -> Tensor:
        """The parameter whose dtype and device the samples have."""
        raise NotImplementedError

    @property
    def _device(self) -> torch.device:
        return self._like.device

    @property
    def _sample_dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of entropies and divergences."""
        return result_dtype(self._like.dtype)

    def _cumulants(self) -> Cumulants:
        raise NotImplementedError

    def _rows_and_seed(self, shape: torch.Size, generator: Generator | None) -> tuple[Tensor, ...]:
        """The arguments that every sampling op takes after the parameter."""
        _validation.check_generator(generator, self._like.device)
        return self._like.new_zeros(()).expand(shape), new_seed(self._like, generator)

    def _as_samples(self, points: Tensor, *masks: Tensor | None) -> Tensor:
        """In the dtype of samples, with NaN where a mask is false."""
        return cast(nan_unless(points, *masks, event_rank=len(self._event_shape)), self._like.dtype)

    def _as_moment(self, points: Tensor, *masks: Tensor | None) -> Tensor:
        return expanded(self._as_samples(points, *masks), self._batch_shape + self._event_shape)

    def _as_log_density(self, density: Tensor, value: Tensor, *masks: Tensor | None) -> Tensor:
        return cast(nan_unless(density, *masks), result_dtype(self._dtype, value.dtype))

    def _check_value(self, value: Tensor) -> None:
        super()._check_value(value)
        _validation.check_same_device("value", value, "the distribution", self._like)

    def _kl_to_uniform(self) -> Tensor:
        own = self._cumulants()
        return cast(nan_unless(own.kl_to_uniform(), own.is_valid), self._dtype)

    def _kl_to(self, other: Self) -> Tensor:
        shape = self._joint_shape(other)
        _validation.check_same_device("p", self._like, "q", other._like)
        return expanded(
            cast(self._divergence(other), result_dtype(self._dtype, other._dtype)), shape
        )

    def _divergence(self, other: Self) -> Tensor:
        p, q = self._cumulants(), other._cumulants()
        return nan_unless(p.kl_to(q), p.is_valid, q.is_valid)


def kl_from_uniform(p: UniformDistribution, q: ExponentialDistribution) -> Tensor:
    shape, own = p._joint_shape(q), q._cumulants()
    kl = nan_unless(own.kl_from_uniform(), own.is_valid)
    return expanded(cast(kl, result_dtype(p.dtype, q._dtype)), shape)
