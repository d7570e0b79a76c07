"""The angle of `Bingham`, `Kent` and `MatrixFisherSO3`."""

import io
import math

import mpmath as mp
import numpy as np
import pytest
import torch
import truth
from checks import assert_uniform
from scipy import integrate, special
from torch.autograd import gradcheck
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.on_device


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def turn(dim, seed):
    """A rotation that is no permutation."""
    entries = (seed + torch.arange(dim * dim, dtype=torch.float64)).square().sin().view(dim, dim)
    return (entries - entries.T).matrix_exp()


def build(name, parameters, **options):
    """From a diagonal, or from Kent's two numbers, along the last axis."""
    parameters = double(parameters)
    if name == "Kent":
        return tv.Kent(turn(3, 0), *parameters.unbind(-1), **options)
    dim = parameters.shape[-1]
    matrix = turn(dim, 0) @ parameters.diag_embed() @ turn(dim, name != "Bingham").T
    return getattr(tv, name)(matrix, **options)


def assert_relative(actual, exact, tolerance):
    assert_close(actual, double(exact), rtol=tolerance, atol=0)


ORDINARY = [
    ("MatrixFisherSO3", [5, 2, -1]),
    ("Kent", [10, 4]),
    ("Kent", [5, -20]),
    ("Bingham", [1, -3]),
    ("Bingham", [0, -4, -30]),
    ("Bingham", [2, 0, -5, -20]),
]
ONE_OF_EACH = [ORDINARY[n] for n in (0, 2, 4)]

# From SciPy's `quad`, nested over the angle and the azimuth. Bingham's levels are for two caps.
QUANTILES = [
    ("MatrixFisherSO3", [0, 0, 0], 0.95, 3.063012415),
    ("MatrixFisherSO3", [3, 2, -1], 0.95, 2.833519259),
    ("MatrixFisherSO3", [200, 30, 5], 0.95, 0.349512078),
    ("MatrixFisherSO3", [1e8, 1000, -990], 0.95, 0.639338495),
    ("MatrixFisherSO3", [1e8, 1e8, 1e8], 0.999999, 0.0003915664065),
    ("Kent", [10, 4], 0.95, 0.9843449303),
    ("Kent", [1e8, 5e7], 0.95, 0.01763958568),
    ("Kent", [1e6, 503000], 1e-6, 0.0453480859),
    ("Kent", [20, 200], 0.5, 1.52064888),
    ("Bingham", [0, -40, -900], 0.95 / 2, 0.2237329704),
    ("Bingham", [0, 0, -1e8], 0.01 / 2, 0.01570812241),
    ("Bingham", [0, -2, -1e4, -1e8], 0.99 / 2, 1.516847062),
]


@pytest.mark.parametrize(("name", "parameters", "level", "quantile"), QUANTILES)
def test_reference_quantiles(name, parameters, level, quantile, backend):
    # Turning a matrix would round its small eigenvalues.
    given = (torch.eye(3), *double(parameters)) if name == "Kent" else (double(parameters).diag(),)
    angle = getattr(tv, name)(*given).angle
    assert_relative(angle.icdf(level), quantile, 5e-9)
    assert_relative(angle.cdf(quantile), level, 5e-8)


@tv.use_backend("portable")
def test_round_distributions_have_the_angles_of_their_round_twins():
    k, mass = double([0, 0.3, 25, 700, 1e7]), double([1e-250, 1e-9, 0.2, 0.5, 0.97])[:, None]
    pairs = [(tv.Kent(turn(3, 0), k * k, 0.0), tv.VonMisesFisher(turn(3, 0)[0], k * k))]
    for axis in (torch.eye(dim, dtype=torch.float64)[0] for dim in (2, 3, 4)):
        pairs.append((tv.Bingham(k[:, None, None] * axis.diag()), tv.Watson(axis, k)))
    theta = double([0, 1e-200, 1e-6, 0.3, 1.5, math.pi / 2, 2, 3.1415, math.pi])[:, None]
    for oval, twin in pairs:
        found, exact = (
            [a.log_prob(theta), a.log_cdf(theta), a.log_survival(theta), a.entropy()]
            + [x.log() for x in (a.icdf(mass), a.inverse_survival(mass), a.mean, a.variance)]
            for a in (oval.angle, twin.angle)
        )
        assert_close(found, exact, rtol=1e-12, atol=2e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters"), ONE_OF_EACH)
@pytest.mark.interpreted(name=["MatrixFisherSO3"])
def test_back_ends_agree(name, parameters, backend):
    def results():
        rows = double([parameters] * 4).requires_grad_()
        angle, theta = build(name, rows).angle, double([0, 0.2, 3, math.pi])
        values = angle.log_prob(theta), angle.cdf(theta), angle.icdf(theta / math.pi), angle.mean
        return values, torch.autograd.grad(torch.stack(values).exp().sum(), rows)

    found = results()
    with tv.use_backend("portable"):
        assert_close(found, results(), rtol=1e-10, atol=1e-11)


def test_uniform_rotations():
    angle = tv.MatrixFisherSO3(torch.zeros(3, 3, dtype=torch.float64)).angle
    for theta in (1e-200, 1e-3, 2.0, math.pi - 1e-6):
        with mp.workdps(500):
            cdf = (theta - mp.sin(theta)) / mp.pi
            exact = [float(mp.log(x)) for x in (cdf, 1 - cdf, (1 - mp.cos(theta)) / mp.pi)]
        found = [angle.log_cdf(theta), angle.log_survival(theta), angle.log_prob(theta)]
        assert_close(torch.stack(found), double(exact), rtol=0, atol=1e-9)
    assert_relative(angle.mean, math.pi / 2 + 2 / math.pi, 1e-11)
    assert_relative(angle.entropy(), math.log(2 * math.pi) - 1, 1e-10)
    assert angle.icdf(double([0, 1])).tolist() == [0, math.pi]


@pytest.mark.parametrize("ratio", [1, 3, 8])
def test_a_tiny_ellipse_is_a_gaussian_one(ratio):
    """The length of a Gaussian vector has Hoyt's distribution."""
    major, minor = ratio**-2, 1.0  # precisions, in units of 1e14
    angle = build("Kent", [1e14 * (minor + major) / 2, 1e14 * (minor - major) / 4]).angle
    hoyt = lambda r: r / ratio * np.exp(-major * r * r / 2) * special.i0e((1 - major) * r * r / 4)
    for r in (0.1 * ratio, 2 * ratio, 6 * ratio):
        exact = integrate.quad(hoyt, r, r + 10 * ratio, epsabs=0, epsrel=1e-11)[0]
        assert_relative(angle.survival(1e-7 * r), exact, 5e-8)
        assert_relative(angle.inverse_survival(exact), 1e-7 * r, 1e-8)


@pytest.mark.parametrize(("name", "parameters"), ORDINARY)
def test_the_density_integrates_to_the_other_methods(name, parameters):
    angle = build(name, parameters).angle
    steps = torch.linspace(-3, 3, 1201, dtype=torch.float64)
    share = (math.pi * steps.sinh()).sigmoid()

    def up_to(end):
        theta = end * share
        weights = 0.005 * math.pi * steps.cosh() * theta * (1 - share)
        return theta, weights * angle.log_prob(theta).exp()

    theta, masses = (part[share < 1] for part in up_to(math.pi))
    mean = masses @ theta
    assert_relative(masses.sum(), 1, 1e-9)
    assert_relative(angle.cdf(0.7), up_to(0.7)[1].sum(), 1e-9)
    assert_relative(angle.mean, mean, 1e-9)
    assert_relative(angle.variance, masses @ (theta - mean) ** 2, 1e-9)
    assert_close(angle.entropy(), -masses @ angle.log_prob(theta), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("name", "parameters"), ORDINARY)
def test_samples_pass_the_cdf(name, parameters):
    law = build(name, parameters)
    x = law.sample((3000,))
    if name == "MatrixFisherSO3":
        measured = (((x * law.mode).sum((-2, -1)) - 1) / 2).acos()
    else:
        measured = truth.angle_between(x, law.frame[:, 0] if name == "Kent" else law.mode)
    for theta in (measured, law.angle.sample((3000,))):
        assert_uniform(*[law.angle.cdf(theta).cpu().numpy()] * 2)
    with pytest.raises(AssertionError):
        assert_uniform(*[law.angle.cdf(0.85 * measured).cpu().numpy()] * 2)


TIES = [
    ("MatrixFisherSO3", [4, 4, 4]),
    ("MatrixFisherSO3", [4, 2, 0]),
    ("Bingham", [3, 0, 0]),
    ("Bingham", [3, 1, 1, -2]),
    ("Kent", [8, 0]),
    ("Kent", [8, 4]),
]


@pytest.mark.parametrize(("name", "parameters"), ORDINARY + TIES)
def test_derivatives_match_differences(name, parameters):
    law = build(name, parameters)
    start = (
        double(parameters) if name == "Kent" else next(getattr(law, n) for n in law.arg_constraints)
    )

    def results(parameter, value):
        angle = (build(name, parameter) if name == "Kent" else type(law)(parameter)).angle
        at_values = [f(3 * value) for f in (angle.log_prob, angle.cdf, angle.log_survival)]
        moments = torch.stack([angle.mean, angle.variance, angle.entropy()])
        return torch.cat([*at_values, angle.icdf(value), angle.inverse_survival(value), moments])

    args = start.clone().requires_grad_(), double([0.05, 0.4, 0.9]).requires_grad_()
    assert gradcheck(results, args, atol=1e-6, rtol=1e-5, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("k", [1e3, 1e14])
def test_a_tight_quantile_scales_as_the_inverse_root(k):
    scale = double(1.0).requires_grad_()
    quantile = build("Kent", scale * double([k, 0.3 * k])).angle.icdf(0.95)
    assert_relative(torch.autograd.grad(quantile, scale)[0], -quantile / 2, 1e-9 + 10 / k)


@pytest.mark.parametrize(("name", "parameters"), ONE_OF_EACH)
def test_a_draw_keeps_its_quantile(name, parameters):
    parameters = double(parameters).repeat(20, 1).requires_grad_()
    angle = build(name, parameters).angle
    theta = angle.rsample()
    moved = angle.icdf(angle.cdf(theta).detach())
    found, exact = (
        torch.autograd.grad(x.sum(), parameters, retain_graph=True) for x in (theta, moved)
    )
    assert_close(found, exact, rtol=1e-7, atol=1e-10)


def test_derivatives_that_are_unknown_raise():
    for law, diagonal in [(tv.Bingham, [0, 0, -5]), (tv.MatrixFisherSO3, [0, 0, 0])]:
        matrix = double(diagonal).diag().requires_grad_()
        with pytest.raises(NotImplementedError, match="tie for the mode"):
            law(matrix).angle.icdf(0.3).backward()
    k, theta = double(5.0).requires_grad_(), double(0.5).requires_grad_()
    cdf = tv.Kent(turn(3, 0), k, 1.0).angle.cdf(theta)
    for first in torch.autograd.grad(cdf, (k, theta), create_graph=True):
        for second in (k, theta):
            with pytest.raises(NotImplementedError, match="no second derivative"):
                torch.autograd.grad(first, second, retain_graph=True)


@pytest.mark.parametrize(("name", "parameters"), ONE_OF_EACH)
def test_bad_rows_are_nan_and_leave_the_others_alone(name, parameters):
    def results(rows):
        angle = build(name, rows, validate_args=False).angle
        ends = [f(x) for f in (angle.icdf, angle.cdf) for x in (0.0, 0.3)]
        return torch.stack(
            [*ends, angle.log_prob(1.0), angle.mean, angle.entropy()]
        ), angle.rsample()

    good = double([parameters]).requires_grad_()
    found, draws = results(good + double([[0], [math.nan], [math.inf]]))
    alone = results(good)[0]
    assert found[:, 1:].isnan().all() and draws.isnan().tolist() == [False, True, True]
    assert torch.autograd.grad(draws[0], good, retain_graph=True)[0].isfinite().all()
    assert_close(*((x[:, 0], torch.autograd.grad(x[:, 0].sum(), good)) for x in (found, alone)))


@pytest.mark.parametrize(("name", "parameters"), ONE_OF_EACH)
def test_batches_copies_and_dtypes(name, parameters):
    rows, level = double(parameters) * double([[1], [3]]), double([[0.1], [0.4], [0.8]])
    angle = build(name, rows).angle
    exact = angle.icdf(level)
    torch.save(angle.expand((4, 3, 2)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_close(loaded[0, :, 1].icdf(level[:, 0]), exact[:, 1])
    assert loaded.sample((5,)).shape == (5, 4, 3, 2) and loaded.mean.shape == (4, 3, 2)
    assert_close(torch.vmap(lambda row: build(name, row).angle.icdf(level[:, 0]))(rows), exact.T)
    assert angle[:0].icdf(level).shape == (3, 0) and angle[:0].entropy().shape == (0,)
    half = angle.to(torch.bfloat16)
    assert half.sample().dtype == half.mean.dtype == torch.bfloat16
    assert_close(half.icdf(0.4), exact[1].float(), rtol=0.05, atol=0)


@pytest.mark.parametrize(("name", "parameters"), ONE_OF_EACH)
def test_parameters_past_the_range(name, parameters):
    huge = 1e20 * double(parameters)
    assert build(name, huge, validate_args=False).angle.icdf(0.3).isnan()
    with pytest.raises(ValueError, match=r"1e\+"):
        build(name, huge).angle.icdf(0.3)


def test_kent_s_angle_has_the_range_of_its_law():
    with pytest.raises(ValueError, match=r"above the limit of 1e\+14"):
        tv.Kent(torch.eye(3), 5e14, 0.0).angle.icdf(0.3)
    assert tv.Kent(torch.eye(3), 5e14, 0.0, validate_args=False).angle.icdf(0.3).isnan()


def test_a_large_bingham_has_none():
    with pytest.raises(ValueError, match="up to dimension 4, but this one has dimension 5"):
        _ = tv.Bingham(torch.eye(5)).angle
    assert not hasattr(tv.Bingham(torch.eye(5)), "angle")
