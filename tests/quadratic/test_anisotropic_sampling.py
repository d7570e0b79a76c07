"""Bingham, Kent and rotation samples and their gradients, against exact expectations.

With a statistic T, the exact mean of <A, T> is known, and that of <A, T>^2 follows from its
derivative along A. So the checks cover quadratic and quartic functions of a unit vector.
"""

import numpy as np
import pytest
import scipy.special
import torch
from matrices import Frames, Rotations, rotation, symmetric, turned
from torch.distributions import kl_divergence, transform_to
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._core.numerics import seeded_generator
from torch_vmf._exponential import Cumulants
from torch_vmf._quadratic import bingham_sample
from torch_vmf._quadratic import bingham_sample as velocity
from torch_vmf._quadratic import contour as formulas
from torch_vmf._quadratic.contour import tail_moments

GROUPS, LIMIT = 50, 5.0  # Each group of samples has its own copy of the parameter.
EYE = torch.eye(3, dtype=torch.float64)
FAMILIES = {
    "axes": (tv.Bingham, lambda x: x[..., None] * x[..., None, :]),
    "rotations": (Rotations, lambda x: x),
}


def largest_errors(family, parameter, count=60):
    """Of the two functions' means, and of their gradients, in standard errors."""
    build, statistic = FAMILIES[family]
    parameter = parameter.clone().requires_grad_()
    own = Cumulants(parameter, family)
    weights = torch.randn_like(own.natural)
    first = (weights * own.mean()).sum()
    centre = first.item()
    exact = first, (weights * own.covariance(weights)).sum() + (first - centre) ** 2

    copies = parameter.detach().expand(GROUPS, *parameter.shape).clone().requires_grad_()
    values = (weights * statistic(build(copies).rsample((count,)))).sum((-2, -1))
    errors = [], []
    for estimate, target in zip((values, (values - centre) ** 2), exact, strict=True):
        gradients = (
            torch.autograd.grad(value, leaf, retain_graph=True)[0]
            for value, leaf in ((estimate.mean(0).sum(), copies), (target, parameter))
        )
        for found, error in zip(
            errors, (estimate.mean(0) - target, torch.sub(*gradients)), strict=True
        ):
            found.append((error.mean(0).abs() / error.std(0) * GROUPS**0.5).max().item())
    return max(errors[0]), max(errors[1])


@pytest.mark.parametrize(
    "values",
    [
        (3, 0),
        (0, 0, 0),
        (2, 2, -3),
        (5, 0, 0, 0),
        (0, -1, -2, -5),
        (0, -30, -1e3, -1e6),
        (0, 0, -1e6),
        (0, 0, -1, -1, -3, -3, -9, -9, -30, -300),
    ],
)
def test_bingham(values, backend):
    assert max(largest_errors("axes", symmetric(values))) < LIMIT


@pytest.mark.parametrize("values", [(0, 0, 0), (2, 2, 2), (3, 2, -1), (9, 9, -9), (1e6, 1e4, 3)])
def test_rotations(values):
    assert max(largest_errors("rotations", turned(3, values))) < LIMIT


@pytest.mark.parametrize(
    ("module", "name", "family", "parameter"),
    [
        (bingham_sample, "along_depths", "axes", 3 * EYE[0].diag()),
        (bingham_sample, "turning_rates", "axes", 0 * EYE),
    ],
)
def test_a_planted_bias_in_the_gradient_is_caught(module, name, family, parameter, monkeypatch):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: 1.3 * right(*args))
    with tv.use_backend("portable"):
        assert largest_errors(family, parameter, count=200)[1] > LIMIT


@pytest.mark.parametrize(
    "build",
    [
        lambda s: tv.Bingham(-s * torch.linspace(0, 1, 100, dtype=torch.float64).diag() * 300),
        lambda s: tv.Bingham(s * EYE.new_tensor([1, 0, -4]).diag()),
        *(lambda s, b=b: tv.Kent(EYE, 6 * s, b * s) for b in (1, 3, 5, 7)),
    ],
)
def test_the_mean_log_density_closely(build):
    law = build(1.0)
    count = 1500 if law.dim > 3 else 30000
    for drawn, is_right in ((law, True), (build(1.1), False)):
        errors = law.log_prob(drawn.sample((count,))) + law.entropy()
        assert (errors.mean().abs() / errors.std() * count**0.5 < 4) == is_right


def test_the_gradient_in_a_kent_frame():
    raw = rotation(3).expand(GROUPS, 3, 3).clone().requires_grad_()
    law = tv.Kent(transform_to(Frames.support)(raw), 5.0, 2.0)
    x = law.rsample((100,))
    exact = law.mean[:, 0] + law.covariance_matrix[:, 1, 2] + law.mean[:, 1] * law.mean[:, 2]
    (errors,) = torch.autograd.grad(
        ((x[..., 0] + x[..., 1] * x[..., 2]).mean(0) - exact).sum(), raw
    )
    assert (errors.mean(0).abs() < LIMIT * errors.std(0) / GROUPS**0.5).all()


@pytest.mark.parametrize(
    "law", [tv.Bingham, Rotations, lambda matrix: tv.Kent(EYE, *matrix[1, :2])]
)
def test_a_second_derivative_of_samples_raises(law):
    scale = EYE.new_tensor(2.0).requires_grad_()
    x = law(scale * EYE.cumsum(0)).rsample()
    (gradient,) = torch.autograd.grad(x.sum(), scale, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.backward()


def test_velocities_are_finite_on_the_axes(backend):
    x = torch.cat([EYE, -EYE])
    assert velocity.along_depths(EYE.new_tensor([0, 0, 3]).expand(6, 3), x).isfinite().all()


def test_the_tail_of_a_complex_gaussian():
    real, imag, x = 10 ** (5 * torch.rand(3, 300, dtype=torch.float64) - 3)
    real = (
        torch.minimum(real, imag).neg().where(x < 1, real)
    )  # The contour leans less than 45 degrees.
    root = torch.complex(real, imag).sqrt()
    expected = torch.from_numpy(scipy.special.erfcx((x * root).numpy())) * np.pi**0.5 / (2 * root)
    actual = torch.complex(*formulas.tail_integral(real, imag, x, formulas.WEIDEMAN))
    assert_close(actual, expected, rtol=1e-12, atol=0)


def test_a_generator_depends_on_the_whole_seed():
    """Torch's own `manual_seed` gives these three seeds one stream."""
    seeds = 5, 5 + 2**32, 5 + 2**62
    firsts = {torch.rand((), generator=seeded_generator(torch.tensor(s))).item() for s in seeds}
    assert len(firsts) == 3

    twister = np.random.MT19937()
    key = np.random.PCG64(5).random_raw(624) >> np.uint64(32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    drawn = torch.randint(2**16, (1000,), generator=seeded_generator(torch.tensor(5)))
    assert drawn.tolist() == (twister.random_raw(1000) % 2**16).tolist()


@pytest.mark.parametrize("law", [Frames(EYE), Rotations(EYE), tv.Bingham(EYE), tv.Kent(EYE, 1, 1)])
@pytest.mark.slow
def test_seeds_with_the_same_low_bits_give_different_samples(law, monkeypatch):
    seeds = iter([7, 7 + 2**32, 7])
    monkeypatch.setattr("torch_vmf._exponential.new_seed", lambda *_: torch.tensor(next(seeds)))
    first, second, again = law.sample(), law.sample(), law.sample()
    assert torch.equal(first, again) and not torch.equal(first, second)


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (5, 3), (14, 12)])
def test_uniform_frames(rows, columns):
    law, count = tv.StiefelUniform(rows, columns, dtype=torch.float64), 2000
    x = law.sample((count,))
    assert (x.mT @ x - torch.eye(columns)).abs().max() < 1e-14
    # A bare QR decomposition, the usual mistake, has a biased diagonal.
    biased = torch.linalg.qr(torch.randn_like(x)).Q
    error = lambda x: (x.mean(0) / law.stddev * count**0.5).abs().max()
    assert error(x) < 4.5 < error(biased)
    assert_close(x.square().mean(0), law.variance, rtol=0.15, atol=0)
    if columns <= 10:
        zero = Frames(0 * x[0])
        assert_close(law.log_prob(x), zero.log_prob(x))
        assert kl_divergence(law, zero) == kl_divergence(zero, law) == 0


def test_the_projection_onto_many_columns_has_a_gradient():
    raw = torch.randn(150, 100, dtype=torch.float64, requires_grad=True)
    u, _, vh = torch.linalg.svd(raw, full_matrices=False)
    cotangent, projected = torch.randn_like(raw), transform_to(tv.StiefelUniform.support)(raw)
    assert_close(*(torch.autograd.grad(x, raw, cotangent) for x in (projected, u @ vh)))


@pytest.mark.parametrize("scale", [0, 300, 1e7])
def test_the_kernel_of_the_tails_at_its_largest_size(scale):
    depths = scale * torch.rand(3, formulas.MOST_TAIL_SIZE, dtype=torch.float64).sort().values
    args = depths - depths[:, :1], EYE.new_tensor([1e-3, 0.1, 2])
    with tv.use_backend("portable"):
        expected = tail_moments(*args)
    assert_close(tail_moments(*args), expected, rtol=1e-10, atol=1e-13)
