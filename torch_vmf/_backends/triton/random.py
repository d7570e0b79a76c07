"""Counter-based random numbers: what a row gets depends on the seed and its index alone."""

import math

import triton.language as tl
from triton.language.extra import libdevice

from .launch import INTERPRETED

# Each stream takes two values of the counter's last word.
_NORMAL_STREAM, ANGLE_STREAM = 0, 2


def philox(seed: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Philox4x32-10 (Salmon et al., 2011). `tl.philox` spends two multiplications on a product."""
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ low, (first >> 32).to(tl.uint32) ^ d ^ high
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        low = tl.add(low, 0x9E3779B9, sanitize_overflow=False)
        high = tl.add(high, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


def uniforms(
    seed: tl.tensor, row: tl.tensor, index: tl.tensor, STREAM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Four values in (0, 1] for each row and each 32-bit index."""
    low, high = row.to(tl.uint32)[:, None], (row >> 32).to(tl.uint32)[:, None]
    place = index.to(tl.uint32)[None, :]
    a, b, c, d = philox(seed, low, high, place, tl.full((), STREAM, tl.uint32))
    if tl.float64 == DTYPE:
        e, f, g, h = philox(seed, low, high, place, tl.full((), STREAM + 1, tl.uint32))
        a, b, c, d = _double(a, e), _double(b, f), _double(c, g), _double(d, h)
    else:
        a, b, c, d = _single(a), _single(b), _single(c), _single(d)
    return a, b, c, d


def four_uniforms(seed: tl.tensor, index: tl.tensor, round: tl.tensor) -> tl.tuple:
    """In float64."""
    a, b, c, d = uniforms(seed, index, round + tl.arange(0, 1), ANGLE_STREAM, tl.float64)
    return tl.ravel(a), tl.ravel(b), tl.ravel(c), tl.ravel(d)


def _single(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32) * 2.0**-32 + 2.0**-33


def _double(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return high.to(tl.float64) * 2.0**-32 + ((low >> 12).to(tl.float64) + 0.5) * 2.0**-52


def normals(
    seed: tl.tensor, row: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Entries `start` onwards of each row's own sequence of normal values, of variance 0.72."""
    a, b, c, d = uniforms(seed, row, start // 4 + tl.arange(0, COLUMNS // 4), _NORMAL_STREAM, DTYPE)
    return tl.reshape(tl.join(_box_muller(a, b), _box_muller(c, d)), (row.shape[0], COLUMNS))


def _box_muller(u: tl.tensor, v: tl.tensor) -> tl.tensor:
    """Without the factor 2 log 2 under the root, since only directions are wanted."""
    turn = v * math.tau - math.pi
    if INTERPRETED or u.dtype == tl.float64:
        log, sine, cosine = tl.log2(u), tl.sin(turn), tl.cos(turn)
    else:
        # One instruction each, good to about 2^-21. The logarithm may come out just above zero.
        log = libdevice.fast_log2f(u)
        sine, cosine = libdevice.fast_sinf(turn), libdevice.fast_cosf(turn)
    radius = tl.sqrt(tl.abs(log))
    return tl.join(radius * cosine, radius * sine)
