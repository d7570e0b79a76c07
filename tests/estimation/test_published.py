"""Published analyses, repeated with default settings. The data sets are not in this repository.

Household spending: Hornik and Grün (2014), J. Stat. Softw. 58(10), with data from the R package
HSAUR3. Magnetic remanence: Fisher, Lewis and Embleton (1987), table B2.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

import torch_vmf as tv

FOLDER = Path(__file__).parents[3] / "shared" / "reference" / "data"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the published data are absent")


def table(name):
    return np.genfromtxt(FOLDER / name, delimiter=",", names=True, dtype=None, encoding="utf-8")


@pytest.fixture
def spending():
    rows = table("household.csv")
    x = np.stack([rows["housing"], rows["food"], rows["service"]], -1)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(("gender", "published"), [("female", 96.4), ("male", 20.3)])
def test_one_law_for_each_gender(spending, gender, published):
    law = tv.VonMisesFisher.fit(spending[table("household.csv")["gender"] == gender])
    assert law.concentration.item() == pytest.approx(published, abs=0.05)


def test_a_mixture_of_two(spending):
    law = tv.VonMisesFisherMixture.fit(spending, 2)
    assert law.concentration.tolist() == pytest.approx([17.96, 114.70], rel=3e-4)

    # The published 114.70 is a little short of the maximum, which another method puts at 114.72.
    def loss(vector):
        logits, natural = vector[:2], vector[2:].reshape(2, 3)
        k = np.linalg.norm(natural, axis=-1)
        joint = spending @ natural.T + np.log(k / np.sinh(k)) + logits - logsumexp(logits)
        return -logsumexp(joint, axis=-1).sum()

    start = law.loc * torch.tensor([[15], [100]])
    best = minimize(loss, [0, 0, *start.flatten()], jac="3-point", tol=1e-9).x[2:].reshape(2, 3)
    assert law.concentration.tolist() == pytest.approx(np.linalg.norm(best, axis=-1), abs=0.005)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("count", "published"),
    [(1, -169.4291), (2, -200.3364), (3, -211.5490), (4, -206.9498), (5, -198.5651)],
)
def test_the_bic_of_mixtures(spending, count, published, seed):
    torch.manual_seed(seed)
    bic = tv.VonMisesFisherMixture.fit(spending, count).bic(spending).item()
    if count <= 3:
        assert bic == pytest.approx(published, abs=5e-5)
    else:  # The published ones are local optima, and the choice of three must stand.
        assert -211.5490 < bic <= published


def test_magnetic_remanence():
    rows = table("remanence.csv")
    east, down = np.radians(rows["declination"]), np.radians(rows["inclination"])
    x = np.stack([np.cos(down) * np.cos(east), np.cos(down) * np.sin(east), np.sin(down)], -1)
    summary = tv.summarize(x)
    north, east, down = summary.mean_direction
    for actual, figure in [
        (east.atan2(north).rad2deg(), "144.2"),
        (down.asin().rad2deg(), "57.2"),
        (summary.mean_resultant_length, "0.9911732"),
        (summary.standard_error, "0.0261707"),
        (summary.cone().rad2deg(), "2.729"),
        (summary.cone(asymptotic=True).rad2deg(), "2.5962"),
        (tv.VonMisesFisher.fit(x).concentration, "113.2916"),
        ((len(x) - 1) / (len(x) * (1 - summary.mean_resultant_length)), "109"),  # Fisher's own
    ]:
        assert f"{actual:.{len(figure.partition('.')[2])}f}" == figure
