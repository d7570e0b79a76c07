"""Steps of Pyro's samplers that go out of range, where its guides start, and Laplace's widths."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from pyro.infer.autoguide import AutoDelta, init_to_generated, init_to_value
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad
from torch.distributions import biject_to
from torch.testing import assert_close

import torch_vmf as tv
import torch_vmf.pyro as tvp

AXES = torch.eye(3)


@pytest.fixture(autouse=True)
def store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("law", "point"),
    [
        (lambda k: tvp.MatrixFisherSO3(k * AXES), AXES),
        (lambda k: tvp.MatrixVonMisesFisher(k * AXES[:, :2]), AXES[:, :2]),
        (lambda k: tvp.Saw(AXES[0], k, lambda u: u), AXES[0]),
    ],
    ids=["rotations", "frames", "saw"],
)
def test_a_step_past_a_limit_is_a_divergence(law, point, jit):
    def model():
        pyro.sample("x", law(pyro.sample("k", dist.LogNormal(2.0, 1.0))), obs=point)

    with pyro.validation_enabled(False):  # as in MCMC
        potential = initialize_model(model, jit_compile=jit, skip_jit_warnings=True)[1]
        energy = lambda log_k: potential_grad(potential, {"k": torch.tensor(log_k)})[1]
        assert energy(2.0).isfinite() and energy(60.0).isnan()
    with pytest.raises(ValueError, match=r"above the limit|cannot resolve"):
        law(torch.tensor(math.exp(60))).log_prob(point)


def scaled_rotation(scale):
    k = pyro.sample("k", dist.LogNormal(0.0, 1.0))
    pyro.sample("x", tvp.MatrixFisherSO3(scale * k * AXES), obs=AXES)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("start", [None, {"k": torch.zeros(())}], ids=["searched", "given"])
def test_a_chain_that_cannot_start_reports_the_cause(start, jit):
    kernel = NUTS(scaled_rotation, jit_compile=jit, ignore_jit_warnings=True)
    MCMC(NUTS(scaled_rotation), 1, 1, disable_progbar=True).run(1.0)  # so that the ops are warm
    with pytest.raises(ValueError, match="above the limit"):
        MCMC(kernel, 1, 1, start, disable_progbar=True).run(1e10)


def test_a_start_out_of_range_is_drawn_again():
    starts = iter([1e20, 1e10, 1.0])
    initialiser = init_to_generated(
        generate=lambda: init_to_value(values={"k": torch.tensor(next(starts))})
    )
    found = initialize_model(scaled_rotation, (1.0,), init_strategy=initialiser)[0]
    assert found == {"k": 0}


def test_a_chain_runs_after_a_start_out_of_range():
    starts = iter([1e20, 1e10, 1.0])
    initialiser = lambda site: torch.tensor(next(starts))
    mcmc = MCMC(NUTS(scaled_rotation, init_strategy=initialiser), 2, 0, disable_progbar=True)
    mcmc.run(1.0)
    assert (mcmc.get_samples()["k"] < 100).all()


def test_a_chain_that_cannot_start_for_another_cause_keeps_pyros_error():
    def model():
        pyro.factor("never", pyro.sample("k", dist.Normal(0.0, 1.0)) - math.inf)

    with pytest.raises(ValueError, match=r"cannot find valid initial params\.$"):
        MCMC(NUTS(model), 1, 1, disable_progbar=True).run()


def test_another_error_in_the_same_words_is_no_divergence():
    def potential(params):
        raise ValueError("natural has a singular value of 1e+09, above the limit of 1e+08")

    with pytest.raises(ValueError, match="above the limit"):
        potential_grad(potential, {"k": torch.zeros(())})


def mode_by_auto_delta(model):
    guide = AutoDelta(model)
    optimizer = pyro.optim.Adam({"lr": 0.3, "betas": (0.5, 0.999)})
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    for _ in range(50):
        svi.step()
    return guide.median()


@pytest.mark.parametrize(
    "law",
    [
        tvp.VonMisesFisher(-AXES[0], 5.0),
        tvp.MatrixFisherSO3(5 * torch.tensor([-1.0, -1, 1]).diag()),
        tvp.MatrixVonMisesFisher(-5 * AXES[:, :2]),
    ],
    ids=["sphere", "rotations", "frames"],
)
def test_the_default_start_is_no_stationary_point(law):
    found = mode_by_auto_delta(lambda: pyro.sample("z", law))
    assert_close(found["z"], law.mode, rtol=0, atol=0.05)


def test_the_default_start_separates_the_components_of_a_mixture():
    centres = torch.tensor([[0.6, 0.0, 0.8], [0.0, -1.0, 0.0]])
    data = tv.VonMisesFisher(centres, 50.0).sample((30,))

    def model():
        loc = pyro.sample("loc", tvp.SphericalUniform(3).expand([2]).to_event(1))
        with pyro.plate("data", 60):
            mixture = tvp.VonMisesFisherMixture(torch.zeros(2), loc, 5.0)
            pyro.sample("x", mixture, obs=data.flatten(0, 1))

    found = mode_by_auto_delta(model)["loc"]
    assert torch.cdist(data.mean(0), found).amin(1).max() < 0.1


def test_the_default_start_separates_components_that_are_sites_of_their_own():
    centres = torch.tensor([[0.6, 0.0, 0.8], [0.0, -1.0, 0.0]])
    data = tv.VonMisesFisher(centres, 50.0).sample((30,))

    def model():
        loc = torch.stack([pyro.sample(name, tvp.SphericalUniform(3)) for name in "ab"])
        with pyro.plate("data", 60):
            mixture = tvp.VonMisesFisherMixture(torch.zeros(2), loc, 5.0)
            pyro.sample("x", mixture, obs=data.flatten(0, 1))

    found = torch.stack(list(mode_by_auto_delta(model).values()))
    assert torch.cdist(data.mean(0), found).amin(1).max() < 0.1


@pytest.mark.parametrize(
    "kind", [AutoDelta, autoguide.AutoNormal, autoguide.AutoMultivariateNormal]
)
@pytest.mark.parametrize(
    "prior",
    [tvp.SphericalUniform(3), tvp.MatrixFisherSO3(torch.zeros(3, 3)), tvp.StiefelUniform(4, 2)],
    ids=["sphere", "rotations", "frames"],
)
def test_separate_sites_start_apart(kind, prior):
    guide = kind(lambda: [pyro.sample(name, prior) for name in "abc"])
    guide()
    assert torch.pdist(torch.stack(list(guide.median().values())).flatten(1)).min() > 0.1


def laplace_distances(posterior):
    """How far draws from Laplace's approximation lie from the mode."""
    model = lambda: pyro.sample("z", posterior)
    guide = autoguide.AutoLaplaceApproximation(model, init_to_value(values={"z": posterior.mode}))
    guide()
    # The direction starts at its mode. This finds that of the auxiliary variable.
    scales, transform = torch.linspace(0.3, 1, 36), biject_to(posterior.support)
    x = torch.outer(scales, guide.loc.detach()).view(-1, *posterior.event_shape)
    guide.loc.data *= scales[transform.log_abs_det_jacobian(x, transform(x)).argmax()]
    draws = Predictive(guide.laplace_approximation(), num_samples=4000, parallel=True)()["z"]
    return (draws - posterior.mode).flatten(1).norm(dim=1)


@pytest.mark.parametrize(
    ("law", "natural", "degrees", "variance"),
    [
        *[
            (tvp.VonMisesFisher.from_natural, torch.full((dim,), k / dim**0.5), dim - 1, 1 / k)
            for dim, k in [(2, 1e3), (3, 1e3), (3, 1e7), (32, 1e5)]
        ],
        # A turn by t within the columns' span has precision 2k, and moves the matrix by 2^0.5 t.
        (tvp.MatrixFisherSO3, 1e3 * AXES, 3, 1e-3),
        (tvp.MatrixVonMisesFisher, 1e3 * torch.eye(4, 2), 5, 1e-3),
    ],
    ids=["circle", "sphere", "tight sphere", "d = 32", "rotations", "frames"],
)
def test_laplaces_method_has_the_width_of_a_tight_posterior(law, natural, degrees, variance):
    """The squared distance from the mode, over the variance, is chi-square."""
    squares = laplace_distances(law(natural)).square() / variance
    inside = dist.Chi2(torch.tensor(float(degrees))).cdf(squares.quantile(0.95))
    assert squares.mean().item() == pytest.approx(degrees, rel=0.07)
    assert inside.item() == pytest.approx(0.95, abs=0.012)


def test_a_broad_auxiliary_length_is_caught(monkeypatch):
    monkeypatch.setattr("torch_vmf.constraints._LAPLACE_DEVIATION", math.inf)
    cap = laplace_distances(tvp.VonMisesFisher(AXES[0], 1e3)).quantile(0.95)
    assert cap > 1.5 * math.sqrt(-2 * math.log(0.05) / 1e3)


def test_the_guide_takes_a_mixture_of_spherical_laws():
    law = dist.MixtureSameFamily(dist.Categorical(torch.ones(3)), tvp.VonMisesFisher(AXES, 5.0))
    model = lambda: pyro.sample("z", law)
    guide = tvp.AutoVonMisesFisher(model)
    assert math.isfinite(Trace_ELBO().loss(model, guide)) and guide.median()["z"].shape == (3,)


def test_the_guide_names_the_cure_for_a_plain_law():
    with pytest.raises(ValueError, match=r"'z'.*torch_vmf\.pyro"):
        tvp.AutoVonMisesFisher(lambda: pyro.sample("z", tv.VonMisesFisher(AXES[0], 5.0)))()
