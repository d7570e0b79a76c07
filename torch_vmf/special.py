"""Modified Bessel functions of the first kind, at any order and argument.

They run on their argument's device, never overflow, and can be differentiated twice. Results are
in the argument's dtype, or float32 for half precision. A negative argument gives NaN.
"""

import math
import numbers

import torch
from torch import Tensor

from . import _validation
from ._autodiff import Normalizer, Term
from ._precision import precise, precise_dtype, result_dtype
from .estimation.inverse_ratio import solve_concentration

__all__ = ["bessel_ratio", "inverse_bessel_ratio", "log_bessel_i"]


def bessel_ratio(dim: int, concentration: Tensor | float) -> Tensor:
    """A(k) = I_{dim/2}(k) / I_{dim/2 - 1}(k): the length of a von Mises-Fisher law's mean.

    >>> bessel_ratio(3, torch.tensor([0.0, 2.0]))  # coth(k) - 1/k
    tensor([0.0000, 0.5373])
    """
    dim = _validation.as_dimension(dim)
    k = _validation.as_scalars("concentration", concentration, torch.get_default_dtype(), None)
    infinite = k == math.inf
    ratio = Normalizer(k.masked_fill(infinite, 0), dim, result_dtype(k.dtype))(Term.RATIO)
    return ratio.masked_fill(infinite, 1)


def inverse_bessel_ratio(dim: int, ratio: Tensor | float) -> Tensor:
    """The concentration whose `bessel_ratio` is `ratio`: infinite at 1, and NaN beyond.

    >>> inverse_bessel_ratio(768, torch.tensor([0.0, 0.6]))
    tensor([  0.0000, 719.5040])
    """
    dim = _validation.as_dimension(dim)
    given = _validation.as_scalars("ratio", ratio, torch.get_default_dtype(), None)
    if not isinstance(ratio, Tensor):  # Rounding a number near 1 would move the root far.
        ratio = torch.full_like(given, float(ratio), dtype=precise_dtype(given.device))
    infinite = ratio == 1
    finite = precise(ratio).masked_fill(infinite, 0)
    root = solve_concentration(dim, finite, 1 - finite)
    return root.masked_fill(infinite, math.inf).to(result_dtype(given.dtype))


def log_bessel_i(order: float, x: Tensor | float) -> Tensor:
    """log I_order(x), for a real number `order` >= 0.

    >>> log_bessel_i(383, torch.tensor(50.0))  # I itself underflows in float32
    tensor(-664.5369)
    """
    if not isinstance(order, numbers.Real) or not 0 <= order < math.inf:
        raise ValueError(f"order must be a finite number that is not negative, but is {order!r}")
    order = float(order)
    x = _validation.as_scalars("x", x, torch.get_default_dtype(), None)
    infinite = x == math.inf
    finite = precise(x).masked_fill(infinite, 1)
    # I_v(x) = exp(L(x)) (x/2)^v / Gamma(v + 1), with L the log-partition at dimension 2v + 2.
    result = Normalizer(finite, 2 * order + 2)(Term.LOG_PARTITION)
    if order:
        result = result + (order * (finite.log() - math.log(2)) - math.lgamma(order + 1))
    return result.masked_fill(infinite, math.inf).to(result_dtype(x.dtype))
