"""Linear algebra for formulas. A vector is a tuple of 4 reals, and a matrix one of 16, row by row.

Smaller ones are padded, so that one kernel serves the dimensions 2, 3 and 4.
"""

from .._backends.primitives import Real, Reals, where


def columns_of(rows: int, columns: int, padded_rows: int = 4) -> list[int]:
    """Where a padded matrix finds its entries in a flattened one. The padding repeats the first."""
    places = [(i, j) for i in range(padded_rows) for j in range(4)]
    return [i * columns + j if i < rows and j < columns else 0 for i, j in places]


def picks_of(size: int, start: int = 0) -> list[int]:
    """The places of a square matrix's entries in a padded one, which begins at `start`."""
    return [start + 4 * i + j for i in range(size) for j in range(size)]


def either(condition: int, first: Real, second: Real) -> Real:
    """`where`, for a condition on ints."""
    chosen = second
    if condition:
        chosen = first
    return chosen


def coordinate(u: Reals, index: int) -> Real:
    """For an index from 1 to 3, which need not be a constant."""
    return either(index > 2, u[3], either(index > 1, u[2], u[1]))


def leading(u: Reals, count: int) -> Reals:
    """Zeros after the first `count` coordinates."""
    zero = 0 * u[0]
    a, b = either(count > 0, u[0], zero), either(count > 1, u[1], zero)
    return a, b, either(count > 2, u[2], zero), either(count > 3, u[3], zero)


def block(m: Reals, size: int) -> Reals:
    """Zeros outside the first rows and columns."""
    top = leading(m[0:4], size) + leading(m[4:8], size)
    return top + leading(m[8:12], size * (size // 3)) + leading(m[12:16], size * (size // 4))


def filled(x: Real) -> Reals:
    return x, x, x, x


def select(mask: Real, u: Reals, v: Reals) -> Reals:
    a, b = where(mask, u[0], v[0]), where(mask, u[1], v[1])
    return a, b, where(mask, u[2], v[2]), where(mask, u[3], v[3])


def add(u: Reals, v: Reals) -> Reals:
    return u[0] + v[0], u[1] + v[1], u[2] + v[2], u[3] + v[3]


def scale(a: Real, u: Reals) -> Reals:
    return a * u[0], a * u[1], a * u[2], a * u[3]


def entrywise(u: Reals, v: Reals) -> Reals:
    return u[0] * v[0], u[1] * v[1], u[2] * v[2], u[3] * v[3]


def reciprocal(u: Reals) -> Reals:
    return 1 / u[0], 1 / u[1], 1 / u[2], 1 / u[3]


def mix(a: Real, u: Reals, b: Real, v: Reals) -> Reals:
    """a u + b v."""
    return a * u[0] + b * v[0], a * u[1] + b * v[1], a * u[2] + b * v[2], a * u[3] + b * v[3]


def total(u: Reals) -> Real:
    return (u[0] + u[1]) + (u[2] + u[3])


def inner(u: Reals, v: Reals) -> Real:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2] + u[3] * v[3]


def apply(m: Reals, u: Reals) -> Reals:
    return inner(m[0:4], u), inner(m[4:8], u), inner(m[8:12], u), inner(m[12:16], u)


def transposed(m: Reals) -> Reals:
    top = m[0], m[4], m[8], m[12], m[1], m[5], m[9], m[13]
    bottom = m[2], m[6], m[10], m[14], m[3], m[7], m[11], m[15]
    return top + bottom


def symmetric(d: Reals, b01: Real, b02: Real, b03: Real, b12: Real, b13: Real, b23: Real) -> Reals:
    """From the diagonal and the entries above it."""
    return d[0], b01, b02, b03, b01, d[1], b12, b13, b02, b12, d[2], b23, b03, b13, b23, d[3]


def congruence(v: Reals, s: Reals) -> Reals:
    """V S V', for a symmetric S."""
    a, b, c, d = apply(s, v[0:4]), apply(s, v[4:8]), apply(s, v[8:12]), apply(s, v[12:16])
    a, b, c = apply(v, a), apply(v, b), apply(v, c)
    return symmetric((a[0], b[1], c[2], inner(v[12:16], d)), a[1], a[2], a[3], b[2], b[3], c[3])
