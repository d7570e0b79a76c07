"""Fisher's F distribution, from the regularised incomplete beta function I_x(a, b).

It takes the log-odds of x, so that x and 1 - x both keep their digits, and works in logs, so that
no tail underflows. It reads values to know when to stop, and is not meant to be differentiated.
"""

import math
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._core.numerics import find_root, stirling_remainder

_AS_GOOD_AS_INFINITE = 1e30
_MOST_STEPS = 60


def f_quantile(level: float, numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quantile at these degrees of freedom, as a constant like `denominator`.

    An infinite `denominator` gives the chi-square quantile divided by `numerator`.
    """
    b = denominator.detach().cpu().double().clamp(max=_AS_GOOD_AS_INFINITE) / 2
    a = numerator.detach().cpu().double() / 2
    pairs, members = torch.stack([a, b], -1).view(-1, 2).unique(dim=0, return_inverse=True)
    a, b = pairs.T
    log_odds = _lower_quantile(level, a, b) if level < 0.5 else -_lower_quantile(1 - level, b, a)
    return (log_odds.exp() * b / a)[members].view(denominator.shape).to(denominator)


def f_survival(ratio: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """The probability of exceeding `ratio`, at these degrees of freedom."""
    f, a, b = (part.cpu().double() for part in (ratio, numerator / 2, denominator / 2))
    log_odds = torch.log(b / a) - f.clamp(min=_LEAST).log()
    return log_incomplete_beta(b, a, log_odds).exp().to(ratio)


def _lower_quantile(level: float, a: Tensor, b: Tensor) -> Tensor:
    """Of a Beta variate's log-odds. Their log-CDF is concave, so Newton's method cannot fail."""

    def newton(log_odds: Tensor) -> tuple[Tensor, Tensor]:
        log_cdf = log_incomplete_beta(a, b, log_odds)
        step = (math.log(level) - log_cdf) * torch.exp(log_cdf - log_odds_density(a, b, log_odds))
        return step, step.abs() <= 1e-10

    start = torch.log(a / b) + NormalDist().inv_cdf(level) * torch.sqrt(1 / a + 1 / b)
    return find_root(newton, start, _MOST_STEPS)


_LEAST = 1e-300  # of a and b
_MOST_TERMS = 10_000  # At the mode it takes about 6 min(a, b)^(1/3), and fewer elsewhere.


def log_incomplete_beta(a: Tensor, b: Tensor, log_odds: Tensor) -> Tensor:
    """log I_x(a, b), at x = sigmoid(log_odds)."""
    upper = log_odds > torch.log((a + 1) / (b + 1))  # There the other tail converges faster.
    a, b = torch.where(upper, b, a), torch.where(upper, a, b)
    log_odds = torch.where(upper, -log_odds, log_odds)
    tail = log_odds_density(a, b, log_odds) - _continued_fraction(a, b, log_odds).log()
    return torch.where(upper, torch.log1p(-tail.exp()), tail)


def log_odds_density(a: Tensor, b: Tensor, log_odds: Tensor) -> Tensor:
    """log(x^a (1 - x)^b / B(a, b)): the log-density of a Beta variate's log-odds.

    Taken relative to the mode x = a / (a + b), it has no large log-gammas to cancel.
    """
    total, shortfall = a + b, a * torch.sigmoid(-log_odds) - b * torch.sigmoid(log_odds)

    def log_power(power: Tensor, change: Tensor, log_base: Tensor) -> Tensor:
        far = log_base + torch.log(total / power)
        return power * torch.where(change.abs() < power / 2, torch.log1p(change / power), far)

    peak = torch.log(a * b / (2 * math.pi * total)) / 2
    peak = (
        peak
        + stirling_remainder(total, _LEAST)
        - stirling_remainder(a, _LEAST)
        - stirling_remainder(b, _LEAST)
    )
    left = log_power(a, -shortfall, logsigmoid(log_odds))
    return peak + left + log_power(b, shortfall, logsigmoid(-log_odds))


def _continued_fraction(a: Tensor, b: Tensor, log_odds: Tensor) -> Tensor:
    """DiDonato and Morris's (1992) form, which does not cancel where a >> b, by Lentz's method."""
    x = torch.sigmoid(log_odds)
    lead = a * torch.sigmoid(-log_odds) - b * x + 1
    value = a * lead / (a + 1)
    above, below = value, torch.zeros_like(value)
    for m in range(1, _MOST_TERMS):
        middle = a + (2 * m - 1)
        shared = m * (b - m) * x / middle
        numerator = shared * (a + (m - 1)) * (a + b + (m - 1)) * x / middle
        denominator = m + shared + (a + m) * (lead + m * (2 - x)) / (middle + 2)
        above, below = denominator + numerator / above, 1 / (denominator + numerator * below)
        value = value * (factor := above * below)
        if not ((factor - 1).abs() > 1e-15).any():
            break
    return value
