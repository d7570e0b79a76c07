"""What `.angle` asks of `Bingham`, `Kent` and `MatrixFisherSO3`. `angle.py` has the formulas."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor

from .._core.distribution import without_gradients
from .._core.gradients import directions, limit_derivatives, nan_unless
from .._core.op import is_differentiated
from .._core.validation import is_in_range
from .._symmetric.marginal import Marginal, Mirrored, guarded_y
from .._tensors.precision import to_float64, to_widest, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .angle import AXES, KENT, ONE_DERIVATIVE, ROTATIONS, OvalAngle
from .kent import LARGEST
from .small import summarize
from .spectrum import FORMS

if TYPE_CHECKING:
    from ..bingham import Bingham
    from ..kent import Kent
    from ..matrix import MatrixFisherSO3

_NO_DERIVATIVE = (
    ONE_DERIVATIVE + ", and no first one where several points tie for the mode, as at zero"
)


class OvalMarginal(Marginal):
    """`parameters` are (g, x2, x3) in float64, and NaN in bad rows. The variable is the angle."""

    def __init__(self, law: Any, parameters: Tensor, kind: int, dim: int) -> None:
        self.law, self.parameters, self.kind, self.dim = law, parameters, kind, dim

    def log_prob(
        self, value: Tensor, dtype: torch.dtype, variable: int, log2_scale: int, sine_power: int
    ) -> Tensor:
        return self._apply("log_prob", guarded_y(value, variable)).to(dtype)

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        return self._apply("log_tail", y, upper)

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        return self._apply("quantile", mass, upper)

    def draw(self, shape: torch.Size, dtype: torch.dtype, generator: Generator | None) -> Tensor:
        """The law's own sampler is many times faster than its quantiles."""
        law = self.law.detach().to(widest_dtype(self.law.device))
        t = stop_gradient(self._tangent(law, law._draw(shape, generator)))
        t = t.clamp(torch.finfo(t.dtype).tiny, 1 / torch.finfo(t.dtype).eps)
        if not is_differentiated(self.parameters):
            return t
        return self._moved(t.nan_to_num(1).log()).exp().where(~t.isnan(), math.nan)

    def mean(self, variable: int) -> Tensor:
        return self._apply("mean", self.parameters.new_zeros(()))

    def variance(self, variable: int) -> Tensor:
        """The mean minimises the mean square, so its own derivative adds nothing."""
        return self._apply("square", without_gradients(self.mean, variable))

    def entropy(self, log2_scale: int, sine_power: int) -> Tensor:
        return self._apply("entropy", self.parameters.new_zeros(()))

    def _tangent(self, law: Any, x: Tensor) -> Tensor:
        """The tangent of half of each sample's angle."""
        raise NotImplementedError

    def _moved(self, y: Tensor) -> Tensor:
        return self._apply("draw", y)

    def _apply(self, method: str, value: Tensor, upper: bool = False) -> Tensor:
        value, device = to_float64(value), self.law.device
        flags = self.kind, self.dim, method, upper, is_differentiated(self.parameters, value)
        return OvalAngle.apply(self.parameters, value, *flags).to(widest_dtype(device)).to(device)


class BinghamMarginal(Mirrored, OvalMarginal):
    def __init__(self, law: "Bingham") -> None:
        parameters = _from_spectrum(law._matrix, "axes", law._validate_args)
        super().__init__(law, parameters, AXES, law.dim)

    def mean(self, variable: int) -> Tensor:
        return 0 * super().mean(variable) + math.pi / 2

    def _tangent(self, law: "Bingham", x: Tensor) -> Tensor:
        return _between(law.mode, x)

    def _moved(self, y: Tensor) -> Tensor:
        return super()._moved(-y.abs()) * torch.where(y > 0, -1, 1)


class RotationMarginal(OvalMarginal):
    def __init__(self, law: "MatrixFisherSO3") -> None:
        parameters = _from_spectrum(law._natural, "rotations", law._validate_args)
        super().__init__(law, parameters, ROTATIONS, 4)

    def _tangent(self, law: "MatrixFisherSO3", x: Tensor) -> Tensor:
        square = (x - law.mode).square().sum((-2, -1))  # 8 sin(a)^2
        return (square / (8 - square).clamp(min=0)).sqrt()


class KentMarginal(OvalMarginal):
    def __init__(self, law: "Kent") -> None:
        k, ovalness = map(to_float64, law._scalars())
        x2, has_frame = 2 * ovalness.abs(), law._frame.isfinite().flatten(-2).all(-1).to(k.device)
        is_valid = (k >= 0) & is_in_range(k.maximum(x2 / 2), LARGEST) & has_frame
        parameters = torch.stack(torch.broadcast_tensors(k - x2, x2, torch.zeros_like(k)), -1)
        super().__init__(law, nan_unless(parameters, is_valid, event_rank=1), KENT, 3)

    def _tangent(self, law: "Kent", x: Tensor) -> Tensor:
        return _between(directions(law._frame[..., 0]).values, x)


def _between(first: Tensor, second: Tensor) -> Tensor:
    """The tangent of half the angle between unit vectors."""
    return (first - second).norm(dim=-1) / (first + second).norm(dim=-1)


def _from_spectrum(natural: Tensor, form: str, validates: bool) -> Tensor:
    """The parameters of a quadratic form.

    The angle's law is symmetric in the eigenvalues below the top one, so its first derivative is
    right where those tie. Where the top one ties, the mode jumps and the law has a kink.
    """
    natural = to_widest(natural)
    summary, is_valid = summarize(natural, form, False, validates)
    axes, depths = summary.spectrum()[..., :-1, :], summary.spectrum()[..., -1, :]
    if is_differentiated(natural):
        # To first order, an eigenvalue moves as the form does at its eigenvector.
        change = FORMS[form].matrix(natural - stop_gradient(natural))
        moves = (axes * (change @ axes)).sum(-2)
        is_tied = depths[..., 1] <= 2**-49 * (summary.top().abs() + depths[..., -1])
        orders = torch.where(is_tied & summary.is_valid(), 0, 1)[..., None]
        depths = limit_derivatives(depths + (moves[..., :1] - moves), orders, _NO_DERIVATIVE)
    depths = to_float64(nan_unless(depths, is_valid, event_rank=1))
    gap, lower = depths[..., 1:2], depths[..., 2:]
    return torch.nn.functional.pad(torch.cat([gap / 2, lower - gap], -1), (0, 2 - lower.size(-1)))
