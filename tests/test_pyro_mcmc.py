"""NUTS and HMC, with no option set, against the exact posterior."""

import pytest
import torch
import truth
from posteriors import POSTERIORS, Conjugate, cases
from pyro.infer import HMC, MCMC, NUTS
from torch.distributions import biject_to

import torch_vmf as tv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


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
    cases([NUTS, HMC], ["jit", "plain", "jit chains", "chains"], POSTERIORS),
)
def test_the_mean_is_recovered(kernel, options, posterior, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)  # Pyro keeps a core spare.
    model = Conjugate.named(posterior, copies=60)
    kernel = kernel(model, jit_compile="jit" in options)
    assert worst_error(model, kernel, num_chains=2 if "chains" in options else 1) < 4.5


def test_a_wrong_jacobian_is_caught(monkeypatch):
    """One that depends on the direction, as those of charts do."""
    transform = type(biject_to(tv.constraints.sphere))
    right = transform.log_abs_det_jacobian
    monkeypatch.setattr(
        transform, "log_abs_det_jacobian", lambda self, x, y: right(self, x, y) + 2 * y[..., 0]
    )
    model = Conjugate(32, weak=True, copies=60)
    assert worst_error(model, HMC(model)) > 4.5


def test_a_tight_posterior_on_the_circle_is_no_funnel():
    law = tv.VonMisesFisher(torch.tensor([0.6, 0.8]), 1e3)
    transform = biject_to(tv.constraints.sphere)

    def potential(params):
        y = transform(params["x"])
        return -law.log_prob(y) - transform.log_abs_det_jacobian(params["x"], y)

    start = {"x": transform.inv(law.loc)}
    mcmc = MCMC(NUTS(potential_fn=potential), 80, 40, start, disable_progbar=True)
    mcmc.run()
    assert len(mcmc.diagnostics()["divergences"]["chain 0"]) <= 1
