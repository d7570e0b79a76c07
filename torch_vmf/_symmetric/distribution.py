"""The base classes of rotationally symmetric distributions."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, nonnegative

from .. import constraints
from .._core import validation
from .._core.distribution import ManifoldDistribution, SphericalDistribution
from .._core.gradients import multiply
from .._core.rows import CoordinateVariance, Scale, normalized
from .._tensors.geometry import expanded, largest_entries
from .._tensors.precision import at_least_float32, cast, result_dtype, to_widest
from ..radial import Angle, Radial
from .density import FamilyLogProb
from .marginal import FamilyMarginal, Marginal, Moments
from .normalizer import term
from .parameters import Parameters, Polar
from .sample import draw


class DistributionWithAngle(ManifoldDistribution):
    """A law that has the distribution of a sample's angle theta from its centre."""

    @property
    def angle(self) -> Angle:
        """The distribution of theta, the angle from the centre, as a `torch_vmf.radial.Angle`.

        The centre is `loc`, the mean direction of `Kent`, or else `mode`.
        `angle.icdf(0.95)` is the radius of the cap that holds 95% of the mass.
        """
        return Angle(self)

    def _marginal(self) -> Marginal:
        raise NotImplementedError


class SymmetricDistribution(DistributionWithAngle, SphericalDistribution):
    """A law whose density depends only on the angle theta from one direction."""

    @property
    def radial(self) -> Radial:
        """The distribution of cos(theta), as a `torch_vmf.radial.Radial`."""
        return Radial(self)

    def _moments(self) -> Moments:
        raise NotImplementedError


class DirectedDistribution(SymmetricDistribution):
    """A symmetric law with a direction `loc` and a concentration.

    A subclass gives `_moments`, and names its `_family` of angles or has its own `_marginal`,
    `_draw` and `_log_density`.
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "loc": constraints.sphere,
        "concentration": nonnegative,
    }
    _family: ClassVar[str]
    _is_signed: ClassVar[bool] = False  # whether the concentration may be negative
    _broadcasts_columns = False
    _is_unit = True  # whether `_vector` was given as unit vectors
    _event_ranks: ClassVar[dict[str, int]] = {"_vector": 1, "_concentration": 0}
    _stored: ClassVar[tuple[str, ...]] = ("_is_unit",)

    def __init__(
        self, loc: Tensor, concentration: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self._initialize("loc", loc, concentration, validate_args)

    @classmethod
    def from_direction(
        cls, direction: Tensor, concentration: Tensor | float, validate_args: bool | None = None
    ) -> Self:
        """The distribution around `direction`, which may have any finite length but zero.

        This is faster than calling `normalize` first, since the kernels normalise anyway.

        Args:
            direction: vectors of shape (..., d), such as a layer's output.
            concentration: a number, or a tensor of shape (...).
            validate_args: whether to check the values.
        """
        law = cls.__new__(cls)
        law._is_unit = False
        law._initialize("direction", direction, concentration, validate_args)
        return law

    def _initialize(
        self, name: str, vector: Tensor, concentration: Tensor | float, validate_args: bool | None
    ) -> None:
        validation.check_vectors(name, vector)
        k = validation.as_scalars("concentration", concentration, vector.dtype, vector.device)
        validation.check_same_device("concentration", k, name, vector)
        if not self._broadcasts_columns:
            validation.refuse_column(name, vector, k)
        try:
            shape = validation.joint_shape(name + " and concentration", vector.shape[:-1], k.shape)
        except ValueError as error:
            raise ValueError(str(error) + validation.misplaced_axis(name, vector)) from None
        SymmetricDistribution.__init__(self, shape, vector.size(-1), validate_args)
        self._vector, self._concentration = vector, k
        if self._validate_args:
            validation.check_parameters(name, vector, k, self._is_unit, self._is_signed)

    def __repr__(self) -> str:
        return self._printed(loc=self._event_shape, concentration=())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        law = self
        if not self._is_unit:
            dtype = self._vector.new_empty(0).to(*args, **kwargs).dtype
            if torch.promote_types(self._vector.dtype, dtype) != dtype:  # Lengths may not fit it.
                law = self._copy()
                law._vector = _near_unit_size(self._vector)
        return SymmetricDistribution.to(law, *args, **kwargs)

    @property
    def loc(self) -> Tensor:
        """The mean directions (..., d). A `loc` given to the constructor comes back as it was."""
        return self._per_coordinate(self._vector) if self._is_unit else self._axis()

    @property
    def concentration(self) -> Tensor:
        """The concentrations, with the batch's shape."""
        return expanded(self._concentration, self._batch_shape)

    @property
    def mode(self) -> Tensor:
        """The unit vectors along `loc`."""
        return self._axis()

    @property
    def mean(self) -> Tensor:
        """E[x], which lies inside the sphere. It is `loc` times the mean of cos(theta)."""
        return self._per_coordinate(self._mean())

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        _, _, along, across = self._moments()
        return self._per_coordinate(CoordinateVariance.apply(self._vector, along, across))

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the coordinates, of shape (..., d, d)."""
        vector, (_, _, along, across) = to_widest(self._vector), self._moments()
        mu = normalized(vector)
        return self._covariance(along - across, mu, CoordinateVariance.apply(vector, along, across))

    @property
    def _parameters(self) -> Parameters:
        return Polar(self._vector, self._concentration)

    @property
    def _dtype(self) -> torch.dtype:
        return result_dtype(self._vector.dtype, self._concentration.dtype)

    @classmethod
    def _in_one_form(cls, laws: Sequence[Self]) -> Sequence[Self]:
        return cls._true_of_all("_is_unit", laws)

    def _axis(self) -> Tensor:
        return self._per_coordinate(normalized(self._vector))

    def _upcast(self) -> Self:
        """A copy whose parameters are cast once, so that their gradients add before rounding."""
        return self._map(lambda part, rank: to_widest(part))

    def _marginal(self) -> Marginal:
        return FamilyMarginal(self._family, self._concentration, self.dim, self._dtype)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        return self._place(self._parameters, self._family, shape, generator)

    def _place(
        self, law: Parameters, family: str, shape: torch.Size, generator: Generator | None
    ) -> Tensor:
        x = draw(law, shape, generator, family)
        if not torch.jit.is_tracing() and x.shape != shape + self._event_shape:
            raise ValueError(f"loc has changed its shape to {tuple(self._vector.shape)}")
        return x

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        constants = offset != 0, result_dtype(self._dtype, value.dtype), self._family
        return FamilyLogProb.apply(value, self._vector, self._concentration, *constants)

    def _kl_to_uniform(self) -> Tensor:
        return term("kl", self._concentration, self.dim, self._dtype, self._family)

    def _mean(self) -> Tensor:
        return Scale.apply(self._vector, self._moments().cosine, True)

    def _per_coordinate(self, vectors: Tensor) -> Tensor:
        return expanded(cast(vectors, self._vector.dtype), self._batch_shape + self._event_shape)

    def _covariance(self, scale: Tensor, vector: Tensor, variance: Tensor) -> Tensor:
        """The matrix with `variance` on its diagonal, and scale * vector vector' elsewhere."""
        dtype = result_dtype(self._vector.dtype)
        scale, vector = cast(scale, dtype), cast(vector, dtype)
        outer = multiply(
            scale[..., None, None], multiply(vector.unsqueeze(-1), vector.unsqueeze(-2))
        )
        diagonal = torch.eye(self.dim, dtype=torch.bool, device=outer.device)
        variance = self._per_coordinate(variance).unsqueeze(-1)
        return torch.where(diagonal, variance, outer.to(variance.dtype))


def _near_unit_size(vectors: Tensor) -> Tensor:
    """Each row over a power of two, which unlike its length leaves the direction exact."""
    vectors = at_least_float32(vectors)
    power = largest_entries(vectors).log2().floor().exp2()
    return vectors / power.clamp(max=torch.finfo(power.dtype).max)
