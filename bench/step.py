"""A VAE's training step (construct, rsample, KL, backward), eager and compiled."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence
from torch.nn.functional import normalize, softplus

import torch_vmf as tv

from .result import Result
from .timing import median_seconds

Step = Callable[[], None]

CASES = [(batch, dim) for batch in (256, 4096) for dim in (8, 64, 512)]
GRID = [(batch, dim) for batch in (1, 256, 4096, 65536) for dim in (3, 5, 8, 20, 64, 512)]


def results(quick: bool) -> Iterator[Result]:
    window, vmf = 0.02 if quick else 0.25, partial(direction_step, tv.VonMisesFisher)
    for batch, dim in CASES[:2] if quick else GRID[:-1]:
        case = f"batch={batch} d={dim}"
        steps = {
            "torch-vmf": vmf(batch, dim, validate=True),
            "from_natural": natural_step(batch, dim, validate=True),
            "normalize": spherical_step(tv.VonMisesFisher, batch, dim, validate=True),
            "vMF prior": vmf(batch, dim, vmf_prior=True, validate=True),
            "PowerSpherical": direction_step(tv.PowerSpherical, batch, dim, validate=True),
            "hand-written Gaussian": gaussian_step(batch, dim),
            "Normal": normal_step(batch, dim, validate=True),
        }
        yield Result("training step", case, median_seconds(steps, window))
    for batch, dim in CASES[:1] if quick else CASES:
        case = f"batch={batch} d={dim}"
        steps = {"torch-vmf": vmf(batch, dim), "Normal": normal_step(batch, dim)}
        yield Result("training step, validation off", case, median_seconds(steps, window))
        if not quick:
            torch.compiler.reset()
            steps = {
                "torch-vmf": vmf(batch, dim, mode="default"),
                "Normal": normal_step(batch, dim, mode="default"),
            }
            yield Result("compiled training step", case, median_seconds(steps, window))


def direction_step(
    law: type,
    batch: int,
    dim: int,
    device: str = "cpu",
    vmf_prior: bool = False,
    mode: str = "",
    validate: bool = False,
) -> Step:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return law.from_direction(vector, dim * softplus(spread), validate_args=validate)

    prior = _uniform(dim, device)
    if vmf_prior:
        prior = tv.VonMisesFisher.from_direction(torch.ones(dim, device=device), 1.0, False)
    return _step(posterior, prior, (batch, dim), (batch,), device=device, mode=mode)


def natural_step(batch: int, dim: int, device: str = "cpu", validate: bool = False) -> Step:
    posterior = lambda vector: tv.VonMisesFisher.from_natural(vector, validate_args=validate)
    return _step(posterior, _uniform(dim, device), (batch, dim), device=device)


def spherical_step(
    law: Callable, batch: int, dim: int, device: str = "cpu", validate: bool = False
) -> Step:
    """The caller normalises."""

    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return law(normalize(vector, dim=-1), dim * softplus(spread), validate_args=validate)

    return _step(posterior, _uniform(dim, device), (batch, dim), (batch,), device=device)


def normal_step(
    batch: int, dim: int, device: str = "cpu", mode: str = "", validate: bool = False
) -> Step:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return Normal(vector, softplus(spread), validate_args=validate)

    prior = Normal(torch.zeros((), device=device), torch.ones((), device=device), False)
    return _step(posterior, prior, (batch, dim), (batch, dim), device=device, mode=mode)


def gaussian_step(batch: int, dim: int) -> Step:
    """As most VAEs write it, from a mean and a log-variance, with no distribution."""
    mean, log_variance = leaves = [torch.randn(batch, dim, requires_grad=True) for _ in range(2)]
    weights = torch.randn(batch, dim)

    def step() -> None:
        z = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
        torch.autograd.grad((z * weights).sum() + kl, leaves)

    return step


def _uniform(dim: int, device: str) -> Distribution:
    return tv.SphericalUniform(dim, device=device, validate_args=False)


def _step(
    posterior: Callable, prior: Distribution, *shapes: tuple, device: str, mode: str = ""
) -> Step:
    """With a `mode`, the loss is compiled in it."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    weights = torch.randn(shapes[0], device=device)

    def loss(*leaves: Tensor) -> Tensor:
        law = posterior(*leaves)
        return (law.rsample() * weights).sum() + kl_divergence(law, prior).sum()

    run = torch.compile(loss, mode=mode, fullgraph=True) if mode else loss

    def step() -> None:
        torch.autograd.grad(run(*leaves), leaves)

    return step
