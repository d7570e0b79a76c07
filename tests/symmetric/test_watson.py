"""The Watson distribution, against mpmath, the Bingham distribution and its own expectations."""

import functools
import math

import mpmath as mp
import pytest
import scipy.sparse
import torch
import truth
from scipy.stats import kstest
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._symmetric.families import watson

pytestmark = pytest.mark.on_device

DIMS = 2, 3, 40, 10**6
double = functools.partial(torch.tensor, dtype=torch.float64)


def concentrations(dim):
    """Both signs, and both sides of the turn at d / 2."""
    turn = [dim / 2 + steps * dim**0.5 for steps in (-1, 0, 2, 6)]
    return double([-1e12, -40, -1e-4, 0, dim / 9, *turn, 10 * dim, 1e12])


def about_first_axis(dim, k):
    return tv.Watson(torch.eye(1, dim, dtype=k.dtype)[0], k)


@functools.cache
def integral(dim, k, power=0, end=None):
    """Of cos^power(theta) sin^(d - 2)(theta) exp(k cos^2(theta)), from 0 to `end` or pi / 2."""
    with mp.workdps(30):
        a, end = mp.mpf(dim - 1) / 2, mp.pi / 2 if end is None else mp.mpf(end)
        peak = min(mp.asin(mp.sqrt(a / max(k, a))), end)
        width = (abs(k - a) + mp.sqrt(a)) ** -0.5
        cuts = sorted({min(max(peak + n * width, 0), end) for n in (-24, -6, -2, 0, 2, 6, 24)})
        density = lambda angle: mp.sin(angle) ** (dim - 2) * mp.exp(k * mp.cos(angle) ** 2)
        top = density(peak)  # The quadrature's tolerance is absolute.
        scaled = lambda angle: mp.cos(angle) ** power * density(angle) / top
        return top * mp.quad(scaled, cuts, method="gauss-legendre")


@pytest.mark.parametrize("dim", DIMS)
def test_values_match_quadrature(dim, backend):
    k = concentrations(dim)
    rows = []
    for one in k.tolist():
        log = mp.log(integral(dim, one) / integral(dim, 0))
        along = integral(dim, one, 2) / integral(dim, one)
        rows.append([max(one, 0) - log, one * along - log, along, (1 - along) / (dim - 1)])
    expected = double([[float(value) for value in row] for row in rows])
    for dtype, tolerance in ((torch.float64, 1e-11), (torch.float32, 5e-7)):
        law = about_first_axis(dim, k.to(dtype))
        kept = law.concentration == k if dim > 1000 else k == k  # Rounding k moves the turn.
        kl = kl_divergence(law, tv.SphericalUniform(dim))
        actual = torch.stack([law.log_prob_wrt_uniform(law.mode), kl, *law.variance.T[:2]], -1)
        assert_close(actual.double()[kept], expected[kept], rtol=tolerance, atol=1e-29)


def test_both_poles_keep_their_digits(backend):
    loc = truth.directions(5)
    x = truth.at_angle(loc, double([1e-6, 3e-6]))
    law = tv.Watson(loc, 1e12)
    for points in (x, -x):
        assert_close(law.log_prob(loc) - law.log_prob(points), double([1, 9]), rtol=1e-8, atol=0)


@pytest.mark.interpreted
def test_poles_and_girdles_keep_their_digits_in_float32(backend):
    x = torch.tensor([[1, 2**-20, 0], [-1, 2**-20, 0], [2**-20, 1, 0], [-(2**-20), 1, 0]])
    law = about_first_axis(3, torch.tensor([1, 1, -1, -1]) * 2.0**40)
    assert_close(law.log_prob(law.mode) - law.log_prob(x), torch.ones(4), rtol=0, atol=1e-5)


@pytest.mark.parametrize("entry", [0, math.inf, math.nan])
def test_the_mean_of_a_row_with_no_direction(entry):
    law = tv.Watson.from_direction(torch.tensor([[1, 2, 3.0], [entry, 0, 0]]), 5.0, False)
    assert law[0].mean.tolist() == law.mean[0].tolist() == [0, 0, 0] and law.mean[1, 0].isnan()


@pytest.mark.parametrize("dim", [2, 3, 12])
def test_it_is_a_bingham_distribution(dim):
    loc, x = truth.directions(2, 6, dim).requires_grad_(), truth.directions(4, 1, dim)
    k = double([[-300, -2, 0, 0.1, 6, 300], [5, 0, -3, 0.2, -40, 250]], requires_grad=True)
    uniform, unit = tv.SphericalUniform(dim, dtype=torch.float64), truth.normalized(loc)
    matrix = k[..., None, None] * unit[..., None] * unit[..., None, :]

    def parts(p, q):
        values = [p.log_prob(x), p.entropy(), p.variance, p.covariance_matrix]
        values += [kl_divergence(p, q), kl_divergence(p, uniform), kl_divergence(uniform, p)]
        grad = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        return [(value, grad(value.sin().sum(), (loc, k))) for value in values]

    actual, expected = parts(*map(tv.Watson, unit, k)), parts(*map(tv.Bingham, matrix))
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def test_the_divergence_to_a_von_mises_fisher_distribution():
    p, q = (
        tv.Watson(truth.directions(4), double([-3, 5])),
        tv.VonMisesFisher(truth.directions(4), 2),
    )
    uniform = tv.SphericalUniform(4, dtype=torch.float64)
    assert_close(kl_divergence(p, q), kl_divergence(p, uniform) + kl_divergence(uniform, q))


@pytest.mark.parametrize("dim", DIMS)
def test_tails_and_quantiles(dim, backend):
    k = concentrations(dim).clamp(min=-1e10)  # Beyond, the rounding of theta shows in far tails.
    angle = about_first_axis(dim, k).angle
    mass = double([1e-100, 1e-6, 0.1, 0.3, 0.5 - 1e-7, 0.5, 0.8])[:, None].expand(-1, len(k))
    theta = angle.icdf(mass)
    assert_close(angle.cdf(theta), mass, rtol=2e-9, atol=0)
    assert_close(angle.inverse_survival(mass), math.pi - theta)
    assert_close(angle.survival(theta), 1 - mass, rtol=2e-9, atol=0)
    for row, column in ((2, 1), (1, 6), (3, 7), (2, 8), (3, 10)):
        one, end = k[column].item(), theta[row, column].item()
        exact = integral(dim, one, end=end) / integral(dim, one) / 2
        assert float(exact) == pytest.approx(mass[row, column].item(), rel=2e-9)


def test_the_moments_of_the_angle(backend):
    law = about_first_axis(6, double([-20, 0, 3, 12, 60]))
    theta = (torch.arange(2000).double()[:, None] + 0.5) * (math.pi / 2000)
    log_density = law.angle.log_prob(theta)
    weights = log_density.exp() * (math.pi / 2000)
    parts = 1, theta, (theta - math.pi / 2) ** 2, -log_density, theta.cos() ** 2
    actual = weights.new_ones(5), law.angle.mean, law.angle.variance, law.angle.entropy()
    expected = [(weights * part).sum(0) for part in parts]
    assert_close([*actual, law.radial.variance], expected, rtol=1e-9, atol=0)


def test_derivatives_of_the_angle():
    def parts(k, theta, mass):
        angle = about_first_axis(5, k).angle
        return angle.cdf(theta), angle.log_survival(theta), angle.log_prob(theta), angle.icdf(mass)

    rows = [-8, 0, 2, 9, 4], [1.2, 2.0, 0.5, 2.9, math.pi / 2], [0.1, 0.7, 0.4, 0.9, 0.5]
    args = [double(row, requires_grad=True) for row in rows]
    assert gradcheck(parts, args, fast_mode=True)
    assert gradgradcheck(parts, args, fast_mode=True)
    assert gradcheck(lambda k: about_first_axis(5, k).angle.variance, args[0], fast_mode=True)


@pytest.mark.parametrize("dim", [2, 3, 4, 7, 15, 100, 10**4, 10**6])
def test_the_envelope_covers_the_density(dim):
    """Where it did not, a proposal would pass even the highest threshold."""
    a = (dim - 1) / 2
    k = torch.cat([a + a**0.5 * torch.linspace(-6, 6, 121).sinh(), concentrations(dim)])[:, None]
    steps = torch.arange(1000).double() + 0.5
    u = torch.cat([steps / 1000, torch.logspace(-16, -3, 40).double()])
    assert watson.propose(k, dim, u, u, double(1))[1].all()
    thresholds = steps * (5**0.5 - 1) / 2 % 1  # With u, these cover the square evenly.
    rejected = watson.propose(k, dim, u[:1000], u[:1000], thresholds)[1]
    assert rejected.double().mean(-1).max() < 1 - watson.ACCEPTANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", DIMS)
def test_angles_follow_their_distribution(dim, dtype, backend):
    k = concentrations(dim).clamp(-1e8, 1e8).to(dtype)  # Tighter angles are rounded in float32.
    theta = about_first_axis(dim, k).angle.sample((3000,)).double().clamp(max=math.pi)
    p_values = lambda k: kstest(about_first_axis(dim, k).angle.cdf(theta), "uniform").pvalue
    assert p_values(k.double()).min() > 1e-4
    assert p_values(k.double() * 1.4)[-2] < 1e-4


@pytest.mark.parametrize("k", [-1e12, 1e12])
def test_the_tightest_samples_in_float32(k, backend):
    x = about_first_axis(3, torch.tensor(k)).sample((20000,)).double()
    assert x[:, 0 if k < 0 else 1].square().mean().item() == pytest.approx(5e-13, rel=0.04, abs=0)
    assert (x[:, 0] > 0).double().mean().item() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 3, 30])
def test_sample_gradients_are_unbiased(dim, dtype, backend):
    """For a quadratic and a quartic function. The exact means come from the scatter matrix."""
    count, probe = 10000, truth.directions(dim)
    loc = truth.directions(6, dim).requires_grad_()
    k = double([-1e4, -3, 0, dim / 2, dim + 3, 1e4], requires_grad=True)
    law = tv.Watson.from_direction(loc, k)
    along = (law.covariance_matrix * loc[..., None] * loc[..., None, :]).sum((-2, -1))
    fourth = along**2 + torch.autograd.grad(along.sum(), k, create_graph=True)[0]
    exact = [
        torch.autograd.grad((law.covariance_matrix @ probe @ probe).sum(), (loc, k)),
        torch.autograd.grad(fourth.sum(), k),
    ]

    copies = [p.detach().to(dtype).expand(count, *p.shape).requires_grad_() for p in (loc, k)]
    x = tv.Watson.from_direction(*copies).rsample().double()
    estimates = [
        torch.autograd.grad((x @ probe).square().sum(), copies, retain_graph=True),
        torch.autograd.grad((x * loc).sum(-1).pow(4).sum(), copies[1]),
    ]
    for each, expected in zip(sum(estimates, ()), sum(exact, ()), strict=True):
        error = each.double().std(0) / count**0.5
        assert ((each.double().mean(0) - expected).abs() < 4.5 * error).all()
    assert (error < expected.abs() / 10).all()  # So a bias of a half would show.


@pytest.mark.slow
def test_half_precision_keeps_the_gradient_at_both_poles():
    loc, k = truth.directions(8, dtype=torch.bfloat16), torch.full((4000,), 1e7).requires_grad_()
    wide = seeded_gradient(loc.float(), k)
    assert_close(seeded_gradient(loc, k), wide)


def seeded_gradient(loc, k):
    torch.manual_seed(1)
    return torch.autograd.grad(tv.Watson(loc, k).rsample()[:, 0].sum(), k)[0] * k**1.5


def test_the_mode_and_the_axis():
    vector = 3 * truth.awkward_directions(8, 4)
    law = tv.Watson.from_direction(vector, double([[5], [-5]]).expand(2, 8))
    assert_close(law.loc, vector.expand(2, 8, 4) / 3)
    assert_close((law.mode * law.loc).sum(-1), double([[1], [0]]).expand(2, 8))
    assert law.support.check(law.mode).all() and not law.mean.any()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_concentration_that_is_not_finite(bad, backend):
    loc, k = truth.directions(3), double([-2, bad])
    with pytest.raises(ValueError, match="concentration must be finite and not NaN"):
        tv.Watson(loc, k)
    law = tv.Watson(loc, k, validate_args=False)
    of_angle = law.angle.icdf(0.3), law.angle.mean, law.angle.variance
    for part in (law.sample(), law.log_prob(loc), law.entropy(), law.mode, law.mean, *of_angle):
        assert part[0].isfinite().all() and part[1].isnan().all()


@pytest.mark.parametrize("dim", [2, 3, 30])
def test_fit_maximises_the_likelihood(dim):
    k = double([-1e9, -100, 0, dim, 20 * dim, 1e9])
    law = tv.Watson(truth.directions(len(k), dim), k)
    x, weights = law.sample((1000,)), torch.rand(1000, len(k)).double()
    fitted = tv.Watson.fit(x, weights)
    assert (kl_divergence(law, fitted) < dim / 100).all()
    mean = lambda law: (weights * law.log_prob(x)).sum(0) / weights.sum(0)
    loc, scale = fitted.loc.clone().requires_grad_(), torch.ones_like(k).requires_grad_()
    moved = tv.Watson(loc, fitted.concentration * scale)
    in_loc, in_scale = torch.autograd.grad(mean(moved).sum(), (loc, scale))
    assert in_loc.abs().max() < 1e-4 and in_scale.abs().max() < 1e-4
    bipolar, girdle = (tv.Watson.fit(x, weights, shape=shape) for shape in ("bipolar", "girdle"))
    assert (bipolar.concentration > 0).all() and (girdle.concentration < 0).all()
    assert_close(mean(fitted), torch.maximum(mean(bipolar), mean(girdle)))


def test_fit_with_fewer_points_than_dimensions():
    x = tv.Watson(truth.directions(50), 200.0).sample((10,))
    repeated = tv.Watson.fit(x.repeat(5, 1), shape="bipolar")
    for data in (x, x.cpu().numpy(), scipy.sparse.csr_array(x.cpu().numpy())):
        few = tv.Watson.fit(data, shape="bipolar")
        assert_close(
            (few.loc, few.concentration), (repeated.loc, repeated.concentration), check_device=False
        )


def test_fit_to_isotropic_points_is_uniform():
    assert tv.Watson.fit(torch.eye(5)).concentration.abs() < 1e-12


def test_fit_names_what_is_wrong():
    x = truth.directions(20, 3)
    flat = truth.normalized(x * double([1, 1, 0]))
    line = x[:1] * x[:, :1].sign()
    for points, options, message in [
        (line, {}, "all lie on one axis"),
        (x[:1], {"shape": "bipolar"}, "only one point"),
        (x, {"weights": torch.eye(20)[0]}, "only one point"),
        (torch.stack([x, flat], 1), {}, r"subspace.*bipolar.*batch index \(1,\)"),
        (x[:2], {}, "fewer than d points"),
        (x, {"shape": "round"}, "shape must be"),
        (2 * x, {}, "unit vectors"),
        (scipy.sparse.eye_array(9000, format="csr"), {}, "limit of 8192"),
    ]:
        with pytest.raises(ValueError, match=message):
            tv.Watson.fit(points, **options)
    assert tv.Watson.fit(flat, shape="bipolar").concentration > 0
    with pytest.raises(NotImplementedError, match="fit has no derivative"):
        tv.Watson.fit(x.requires_grad_()).concentration.backward()
