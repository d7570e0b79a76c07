"""The von Mises-Fisher log-density, from the versine w of the angle: log_peak - k w."""

from typing import Any

from ..._runtime.primitives import Real, entry
from ..._runtime.tables import Table
from ..families.common import LOG_AREA
from ..multiply import scaled
from ..pair import zero_if_uniform


def log_prob(w: Real, k: Real, log_peak: Real, rule: Table, wrt_area: int, natural: int) -> Any:
    return (log_peak - wrt_area * entry(rule, LOG_AREA) - k * zero_if_uniform(w, k, natural),)


def gradients(
    grad: Real, w: Real, k: Real, mean: Real, rule: Table, wrt_area: int, natural: int
) -> Any:
    slope = mean - zero_if_uniform(w, k, natural)
    in_k, in_w = scaled(grad, slope), scaled(grad, 0 * slope - k)
    return in_k, in_w, in_k, scaled(grad, 0 * slope - 1)
