"""The laws of the angle, of its cosine, and of dot products."""

import math
import pickle

import mpmath as mp
import numpy as np
import pytest
import torch
import truth
from checks import assert_uniform
from scipy import integrate, special, stats
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.radial import LogitRadial, UnitRadial

pytestmark = pytest.mark.on_device
BUILDERS = {
    "vmf": tv.VonMisesFisher,
    "natural": lambda loc, k: tv.VonMisesFisher.from_natural(loc * torch.as_tensor(k)[..., None]),
    "power": tv.PowerSpherical,
    "cauchy": tv.SphericalCauchy,
    "saw": lambda loc, k: tv.Saw(loc, k, lambda u: torch.nn.functional.softplus(u, 1, 99).log()),
}


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_relative(actual, exact, tolerance):
    assert_close(actual, torch.as_tensor(exact, dtype=actual.dtype), rtol=tolerance, atol=0)


@pytest.mark.parametrize("dim", truth.DIMS)
@pytest.mark.interpreted(dim=[5])
def test_reference_table(dim, backend):
    row = truth.columns(truth.ANGLE, dim)
    kappa = row["kappa"].requires_grad_()
    angle = tv.VonMisesFisher(truth.directions(dim), kappa).angle
    assert_relative(angle.cdf(row["angle"]), row["cdf"], 1e-9)
    assert_relative(angle.survival(row["angle"]), row["survival"], 1e-9)
    light = row["survival"] < 0.99  # Nearer to 1, the table's own rounding moves the angle.
    assert_relative(angle.inverse_survival(row["survival"])[light], row["angle"][light], 1e-9)
    quantile = angle.icdf(row["cdf"])
    assert_relative(quantile, row["angle"], 1e-9)
    assert_relative(torch.autograd.grad(quantile.sum(), kappa)[0], row["dangle_dkappa"], 1e-7)


@pytest.mark.parametrize("kappa", [1e-3, 2.0, 300.0, 1e5, 1e12])
@pytest.mark.interpreted(kappa=[300.0])
def test_far_tails_against_the_closed_form_at_three_dimensions(kappa, backend):
    angles = [1e-200, 1e-20, 1e-7, 1e-3, 0.1, 1.0, 2.0, 2.9, 3.1, 3.14, 3.1415]
    law = tv.VonMisesFisher(truth.directions(3), kappa).angle
    below, above = [], []
    for angle in angles:
        near, far = (2 * kappa * f(mp.mpf(angle) / 2) ** 2 for f in (mp.sin, mp.cos))
        total = -mp.expm1(-2 * mp.mpf(kappa))
        below.append(float(mp.log(-mp.expm1(-near) / total)))
        above.append(float(mp.log(-mp.expm1(-far) / total) - near))
    assert_close(law.log_cdf(double(angles)), double(below), rtol=1e-13, atol=1e-9)
    assert_close(law.log_survival(double(angles)), double(above), rtol=1e-13, atol=1e-9)


@pytest.mark.parametrize("dim", [2, 3, 4, 30, 768, 10**6])
def test_dot_product_laws(dim):
    laws, a = tv.dot_product_laws(dim, dtype=torch.float64), (dim - 1) / 2
    beta = stats.beta(a, a)
    mass = np.array([1e-250 if dim > 50 else 1e-4, 1e-3, 0.2, 0.5, 0.9, 0.999])
    z = beta.ppf(mass)
    for law, value, log_slope, mean, variance in [
        (laws.unit, z, 0, 0.5, 1 / (4 * dim)),
        (laws.cosine, 2 * z - 1, math.log(2), 0, 1 / dim),
        (laws.logit, special.logit(z), -np.log(z * (1 - z)), 0, 2 * special.polygamma(1, a)),
    ]:
        assert_relative(law.cdf(double(value)), mass, 1e-8)
        assert_close(law.icdf(double(mass)), double(value), rtol=1e-9, atol=1e-12)
        assert_close(
            law.log_prob(double(value)), double(beta.logpdf(z) - log_slope), rtol=0, atol=1e-8
        )
        assert law.mean.item() == pytest.approx(mean, abs=1e-12)
        assert law.variance.item() == pytest.approx(variance, rel=1e-11)
    assert laws.unit.entropy().item() == pytest.approx(beta.entropy(), abs=1e-9)


@pytest.mark.parametrize("dim", [2, 5, 768, 20000])
def test_how_unlikely_a_cosine_is(dim):
    cosine, a = tv.dot_product_laws(dim, dtype=torch.float64).cosine, mp.mpf(dim - 1) / 2
    for t in (0.3, 0.6, 0.99, 1 - 1e-12):
        z = (1 - mp.mpf(t)) / 2
        exact = mp.log((z * (1 - z)) ** a / (a * mp.beta(a, a)) * mp.hyp2f1(2 * a, 1, a + 1, z))
        assert cosine.log_survival(t).item() == pytest.approx(float(exact), rel=1e-13, abs=1e-9)
        assert cosine.log_cdf(-t).item() == pytest.approx(float(exact), rel=1e-13, abs=1e-9)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.7), (3, 5.0), (50, 40.0)])
def test_densities_integrate_to_their_moments(name, dim, kappa):
    law = BUILDERS[name](truth.directions(dim), double(kappa))
    angle = (math.pi * special.expit(math.pi * np.sinh(np.linspace(-3, 3, 2001)))).clip(max=math.pi)
    weights = math.pi * np.cosh(np.linspace(-3, 3, 2001)) * angle * (1 - angle / math.pi)
    density = law.angle.log_prob(double(angle)).exp().cpu().numpy()

    def mean(values):
        return pytest.approx(integrate.trapezoid(values * density * weights, dx=0.003), rel=1e-9)

    assert mean(1) == 1
    for marginal, values in [(law.angle, angle), (law.radial, np.cos(angle))]:
        assert marginal.mean.item() == mean(values)
        assert marginal.variance.item() == mean((values - marginal.mean.item()) ** 2)
    theta = double([0.3, 1.5, 2.5])
    assert_close(law.radial.log_prob(theta.cos()), law.angle.log_prob(theta) - theta.sin().log())
    on_sphere = law.log_prob(truth.at_angle(law.loc, theta)) + float(truth.log_area(dim - 1))
    assert_close(on_sphere + (dim - 2) * theta.sin().log(), law.angle.log_prob(theta))


@pytest.mark.parametrize("dim", [2, 3, 4, 9, 40, 768])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_moments_of_a_power_spherical_logit(dim, dtype):
    """It is the difference of the logs of two Gamma variates."""
    a, k = (dim - 1) / 2, np.array([0.25, 5, 2.0**10, 2.0**40])
    logit = LogitRadial(tv.PowerSpherical(torch.eye(dim, dtype=dtype)[0], double(k).to(dtype)))
    tolerance = 1e-11 if dtype == torch.float64 else 1.2e-7
    assert_relative(logit.mean, special.digamma(a + k) - special.digamma(a), tolerance)
    variance = special.polygamma(1, a + k) + special.polygamma(1, a)
    assert_relative(logit.variance, variance, tolerance)


@pytest.mark.parametrize("count", [400, 20000])
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("dim", [2, 40])
def test_samples_pass_their_own_cdf(dim, name, count, dtype):
    loc, eps = truth.directions(dim, dtype=dtype), torch.finfo(dtype).eps
    law = BUILDERS[name](loc, torch.tensor(3.0, dtype=dtype))
    on_sphere = truth.angle_between(law.sample((count,)), law.loc)
    for marginal, x, low, high in [
        (law.angle, law.angle.sample((count,)), 0, math.pi),
        (law.radial, law.radial.sample((count,)), -1, 1),
        (law.angle, on_sphere, 0, math.pi),
    ]:
        assert x is on_sphere or (x.dtype == dtype and marginal.support.check(x).all())
        bounds = (marginal.cdf((x.double() + shift).clamp(low, high)) for shift in (-eps, eps))
        assert_uniform(*(bound.cpu().numpy() for bound in bounds))


@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.0), (3, 9.0), (128, 50.0), (4096, 1e7)])
def test_the_interpolation_behind_large_draws(dim, kappa):
    law = tv.VonMisesFisher(truth.directions(dim), kappa)
    generator = torch.Generator().manual_seed(0)
    u = torch.rand(5000, dtype=torch.float64, generator=generator.clone_state())
    theta = tv.Saw(law.loc, kappa, torch.clone).angle.sample((5000,), generator)
    assert (law.angle.cdf(theta) - u).abs().max() < 1e-7


def test_the_ends_of_the_support(dtype):
    wide = torch.promote_types(dtype, torch.float32)
    for dim, log_density in [(2, math.inf), (3, -math.log(2)), (4, -math.inf)]:
        law, ends = tv.SphericalUniform(dim, dtype=dtype), torch.tensor([-1, 1], dtype=dtype)
        assert_close(law.radial.log_prob(ends), torch.full((2,), log_density, dtype=wide))
        assert law.radial.cdf(ends).tolist() == [0, 1]
        assert law.radial.icdf((ends + 1) / 2).tolist() == [-1, 1]
        assert law.angle.survival(torch.tensor([0, math.pi])).tolist() == [1, 0]
        assert law.angle.icdf(1).item() == pytest.approx(math.pi)


@pytest.mark.parametrize("name", BUILDERS)
def test_derivatives_match_differences(name):
    loc = truth.directions(5)

    def smooth(kappa, value):
        law = BUILDERS[name](loc, kappa)
        angle, radial = law.angle, law.radial
        tails = angle.cdf(value + 1), radial.log_survival(value)
        return *tails, angle.log_prob(value + 1), radial.log_prob(value), angle.mean, angle.variance

    def quantiles(kappa, value):
        return BUILDERS[name](loc, kappa).radial.icdf((value + 1) / 2)

    args = double([0.4, 30.0]).requires_grad_(), double([[0.0], [0.9]]).requires_grad_()
    assert gradcheck(smooth, args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(smooth, args, fast_mode=True)
    assert gradcheck(quantiles, args, check_forward_ad=True, fast_mode=True)
    if name != "saw":
        assert gradgradcheck(quantiles, args, fast_mode=True)
        return
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradgradcheck(quantiles, args, fast_mode=True)


@pytest.mark.parametrize("count", [5, 600])
@pytest.mark.parametrize("name", BUILDERS)
def test_rsample_has_the_gradient_of_the_mean(name, count):
    kappa = torch.full((3000 // count,), 2.0, dtype=torch.float64, requires_grad=True)
    radial = BUILDERS[name](truth.directions(3), kappa).radial
    estimate, exact = (
        torch.autograd.grad(value.mean(), kappa, retain_graph=True)[0].sum()
        for value in (radial.rsample((count,)), radial.mean)
    )
    assert_close(estimate, exact, rtol=0.1, atol=0)


def test_batches_copies_and_transforms():
    kappa, value = double([[0.0], [7.0], [1e4]]), double([0.01, 1.0])
    loc = truth.directions(6)
    build = lambda k: tv.VonMisesFisher(loc, k).angle
    angle = pickle.loads(pickle.dumps(build(kappa).expand((4, 3, 2))))
    assert angle.sample((5,)).shape == (5, 4, 3, 2) and angle.mean.shape == (4, 3, 2)
    mapped = torch.vmap(lambda k: (build(k).log_cdf(value), build(k).icdf(value / 2)))(kappa)
    assert_close(mapped, (angle.log_cdf(value)[0], angle.icdf(value / 2)[0]))
    assert build(kappa[:0]).cdf(value).shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda law: law.angle.cdf(4.0), "value must lie in .*but has 4"),
        (lambda law: law.radial.log_prob(math.nan), "value must lie in .*but has nan"),
        (lambda law: law.radial.icdf(1.5), "value must lie in .*but has 1.5"),
        (lambda law: law.angle.cdf(torch.ones(3)), "do not broadcast"),
        (lambda law: law.angle.cdf(torch.ones((), device="meta")), "value is on device meta"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call(tv.VonMisesFisher(truth.directions(2, 3), 1.0))


@pytest.mark.parametrize("law", [tv.VonMisesFisher, tv.PowerSpherical])
def test_samples_that_round_to_an_end_have_finite_gradients(law):
    k = torch.tensor(1e6, requires_grad=True)
    radial = law(torch.eye(3)[0], k).radial
    t = radial.rsample((2000,))
    assert (t == 1 - 2**-24).any()
    (slope,) = torch.autograd.grad(radial.log_prob(t).mean() + radial.cdf(t).mean(), k)
    assert (k * slope).item() == pytest.approx(1, abs=0.05)  # The entropy is 1 - log k.


def test_beyond_the_range_of_the_quadrature():
    logit, far = tv.dot_product_laws(3, dtype=torch.float64).logit, -torch.tensor([1300, 1500, 1e4])
    assert_close(logit.log_cdf(far), far.double())  # a logistic law
    assert_close(logit.log_survival(-far), far.double())
    # At the antipode the density of t goes as (1 + t) ** (k + (d - 3) / 2).
    for dim, k, expected in [(3, 1e-3, -math.inf), (2, 0.4, math.inf), (2, 0.6, -math.inf)]:
        assert tv.PowerSpherical(truth.directions(dim), k).radial.log_prob(-1) == expected


@pytest.mark.parametrize("dim", [2, 3, 4, 300])
@pytest.mark.parametrize("family", [tv.VonMisesFisher, tv.PowerSpherical, tv.Watson])
@pytest.mark.interpreted(dim=[2])
def test_the_compiled_density_is_the_one_that_is_differentiated(family, dim, backend):
    k, loc = double([[0.0], [0.5], [7.0], [1e9]]), truth.directions(dim)
    laws = [family(loc, k.clone().requires_grad_(needed)) for needed in (False, True)]
    for variable, values in [
        (tv.radial.Angle, [0, 1e-200, 1e-5, 1, 3, math.pi]),
        (tv.radial.Radial, [-1, -0.3, 0, 1 - 1e-12, 1]),
        (tv.radial.UnitRadial, [0, 1e-100, 0.6, 1]),
        (tv.radial.LogitRadial, [-3000, -2, 0, 50, 3000]),
    ]:
        densities = [variable(law).log_prob(double(values)) for law in laws]
        assert_close(*densities, rtol=1e-11, atol=1e-10)


@pytest.mark.parametrize("dim", [2, 5])
@tv.use_backend("portable")
def test_samples_stay_off_the_ends_of_the_support(dim, dtype):
    k = torch.tensor([0, 1e3, 1e12])
    loc = torch.eye(dim, dtype=dtype)[0]
    for family in (tv.VonMisesFisher, tv.PowerSpherical, tv.Watson):
        law = family(loc, k.requires_grad_())
        for part in (law.angle, law.radial, UnitRadial(law), LogitRadial(law)):
            for x in (part.sample((2000,)), part.rsample((2000,)).detach()):
                assert part.support.check(x.double()).all()
                assert part.log_prob(x).isfinite().all()


def test_a_sample_that_is_moved_off_an_end_keeps_its_gradient():
    k = torch.tensor(1e9, requires_grad=True)
    x = tv.VonMisesFisher(torch.eye(3)[0], k).radial.rsample((10_000,))
    assert (x == 1 - 2**-24).all()
    # The mean is 1 - 1 / k.
    assert torch.autograd.grad(x.mean(), k)[0].item() == pytest.approx(1e-18, rel=0.05, abs=0)
