"""The von Mises-Fisher distribution."""

from typing import ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import register_kl
from torch.distributions.constraints import Constraint, nonnegative
from torch.nn.functional import pad

from . import _validation, constraints
from ._autodiff import Normalizer, Term, draw, versine
from ._base import SphericalDistribution
from ._geometry import dot, expanded, polar, unit
from ._precision import cast, precise, result_dtype
from .uniform import SphericalUniform


class VonMisesFisher(SphericalDistribution):
    """The law on unit vectors x with density proportional to exp(concentration * loc . x).

    Args:
        loc: mean directions, as unit vectors of shape (..., d) with d >= 2.
        concentration: a number, or a tensor of shape (...); 0 is the uniform law.

    >>> loc = torch.nn.functional.normalize(torch.ones(768), dim=-1)
    >>> law = VonMisesFisher(loc, 50.0)
    >>> law.rsample((5,)).shape
    torch.Size([5, 768])
    >>> round(law.log_prob(loc).item(), 3)
    1507.097
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "loc": constraints.sphere,
        "concentration": nonnegative,
    }

    # Either the directions and their concentrations, or the natural parameter and None.
    _vector: Tensor
    _concentration: Tensor | None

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
            _validation.refuse_column(self, loc, k)
            _validation.check_parameters(loc, k)

    @classmethod
    def from_natural(cls, natural: Tensor, validate_args: bool | None = None) -> Self:
        """The law with `concentration * loc = natural`, for any finite vectors of shape (..., d).

        Zero is the uniform law, and gradients are right there, so `natural` can be the output of
        a layer that starts at zero.
        """
        _validation.check_vectors("natural", natural)
        law = cls.__new__(cls)
        SphericalDistribution.__init__(law, natural.shape[:-1], natural.size(-1), validate_args)
        law._vector, law._concentration = natural, None
        if law._validate_args:
            _validation.check_finite("natural", natural)
        return law

    def __repr__(self) -> str:
        shapes = f"loc: {self._batch_shape + self._event_shape}, concentration: {self._batch_shape}"
        return f"{type(self).__name__}({shapes})"

    @property
    def loc(self) -> Tensor:
        """The mean directions as given. A natural parameter of zero has the first axis."""
        return self.mode if self._concentration is None else self._per_coordinate(self._vector)

    @property
    def concentration(self) -> Tensor:
        k = self._concentration
        return expanded(
            polar(self._vector)[1].to(self._dtype) if k is None else k, self._batch_shape
        )

    @property
    def mode(self) -> Tensor:
        return self._per_coordinate(unit(self._polar(shortest=0.0)[0]))

    @property
    def mean(self) -> Tensor:
        """E[x], which lies inside the sphere: `mode` times the Bessel ratio."""
        return self._per_coordinate(self._precise_mean())

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        loc, k = self._polar()
        terms, squares = Normalizer(k.unsqueeze(-1), self.dim), unit(loc).square()
        # The sum of the other squares: 1 - squares would cancel where `loc` is near an axis.
        others = _sum_before(squares) + _sum_before(squares.flip(-1)).flip(-1)
        variance = terms(Term.SPREAD) * others + terms(Term.SLOPE) * squares
        if self._concentration is None:
            terms, squares = self._normalizer(), precise(self._vector).square()
            smooth = terms(Term.SPREAD)[..., None] + terms.elongation()[..., None] * squares
            variance = torch.where(k.unsqueeze(-1) < 1, smooth, variance)
        return self._per_coordinate(variance)

    @property
    def covariance_matrix(self) -> Tensor:
        natural = self._precise_natural()
        column = (self._normalizer().elongation().unsqueeze(-1) * natural).unsqueeze(-1)
        outer = column * natural.unsqueeze(-2)
        outer = ((outer + outer.mT) / 2).to(self._vector.dtype)
        diagonal = torch.eye(self.dim, dtype=torch.bool, device=outer.device)
        return torch.where(diagonal, self.variance.unsqueeze(-1), outer)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        return draw(self._vector, self._concentration, shape, generator)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        _validation.check_same_device("value", value, "the distribution", self._vector)
        dtype = result_dtype(self._dtype, value.dtype)
        loc, k = self._polar()
        peak = Normalizer(k, self.dim, dtype)(Term.LOG_PEAK) + offset
        loc = cast(loc, dtype) if dtype == torch.float64 else loc
        density = torch.addcmul(peak, cast(k, dtype), versine(value, loc), value=-1)
        if self._concentration is None:
            smooth = dot(unit(value), precise(self._vector))
            smooth = smooth + (offset - self._normalizer()(Term.LOG_PARTITION))
            return torch.where(k < 1, smooth.to(dtype), density)
        return density

    def _kl_to_uniform(self) -> Tensor:
        return self._normalizer(self._dtype)(Term.KL_TO_UNIFORM)

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of entropies and divergences."""
        k = self._vector if self._concentration is None else self._concentration
        return result_dtype(self._vector.dtype, k.dtype)

    def _polar(self, shortest: float = 1.0) -> tuple[Tensor, Tensor]:
        """Directions, of any length, and concentrations.

        Formulas in these keep their digits at large concentrations, but have singular derivatives
        where a natural parameter is zero. So its rows shorter than 1 get a concentration of 0
        here, and callers replace them by a formula in the natural parameter itself.
        """
        if self._concentration is None:
            return polar(self._vector, shortest)
        return self._vector, self._concentration

    def _normalizer(self, dtype: torch.dtype | None = None) -> Normalizer:
        """The normaliser as a smooth function of the parameters."""
        if self._concentration is None:
            half_square = precise(self._vector).square().sum(-1) / 2
            return Normalizer(half_square, self.dim, dtype, squared=True)
        return Normalizer(self._concentration, self.dim, dtype)

    def _precise_natural(self) -> Tensor:
        if self._concentration is None:
            return precise(self._vector)
        return self._concentration.unsqueeze(-1) * unit(self._vector)

    def _precise_mean(self) -> Tensor:
        if self._concentration is None:
            return self._normalizer()(Term.SPREAD).unsqueeze(-1) * self._vector
        return self._normalizer()(Term.RATIO).unsqueeze(-1) * unit(self._vector)

    def _per_coordinate(self, vectors: Tensor) -> Tensor:
        return expanded(cast(vectors, self._vector.dtype), self._batch_shape + self._event_shape)


def _sum_before(values: Tensor) -> Tensor:
    return pad(values[..., :-1].cumsum(-1), (1, 0))


@register_kl(SphericalUniform, VonMisesFisher)
def _kl_uniform_vmf(p: SphericalUniform, q: VonMisesFisher) -> Tensor:
    shape = p._joint_shape(q)
    return expanded(q._normalizer(result_dtype(p.dtype, q._dtype))(Term.LOG_PARTITION), shape)


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl_vmf_vmf(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    shape, dtype = p._joint_shape(q), result_dtype(p._dtype, q._dtype)
    _validation.check_same_device("p", p._vector, "q", q._vector)
    (p_loc, p_k), (q_loc, q_k) = p._polar(), q._polar()
    p_k, q_k = precise(p_k), precise(q_k)
    p_terms, q_terms = Normalizer(p_k, p.dim), Normalizer(q_k, q.dim)
    ratio = p_terms(Term.RATIO)

    # The divergence if the directions agreed, in the form that does not cancel at this ratio.
    diffuse = (p_k - q_k) * ratio + (q_terms(Term.LOG_PARTITION) - p_terms(Term.LOG_PARTITION))
    tight = (q_k - p_k) * p_terms(Term.GAP) + (p_terms(Term.LOG_PEAK) - q_terms(Term.LOG_PEAK))
    aligned = torch.where(ratio < 0.5, diffuse, tight)
    p_loc = cast(p_loc, dtype) if dtype == torch.float64 else p_loc
    kl = aligned + q_k * ratio * versine(p_loc, q_loc)

    if p._concentration is None or q._concentration is None:
        smooth = p._normalizer()(Term.KL_TO_UNIFORM) + q._normalizer()(Term.LOG_PARTITION)
        smooth = smooth - dot(p._precise_mean(), q._precise_natural())
        kl = torch.where((p_k < 1) | (q_k < 1), smooth, kl)
    kl = kl - kl.detach().clamp(max=0)  # Rounding must not make it negative, nor cut its gradient.
    return expanded(kl.to(dtype), shape)
