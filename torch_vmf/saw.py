"""Saw's (1978) family of rotationally symmetric laws."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import _validation
from ._autodiff import is_differentiated
from ._precision import in_range, precise
from ._symmetric import DirectedDistribution


class Saw(DirectedDistribution):
    """The law on unit vectors x with density proportional to g(concentration * loc . x).

    Args:
        loc: mean directions, as unit vectors of shape (..., d) with d >= 2.
        concentration: a number, or a tensor of shape (...).
        log_g: the log of a non-negative g that never decreases, as an elementwise function in
            torch; -inf where g is 0. It gets float64 tensors that end in the batch's axes, and
            may close over tensors that broadcast against those. For a continuous g, gradients
            reach such tensors too.

    >>> law = Saw(torch.tensor([0.0, 0.0, 1.0]), 1.0, lambda u: u.clamp(min=0).log())
    >>> law.mean  # Lambert's cosine law
    tensor([0.0000, 0.0000, 0.6667])
    """

    _stored = *DirectedDistribution._stored, "log_g"
    _is_smooth = False

    def __init__(
        self,
        loc: Tensor,
        concentration: Tensor | float,
        log_g: Callable[[Tensor], Tensor],
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(loc, concentration, validate_args)
        if not callable(log_g):
            raise ValueError(f"log_g must be a function, not {type(log_g).__name__}")
        self.log_g = log_g
        self._batch_shape = _validation.joint_shape(
            "loc and log_g's values", self._batch_shape, self._rows().shape
        )
        if self._validate_args and _validation.has_values(loc):
            self._check_log_g()

    def _rows(self) -> Tensor:
        k = super()._rows()
        at_mode = self.log_g(k.unsqueeze(0).clone())
        if not isinstance(at_mode, Tensor) or at_mode.dim() < k.dim() + 1:
            raise ValueError("log_g must return a tensor with a value for each of its inputs")
        return precise(self.log_g(k.clone()).detach())

    def _profile(self, y: Tensor) -> Tensor:
        return self._log_g_at(-y.tanh())

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        versine = self._versine(value, self._vector)
        density = self._log_g_at((1 - precise(versine)).clamp(min=-1)) - self._log_mass()
        return (density + offset).to(versine.dtype)

    def _log_g_at(self, cosine: Tensor) -> Tensor:
        k = in_range(self._concentration)
        # A g made of steps alone has no graph. `0 * k` lets the guard on derivatives see it.
        values = precise(self.log_g(k * cosine)) + 0 * k
        if not is_differentiated(values):
            return values
        # Where g is 0, log_g's derivative is seldom finite, and would spoil every sum it is in.
        vanishes = values.detach() == -math.inf
        values = precise(self.log_g(k * torch.where(vanishes, 1, cosine))) + 0 * k
        return torch.where(vanishes, -math.inf, values)

    @torch.no_grad()
    def _check_log_g(self) -> None:
        rows = self._rows()
        # Even steps, and ever finer ones towards the three points where mass can gather.
        even = torch.linspace(0, 1, 129, dtype=rows.dtype, device=rows.device)
        fine = 2 ** (-40 * even[::4])
        cosine = torch.cat([even, fine, 1 - fine]).sort().values
        cosine = torch.cat([-cosine.flip(0), cosine]).view(-1, *[1] * rows.dim())
        values = self._log_g_at(cosine)
        slack = 1e-6 * (1 + values[:-1].abs())  # log_g may round to float32 inside
        rises = (values[1:] >= values[:-1] - slack) & (values[-1] >= values[0] - 1e-12)
        _validation.check_all(
            (
                values < math.inf,
                "log_g gives NaN or +inf between -concentration and concentration; where g is 0 "
                "it must give -inf",
            ),
            (rises, "log_g must be increasing, but it decreases"),
            (rows > -math.inf, "log_g is -inf at the concentration, so g has no mass"),
        )
