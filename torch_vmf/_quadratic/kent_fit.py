"""One step of Newton's method for Kent's likelihood, as a formula.

The variables are k, b along a line on which k - 2 c b is constant, and three turns: g1 towards g2,
g1 towards g3, and g2 towards g3. In a long ellipse, k and b alone would be almost collinear.
"""

from typing import Any

import torch

from .._backends.elementwise import Elementwise
from .._backends.primitives import Real, absolute, sqrt, where
from .._backends.tables import Table
from .kent import HYPERBOLA, cumulants, gaussian, weighted, weights, weights_along
from .kent_frame import columns_of, inner, stretched, to_local, to_space


def _pivot(curvature: Real, scale: Real) -> Real:
    """Taking each curvature's size climbs away from saddles."""
    return 1 / (absolute(curvature) + 1e-13 * absolute(scale))


def _solve(a: Any, b: Any, turns: Any, gradient: Any) -> Any:
    """Elimination, for the upper triangle of a 5 x 5 matrix: two rows, and then a 3 x 3 block."""
    first = _pivot(a[0], a[0])
    r1, r2, r3 = a[1] * first, a[2] * first, a[3] * first  # The last of this row is 0.
    b2, b3, b4, g1 = b[1] - r1 * a[2], b[2] - r1 * a[3], b[3], gradient[1] - r1 * gradient[0]
    second = _pivot(b[0] - r1 * a[1], b[0])
    s2, s3, s4 = b2 * second, b3 * second, b4 * second
    c3, c4 = -r2 * a[3] - s2 * b3, turns[1] - s2 * b4
    g2 = gradient[2] - r2 * gradient[0] - s2 * g1
    third = _pivot(turns[0] - r2 * a[2] - s2 * b2, turns[0])
    t3, t4 = c3 * third, c4 * third
    d4, g3 = turns[3] - s3 * b4 - t3 * c4, gradient[3] - r3 * gradient[0] - s3 * g1 - t3 * g2
    fourth = _pivot(turns[2] - r3 * a[3] - s3 * b3 - t3 * c3, turns[2])
    u4 = d4 * fourth
    g4 = gradient[4] - s4 * g1 - t4 * g2 - u4 * g3
    x4 = g4 * _pivot(turns[4] - s4 * b4 - t4 * c4 - u4 * d4, turns[4])
    x3 = g3 * fourth - u4 * x4
    x2 = g2 * third - t3 * x3 - t4 * x4
    x1 = g1 * second - s2 * x2 - s3 * x3 - s4 * x4
    return gradient[0] * first - r1 * x1 - r2 * x2 - r3 * x3, x1, x2, x3, x4


def _turned(axes: Any, alpha: Real, beta: Real, gamma: Real) -> Any:
    """By Cayley's rotation, which agrees with the exponential to second order."""
    f = 1 / (1 + 0.25 * (alpha * alpha + beta * beta + gamma * gamma))
    aa, bb, cc = 0.5 * f * alpha * alpha, 0.5 * f * beta * beta, 0.5 * f * gamma * gamma
    ab, ac, bc = 0.5 * f * alpha * beta, 0.5 * f * alpha * gamma, 0.5 * f * beta * gamma
    return (
        to_space(axes, (1 - aa - bb, f * alpha - bc, f * beta + ac)),
        to_space(axes, (-f * alpha - bc, 1 - aa - cc, f * gamma - ab)),
        to_space(axes, (-f * beta + ac, -f * gamma - ab, 1 - bb - cc)),
    )


def _chosen(mask: Real, x: Any, y: Any) -> Any:
    return where(mask, x[0], y[0]), where(mask, x[1], y[1]), where(mask, x[2], y[2])


def _step(entries: Any, nodes: Table) -> Any:
    """The next frame, k and b, and here the log-likelihood and twice the expected gain.

    It takes the frame, k, b >= 0, the data's mean and covariance, and the fraction of a step.
    """
    axes, k, b = columns_of(entries), entries[9], entries[10]
    form = gaussian(k, b)
    c, along_k = form.c, weights_along(form, 1, 0)
    along_b = 0 * c, 0 * c - 1, 0 * c, 0 * c - 2
    by_k = cumulants(k, b, along_k, along_k, nodes, 1)
    variance_b = weighted(along_b, cumulants(k, b, along_b, along_b, nodes, 1).covariance)

    # The data's second moments about (c, 0, 0), in the frame.
    mean, covariance = to_local(axes, entries[11:14]), columns_of(entries[14:23])
    u, second, third = mean[0] - c, to_local(covariance, axes[1]), to_local(covariance, axes[2])
    uu = inner(axes[0], to_local(covariance, axes[0])) + u * u
    u2, u3 = inner(axes[0], second) + u * mean[1], inner(axes[0], third) + u * mean[2]
    s22, s33 = inner(axes[1], second) + mean[1] * mean[1], inner(axes[2], third) + mean[2] * mean[2]
    s23, s = inner(axes[1], third) + mean[1] * mean[2], (u, uu, s22, s33)
    s11, s12, s13 = uu + c * (2 * u + c), u2 + c * mean[1], u3 + c * mean[2]

    gradient = (
        weighted(along_k, s) - weighted(along_k, by_k.mean),
        weighted(along_b, s) - weighted(along_b, by_k.mean),
        (k - 2 * b * c) * mean[1] - 2 * b * u2,
        k * mean[2] + 2 * b * s13,
        4 * b * s23,
    )
    # Without ovalness, turning about the mean changes nothing. Damping keeps that step finite, and
    # fades at the maximum.
    damping = gradient[1] * gradient[1] / variance_b + 1e-12
    turns = (
        k * mean[0] - 2 * b * (s11 - s22) + damping,
        3 * b * s13 - 0.5 * k * mean[2],
        k * mean[0] + 2 * b * (s11 - s33) + damping,
        3 * b * s12 + 0.5 * k * mean[1],
        4 * b * (s22 - s33) + damping,
    )
    row_k = (
        weighted(along_k, by_k.covariance),
        weighted(along_b, by_k.covariance),
        -mean[1],
        -mean[2],
    )
    row_b = variance_b, 2 * u2, -2 * (c * mean[2] + s13), -4 * s23
    step = _solve(row_k, row_b, turns, gradient)
    gain = weighted(step, gradient) + step[4] * gradient[4]

    # It is cut to about one standard deviation and one radian.
    size, angle = 0.5 + sqrt(absolute(gain)), sqrt(inner(step[2:5], step[2:5]))
    size = where(angle > size, angle, size)
    scale = entries[23] / where(size < 1, 1.0, size)
    new_k, new_b = k + scale * (step[0] + 2 * c * step[1]), b + scale * step[1]
    new = _turned(axes, scale * step[2], scale * step[3], scale * step[4])
    g1 = _chosen(new_k < 0, stretched(-1, new[0]), new[0])
    g2, g3 = _chosen(new_b < 0, new[2], new[1]), _chosen(new_b < 0, new[1], new[2])
    frame = g1[0], g2[0], g3[0], g1[1], g2[1], g3[1], g1[2], g2[2], g3[2]
    value = weighted(weights(form, k, b), s) - by_k.log
    return frame + (absolute(new_k), absolute(new_b), value, gain)  # noqa: RUF005


newton_step = Elementwise(
    _step,
    (HYPERBOLA,),
    torch.float64,
    picks=range(13),
    stacked=True,
    columns=(range(11), range(12), None),
    packed=True,
    cost=600,
)
