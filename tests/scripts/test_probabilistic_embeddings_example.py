"""The example's concentrations measure how well a digit can be recognised."""

import re
import sys

import pytest

from examples import probabilistic_embeddings

pytestmark = pytest.mark.slow


def test_concentration_falls_with_corruption_and_ranks_queries(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "plot.png"
    options = "--epochs", "8", "--device", "cpu", "--output", str(picture)
    monkeypatch.setattr(sys, "argv", ["example", *options])
    probabilistic_embeddings.main()
    output = capsys.readouterr().out
    concentrations = list(map(float, re.findall(r"concentration ([\d.]+)", output)))
    accuracies = list(map(float, re.findall(r"accuracy ([\d.]+)", output)))
    assert concentrations == sorted(concentrations, reverse=True)
    assert concentrations[-1] < 0.7 * concentrations[0]
    assert accuracies[5] > max(0.8, accuracies[0] + 0.1)  # with half of the queries kept
    assert picture.read_bytes().startswith(b"\x89PNG")
