"""The parameter at which an exponential family has a given mean."""

from collections.abc import Callable

import torch
from torch import Tensor

from .limits import LARGEST_SINGULAR_VALUE

_MOST_STEPS = 200
_RIDGE = 1e-6  # Tight 2 x 2 frames determine only the sum of their singular values.
_TOLERANCE = 1e-6  # in standard deviations, before a last step that squares it


def check_spread(values: Tensor) -> None:
    if not (values.abs() <= LARGEST_SINGULAR_VALUE).all():
        raise ValueError(
            "x has too little spread to fit: it needs a singular value above the limit of "
            f"{LARGEST_SINGULAR_VALUE:.0e}. The likelihood has no maximum if there are too few "
            "matrices, or if they all agree on some direction."
        )


def match_mean(
    moments: Callable[[Tensor], tuple[Tensor, Tensor]], target: Tensor, parameter: Tensor
) -> Tensor:
    """Damped Newton steps from `parameter`. `moments` gives the mean and the covariance."""
    for _ in range(_MOST_STEPS):
        check_spread(parameter / 8)  # A step may overshoot.
        mean, covariance = moments(parameter)
        ridge = _RIDGE * covariance.diagonal(0, -2, -1).diag_embed()
        step = torch.linalg.solve(covariance + ridge, (target - mean)[..., None])[..., 0]
        decrement = (step * (target - mean)).sum(-1, keepdim=True).abs().sqrt()
        parameter = parameter + step / (0.75 + decrement).clamp(min=1)
        if (decrement < _TOLERANCE).all():
            return parameter
    raise ValueError(f"x has too little spread to fit: no maximum after {_MOST_STEPS} steps")
