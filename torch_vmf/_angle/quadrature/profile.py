"""log g(k cos(theta)) for each row of parameters. Every call of the user's `log_g` is made here."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops.core import is_differentiated
from ..._precision import upcast
from ..._runtime.tables import along_nodes
from ..._stop_gradient import stop_gradient
from ..._torch_internals import can_read_values

LogG = Callable[[Tensor], Tensor]

# A bad row takes the least of these concentrations at which g is positive.
_STAND_INS = 1.0, 2.0**3, 2.0**6, 2.0**10, 2.0**20, 2.0**40


class Profile(NamedTuple):
    """The log-density on the sphere up to a constant. Cosines have shape (..., *k.shape).

    A bad row, such as padding, is the uniform law here, and sends no gradient to any parameter.
    """

    log_g: LogG
    k: Tensor  # in the precise dtype, and broadcast against the tensors that `log_g` closes over
    is_valid: Tensor | None = None  # None stands for all rows

    def detached(self, cosine: Tensor) -> Tensor:
        with torch.no_grad():
            return stop_gradient(self._call(cosine))

    def differentiable(self, cosine: Tensor) -> Tensor:
        if can_read_values(self.k, cosine):
            values = self._call(cosine)
            if not is_differentiated(values) or values.detach().sum().isfinite():
                return values
            values = stop_gradient(values)
        else:
            values = self.detached(cosine)
        # Where g is 0, log_g's derivative is seldom finite, and would spoil every sum it is in.
        is_finite = values.isfinite()
        return self._call(cosine.where(is_finite, 1)).where(is_finite, values)

    def is_differentiated(self) -> bool:
        """Whether a derivative in `k` or in a tensor of `log_g` may be asked for."""
        if is_differentiated(self.k):
            return True
        return torch.is_grad_enabled() and is_differentiated(self.log_g(self.k[None].clone()))

    def expand(self, rows: torch.Size) -> "Profile":
        is_valid = None if self.is_valid is None else self.is_valid.expand(rows)
        return Profile(self.log_g, self.k.expand(rows), is_valid)

    def _call(self, cosine: Tensor) -> Tensor:
        if self.is_valid is None:
            return upcast(self.log_g(self.k * cosine))
        return upcast(self.log_g(self.k * cosine.where(self.is_valid, 1))).where(self.is_valid, 0)


def rows_of(log_g: LogG, k: Tensor) -> Tensor:
    """`k` in the precise dtype, broadcast against the tensors that `log_g` closes over."""
    k = upcast(k)
    return k.expand_as(log_g(k.detach().clone()).detach())


def masked_profile(log_g: LogG, k: Tensor) -> Profile:
    """A row is bad if its concentration is, or if g has no mass there."""
    k = rows_of(log_g, k)
    fixed = stop_gradient(k)
    is_valid = (fixed >= 0) & (fixed < math.inf) & log_g(fixed[None].clone())[0].isfinite()
    if can_read_values(is_valid) and is_valid.all():
        return Profile(log_g, k)
    stand_ins = fixed.where(is_valid, along_nodes(_STAND_INS, fixed))
    stand_in = stand_ins.where(log_g(stand_ins.clone()).isfinite(), _STAND_INS[-1]).amin(0)
    return Profile(log_g, k.where(is_valid, stand_in), is_valid)
