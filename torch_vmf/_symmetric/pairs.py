"""The skeleton of ops on pairs of directions: log-densities, divergences and overlaps.

Each is a formula in the versine w of the angle between them, in the concentration of each law, and
in terms of its normaliser, which are computed once a row. Only the formula runs once for each pair.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise, new_table
from .._backends.primitives import Real, where
from .._core.op import Gradients, Needs, Op, Scalars, Vectors, pullback_of
from .._tensors.precision import widest_dtype
from .families.registry import rule_for, specialize
from .normalizer import terms_kernel
from .parameters import Natural, Parameters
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
