"""The natural parameter at which a family of `cumulants` has a given mean: its likeliest one."""

from functools import partial

from torch import Tensor

from ..._numerics.float64 import in_float64
from ..core import Op
from ..spectrum import FORMS
from . import kent, portable

_NO_DERIVATIVE = "fit has no derivative: detach x and the weights"


class FitNatural(Op):
    name = "fit_natural_FitNatural"
    schema = "(Tensor mean, str family) -> Tensor"
    event_ranks = (2,)
    waits = True
    no_derivative = _NO_DERIVATIVE

    @staticmethod
    def forward(mean: Tensor, family: str) -> Tensor:
        if family == "frames":
            return in_float64(portable.fit_frames, mean)
        return in_float64(partial(portable.fit_bingham, FORMS[family]), mean)

    @staticmethod
    def fake(mean: Tensor, family: str) -> Tensor:
        return mean.new_empty(mean.shape)


class FitKent(Op):
    """From E[x] and E[xx'], the frame and a vector of the concentration and the ovalness."""

    name = "fit_natural_FitKent"
    schema = "(Tensor mean, Tensor scatter) -> (Tensor frame, Tensor parameters)"
    event_ranks = 1, 2
    waits = True
    no_derivative = _NO_DERIVATIVE

    @staticmethod
    def forward(mean: Tensor, scatter: Tensor) -> tuple[Tensor, Tensor]:
        return in_float64(kent.fit, mean, scatter)

    @staticmethod
    def fake(mean: Tensor, scatter: Tensor) -> tuple[Tensor, Tensor]:
        return scatter.new_empty(scatter.shape), mean.new_empty((*mean.shape[:-1], 2))
