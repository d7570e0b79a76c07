"""`AutoMatrixFisher`, on conjugate models whose posterior is known."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_feasible
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf.pyro as tvp

pytestmark = pytest.mark.slow

UNIFORM = tvp.MatrixFisherSO3(torch.zeros(3, 3))


@pytest.fixture(autouse=True)
def _store():
    with pyro.get_param_store().scope():
        yield


def fitted(guide, name="centre"):
    return poutine.trace(guide).get_trace().nodes[name]["fn"]


def test_one_particle_reaches_the_posterior_of_32_rotations():
    """The problems are independent: round, tighter, diffuse and elongated."""
    scales = torch.tensor([[5, 5, 5], [15, 15, 15], [0.1, 0.1, 0.1], [8, 1, 0.1]])[:, None]
    data = tvp.MatrixFisherSO3(UNIFORM.sample((4,)) * scales).sample((32,))

    def model():
        with pyro.plate("problems", 4):
            centre = pyro.sample("centre", UNIFORM)
            with pyro.plate("data", 32):
                pyro.sample("x", tvp.MatrixFisherSO3(centre * scales), obs=data)

    guide, steps = tvp.AutoMatrixFisher(model), 500
    options = {"lr": 0.2, "lrd": 0.005 ** (1 / steps), "betas": (0.8, 0.95), "clip_norm": 1e4}
    svi = SVI(model, guide, pyro.optim.ClippedAdam(options), Trace_ELBO())
    for _ in range(steps):
        svi.step()
    posterior = tvp.MatrixFisherSO3(data.sum(0) * scales)
    assert kl_divergence(fitted(guide), posterior).max() < 0.1
    assert_close(guide.median()["centre"][:2], posterior.mode[:2], rtol=0, atol=0.02)


def mixed_model():
    pyro.sample("scale", dist.Normal(0.0, 1.0))
    pyro.sample("pair", UNIFORM.expand([2]).to_event(1))
    with pyro.plate("rows", 6, subsample_size=3):
        pyro.sample("x", tvp.MatrixFisherSO3(pyro.sample("centre", UNIFORM)), obs=torch.eye(3))


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO])
def test_beside_another_guide_with_events_subsamples_and_particles(elbo):
    guide = AutoGuideList(mixed_model, create_plates=lambda: pyro.plate("rows", 6, 3))
    guide.append(AutoNormal(poutine.block(mixed_model, expose=["scale"])))
    guide.append(tvp.AutoMatrixFisher(mixed_model, init_loc_fn=init_to_feasible))
    loss = elbo(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
    guide()
    SVI(mixed_model, guide, pyro.optim.Adam({"lr": 0.1}), loss).step()
    assert guide()["centre"].shape == (3, 3, 3) and guide()["pair"].shape == (2, 3, 3)
    assert guide[1].shapes.centre.flatten(1).any(1).sum() == 3  # Only the subsample has moved.


def test_the_start_and_copies():
    guide = tvp.AutoMatrixFisher(lambda: pyro.sample("centre", UNIFORM), init_concentration=7.0)
    assert_close(fitted(guide).natural, 7 * guide.locs.centre)
    assert_close(copy.deepcopy(guide).median(), {"centre": guide.locs.centre})


def test_other_sites_are_refused():
    with pytest.raises(ValueError, match="'scale' is not a rotation"):
        tvp.AutoMatrixFisher(mixed_model)()
