"""A VAE's training step (construct, rsample, KL, backward), with validation off."""

from collections.abc import Callable, Iterator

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
    window = 0.02 if quick else 0.25
    for batch, dim in CASES[:2] if quick else GRID[:-1]:
        case = f"batch={batch} d={dim}"
        steps = {
            "torch-vmf": direction_step(tv.VonMisesFisher, batch, dim),
            "from_natural": natural_step(batch, dim),
            "normalize": spherical_step(tv.VonMisesFisher, batch, dim),
            "vMF prior": direction_step(tv.VonMisesFisher, batch, dim, vmf_prior=True),
            "PowerSpherical": direction_step(tv.PowerSpherical, batch, dim),
            "Normal": normal_step(batch, dim),
        }
        yield Result("training step", case, median_seconds(steps, window))


def direction_step(
    law: type, batch: int, dim: int, device: str = "cpu", vmf_prior: bool = False, mode: str = ""
) -> Step:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return law.from_direction(vector, dim * softplus(spread), validate_args=False)

    prior = _uniform(dim, device)
    if vmf_prior:
        prior = tv.VonMisesFisher.from_direction(torch.ones(dim, device=device), 1.0, False)
    return _step(posterior, prior, (batch, dim), (batch,), device=device, mode=mode)


def natural_step(batch: int, dim: int, device: str = "cpu") -> Step:
    posterior = lambda vector: tv.VonMisesFisher.from_natural(vector, validate_args=False)
    return _step(posterior, _uniform(dim, device), (batch, dim), device=device)


def spherical_step(law: Callable, batch: int, dim: int, device: str = "cpu") -> Step:
    """The caller normalises."""

    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return law(normalize(vector, dim=-1), dim * softplus(spread), validate_args=False)

    return _step(posterior, _uniform(dim, device), (batch, dim), (batch,), device=device)


def normal_step(batch: int, dim: int, device: str = "cpu", mode: str = "") -> Step:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return Normal(vector, softplus(spread), validate_args=False)

    prior = Normal(torch.zeros((), device=device), torch.ones((), device=device), False)
    return _step(posterior, prior, (batch, dim), (batch, dim), device=device, mode=mode)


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
