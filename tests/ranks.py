"""Starting the ranks of a process group on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)}


def run_ranks(script, count, folder):
    """What each rank of this module saves in the folder."""
    commands = [[sys.executable, script.__file__, str(rank), folder] for rank in range(count)]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]
