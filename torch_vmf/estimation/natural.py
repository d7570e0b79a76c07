"""The natural parameter at which a family of `cumulants` has a given mean: its likeliest one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.gradients import finite_rows, nan_unless
from .._core.op import Matrices, Op
from .._core.validation import LARGEST_PARAMETER, is_in_range
from .._frames.partition import partition
from .._quadratic.bingham import square_covariance
from .._quadratic.contour import resolvent_moments
from .._quadratic.spectrum import FORMS, QuadraticForm
from .._tensors.geometry import row_dot
from .._tensors.precision import in_float64
from .data import refuse

NO_DERIVATIVE = "fit has no derivative: detach x and the weights"


def fit_natural(mean: Tensor, family: str, checks: bool) -> Tensor:
    natural = FitNatural.apply(mean, family)
    if checks:
        check_spread(natural[..., 0, :1] * 0, _AXES if family == "axes" else _MATRICES)
    return natural


class FitNatural(Op, name="fit_natural_FitNatural"):
    """NaN where the mean is, or where no parameter within the limit has it."""

    mean: Matrices
    family: str
    waits, no_derivative = True, NO_DERIVATIVE

    def forward(self) -> Tensor:
        fit = fit_frames if self.family == "frames" else partial(fit_bingham, FORMS[self.family])
        mean, is_valid = finite_rows(self.mean, 2)  # Decompositions raise on NaN.
        return nan_unless(in_float64(fit, mean), is_valid, event_rank=2)

    def fake(self) -> Tensor:
        return self.empty(*self.mean.shape[-2:])


MOST_STEPS = 200
TOLERANCE = 1e-6  # in standard deviations, before a last step that squares it
_RIDGE = 1e-6  # Tight 2 x 2 frames determine only the sum of their singular values.


def check_spread(values: Tensor, cause: str) -> None:
    refuse(
        ~is_in_range(values).all(-1),
        f"x has too little spread to fit: it needs a parameter above the limit of "
        f"{LARGEST_PARAMETER:.0e}. The likelihood has no maximum if {cause}",
    )


def match_mean(
    moments: Callable[[Tensor], tuple[Tensor, Tensor]], target: Tensor, parameter: Tensor
) -> Tensor:
    """Damped Newton steps from `parameter`. `moments` gives the mean and the covariance.

    A step is halved if it overshoots, as it may where the likelihood is nearly flat. A member
    that leaves the range, or does not converge, gets NaN.
    """
    step = torch.zeros_like(parameter)
    slope = torch.zeros_like(parameter[..., :1])  # of the log-likelihood, along `step`
    is_done = torch.zeros_like(slope, dtype=torch.bool)
    has_left = torch.zeros_like(is_done)
    for _ in range(MOST_STEPS):
        trial = parameter + step
        # On the way it may pass the limit, but not by far.
        has_left |= ~is_in_range(trial / 8).all(-1, keepdim=True)
        trial = trial.masked_fill(has_left, 0)
        mean, covariance = moments(trial)
        residual = target - mean
        is_taken = row_dot(step, residual) >= -slope / 2
        parameter = trial.where(is_taken, parameter)
        if (is_done | has_left).all():
            break
        following = _damped_step(covariance, residual, trial)
        step = following.where(is_taken, step / 2)
        slope = row_dot(following, residual).where(is_taken, slope / 2)
        is_done |= slope < TOLERANCE**2
    return parameter.where(is_done & ~has_left, torch.nan)


def _damped_step(covariance: Tensor, residual: Tensor, parameter: Tensor) -> Tensor:
    """Newton's step, cut to about one standard deviation and to the parameter's own size."""
    ridge = _RIDGE * covariance.diagonal(0, -2, -1).diag_embed()
    step = torch.linalg.solve_ex(covariance + ridge, residual[..., None]).result[..., 0]
    deviations = row_dot(step, residual).abs().sqrt()
    growth = step.norm(dim=-1, keepdim=True) / (1 + parameter.norm(dim=-1, keepdim=True))
    return step / torch.maximum(0.75 + deviations, growth).clamp(min=1)


_MATRICES = "there are too few matrices, or they all agree on some direction"
_AXES = "the points lie in a subspace of fewer than d dimensions, as fewer than d points do"


def fit_frames(mean: Tensor) -> Tensor:
    rows, columns = mean.shape[-2:]
    u, target, vh = torch.linalg.svd(mean, full_matrices=False)

    def diagonal_moments(values: Tensor) -> tuple[Tensor, Tensor]:
        signs = torch.ones_like(values).copysign(values)
        _, means, jacobian = partition(rows, values.abs(), covariance=True)
        return signs * means, signs[..., None] * jacobian * signs[..., None, :]

    # Right for diffuse distributions, and for tight ones with equal singular values.
    start = target * (rows - (columns + 1) / 2 * target**2) / (1 - target**2)
    values = match_mean(diagonal_moments, target, start)
    values = values.where(is_in_range(values).all(-1, keepdim=True), torch.nan)
    return u * values[..., None, :] @ vh


def fit_bingham(form: QuadraticForm, mean: Tensor) -> Tensor:
    """Match E[x^2] along the eigenvectors, with the top eigenvalue held at 0."""
    target, axes = torch.linalg.eigh(form.scatter(mean))

    def lower_moments(lower: Tensor) -> tuple[Tensor, Tensor]:
        values = pad(lower, (0, 1))
        _, first, second = resolvent_moments(values.amax(-1, keepdim=True) - values)
        return first[..., :-1] / 2, square_covariance(first, second)[..., :-1, :-1]

    start = (1 / target[..., -1:] - 1 / target[..., :-1]) / 2  # as if x were Gaussian
    values = pad(match_mean(lower_moments, target[..., :-1], start), (0, 1))
    values = values.where(is_in_range(form.size(values.flip(-1)))[..., None], torch.nan)
    return form.inverse(axes * values[..., None, :] @ axes.mT)
