"""The matrix distributions in Pyro, on a conjugate model whose posterior is known."""

import copy
import math

import pyro
import pytest
import torch
from matrices import turned
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import (
    AutoDelta,
    AutoNormal,
    init_to_feasible,
    init_to_mean,
    init_to_sample,
)
from torch.distributions import biject_to, kl_divergence, transform_to
from torch.testing import assert_close

import torch_vmf.pyro as tvp

CASES = {"frames": (tvp.MatrixVonMisesFisher, 4, 2), "rotations": (tvp.MatrixFisherSO3, 3, 3)}


class Conjugate:
    """A uniform centre, and observations that scatter about it. Each copy is the same problem."""

    def __init__(self, law, rows, columns, copies=1):
        self.law, self.copies, self.prior = law, copies, law(torch.zeros(rows, columns))
        self.data = law(2 * self.prior.sample()).sample((5, 1))
        self.posterior = law(2 * self.data.sum((0, 1)))
        x = self.posterior.mode
        log_joint = self.prior.log_prob(x) + law(2 * x).log_prob(self.data).sum()
        self.log_evidence = log_joint - self.posterior.log_prob(x)

    def __call__(self):
        with pyro.plate("copies", self.copies, dim=-1):
            centre = pyro.sample("centre", self.prior)
            # A constant that quietens the score. TraceGraph_ELBO drops what is free of `centre`.
            pyro.factor("baseline", 0 * centre[..., 0, 0] - self.log_evidence)
            with pyro.plate("data", len(self.data), dim=-2):
                pyro.sample("x", self.law(2 * centre), obs=self.data)


@pytest.fixture(params=CASES)
def case(request):
    with pyro.get_param_store().scope():
        yield CASES[request.param]


def train(model, guide, loss, steps, rate):
    optimizer = pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.05 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(model, guide, optimizer, loss)
    for _ in range(steps):
        svi.step()


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceGraph_ELBO])
def test_a_guide_gets_the_score_function_gradient(case, elbo):
    model = Conjugate(*case, copies=20000)
    natural = (model.posterior.natural / 5 + 0.3).requires_grad_()

    def guide():
        with pyro.plate("copies", model.copies, dim=-1):
            law = model.law(pyro.param("natural", natural.detach().clone()))
            pyro.sample("centre", law.has_rsample_(False))

    elbo().loss_and_grads(model, guide)
    (exact,) = torch.autograd.grad(kl_divergence(model.law(natural), model.posterior), natural)
    estimate = pyro.param("natural").grad / model.copies
    assert (estimate - exact).norm() < 0.2 * exact.norm()


def test_a_guide_learns_the_posterior(case):
    model = Conjugate(*case, copies=100)

    def guide():
        law = model.law(pyro.param("natural", torch.zeros(model.prior.event_shape)))
        with pyro.plate("copies", model.copies, dim=-1):
            pyro.sample("centre", law)

    train(model, guide, Trace_ELBO(), 100, 1.0)
    assert kl_divergence(model.law(pyro.param("natural")), model.posterior) < 0.1


def test_a_constrained_parameter_finds_the_maximum_likelihood(case):
    problem = Conjugate(*case)
    start = problem.data[0, 0].clone()

    def model():
        centre = pyro.param("centre", start, constraint=problem.law.support)
        with pyro.plate("data", len(problem.data)):
            pyro.sample("x", problem.law(2 * centre), obs=problem.data[:, 0])

    train(model, lambda: None, Trace_ELBO(), 100, 0.1)
    assert_close(pyro.param("centre"), problem.posterior.mode, rtol=0, atol=0.01)
    assert torch.equal(start, problem.data[0, 0])


@pytest.mark.parametrize("init", [init_to_feasible, init_to_mean])
@pytest.mark.parametrize("kind", [AutoDelta, AutoNormal])
def test_automatic_guides_start_from_zero(case, kind, init):
    model = Conjugate(*case)
    guide = kind(model, init_loc_fn=init)
    train(model, guide, Trace_ELBO(), 3, 0.1)
    assert model.law.support.check(guide.median()["centre"]).all()


def test_nuts(case):
    model = Conjugate(*case, copies=60)
    kernel = NUTS(
        model,
        step_size=0.4,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=3,
        init_strategy=init_to_sample,
    )
    mcmc = MCMC(kernel, 15, 15, disable_progbar=True)
    mcmc.run()
    x = mcmc.get_samples()["centre"]
    assert_close(x.mean((0, 1)), model.posterior.mean, rtol=0, atol=0.06)


@pytest.mark.parametrize(
    ("name", "rows", "columns"), [*[("frames", n, 2) for n in (3, 4)], ("rotations", 3, 3)]
)
def test_the_change_of_variables_keeps_the_law_and_its_mass(name, rows, columns):
    law = CASES[name][0](turned(rows, [1.0] * columns))
    transform = biject_to(law.support)
    scale = 2.7  # about that of an entry under the transform's own density
    proposal = torch.distributions.Normal(0, torch.tensor(scale, dtype=torch.float64))
    z = proposal.sample((60000, rows, columns))
    x = transform(z)
    log_weights = law.log_prob(x) + transform.log_abs_det_jacobian(z, x)
    weights = (log_weights - proposal.log_prob(z).sum((1, 2))).exp()
    assert math.isclose(weights.mean(), 1, abs_tol=0.08)
    assert_close((weights[:, None, None] * x).sum(0) / weights.sum(), law.mean, rtol=0, atol=0.05)


def test_supports_survive_copies_and_caches(case):
    law, *shape = case
    assert copy.deepcopy(law.support) is law.support
    for registry in (transform_to, biject_to):
        transform = registry(law.support).with_cache()
        x = transform(torch.randn(5, *shape))
        assert_close(transform(transform.inv(x.clone())), x)


REFLECTION = torch.tensor([1.0, 1.0, -1.0]).diag()
SQUARE_METHODS = {
    "NUTS": lambda model: MCMC(NUTS(model), 1, 1, disable_progbar=True).run(),
    "AutoNormal": lambda model: AutoNormal(model)(),
    "AutoDelta": lambda model: AutoDelta(model)(),
    "AutoDelta from a draw": lambda model: AutoDelta(model, init_to_sample)(),
}


@pytest.mark.parametrize("method", SQUARE_METHODS)
@pytest.mark.parametrize("size", [2, 3])
def test_a_latent_square_frame_is_refused(method, size):
    prior = tvp.MatrixVonMisesFisher(torch.zeros(size, size))
    batch = copy.deepcopy(prior).expand([2]).to_event(1)
    for law in (prior, batch, tvp.StiefelUniform(size, size)):
        with pyro.get_param_store().scope(), pytest.raises(ValueError, match="enumerate the sign"):
            SQUARE_METHODS[method](lambda law=law: pyro.sample("frame", law))


def test_square_frames_have_a_projection_but_no_change_of_variables():
    support = tvp.MatrixVonMisesFisher.support
    assert_close(transform_to(support)(2 * REFLECTION), REFLECTION)
    with pytest.raises(ValueError, match="two separate halves"):
        biject_to(support).log_abs_det_jacobian(2 * REFLECTION, REFLECTION)


def test_an_enumerated_sign_reaches_both_halves():
    """The singular values are (2, 2, 0), so exactly half of the posterior is reflections."""
    natural = turned(3, [2.0, 2.0, 0.0]).float()

    def model():
        with pyro.plate("copies", 500):
            rotation = pyro.sample("rotation", tvp.MatrixFisherSO3(torch.zeros(3, 3)))
            flip = pyro.sample("flip", pyro.distributions.Categorical(torch.ones(2)))
            frame = rotation @ torch.stack([torch.eye(3), REFLECTION])[flip]
            pyro.factor("likelihood", (natural * frame).sum((-2, -1)))

    kernel = NUTS(model, step_size=0.3, adapt_step_size=False, max_tree_depth=4)
    mcmc = MCMC(kernel, 15, 15, disable_progbar=True)
    mcmc.run()
    rotation = mcmc.get_samples()["rotation"]
    frames = torch.stack([rotation, rotation @ REFLECTION])
    chances = (natural * frames).sum((-2, -1)).softmax(0)
    assert chances[1].mean().item() == pytest.approx(0.5, abs=0.07)
    mean = (chances[..., None, None] * frames).sum(0).mean((0, 1))
    assert_close(mean, tvp.MatrixVonMisesFisher(natural).mean, rtol=0, atol=0.07)


def test_a_guide_that_samples_square_frames_reaches_both_halves():
    model = Conjugate(tvp.MatrixVonMisesFisher, 2, 2)
    guide = lambda: pyro.plate("copies", 1, dim=-1)(pyro.sample)("centre", model.posterior)
    assert Trace_ELBO().loss(model, guide) == pytest.approx(0, abs=1e-4)


def test_conversions_stay_in_pyro():
    quaternions = tvp.MatrixFisherSO3(torch.eye(3)).to_bingham()
    assert pyro.sample("q", quaternions).shape == (4,)
    assert pyro.sample("r", tvp.MatrixFisherSO3.from_bingham(quaternions)).shape == (3, 3)
