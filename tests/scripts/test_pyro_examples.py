"""What the Pyro examples print, in short runs, against answers computed without this package."""

import math
import re
import sys

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from scipy import optimize, stats
from torch.nn.functional import normalize, softplus

from bench import svi
from examples import pyro_directions, pyro_mixture, pyro_vae

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example, returns the numbers on each line that it prints, and restores its seed."""

    def numbers_by_line(example, options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["example", *options.split()])
        with pyro.get_param_store().scope():
            example.main()
        pyro.set_rng_seed(0)
        rows = [re.findall(r"-?\d+\.?\d*", line) for line in capsys.readouterr().out.splitlines()]
        return [[float(number) for number in row] for row in rows if row]

    return numbers_by_line


def log_normalizer(k):
    """Of the von Mises-Fisher density in three dimensions: k / (4 pi sinh k)."""
    return np.log(k / (2 * np.pi * -np.expm1(-2 * k))) - k


class DirectionsOnAGrid:
    """Densities of the angle from the data's mean direction (rows) and of log k (columns)."""

    def __init__(self, data):
        self.angle = (np.arange(600)[:, None] + 0.5) * np.pi / 600
        self.log_k = np.linspace(-1, 5, 60)
        k, self.resultant = np.exp(self.log_k), data.double().sum(0).norm().item()
        self.log_joint = stats.norm(2, 1.5).logpdf(self.log_k) + np.log(np.sin(self.angle))
        self.log_joint += len(data) * log_normalizer(k) + k * self.resultant * np.cos(self.angle)

    def log_guide(self, log_concentration, mean, log_scale):
        log_angle = np.exp(log_concentration) * np.cos(self.angle) + np.log(np.sin(self.angle))
        return log_angle + stats.norm(mean, np.exp(log_scale)).logpdf(self.log_k)

    def best_guide(self):
        def loss(parameters):
            log_q = torch.from_numpy(self.log_guide(*parameters)).flatten().log_softmax(0).numpy()
            return np.exp(log_q) @ (log_q - self.log_joint.ravel())

        return self.log_guide(*optimize.minimize(loss, [5, 2, -1], tol=1e-3).x)

    def moments(self, log_density):
        """The mean and deviation of the angle in degrees, and then of k."""
        weights = np.exp(log_density - log_density.max())
        found = []
        for x in np.broadcast_arrays(np.degrees(self.angle), np.exp(self.log_k)):
            mean = np.average(x, weights=weights)
            found += [mean, np.average((x - mean) ** 2, weights=weights) ** 0.5]
        return found


def test_directions(run, tmp_path):
    exact, nuts, variational = run(pyro_directions, "--samples 600 --steps 500")
    grid = DirectionsOnAGrid(pyro_directions.simulate(12))
    expected = grid.moments(grid.log_joint)
    assert exact == pytest.approx(expected, abs=0.02)
    assert variational == pytest.approx(grid.moments(grid.best_guide()), rel=0.04)
    # Three and a half standard errors, for 600 draws that are worth 300 independent ones.
    assert nuts[:2] == pytest.approx(expected[:2], abs=0.2 * expected[1])
    assert nuts[2:] == pytest.approx(expected[2:], abs=0.2 * expected[3])
    assert (tmp_path / "posterior.png").read_bytes().startswith(b"\x89PNG")


def test_mixture(run):
    """The components barely overlap, so each is the fit to the points that came from it."""
    *components, (percent,) = run(pyro_mixture, "--steps 600")
    directions, labels, data = pyro_mixture.simulate(16, 1000)
    assert len(components) == 3 and percent > 99.5
    for label, (weight, _, concentration, _, degrees) in enumerate(components):
        points = normalize(data[labels == label].double(), dim=-1).numpy()
        loc, k = stats.vonmises_fisher.fit(points)
        assert weight == pytest.approx(len(points) / 1000, abs=0.015)
        assert concentration == pytest.approx(k, rel=0.02)
        assert degrees == pytest.approx(
            np.degrees(np.arccos(loc @ directions[label].numpy())), abs=0.3
        )


@torch.no_grad()
def elbo_by_quadrature(vae, images, points=20_000):
    """Over a Fibonacci lattice, whose points share the sphere's area equally."""
    index = torch.arange(points, dtype=torch.float64) + 0.5
    height, longitude = 2 * index / points - 1, index * math.pi * (3 - math.sqrt(5))
    ring = torch.polar((1 - height**2).sqrt(), longitude)
    latents = torch.stack([ring.real, ring.imag, height], -1).float()
    logits, encoded = vae.decoder(latents), vae.encoder(images)
    log_likelihood = images @ logits.T - softplus(logits).sum(-1)
    natural = normalize(encoded[:, :3], dim=-1) / softplus(encoded[:, 3:]) ** 2
    log_q = (natural @ latents.T).log_softmax(-1)
    return (log_q.exp() * (log_likelihood - math.log(points) - log_q)).sum(-1).mean().item()


def test_vae(run, tmp_path, monkeypatch):
    scored, mean_elbo = [], pyro_vae.mean_elbo
    spy = lambda *args: scored.extend(args) or mean_elbo(*args)
    monkeypatch.setattr(pyro_vae, "mean_elbo", spy)
    ((elbo,),) = run(pyro_vae, "--epochs 6 --device cpu")
    vae, images = scored
    assert elbo == pytest.approx(elbo_by_quadrature(vae, images), abs=0.3)
    independent_pixels = -stats.bernoulli(images.mean(0).double().numpy()).entropy().sum()
    assert elbo > -200 > independent_pixels
    assert (tmp_path / "digit_atlas.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_times_both_models():
    results = list(svi.results(quick=True))
    assert [list(result.values) for result in results] == [["torch-vmf", "Normal"]] * 2
    assert all(0 < seconds < 10 for result in results for seconds in result.values.values())


@pytest.mark.parametrize("family", svi.FAMILIES)
def test_the_benchmarks_step_trains_its_guide(family):
    with pyro.get_param_store().scope():
        svi.svi_step(family, Trace_ELBO(), normalize(torch.randn(5, 2, 3), dim=-1))()
        # Adam's first step is its learning rate, 1e-3, in the log of each spread.
        moved = (pyro.param(f"{family}.spread") / 10).log().abs()
    assert moved.tolist() == pytest.approx([1e-3] * 2, rel=0.01)
