"""What the uniform distributions on spheres and on frames share."""

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from . import _validation
from ._base import ManifoldDistribution
from ._geometry import expanded
from ._precision import cast, result_dtype
from ._runtime.onnx import keeps_digits


class UniformDistribution(ManifoldDistribution):
    """It has no parameters, only the dtype and the device of its samples."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}  # type: ignore[misc]
    _stored = "dtype", "device"

    def _place_on(self, dtype: torch.dtype | None, device: torch.device | str | int | None) -> None:
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        self.device = torch.empty(0, device=device).device
        _validation.check_dtype("dtype", self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The distribution on another device or in another dtype, given as for `Tensor.to`."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        new = self._copy()
        new._place_on(like.dtype, like.device)
        return new

    @property
    def mean(self) -> Tensor:
        return self._filled(0.0)

    @property
    def mode(self) -> Tensor:
        """NaN, since every point is one."""
        return self._filled(math.nan)

    @property
    def variance(self) -> Tensor:
        return self._filled(1 / self._event_shape[0])

    @property
    def _sample_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def _device(self) -> torch.device:
        return self.device

    def _widened(self) -> Self:
        return self.to(result_dtype(self.dtype))

    @keeps_digits
    def _filled(self, value: float) -> Tensor:
        shape = self._batch_shape + self._event_shape
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    @keeps_digits
    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        batch = value.shape[: -len(self._event_shape)]
        return value.new_full(batch, offset, dtype=result_dtype(self.dtype, value.dtype))

    def _kl_to_uniform(self) -> Tensor:
        return torch.zeros(self._batch_shape, dtype=result_dtype(self.dtype), device=self.device)


def kl_to_uniform(p: ManifoldDistribution, q: UniformDistribution) -> Tensor:
    shape, kl = p._joint_shape(q), p._kl_to_uniform()
    return expanded(cast(kl, result_dtype(kl.dtype, q.dtype)), shape)
