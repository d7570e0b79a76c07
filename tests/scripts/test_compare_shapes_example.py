"""The example that compares round, oval and axial fits tells them apart."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_vmf as tv

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)

    def best_by_bic(*arguments):
        importlib.import_module("compare_shapes").main(list(arguments))
        assert Path("contours.png").read_bytes().startswith(b"\x89PNG")
        scores = re.findall(r"(\w+) +log-likelihood.*BIC +(\S+)", capsys.readouterr().out)
        return min(scores, key=lambda pair: float(pair[1]))[0]

    return best_by_bic


def test_the_terrain_is_oval(run):
    assert run() == "Kent"


def test_a_girdle_of_axes(run):
    x = tv.Bingham(torch.tensor([0, -1.0, -30]).diag()).sample((200,))
    np.savetxt("axes.csv", 3 * x, delimiter=",", header="X,Y,Z", comments="")
    assert run("axes.csv", "--axes") == "Bingham"


def test_round_directions_in_degrees(run):
    east, north, up = tv.VonMisesFisher(torch.tensor([0.0, 0.8, -0.6]), 20.0).sample((200,)).T
    angles = torch.stack([east.atan2(north), -up.asin()], -1).rad2deg()
    np.savetxt("poles.csv", angles, delimiter=",", header="declination,inclination", comments="")
    assert run("poles.csv") == "VonMisesFisher"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "needs a header"),
        ("x,y,z\n1,0,0\n0,,1\n", "data row 2"),
        ("x,y,z\n1,0,0\n0,1,0\n", "too little spread"),
    ],
)
def test_bad_files(run, capsys, content, message):
    Path("bad.csv").write_text(content)
    with pytest.raises(SystemExit):
        run("bad.csv")
    assert message in capsys.readouterr().err
