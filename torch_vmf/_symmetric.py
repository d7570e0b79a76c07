"""What rotationally symmetric laws share: a point is an angle, a uniform tangent and a reflection.

A law supplies its profile, the log-density as a function of the angle. Quadrature then gives all
the rest, and a law overrides what it has in closed form.
"""

from typing import ClassVar

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, nonnegative
from torch.nn.functional import pad

from . import _angle, _validation, constraints
from ._angle import Moments, Table
from ._autodiff import place, versine
from ._base import SphericalDistribution
from ._geometry import expanded, unit
from ._precision import cast, precise, result_dtype
from .radial import Angle, Radial


class SymmetricDistribution(SphericalDistribution):
    """A law whose density depends only on the angle theta from one direction."""

    _is_smooth = True  # whether the profile is sure to have no jump or kink

    @property
    def angle(self) -> Angle:
        """The law of theta. `angle.icdf(0.95)` is the cap that holds 95% of the mass."""
        return Angle(self)

    @property
    def radial(self) -> Radial:
        """The law of cos(theta)."""
        return Radial(self)

    @property
    def _sample_dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of entropies and divergences."""
        return result_dtype(self._sample_dtype)

    def _rows(self) -> Tensor:
        """A precise tensor of the shape that the profile's parameters broadcast to."""
        raise NotImplementedError

    def _profile(self, y: Tensor) -> Tensor:
        """The log-density up to a constant, at y = log tan(theta / 2)."""
        raise NotImplementedError

    def _table(self, far: bool = False) -> Table:
        return Table(self._profile, self.dim, self._rows(), far, self._is_smooth)

    def _log_mass(self) -> Tensor:
        """Log of the mean of exp(profile) under the uniform law."""
        table = self._table()
        return table.log_total + table.shift

    def _moments(self) -> Moments:
        return _angle.cosine_moments(self._table())

    def _kl_to_uniform(self) -> Tensor:
        return cast(self._precise_kl(), self._dtype)

    def _precise_kl(self) -> Tensor:
        return _angle.kl_to_uniform(self._table())

    def _draw_y(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        return _angle.draw_y(self._table(), shape, generator)


class DirectedDistribution(SymmetricDistribution):
    """A symmetric law with a direction `loc` and a concentration."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "loc": constraints.sphere,
        "concentration": nonnegative,
    }
    _broadcasts_columns = False
    _stored: ClassVar[tuple[str, ...]] = "_vector", "_concentration"

    def __init__(
        self, loc: Tensor, concentration: Tensor | float, validate_args: bool | None = None
    ) -> None:
        _validation.check_vectors("loc", loc)
        k = _validation.as_scalars("concentration", concentration, loc.dtype, loc.device)
        _validation.check_same_device("concentration", k, "loc", loc)
        shape = _validation.joint_shape("loc and concentration", loc.shape[:-1], k.shape)
        super().__init__(shape, loc.size(-1), validate_args)
        self._vector, self._concentration = loc, k
        if self._validate_args:
            if not self._broadcasts_columns:
                _validation.refuse_column(loc, k)
            _validation.check_parameters(loc, k)

    def __repr__(self) -> str:
        shapes = f"loc: {self._batch_shape + self._event_shape}, concentration: {self._batch_shape}"
        return f"{type(self).__name__}({shapes})"

    @property
    def loc(self) -> Tensor:
        return self._per_coordinate(self._vector)

    @property
    def concentration(self) -> Tensor:
        return expanded(self._concentration, self._batch_shape)

    @property
    def mode(self) -> Tensor:
        return self._per_coordinate(unit(self._vector))

    @property
    def mean(self) -> Tensor:
        """E[x], which lies inside the sphere: `mode` times the mean of cos(theta)."""
        return self._per_coordinate(self._precise_mean())

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        return self._per_coordinate(coordinate_variance(unit(self._vector), self._moments()))

    @property
    def covariance_matrix(self) -> Tensor:
        mu, moments = unit(self._vector), self._moments()
        return self._covariance(
            moments.along - moments.across, mu, coordinate_variance(mu, moments)
        )

    @property
    def _sample_dtype(self) -> torch.dtype:
        return self._vector.dtype

    @property
    def _dtype(self) -> torch.dtype:
        return result_dtype(self._vector.dtype, self._concentration.dtype)

    def _polar(self, shortest: float = 0.0) -> tuple[Tensor, Tensor]:
        """Directions, of any length, and concentrations. `shortest` is for natural parameters."""
        return self._vector, self._concentration

    def _rows(self) -> Tensor:
        return precise(self._concentration.detach())

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        _validation.check_generator(generator, self._vector.device)
        return place(self._vector, self._draw_y(shape, generator).exp(), generator)

    def _versine(self, value: Tensor, loc: Tensor) -> Tensor:
        """1 - cos(theta), in the dtype of the log-density at `value`."""
        _validation.check_same_device("value", value, "the distribution", loc)
        return versine(value, cast(loc, self._dtype) if self._dtype == torch.float64 else loc)

    def _precise_mean(self) -> Tensor:
        return self._moments().mean.unsqueeze(-1) * unit(self._vector)

    def _per_coordinate(self, vectors: Tensor) -> Tensor:
        return expanded(cast(vectors, self._vector.dtype), self._batch_shape + self._event_shape)

    def _covariance(self, scale: Tensor, vector: Tensor, variance: Tensor) -> Tensor:
        """scale * vector vector', with this diagonal."""
        outer = scale[..., None, None] * (vector.unsqueeze(-1) * vector.unsqueeze(-2))
        diagonal = torch.eye(self.dim, dtype=torch.bool, device=outer.device)
        variance = self._per_coordinate(variance).unsqueeze(-1)
        return torch.where(diagonal, variance, outer.to(variance.dtype))


def coordinate_variance(mu: Tensor, moments: Moments) -> Tensor:
    squares = mu.square()
    # The sum of the other squares: 1 - squares would cancel where `mu` is near an axis.
    others = _sum_before(squares) + _sum_before(squares.flip(-1)).flip(-1)
    return moments.across.unsqueeze(-1) * others + moments.along.unsqueeze(-1) * squares


def _sum_before(values: Tensor) -> Tensor:
    return pad(values[..., :-1].cumsum(-1), (1, 0))
