"""Kent's maximum likelihood: Newton's method in the frame, the concentration and the ovalness.

The log-likelihood is not concave in the frame, so the search has several starts, and keeps the
best.
"""

import math

import torch
from torch import Tensor

from .._core.op import Matrices, Op, Vectors
from .._quadratic.kent import LARGEST, nan_if_invalid
from .._quadratic.kent_fit import newton_step
from .._tensors.geometry import across, row_dot, unit, unit_or_first_axis
from .._tensors.precision import in_float64
from .._tensors.stop_gradient import stop_gradient
from .axis import mean_and_scatter
from .data import ArrayLike, Points, refuse
from .natural import MOST_STEPS, NO_DERIVATIVE, TOLERANCE


def fit_kent(x: Points, weights: ArrayLike | None, checks: bool) -> tuple[Tensor, Tensor]:
    """The frame, and vectors of the concentration and the ovalness."""
    mean, scatter = mean_and_scatter(x, weights, checks)
    rough = stop_gradient(scatter - mean[..., None] * mean[..., None, :]).nan_to_num(0)
    axes = in_float64(torch.linalg.eigh, rough)[1]
    # A second pass, about the mean and along these axes, keeps the digits of small variances.
    centred = lambda points: torch.einsum("...i,...ij->...j", points - mean, axes)
    frame, parameters = FitKent.apply(axes, mean, mean_and_scatter(x, weights, checks, centred)[1])
    refuse(
        parameters[..., 0].isnan(),
        f"x has too little spread to fit: it needs a parameter above the limit of {LARGEST:.0e}. "
        "The likelihood has no maximum if there are fewer than three distinct points",
        checks,
    )
    return frame, parameters


class FitKent(Op, name="FitKent"):
    """NaN where there is no estimate. The covariance is along `axes`, by ascending variance."""

    axes: Matrices
    mean: Vectors
    covariance: Matrices
    outputs, waits, no_derivative = 2, True, NO_DERIVATIVE

    def forward(self) -> tuple[Tensor, Tensor]:
        return in_float64(_fit, *self.arguments)

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(3, 3), self.empty(2)


_PATIENCE = 20  # steps for the searches that trail
_TRUSTED = 1e-5  # Below this gain the quadratic model is more accurate than the likelihood itself.


def _fit(axes: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    mean = (mean[..., None, :] @ axes).reshape(-1, 1, 3)
    covariance = covariance.reshape(-1, 1, 3, 3)
    best = _search(_starts(mean, covariance), torch.cat([mean, covariance.flatten(-2)], -1))
    best = best.view(*axes.shape[:-2], 11)
    best = best.masked_fill(nan_if_invalid(best[..., 9:10], best[..., 10:]).isnan(), math.nan)
    g1, g2, _ = (axes @ best[..., :9].unflatten(-1, (3, 3))).unbind(-1)
    return torch.stack([g1, g2, torch.linalg.cross(g1, g2)], -1), best[..., 9:]


def _starts(mean: Tensor, covariance: Tensor) -> Tensor:
    """Rows of a frame, k and b, for each member and each of four mean directions.

    They are the data's own, its part across the widest axis, which serves two modes of unequal
    weight, and the other two axes.
    """
    eye = torch.eye(3, dtype=mean.dtype, device=mean.device)
    g1 = torch.cat([mean, across(mean, eye[2]), eye[:2].expand(len(mean), 2, 3)], -2)
    g1 = unit_or_first_axis(g1.where(row_dot(g1, mean) >= 0, -g1))
    g2 = unit(across(eye[g1.abs().argmin(-1)], g1))
    g3 = torch.linalg.cross(g1, g2)

    def spread(a: Tensor, b: Tensor) -> Tensor:
        return row_dot(a, (covariance * b[..., None, :]).sum(-1))

    def moment(a: Tensor, b: Tensor) -> Tensor:
        return spread(a, b) + row_dot(a, mean) * row_dot(b, mean)

    angle = torch.atan2(2 * moment(g2, g3), moment(g2, g2) - moment(g3, g3)) / 2
    g2, g3 = angle.cos() * g2 + angle.sin() * g3, angle.cos() * g3 - angle.sin() * g2
    # As if x were Gaussian. With two modes, the ovalness also sets the variance along g1.
    thin = moment(g3, g3).clamp(min=0.01 / LARGEST)
    minor = 1 / (thin + torch.maximum(thin, spread(g1, g1) / 2))
    major = torch.minimum(minor, 0.5 / moment(g2, g2).clamp(min=0.01 / LARGEST))
    k, b = (minor + major) * row_dot(g1, mean).abs(), (minor - major) / 2
    return torch.cat([torch.stack([g1, g2, g3], -1).flatten(-2), k, b], -1)


def _search(starts: Tensor, moments: Tensor) -> Tensor:
    """Each member's best row, or NaN. A step that loses is taken again at a quarter the length."""
    members, count = starts.shape[:2]
    trial, moments = starts.flatten(0, 1), moments.expand(-1, count, -1).flatten(0, 1)
    point, length = trial.clone(), torch.ones_like(trial[:, 0])
    value, gain = length * -math.inf, length * math.inf
    is_done = moments.isnan().any(-1)
    best = lambda: (value - 1e-6 * ~is_done).view(members, count).argmax(-1)  # Finished wins a tie.
    every = torch.arange(len(trial), device=trial.device)
    for steps in range(MOST_STEPS):
        rows = every if steps < _PATIENCE else every[::count] + best()
        if not len(rows := rows[~is_done[rows]]):
            break
        here = trial[rows]
        (found,) = newton_step(here, moments[rows], length[rows])
        is_taken = (found[:, 11] >= value[rows]) | (gain[rows] < _TRUSTED)
        # On the way a search may pass the limit, but not by far.
        has_left = here[:, 9:].amax(-1) > 8 * LARGEST
        taken, lost = rows[is_taken], rows[~is_taken]
        point[taken], value[taken], gain[taken] = here[is_taken], *found[is_taken, 11:].T
        trial[rows] = here.where(has_left[:, None], found[:, :11])
        trial[lost] = point[lost]
        length[rows] = (length[rows] * torch.where(is_taken, 2, 0.25)).clamp(max=1)
        is_done[rows] = is_taken & (has_left | (found[:, 12].abs() < TOLERANCE**2))
    rows = every[::count] + best()
    return trial[rows].where(is_done[rows, None], math.nan)
