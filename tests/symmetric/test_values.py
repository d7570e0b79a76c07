"""Densities, moments, entropies and divergences against exact values."""

import math

import mpmath as mp
import pytest
import torch
import truth
from checks import (
    assert_log_prob,
    assert_relative,
)
from torch import Tensor
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = [pytest.mark.on_device, pytest.mark.usefixtures("backend")]


def result_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dim", truth.DIMS)
@pytest.mark.interpreted(dtype=["float64"])
@pytest.mark.interpreted(dim=[3, 768])
def test_reference_table(dim, dtype):
    row, wide = truth.columns(truth.VMF, dim), result_dtype(dtype)
    eps = torch.finfo(wide).eps
    tolerance = 1e-12 if dtype == torch.float64 else 2 * eps
    loc = truth.directions(dim, dtype=dtype)
    kappa = row["kappa"].to(wide).requires_grad_()
    law, area = tv.VonMisesFisher(loc, kappa), float(truth.log_area(dim))

    log_prob, entropy = law.log_prob(loc), law.entropy()
    kl = kl_divergence(law, tv.SphericalUniform(dim))
    assert log_prob.dtype == entropy.dtype == kl.dtype == wide
    assert_log_prob(log_prob, row["log_density_at_mode"], row["kappa"], torch.zeros(()), dim)
    assert ((entropy - row["entropy"]).abs() <= 16 * eps * (1 + entropy.abs() + abs(area))).all()
    assert_relative(kl, row["kl_to_uniform"], tolerance)
    ratio = tv.special.bessel_ratio(dim, kappa)
    assert_relative(ratio, row["bessel_ratio"], tolerance)
    assert_relative(torch.autograd.grad(ratio.sum(), kappa)[0], row["ratio_derivative"], tolerance)
    gap = torch.autograd.grad(log_prob.sum(), kappa)[0]
    assert_relative(gap, row["one_minus_ratio"], tolerance)
    assert_close(law.mean, (row["bessel_ratio"][:, None] * truth.normalized(loc)).to(dtype))


@pytest.mark.parametrize("dim", [2, 3, 19, 49, 1000, 10**6])
@pytest.mark.interpreted(dim=[2, 10**6])
def test_ends_of_the_range(dim):
    kappas = [1e-30, 0.7, 33.0, 1e4] + [1e12] * (dim < 10**6)
    law = tv.VonMisesFisher(truth.directions(dim), torch.tensor(kappas, dtype=torch.float64))
    with mp.workdps(100):
        exact = [
            k * truth.ratio_derivatives(dim, k)[0] - truth.log_partition(dim, k) for k in kappas
        ]
    exact = torch.tensor([float(value) for value in exact], dtype=torch.float64)
    assert_relative(kl_divergence(law, tv.SphericalUniform(dim)), exact, 1e-12)


@pytest.mark.interpreted
def test_concentrations_far_beyond_the_range_stay_right():
    kappa = torch.tensor([1e30, 1e300], dtype=torch.float64)
    loc = truth.directions(5)
    law = tv.VonMisesFisher(loc, kappa)
    assert_close(law.log_prob(loc), 2 * (kappa / (2 * math.pi)).log())  # the Gaussian limit
    assert_close(law.sample(), loc.expand(2, 5))


@pytest.mark.parametrize("pairwise", [False, True])
@pytest.mark.parametrize("dim", [2, 3, 16, 768, 4096])
@pytest.mark.interpreted(dim=[16])
def test_log_prob_at_every_angle(dim, dtype, pairwise, backend):
    row = truth.columns(truth.VMF, dim)
    loc = truth.directions(len(row["kappa"]), dim, dtype=dtype)
    loc[-2] = dim**-0.5  # Equal entries make the rounding errors of a dot product add up.
    law = tv.VonMisesFisher(loc, row["kappa"].to(result_dtype(dtype)))
    angles = [0, 1e-7, 1e-4, 1e-2, 0.3, 0.75, 0.85, 1.5, 3, math.pi]
    x = truth.at_angle(loc, torch.tensor(angles, dtype=torch.float64)[:, None]).to(dtype)
    x = x.reshape(-1, 1, dim) if pairwise else x
    slack = 16 * row["kappa"] * 2.0**-52 if pairwise and backend == "portable" else 0.0
    angle, at_mode = truth.angle_between(x, loc), row["log_density_at_mode"]
    assert_log_prob(law.log_prob(x), at_mode, row["kappa"], angle, dim, slack)
    at_mode = at_mode + float(truth.log_area(dim))
    assert_log_prob(law.log_prob_wrt_uniform(x), at_mode, row["kappa"], angle, dim, slack)


@pytest.mark.parametrize(
    ("x_shape", "loc_shape", "kappa_shape"),
    [
        ((), (4,), ()),
        ((4,), (), (3, 1)),
        ((5, 1), (4,), (4,)),
        ((5,), (4, 1), ()),
        ((2, 5, 1), (2, 1, 4), (4,)),
        ((3, 1, 2, 1), (4, 2, 5), (6, 1, 1, 1, 1)),
        ((3, 1, 2), (3, 4, 2), (1,)),
    ],
)
@pytest.mark.interpreted(kappa_shape=[(6, 1, 1, 1, 1), (1,)])
def test_log_prob_broadcasts_like_the_closed_form(x_shape, loc_shape, kappa_shape):
    x, loc = (truth.directions(*shape, 3).requires_grad_() for shape in (x_shape, loc_shape))
    kappa = (5 * torch.rand(kappa_shape, dtype=torch.float64) + 0.1).requires_grad_()
    exact = kappa * (truth.normalized(x) * truth.normalized(loc)).sum(-1)
    exact = exact + (kappa / (4 * math.pi * kappa.sinh())).log()
    actual, weight = tv.VonMisesFisher(loc, kappa).log_prob(x), torch.randn_like(exact)
    assert_close(actual, exact)
    assert_close(*(torch.autograd.grad(y, (x, loc, kappa), weight) for y in (actual, exact)))


def test_lowered_matmul_precision_changes_nothing(monkeypatch):
    """Only some processors really round, so the products here are made to."""

    def rounding(product):
        def rounded(*args, **kwargs):
            if args[-1].dtype == torch.float32 and torch.get_float32_matmul_precision() == "medium":
                args = *args[:-2], *(factor.bfloat16().float() for factor in args[-2:])
            return product(*args, **kwargs)

        return rounded

    for owner, name in [(torch, "bmm"), (torch, "mv"), (Tensor, "addmm_"), (Tensor, "baddbmm_")]:
        monkeypatch.setattr(owner, name, rounding(getattr(owner, name)))
    law = tv.VonMisesFisher(truth.directions(64, 256, dtype=torch.float32), 300.0)
    x = law.sample()

    def run():
        torch.manual_seed(1)
        runs = tv.VonMisesFisher(x[:2, None], 9.0).expand((2, 100))
        return law.log_prob(x[:, None]), tv.VonMisesFisher(x[0], 9.0).sample((500,)), runs.sample()

    expected = run()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(run(), expected, rtol=1e-6, atol=1e-4 / 2)
    finally:
        torch.set_float32_matmul_precision("highest")


def polar_or_natural(natural, as_natural):
    if as_natural:
        return tv.VonMisesFisher.from_natural(natural)
    kappa = natural.norm()
    return tv.VonMisesFisher(natural / kappa if kappa else truth.directions(len(natural)), kappa)


@pytest.mark.parametrize("as_natural", [False, True])
@pytest.mark.parametrize("kappa", [0.0, 1e-9, 0.6, 7.0, 1e6])
@pytest.mark.parametrize("dim", [2, 3, 70])
def test_moments_and_density(dim, kappa, as_natural):
    natural, x = kappa * truth.directions(dim), truth.directions(4, dim)
    law = polar_or_natural(natural, as_natural)
    mean, second = truth.moments(dim, natural)
    assert_close(law.mean, mean, rtol=1e-12, atol=0)
    assert_close(law.covariance_matrix, second - mean.outer(mean), rtol=1e-12, atol=1e-15)
    assert_close(law.variance, law.covariance_matrix.diagonal(), rtol=0, atol=0)
    exact = x @ natural - float(truth.log_partition(dim, kappa))
    assert_close(law.log_prob_wrt_uniform(x), exact, rtol=1e-12, atol=1e-14)
    assert_close(law.concentration * law.mode, natural)
    assert_close(law.loc, law.mode)


def test_variance_keeps_its_digits_along_the_mode():
    loc = torch.tensor([1.0, 1e-7, 0.0], dtype=torch.float64)
    # At d = 3 and large k the variance is 1/k^2 along the mode and about 1/k across it.
    exact = torch.tensor([1e-24 + 1e-26, 1e-12, 1e-12], dtype=torch.float64)
    assert_relative(tv.VonMisesFisher(loc, 1e12).variance, exact, 1e-11)


@pytest.mark.parametrize("as_natural", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("dim", [2, 3, 768])
def test_kl_between_laws(dim, as_natural):
    for p_k, q_k, angle in [
        (0, 0, 1),
        (0, 4, 1),
        (4, 0, 1),
        (1e-3, 2e-3, 2),
        (0.5, 1e8, 0.1),
        (1e8, 0.5, 0.1),
        (30, 70, 3),
        (1e8, 3e8, 1e-4),
        (1e12, 2e12, 0),
    ]:
        mu = torch.eye(dim, dtype=torch.float64)[0]
        nu = truth.at_angle(mu, torch.tensor(angle, dtype=torch.float64))
        p, q = map(polar_or_natural, (p_k * mu, q_k * nu), as_natural)
        exact = truth.log_partition(dim, q_k) - truth.log_partition(dim, p_k)
        exact += truth.ratio_derivatives(dim, p_k)[0] * (p_k - q_k * mp.cos(angle))
        assert kl_divergence(p, q).item() == pytest.approx(float(exact), rel=1e-11, abs=0)
        assert 0 <= kl_divergence(q, q) < 1e-15
        from_uniform = kl_divergence(tv.SphericalUniform(dim), q).item()
        assert from_uniform == pytest.approx(float(truth.log_partition(dim, q_k)), rel=1e-12, abs=0)


@pytest.mark.parametrize("dim", [2, 3, 19, 768, 10**6])
def test_uniform_law(dim, dtype):
    law, area = tv.SphericalUniform(dim, dtype=dtype), float(truth.log_area(dim))
    exact = torch.tensor(area, dtype=result_dtype(dtype))
    x, eps = law.sample(), torch.finfo(exact.dtype).eps
    assert_close(law.entropy(), exact, rtol=4 * eps, atol=4 * eps)
    assert_close(law.log_prob(x), -exact, rtol=4 * eps, atol=4 * eps)
    assert law.log_prob_wrt_uniform(x) == 0 == kl_divergence(law, law)
    assert_close(law.variance, torch.full((dim,), 1 / dim, dtype=dtype))
    assert not law.mean.any()


def test_a_float32_concentration_is_not_rounded_to_half():
    loc = truth.directions(3, dtype=torch.bfloat16)
    for kappa in (1001.0, torch.tensor(1001.0)):
        peak = tv.VonMisesFisher(loc, kappa).log_prob(loc).item()
        assert peak == pytest.approx(math.log(1001 / (2 * math.pi)), abs=1e-5)


def test_a_float64_concentration_scores_float32_vectors_in_float64():
    loc, x = truth.directions(2, 3, dtype=torch.float32)
    kappa = torch.tensor(7.0, dtype=torch.float64)
    exact = tv.VonMisesFisher(loc.double(), kappa).log_prob(x.double())
    assert_close(tv.VonMisesFisher(loc, kappa).log_prob(x), exact, rtol=1e-14, atol=0)
