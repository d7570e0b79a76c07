"""The spherical Cauchy distribution, against its density in mpmath and against closed forms."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest
import torch
import truth
from checks import (
    assert_relative,
    assert_tangents,
    assert_unbiased,
    assert_uniform,
    assert_unit,
    copies,
    differences,
)
from scipy import stats
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.on_device
double = functools.partial(torch.tensor, dtype=torch.float64)


def about_first_axis(dim, k):
    return tv.SphericalCauchy(torch.eye(1, dim, dtype=k.dtype)[0], k)


def log_density(dim, k, versine):
    c = mp.mpf(k) / (dim - 1)
    return (dim - 1) * (mp.log1p(2 * c) / 2 - mp.log1p(c * versine))


@functools.cache
def expectations(dim, k):
    """By the trapezoid rule in y = log tan(theta / 2). Each has two derivatives in k."""
    m, k = dim - 1, mp.mpf(k)
    step, shift = 1 / math.hypot(7, 2.2 * m**0.5), mp.log1p(2 * k / m) / 2
    reach = 65 / m + 12 / m**0.5
    rows, scores = [], [[], [], []]
    for n in range(-int(reach / step), int((reach + shift * (m < 20)) / step)):
        t = mp.exp(n * mp.mpf(step) - shift)
        w, angle = 2 * t * t / (1 + t * t), 2 * mp.atan(t)
        log, pull = log_density(dim, k, w), w / (m + k * w)
        weight, score = mp.exp(log) * (w / t) ** m, m / (m + 2 * k) - m * pull
        factors = 1, score, score**2 - 2 * m / (m + 2 * k) ** 2 + m * pull**2
        rows.append([1, log, w, w * w, angle, angle * angle, score, score**2])
        for column, factor in zip(scores, factors, strict=True):
            column.append(weight * factor)
    mass, *sums = ([mp.fdot(score, part) for score in scores] for part in zip(*rows, strict=True))
    kl, w, ww, angle, square, _, fisher = ([x / mass[0] for x in part] for part in sums)
    kl[2] += fisher[0]

    def variance(a, aa):
        return [aa[0] - a[0] ** 2, aa[1] - 2 * a[0] * a[1], aa[2] - 2 * (a[0] * a[2] + a[1] ** 2)]

    return {
        "kl": kl,
        "cosine": [1 - w[0], -w[1], -w[2]],
        "along": variance(w, ww)[:2],
        "across": [(2 * one - two) / m for one, two in zip(w, ww, strict=True)][:2],
        "angle mean": angle,
        "angle variance": variance(angle, square),
    }


def quantities(law):
    return {
        "kl": kl_divergence(law, tv.SphericalUniform(law.dim)),
        "cosine": law.radial.mean,
        "along": law.radial.variance,
        "across": law.variance[..., 1],
        "angle mean": law.angle.mean,
        "angle variance": law.angle.variance,
    }


@pytest.mark.parametrize("dim", [2, 3, 4, 6, 16, 768, 10**6])
@pytest.mark.interpreted(dim=[768])
def test_moments_and_their_derivatives(dim, backend):
    kappas = [2.0**-12, dim * 0.75, dim * 256.0, 2.0**40]
    k = double(kappas, requires_grad=True)
    noise = 1e-12 + 2e-15 * dim  # the rounding of a log-density
    single = quantities(about_first_axis(dim, k.detach().float()))
    for name, value in quantities(about_first_axis(dim, k)).items():
        exact = double([[float(x) for x in expectations(dim, one)[name]] for one in kappas]).T
        assert_relative(value, exact[0], noise if "angle" in name else 1e-12)
        assert_relative(single[name], exact[0], 1.2e-7)
        for order, expected in enumerate(exact[1:], 1):
            (value,) = torch.autograd.grad(value.sum(), k, create_graph=True)
            # The angle's derivatives are covariances with the score, which is d^(1/2) too large.
            floor = ("angle" in name) * noise * exact[0] * (dim**0.5 / (dim + k)) ** order
            assert ((value - expected).abs() <= 1e-9 * expected.abs() + floor).all(), (name, order)


def test_the_circle_and_the_ordinary_sphere(backend):
    """The first is the wrapped Cauchy distribution."""
    rho = double([0, 1e-9, 0.3, 0.99])
    circle, theta = about_first_axis(2, 2 * rho / (1 - rho) ** 2), double([[0.1], [2.0]])
    assert_relative(circle.mean[:, 0], rho, 1e-13)
    assert_relative(circle.entropy(), (2 * math.pi * (1 - rho**2)).log(), 1e-13)
    density = (1 - rho**2) / (2 * math.pi * (1 + rho**2 - 2 * rho * theta.cos()))
    assert_relative(circle.log_prob(truth.at_angle(circle.loc, theta)).exp(), density, 1e-12)

    k, uniform = double([0.5, 7, 1e12]), tv.SphericalUniform(3, dtype=torch.float64)
    exact, law = (2 + k) / k * k.log1p() - 2, about_first_axis(3, k)
    assert_relative(kl_divergence(law, uniform), exact, 1e-13)
    minus_log_density = 2 * ((1 + k) / k * k.log1p() - 1) - k.log1p()  # its mean under the uniform
    assert_relative(kl_divergence(uniform, law), minus_log_density, 1e-13)


@pytest.mark.parametrize("dim", [2, 3, 768])
@pytest.mark.interpreted(dim=[3])
def test_the_density(dim, backend):
    loc, angles = truth.directions(dim), double([0, 1e-6, 1, 3, math.pi])
    x, k = truth.at_angle(loc, angles), double([0, 1e-8, 5, 1e12])
    versines = 2 * (angles / 2).sin() ** 2
    exact = [[float(log_density(dim, one, w)) for w in versines.tolist()] for one in k.tolist()]
    actual = tv.SphericalCauchy(loc, k[:, None]).log_prob_wrt_uniform(x)
    assert_close(actual, double(exact), rtol=1e-9, atol=1e-20)


@pytest.mark.parametrize("dim", [2, 3, 40, 10**6])
@pytest.mark.interpreted(dim=[40])
def test_tails_and_quantiles(dim, backend):
    """s^2 tan^2(theta / 2) is the odds of a symmetric Beta variate."""
    a, k = (dim - 1) / 2, double([[0], [3], [1e5], [1e12]], requires_grad=True)
    mass = double([1e-100 if dim > 3 else 1e-30, 1e-6, 0.2, 0.5, 0.9, 0.9999])
    odds = double(stats.betaprime.ppf(mass.tolist(), a, a))
    theta, angle = 2 * (odds * a / (a + k)).sqrt().atan(), about_first_axis(dim, k).angle
    assert_relative(angle.cdf(theta.detach()), mass.expand(4, -1), 2e-8)
    assert_relative(angle.survival(theta.detach()), 1 - mass.expand(4, -1), 2e-8)
    actual = angle.icdf(mass)
    assert_relative(actual, theta, 1e-8)
    for _ in range(2):
        actual, theta = (
            torch.autograd.grad(x.sum(), k, create_graph=True)[0] for x in (actual, theta)
        )
        assert_relative(actual, theta, 1e-8)


@pytest.mark.parametrize(("p_k", "q_k", "angle"), [(3.0, 2.0, 1), (2.0**40, 1e9, 1e-5)])
def test_kl_to_a_vmf(p_k, q_k, angle):
    p, exact = about_first_axis(4, double(p_k)), expectations(4, p_k)
    q = tv.VonMisesFisher(truth.at_angle(p.loc, double(angle)), q_k)
    kl = exact["kl"][0] + truth.log_partition(4, q_k) - q_k * mp.cos(angle) * exact["cosine"][0]
    assert kl_divergence(p, q).item() == pytest.approx(float(kl), rel=1e-11)


def test_the_kl_between_two_on_a_circle():
    """It has a closed form, which here also gives two derivatives where the two are equal."""
    rows = [[0.5, 0.5, 0], [0, 0, 1], [0.5, 0.502, 0.005], [0.5, 0.504, 0], [0.1, 0.999, 3]]
    leaves = double(rows, requires_grad=True)
    p_rho, q_rho, angle = leaves.T
    p, q = (
        tv.SphericalCauchy(torch.stack([turn.cos(), turn.sin()], -1), 2 * rho / (1 - rho) ** 2)
        for rho, turn in ((p_rho, 0 * angle), (q_rho, angle))
    )
    square = (p_rho - q_rho) ** 2 + 4 * p_rho * q_rho * (angle / 2).sin() ** 2
    pair = kl_divergence(p, q), (square / (1 - p_rho**2) / (1 - q_rho**2)).log1p()
    assert_relative(*pair, 1e-12)
    for _ in range(2):
        pair = [torch.autograd.grad(x.sum(), leaves, create_graph=True)[0] for x in pair]
        assert_close(*pair, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(("q_k", "angle"), [(300.0, 0.7), (20.1, 0.002)])
def test_the_kl_between_two_is_the_mean_log_ratio(q_k, angle):
    """On a grid of the angle from p's mode, and of that around it, in four dimensions."""
    p = about_first_axis(4, double(20.0))
    q = tv.SphericalCauchy(double([math.cos(angle), math.sin(angle), 0, 0]), q_k)
    nodes, weights = map(double, np.polynomial.legendre.leggauss(160))
    theta, around = torch.meshgrid((nodes + 1) * (math.pi / 2), nodes, indexing="ij")
    parts = theta.cos(), theta.sin() * around, theta.sin() * (1 - around**2).sqrt(), 0 * theta
    x = torch.stack(parts, -1)
    mass = p.log_prob(x).exp() * (math.pi * theta.sin()) ** 2 * weights.outer(weights)
    assert_relative(kl_divergence(p, q), (mass * (p.log_prob(x) - q.log_prob(x))).sum(), 1e-9)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 3.0), (3, 1e4), (100, 70.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.interpreted(dim=[3], dtype=[torch.float32])
def test_samples(dim, kappa, dtype, backend):
    loc, a = truth.awkward_directions(8000, dim).to(dtype), (dim - 1) / 2
    x = tv.SphericalCauchy(loc, kappa).sample()
    odds = (truth.angle_between(x, loc) / 2).tan().square().cpu().numpy()
    masses = [stats.betaprime.cdf(odds * (1 + k / a), a, a) for k in (kappa, 1.5 * kappa)]
    assert_uniform(masses[0], masses[0])
    with pytest.raises(AssertionError):
        assert_uniform(masses[1], masses[1])
    assert_tangents(x, loc)
    assert_unit(x)


@pytest.mark.interpreted
def test_averaged_gradients_of_samples(backend):
    linear, matrix = truth.directions(3), torch.randn(3, 3, dtype=torch.float64)
    build = lambda p: tv.SphericalCauchy.from_direction(p[..., 1:], p[..., 0])

    def expectation(p):
        mean = build(p).mean
        return mean @ linear + (matrix * (build(p).covariance_matrix + mean.outer(mean))).sum()

    point = double([2.0, 0.3, -1, 2])
    rows = copies(point)
    x = build(rows).rsample()
    (x @ linear + (x @ matrix * x).sum(-1)).sum().backward()
    assert_unbiased(rows.grad, differences(expectation, point))
