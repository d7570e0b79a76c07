"""The scikit-learn estimator."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse, stats
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import torch_vmf as tv
from torch_vmf.sklearn import VonMisesFisherMixture


@pytest.fixture
def points():
    law = tv.VonMisesFisher(torch.eye(3).double()[:2], torch.tensor([30.0, 80]).double())
    return law.sample((60,)).flatten(0, 1)[:-1].numpy()


def fitted(x, **options):
    return VonMisesFisherMixture(2, n_init=2, random_state=0, **options).fit(x)


@pytest.mark.parametrize("components", [1, 2])
def test_scikit_learns_own_checks(components):
    # The sparse checks want a classifier's tags and 2 or 4 columns from any `predict_proba`.
    exempt = {f"check_estimator_sparse_{kind}": "not a classifier" for kind in ("array", "matrix")}
    if components > 1:  # These fit 15 random points, among whose optima the starts decide.
        for kind in ("dense", "sparse"):
            exempt[f"check_sample_weight_equivalence_on_{kind}_data"] = "other rows, other starts"
    check_estimator(VonMisesFisherMixture(components, n_init=2), expected_failed_checks=exempt)


def test_scores_and_criteria_follow_scipy(points):
    model = fitted(points)
    parts = zip(model.means_, model.concentrations_, strict=True)
    joint = np.log(model.weights_) + np.transpose(
        [stats.vonmises_fisher(*p).logpdf(points) for p in parts]
    )
    density = logsumexp(joint, -1)
    assert model.score_samples(points) == pytest.approx(density)
    assert model.predict_proba(points) == pytest.approx(np.exp(joint - density[:, None]))
    assert [model.score(points), model.lower_bound_] == pytest.approx([density.mean()] * 2)
    deviance = -2 * (density + math.log(4 * math.pi)).sum()
    assert model.bic(points) == pytest.approx(deviance + 7 * math.log(len(points)))
    assert model.aic(points) == pytest.approx(deviance + 14)


@pytest.mark.parametrize(
    "form", [np.asarray, sparse.csr_array, sparse.csc_matrix, sparse.lil_array]
)
def test_lengths_do_not_matter_and_zero_rows_tell_nothing(points, form):
    expected, scales = fitted(points), np.logspace(-200, 200, len(points))[:, None]
    x = form(np.insert(points * scales, 3, 0, axis=0))
    before, model = x.copy(), fitted(x)
    assert model.concentrations_ == pytest.approx(expected.concentrations_)
    assert model.bic(x) == pytest.approx(expected.bic(points))
    shares = np.insert(expected.predict_proba(points), 3, expected.weights_, axis=0)
    assert model.predict_proba(x) == pytest.approx(shares)
    assert model.score_samples(x[[3]]) == pytest.approx([-math.log(4 * math.pi)])
    assert model.predict(x[[3]]) == [0] and (x != before).sum() == 0
    with pytest.raises(ValueError, match="only rows of zeros"):
        model.fit(0 * x)


def test_samples_follow_their_clusters(points):
    model = fitted(points)
    x, labels = model.sample(4000)
    assert np.bincount(labels) / 4000 == pytest.approx(model.weights_, abs=0.03)
    found = [stats.vonmises_fisher.fit(x[labels == label])[1] for label in (0, 1)]
    assert found == pytest.approx(model.concentrations_, rel=0.08)
    assert (model.sample(4000)[0] == x).all()


def test_a_warm_start_goes_on_from_an_unfinished_fit(points):
    blurred = points + np.random.default_rng(0).normal(0, 0.5, points.shape)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = fitted(blurred, max_iter=2, warm_start=True)
    assert not model.converged_ and model.n_iter_ == 2
    assert model.set_params(max_iter=500).fit(blurred).converged_
    assert model.fit(blurred).n_iter_ <= 2


def test_assigned_parameters_count(points):
    model = VonMisesFisherMixture(2, random_state=0)
    model.weights_, model.means_, model.concentrations_ = [1, 3], [[0, 2, 0], [1, 0, 0]], [5, 9]
    parts = stats.vonmises_fisher([0, 1, 0], 5), stats.vonmises_fisher([1, 0, 0], 9)
    for first in (1, 2):
        model.weights_[0] = first
        joint = np.transpose([part.pdf(points) for part in parts]) * model.weights_ / (3 + first)
        assert model.score_samples(points) == pytest.approx(np.log(joint.sum(-1)))
        assert (model.predict(points) == joint.argmax(-1)).all()
    assert model.predict([[0, 0, 0]]) == [1]
    assert model.set_params(warm_start=True).fit(points).weights_[0] < 0.5
    model.weights_ = [1, -1]
    with pytest.raises(ValueError, match="weights_ must not be negative"):
        model.predict(points)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_means_init_gives_the_order(points, order):
    model = fitted(points, means_init=3 * np.eye(3)[order] + 1)
    assert model.means_.argmax(-1).tolist() == order
    assert model.concentrations_[order] == pytest.approx(fitted(points).concentrations_)
    with pytest.raises(ValueError, match=r"means_init must have shape \(2, 3\)"):
        fitted(points, means_init=np.eye(3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_single_iterations_converge_where_one_fit_does(points, dtype):
    x = (points + np.random.default_rng(0).normal(0, 0.3, points.shape)).astype(dtype)
    model, scores = fitted(x, max_iter=1, warm_start=True, means_init=np.eye(3)[:2]), []
    while not model.converged_ and len(scores) < 200:
        scores.append(model.fit(x).lower_bound_)
    assert 3 < len(scores) < 200 and np.diff(scores).min() > -1e-9
    assert scores[-1] == pytest.approx(fitted(x).lower_bound_, abs=1e-7)


def test_the_state_of_version_0_2_opens(points):
    model, old = fitted(points), VonMisesFisherMixture.__new__(VonMisesFisherMixture)
    state = model.__getstate__() | {"distribution_": model.distribution_}
    del state["means_init"], state["_convergence"]
    old.__setstate__(state)
    assert old.get_params() == model.get_params() and old.score(points) == model.score(points)
    assert old.distribution_.convergence.converged


def test_a_pipeline_finds_topics_and_their_number_and_pickles():
    rng, topics = np.random.default_rng(0), np.arange(240) % 3
    words = [[*(10 * t + rng.integers(10, size=12)), *rng.integers(40, size=4)] for t in topics]
    texts = [" ".join(f"w{word}" for word in text) for text in words]
    pipeline = make_pipeline(TfidfVectorizer(), VonMisesFisherMixture(n_init=2, random_state=0))
    grid = {"vonmisesfishermixture__n_components": [1, 2, 3, 20]}
    search = GridSearchCV(pipeline, grid, cv=KFold(2), error_score="raise").fit([*texts, ""])
    assert search.best_estimator_[-1].n_components == 3
    assert adjusted_rand_score(topics, pickle.loads(pickle.dumps(search)).predict(texts)) == 1


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("noise", [1e-6, 1e-7])
def test_float32_copies_in_float64_are_one_point(noise, length, form):
    x = tv.VonMisesFisher.from_direction(torch.randn(384), 200.0).sample((301,))
    copies = x[0] * (1 + noise * torch.randn(40, 384))
    model = fitted(form((length * torch.cat([x[1:], copies])).double().numpy()))
    assert model.concentrations_ == pytest.approx([200, 200], rel=0.04)


def test_nearly_unit_rows_get_the_fit_and_the_scores_of_their_directions(points):
    x, model = points * np.linspace(0.995, 1.005, len(points))[:, None], fitted(points)
    assert fitted(x).concentrations_ == pytest.approx(model.concentrations_)
    assert model.score_samples(x) == pytest.approx(model.score_samples(points))
    assert model.predict_proba(x) == pytest.approx(model.predict_proba(points))
