"""`compare_means`, `summarize_axes` and `uniformity_test`."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import truth
from scipy import sparse, special, stats
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.estimation import uniformity


def cloud(count, *batch, dim=3, spread=0.2, decay=0.0, turn=0.0, roll=0):
    """Points about the first axis, or `turn` radians from it, whose deviations fall as a power."""
    scales = (spread / torch.arange(1, dim, dtype=torch.float64) ** decay).roll(roll)
    x = torch.randn(count, *batch, dim - 1).double() * scales
    x[..., 0] += math.tan(turn)
    return truth.normalized(torch.nn.functional.pad(x, (1, 0), value=1))


def flipped(x):
    return x * torch.randn(*x.shape[:-1], 1).sign()


def rejections(pvalue):
    return (pvalue < 0.05).double().mean().item()


def of_axes(x, weights=None):
    summary = tv.summarize_axes(x, weights)
    return summary.axis, summary.eigenvalues, summary.cone(), summary.uniformity_pvalue


@pytest.mark.parametrize(
    ("dim", "groups"),
    [
        (2, [(10, {}), (40, {"spread": 1.0})]),
        (3, [(10, {"spread": 0.5}), (30, {"spread": 0.05})]),
        (3, [(10, {"decay": 3}), (10, {"decay": 3, "roll": 1}), (15, {})]),
        (3, [(10, {"spread": 1e-7}), (20, {"spread": 3e-7})]),
        (3, [(10, {"spread": 0.1 * n}) for n in range(1, 7)]),
        (48, [(10, {"decay": 0.7}), (20, {"decay": 0.7, "spread": 0.5})]),
    ],
)
def test_the_comparison_keeps_its_level(dim, groups):
    test = tv.compare_means(*(cloud(n, 2000, dim=dim, **shape) for n, shape in groups))
    assert 0.025 < rejections(test.pvalue) < 0.075


def test_the_comparison_has_power():
    first = cloud(20, 200)
    assert rejections(tv.compare_means(first, cloud(20, 200, turn=0.3)).pvalue) > 0.95
    assert (tv.compare_means(first, -cloud(20, 200)).pvalue < 1e-6).all()
    assert tv.compare_means(first, first).pvalue.min() > 1 - 1e-9


@pytest.mark.parametrize("spread", [1e-4, 1e-7])
def test_tight_angles_give_welchs_analysis_of_variance(spread):
    angles = [spread * (n / 5 * torch.randn(n).double() + n / 4) for n in (5, 8, 13)]
    groups = [torch.stack([a.cos(), a.sin()], -1) for a in angles]
    expected = stats.ttest_ind(*(a.numpy() for a in angles[:2]), equal_var=False)
    actual = tv.compare_means(*groups[:2])
    assert actual.statistic.item() == pytest.approx(expected.statistic**2, rel=1e-5)
    assert actual.pvalue.item() == pytest.approx(expected.pvalue, rel=1e-5)

    n, mean, variance = np.array([[len(a), a.mean(), a.var()] for a in angles]).T
    w = n / variance
    excess = ((1 - w / w.sum()) ** 2 / (n - 1)).sum()
    ratio = w @ (mean - w @ mean / w.sum()) ** 2 / 2 / (1 + excess / 4)
    pvalue = stats.f.sf(ratio, 2, 8 / (3 * excess))
    assert tv.compare_means(*groups).pvalue.item() == pytest.approx(pvalue, rel=1e-5)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([torch.eye(3)], "two or more groups"),
        ([torch.eye(3), torch.eye(4)], r"one dimension, but have \[3, 4\]"),
        ([torch.eye(3), torch.eye(3)[:2]], "group 1: x needs at least 3 rows"),
        ([torch.eye(3), 2 * torch.eye(3)], "group 1: x must hold unit vectors"),
        ([torch.eye(3)[[0, 0, 0]], torch.eye(3)], "group 0: x has identical points"),
        ([torch.eye(3)[:, None].expand(3, n, 3) for n in (2, 4)], "the groups"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        tv.compare_means(*groups)


@pytest.mark.parametrize(("count", "dim"), [(40, 3), (8, 20)])
def test_axes_follow_their_definitions(count, dim):
    x = flipped(cloud(count, dim=dim, spread=0.05))
    values, vectors = np.linalg.eigh((x.T @ x / count).numpy())
    summary = tv.summarize_axes(x)
    assert_close(summary.axis.numpy(), vectors[:, -1] * np.sign(vectors[0, -1]))
    assert_close(summary.eigenvalues.numpy(), values[::-1].copy())
    # Tight axes, once they all point one way, are directions.
    cone = tv.summarize(x * x[:, :1].sign()).cone()
    assert summary.cone().item() == pytest.approx(cone.item(), rel=0.02)
    assert "eigenvalues=" in repr(summary)


@pytest.mark.parametrize(
    ("count", "shape"),
    [
        (6, {}),
        (20, {"dim": 2, "spread": 0.5}),
        (50, {"spread": 0.8, "decay": 3}),
        (15, {"spread": 1e-7}),
        (12, {"dim": 32, "decay": 0.7}),
    ],
)
def test_the_cones_of_axes_cover(count, shape):
    x = flipped(cloud(count, 2000, **shape))
    for weights in (None, 0.3 + torch.rand(count)):
        summary = tv.summarize_axes(x, weights)
        angles = summary.axis[:, 1:].norm(dim=-1).asin()
        assert 0.925 < (angles <= summary.cone()).double().mean() < 0.98
        assert (angles <= 0.7 * summary.cone()).double().mean() < 0.925


def test_degenerate_axes():
    axes = torch.eye(3, dtype=torch.float64)
    crossed = torch.cat([cloud(21, spread=0.01), cloud(20, spread=0.01).roll(1, -1)])
    for x in (axes, axes[:2], axes[:1], crossed):
        assert tv.summarize_axes(x).cone() == math.pi / 2
    assert tv.summarize_axes(axes[:1]).uniformity_pvalue == 1 == tv.uniformity_test(axes[:1]).pvalue
    for dim in (3, 30):
        x = flipped(truth.directions(1, dim).expand(9, dim))
        assert tv.summarize_axes(x).cone() < 1e-12
    with pytest.raises(ValueError, match="level"):
        tv.summarize_axes(axes).cone(95)


@pytest.mark.parametrize(("count", "dim"), [(5, 2), (30, 3), (12, 64)])
def test_the_tests_of_uniformity_keep_their_level(count, dim):
    x = truth.directions(count, 3000, dim)
    assert 0.035 < rejections(tv.uniformity_test(x).pvalue) < 0.065
    assert 0.035 < rejections(tv.summarize_axes(x).uniformity_pvalue) < 0.065


def test_each_test_of_uniformity_sees_what_the_simpler_ones_miss():
    half = cloud(15, 100)
    poles = torch.cat([half, -half])
    corners = torch.cat([poles.roll(n, -1) for n in range(3)])
    assert rejections(tv.summarize(poles).uniformity_pvalue) == 0
    assert rejections(tv.summarize_axes(poles).uniformity_pvalue) == 1
    assert rejections(tv.uniformity_test(poles).pvalue) == 1
    assert rejections(tv.summarize_axes(corners).uniformity_pvalue) < 0.05
    assert rejections(tv.uniformity_test(corners).pvalue) > 0.95


def test_the_uniformity_test_follows_its_definition(monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 2000)
    n, c = 25, math.sqrt(3) + 4
    x, k = cloud(n, spread=8.0), np.arange(1, 40)
    mean = lambda c: math.sinh(c) / c
    psi = np.exp(c * (x @ x.T).numpy()[np.triu_indices(n, 1)]) / mean(c) - 1
    square = mean(2 * c) / mean(c) ** 2 - 1
    cube = mean(3 * c) / mean(c) ** 3 - 1 - 3 * square
    triangle = ((2 * k + 1) * (special.spherical_in(k, c) / mean(c)) ** 3).sum()
    statistic = psi.sum() / math.sqrt(len(psi) * square)
    skewness = len(psi) * (cube + 2 * (n - 2) * triangle) / (len(psi) * square) ** 1.5
    expected = statistic, stats.pearson3.sf(statistic, skewness)
    assert [part.item() for part in tv.uniformity_test(x)] == pytest.approx(expected, rel=1e-9)


def test_blocks_keep_the_level_of_sorted_rows_and_the_power_of_all_rows(monkeypatch):
    monkeypatch.setattr(uniformity, "_MOST_PRODUCTS", 0)
    monkeypatch.setattr(uniformity, "_LEAST_BLOCK", 8)
    x = truth.directions(300, 1500, 3)
    x = x.take_along_dim(x[..., :1].argsort(0), 0)
    assert 0.03 < rejections(tv.uniformity_test(x).pvalue) < 0.065
    x = truth.directions(2000, 50, 3)
    for weak in (x + torch.tensor([0.12, 0, 0]), x * torch.tensor([1.2, 1, 1])):
        assert rejections(tv.uniformity_test(truth.normalized(weak)).pvalue) > 0.9


def test_the_work_for_a_million_rows_is_bounded(monkeypatch):
    sizes = []
    monkeypatch.setattr(uniformity, "_sum_over_pairs", lambda x, *_: sizes.append(len(x)) or 0)
    tv.uniformity_test(truth.directions(10**6, 3))
    assert sum(sizes) == 10**6 and max(sizes) <= 128


FORMS = {
    "array": lambda x: x.numpy().astype(">f8"),
    "frame": lambda x: pd.DataFrame(x.numpy()).astype("Float64"),
    "scipy": lambda x: sparse.csr_array(x.numpy()),
    "coo": lambda x: x.to_sparse(),
}


def results(x, y):
    return *tv.compare_means(x, y), *of_axes(x, torch.arange(len(y)) % 3), *tv.uniformity_test(x)


@pytest.mark.parametrize("count", [12, 90])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same(form, count, monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4000)
    words = (torch.rand(2, count, 40) < 0.3) & (torch.arange(40) % 4 > 0) | (torch.arange(40) == 1)
    x, y = truth.normalized(torch.rand(2, count, 40).double().square() * words)
    expected = results(x, y)
    assert_close(results(FORMS[form](x), y), expected)
    assert_close(tuple(tv.compare_means(FORMS[form](x), FORMS[form](y))), expected[:2])


def test_wide_sparse_rows_are_not_made_dense():
    x, y = cloud(200, 2, dim=5).unbind(1)
    widen = lambda x: sparse.hstack([sparse.csr_array(x.numpy()), sparse.csr_array((200, 10**6))])
    assert_close(tv.summarize_axes(widen(x)).axis[:5], tv.summarize_axes(x).axis)
    assert_close(tv.compare_means(widen(x), widen(y)), tv.compare_means(x, y), rtol=0.1, atol=0.05)
    assert tv.uniformity_test(widen(x)).pvalue == 0


def test_batches_broadcast_and_results_follow_the_dtype(dtype):
    x, y = cloud(9, 2, 3).to(dtype).requires_grad_(), cloud(9, 3).to(dtype)
    batched = results(x, y)
    assert_close([part[1, 2] for part in batched], list(results(x[:, 1, 2], y[:, 2])))
    assert {part.dtype for part in batched} == {torch.promote_types(dtype, torch.float32)}
    assert all(part.shape[:2] == (0, 3) for part in results(x[:, :0], y))
