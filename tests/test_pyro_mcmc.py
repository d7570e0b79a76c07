"""NUTS and HMC, with no option set, against the exact posterior."""

import pytest
import torch
import truth
from posteriors import Conjugate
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


@pytest.mark.parametrize("dim", [3, 32])
@pytest.mark.parametrize("weak", [True, False])
@pytest.mark.parametrize("kernel", [NUTS, HMC])
def test_the_mean_is_recovered(kernel, weak, dim):
    model = Conjugate(dim, weak, copies=60)
    # Each kernel, strength and dimension is run both ways, in half of all combinations.
    jit_compile = (kernel is NUTS) ^ weak ^ (dim == 3)
    assert worst_error(model, kernel(model, jit_compile=jit_compile)) < 4.5


@pytest.mark.parametrize(("kernel", "jit_compile"), [(NUTS, True), (HMC, False)])
def test_several_chains(kernel, jit_compile, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)  # Pyro keeps a core spare.
    model = Conjugate(3, weak=True, copies=60)
    assert worst_error(model, kernel(model, jit_compile=jit_compile), num_chains=2) < 4.5


@pytest.mark.parametrize("dim", [3, 32])
def test_a_wrong_jacobian_is_caught(dim, monkeypatch):
    """One that depends on the direction, as those of charts do."""
    transform = type(biject_to(tv.constraints.sphere))
    right = transform.log_abs_det_jacobian
    monkeypatch.setattr(
        transform, "log_abs_det_jacobian", lambda self, x, y: right(self, x, y) + 2 * y[..., 0]
    )
    model = Conjugate(dim, weak=True, copies=60)
    assert worst_error(model, NUTS(model)) > 4.5


def test_a_tight_posterior_on_the_circle_is_no_funnel():
    law, transform = (
        tv.VonMisesFisher(torch.tensor([0.6, 0.8]), 1e3),
        biject_to(tv.constraints.sphere),
    )

    def potential(params):
        y = transform(params["x"])
        return -law.log_prob(y) - transform.log_abs_det_jacobian(params["x"], y)

    start = {"x": transform.inv(law.loc)}
    mcmc = MCMC(NUTS(potential_fn=potential), 200, 100, start, disable_progbar=True)
    mcmc.run()
    assert len(mcmc.diagnostics()["divergences"]["chain 0"]) <= 1
