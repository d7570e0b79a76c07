"""The manual's posterior for a Watson concentration of either sign, against quadrature."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_vmf as tv

PAGE = Path(__file__).parents[2] / "docs/axes.md"


def documented_posterior():
    source = re.search(r"def watson_posterior.*?\n\n\n", PAGE.read_text("utf-8"), re.DOTALL)[0]
    exec(source, names := {"torch": torch, "tv": tv})
    return names["watson_posterior"]


def exact_means(scatter, prior):
    """Of k > 0, of k and of the axis's squared coordinates, where x'x is this diagonal."""
    heights, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(60))
    across = torch.linspace(0, torch.pi, 61, dtype=torch.float64)[:-1].cos().square()
    z, across = torch.cartesian_prod(heights.square(), across).T
    squares = torch.stack([(1 - z) * across, (1 - z) * (1 - across), z], -1)
    k = torch.arange(-19.975, 20, 0.05, dtype=torch.float64)[:, None]
    log_normalizer = ((k * heights.square()).exp() @ weights).log()[:, None]
    log_joint = prior.log_prob(k) + k * (squares @ scatter) - scatter.sum() * log_normalizer
    mass = (log_joint + weights.log().repeat_interleave(60)).flatten().softmax(0).view(len(k), -1)
    of_k = mass.sum(1)
    return torch.cat([of_k @ (k > 0).double(), of_k @ k, mass.sum(0) @ squares])


@pytest.mark.parametrize(
    "counts", [(80, 34, 18), (18, 12, 2), (25, 10, 3)], ids=["poles", "girdle", "either"]
)
def test_the_draws_follow_the_posterior(counts):
    x = torch.eye(3, dtype=torch.float64).repeat_interleave(torch.tensor(counts), 0)
    prior = torch.distributions.Normal(0.0, 5.0)
    axes, k = documented_posterior()(x, prior, 4000)
    draws = torch.column_stack([k > 0, k, axes.square()])
    errors = draws.mean(0) - exact_means(x.sum(0), prior)
    assert (errors.abs() < 4 * draws.std(0) / 4000**0.5 + 1e-3).all()
