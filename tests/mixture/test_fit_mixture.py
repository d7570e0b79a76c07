"""Mixtures of Watson, Bingham and Kent distributions."""

import pytest
import torch
import truth
from torch.distributions import Categorical, MixtureSameFamily
from torch.testing import assert_close

import torch_vmf as tv

FAMILIES = [tv.Watson, tv.Bingham, tv.Kent]


def simulate(laws, sizes):
    x = torch.cat([laws[index].sample((size,)) for index, size in enumerate(sizes)])
    return x, MixtureSameFamily(Categorical(torch.tensor(sizes).double()), laws)


def three(family, dim=3):
    """Components about the coordinate axes, in turned frames."""
    frames = torch.stack([torch.eye(dim).double().roll(shift, 0) for shift in range(3)])
    frames = torch.linalg.qr(truth.directions(dim, dim)).Q @ frames
    k = torch.tensor([20.0, 40, 80]).double()
    if family is tv.Bingham:
        depths = k[:, None, None] * torch.linspace(0, 2, dim).double()
        return tv.Bingham(-frames * depths @ frames.mT)
    return tv.Kent(frames, k, k / 3) if family is tv.Kent else tv.Watson(frames[..., 0], k + dim)


def fit(*args, **options):
    return tv.fit_mixture(*args, **{"restarts": 1} | options)


@pytest.mark.parametrize(
    ("family", "dim"), [(tv.Watson, 3), (tv.Watson, 80), (tv.Bingham, 4), (tv.Kent, 3)]
)
def test_unequal_components_are_found_and_are_their_own_weighted_fits(family, dim):
    (x, true), weights = simulate(three(family, dim), [600, 150, 40]), torch.rand(790).double()
    law = fit(family, x, 3, weights=weights, tolerance=1e-12)
    assert law.log_prob(x) @ weights > true.log_prob(x) @ weights
    probs, laws = law.mixture_distribution.probs, law.component_distribution
    assert type(laws) is family
    assert_close(probs, true.mixture_distribution.probs, rtol=0, atol=0.04)
    shares = (laws.log_prob(x[:, None]) + probs.log()).softmax(-1) * weights[:, None]
    again = family.fit(x, shares, **{"shape": "bipolar"} if dim > 4 else {})
    assert torch.distributions.kl_divergence(again, laws).max() < 1e-7
    assert_close(shares.sum(0) / weights.sum(), probs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_component_is_the_familys_fit(family):
    x = three(family)[0].sample((40,)).float()
    assert_close(fit(family, x, 1).log_prob(x), family.fit(x).log_prob(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [tv.Watson, tv.Bingham])
def test_girdles_that_cross_are_found_beside_a_pole(family):
    loc = truth.normalized(torch.tensor([[0, 0, 1.0], [0, 1, 1], [1, 1, 0.6]]).double())
    x, true = simulate(tv.Watson(loc, torch.tensor([-60, -90, 50.0])), [300, 200, 100])
    assert fit(family, x, 3, tolerance=1e-6).log_prob(x).sum() > true.log_prob(x).sum()


@pytest.mark.parametrize("dim", [3, 80])
def test_signs_and_sparse_rows_change_nothing(dim):
    x = simulate(three(tv.Watson, 3 + dim // 4), [60, 40, 20])[0]
    x = torch.nn.functional.pad(x, (0, dim - x.shape[1]))
    others = x * torch.randn(len(x), 1).sign()
    assert_close(*(fit(tv.Watson, y, 3).log_prob(x) for y in (x, others.to_sparse())))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_few_stray_points_make_no_spike(family):
    laws = three(family)
    x = torch.cat([laws[0].sample((100,)), laws[2].sample((2,)).repeat(5, 1)])
    law = fit(family, x, 2)
    assert law.mixture_distribution.probs[1].item() == pytest.approx(10 / 110, abs=0.03)
    assert law.log_prob(x).max() < 4


def test_bad_arguments_are_named_and_an_unfinished_fit_says_so():
    x = truth.directions(50, 4)
    for family, message in (tv.VonMisesFisher, "VonMisesFisherMixture.fit"), (tv.Kent, r"\(n, 3\)"):
        with pytest.raises(ValueError, match=message):
            fit(family, x, 2)
    with pytest.raises(ValueError, match="than distinct points"):
        fit(tv.Watson, torch.cat([x[:2], -x[:2]]), 3)
    with pytest.warns(RuntimeWarning, match="max_iterations"):
        fit(tv.Bingham, x, 2, max_iterations=2)
