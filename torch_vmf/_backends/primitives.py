"""What formulas may call besides arithmetic, comparisons and each other.

A formula is a function of real numbers that is written once, and that torch, Numba and Triton all
run: see `binding`. These are the primitives for torch. The other two have their own, and take
those that they lack from `elementary`. A formula may branch on ints, but not on reals.

Mind that Triton rounds a Python float to float32 when it is assigned to a name or compared, though
not when it meets a float64 value in arithmetic. Triton 3.6 cannot unpack nested tuples, and crashes
on a `while` loop that carries a value which only its condition reads.
"""

import functools
import math
from typing import Any

import torch

from .._tensors.precision import constant
from .._tensors.torch_internals import can_read_values
from .tables import Table, along_nodes, powers

Real = Any  # a tensor, SIMD lanes on the CPU, or a block in Triton
Reals = Any  # a tuple of them, or of such tuples

where: Any = torch.where
clamp: Any = torch.clamp  # It keeps NaN.
absolute, sqrt, rsqrt = torch.abs, torch.sqrt, torch.rsqrt
log, log1p, exp, expm1 = torch.log, torch.log1p, torch.exp, torch.expm1
tan, atan, atanh, sigmoid = torch.tan, torch.atan, torch.atanh, torch.sigmoid


# In Triton, float32's `/`, `sqrt` and `exp` may be off by two ulps, always the same way. These two
# serve where that would be magnified, as it is in t near 1.
def divide(x: Real, y: Real) -> Real:
    return x / y


def unbiased_exp(x: Real) -> Real:
    return torch.exp(x)


def log1pmx(x: Real) -> Real:
    """log(1 + x) - x. Kernels keep its relative accuracy near 0, which float32 needs."""
    return torch.log1p(x) - x


def softplus(x: Real) -> Real:
    return -torch.nn.functional.logsigmoid(-x)


def hypot(x: Real, y: Real) -> Real:
    """For x of any size, and 0 < y < 1e9."""
    return torch.hypot(x, y if isinstance(y, torch.Tensor) else x.new_full((), y))


def sin_cos(x: Real) -> tuple[Real, Real]:
    """For |x| <= pi / 4."""
    return x.sin(), x.cos()


def like(model: Real, value: Real) -> Real:
    """`value` in the precision of `model`."""
    return value.to(model.dtype) if isinstance(value, torch.Tensor) else value


def narrow(x: Real) -> Real:
    """`x` in float32, in a kernel that is bound with `narrow=to_float32`."""
    return x


def to_float32(x: Real) -> Real:
    """Torch gains too little from float32 to pay for the casts."""
    return x


def by_precision(model: Real, single: float, double: float) -> Real:
    return double if model.dtype == torch.float64 else single


def any_true(mask: Real) -> bool:
    """True also where looking would mean waiting for a device, so loops need a limit."""
    return not can_read_values(mask) or bool(mask.any())


def entry(table: Table, index: int) -> Real:
    """A float64 scalar."""
    return table.values[index]


@functools.cache
def entries_from(table: Table, index: int) -> Table:
    """The rest of a table, as a table."""
    return Table(table.values[index:])


def polynomial(x: Real, table: Table, index: int) -> tuple[Real, ...]:
    """Q, Q', Q''/2 and Q'''/6. The table holds a count, then coefficients from the highest down."""
    count, matrix = _taylor_matrix(table, index)
    weights = constant(matrix, x).view(4, count + 1)
    monomials = powers(x.reshape(-1), count)
    if x.dtype == torch.float64:  # Autocast and TF32 leave this product alone.
        values = torch.addmm(weights[:, :1], weights[:, 1:], monomials)
    else:
        values = (weights[:, 1:, None] * monomials).sum(1) + weights[:, :1]
    return values.view(4, *x.shape).unbind()


@functools.cache
def _taylor_matrix(table: Table, index: int) -> tuple[int, tuple[float, ...]]:
    count = int(table.values[index])
    rising = (*table.values[index + count : index : -1], *[0.0] * 4)
    return count, tuple(
        math.comb(n + m, m) * rising[n + m] for m in range(4) for n in range(count + 1)
    )


def node_count(nodes: Table) -> int:
    """The steps of a loop over a quadrature rule. Torch takes all nodes at once, along an axis.

    Layout: count, one value of the caller's, then pairs of node and weight.
    """
    return 1


def node_and_weight(nodes: Table, index: Any, model: Real) -> tuple[Real, Real]:
    pairs = nodes.values[2 : 2 + 2 * int(nodes.values[0])]
    return along_nodes(pairs[::2], model), along_nodes(pairs[1::2], model)


def add_nodes(total: Real, terms: Real) -> Real:
    return total + terms.sum(0)


def split(x: Real) -> tuple[Real, Real]:
    """m between sqrt(1/2) and sqrt(2), and e, such that a positive, normal x is m 2^e."""
    exponent = x.log2().round()
    return x / exponent.exp2(), exponent


def nearest_power_of_two(x: Real) -> tuple[Real, Real]:
    """2^n and n, for the integer n nearest to x, where 2^n is a normal number."""
    return x.round().exp2(), x.round()
