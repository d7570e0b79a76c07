import math

import mpmath as mp
import pytest
import torch
import truth
from checks import assert_law, assert_unbiased, differences
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv


def identity(u):
    return u


def double(values):
    return torch.tensor(values, dtype=torch.float64)


# log g in torch, g in mpmath, and the values of u at which g has a corner or turns sharply.
FUNCTIONS = {
    "logistic": (torch.nn.functional.logsigmoid, lambda u: 1 / (1 + mp.exp(-u)), [-30, 0, 30]),
    "zero below 1": (lambda u: 1.5 * (u - 1).relu().log(), lambda u: max(u - 1, 0) ** 1.5, [1]),
    "cap": (lambda u: (u > 2).to(u.dtype).log(), lambda u: mp.mpf(u > 2), [2]),
    "kinked": (lambda u: u.clamp(-1, 2), lambda u: mp.exp(min(max(u, -1), 2)), [-1, 2]),
}


def exact_moments(dim, kappa, g, corners):
    """The log of E_uniform[g], the mean cosine and the KL to the uniform law."""
    marks = {mp.acos(mp.mpf(u) / kappa) for u in corners if abs(u) < kappa}
    spread = {mark + side * 4.0**-n for mark in marks for n in range(5) for side in (-1, 1)}
    points = sorted({0, mp.pi / 2, mp.pi} | marks | {a for a in spread if 0 < a < mp.pi})

    def mean(function):
        def integrand(a):
            value = g(kappa * mp.cos(a))
            return value and function(a, value) * value * mp.sin(a) ** (dim - 2) * scale

        return mp.quad(integrand, points) / mp.beta(mp.mpf(dim - 1) / 2, 0.5) / scale

    with mp.workdps(20):
        scale = 1 / max(g(kappa * mp.cos(a)) * mp.sin(a) ** (dim - 2) for a in points)
        total = mean(lambda a, value: 1)
        cosine = mean(lambda a, value: mp.cos(a)) / total
        kl = mean(lambda a, value: mp.log(value / total)) / total
    return float(mp.log(total)), float(cosine), float(kl)


@pytest.mark.parametrize("dim", truth.DIMS)
def test_the_identity_reproduces_the_reference_table(dim):
    row = truth.columns(truth.VMF[truth.VMF["kappa"] <= 1e5], dim)
    loc, kappa = torch.eye(1, dim, dtype=torch.float64)[0], row["kappa"].requires_grad_()
    law = tv.Saw(loc, kappa, identity)
    for actual, name in [
        (law.log_prob(loc), "log_density_at_mode"),
        (law.entropy(), "entropy"),
        (law.mean[:, 0], "bessel_ratio"),
        (1 - law.mean[:, 0], "one_minus_ratio"),
        (law.variance[:, 0], "ratio_derivative"),
        (kl_divergence(law, tv.SphericalUniform(dim)), "kl_to_uniform"),
    ]:
        assert_close(actual, row[name], rtol=1e-9, atol=1e-28, msg=lambda m, name=name: name + m)

    x = truth.directions(dim)
    gradients = [
        torch.autograd.grad((p.log_prob(x) + p.entropy() + p.mean[:, 0]).sum(), kappa)
        for p in (law, tv.VonMisesFisher(loc, kappa))
    ]
    assert_close(*gradients, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("fixed_work", [False, True])
@pytest.mark.parametrize(("dim", "kappa"), [(2, 3.0), (3, 1e4), (300, 4.0)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_functions_against_mpmath(name, dim, kappa, fixed_work):
    log_g, g, corners = FUNCTIONS[name]
    loc = truth.directions(dim)

    def summary(kappa):
        law = tv.Saw(loc, kappa, log_g)
        log_mass = log_g(kappa) - law.log_prob_wrt_uniform(loc)
        return torch.stack(
            [log_mass, law.radial.mean, kl_divergence(law, tv.SphericalUniform(dim))]
        )

    # Under vmap, as on a GPU, the quadrature cannot look at its error to decide when to stop.
    actual = torch.vmap(summary)(double([kappa]))[0] if fixed_work else summary(double(kappa))
    assert_close(actual, double(exact_moments(dim, kappa, g, corners)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("dim", "kappa"), [(3, 1e9), (1000, 5e3), (10**6, 3e4), (10**5, 1e6)])
def test_it_finds_both_peaks_of_a_uniform_and_a_vmf_in_equal_parts(dim, kappa):
    loc = torch.eye(1, dim, dtype=torch.float64)[0]
    vmf = tv.VonMisesFisher(loc, kappa)
    log_partition = kappa - vmf.log_prob_wrt_uniform(loc)
    law = tv.Saw(loc, kappa, lambda u: torch.logaddexp(u, log_partition))
    assert_close(law.radial.mean, vmf.radial.mean / 2, rtol=1e-6, atol=0)


@pytest.mark.parametrize("count", [300, 20000])
@pytest.mark.parametrize("dim", [2, 3, 64])
def test_samples_of_the_identity(dim, count, dtype, backend):
    kappas, loc = [0.0, 4.0, 1e3], truth.awkward_directions(3, dim).to(dtype)
    assert_law(tv.Saw(loc, torch.tensor(kappas), identity).sample((count,)), loc, kappas)


def test_samples_stay_where_g_is_positive():
    law = tv.Saw(truth.directions(50), 3.0, FUNCTIONS["cap"][0])
    for count in (300, 20000):
        assert law.log_prob(law.sample((count,))).isfinite().all()
    assert law.log_prob(-law.loc) == -math.inf and law.radial.cdf(0.6) == 0


@pytest.mark.parametrize("draws", [4, 600])
def test_gradients_reach_loc_the_concentration_and_closed_over_tensors(draws, backend):
    rows, probe = 4000 // draws if draws < 100 else 60, truth.directions(3)

    def build(p):
        power, edge = p[..., 4], p[..., 5]
        loc = truth.normalized(p[..., :3])
        return tv.Saw(loc, p[..., 3], lambda u: power * (u - edge).relu().log())

    def expectation(p):
        law = build(p)
        mean = law.mean @ probe
        return mean + mean**2 + probe @ law.covariance_matrix @ probe

    point = torch.cat([truth.directions(3), double([2.0, 1.5, -0.5])])
    copies = point.repeat(rows, 1).requires_grad_()
    projection = build(copies).rsample((draws,)) @ probe
    (projection + projection**2).mean(0).sum().backward()
    exact = differences(expectation, point)
    assert_unbiased(copies.grad, exact)
    assert_close(torch.func.grad(expectation)(point), exact, rtol=0, atol=1e-7)
    with pytest.raises(AssertionError):
        assert_unbiased(1.5 * copies.grad, exact)


def test_derivatives_that_g_is_too_rough_for_raise():
    loc, kappa = truth.directions(3).requires_grad_(), double(3.0).requires_grad_()
    tv.Saw(loc, 3.0, FUNCTIONS["cap"][0]).rsample().sum().backward()
    with pytest.raises(NotImplementedError, match="smoother log_g"):
        tv.Saw(loc, kappa, FUNCTIONS["cap"][0]).entropy().backward()
    mean = lambda k: tv.Saw(loc, k, FUNCTIONS["kinked"][0]).radial.mean
    (slope,) = torch.autograd.grad(mean(kappa), kappa, create_graph=True)
    assert_close(slope, (mean(kappa + 1e-4) - mean(kappa - 1e-4)) / 2e-4, rtol=1e-5, atol=0)
    with pytest.raises(NotImplementedError, match="smoother log_g"):
        slope.backward()
    assert torch.func.hessian(mean)(kappa).isnan()


@pytest.mark.parametrize(
    ("log_g", "message"),
    [
        (lambda u: -u, "log_g must be increasing"),
        (lambda u: u.square(), "log_g must be increasing"),
        (lambda u: 1e-7 * -u, "log_g must be increasing"),
        (lambda u: u.log(), "log_g gives NaN"),
        (lambda u: (u - 9).relu().log(), "no mass"),
        (lambda u: 1.0, "log_g must return a tensor"),
        (lambda u: u.sum(), "log_g must return a tensor"),
        (lambda u: (u * 1e4).floor() / 1e3, "too many jumps"),
        ("exp", "log_g must be a function"),
    ],
)
def test_bad_functions(log_g, message):
    with pytest.raises(ValueError, match=message):
        tv.Saw(truth.directions(3), 5.0, log_g).entropy()


def test_a_function_that_works_in_place_changes_no_parameter():
    kappa = double([1.0, 2.0])
    law = tv.Saw(truth.directions(3), kappa, lambda u: u.mul_(2))
    assert_close(law.entropy(), tv.VonMisesFisher(law.loc, 2 * kappa).entropy())
    assert kappa.tolist() == [1, 2]


@pytest.mark.parametrize("build", [tv.PowerSpherical, lambda *a, **kw: tv.Saw(*a, identity, **kw)])
def test_bad_concentrations_spoil_only_their_own_row_without_validation(build):
    kappa = torch.tensor([math.nan, -1, math.inf, 2])
    law = build(truth.directions(5), kappa, validate_args=False)
    draws = (law.sample((count,)).movedim(1, 0) for count in (1, 600))
    for result in (*draws, law.entropy(), law.log_prob(law.loc), law.angle.icdf(0.3)):
        assert result[:3].isnan().all() and result[3].isfinite().all()


@pytest.mark.parametrize("kappa", [1e6, 1e9, 1e11])
def test_gradients_in_a_large_concentration(kappa):
    """At d = 3 the density at the mode is k / (2 pi), and an angle shrinks as k^(-1/2)."""
    loc, k = truth.directions(3), double(kappa).requires_grad_()
    law = tv.Saw(loc, k, identity)
    for value, power in [(law.log_prob(loc), 1), (law.angle.rsample((50,)).log().mean(), -0.5)]:
        assert (kappa * torch.autograd.grad(value, k)[0]).item() == pytest.approx(power, rel=5e-3)


@pytest.mark.parametrize("drop", [math.inf, 1.0])
def test_a_jump_in_a_light_tail(drop):
    loc, k = truth.directions(200), double(20.0).requires_grad_()
    radial = tv.Saw(loc, k, lambda u: u - torch.where(u > -10, 0, drop)).radial
    mass = lambda *ends: mp.quad(
        lambda t: mp.exp(20 * t) * (1 - t * t) ** 98.5, mp.linspace(*ends, 30)
    )
    with mp.workdps(20):
        below = mp.exp(-drop) * mass(-0.8, -0.5)
        exact = mp.log((below + mass(-0.5, -0.495)) / (below + mass(-0.5, 0.9)))
    assert radial.log_cdf(-0.495).item() == pytest.approx(float(exact), abs=1e-8)
    with pytest.raises(NotImplementedError, match="smoother log_g"):
        radial.log_cdf(-0.495).backward()


@pytest.mark.parametrize("name", ["logistic", "zero below 1", "kinked"])
def test_tails_of_a_continuous_g_have_gradients(name):
    tail = lambda k: tv.Saw(truth.directions(40), k, FUNCTIONS[name][0]).radial.log_cdf(0.36)
    assert torch.autograd.gradcheck(tail, double(3.0).requires_grad_(), check_batched_grad=True)
    k = double(3.0).requires_grad_()
    assert_close(torch.func.grad(tail)(k), torch.autograd.grad(tail(k), k)[0])


def test_the_last_quantile_is_the_end_of_the_support():
    cap = tv.Saw(truth.directions(3), 4.0, FUNCTIONS["cap"][0])
    assert_close(cap.angle.icdf(double([0, 1])), double([0, math.pi / 3]))
    assert_close(cap.radial.icdf(double([0, 1])), double([0.5, 1]))


@pytest.mark.parametrize("kappa", [2e13, 2e15, 2e17, 1e30])
def test_a_density_that_rounding_would_hide_is_refused(kappa):
    with pytest.raises(ValueError, match="too steep for float64"):
        tv.Saw(truth.directions(3), kappa, identity).entropy()
