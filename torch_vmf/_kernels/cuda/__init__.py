"""The ops as Triton kernels.

The dimension and the constants that follow from it are compiled in, so a launch copies nothing to
the device and can be captured in a graph. Mind that Triton rounds a Python float to float32 when it
is assigned to a name or compared, though not when it meets a float64 tensor in arithmetic, and that
`tl.minimum` and `tl.maximum` drop NaN on a GPU.
"""

from .draw import draw
from .drift import angle_drift
from .normalizer import normalizer
from .pullback import draw_pullback, versine_pullback
from .versine import versine

__all__ = ["angle_drift", "draw", "draw_pullback", "normalizer", "versine", "versine_pullback"]
