import math

import mpmath as mp
import pytest
import torch
import truth
from scipy import stats
from torch.autograd import gradcheck
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.estimation.quantile import f_quantile


def sample(*shape, dim=3, kappa=20.0):
    return tv.VonMisesFisher(truth.directions(dim), kappa).sample(shape)


def statistics(summary):
    return (
        summary.mean_direction,
        summary.mean_resultant_length,
        summary.standard_error,
        summary.uniformity_pvalue,
        summary.cone(asymptotic=True),
        summary.cone(),
    )


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
@pytest.mark.parametrize(("dim", "kappa"), [(2, 3.0), (3, 2.0), (3, 1e6), (768, 300.0)])
def test_statistics_follow_their_definitions(dim, kappa, level):
    count, tangents = 30, dim - 1
    x = sample(count, dim=dim, kappa=kappa)
    summary, length = tv.summarize(x), x.mean(0).norm().item()
    direction = x.mean(0) / length
    error = math.sqrt(truth.angle_between(x, direction).sin().square().mean() / count) / length
    textbook = stats.chi2.ppf(level, tangents) / tangents
    default = stats.f.ppf(level, tangents, tangents * (count - 1)) * count / (count - 1)
    assert_close(summary.mean_direction, direction)
    for actual, expected in [
        (summary.mean_resultant_length, length),
        (summary.standard_error, error),
        (summary.uniformity_pvalue, stats.chi2.sf(dim * count * length**2, dim)),
        (summary.cone(level, asymptotic=True), math.asin(error * textbook**0.5)),
        (summary.cone(level), math.asin(error * default**0.5)),
    ]:
        assert actual.item() == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("level", [1e-12, 0.05, 0.5, 0.95, 1 - 1e-12])
@pytest.mark.parametrize("numerator", [1, 2, 15, 767])
def test_quantiles_invert_the_exact_distribution(numerator, level):
    denominators = numerator * torch.tensor([0.5, 1, 9, math.inf], dtype=torch.float64)
    quantiles = f_quantile(level, torch.full_like(denominators, numerator), denominators)
    for denominator, quantile in zip(denominators.tolist(), quantiles.tolist(), strict=True):
        a, b = mp.mpf(numerator) / 2, mp.mpf(denominator) / 2
        if denominator == math.inf:
            cdf = mp.gammainc(a, 0, a * quantile, regularized=True)
        else:
            cdf = mp.betainc(a, b, 0, a * quantile / (a * quantile + b), regularized=True)
        assert abs(cdf - level) < 1e-9 * min(level, 1 - level)


@pytest.mark.parametrize("count", [10, 200])
@pytest.mark.parametrize("dim", [2, 3, 16, 128])
@pytest.mark.slow
def test_cones_cover_the_true_direction(dim, count):
    trials, loc = min(20_000, 400_000 // count, 4 * 10**7 // (count * dim)), torch.eye(dim)[0]
    for kappa in (dim, 3 * dim, 10 * dim):
        summary = tv.summarize(tv.VonMisesFisher(loc, kappa).sample((count, trials)))
        angles = truth.angle_between(summary.mean_direction, loc)
        assert 0.93 < (angles <= summary.cone()).double().mean() < 0.97
        if count == 10:  # The textbook cone fails this test.
            assert (angles <= summary.cone(asymptotic=True)).double().mean() < 0.93


def test_weighted_cones_cover_the_true_direction():
    loc = truth.directions(16)
    x = tv.VonMisesFisher(loc, 50.0).sample((20, 5000))
    summary = tv.summarize(x, torch.rand(20) ** 2)
    assert (
        0.93
        < (truth.angle_between(summary.mean_direction, loc) <= summary.cone()).double().mean()
        < 0.97
    )


@pytest.mark.parametrize("dim", [2, 3, 64])
def test_rayleighs_test_has_its_level_and_has_power(dim):
    rate = lambda x: (tv.summarize(x).uniformity_pvalue < 0.05).double().mean()
    assert 0.035 < rate(truth.directions(50, 3000, dim)) < 0.06
    assert rate(sample(50, 100, dim=dim, kappa=1.2 * dim**0.75)) > 0.9


def test_where_the_data_fix_no_direction_the_cone_is_the_whole_sphere():
    axes, pole = torch.eye(3), sample(11, kappa=1e4)
    for x in (torch.cat([axes, -axes]), axes[:2], torch.cat([pole, -pole[1:]])):
        assert tv.summarize(x).cone().item() == pytest.approx(math.pi)
    balanced = tv.summarize(torch.cat([axes, -axes]))
    assert balanced.mean_resultant_length == 0 and balanced.uniformity_pvalue == 1
    assert balanced.standard_error == math.inf and "standard_error=inf" in repr(balanced)
    assert (tv.summarize(truth.directions(30, 1000, 16)).cone() == math.pi).double().mean() > 0.8


def test_rows_without_weight_and_the_weights_scale_do_not_matter(dtype):
    x, weights = sample(12, 2).to(dtype), torch.tensor([7.0] * 8 + [0] * 4)
    actual = statistics(tv.summarize(x, weights))
    assert_close(actual, statistics(tv.summarize(x[:8])))
    assert {part.dtype for part in actual} == {torch.promote_types(dtype, torch.float32)}


def test_derivatives_are_right_or_raise():
    axes = torch.eye(3).double()[[0, 1, 2, 0]]
    balanced = truth.normalized(torch.cat([axes, -axes]) + 0.1 * truth.directions(8, 3))
    x = torch.stack([sample(8, kappa=5.0), balanced], 1).requires_grad_()
    weights = (1 + torch.rand(8).double()).requires_grad_()
    assert (tv.summarize(x).cone() == math.pi).tolist() == [False, True]
    assert gradcheck(lambda x: statistics(tv.summarize(x)), x, fast_mode=True)
    assert gradcheck(lambda w: statistics(tv.summarize(x, w))[:-1], weights, fast_mode=True)
    with pytest.raises(NotImplementedError, match="weights"):
        tv.summarize(x, weights).cone().sum().backward()


@pytest.mark.parametrize("level", [0, 1, 95, math.nan, "0.95"])
def test_a_bad_level_is_named(level):
    with pytest.raises(ValueError, match="level"):
        tv.summarize(sample(5)).cone(level)


def uneven(count, trials, dim):
    """Points about the first axis, whose variances fall off as those of embeddings do."""
    x = torch.randn(count, trials, dim, dtype=torch.float64) / torch.arange(dim).clamp(min=1) ** 0.7
    return truth.normalized(x.index_fill(-1, torch.tensor(0), 4))


@pytest.mark.parametrize(("count", "dim"), [(20, 128), (300, 16)])
def test_cones_cover_where_the_scatter_is_uneven(count, dim):
    summary = tv.summarize(uneven(count, 1500, dim))
    angles = summary.mean_direction[:, 0].acos()
    assert 0.93 < (angles <= summary.cone()).double().mean() < 0.97
    assert (angles <= summary.cone(asymptotic=True)).double().mean() < 0.9


def test_uneven_cones_follow_weights_and_batches_and_have_no_derivative():
    x = torch.cat([uneven(30, 2, 64), sample(30, 2, dim=64)]).requires_grad_()
    halves = torch.eye(2).repeat_interleave(30, 0)
    cones = tv.summarize(x[:, :, None], halves[:, None]).cone()
    expected = [[tv.summarize(half).cone() for half in one.split(30)] for one in x.unbind(1)]
    assert_close(cones, torch.stack([torch.stack(row) for row in expected]))
    with pytest.raises(NotImplementedError, match="scatter unequally"):
        cones.sum().backward()


@pytest.mark.parametrize("count", [3, 4, 6, 12])
def test_cones_of_few_points_cover_however_they_scatter(count):
    flat = torch.randn(count, 4000, 3, dtype=torch.float64) * torch.tensor([0, 0.1, 0.01])
    for x in (truth.normalized(flat + torch.eye(3)[0]), uneven(count, 2000, 128)):
        summary = tv.summarize(x)
        angles = summary.mean_direction[:, 0].acos()
        assert 0.91 < (angles <= summary.cone()).double().mean() < 0.98
        assert (angles <= summary.cone(asymptotic=True)).double().mean() < 0.9


def test_identical_rows_leave_the_rest_of_a_batch_alone():
    x = sample(20, 2)
    x[:, 1] = x[0, 1]
    summary = tv.summarize(x.requires_grad_())
    assert_close([part[0] for part in statistics(summary)], statistics(tv.summarize(x[:, 0])))
    assert_close(summary.mean_direction[1], x[0, 1])
    assert summary.mean_resultant_length[1] == 1 and summary.cone()[1] == 0
    (summary.cone() + summary.standard_error).sum().backward()
    assert x.grad.isfinite().all()
