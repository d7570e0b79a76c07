"""What the laws on frames and on rotations share: the density exp(tr(F'X) - L(F))."""

import operator
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, independent, real

from .. import _validation
from .._autodiff import Underivable, new_seed
from .._base import ManifoldDistribution
from .._geometry import dot, expanded
from .._precision import not_negative, precise, result_dtype
from ..estimation.data import ArrayLike, as_tensor, as_weights
from . import _ops
from ._autodiff import Moments, Nearest
from .constraints import _Frames


class MatrixDistribution(ManifoldDistribution):
    arg_constraints: ClassVar[dict[str, Constraint]] = {"natural": independent(real, 2)}  # type: ignore[misc]
    support: _Frames
    _stored = ("_natural",)

    def __init__(self, natural: Tensor, validate_args: bool | None = None) -> None:
        self._check_matrices("natural", natural)
        event_shape = torch.Size([operator.index(size) for size in natural.shape[-2:]])
        super().__init__(natural.shape[:-2], event_shape, validate_args)
        self._natural = natural
        if self._validate_args:
            _validation.check_finite("natural", natural)

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The maximum-likelihood law: the one whose mean is the data's. It has no derivative.

        Args:
            x: observations along the first axis, of shape (count, ..., n, p).
            weights: not negative, of shape (count,) or (count, ...).
        """
        x = as_tensor("x", x)
        cls._check_matrices("x", x)
        if x.dim() < 3 or not len(x):
            raise ValueError(f"x must stack one or more matrices, but has shape {tuple(x.shape)}")
        cls._check_support("x", x)
        shares = _shares(x, weights)[..., None, None]
        mean = (shares * _orthonormalized(x)).sum(0)
        guard = 0 * Underivable.apply(mean, f"{cls.__name__}.fit has no derivative: detach x")
        natural = _ops.fit(cls.support.name, mean.detach()) + guard
        return cls(natural.to(result_dtype(x.dtype)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(natural: {self._batch_shape + self._event_shape})"

    @property
    def natural(self) -> Tensor:
        return self._per_entry(self._natural)

    @property
    def mean(self) -> Tensor:
        """E[X], whose singular values are below 1."""
        return self._per_entry(self._moments().mean())

    @property
    def mode(self) -> Tensor:
        """The point nearest to `natural`. Where several tie it has no derivative."""
        return self._per_entry(Nearest.apply(precise(self._natural), self.support.name))

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        natural, seed = precise(self._natural.detach()), new_seed(self._natural, generator)
        return _ops.draw(self.support.name, natural, seed, list(shape)).to(self._natural.dtype)

    def _log_volume(self) -> float:
        return self.support.log_volume(*self._event_shape)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        moments = self._moments()
        density = _inner(_orthonormalized(value), moments.natural) - moments.log_partition()
        return (density + offset).to(result_dtype(self._natural.dtype, value.dtype))

    def _kl_to_uniform(self) -> Tensor:
        moments = self._moments()
        kl = _inner(moments.natural, moments.mean()) - moments.log_partition()
        return not_negative(kl).to(result_dtype(self._natural.dtype))

    def _kl_to(self, other: Self) -> Tensor:
        if self._event_shape != other._event_shape:
            raise ValueError(
                f"p has matrices of shape {tuple(self._event_shape)}, "
                f"but q has {tuple(other._event_shape)}"
            )
        shape = _validation.joint_shape("p and q", self._batch_shape, other._batch_shape)
        _validation.check_same_device("p", self._natural, "q", other._natural)
        p, q = self._moments(), other._moments()
        mean = p.mean()
        kl = _inner(p.natural, mean) - p.log_partition()
        kl = not_negative(kl - (_inner(q.natural, mean) - q.log_partition()))
        return expanded(kl.to(result_dtype(self._natural.dtype, other._natural.dtype)), shape)

    def _moments(self) -> Moments:
        return Moments(self._natural, self.support.name)

    def _per_entry(self, matrices: Tensor) -> Tensor:
        return expanded(matrices.to(self._natural.dtype), self._batch_shape + self._event_shape)

    def _check_value(self, value: Tensor) -> None:
        self._check_matrices("value", value)
        if value.shape[-2:] != self._event_shape:
            raise ValueError(
                f"value has matrices of shape {tuple(value.shape[-2:])}, "
                f"but the distribution has {tuple(self._event_shape)}"
            )
        _validation.check_same_device("value", value, "the distribution", self._natural)
        if self._validate_args:
            self._check_support("value", value)

    @classmethod
    def _check_matrices(cls, name: str, matrices: Any) -> None:
        if not isinstance(matrices, Tensor):
            raise ValueError(f"{name} must be a torch.Tensor, not {type(matrices).__name__}")
        _validation.check_dtype(name, matrices.dtype)
        if matrices.dim() < 2:
            raise ValueError(f"{name} must hold matrices, but has shape {tuple(matrices.shape)}")
        cls._check_size(name, *matrices.shape[-2:])

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        raise NotImplementedError

    @classmethod
    def _check_support(cls, name: str, matrices: Tensor) -> None:
        if _validation.has_values(matrices):
            message = (
                f"{name} must hold {cls.support.name}, which have {cls.support.definition}. "
                f"torch.distributions.transform_to({cls.__name__}.support) finds the nearest ones."
            )
            _validation.check_all((cls.support.check(matrices.detach()), message))


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return dot(first.flatten(-2), second.flatten(-2))


def _orthonormalized(frames: Tensor) -> Tensor:
    """Undo rounding, which the singular values would magnify. Each step squares the error."""
    frames = precise(frames)
    target = 1.5 * torch.eye(frames.shape[-1], dtype=frames.dtype, device=frames.device)
    for _ in range(4):
        frames = frames @ target.sub(frames.mT @ frames, alpha=0.5)
    return frames


def _shares(x: Tensor, given: ArrayLike | None) -> Tensor:
    """Weights that broadcast against the batch of `x`, and sum to 1 along the first axis."""
    weights = as_weights(given, x)
    if weights.dim() not in (1, x.dim() - 2):
        raise ValueError(
            f"weights must have an entry for each matrix of x, of shape {tuple(x.shape)}, "
            f"but have shape {tuple(weights.shape)}"
        )
    weights = weights[(..., *[None] * (x.dim() - 2 - weights.dim()))]
    _validation.joint_shape("x and weights", x.shape[:-2], weights.shape)
    return weights / weights.sum(0)
