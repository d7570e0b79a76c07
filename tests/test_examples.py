"""Every example runs in a short mode."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_spherical_vae(tmp_path):
    command = [sys.executable, EXAMPLES / "spherical_vae.py", "--epochs", "4", "--samples", "10"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    scores = [float(score) for score in re.findall(r"VAE +(-[\d.]+)", output)]
    assert len(scores) == 2
    assert min(scores) > -200  # Independent pixels score -207.
    assert (tmp_path / "latent_sphere.png").read_bytes().startswith(b"\x89PNG")
