"""Saw in a training loop: padding, low precision, rough functions, export, and costs."""

import math

import mpmath as mp
import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.func import jacrev
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._saw import profile

POLE = torch.eye(3, dtype=torch.float64)[0]

# Each takes a law and a value in (0, 1) for each row, and gives a result with rows first.
USES = {
    "log_prob": lambda law, v: law.log_prob(v[..., None] * torch.ones_like(law.loc)),
    "rsample": lambda law, v: law.rsample(),
    "many draws": lambda law, v: law.rsample((512,)).movedim(0, -1),
    "entropy": lambda law, v: law.entropy(),
    "mean": lambda law, v: law.mean,
    "variance": lambda law, v: law.variance,
    "angle.rsample": lambda law, v: law.angle.rsample(),
    "angle.log_prob": lambda law, v: law.angle.log_prob(v),
    "angle.mean": lambda law, v: law.angle.mean,
    "angle.entropy": lambda law, v: law.angle.entropy(),
    "cdf": lambda law, v: law.angle.cdf(v),
    "icdf": lambda law, v: law.radial.icdf(v),
}


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def hinge(loc, k, power, edge):
    return tv.Saw(loc, k, lambda u: power * (u - edge).relu().log(), validate_args=False)


@pytest.fixture
def portable():
    with tv.use_backend("portable"):
        yield


@pytest.mark.parametrize("use", USES)
def test_rows_that_the_loss_drops_give_no_gradient(use, portable):
    def gradients(loc, k, value):
        torch.manual_seed(0)
        power, edge = leaf(2.0), leaf(1.5)
        leaves = leaf(loc), leaf(k), leaf(value)
        result = USES[use](hinge(leaves[0], leaves[1], power, edge), leaves[2])
        wrt = *leaves, power, edge
        return torch.autograd.grad(result[0].sum(), wrt, materialize_grads=True)

    good, nan = [0.6, 0.8, 0.0], math.nan
    loc = [good, [0.0] * 3, [nan] * 3, *[good] * 6]
    k, value = [9.0, 9, 9, 0, nan, -1, math.inf, 9, 9], [*[0.3] * 7, 0, nan]
    expected = gradients([good] * 9, [9.0] * 9, [0.3] * 9)
    assert_close(gradients(loc, k, value), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("use", ["log_prob", "rsample", "icdf"])
def test_padding_spares_a_shared_concentration(use):
    k = leaf(4.0)
    loc = torch.stack([POLE, 0 * POLE, POLE])
    result = USES[use](hinge(loc, k, 2.0, 1.0), torch.tensor([0.3, 0.3, math.nan]))
    assert 0 < torch.autograd.grad(result[0].sum(), k)[0].abs() < math.inf


@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e3), (torch.float32, 1e8)])
def test_low_precision_parameters_keep_their_gradient(dtype, size, is_closed_over):
    """At d = 3 the density at the mode is k / (2 pi), and k theta^2 / 2 is exponential."""
    k = leaf([size], dtype)
    law = tv.Saw(POLE, 1.0, lambda u: k * u) if is_closed_over else tv.Saw(POLE, k, torch.clone)
    theta = (2 / k.item()) ** 0.5
    for value, power in [
        (law.log_prob(POLE), 1),
        (law.angle.log_prob(theta), 0),
        (law.angle.log_survival(theta), -1),
        (law.angle.icdf(0.3).log(), -0.5),
        (law.angle.rsample((9,)).log().mean(), -0.5),
        (law.entropy(), -1),
    ]:
        (slope,) = torch.autograd.grad(value, k)
        assert k.item() * slope.item() == pytest.approx(power, abs=0.01)


@pytest.mark.parametrize("log_g", [lambda u: u - 1e17, lambda u: 1e17 * (u / 1e17 - 1)])
def test_a_shifted_log_g_does_not_hide_that_rounding_is_too_coarse(log_g):
    with pytest.raises(ValueError, match="too steep for float64"):
        tv.Saw(POLE, 1e17, log_g).entropy()


@pytest.mark.parametrize("kappa", [1e14, 1e40, 1e160, 1e300])
@pytest.mark.parametrize("use", ["rsample", "mean", "cdf", "icdf"])
def test_every_method_refuses_past_the_range(use, kappa):
    with pytest.raises(ValueError, match="too steep for float64"):
        USES[use](tv.Saw(POLE, kappa, torch.clone), torch.tensor(0.3))


@pytest.mark.parametrize("kappa", [1e14, 1e300])
def test_a_g_that_is_not_steep_is_right_past_the_range(kappa):
    lambert = tv.Saw(POLE, kappa, lambda u: u.relu().log())
    assert lambert.radial.mean.item() == pytest.approx(2 / 3, rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("jump", [1e-2, 1e-3, 1e-4])
def test_a_small_jump_is_refused_a_gradient(jump, dtype):
    k = leaf([1.7, 3.0, 4.1], dtype)
    law = tv.Saw(POLE.to(dtype), k, lambda u: u / 4 + jump * (u > 1).double())
    with pytest.raises(NotImplementedError, match="smoother log_g"):
        law.entropy().sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_at_a_square_root_edge(dtype):
    """At d = 3 the mass of sqrt(k t - 1) is (k - 1)^1.5 / (3 k)."""
    k = torch.linspace(1.2, 9, 40, dtype=dtype, requires_grad=True)
    log_prob = hinge(POLE.to(dtype), k, 0.5, 1.0).log_prob(POLE.to(dtype))
    assert_close(torch.autograd.grad(log_prob.sum(), k)[0], 1 / k - 1 / (k - 1), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 3e-6), (torch.float64, 1e-7)])
def test_the_gradient_wherever_a_kink_falls_among_the_nodes(dtype, bound):
    """At d = 3 the mass of exp(min(k t, 1)) is (e k - exp(-k)) / (2 k)."""
    for kappa in torch.linspace(1.1, 5, 30).tolist():
        k, pole = leaf(kappa, dtype), POLE.to(dtype)
        log_prob = tv.Saw(pole, k, lambda u: u.clamp(max=1)).log_prob(pole)
        error = log_prob + ((math.e * k - (-k).exp()) / k).log()
        assert torch.autograd.grad(error, k)[0].abs() < bound


def test_reverse_mode_twice_through_a_kink_is_nan():
    mean = lambda k: tv.Saw(POLE, k, lambda u: u.clamp(max=1)).radial.mean
    assert jacrev(mean)(leaf(3.0)).isfinite() and jacrev(jacrev(mean))(leaf(3.0)).isnan()


def test_a_jump_leaves_the_gradients_in_values():
    x, theta = truth.at_angle(POLE, torch.tensor(0.3)).requires_grad_(), leaf(0.3)
    law = tv.Saw(POLE, 2.0, lambda u: u + (u > 0))
    exact = torch.autograd.grad(tv.VonMisesFisher(POLE, 2.0).log_prob(x), x)
    assert_close(torch.autograd.grad(law.log_prob(x), x), exact)
    density = law.angle.log_prob(theta).exp()
    assert_close(torch.autograd.grad(law.angle.cdf(theta), theta)[0], density)


def test_a_tail_with_next_to_no_mass_counts_in_the_variance():
    law = tv.Saw(POLE, 1e7, lambda u: -3 * torch.log1p(1e7 - u))
    points = [0, *(2 * mp.mpf(10) ** -n for n in range(8, -1, -1))]
    mass, first, second = (
        mp.quad(lambda v, n=n: v**n / (1 + 1e7 * v) ** 3, points) for n in (0, 1, 2)
    )
    exact = float(second / mass - (first / mass) ** 2)
    assert law.radial.variance.item() == pytest.approx(exact, rel=1e-6, abs=0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.power = (torch.nn.Parameter(leaf(value)) for value in (5.0, 1.5))

    def forward(self, loc):
        law = hinge(loc, self.k, self.power, -1.0)
        return law.rsample()[..., 0] + law.log_prob(POLE)


def test_an_exported_program_has_the_right_gradients():
    model, loc, results = Model(), leaf([[0.6, 0.8, 0.0], [0.8, 0.0, 0.6]]), []
    for module in (torch.export.export(model, (loc.detach(),)).module(), model):
        torch.manual_seed(0)
        value = module(loc)
        results.append((value, torch.autograd.grad(value.sum(), [loc, *module.parameters()])))
    assert_close(*results, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("use", ["log_prob", "rsample", "mean", "icdf"])
@pytest.mark.parametrize("powers", [(), (5,), (2, 1)], ids=str)
def test_chunks_change_no_result(powers, use, monkeypatch):
    k, value = (1 + 4 * torch.rand(2, 5).double()).requires_grad_(), torch.rand(2, 5).double()
    power, results = (1 + torch.rand(powers).double()).requires_grad_(), []
    for limit in (2**30, 2**18):
        monkeypatch.setattr(profile, "rows_per_chunk", lambda *_, limit=limit: limit)
        torch.manual_seed(0)
        result = USES[use](tv.Saw(POLE, k, lambda u: power * u.asinh(), False), value)
        results.append((result, torch.autograd.grad(result.sin().sum(), (k, power))))
    assert_close(*results)


def test_a_log_g_that_cannot_be_cut_into_rows_is_left_whole(monkeypatch):
    weights = torch.rand(6, 2).double()
    law = tv.Saw(POLE, torch.ones(6), lambda u: (u[..., None] * weights).sum(-1))
    monkeypatch.setattr(profile, "rows_per_chunk", lambda *_, limit=2**17: limit)
    assert_close(law.entropy(), tv.VonMisesFisher(POLE, weights.sum(-1)).entropy())


@pytest.mark.parametrize(
    "slope",
    [
        lambda a, one, u: 5 * (a / one).softmax(-1),
        lambda a, one, u: 1 + a / one - (a / one).mean(),
        lambda a, one, u: 1 + a.to(u) - a.type_as(u).mean(),
        lambda a, one, u: 1 + (torch.arange(5) == 4) * (a + 1).expand_as(u).cumsum(-1),
    ],
    ids=["softmax", "centred", "cast", "only the last row"],
)
def test_rows_of_log_g_may_depend_on_each_other(slope, monkeypatch):
    """The last chunk has one row, like `one`. At a = 0, centring shows only in the gradient."""
    a, one = leaf([0.0] * 5), torch.ones(1).double()
    monkeypatch.setattr(profile, "rows_per_chunk", lambda *_, limit=2**17: limit)
    mean = tv.Saw(POLE, torch.ones(5), lambda u: u * slope(a, one, u), False).radial.mean
    k, weights = slope(a, one, a), torch.arange(5)
    exact = 1 / k.tanh() - 1 / k
    assert_close(*((m, torch.autograd.grad((m * weights).sum(), a)) for m in (mean, exact)))


class Counted:
    """A log_g that records how many values it is given."""

    def __init__(self, scale=1.0):
        self.scale, self.sizes = scale, []

    def __call__(self, u):
        self.sizes.append(u.numel())
        return self.scale * u


@pytest.mark.parametrize(("rows", "values"), [(6000, 1), (1, 30000)])
def test_scratch_is_bounded(rows, values):
    log_g, saved = Counted(torch.ones(rows, requires_grad=True)), []
    law = tv.Saw(POLE.float(), torch.ones(rows), log_g)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda _: 0):
        law.entropy() if values == 1 else law.angle.cdf(torch.rand(values, 1))
    assert max(log_g.sizes) < 2**19
    assert sum(saved) < 10 * rows * values


def test_a_step_evaluates_log_g_some_hundred_times_a_row():
    log_g, k = Counted(), (64 * torch.rand(100)).requires_grad_()
    law = tv.Saw(truth.directions(64).float(), k, log_g, validate_args=False)
    (law.rsample().sum() + kl_divergence(law, tv.SphericalUniform(64)).sum()).backward()
    assert sum(log_g.sizes) < 800 * len(k)


def test_rows_with_one_concentration_share_a_table():
    log_g = Counted()
    law = tv.Saw(truth.directions(1000, 3), torch.ones(()).expand(1000), log_g, validate_args=False)
    assert law.entropy().shape == (1000,) and max(log_g.sizes) <= 1000


@pytest.mark.parametrize("use", ["log_prob", "rsample", "entropy", "icdf"])
def test_a_warm_call_copies_nothing_from_the_host(use, monkeypatch):
    """The meta device has no values, so whatever would wait for one raises too."""
    loc, k = torch.empty(4, 8, device="meta"), torch.empty(4, device="meta", requires_grad=True)
    step = lambda: USES[use](tv.Saw(loc, k, torch.asinh), k).sum().backward()
    step()
    for owner, name in [(torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")]:
        monkeypatch.setattr(owner, name, lambda *a, name=name, **k: pytest.fail(name))
    step()
