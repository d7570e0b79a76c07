"""What the distributions on frames and on rotations share."""

import operator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint, independent, real

from .._core import validation
from .._core.distribution import ManifoldDistribution
from .._core.gradients import nan_unless
from .._exponential import Cumulants, ExponentialDistribution
from .._frames.nearest import nearest, orthonormalized
from .._tensors.geometry import expanded, with_rank
from .._tensors.precision import result_dtype, to_widest
from .._tensors.torch_internals import has_values
from ..estimation.axis import weight_shares
from ..estimation.data import ArrayLike, as_tensor, spoil
from ..estimation.natural import fit_natural
from .constraints import _Frames


class FrameDistribution(ManifoldDistribution):
    """A distribution of matrices with orthonormal columns."""

    support: _Frames

    def _log_volume(self) -> float:
        return self.support.log_volume(*self._event_shape)

    def _check_value(self, value: Tensor) -> None:
        check_matrices("value", value)
        if value.shape[-2:] != self._event_shape:
            raise ValueError(
                f"value has matrices of shape {tuple(value.shape[-2:])}, "
                f"but the distribution has {tuple(self._event_shape)}"
            )
        self._check_device("value", value)
        if self._validate_args:
            check_support("value", value, self.support)


class MatrixDistribution(ExponentialDistribution, FrameDistribution):
    """The density exp(tr(F'X) - L(F))."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {"natural": independent(real, 2)}  # type: ignore[misc]
    _event_ranks: ClassVar[dict[str, int]] = {"_natural": 2}

    def __init__(self, natural: Tensor, validate_args: bool | None = None) -> None:
        check_matrices("natural", natural)
        event_shape = torch.Size([operator.index(size) for size in natural.shape[-2:]])
        self._check_size("natural", *event_shape)
        super().__init__(natural.shape[:-2], event_shape, validate_args)
        self._natural = natural
        if self._validate_args:
            validation.check_finite("natural", natural)

    @classmethod
    def fit(
        cls, x: ArrayLike, weights: ArrayLike | None = None, *, validate_args: bool | None = None
    ) -> Self:
        """The maximum-likelihood distribution, whose mean is the data's. It has no derivative.

        Args:
            x: observations along the first axis, of shape (count, ..., n, p).
            weights: relative weights of shape (count, ...), whose batch broadcasts with x's.
            validate_args: whether to check the values. If not, a member of the batch that has no
                estimate gets NaN.
        """
        x, checks = as_tensor("x", x), cls._validates(validate_args)
        check_matrices("x", x)
        cls._check_size("x", *x.shape[-2:])
        if x.dim() < 3 or (checks and not len(x)):
            raise ValueError(f"x must stack one or more matrices, but has shape {tuple(x.shape)}")
        if checks:
            check_support("x", x, cls.support)
        shares, (frames, is_valid) = weight_shares(weights, x, 2, checks), orthonormalized(x)
        if is_valid is not None:
            shares = spoil(shares, with_rank(is_valid[..., None, None], shares.dim()))
        mean = (shares * with_rank(frames, shares.dim())).sum(0)
        natural = fit_natural(mean if len(x) else mean * torch.nan, cls.support.name, checks)
        return cls(natural.to(result_dtype(x.dtype)), validate_args)

    def __repr__(self) -> str:
        return self._printed(natural=self._event_shape)

    @property
    def natural(self) -> Tensor:
        """The parameter F, of shape (..., n, p)."""
        return expanded(self._natural, self._batch_shape + self._event_shape)

    @property
    def mean(self) -> Tensor:
        """E[X], whose singular values are below 1."""
        cumulants = self._cumulants()
        return self._as_moment(cumulants.mean(), cumulants.is_valid)

    @property
    def mode(self) -> Tensor:
        """The point nearest to `natural`. Where several tie it has no derivative."""
        return self._as_moment(nearest(to_widest(self._natural), self.support.name))

    @property
    def variance(self) -> Tensor:
        """Not implemented."""
        raise NotImplementedError(f"{type(self).__name__} has no variance: take that of samples")

    def _cumulants(self) -> Cumulants:
        return Cumulants(to_widest(self._natural), self.support.name)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        cumulants, (x, is_valid) = self._cumulants(), orthonormalized(value)
        density = cumulants.log_density(x, offset, result_dtype(self._dtype, value.dtype))
        return nan_unless(density, cumulants.is_valid, is_valid)

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        raise NotImplementedError


def check_matrices(name: str, matrices: Any) -> None:
    if not isinstance(matrices, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(matrices).__name__}")
    validation.check_dtype(name, matrices.dtype)
    if matrices.dim() < 2:
        raise ValueError(f"{name} must hold matrices, but has shape {tuple(matrices.shape)}")


def check_support(name: str, matrices: Tensor, support: _Frames) -> None:
    if has_values(matrices):
        message = (
            f"{name} must hold {support.name}, which have {support.definition}. torch.distributions"
            f".transform_to(torch_vmf.matrix.constraints.{support.name}) finds the nearest ones."
        )
        validation.check_all((support.check(matrices.detach()), message))
