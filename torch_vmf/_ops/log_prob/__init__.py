"""The von Mises-Fisher log-density as one step of the graph."""

import torch
from torch import Tensor

from ..._geometry import direction_or_zero, dot
from ..core import Scalars, Vectors
from ..multiply import multiply
from ..pair import PairFormulas, PairOp
from ..parameters import SMOOTH_BELOW, Natural, Parameters, parameters
from ..versine import Versine
from . import formulas


class LogProb(PairOp, name="log_prob_LogProb"):
    value: Vectors
    vector: Vectors
    k: Scalars | None
    wrt_area: bool
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_peak", "mean"), formulas.log_prob, ((0,),), formulas.gradients, ((1,),)
    )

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
