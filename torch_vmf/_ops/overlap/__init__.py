"""An overlap of two von Mises-Fisher laws as one step of the graph. `formulas` names the kinds."""

import torch
from torch import Tensor

from ..._precision import precise_dtype
from ..._torch_internals import can_read_values
from ..core import Scalars, Vectors
from ..pair import PairFormulas, PairOp
from ..parameters import Parameters, parameters
from ..versine import Versine
from . import formulas, reference

_FAR = 1.9  # Beyond this versine, 2 minus it has lost more than a digit.


class Overlap(PairOp, name="overlap_Overlap"):
    p_vector: Vectors
    p_k: Scalars | None
    q_vector: Vectors
    q_k: Scalars | None
    kind: int
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_partition", "log_peak", "a", "mean"),
        formulas.overlap,
        ((0, 1), (0, 1)),
        formulas.gradients,
        ((2, 3), (2, 3)),
        uses_family=True,
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        laws = [parameters(self.p_vector, self.p_k), parameters(self.q_vector, self.q_k)]
        return self.p_vector, laws, self.kind, self.dtype

    def reference(self) -> Tensor:
        p, q = self.parts()[1]
        return reference.overlap(p, q, self.kind)

    def versines(self, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        """But near antipodes minus the vercosines, which keep their digits there."""
        gaps = Versine(first, second, dtype).forward()
        if can_read_values(gaps) and (not gaps.numel() or gaps.max() <= _FAR):
            return gaps
        opposite = Versine(first, -second, dtype).forward().clamp_(min=torch.finfo(dtype).tiny)
        return torch.where(gaps > _FAR, opposite.neg_(), gaps, out=gaps)

    def gradient_dtype(self, versines: Tensor) -> torch.dtype:
        """At antipodes the gradient in the versine reaches k^2 / d, and multiplies any rounding."""
        if can_read_values(versines) and (not versines.numel() or versines.min() >= 0):
            return versines.dtype
        return precise_dtype(versines.device)
