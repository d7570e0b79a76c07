"""The law of the angle theta from the mode, by quadrature, for any rotationally symmetric law.

Everything here is in y = log tan(theta / 2). That resolves both poles, and makes a peak about
d^-1/2 wide at any concentration. Then cos(theta) = -tanh(y) and sin(theta) = sech(y).

A law supplies its *profile*: its log-density on the sphere as a function of y, up to a constant.
It must not increase. Axes of nodes come first, so that parameters broadcast against the last ones.
"""

from .density import Profile, log_sine, log_sine_integral, overshoot, y_limit
from .moments import Moments, cosine_moments, kl_to_uniform
from .quantile import draw_y, quantile
from .table import Table

__all__ = [
    "Moments",
    "Profile",
    "Table",
    "cosine_moments",
    "draw_y",
    "kl_to_uniform",
    "log_sine",
    "log_sine_integral",
    "overshoot",
    "quantile",
    "y_limit",
]
