"""NUTS and HMC, with no option set, against the exact posterior."""

import itertools

import pyro
import pytest
import torch
import truth
from posteriors import POSTERIORS, Conjugate, cases
from pyro.infer import HMC, MCMC, NUTS
from torch.distributions import biject_to

import torch_vmf as tv
import torch_vmf.pyro as tvp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning"),
]


def worst_error(model, kernel, **options):
    """Of the mean, along the posterior's direction and each axis, in standard errors."""
    mcmc = MCMC(kernel, num_samples=15, warmup_steps=19, disable_progbar=True, **options)
    mcmc.run()
    mu = mcmc.get_samples(group_by_chain=True)["mu"].double()
    assert mu.shape == (options.get("num_chains", 1), 15, model.copies, model.dim)
    axes = torch.cat([model.loc[None], torch.eye(model.dim)]).double()
    errors = (mu - truth.moments(model.dim, model.natural)[0]) @ axes.T
    # The copies are independent, so their spread gives the error, whatever the autocorrelation.
    errors = errors.mean(1).flatten(0, 1)
    return (errors.mean(0) / errors.std(0) * len(errors) ** 0.5).abs().max()


@pytest.mark.parametrize(
    ("kernel", "options", "posterior"),
    cases(
        [NUTS, HMC],
        ["jit", "plain", "jit chains", "chains"],
        POSTERIORS,
        rest=pytest.mark.exhaustive,
    ),
)
def test_the_mean_is_recovered(kernel, options, posterior, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)  # Pyro keeps a core spare.
    model = Conjugate.named(posterior, copies=60)
    kernel = kernel(model, jit_compile="jit" in options)
    # A CUDA build of torch refuses a backward pass in a fork of a process that has had one.
    chains = {"num_chains": 2, "mp_context": "spawn"} if "chains" in options else {}
    assert worst_error(model, kernel, **chains) < 4.5


def test_a_wrong_jacobian_is_caught(monkeypatch):
    """One that depends on the direction, as those of charts do."""
    transform = type(biject_to(tv.constraints.sphere))
    right = transform.log_abs_det_jacobian
    monkeypatch.setattr(
        transform, "log_abs_det_jacobian", lambda self, x, y: right(self, x, y) + 2 * y[..., 0]
    )
    model = Conjugate(32, weak=True, copies=60)
    assert worst_error(model, HMC(model)) > 4.5


def divergences_on_circles():
    """The circle is the worst case, since its auxiliary length comes closest to zero.

    The step is fixed, and is unstable below an eighth of the typical length.
    """
    law = tv.VonMisesFisher(torch.tensor([0.6, 0.8]), 100.0)
    transform = biject_to(tv.constraints.sphere)

    def potential(params):
        y = transform(params["x"])
        return -(law.log_prob(y) + transform.log_abs_det_jacobian(params["x"], y)).sum()

    start = {"x": transform.inv(law.sample((100,)))}
    kernel = NUTS(potential_fn=potential, step_size=0.11, adapt_step_size=False)
    mcmc = MCMC(kernel, 40, 0, start, disable_progbar=True)
    mcmc.run()
    return len(mcmc.diagnostics()["divergences"]["chain 0"])


def test_a_tight_posterior_on_the_circle_is_no_funnel():
    assert divergences_on_circles() <= 1


def test_a_funnel_is_caught(monkeypatch):
    monkeypatch.setattr("torch_vmf.constraints._extra_degrees", lambda dim: 0)
    assert divergences_on_circles() > 1


def run_counting_steps(model, samples, warmup, **options):
    """The finished run, and its leapfrog steps a draw after warm-up."""
    calls, totals = itertools.count(), []

    def counted():
        next(calls)
        model()

    hook = lambda *_: totals.append(next(calls) - len(totals))
    mcmc = MCMC(NUTS(counted, **options), samples, warmup, hook_fn=hook, disable_progbar=True)
    mcmc.run()
    return mcmc, (totals[-1] - totals[-1 - samples]) / samples


def test_a_tight_direction_is_cheap_with_a_full_mass_matrix():
    """The posterior of 1,000 points of concentration 1e4. Short trees keep the warm-up quick."""
    posterior = tvp.VonMisesFisher(torch.tensor([1.0, 2.0, 2.0]) / 3, 1e7)
    model = lambda: pyro.sample("mu", posterior)
    start = pyro.infer.autoguide.init_to_sample
    options = {"full_mass": True, "max_tree_depth": 6, "init_strategy": start}
    mcmc, steps = run_counting_steps(model, 100, 300, **options)
    assert steps < 15
    angles = truth.angle_between(mcmc.get_samples()["mu"], posterior.loc)
    assert (1e7 * angles**2).mean().item() == pytest.approx(2, rel=0.4)  # chi-square, 2 degrees


def test_a_thousand_tight_points_are_cheap_with_a_full_mass_matrix():
    data = tv.VonMisesFisher(torch.tensor([0.0, 0.6, 0.8]), 1e4).sample((1000,))

    def model():
        direction = pyro.sample("direction", tvp.SphericalUniform(3))
        concentration = pyro.sample("concentration", pyro.distributions.LogNormal(2.0, 3.0))
        with pyro.plate("points", len(data)):
            pyro.sample("data", tvp.VonMisesFisher(direction, concentration), obs=data)

    mcmc, steps = run_counting_steps(model, 200, 300, full_mass=True)
    assert steps < 15
    textbook = 1 / (1 - data.double().mean(0).norm().item())
    # The posterior's deviation is 3%, and 200 draws are worth about 60 independent ones.
    assert mcmc.get_samples()["concentration"].mean().item() == pytest.approx(textbook, rel=0.016)


@pytest.mark.parametrize(
    ("dim", "concentration"),
    [*cases([2, 3, 32], [0.3, 2, 10], rest=pytest.mark.exhaustive), (3, 100), (32, 100)],
)
def test_nuts_seldom_diverges(dim, concentration):
    posterior = tvp.VonMisesFisher(truth.directions(dim, dtype=torch.float32), concentration)
    mcmc, _ = run_counting_steps(lambda: pyro.sample("mu", posterior), 500, 200)
    assert len(mcmc.diagnostics()["divergences"]["chain 0"]) <= 1
