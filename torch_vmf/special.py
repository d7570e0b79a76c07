"""Modified Bessel functions of the first kind, at any order and argument.

They run on their argument's device, never overflow, and can be differentiated twice. Results are
in the argument's dtype, or float32 for half precision. A negative argument gives NaN.
"""

import math
import numbers

import torch
from torch import Tensor

from ._backends.onnx import keeps_digits
from ._core import validation
from ._symmetric.normalizer import solve_concentration, term
from ._tensors.geometry import log_area
from ._tensors.precision import result_dtype, to_widest, widest_dtype

__all__ = [
    "bessel_ratio",
    "inverse_bessel_ratio",
    "log_bessel_i",
    "log_bessel_ive",
    "log_normalizing_constant",
    "log_partition",
]


def bessel_ratio(dim: int, concentration: Tensor | float) -> Tensor:
    r"""The length of a von Mises-Fisher distribution's mean.

    .. math:: A_d(\kappa) = \frac{I_{d/2}(\kappa)}{I_{d/2 - 1}(\kappa)}

    Args:
        dim: the number of coordinates, d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of any shape.

    Example:
        >>> bessel_ratio(3, torch.tensor([0.0, 2.0]))  # coth(k) - 1/k
        tensor([0.0000, 0.5373])
    """
    dim = validation.as_dimension(dim)
    k = validation.as_scalars("concentration", concentration, torch.get_default_dtype(), None)
    infinite = k == math.inf
    ratio = term("a", k.masked_fill(infinite, 0), dim, result_dtype(k.dtype))
    return ratio.masked_fill(infinite, 1)


@keeps_digits
def inverse_bessel_ratio(dim: int, ratio: Tensor | float) -> Tensor:
    """The concentration whose `bessel_ratio` is `ratio`.

    Args:
        dim: the number of coordinates, d >= 2.
        ratio: a number or a tensor of any shape. The result is infinite at 1, and NaN outside
            [0, 1].

    Example:
        >>> inverse_bessel_ratio(768, torch.tensor([0.0, 0.6]))
        tensor([  0.0000, 719.5040])
    """
    dim = validation.as_dimension(dim)
    given = validation.as_scalars("ratio", ratio, torch.get_default_dtype(), None)
    if not isinstance(ratio, Tensor):  # Rounding a number near 1 would move the root far.
        ratio = torch.full_like(given, float(ratio), dtype=widest_dtype(given.device))
    infinite = ratio == 1
    finite = to_widest(ratio).masked_fill(infinite, 0)
    root = solve_concentration(dim, finite, 1 - finite)
    return root.masked_fill(infinite, math.inf).to(result_dtype(given.dtype))


def log_bessel_i(order: float, x: Tensor | float) -> Tensor:
    r""":math:`\log I_\nu(x)`, the log of the modified Bessel function of the first kind.

    Args:
        order: :math:`\nu`, a real number that is not negative. It cannot be a tensor.
        x: a number or a tensor of any shape.

    Example:
        >>> log_bessel_i(383, torch.tensor(50.0))  # I itself underflows in float32
        tensor(-664.5369)
    """
    return _log_bessel(order, x, scaled=False)


def log_bessel_ive(order: float, x: Tensor | float) -> Tensor:
    r""":math:`\log I_\nu(x) - x`, the log of SciPy's `ive`.

    It keeps the digits that subtracting x from `log_bessel_i` would lose.

    Args:
        order: :math:`\nu`, a real number that is not negative. It cannot be a tensor.
        x: a number or a tensor of any shape.

    Example:
        >>> log_bessel_ive(1.5, torch.tensor(1e8)).exp()
        tensor(3.9894e-05)
    """
    return _log_bessel(order, x, scaled=True)


def log_partition(dim: int, concentration: Tensor | float) -> Tensor:
    r"""The log of the mean of :math:`e^{\kappa \mu \cdot x}` over uniform unit vectors x.

    .. math:: L_d(\kappa) = \log \frac{\Gamma(d/2)\, I_{d/2 - 1}(\kappa)}{(\kappa / 2)^{d/2 - 1}}

    Its derivative is `bessel_ratio`.

    Args:
        dim: the number of coordinates, d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of any shape.

    Example:
        >>> log_partition(3, torch.tensor([0.0, 2.0]))  # log(sinh(k) / k)
        tensor([0.0000, 0.5952])
    """
    return _log_partition(dim, concentration, negated=False)


def log_normalizing_constant(dim: int, concentration: Tensor | float) -> Tensor:
    r""":math:`\log C_d(\kappa)`, for the density :math:`C_d(\kappa) e^{\kappa \mu \cdot x}`.

    .. math:: C_d(\kappa) = \frac{\kappa^{d/2 - 1}}{(2 \pi)^{d/2} I_{d/2 - 1}(\kappa)}

    Args:
        dim: the number of coordinates, d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of any shape.

    Example:
        >>> log_normalizing_constant(3, torch.tensor([0.0, 2.0]))  # log(k / (4 pi sinh(k)))
        tensor([-2.5310, -3.1262])
    """
    return _log_partition(dim, concentration, negated=True)


@keeps_digits
def _log_partition(dim: int, concentration: Tensor | float, negated: bool) -> Tensor:
    dim = validation.as_dimension(dim)
    k = validation.as_scalars("concentration", concentration, torch.get_default_dtype(), None)
    infinite = k == math.inf
    result = term("log_partition", k.masked_fill(infinite, 0), dim).masked_fill(infinite, math.inf)
    return (-log_area(dim) - result if negated else result).to(result_dtype(k.dtype))


@keeps_digits
def _log_bessel(order: float, x: Tensor | float, scaled: bool) -> Tensor:
    if not isinstance(order, numbers.Real) or not 0 <= order < math.inf:
        raise ValueError(f"order must be a finite number that is not negative, but is {order!r}")
    order = float(order)
    x = validation.as_scalars("x", x, torch.get_default_dtype(), None)
    infinite = x == math.inf
    finite, dim = to_widest(x).masked_fill(infinite, 1), 2 * order + 2
    # I_v(x) = exp(L(x)) (x/2)^v / Gamma(v + 1), with L the log-partition at dimension 2v + 2.
    result = -term("log_peak", finite, dim) if scaled else term("log_partition", finite, dim)
    if order:
        result = result + (order * (finite.log() - math.log(2)) - math.lgamma(order + 1))
    return result.masked_fill(infinite, -math.inf if scaled else math.inf).to(result_dtype(x.dtype))
