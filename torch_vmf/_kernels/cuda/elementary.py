"""The functions that Triton lacks, or has only from libdevice, which its interpreter cannot run."""

import triton
import triton.language as tl


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Kahan's form: log(u) / (u - 1) varies too slowly to mind that u = 1 + x was rounded."""
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / (u - 1)))


@triton.jit
def exp_and_complement(x: tl.tensor) -> tl.tuple:
    """exp(x) and 1 - exp(x) in the same way, for x <= 0 short of underflow."""
    u = tl.exp(x)
    return u, tl.where(u == 1, -x, (1 - u) * (x / tl.log(u)))


@triton.jit
def hypot(x: tl.tensor, y: tl.constexpr) -> tl.tensor:
    """For x >= 0 of any size, and 0 < y < 2^30."""
    return tl.where(x > 2.0**60, x, tl.sqrt(x * x + y * y))


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """1 / sqrt(x) to rounding. A GPU's float32 root is approximate, and gets a Newton step."""
    if x.dtype == tl.float64:
        y = 1 / tl.sqrt(x)
    else:
        y = tl.rsqrt(x)
        y += 0.5 * y * (1 - x * y * y)
    return y


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))
