"""Samples have the exact law, and `fit` gets the parameter back from them."""

import pytest
import torch
from matrices import Frames, Rotations, diagonal, turned
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torch_vmf._frames import sample
from torch_vmf._frames.partition import partition
from torch_vmf.estimation.natural import FitNatural


def largest_deviation(law, x):
    """Of the mean and of the log-density's mean and variance, in standard errors."""
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    inner = (type(law)(scale * law.natural).mean * law.natural).sum()
    (variance,) = torch.autograd.grad(inner, scale)
    surprise = (x * law.natural).sum((-2, -1))[:, None] - inner.detach()
    errors = torch.cat([(x - law.mean).flatten(1), surprise, surprise**2 - variance], -1)
    return (errors.mean(0).abs() / (errors.std(0) + 1e-300)).max() * len(x) ** 0.5


@pytest.mark.parametrize(
    ("law", "rows", "values", "count"),
    [
        (Frames, 2, (3, 1), 20000),
        (Frames, 3, (0, 0), 20000),
        (Frames, 3, (25, 5, 1), 20000),
        (Frames, 4, (2, 2, 2, 2), 20000),
        (Frames, 4, (1e6, 30, 1e-3), 20000),
        (Frames, 5, (1e4,) * 5, 3000),
        (Frames, 300, (900, 200), 2000),
        (Frames, 7, (9, 8, 7, 6, 5, 4, 3), 3000),
        (Frames, 10, (1e6,) * 10, 300),
        (Frames, 12, (1e4, 1e3, 100, 30, 30, 30, 10, 3, 1e-3, 0), 300),
        (Rotations, 3, (0, 0, 0), 20000),
        (Rotations, 3, (3, 2, -1), 20000),
        (Rotations, 3, (100, 100, -100), 20000),
        (Rotations, 3, (1e6, 0, 0), 20000),
        (Rotations, 3, (1e6, 1e6, 1e6), 20000),
    ],
)
@pytest.mark.slow
def test_samples_have_the_law(law, rows, values, count):
    natural = turned(rows, values)
    x = law(natural).sample((count,))
    assert (x.mT @ x - torch.eye(len(values))).abs().max() < 1e-14
    assert law is Frames or (x.det() - 1).abs().max() < 1e-14
    assert largest_deviation(law(natural), x) < 4.5
    assert largest_deviation(law(1.1 * natural + 0.1), x) > 4.5


@pytest.mark.parametrize(("rows", "values"), [(3, (3, 3, 3)), (4, (6, 5, 4, 1)), (6, (9, 9, 9))])
def test_the_sampler_of_wide_frames_closely(rows, values, monkeypatch):
    """Narrow frames give it many more samples in the same time."""
    law = Frames(turned(rows, values))
    monkeypatch.setattr(sample, "_MOST_WHOLE_COLUMNS", 1)
    assert largest_deviation(law, law.sample((30000,))) < 4.5
    is_accepted = sample._is_accepted
    monkeypatch.setattr(sample, "_is_accepted", lambda u, *rest: is_accepted(1.2 * u, *rest))
    assert largest_deviation(law, law.sample((30000,))) > 4.5


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (5, 5), (6, 5), (40, 4)])
def test_bounds_decide_as_the_exact_normaliser_would(rows, columns):
    s = 10 ** (3.5 * torch.rand(200, columns, dtype=torch.float64) - 1)
    t = (s - 3 * torch.rand_like(s)).clamp(min=0)
    exact = partition(rows, t).log - partition(rows, s).log
    assert sample._is_accepted(exact - 1e-7, rows, t, s).all()
    assert not sample._is_accepted(exact + 1e-7, rows, t, s).any()


@pytest.mark.parametrize(("law", "size"), [(Frames, 3), (Frames, 6), (Rotations, 3)])
def test_each_member_of_a_batch_keeps_its_own_law(law, size, monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 16 * 5000)
    natural = torch.stack([turned(size, [s] * size) for s in (0.5, 3, 1e3)])
    x = law(natural).expand((2, 3)).sample((150,)).flatten(0, 1)
    for member in range(3):
        assert largest_deviation(law(natural[member]), x[:, member]) < 4.5


@pytest.mark.parametrize(
    ("law", "rows", "values"),
    [
        (Frames, 2, (2, 1)),
        (Frames, 3, (25, 5, 1)),
        (Frames, 8, (2e4, 30, 30)),
        (Rotations, 3, (6, 4, -3)),
        (Rotations, 3, (1e4, 8e3, 5e3)),
    ],
)
def test_fit_recovers_the_parameter(law, rows, values):
    true = law(turned(rows, values))
    x = true.sample((20000,))
    fitted = law.fit(x)
    assert_close(fitted.mean, x.mean(0), rtol=0, atol=1e-10)
    assert 2 * len(x) * kl_divergence(true, fitted) < 3 * true.natural.numel() + 10  # chi-squared
    assert (fitted.natural - true.natural).norm() < 0.05 * true.natural.norm()


@pytest.mark.parametrize(
    ("law", "rows", "columns"), [(Frames, 2, 2), (Frames, 3, 3), (Frames, 50, 2), (Rotations, 3, 3)]
)
def test_newton_converges_at_every_scale(law, rows, columns):
    """Once, it overshot on 2 x 2 frames, whose likelihood is nearly flat in one direction."""
    values = 10 ** (7 * torch.rand(40, 1) - 1 - 6 * torch.rand(40, 1) * torch.rand(40, columns))
    values[::2, 0] *= -1
    values[0, :2] = torch.tensor([8.0, 2.0])
    true = law(diagonal(rows, values))
    assert kl_divergence(true, law(FitNatural.apply(true.mean, law.support.name))).max() < 1e-8


@pytest.mark.parametrize("law", [Frames, Rotations])
def test_fit_takes_weights_batches_and_arrays(law):
    x = law(turned(3, [4, 3, 2])).sample((30, 2))
    counts = torch.randint(4, (30, 2))
    alone = [law.fit(x[:, i].repeat_interleave(counts[:, i], 0)).natural for i in range(2)]
    assert_close(law.fit(x, 1e307 * counts.double()).natural, torch.stack(alone))
    assert_close(law.fit(x.numpy(), counts[:, 0].tolist()).natural[0], alone[0])
