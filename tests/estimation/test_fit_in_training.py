"""Fits by class, and fits without validation: NaN for a member, transforms, and no waits."""

import math

import numpy as np
import pytest
import torch
import truth
from test_fit import fit, parameters, sample, weighted_fits
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.estimation import data, resultant

LABELS = torch.arange(24) % 4


def one_by_one(x, weights, labels, **options):
    members = [labels == label for label in range(labels.max() + 1)]
    return torch.stack([fit(x[rows], weights[rows], **options) for rows in members])


@pytest.mark.on_device
@pytest.mark.parametrize("kappa", [1e-6, 30, 1e12])
def test_each_class_solves_its_likelihood_equation(kappa, backend):
    ratios = [truth.ratio_derivatives(40, k)[0] for k in (kappa, 5.0)]
    x, labels = torch.zeros(4, 40, dtype=torch.float64), torch.tensor([0, 1, 1, 0])
    for row, label in enumerate(labels.tolist()):
        x[row, label] = float(ratios[label])
        x[row, 9] = (-1) ** (row // 2) * math.sqrt(1 - ratios[label] ** 2)
    law = fit(x, labels=labels)
    assert law.concentration.tolist() == pytest.approx([kappa, 5], rel=1e-11, abs=0)
    assert_close(law.loc, torch.eye(2, 40).double())


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(("points", "weights"), [((), ()), ((2,), ()), ((), (3,)), ((2,), (3, 1))])
def test_labels_give_the_fit_of_each_class(points, weights, corrected, backend):
    x, w = sample(24, *points, dim=20), torch.rand(24, *weights)
    law = fit(x, w, labels=LABELS, bias_corrected=corrected)
    assert_close(parameters(law), parameters(one_by_one(x, w, LABELS, bias_corrected=corrected)))


@pytest.mark.parametrize("kappa", [5.0, 1e12])
def test_labelled_rows_may_come_in_any_form(kappa, monkeypatch):
    x, w = sample(24, dim=20, kappa=kappa), torch.rand(24, 2).double()
    expected = parameters(one_by_one(x, w, LABELS))
    for module in (data, resultant):
        monkeypatch.setattr(module, "chunk_rows", lambda *_: 7)
    monkeypatch.setattr(data, "rows_per_chunk", lambda *_: 7)
    for rows in (x.to_sparse(), x.numpy().astype(">f8"), x.T.contiguous().T):
        for labels in (LABELS.tolist(), LABELS.numpy().astype(np.uint8)):
            assert_close(parameters(fit(rows, w, labels=labels)), expected)


def test_derivatives_by_class():
    x, weights = sample(8).requires_grad_(), (1 + torch.rand(8).double()).requires_grad_()
    labels = torch.tensor([0, 1, 1, 0, -1, 1, 0, 0])
    function = lambda *args: parameters(fit(*args, labels=labels, validate_args=False))
    with tv.use_backend("portable"):
        assert gradcheck(function, (x, weights), check_forward_ad=True, fast_mode=True)
        assert gradcheck(function, (x, weights.detach()), fast_mode=True)
        assert gradgradcheck(function, (x, weights), fast_mode=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS.double()}, "must be integers"),
        ({"labels": ["a", "b"] * 12}, "must be integers"),
        ({"labels": LABELS[1:]}, r"24 rows of x, but has \(23,\)"),
        ({"labels": LABELS - 1}, "from 0 to 2, but one is -1"),
        ({"labels": LABELS, "classes": 3}, "from 0 to 2, but one is 3"),
        ({"labels": LABELS, "classes": 2.5}, "whole number"),
        ({"labels": LABELS, "classes": 5}, r"no rows.*index \(4,\)"),
        ({"labels": torch.arange(24).clamp(max=1)}, r"only one point.*index \(0,\)"),
        ({"classes": 3}, "needs labels"),
    ],
)
def test_bad_labels_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(sample(24), **options)


def test_a_bad_row_is_named_beside_labels(backend):
    x = sample(24)
    x[5] *= 1.1
    with pytest.raises(ValueError, match=r"length of 1.1 at index \(5,\)"):
        fit(x, labels=LABELS)


def troubled():
    """Rows, weights and labels, of whose eight classes only the first two have an estimate."""
    x, labels = sample(23), torch.tensor([0, 1, 2, 3, 4, 5] * 3 + [6, 0, 1, -1, 99])
    weights = 1 + torch.rand(23).double()
    x[labels == 2], x[3], weights[4], weights[labels == 5] = x[2].clone(), math.nan, -1, 0
    x[19], x[20], weights[19:21] = 0, math.inf, 0  # padding
    return x, weights, labels


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("route", ["labels", "weights", "sparse labels", "sparse weights", "vmap"])
def test_a_class_with_no_estimate_is_nan_and_spoils_no_other(route, corrected, backend):
    x, weights, labels = troubled()
    leaves = x.requires_grad_(), weights.requires_grad_()
    rows = x.detach().to_sparse() if "sparse" in route else x
    members = weights[:, None] * (labels[:, None] == torch.arange(8))
    options = {"bias_corrected": corrected, "validate_args": False}
    if "labels" in route:
        law = fit(rows, weights, labels=labels, classes=8, **options)
    elif route == "vmap":
        law = torch.vmap(lambda member: fit(rows, member, **options), in_dims=1)(members)
    else:
        law = fit(rows, members, **options)
    assert law.loc[2:].isnan().all() and law.concentration[2:].isnan().all()
    kept = torch.tensor([0, 1, 6, 7, 12, 13])
    expected = one_by_one(x[kept], weights[kept], labels[kept], bias_corrected=corrected)
    assert_close(parameters(law[:2]), parameters(expected))
    for wanted in [leaves[1:]] if "sparse" in route else [leaves, leaves[:1]]:
        found, exact = (
            torch.autograd.grad(p.natural[:2].sum(), wanted, retain_graph=True)
            for p in (law, expected)
        )
        assert_close([g[:19] for g in found], [g[:19] for g in exact])
        assert all(g.isfinite().all() for g in found)


OTHERS = dict(weighted_fits())


@pytest.mark.parametrize("name", OTHERS)
def test_every_fit_gives_nan_for_a_member_with_no_estimate(name):
    estimate, draw = OTHERS[name]
    x, weights = draw(12, 6), torch.ones(12, 6)
    x[0, 0], weights[0, 0] = math.nan, 0  # padding
    x[:, 1], x[0, 2], weights[:, 3], weights[0, 4] = x[0, 1].clone(), 0, 0, -1
    law = estimate(x, weights, validate_args=False)
    scores = law.log_prob(x[1, 5])
    assert scores.isnan().tolist() == [False, True, True, True, True, False]
    alone = [estimate(rows).log_prob(x[1, 5]) for rows in (x[1:, 0], x[:, 5])]
    assert_close(scores[[0, 5]], torch.stack(alone), rtol=1e-6, atol=1e-6)
    for count in 0, 1:
        few = estimate(x[1 : 1 + count], validate_args=False)
        assert few.batch_shape == (6,) and few.log_prob(x[1, 5]).isnan().all()


@pytest.mark.parametrize("labels", [None, LABELS])
def test_a_fit_is_mapped_and_compiled_and_reads_no_value(labels):
    def function(x, weights, labels):
        classes = None if labels is None else 4
        return fit(x, weights, labels=labels, classes=classes, validate_args=False)

    x, weights = torch.stack([sample(24), sample(24, kappa=1e12)]), torch.rand(24)
    expected = torch.stack([function(member, weights, labels) for member in x])
    mapped = torch.vmap(function, (0, None, None))(x, weights, labels)
    assert_close(parameters(mapped), parameters(expected))
    compiled = torch.compile(function, fullgraph=True, backend="eager", dynamic=True)
    assert_close(parameters(compiled(x[1], weights, labels)), parameters(expected[1]))
    on_meta = [None if t is None else t.to("meta") for t in (x[0], weights, labels)]
    assert function(*on_meta).batch_shape == expected.batch_shape[1:]


def test_labels_may_be_mapped_and_validation_still_raises_there():
    x, shuffled = sample(24), torch.stack([LABELS, LABELS[torch.randperm(24)]])
    mapped = torch.vmap(lambda labels: fit(x, labels=labels, classes=4))(shuffled)
    assert_close(parameters(mapped[1]), parameters(fit(x, labels=shuffled[1])))
    with pytest.raises(ValueError, match="unit vectors"):
        torch.vmap(fit)(2 * x[None])
    with pytest.raises(ValueError, match="identical points"):
        torch.vmap(fit)(x[:1].expand(2, 5, 3))
