"""Constraints for parameters and values."""

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from ._precision import UNIT_LENGTH_TOLERANCE

__all__ = ["sphere"]


class _Sphere(Constraint):
    """Unit vectors, to within the rounding of any dtype that they may have passed through."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (torch.linalg.vector_norm(value, dim=-1) - 1).abs() <= UNIT_LENGTH_TOLERANCE


sphere = _Sphere()
