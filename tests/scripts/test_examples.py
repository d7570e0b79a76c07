"""Every example runs in a short mode."""

import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_spherical_vae(tmp_path, pytestconfig):
    command = [sys.executable, EXAMPLES / "spherical_vae.py", "--epochs", "4", "--samples", "10"]
    command += ["--device", pytestconfig.getoption("device")]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    scores = [float(score) for score in re.findall(r"VAE +(-[\d.]+)", output)]
    assert len(scores) == 2
    assert min(scores) > -200  # Independent pixels score -207.
    assert (tmp_path / "latent_sphere.png").read_bytes().startswith(b"\x89PNG")


class Parsed(Exception):
    pass


@pytest.mark.parametrize("accelerator", [None, torch.device("cuda")])
@pytest.mark.parametrize(
    "name",
    [
        "spherical_vae",
        "probabilistic_embeddings",
        "pose_uncertainty",
        pytest.param("pyro_vae", marks=pytest.mark.torchscript),
    ],
)
def test_networks_train_on_the_accelerator_by_default(name, accelerator, monkeypatch):
    example = importlib.import_module(f"examples.{name}")

    def parse_and_stop(parser):
        raise Parsed(parser.parse_known_args([])[0].device)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    with pytest.raises(Parsed, match="cuda" if accelerator else "cpu"):
        example.main()
