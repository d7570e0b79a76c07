"""The ops as vectorised, threaded Numba kernels."""

from .draw import draw
from .drift import angle_drift
from .normalizer import normalizer
from .pullback import draw_pullback, versine_pullback
from .versine import versine

__all__ = ["angle_drift", "draw", "draw_pullback", "normalizer", "versine", "versine_pullback"]
