"""Normalisers, moments and their derivatives, against tables, closed forms and each other."""

import csv
import math
from pathlib import Path

import mpmath as mp
import pytest
import torch
import truth
from matrices import Frames, Rotations, diagonal, rotation, turned
from torch.autograd import gradcheck
from torch.distributions import kl_divergence
from torch.nn.functional import pad
from torch.testing import assert_close

import torch_vmf as tv


def table(law, name):
    with (Path(__file__).parents[1] / "reference" / name).open() as file:
        for row in csv.DictReader(file):
            rows, values, (log,), means = ([*map(float, cell.split())] for cell in row.values())
            label = f"{name} {row['rows']} {values[:4]}"
            yield pytest.param(law, int(rows[0]), values, log, means, id=label)


def log_partition(law):
    mode = law.mode.detach()
    return (law.natural * mode).sum((-2, -1)) - law.log_prob_wrt_uniform(mode)


@pytest.mark.parametrize(
    ("law", "rows", "values", "log", "means"),
    [*table(Frames, "stiefel.csv"), *table(Rotations, "rotation.csv")],
)
def test_reference_tables(law, rows, values, log, means):
    left, right = rotation(rows), rotation(len(values))
    natural, mean = diagonal(rows, values), diagonal(rows, means)
    plain, rotated = law(natural), law(left @ natural @ right)
    assert_close(plain.mean, mean, rtol=1e-9, atol=1e-15)
    assert_close(left.T @ rotated.mean @ right.T, mean, rtol=1e-9, atol=1e-13 * max(means) + 1e-15)
    kl = sum(s * m for s, m in zip(values, means, strict=True)) - log
    for one in (plain, rotated):
        for found in (log_partition(one), one.log_partition):
            assert found.item() == pytest.approx(log, rel=1e-9, abs=1e-15)
        divergence = kl_divergence(one, law(0 * natural)).item()
        assert divergence == pytest.approx(kl, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("rows", [2, 3, 40, 5000])
def test_one_column_is_von_mises_fisher(rows):
    k = torch.tensor([0, 1e-4, 1, 127, 129, 3e3, 1e6], dtype=torch.float64)
    natural, x = k[:, None] * truth.directions(7, rows), truth.directions(7, rows)

    def parts(build, x):
        law = build(natural)
        kl = kl_divergence(law, build(natural.flip(0)))
        return law.log_prob(x), law.log_prob_wrt_uniform(x), law.entropy(), law.mean.view(7, -1), kl

    actual = parts(lambda natural: Frames(natural[..., None]), x[..., None])
    assert_close(actual, parts(tv.VonMisesFisher.from_natural, x), rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("values", [(1e6, 1e6), (1e6, 1e-3), (1e6, 3), (90, 60), (1e8, 1e7)])
def test_two_by_two_frames_have_a_closed_form(values):
    def exact(a, b):
        return mp.log((mp.besseli(0, a + b) + mp.besseli(0, a - b)) / 2)

    law, point = Frames(diagonal(2, values)), [*map(mp.mpf, values)]
    means = [float(mp.diff(exact, point, order)) for order in ((1, 0), (0, 1))]
    assert log_partition(law).item() == pytest.approx(float(exact(*point)), rel=1e-13)
    assert_close(law.mean, diagonal(2, means), rtol=1e-9, atol=0)


@pytest.mark.parametrize(("rows", "spread"), [(10, 0), (14, 0.7)])
def test_ten_tight_columns_are_nearly_gaussian(rows, spread):
    """This also fixes the measure: the Gaussian's coordinates are angles."""
    s = 1e6 * (1 - spread * torch.rand(10, dtype=torch.float64))
    i, j = torch.triu_indices(10, 10, 1)
    precisions = torch.cat([s[i] + s[j], s.repeat(rows - 10)])
    entropy = (2 * math.pi * math.e / precisions).log().sum() / 2
    assert_close(Frames(turned(rows, s)).entropy(), entropy, rtol=0, atol=1e-3)


def test_ten_columns_of_rank_one_in_thousands_of_rows():
    law = Frames(diagonal(3000, [2e4] + [0] * 9))
    assert log_partition(law).item() == pytest.approx(float(truth.log_partition(3000, 2e4)), 1e-12)
    mean = diagonal(3000, [float(truth.ratio_derivatives(3000, 2e4)[0])] + [0] * 9)
    assert_close(law.mean, mean, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("values", [(1e6, 1e6, 1e6), (1e6, 1e3, 1e-3), (1e6, 2, 1), (300, 9, 2)])
def test_square_frames_are_rotations_and_their_negatives(values):
    natural = turned(3, values)
    halves = Rotations(torch.stack([natural, -natural]))
    logs = log_partition(halves)
    assert_close(
        log_partition(Frames(natural)), logs.logsumexp(0) - math.log(2), rtol=1e-12, atol=0
    )
    signed = logs.softmax(0) * torch.tensor([1, -1])
    mean = (signed[:, None, None] * halves.mean).sum(0)
    assert_close(Frames(natural).mean, mean, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "values",
    [
        (0, 0),
        (1e-7, 1e-9),
        (4, 0),
        (4, 4),
        (4, 4 - 1e-4),
        (4, 4 - 1e-3),
        (1e4, 1e4 - 0.5),
        (1e4, 1e-3),
    ],
)
def test_two_algorithms_agree_on_three_derivatives(values):
    """A 3 x 2 frame is a rotation without its last column. The two normalisers share no code."""
    natural, other, direction = turned(3, values), turned(3, [2, 1]), turned(3, [1, 0.5])

    def derivatives(build):
        point = natural.clone().requires_grad_()
        law = build(point)
        for value in (law.entropy(), kl_divergence(law, build(other))):
            (gradient,) = torch.autograd.grad(value, point, create_graph=True)
            yield from (value, gradient, *torch.autograd.grad(gradient, point, direction))

    rotations = derivatives(lambda natural: Rotations(pad(natural, (0, 1))))
    for actual, expected in zip(derivatives(Frames), rotations, strict=True):
        assert_close(actual, expected, rtol=0, atol=1e-6 * expected.abs().max().item() + 1e-14)


@pytest.mark.parametrize(
    ("law", "rows", "values"),
    [
        (Frames, 4, (0, 0)),
        (Frames, 2, (0, 0)),
        (Frames, 2, (3, 3)),
        (Frames, 3, (2, 2, 2)),
        (Frames, 3, (2, 2, 0)),
        (Frames, 5, (3, 0, 0)),
        (Frames, 4, (90, 90, 0)),
        (Rotations, 3, (0, 0, 0)),
        (Rotations, 3, (2, 2, 2)),
        (Rotations, 3, (2, 2, -2)),
        (Rotations, 3, (3, 0, 0)),
    ],
)
def test_gradients_where_the_svd_has_none(law, rows, values):
    natural = turned(rows, values).requires_grad_()
    other = law(torch.randn_like(natural))
    x = other.sample()

    def parts(natural):
        one = law(natural)
        divergences = kl_divergence(one, other), kl_divergence(other, one)
        return torch.stack([one.log_prob(x), one.entropy(), *divergences], -1)

    # One batch holds every shifted point.
    shifts = 1e-4 * torch.eye(natural.numel(), dtype=torch.float64).view(-1, *natural.shape)
    differences = (parts(natural + shifts) - parts(natural - shifts)).T / 2e-4
    jacobian = torch.autograd.functional.jacobian(parts, natural)
    assert_close(jacobian.flatten(1), differences, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("law", [Frames, Rotations])
def test_a_fourth_derivative_raises(law):
    scale = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    value = log_partition(law(scale * turned(3, [3, 2, 1])))
    for _ in range(3):
        (value,) = torch.autograd.grad(value, scale, create_graph=True)
    with pytest.raises(NotImplementedError, match="fourth derivative"):
        torch.autograd.grad(value, scale)


@pytest.mark.parametrize(
    ("law", "rows", "values", "signs"),
    [
        (Frames, 4, (2,), (1,)),
        (Frames, 4, (2, 2), (1, 1)),
        (Frames, 3, (3, 2, -1), (1, 1, -1)),
        (Rotations, 3, (3, 2, -1), (1, 1, 1)),
        (Rotations, 3, (2, 2, 0), (1, 1, 1)),
    ],
)
def test_mode(law, rows, values, signs):
    left, right = rotation(rows), rotation(len(values))
    natural = (left @ diagonal(rows, values) @ right).requires_grad_()
    assert_close(law(natural).mode, left @ diagonal(rows, signs) @ right)
    assert gradcheck(lambda natural: law(natural).mode, natural)


@pytest.mark.parametrize("law", [Frames, Rotations])
def test_low_precision_is_only_rounded(law, dtype):
    natural = turned(3, [70, 40, 15]).to(dtype).requires_grad_()
    wide = natural.detach().double().requires_grad_()
    x = law(natural).sample((5,))
    u, _, vh = torch.linalg.svd(x.double())
    actual, expected = law(natural).log_prob(x), law(wide).log_prob(u @ vh)
    assert_close(actual, expected.to(torch.promote_types(dtype, torch.float32)))
    (actual.sum() + expected.sum()).backward()
    assert_close(natural.grad, wide.grad.to(dtype))
    assert_close(law(natural).entropy(), law(wide).entropy().to(actual.dtype))
    assert law.fit(x).natural.dtype == actual.dtype


@pytest.mark.parametrize("law", [Frames, Rotations])
def test_divergences_are_not_negative(law):
    natural = torch.randn(40, 3, 3, dtype=torch.float64) * torch.logspace(-9, 3, 40)[:, None, None]
    assert (kl_divergence(law(natural), law(natural * (1 + 1e-10))) >= 0).all()
    assert (law(natural).entropy() <= law(0 * natural).entropy() + 1e-14).all()


def test_a_batch_mixes_loose_and_tight_laws():
    natural = torch.stack([turned(5, [s, s / 3, 1]) for s in (0.1, 95, 96, 300, 1e5)])
    alone = torch.stack([Frames(one).mean for one in natural])
    assert_close(Frames(natural).mean, alone, rtol=0, atol=1e-9)
