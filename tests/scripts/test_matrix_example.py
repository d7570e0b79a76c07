"""The pose example learns in its short mode."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "pose_uncertainty.py"


def test_pose_uncertainty(tmp_path):
    command = [sys.executable, EXAMPLE, "--steps", "500", "--clouds", "1000", "--device", "cpu"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert float(re.search(r"log-likelihood: (\S+)", output)[1]) > -2  # Uniform scores -4.37.
    assert 85 < float(re.search(r"90% regions hold the truth for (\S+)%", output)[1]) < 95
    assert (tmp_path / "pose_calibration.png").read_bytes().startswith(b"\x89PNG")
