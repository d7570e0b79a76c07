"""Variational inference against the exact posterior and evidence."""

import io
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
import truth
from posteriors import POSTERIORS, Conjugate, cases
from pyro import infer, poutine
from pyro.infer import autoguide
from torch.distributions.constraints import positive
from torch.testing import assert_close

import torch_vmf.pyro as tvp
from torch_vmf.constraints import sphere

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning"),
]

POLE = torch.tensor([0.6, 0.0, 0.8])


@pytest.fixture(autouse=True)
def _empty_store():
    with pyro.get_param_store().scope():
        yield


def vectorized(elbo, particles=16, nesting=2):
    return elbo(num_particles=particles, vectorize_particles=True, max_plate_nesting=nesting)


def train(model, guide, elbo, steps=150, rate=0.3, **arguments):
    options = {"lr": rate, "lrd": 0.03 ** (1 / steps), "betas": (0.7, 0.9), "clip_norm": math.inf}
    svi = infer.SVI(model, guide, pyro.optim.ClippedAdam(options), elbo)
    for _ in range(steps):
        svi.step(**arguments)


def hand_written(model, reparameterized=True):
    start = truth.directions(model.copies, model.dim, dtype=torch.float32)

    def guide(subsample_size=None):
        loc = pyro.param("loc", start, constraint=sphere)
        k = pyro.param("k", torch.full((model.copies,), 1.0 * model.dim), constraint=positive)
        with pyro.plate("copies", model.copies, dim=-1):
            pyro.sample("mu", tvp.VonMisesFisher(loc, k).has_rsample_(reparameterized))

    return guide


ELBOS = [
    infer.Trace_ELBO,
    infer.TraceMeanField_ELBO,
    infer.TraceGraph_ELBO,
    infer.TraceEnum_ELBO,
    infer.JitTrace_ELBO,
]


@pytest.mark.parametrize(("elbo", "posterior"), cases(ELBOS, POSTERIORS))
@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no sample sites")
def test_a_vmf_guide_reaches_the_posterior(elbo, posterior):
    model = Conjugate.named(posterior, copies=2)
    guide, elbo = hand_written(model), vectorized(elbo, 256)
    train(model, guide, elbo, steps=120, subsample_size=3)
    assert model.divergence(pyro.param("loc"), pyro.param("k")) < 0.2
    train(model, guide, elbo, steps=50, rate=0.03)  # without the noise of subsampling
    assert model.divergence(pyro.param("loc"), pyro.param("k")) < 0.01


@pytest.mark.parametrize("elbo", [infer.Trace_ELBO, infer.TraceGraph_ELBO])
def test_score_function_gradients_reach_a_weak_posterior(elbo):
    model = Conjugate(3, weak=True, copies=2)
    guide = hand_written(model, reparameterized=False)
    train(model, guide, vectorized(elbo, 4000), steps=60)
    assert model.divergence(pyro.param("loc"), pyro.param("k")) < 0.01


def test_the_mean_field_elbo_uses_the_analytic_divergence():
    model = lambda: pyro.sample("mu", tvp.SphericalUniform(3).expand([2]).to_event(1))
    guide = autoguide.AutoGuideList(model)
    guide.append(tvp.AutoVonMisesFisher(model, init_concentration=2.0))
    exact = 2 * truth.ratio_derivatives(3, 2)[0] - truth.log_partition(3, 2)
    assert infer.TraceMeanField_ELBO().loss(model, guide) == pytest.approx(2 * exact, rel=1e-5)


def test_a_traced_model_draws_fresh_samples():
    @pyro.ops.jit.trace
    def model(rows):
        with pyro.plate("rows", rows.size(0)):
            return pyro.sample("mu", tvp.VonMisesFisher(pyro.param("loc", POLE, sphere), 5.0))

    draws = torch.cat([model(torch.ones(size)) for size in (2, 2, 2, 2, 5)])
    assert len(draws.unique(dim=0)) == 13


INITIALISERS = [
    autoguide.init_to_feasible,
    autoguide.init_to_mean,
    autoguide.init_to_median,
    autoguide.init_to_sample,
    autoguide.init_to_uniform,
    autoguide.init_to_generated(),
    "value",
]
GUIDES = [
    autoguide.AutoDelta,
    autoguide.AutoNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoNormalMessenger,
    tvp.AutoVonMisesFisher,
]


@pytest.mark.parametrize(("kind", "initialiser", "dim"), cases(GUIDES, INITIALISERS, [3, 32]))
def test_automatic_guides_land_near_the_truth(kind, initialiser, dim):
    model = Conjugate(dim, weak=False, copies=1)
    if initialiser == "value":
        initialiser = autoguide.init_to_value(values={"mu": model.prior_loc[None].float()})
    guide = kind(model, init_loc_fn=initialiser)
    train(model, guide, infer.Trace_ELBO(), steps=200)
    # The posterior's own spread is 0.14 radians at d = 3, and 0.17 at d = 32.
    assert truth.angle_between(guide.median()["mu"], model.loc) < 0.14


@pytest.mark.parametrize(("kind", "posterior"), cases(GUIDES[1:], POSTERIORS))
def test_the_elbo_stays_just_below_the_evidence(kind, posterior):
    model = Conjugate.named(posterior, copies=1)
    guide = kind(model, init_loc_fn=autoguide.init_to_sample)
    guide()  # A messenger guide would take the particles for a plate of its parameters.
    train(model, guide, vectorized(infer.TraceMeanField_ELBO, 64), steps=120)
    for elbo in (infer.Trace_ELBO, infer.TraceMeanField_ELBO):
        gaps = torch.tensor([vectorized(elbo, 200).loss(model, guide) for _ in range(8)])
        gaps += model.log_evidence
        assert -4 * gaps.std() / 8**0.5 - 1e-4 < gaps.mean() < 2


def test_laplaces_method_finds_the_posteriors_width():
    model = Conjugate.named("tight-32", copies=1)
    guide = autoguide.AutoLaplaceApproximation(model, init_loc_fn=autoguide.init_to_sample)
    train(model, guide, infer.Trace_ELBO(), steps=120)
    draws = infer.Predictive(guide.laplace_approximation(), num_samples=2000, parallel=True)()
    exact = 1 - truth.ratio_derivatives(32, model.concentration)[0]
    assert (1 - draws["mu"] @ model.loc).mean().item() == pytest.approx(float(exact), rel=0.05)


def coverage(posterior):
    """For each member of a batch, the posterior's mass in the 95% cap of a trained `AutoNormal`."""
    model = lambda: pyro.plate("copies", *posterior.batch_shape)(pyro.sample)("z", posterior)
    guide = autoguide.AutoNormal(model)
    train(model, guide, vectorized(infer.Trace_ELBO, 256, nesting=1), steps=150)
    draws = infer.Predictive(guide, num_samples=10000, parallel=True)()["z"]
    closeness = lambda x: (x * guide.median()["z"]).flatten(2).sum(-1)
    edge = closeness(draws).quantile(0.05, dim=0)
    return (closeness(posterior.sample((10000,))) > edge).float().mean(0)


CONCENTRATIONS = torch.tensor([0.3, 0.6, 1, 1.5, 2, 3, 5, 10, 30, 100])


@pytest.mark.parametrize("dim", [2, 3, 8, 32])
def test_auto_normal_covers_the_posterior_of_a_direction(dim):
    """An axis is the worst case, since a diagonal covariance can follow it."""
    locs = torch.stack([torch.eye(dim)[0], truth.directions(dim, dtype=torch.float32)])
    naturals = (CONCENTRATIONS[:, None, None] * locs).flatten(0, 1)
    assert coverage(tvp.VonMisesFisher.from_natural(naturals)).min() > 0.85


@pytest.mark.parametrize(
    ("law", "shape"), [(tvp.MatrixFisherSO3, (3, 3)), (tvp.MatrixVonMisesFisher, (3, 2))]
)
def test_auto_normal_covers_the_posterior_of_a_matrix(law, shape):
    assert coverage(law(CONCENTRATIONS[:, None, None] * torch.eye(*shape))).min() > 0.85


def test_an_overconfident_guide_is_caught(monkeypatch):
    monkeypatch.setattr("torch_vmf.constraints._extra_degrees", lambda dim: 10)
    assert coverage(tvp.VonMisesFisher(torch.eye(3)[0], CONCENTRATIONS)).min() < 0.75


def mixed(data):
    k = pyro.sample("k", dist.LogNormal(3.0, 1.0))
    mu = pyro.sample("mu", tvp.SphericalUniform(3))
    with pyro.plate("data", len(data)):
        pyro.sample("x", tvp.VonMisesFisher(mu, k), obs=data)


def test_the_guide_composes_with_others():
    data = tvp.VonMisesFisher(POLE, 50.0).sample((200,))
    guide = autoguide.AutoGuideList(mixed)
    guide.append(autoguide.AutoNormal(poutine.block(mixed, hide=["mu"])))
    guide.append(tvp.AutoVonMisesFisher(mixed))
    train(mixed, guide, infer.Trace_ELBO(), data=data)
    median, resultant = guide.median(), data.mean(0)
    assert truth.angle_between(median["mu"], resultant) < 0.02
    assert median["k"].item() == pytest.approx(1 / (1 - resultant.norm().item()), rel=0.1)


def test_the_guide_subsamples_local_directions():
    data = truth.directions(6, 2, 3, dtype=torch.float32)

    def model():
        with pyro.plate("rows", 6, subsample_size=3) as rows:
            mu = pyro.sample("local.mu", tvp.SphericalUniform(3).expand([2]).to_event(1))
            pyro.sample("x", tvp.VonMisesFisher(mu, 20.0).to_event(1), obs=data[rows])

    guide = tvp.AutoVonMisesFisher(model)
    train(model, guide, vectorized(infer.TraceMeanField_ELBO, 64, nesting=1))
    assert truth.angle_between(guide.median()["local.mu"], data).max() < 0.05
    assert_close(guide.concentrations.local.mu, torch.full((6, 2), 20.0), rtol=0.15, atol=0)


def test_the_guide_leaves_enumerated_sites_to_the_elbo():
    centres = torch.stack([POLE, -POLE])
    data = tvp.VonMisesFisher(centres, 50.0).sample((20,))

    @infer.config_enumerate
    def model():
        with pyro.plate("components", 2):
            mu = pyro.sample("mu", tvp.VonMisesFisher(centres, 5.0))
        with pyro.plate("data", 40):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            pyro.sample("x", tvp.VonMisesFisher(mu[z], 50.0), obs=data.flatten(0, 1))

    guide = tvp.AutoVonMisesFisher(model)
    train(model, guide, infer.TraceEnum_ELBO(max_plate_nesting=1), steps=100)
    assert truth.angle_between(guide.median()["mu"], data.sum(0)).max() < 0.03


def test_the_guide_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match=r"site 'k' is not on a sphere.*AutoGuideList"):
        tvp.AutoVonMisesFisher(mixed)(POLE[None])
    for bad in (0, -1.0, math.inf, math.nan, "1"):
        with pytest.raises(ValueError, match="init_concentration must be a positive"):
            tvp.AutoVonMisesFisher(mixed, init_concentration=bad)


def test_training_leaves_the_callers_tensors_alone():
    model, start = Conjugate(3, weak=False, copies=2), POLE.clone()
    initialiser = autoguide.init_to_value(values={"mu": start})
    guide = tvp.AutoVonMisesFisher(model, init_loc_fn=initialiser)
    train(model, guide, infer.Trace_ELBO(), steps=2)
    pyro.param("loc", start, constraint=sphere).unconstrained().data.add_(1)
    assert guide.locs.mu.shape == (2, 3) and torch.equal(start, POLE) and not start.requires_grad


def test_predictive_shapes():
    def model(data=None):
        with pyro.plate("groups", 4, dim=-2):
            mu = pyro.sample("mu", tvp.SphericalUniform(3))
            k = pyro.sample("k", dist.LogNormal(9.0, 0.1))
            with pyro.plate("data", 5, dim=-1):
                pyro.sample("x", tvp.VonMisesFisher(mu, k), obs=data)

    guide = autoguide.AutoGuideList(model)
    guide.append(tvp.AutoVonMisesFisher(poutine.block(model, expose=["mu"])))
    others = poutine.block(model, expose=["k"])
    guide.append(autoguide.AutoNormal(others, init_loc_fn=autoguide.init_to_median))
    guide(POLE.expand(4, 5, 3))
    for source in (None, guide):  # As many samples as groups, so that a mix-up would broadcast.
        options = {"num_samples": 4, "parallel": True, "return_sites": ["mu", "x"]}
        draws = infer.Predictive(model, guide=source, **options)()
        assert draws["mu"].shape == (4, 4, 1, 3) and draws["x"].shape == (4, 4, 5, 3)
        assert truth.angle_between(draws["x"], draws["mu"]).max() < 0.1


def test_a_saved_store_and_a_saved_guide_load_again(tmp_path):
    model, store = Conjugate(3, weak=False, copies=2), pyro.get_param_store()
    guide = tvp.AutoVonMisesFisher(model)
    train(model, guide, infer.Trace_ELBO(), steps=3)
    expected = guide.median(), guide.concentrations.mu.detach()
    store.save(tmp_path / "store.pt")
    torch.save(guide, buffer := io.BytesIO())

    store.clear()
    store.load(tmp_path / "store.pt")
    fresh = tvp.AutoVonMisesFisher(model)
    assert_close((fresh.median(), fresh.concentrations.mu), expected)

    store.clear()
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert_close((loaded.median(), loaded.concentrations.mu), expected)
