"""Published analyses of axes and rotations. The data sets are not in this repository.

Wrist orientations: Rancourt (1995), from the R package rotations. Earthquake axes, and the fit to
household spending: from the R package watson.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import torch_vmf as tv

FOLDER = Path(__file__).parents[3] / "shared" / "reference" / "data"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the published data are absent")


def columns(name, count):
    table = np.loadtxt(FOLDER / name, delimiter=",", skiprows=1, usecols=range(count))
    return torch.from_numpy(table)


def test_the_mean_orientation_of_a_wrist():
    quaternions = columns("drill_wrist.csv", 4)
    axes = tv.Bingham.fit(quaternions)
    assert axes.mode.tolist() == pytest.approx([0.987, -0.07, -0.134, 0.049], abs=5e-4)

    x = torch.from_numpy(Rotation.from_quat(quaternions.roll(-1, -1)).as_matrix())
    rotations = tv.MatrixFisherSO3.fit(x)
    assert_close(rotations.log_prob_wrt_uniform(x), axes.log_prob_wrt_uniform(quaternions))


def test_the_watson_likelihood_of_earthquake_axes():
    x = columns("earthquake_axes.csv", 3)
    watson = tv.Watson.fit(x)
    assert watson.concentration.item() == pytest.approx(3.14733, abs=5e-6)
    assert watson.log_prob_wrt_uniform(x).sum().item() == pytest.approx(63.0042, abs=5e-5)
    assert tv.Bingham.fit(x).log_prob(x).sum() > watson.log_prob(x).sum()


def test_the_watson_bic_of_household_spending():
    x = torch.nn.functional.normalize(columns("household.csv", 4)[:, [0, 1, 3]], dim=-1)
    watson = tv.Watson.fit(x)
    bic = 3 * np.log(len(x)) - 2 * watson.log_prob_wrt_uniform(x).sum().item()
    assert bic == pytest.approx(-111.2910, abs=5e-5)
    assert watson.concentration.item() == pytest.approx(7.62437, abs=5e-6)
