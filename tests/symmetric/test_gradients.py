"""Derivatives against exact ones. Those of samples are tested by their averages."""

import pytest
import torch
import truth
from checks import (
    ROWS,
    assert_unbiased,
    copies,
    differences,
    quadratic,
)
from torch.distributions import kl_divergence
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._symmetric.angle import AngleDerivative

pytestmark = [pytest.mark.on_device, pytest.mark.usefixtures("backend")]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-6)])
@pytest.mark.parametrize("dim", truth.DIMS)
@pytest.mark.interpreted(dim=[2, 768])
def test_reference_derivatives_of_the_angle(dim, dtype, tolerance):
    row = truth.columns(truth.ANGLE, dim)
    slope = AngleDerivative.apply(row["kappa"], (row["angle"] / 2).tan(), "vmf", dim, dtype)
    assert_close(slope * row["angle"].sin(), row["dangle_dkappa"], rtol=tolerance, atol=0)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 1.0), (3, 6.0), (10, 0.1), (200, 300.0), (5, 1e7)])
@pytest.mark.interpreted(dim=[200])
def test_a_sample_keeps_its_quantile_as_the_concentration_moves(dim, kappa):
    loc, k = truth.directions(dim), torch.full((300,), kappa, dtype=torch.float64).requires_grad_()
    angle = truth.angle_between(tv.VonMisesFisher(loc, k).rsample(), loc)
    (velocity,) = torch.autograd.grad(angle.sum(), k)
    step = 1e-3 * max(kappa, 10)
    above, below = (
        truth.angle_cdf(dim, kappa + h, (angle + h * velocity).numpy(force=True))
        for h in (step, -step)
    )
    assert abs(above - below).max() < 1e-6


@pytest.mark.parametrize(("dim", "kappa"), [(2, 1.0), (3, 0.01), (3, 8.0), (12, 30.0)])
@pytest.mark.interpreted(dim=[2], dtype=["float32"])
def test_averaged_gradients_of_samples(dim, kappa, dtype):
    function, expectation = quadratic(dim)
    for loc in truth.awkward_directions(6, dim)[[0, 3, 5]].to(dtype):
        locs, ks = copies(loc), copies(torch.tensor(kappa, dtype=torch.float64))
        function(tv.VonMisesFisher(locs, ks).rsample()).sum().backward()
        exact = differences(
            lambda p: expectation(p[0] * truth.normalized(p[1:])),
            torch.cat([ks[:1].detach(), loc.double()]),
        )
        assert_unbiased(ks.grad, exact[0])
        assert_unbiased(locs.grad, exact[1:])


def test_the_check_catches_a_biased_gradient():
    function, expectation = quadratic(3)
    natural = copies(2 * truth.directions(3))
    function(tv.VonMisesFisher.from_natural(natural).rsample()).sum().backward()
    with pytest.raises(AssertionError):
        assert_unbiased(1.1 * natural.grad, differences(expectation, natural[0].detach()))


@pytest.mark.parametrize("dim", [2, 3, 100])
def test_the_gradient_in_loc_is_tangent_and_no_longer_than_the_cotangent(dim):
    loc = truth.awkward_directions(4000, dim).requires_grad_()
    tv.VonMisesFisher(loc, 3.0).rsample().backward(truth.directions(4000, dim))
    assert loc.grad.norm(dim=-1).max() <= 1 + 1e-12
    assert (loc.grad * loc).sum(-1).abs().max() < 1e-12


@pytest.mark.parametrize("kappa", [1e4, 1e6, 1e8])
def test_gradients_survive_a_spread_below_the_rounding_of_samples(kappa, dtype):
    loc, ks = truth.directions(3, dtype=dtype), copies(torch.tensor(kappa))
    tv.VonMisesFisher(loc, ks).rsample().backward(loc.expand(ROWS, 3))
    assert_unbiased(ks.grad * kappa**2, loc.double().norm())  # A' = 1 / k^2 at d = 3


@pytest.mark.parametrize("kappa", [0.0, 1e-30, 1e-6, 0.5, 0.99, 1.01, 10.0])
@pytest.mark.parametrize("dim", [2, 3, 7])
@pytest.mark.interpreted(dim=[3], kappa=[0.0], dtype=["float32"])
def test_gradients_of_samples_in_the_natural_parameter(dim, kappa, dtype):
    function, expectation = quadratic(dim)
    natural = copies((kappa * truth.directions(dim)).to(dtype))
    x = tv.VonMisesFisher.from_natural(natural).rsample()
    (cotangent,) = torch.autograd.grad(function(x).sum(), x)
    x.backward(cotangent)
    assert_unbiased(natural.grad, differences(expectation, natural[0].detach().double()))
    assert (natural.grad.norm(dim=-1) <= 3 * cotangent.norm(dim=-1)).all()


def test_a_layer_that_starts_at_zero_learns():
    target, natural = truth.directions(5), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([natural], lr=2.0)
    for _ in range(60):
        optimizer.zero_grad()
        law = tv.VonMisesFisher.from_natural(natural)
        reward = (law.rsample((500,)) @ (3 * target)).mean()
        (kl_divergence(law, tv.SphericalUniform(5)) - reward).backward()
        optimizer.step()
    assert_close(natural.detach(), 3 * target, rtol=0, atol=0.15)


@pytest.mark.parametrize(
    "second", [hessian, lambda f: jacrev(jacrev(f)), lambda f: jacfwd(jacfwd(f))]
)
@pytest.mark.parametrize("kappa", [0.0, 1e-200, 1e-8, 0.7, 1.0, 40.0])
@pytest.mark.slow
def test_two_derivatives_in_the_natural_parameter(kappa, second):
    natural, x = kappa * truth.directions(4), truth.directions(4)
    mean, moment = truth.moments(4, natural)
    covariance, law = moment - mean.outer(mean), tv.VonMisesFisher.from_natural
    other = tv.VonMisesFisher(x, 3.0)
    assert_close(grad(lambda n: law(n).log_prob(x))(natural), x - mean)
    assert_close(second(lambda n: law(n).log_prob(x))(natural), -covariance)
    assert_close(jacrev(lambda n: law(n).mean)(natural), covariance)
    assert_close(grad(lambda n: law(n).entropy())(natural), -covariance @ natural)
    assert_close(second(lambda n: kl_divergence(other, law(n)))(natural), covariance)
    towards = grad(lambda n: kl_divergence(law(n), other))(natural)
    assert_close(towards, covariance @ (natural - 3 * x))
    for quantity in ("variance", "covariance_matrix"):
        function = lambda n, name=quantity: getattr(law(n), name)
        assert_close(jacrev(function)(natural).movedim(-1, 0), differences(function, natural))


def test_derivatives_at_a_concentration_of_zero():
    loc, x = truth.directions(2, 6)
    zero, uniform = torch.zeros((), dtype=torch.float64), tv.SphericalUniform(6)
    log_prob = lambda k: tv.VonMisesFisher(loc, k).log_prob(x)
    kl = lambda k: kl_divergence(tv.VonMisesFisher(loc, k), uniform)
    assert_close(grad(log_prob)(zero), loc @ x)
    assert_close(grad(grad(log_prob))(zero), zero - 1 / 6)
    assert_close(grad(grad(kl))(zero), zero + 1 / 6)


@pytest.mark.parametrize("kappa", [1.0, 300.0, 1e4, 1e8])
def test_pairwise_gradients_keep_their_digits_near_a_mode(kappa):
    loc = truth.directions(5, 64, dtype=torch.float32)
    x = tv.VonMisesFisher(loc, kappa).sample((20,)).view(-1, 1, 64)
    own, wide = torch.eye(5).repeat(20, 1), loc.double().requires_grad_()
    tv.VonMisesFisher(loc.requires_grad_(), kappa).log_prob(x).backward(own)
    (kappa * (truth.normalized(x) * truth.normalized(wide)).sum(-1)).backward(own.double())
    assert (loc.grad - wide.grad).norm() < 1e-6 * wide.grad.norm()


@pytest.mark.parametrize("outer", [jacrev, lambda f, **kw: jacfwd(f, randomness="same", **kw)])
def test_second_derivatives_of_samples_are_right_in_loc_and_mixed(outer):
    function, expectation = quadratic(3)
    loc, kappa = truth.directions(3), torch.tensor(2.0, dtype=torch.float64)
    point = torch.cat([loc, kappa[None]])
    exact = differences(
        lambda a: differences(lambda p: expectation(p[3] * truth.normalized(p[:3])), a), point
    )

    def estimate(loc, kappa):
        return function(tv.VonMisesFisher(loc, kappa).rsample())

    for inner, wrt, block in [(0, 0, exact[:3, :3]), (0, 1, exact[:3, 3]), (1, 0, exact[3, :3])]:
        second = outer(grad(estimate, argnums=inner), argnums=wrt)
        estimates = vmap(second, (0, None), randomness="different")(loc.expand(ROWS, 3), kappa)
        assert_unbiased(estimates, block)


@pytest.mark.parametrize("inner", [jacrev, lambda f: jacfwd(f, randomness="same")])
@pytest.mark.parametrize("outer", [jacrev, lambda f: jacfwd(f, randomness="same")])
def test_the_second_derivative_of_a_sample_in_the_natural_parameter_raises(inner, outer):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        outer(inner(lambda p: tv.VonMisesFisher.from_natural(p).rsample()[0]))(truth.directions(3))


@pytest.mark.parametrize("law", [tv.VonMisesFisher, tv.PowerSpherical])
@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.7), (3, 2.0), (9, 25.0)])
@pytest.mark.slow
def test_double_backward_of_a_sample_in_the_concentration(law, dim, kappa):
    """E[x x'] is smooth in k, so two differences of it give the exact mean."""
    loc, matrix = truth.directions(dim), torch.randn(dim, dim, dtype=torch.float64)

    def expectation(k):
        mean = law(loc, k[0]).mean
        return (matrix * (law(loc, k[0]).covariance_matrix + mean.outer(mean))).sum()

    point = torch.tensor([kappa], dtype=torch.float64)
    ks = copies(point[0])
    x = law(loc, ks).rsample()
    (first,) = torch.autograd.grad((x @ matrix * x).sum(), ks, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), ks, create_graph=True)
    exact = differences(lambda a: differences(expectation, a, 1e-3), point, 1e-3)[0, 0]
    assert_unbiased(kappa**2 * second.detach(), kappa**2 * exact)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        second.sum().backward()
