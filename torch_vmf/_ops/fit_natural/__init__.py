"""The natural parameter at which a family of `cumulants` has a given mean: its likeliest one."""

from functools import partial

from torch import Tensor

from ..._numerics.float64 import in_float64
from ..core import Matrices, Op, Vectors
from ..spectrum import FORMS
from . import kent, portable

_NO_DERIVATIVE = "fit has no derivative: detach x and the weights"


class FitNatural(Op, name="fit_natural_FitNatural"):
    mean: Matrices
    family: str
    waits, no_derivative = True, _NO_DERIVATIVE

    def forward(self) -> Tensor:
        if self.family == "frames":
            return in_float64(portable.fit_frames, self.mean)
        return in_float64(partial(portable.fit_bingham, FORMS[self.family]), self.mean)

    def fake(self) -> Tensor:
        return self.empty(*self.mean.shape[-2:])


class FitKent(Op, name="fit_natural_FitKent"):
    """From E[x] and E[xx'], the frame and a vector of the concentration and the ovalness."""

    mean: Vectors
    scatter: Matrices
    outputs, waits, no_derivative = 2, True, _NO_DERIVATIVE

    def forward(self) -> tuple[Tensor, Tensor]:
        return in_float64(kent.fit, self.mean, self.scatter)

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(3, 3), self.empty(2)
