"""The supports of the matrix distributions, and their `transform_to` and `biject_to`.

`transform_to` maps any matrix to the nearest frame or rotation, for optimisers. `biject_to` also
keeps what that discards as an auxiliary variable, for samplers and Gaussian guides.
"""

import math
import operator
from typing import NoReturn, Self

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from .._frames.nearest import nearest
from .._tensors.geometry import log_area
from .._tensors.precision import UNIT_LENGTH_TOLERANCE, result_dtype, to_widest
from ..constraints import _apply_to_any, _pin, _random_if_zero, _Storable, _typical_length

__all__ = ["frames", "rotations"]

# The powers of the barriers below. With lower ones NUTS diverges, and with higher ones a Gaussian
# guide's 95% region holds less than 85% of a weak posterior.
_FRAME_POWER = 2
_ROTATION_POWER = 1.5
_ROTATION_LOG_MEAN = 4.449307751504  # of the rotations' barrier, by quadrature


class _Frames(constraints.Constraint):
    """Matrices with orthonormal columns, to within the rounding of any dtype."""

    event_dim = 2
    name, definition = "frames", "orthonormal columns"

    def __reduce__(self) -> str:
        return self.name  # Copies and pickles come back as the one instance.

    def fits(self, rows: int, columns: int) -> bool:
        return rows >= columns >= 1

    def check(self, value: Tensor) -> Tensor:
        value = to_widest(value)
        error = value.mT @ value - torch.eye(value.shape[-1], device=value.device)
        return (error.abs() <= UNIT_LENGTH_TOLERANCE).flatten(-2).all(-1)

    def log_volume(self, rows: int, columns: int) -> float:
        return sum([log_area(rows - column) for column in range(columns)])

    def log_barrier(self, x: Tensor, y: Tensor) -> Tensor:
        """The log of a weight that is zero where y, the nearest point to x, jumps.

        Its mean is 1 for a standard normal x. Frames jump at deficient rank, so theirs is a power
        of the singular values' product. That adds degrees of freedom to the Wishart matrix x'x.
        """
        rows, columns = map(operator.index, x.shape[-2:])
        if rows == columns:
            refuse_square_frames()
        log_mean = sum(
            math.lgamma((degrees + _FRAME_POWER) / 2) - math.lgamma(degrees / 2)
            for degrees in range(rows - columns + 1, rows + 1)
        )
        return _FRAME_POWER / 2 * torch.linalg.slogdet(x.mT @ x / 2).logabsdet - log_mean


class _Rotations(_Frames):
    """3 x 3 frames of determinant +1."""

    name, definition = "rotations", "orthonormal columns and determinant +1"

    def fits(self, rows: int, columns: int) -> bool:
        return rows == 3 and columns == 3

    def check(self, value: Tensor) -> Tensor:
        if not self.fits(*value.shape[-2:]):
            return value.new_zeros(value.shape[:-2], dtype=torch.bool)
        first, second, third = to_widest(value).unbind(-1)
        return super().check(value) & ((torch.linalg.cross(first, second) * third).sum(-1) > 0)

    def log_volume(self, rows: int, columns: int) -> float:
        return math.log(8 * math.pi**2)

    def log_barrier(self, x: Tensor, y: Tensor) -> Tensor:
        """Rotations jump where two signed singular values cancel: a power of the three sums."""
        stretch = y.mT @ x
        trace = stretch.diagonal(0, -2, -1).sum(-1)[..., None, None]
        sums = trace * torch.eye(3, dtype=x.dtype, device=x.device) - stretch  # its eigenvalues
        return _ROTATION_POWER * torch.linalg.slogdet(sums).logabsdet - _ROTATION_LOG_MEAN


frames, rotations = _Frames(), _Rotations()


class _Projection(_Storable):
    """The nearest frame or rotation to any matrix."""

    domain = constraints.independent(constraints.real, 2)
    codomain: _Frames

    def __init__(self, codomain: _Frames, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.codomain = codomain

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)(self.codomain, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        return self._project(_random_if_zero(x))

    def _project(self, x: Tensor) -> Tensor:
        name = self.codomain.name
        if not x.is_floating_point() or x.dim() < 2 or not self.codomain.fits(*x.shape[-2:]):
            raise ValueError(f"a {x.dtype} tensor of shape {tuple(x.shape)} cannot hold {name}")
        return _apply_to_any(lambda x: nearest(x, name), to_widest(x), dims=(-2, -1)).to(x.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y)  # Never `y` itself, which `pyro.param` would then train in place.


class _ProjectionWithStretch(_Projection):
    """Projecting as a change of variables, for samplers and Gaussian guides.

    No smooth bijection reaches the frames, so the symmetric factor of x is kept as an auxiliary
    variable. The "log-determinant" is the log of a density of x whose projection is uniform, times
    the volume. That leaves the frame's distribution and the model's evidence unchanged.
    """

    def _call(self, x: Tensor) -> Tensor:
        return self._project(x)  # Never at random, since guides invert a mean of zero at each step.

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y) * _typical_length(operator.index(y.shape[-2]))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        rows, columns = map(operator.index, x.shape[-2:])
        scale = _typical_length(rows) / math.sqrt(rows + _FRAME_POWER)
        log_constant = self.codomain.log_volume(rows, columns)
        log_constant -= rows * columns * math.log(math.sqrt(2 * math.pi) * scale)

        def log_density(x: Tensor) -> Tensor:
            x = x / scale
            log_normal = log_constant - x.square().sum((-2, -1)) / 2
            # x'x is the symmetric factor squared. Near the mode, a quarter of its change is the
            # factor's relative change.
            pin = _pin(x.mT @ x / 4).sum((-2, -1))
            return log_normal + self.codomain.log_barrier(x, to_widest(y)) + pin

        return _apply_to_any(log_density, to_widest(x), dims=(-2, -1)).to(result_dtype(x.dtype))


def refuse_square_frames() -> NoReturn:
    raise ValueError(
        "square frames form two separate halves, the rotations and the reflections, and NUTS, HMC "
        "and automatic guides would stay in the half where they start. Sample a rotation "
        "(MatrixFisherSO3) or the first n - 1 columns, and enumerate the sign of the last column. "
        "Or write a guide that samples a MatrixVonMisesFisher, which covers both halves."
    )


for _support in (_Frames, _Rotations):
    transform_to.register(_support, _Projection)
    biject_to.register(_support, _ProjectionWithStretch)
