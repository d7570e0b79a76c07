"""Ops on pairs of directions: their skeleton, and the von Mises-Fisher log-density and KL.

Each is a formula in the versine w of the angle between them, in the concentration of each law, and
in terms of its normaliser, which are computed once a row. Only the formula runs once for each pair.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise, new_table
from .._backends.primitives import Real, entry, where
from .._backends.tables import Table
from .._core.gradients import multiply, scaled
from .._core.op import Gradients, Needs, Op, Scalars, Vectors, pullback_of
from .._core.rows import Scale
from .._tensors.geometry import direction_or_zero, dot
from .._tensors.precision import not_negative, to_widest, widest_dtype
from .families.common import LOG_AREA
from .families.registry import rule_for, specialize
from .normalizer import term, terms_kernel
from .parameters import SMOOTH_BELOW, Natural, Parameters, Polar, parameters
from .versine import Versine, VersineBackward

Columns = tuple[tuple[int, ...], ...]


class PairFormulas(NamedTuple):
    """Both formulas take w, then k and the chosen terms of each law, the rule, a kind, and flags.

    The flags say whether each law is natural. `gradients` first takes the cotangent. It gives each
    side's gradient in k, and then that in w, which for a natural law is divided by k.
    """

    terms: tuple[str, ...]
    value: Callable[..., Any]
    value_columns: Columns  # for each law, the places of the terms that `value` takes
    gradients: Callable[..., Any]
    gradient_columns: Columns
    uses_family: bool = False


_FORMULAS: dict[str, PairFormulas] = {}


def zero_if_uniform(w: Real, k: Real, natural: int) -> Real:
    """The versine, with 0 for its NaN at a natural parameter of zero, where it does not matter."""
    if natural:
        w = where(k == 0, 0.0, w)
    return w


@functools.lru_cache(maxsize=512)
def _kernel(
    name: str,
    family: str,
    dim: int,
    dtype: torch.dtype,
    out: torch.dtype,
    picks: tuple[int, ...],
    *flags: int,
) -> Elementwise:
    """Of the gradients at these places or, with none, of the value."""
    formulas = _FORMULAS[name]
    columns: list[Any] = [None] * (2 if picks else 1)
    for chosen in formulas.gradient_columns if picks else formulas.value_columns:
        columns += [None, chosen]
    return Elementwise(
        formulas.gradients if picks else formulas.value,
        [rule_for(family, dim, dtype), *map(int, flags)],
        out,
        picks=picks or (0,),
        columns=columns,
        choices=specialize(family, dim) if formulas.uses_family else (),
        cost=10 if formulas.uses_family else 2,
    )


class PairOp(Op):
    """It also returns the versines, and a table of terms for each law."""

    formulas: ClassVar[PairFormulas]
    family = "vmf"  # A subclass may make it a field.

    def __init_subclass__(cls, name: str) -> None:
        _FORMULAS[name], cls.outputs = cls.formulas, 2 + len(cls.formulas.value_columns)
        super().__init_subclass__(name)

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        """The first vector, the laws, the kind and the dtype. The last law has the other."""
        raise NotImplementedError

    def reference(self) -> Tensor:
        """The result, up to a constant, from ops that can be differentiated twice."""
        raise NotImplementedError

    def versines(self, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        return Versine(first, second, dtype).forward()

    def gradient_dtype(self, versines: Tensor) -> torch.dtype:
        return versines.dtype

    def forward(self) -> tuple:
        first, laws, kind, dtype = self.parts()
        dim, flags = first.shape[-1], [isinstance(law, Natural) for law in laws]
        normalizer = terms_kernel(
            self.family, dim, self.formulas.terms, dtype, widest_dtype(first.device)
        )
        versines, rows = self.versines(first, laws[-1].vector, dtype), []
        for law in laws:
            rows += [k := law.concentration(), *normalizer(k)]
        job = _kernel(self._name, self.family, dim, dtype, dtype, (), kind, *flags)
        (result,) = job(versines, *rows)
        return result, versines, *rows[1::2]

    def fake(self) -> tuple:
        first, laws, _, dtype = self.parts()
        count, wide = len(self.formulas.terms), widest_dtype(first.device)
        tables = [new_table(first, law.rows(), count, wide) for law in laws]
        return self.empty(dtype=dtype), Versine(first, laws[-1].vector, dtype).fake(), *tables

    def pullback(self, grad: Tensor, needs: Needs, *_: Tensor) -> Gradients:
        return pullback_of(lambda *args: type(self)(*args).reference(), grad, needs, self.arguments)

    def fused_pullback(
        self, grad: Tensor, needs: Needs, versines: Tensor, *tables: Tensor
    ) -> Gradients:
        first, laws, kind, _ = self.parts()
        flags, second = [isinstance(law, Natural) for law in laws], laws[-1].vector
        is_point = len(laws) == 1  # Then the first side has no k.
        needs, naturals = [needs[0], *[False] * is_point, *needs[1:]], [False, *flags][-2:]
        # Unless a law is natural, the two sides have the same gradient in w.
        sides = (first, second, 0, 1), (second, first, 2, 3 if any(flags) else 1)
        picks = set()
        for (_, _, slope, pull), natural in zip(sides, naturals, strict=True):
            picks |= {pull} if needs[slope] else set()
            picks |= {slope} if needs[slope if natural else slope + 1] else set()
        order = tuple(sorted(picks))
        rows: list[Tensor | None] = [None, None] * is_point
        for law, table in zip(laws, tables, strict=True):
            rows += [law.concentration(), table]
        constants = self.family, self._name, first.shape[-1], self.gradient_dtype(versines), order
        found = PairBackward.apply(grad, versines, *rows, *constants, (kind, *map(int, flags)))
        parts, grads = dict(zip(order, found, strict=True)), []
        for (moved, fixed, slope, pull), natural in zip(sides, naturals, strict=True):
            given = parts.get(pull), parts.get(slope) if natural else None, moved, fixed, versines
            grads.append(VersineBackward.apply(*given, natural) if needs[slope] else None)
            grads.append(None if natural else parts.get(slope))
        return [grads[0], *grads[1 + is_point :]]


class PairBackward(Op, name="PairBackward"):
    """The gradients at `picks` of the named op. `p` and `q` are its tables."""

    grad: Scalars
    versines: Scalars
    p_k: Scalars | None
    p: Vectors | None
    q_k: Scalars
    q: Vectors
    family: str
    name: str
    dim: int
    dtype: torch.dtype
    picks: Sequence[int]
    flags: Sequence[int]
    outputs = None

    def forward(self) -> tuple:
        dtypes, picks = (self.versines.dtype, self.dtype), tuple(self.picks)
        rows = [t for t in (self.p_k, self.p, self.q_k, self.q) if t is not None]
        job = _kernel(self.name, self.family, self.dim, *dtypes, picks, *self.flags)
        return tuple(job(self.grad, self.versines, *rows))

    def fake(self) -> list[Tensor]:
        return [self.empty(dtype=self.dtype) for _ in self.picks]


def _log_prob(w: Real, k: Real, log_peak: Real, rule: Table, wrt_area: int, natural: int) -> Any:
    return (log_peak - wrt_area * entry(rule, LOG_AREA) - k * zero_if_uniform(w, k, natural),)


def _log_prob_gradients(
    grad: Real, w: Real, k: Real, mean: Real, rule: Table, wrt_area: int, natural: int
) -> Any:
    slope = mean - zero_if_uniform(w, k, natural)
    in_k, in_w = scaled(grad, slope), scaled(grad, 0 * slope - k)
    return in_k, in_w, in_k, scaled(grad, 0 * slope - 1)


class LogProb(PairOp, name="log_prob_LogProb"):
    value: Vectors
    vector: Vectors
    k: Scalars | None
    wrt_area: bool
    dtype: torch.dtype
    formulas = PairFormulas(("log_peak", "mean"), _log_prob, ((0,),), _log_prob_gradients, ((1,),))

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        return self.value, [parameters(self.vector, self.k)], int(self.wrt_area), self.dtype

    def reference(self) -> Tensor:
        law = parameters(self.vector, self.k)
        polar = law.polar(SMOOTH_BELOW)
        versines = Versine.apply(self.value, polar.vector, self.dtype)
        density = polar.term("log_peak") - multiply(polar.k, versines)
        if isinstance(law, Natural):
            product = dot(direction_or_zero(self.value)[0], law.natural().nan_to_num(0, 0, 0))
            smooth = product - law.term("log_partition")
            density = torch.where(polar.k < SMOOTH_BELOW, smooth, density)
        return density.to(self.dtype)


def _kl(
    w: Real,
    p_k: Real,
    p_partition: Real,
    p_peak: Real,
    p_a: Real,
    p_mean: Real,
    q_k: Real,
    q_partition: Real,
    q_peak: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    """The part for equal directions has two forms, which cancel at opposite ends of p's range."""
    w, excess = zero_if_uniform(zero_if_uniform(w, p_k, p_natural), q_k, q_natural), q_k - p_k
    diffuse, tight = (q_partition - p_partition) - excess * p_a, (p_peak - q_peak) + excess * p_mean
    aligned = where(p_a < 0.5, diffuse, tight)
    return (where(aligned < 0, 0.0, aligned) + q_k * p_a * w,)


def _kl_gradients(
    grad: Real,
    w: Real,
    p_k: Real,
    p_a: Real,
    p_mean: Real,
    p_variance: Real,
    p_a_over_k: Real,
    q_k: Real,
    q_a: Real,
    q_mean: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    w = zero_if_uniform(zero_if_uniform(w, p_k, p_natural), q_k, q_natural)
    rise = where(p_a < 0.5, q_a - p_a, p_mean - q_mean) + p_a * w
    p_pull = q_k * p_a + 0 * rise
    q_pull = p_pull
    if p_natural:
        p_pull = q_k * p_a_over_k + 0 * rise
    if q_natural:
        q_pull = p_a + 0 * rise
    p_slope = p_variance * (p_k - q_k + q_k * w + 0 * rise)
    return scaled(grad, p_slope), scaled(grad, p_pull), scaled(grad, rise), scaled(grad, q_pull)


def kl_to_vmf(
    loc: Tensor, kl: Tensor, cosine: Tensor, versine: Tensor, q: Polar, dtype: torch.dtype
) -> Tensor:
    """From any law that is symmetric about `loc`, in ops that can be differentiated twice.

    `kl` is its divergence to the uniform law, and `cosine` and `versine` are means under it.
    """
    k, dim = to_widest(q.k), loc.shape[-1]
    diffuse = kl - multiply(k, cosine) + term("log_partition", k, dim)
    tight = kl + multiply(k, versine) - term("log_peak", k, dim)
    apart = multiply(multiply(k, cosine), Versine.apply(loc, q.vector, dtype))
    return not_negative(torch.where(cosine < 0.5, diffuse, tight) + apart)


def smooth_kl(kl: Tensor, mean: Tensor, q: Parameters) -> Tensor:
    """The same from the law's mean vector. It cancels for tight laws, but is smooth at zero."""
    product = dot(mean.nan_to_num(0, 0, 0), q.natural().nan_to_num(0, 0, 0))
    return not_negative(kl + q.term("log_partition") - product)


def kl_from_moments(
    loc: Tensor, kl: Tensor, cosine: Tensor, versine: Tensor, q: Parameters, dtype: torch.dtype
) -> Tensor:
    """Whichever of the two suits `q`, for a law whose mean lies along `loc`."""
    polar = q.polar(SMOOTH_BELOW)
    found = kl_to_vmf(loc, kl, cosine, versine, polar, dtype)
    if isinstance(q, Polar):
        return found
    smooth = smooth_kl(kl, Scale.apply(loc, cosine, True), q)
    return torch.where(polar.k < SMOOTH_BELOW, smooth, found)


class Divergence(PairOp, name="divergence_Divergence"):
    p_vector: Vectors
    p_k: Scalars | None
    q_vector: Vectors
    q_k: Scalars | None
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_partition", "log_peak", "a", "mean", "variance", "a_over_k"),
        _kl,
        ((0, 1, 2, 3), (0, 1)),
        _kl_gradients,
        ((2, 3, 4, 5), (2, 3)),
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        laws = [parameters(self.p_vector, self.p_k), parameters(self.q_vector, self.q_k)]
        return self.p_vector, laws, 0, self.dtype

    def reference(self) -> Tensor:
        p, q = self.parts()[1]
        near, far = p.polar(SMOOTH_BELOW), q.polar(SMOOTH_BELOW)
        kl, cosine, versine = map(near.term, ("kl", "a", "mean"))
        kl = kl_to_vmf(near.vector, kl, cosine, versine, far, self.dtype)
        if isinstance(p, Natural) or isinstance(q, Natural):
            smooth = smooth_kl(p.term("kl"), p.mean(kl.dtype), q)
            kl = torch.where((near.k < SMOOTH_BELOW) | (far.k < SMOOTH_BELOW), smooth, kl)
        return kl.to(self.dtype)
