"""The Pyro examples in their short modes, and the benchmark in its quick one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import svi


def numbers_by_line(example, options, folder):
    command = [
        sys.executable,
        Path(__file__).parent.parent / "examples" / example,
        *options.split(),
    ]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    rows = [re.findall(r"-?\d+\.?\d*", line) for line in output.splitlines()]
    return [[float(number) for number in row] for row in rows if row]


def test_directions(tmp_path):
    exact, nuts, svi = numbers_by_line("pyro_directions.py", "--samples 100 --steps 100", tmp_path)
    assert nuts == pytest.approx(exact, rel=0.3) and svi == pytest.approx(exact, rel=0.3)
    assert (tmp_path / "posterior.png").read_bytes().startswith(b"\x89PNG")


def test_mixture(tmp_path):
    *components, (percent,) = numbers_by_line("pyro_mixture.py", "--steps 150", tmp_path)
    assert len(components) == 3 and percent > 98
    for weight, true_weight, concentration, true_concentration, degrees in components:
        assert (weight, concentration) == pytest.approx((true_weight, true_concentration), rel=0.2)
        assert degrees < 5


def test_vae(tmp_path):
    ((elbo,),) = numbers_by_line("pyro_vae.py", "--epochs 6", tmp_path)
    assert elbo > -200  # Independent pixels score -207.
    assert (tmp_path / "digit_atlas.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_times_both_models():
    results = list(svi.results(quick=True))
    assert [list(result.values) for result in results] == [["torch-vmf", "Normal"]] * 2
