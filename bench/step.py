"""A VAE's training step (normalise, construct, rsample, KL, backward), with validation off."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence
from torch.nn.functional import normalize, softplus

import torch_vmf as tv

from .result import Result
from .timing import median_seconds

CASES = [(batch, dim) for batch in (256, 4096) for dim in (8, 64, 512)]


def results(quick: bool) -> Iterator[Result]:
    for batch, dim in CASES[:2] if quick else CASES:
        steps = {
            "torch-vmf": spherical_step(tv.VonMisesFisher, batch, dim),
            "PowerSpherical": spherical_step(tv.PowerSpherical, batch, dim),
            "Normal": normal_step(batch, dim),
        }
        seconds = median_seconds(steps, 0.02 if quick else 2.0)
        yield Result("training step", f"batch={batch} d={dim}", seconds)


def spherical_step(law: type, batch: int, dim: int, device: str = "cpu") -> Callable[[], None]:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return law(normalize(vector, dim=-1), dim * softplus(spread), validate_args=False)

    prior = tv.SphericalUniform(dim, device=device, validate_args=False)
    return _step(posterior, prior, (batch, dim), (batch,), device)


def normal_step(batch: int, dim: int, device: str = "cpu") -> Callable[[], None]:
    def posterior(vector: Tensor, spread: Tensor) -> Distribution:
        return Normal(vector, softplus(spread), validate_args=False)

    prior = Normal(torch.zeros((), device=device), torch.ones((), device=device), False)
    return _step(posterior, prior, (batch, dim), (batch, dim), device)


def _step(
    posterior: Callable, prior: Distribution, shape: tuple, spread_shape: tuple, device: str
) -> Callable[[], None]:
    vector, weights = torch.randn(shape, device=device), torch.randn(shape, device=device)
    leaves = vector.requires_grad_(), torch.randn(spread_shape, device=device, requires_grad=True)

    def step() -> None:
        law = posterior(*leaves)
        loss = (law.rsample() * weights).sum() + kl_divergence(law, prior).sum()
        torch.autograd.grad(loss, leaves)

    return step
