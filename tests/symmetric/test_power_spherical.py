import math

import mpmath as mp
import pytest
import torch
import truth
from checks import (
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
from torch_vmf._symmetric.angle import AngleDerivative

pytestmark = pytest.mark.on_device


def exact_peak_and_kl(dim, kappa):
    a, k = mp.mpf(dim - 1) / 2, mp.mpf(kappa)
    peak = mp.loggamma(2 * a + k) - mp.loggamma(a + k) - mp.loggamma(2 * a) + mp.loggamma(a)
    return peak, peak + k * (mp.digamma(a + k) - mp.digamma(2 * a + k))


@pytest.mark.parametrize("dim", [2, 3, 8, 19, 26, 768, 10**6])
@pytest.mark.interpreted(dim=[8])
def test_closed_forms_against_mpmath(dim, backend):
    loc, area = truth.directions(dim), truth.log_area(dim)
    angles = torch.tensor([0, 1e-6, 1, 3, 3.1415], dtype=torch.float64)
    x = truth.at_angle(loc, angles)
    for kappa in [0, 1e-8, 0.01, 0.062 * (dim - 1), 0.063 * (dim - 1), 5, 1e4, 1e12]:
        k = torch.tensor(kappa, dtype=torch.float64, requires_grad=True)
        law, (peak, kl) = tv.PowerSpherical(loc, k), exact_peak_and_kl(dim, kappa)
        actual = kl_divergence(law, tv.SphericalUniform(dim))
        assert actual.item() == pytest.approx(float(kl), rel=1e-12, abs=1e-50)
        slope = kappa * (
            mp.psi(1, mp.mpf(dim - 1) / 2 + kappa) - mp.psi(1, mp.mpf(dim - 1) + kappa)
        )
        assert torch.autograd.grad(actual, k)[0].item() == pytest.approx(
            float(slope), rel=1e-11, abs=0
        )
        exact = float(peak - area) + kappa * torch.where(
            angles < 2, torch.log1p(-((angles / 2).sin() ** 2)), 2 * (angles / 2).cos().log()
        )
        conditioning = 1 + exact.abs() + kappa * (angles / 2).tan() + abs(float(area))
        assert ((law.log_prob(x) - exact).abs() <= 16 * 2.0**-52 * conditioning).all()


def test_the_antipode():
    loc = truth.directions(4)
    law = tv.PowerSpherical(loc, torch.tensor([0.0, 2.0]))
    assert law.log_prob_wrt_uniform(-loc).tolist() == pytest.approx([0, -math.inf], abs=1e-14)


@pytest.mark.parametrize("natural", [False, True])
@pytest.mark.parametrize(
    ("p_k", "q_k", "angle"), [(0, 3, 1), (0.5, 0.2, 2), (40, 9, 0.3), (2e9, 1e9, 1e-5)]
)
def test_kl_to_a_vmf(p_k, q_k, angle, natural):
    mu = torch.eye(6, dtype=torch.float64)[0]
    nu = truth.at_angle(mu, torch.tensor(angle, dtype=torch.float64))
    q = tv.VonMisesFisher.from_natural(q_k * nu) if natural else tv.VonMisesFisher(nu, q_k)
    exact = exact_peak_and_kl(6, p_k)[1] + truth.log_partition(6, q_k)
    exact -= q_k * mp.cos(angle) * p_k / (5 + mp.mpf(p_k))
    actual = kl_divergence(tv.PowerSpherical(mu, p_k), q).item()
    assert actual == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.0), (2, 3.0), (3, 1e4), (100, 70.0)])
@pytest.mark.interpreted(dim=[3], dtype=["float32"])
@pytest.mark.interpreted(dim=[2], kappa=[3.0], dtype=["bfloat16"])
def test_samples(dim, kappa, dtype, backend):
    loc, eps = truth.awkward_directions(8000, dim).to(dtype), torch.finfo(dtype).eps
    x = tv.PowerSpherical(loc, kappa).sample()
    angle, beta = truth.angle_between(x, loc), stats.beta((dim - 1) / 2, (dim - 1) / 2 + kappa)
    ends = ((angle + shift).clamp(0, math.pi) for shift in (-eps, eps))
    assert_uniform(*(beta.cdf((end / 2).sin().square().cpu().numpy()) for end in ends))
    if kappa * eps < 1:  # Otherwise rounding hides the tangent.
        assert_tangents(x, loc)
    assert_unit(x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("kappa", [0.0, 0.3, 2.5, 40.0, 1e4, 1e8])
@pytest.mark.parametrize("dim", [2, 3, 4, 9, 200, 20000])
@pytest.mark.interpreted(dim=[4], kappa=[2.5])
def test_an_angle_keeps_its_quantile(dim, kappa, dtype, backend):
    """tan^2(theta / 2) is the odds of a Beta(a, a + k) variate, whose CDF mpmath differentiates."""
    a, b = mp.mpf(dim - 1) / 2, mp.mpf(dim - 1) / 2 + kappa
    masses = [1e-9, 1e-3, 0.3, 0.45, 0.6, 0.75, 0.99, 1 - 1e-6]
    odds, exact = stats.betaprime.ppf(masses, float(a), float(b)), []
    with mp.workdps(25):
        mean, width = mp.psi(0, a + b) - mp.psi(0, b), mp.sqrt(1 / a + 1 / b)
        for value, mass in zip(odds, masses, strict=True):
            start, side = mp.log(value), -1 if mass < 0.5 else 1

            def flux(u, start=start):
                rise = mp.log1p(mp.exp(u)) - mp.log1p(mp.exp(start))
                return (mp.log1p(mp.exp(u)) - mean) * mp.exp(a * (u - start) - (a + b) * rise)

            ends = [start + side * width * n for n in (0, 1, 3, 9, 50)]
            exact.append(float(-mp.quad(flux, ends, method="gauss-legendre", maxdegree=4) / 2))
    k, t = torch.tensor(kappa, dtype=torch.float64), torch.tensor(odds).sqrt()
    tolerance = 1e-9 if dtype == torch.float64 else 1e-6
    slope = AngleDerivative.apply(k, t, "power", dim, dtype)
    assert_close(slope, torch.tensor(exact, dtype=torch.float64), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.3), (5, 6.0)])
@pytest.mark.interpreted(dim=[5])
def test_averaged_gradients_of_samples(dim, kappa, backend):
    linear, matrix = truth.directions(dim), torch.randn(dim, dim, dtype=torch.float64)

    def build(p):
        return tv.PowerSpherical(truth.normalized(p[..., 1:]), p[..., 0])

    def expectation(p):
        mean = build(p).mean
        return mean @ linear + (matrix * (build(p).covariance_matrix + mean.outer(mean))).sum()

    point = torch.cat([torch.tensor([kappa]).double(), truth.directions(dim)])
    rows = copies(point)
    x = build(rows).rsample()
    values = x @ linear + (x @ matrix * x).sum(-1)
    values.sum().backward()
    assert_unbiased(values.detach(), expectation(point))
    assert_unbiased(rows.grad, differences(expectation, point))
