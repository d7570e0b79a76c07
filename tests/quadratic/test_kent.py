"""Kent's distribution from uniform to a fiftieth of an arcsecond, on every back end."""

import functools
import itertools
import math

import mpmath as mp
import pytest
import torch
from matrices import rotation
from numpy.polynomial.legendre import leggauss
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._quadratic import kent, kent_fit, kent_sample

# Zeros, the ends of each of the formulas' three cases, and the split into two modes.
PAIRS = [
    *[(0, 0), (0, 4), (3, 0), (2, -0.9), (0.7, 1), (4, 2), (40, -60), (1e3, 550), (1e6, 5e5)],
    *[(1e14, 0), (1e14, -3e13), (1e14, 5e13), (1e14, 5e13 + 2e7), (1e14, 1e14), (0, -1e14)],
]


def eye():
    return torch.eye(3, dtype=torch.float64)


def parameters(pairs=PAIRS):
    return [part.requires_grad_() for part in torch.tensor(pairs, dtype=torch.float64).T.clone()]


def versine_rule(k, b):
    """Nodes and weights in 1 - x_1, on panels that halve towards the mode and the pole."""
    mode = max(0, 1 - k / (2 * b)) if b else 0
    width = 1 / (1 + max(0, k - 2 * b) + mp.sqrt(b))
    ends = {mode + n * width for n in (0, 1, 2, 4, 8, 16, 32, 64, -1, -2, -4, -8)}
    if mode < 8 * width:
        ends |= {width / 3**n for n in range(int(mp.log(1 + b * width, 3)) + 2)}
    ends = sorted({min(max(end, 0), 2) for end in ends})
    for low, high in itertools.pairwise(ends):
        for node, weight in zip(*leggauss(14), strict=True):
            yield low + (high - low) * (mp.mpf(node) + 1) / 2, (high - low) * weight / 2


@functools.cache
@mp.workdps(90)
def exact(k, b):
    """From the cumulants of (x_1, x_2^2 - x_3^2), by quadrature with Bessel functions."""
    theta, sums = (mp.mpf(k), mp.mpf(b)), {}
    for w, weight in versine_rule(theta[0], abs(theta[1])):
        s = w * (2 - w)
        a = theta[1] * s + mp.mpf(10) ** -20
        i0, i1 = mp.besseli(0, a), mp.besseli(1, a)
        i2 = i0 - 2 * i1 / a
        circle = i0, i1, (i0 + i2) / 2, i1 - i2 / a  # I0 and its derivatives
        weight *= mp.exp(theta[0] * (1 - w)) / 2
        for i, j in itertools.product(range(4), repeat=2):
            if i + j < 4:
                sums[i, j] = sums.get((i, j), 0) + weight * (1 - w) ** i * s**j * circle[j]
    m = lambda *axes: sums[axes.count(0), axes.count(1)] / sums[0, 0]
    two = lambda i, j: m(i, j) - m(i) * m(j)
    three = lambda i, j, n: m(i, j, n) - m(i) * two(j, n) - m(j) * two(i, n) - m(n) * m(i, j)
    log, axes = mp.log(sums[0, 0]), (0, 1)
    bend = lambda i, j: two(i, j) + sum(theta[n] * three(i, j, n) for n in axes)
    values = {
        "log_partition": [log],
        "kl": [theta[0] * m(0) + theta[1] * m(1) - log],
        "mean": [m(0)],
        "major": [(1 - m(0, 0) + m(1)) / 2],
        "minor": [(1 - m(0, 0) - m(1)) / 2],
        "variance": [two(0, 0)],
        "log_prob": [theta[0] - log],
        "log_prob'": [1 - m(0), -m(1)],
        "mean'": [two(0, n) for n in axes],
        "kl'": [sum(theta[i] * two(i, n) for i in axes) for n in axes],
        "kl''": [bend(0, 0), bend(0, 1), bend(1, 1)],
        "variance'": [three(0, 0, n) for n in axes],
        "log_prob'''": [-three(0, 1, n) for n in axes],
    }
    return {name: [*map(float, value)] for name, value in values.items()}


@pytest.mark.on_device
def test_values_and_derivatives(backend):
    k, b = pair = parameters()
    law = tv.Kent(eye(), k, b)
    slopes = lambda value: torch.stack(grad(value.sum(), pair, create_graph=True), -1)
    log_prob = law.log_prob_wrt_uniform(eye()[0])
    kl = math.log(4 * math.pi) - law.entropy()
    variance, kl_slopes = law.variance, slopes(kl)
    # Each has a relative error, and an absolute one of 1e-13 over a power of the parameters' size.
    found = {
        "log_partition": (law.log_partition, 1e-12, 0),
        "kl": (kl, 1e-12, 0),
        "mean": (law.mean[:, 0], 1e-12, 0),
        "major": (variance[:, 1], 1e-12, 1),
        "minor": (variance[:, 2], 1e-12, 1),
        "variance": (variance[:, 0], 1e-9, 2),
        "log_prob": (log_prob, 1e-9, 0),
        "log_prob'": (slopes(log_prob), 1e-9, 1),
        "mean'": (slopes(law.mean[:, 0]), 1e-9, 2),
        "kl'": (kl_slopes, 1e-9, 1),
        "kl''": (torch.cat([slopes(kl_slopes[:, 0]), slopes(kl_slopes[:, 1])[:, 1:]], -1), 1e-9, 1),
        "variance'": (slopes(variance[:, 0]), 1e-7, 3),
        "log_prob'''": (slopes(slopes(slopes(log_prob)[:, 0])[:, 1]), 1e-7, 3),
    }
    size = (1 + k + b.abs()).detach()
    for name, (values, relative, power) in found.items():
        right = values.new_tensor([exact(*pair)[name] for pair in PAIRS])
        errors = (values.view_as(right) - right).abs().amax(-1)
        allowed = relative * right.abs().amax(-1) + 1e-13 / size**power
        assert (errors <= allowed).all(), (name, errors / allowed)


@pytest.mark.on_device
def test_the_fused_gradients_of_frames_and_points(backend):
    """Neither is quite of unit length, which the gradient has to allow for."""
    frame = (rotation(3) + 0.2 * torch.randn(4, 3, 3)).requires_grad_()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    given = frame, x, *parameters([(0.5, 0.3), (9, -2), (3, 4), (3, -4)])

    def parts(frame, x, k, b):
        law = tv.Kent(frame, k, b, validate_args=False)
        return law.log_prob(x) + (law.mode * x).sum(-1)

    assert gradcheck(parts, given, fast_mode=True)
    if backend != "triton":
        assert gradgradcheck(parts, given, fast_mode=True)
    fused, plain = (grad(parts(*given).sum(), given, create_graph=flag) for flag in (False, True))
    assert_close(fused, plain, rtol=1e-12, atol=1e-13)


def largest_errors(pairs, count):
    """Of the means of x_1, of the squared deviations and of their gradients, in standard errors."""
    pair = parameters(pairs)
    copies = [part.detach().expand(count, -1).clone().requires_grad_() for part in pair]
    law, x = tv.Kent(eye(), *pair), tv.Kent(eye(), *copies).rsample()
    offsets = x - law.mean.detach()
    # Near the pole, x_1 itself has too few digits.
    versine = (x - eye()[0]).square().sum(-1) / 2
    is_polar = law.mean[:, 0] > 0.999
    variance = law.variance
    checks = [(offsets[..., n], 0 * variance[:, 0]) for n in (1, 2)]
    checks += [(offsets[..., n] ** 2, variance[:, n]) for n in (1, 2)]
    checks += [(versine.where(is_polar, 1 - x[..., 0]), 1 - law.mean[:, 0])]
    floor = 1e-8 / (1 + pair[0] + pair[1].abs()) ** 2  # A gradient may be the same for all.

    def score(drawn, right, floor):
        error = drawn.std(0) / count**0.5 + floor
        return ((drawn.mean(0) - right).abs() / error).max().item()

    means, slopes = [], []
    for values, target in checks:
        means.append(score(values, target, 1e-16))
        drawn = grad(values.sum(), copies, retain_graph=True)
        for one, right in zip(drawn, grad(target.sum(), pair, retain_graph=True), strict=True):
            slopes.append(score(one, right, floor + 1e-8 * right.abs()))
    return max(means), max(slopes)


@pytest.mark.on_device
def test_samples_and_their_gradients(backend):
    pairs = [*PAIRS, (0.3, 0.2), (0.5, 2), (1e3, 500)]
    assert max(largest_errors(pairs, 4000 if backend == "numba" else 500)) < 4.5


@pytest.mark.on_device
@pytest.mark.interpreted
@pytest.mark.slow
def test_each_kernel_agrees_with_plain_torch(backend):
    """Once each, for Triton's interpreter, which would take minutes over the other tests."""
    k, b = (part.detach() for part in parameters())
    frame, size = rotation(3).requires_grad_(), (1 + k + b.abs())[:, None]
    local = tv.Kent(eye(), k, b).sample((64,))
    x = local[0] @ frame.detach().T
    start = torch.cat([eye().flatten(), eye().new_tensor([5, 1])])
    moments = torch.cat([0.8 * x[0], 0.12 * eye().flatten()])

    def results():
        law = tv.Kent(frame, k, b)
        values = law.log_prob(x), law.mode
        return (
            values,
            [grad(value[:7].sum(), frame) for value in values],
            kent.terms(k, b, "mean x3x3", 2) * size[..., None, None],
            kent_sample.Velocity.apply(k, b, local[0]) * size,
            kent_fit.newton_step(start, moments, eye()[0, 0]),
        )

    found = results()
    with tv.use_backend("portable"):
        assert_close(found, results(), rtol=1e-6, atol=1e-7)
        law = tv.Kent(eye(), k, b)
        errors = (law.log_prob(local) + law.entropy()).flatten()
    assert errors.mean().abs() < 4 * errors.std() / len(errors) ** 0.5


def test_a_planted_bias_is_caught(monkeypatch):
    right = kent_sample.along_parameters
    monkeypatch.setattr(kent_sample, "along_parameters", lambda *args: 1.15 * right(*args))
    assert largest_errors([(1e14, 3e13)], 4000)[1] > 4.5


@pytest.mark.on_device
def test_the_velocity_carries_the_density(backend):
    """The mean of a function's change along it is the change of its mean, by quadrature."""
    heights, weights = (torch.as_tensor(part).to(eye()) for part in leggauss(28))
    t, angle = torch.cartesian_prod(heights, torch.arange(44).to(heights) * math.pi / 22 + 0.1).T
    x = torch.stack([t, (1 - t * t).sqrt() * angle.cos(), (1 - t * t).sqrt() * angle.sin()], -1)
    areas, v = weights.repeat_interleave(44) * math.pi / 22, eye().new_tensor([0.5, -1, 0.8])
    pair = parameters([(0, 0), (0, 3), (3, 0), (4, 2), (1, -2.5)])
    masses = (areas * (x @ v).exp())[:, None] * tv.Kent(eye(), *pair).log_prob(x[:, None]).exp()
    velocity = kent_sample.Velocity.apply(*(part.detach() for part in pair), x[:, None])
    expected = torch.stack(grad(masses.sum(), pair), -1)
    assert_close(
        (masses[..., None] * (velocity.unflatten(-1, (2, 3)) @ v)).sum(0),
        expected,
        rtol=0,
        atol=1e-9,
    )
    on_axes = kent_sample.Velocity.apply(*parameters(), torch.cat([eye(), -eye()])[:, None])
    assert on_axes.isfinite().all()


def test_a_device_that_cannot_retry_draws_from_the_same_law(monkeypatch):
    monkeypatch.setattr(kent_sample, "has_values", lambda _: False)
    with tv.use_backend("portable"):
        assert largest_errors([(0.3, 0.2), (2, -1e14), (1e14, 3e13)], 500)[0] < 4.5


@tv.use_backend("portable")
def test_tight_divergences_are_those_of_gaussians():
    def gaussian(law, precisions):
        axes = law.frame[1:, 1:] if isinstance(law, tv.Kent) else eye()[1:, 1:]
        precision = axes * eye().new_tensor(precisions) @ axes.T
        return torch.distributions.MultivariateNormal(law.mode[1:], precision_matrix=precision)

    def frame(*turn):
        return torch.linalg.cross(eye(), eye().new_tensor(turn).expand(3, 3)).matrix_exp()

    p, q = tv.Kent(eye(), 1e14, 3e13), tv.Kent(frame(0.7, 1e-7, -2e-7), 4e13, -1e13)
    fisher = tv.VonMisesFisher(frame(0, 3e-7, 1e-7)[:, 0], 5e13)
    laws = (p, [4e13, 16e13]), (q, [6e13, 2e13]), (fisher, [5e13, 5e13])
    for one, other in itertools.permutations(laws, 2):
        expected = kl_divergence(gaussian(*one), gaussian(*other))
        assert_close(kl_divergence(one[0], other[0]), expected, rtol=1e-8, atol=0)


@pytest.mark.parametrize("size", [0.0, 0.4, 3.0])
@tv.use_backend("portable")
def test_divergences_to_and_from_von_mises_fisher(size):
    """The first has a closed form in the mean, and the second in the scatter."""
    natural = (size * rotation(3)[0]).requires_grad_()
    given = natural, rotation(3).requires_grad_(), *parameters([(0.1, 0), (5, 1), (2, -3)])

    def both(natural, frame, k, b):
        p, q = tv.VonMisesFisher.from_natural(natural), tv.Kent(frame, k, b)
        return kl_divergence(q, p), kl_divergence(p, q)

    _, frame, k, b = given
    p, q = tv.VonMisesFisher.from_natural(natural), tv.Kent(frame, k, b)
    scatter = (frame.T @ (p.covariance_matrix + p.mean[:, None] * p.mean) @ frame).diagonal()
    exponent = k * (p.mean @ frame[:, 0]) + b * (scatter[1] - scatter[2])
    crossed = q.mean @ natural - p.log_partition, exponent - q.log_partition
    expected = [
        math.log(4 * math.pi) - law.entropy() - c for law, c in zip((q, p), crossed, strict=True)
    ]
    assert_close(both(*given), expected, rtol=1e-12, atol=1e-13)
    assert gradcheck(both, given, fast_mode=True) and gradgradcheck(both, given, fast_mode=True)


@pytest.mark.on_device
def test_a_row_past_the_range_is_nan_without_validation(backend):
    k, b = parameters([(3, 1), (2e14, 1), (1, -1e308)])
    frame = eye().requires_grad_()
    law = tv.Kent(frame, k, b, validate_args=False)
    parts = law.log_prob(eye()[1]), law.entropy(), law.rsample(), law.mean, law.variance
    parts += law.log_partition, kl_divergence(law, law[0]), kl_divergence(law[0], law)
    assert all(part[0].isfinite().all() and part[1:].isnan().all() for part in parts)
    gradients = grad(sum(part[0].sum() for part in parts), (frame, k, b))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.on_device
def test_a_fit_is_a_maximum_at_every_scale(backend):
    k, b = (part.detach() / 4 for part in parameters())
    true = tv.Kent(tv.StiefelUniform(3, 3, dtype=torch.float64).sample(k.shape), k, b)
    with tv.use_backend("portable"):
        x = true.sample((300,))
    fitted = tv.Kent.fit(x)
    assert_close(fitted.frame.det(), torch.ones_like(k))
    assert (2 * len(x) * kl_divergence(true, fitted) < 25).all()  # chi-squared, of 5 degrees
    assert (fitted.log_prob(x).mean(0) > true.log_prob(x).mean(0)).all()
    # At a maximum in k and b, the mean log-density is minus the entropy, and the score vanishes.
    assert_close(fitted.log_prob(x).mean(0), -fitted.entropy(), rtol=0, atol=1e-7)
    given = [
        p.expand(len(x), *p.shape).clone().requires_grad_()
        for p in (fitted.frame, fitted.concentration)
    ]
    for scores in grad(tv.Kent(*given, fitted.ovalness).log_prob(x).sum(), given):
        scores = scores.view(len(x), len(k), -1)
        assert (scores.mean(0).norm(dim=-1) < 1e-6 * scores.std(0).norm(dim=-1)).all()


def test_a_member_without_an_estimate_is_nan_without_validation():
    x = tv.Kent(rotation(3), 8.0, 3.0).sample((20, 5))
    weights = torch.ones(20, 5)
    weights[:, 1], weights[1:, 2], weights[2:, 3], x[7, 4] = 0, 0, 0, math.nan
    fitted = tv.Kent.fit(x, weights, validate_args=False)
    assert_close(fitted[0].log_prob(x[:, 0]), tv.Kent.fit(x[:, 0]).log_prob(x[:, 0]))
    assert all(p[1:].isnan().all() for p in (fitted.frame, fitted.concentration, fitted.ovalness))
    assert tv.Kent.fit(x[:, :0]).batch_shape == (0,)
    assert tv.Kent.fit(x[:0], validate_args=False).concentration.isnan().all()
