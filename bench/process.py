"""What only a new process shows: the time to a first draw, and the peak memory of a large one."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from .result import Result

_FIRST_DRAW = """
import time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import torch_vmf as tv
ours = time.perf_counter()
tv.VonMisesFisher(torch.eye(64)[0], 50.0).sample((100,))
print(time.perf_counter() - imported, ours - imported, imported - start)
"""

# Writing 5 to `clear_refs` resets the peak, which compiling has raised.
_PEAK = """
import pathlib, re, torch, torch_vmf as tv
own = pathlib.Path("/proc/self")
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", (own / "status").read_text())[1]) / 1024
law = tv.VonMisesFisher(torch.ones({dim}) / {dim}**0.5, 50.0)
with tv.use_backend("{backend}"):
    law.sample((100,))
    (own / "clear_refs").write_text("5")
    before = peak()
    x = law.sample(({elements} // {dim},))
print(peak() - before)
"""


def results(quick: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cache:
        for case, runs in [("no cache", 1), ("warm cache", 1 if quick else 5)]:
            outputs = [_run(_FIRST_DRAW, NUMBA_CACHE_DIR=cache) for _ in range(runs)]
            medians = map(statistics.median, zip(*outputs, strict=True))
            names = "import and first draw", "import alone", "import torch"
            yield Result("start", case, dict(zip(names, medians, strict=True)))

    elements = 2**24 if quick else 2**27
    for dim in () if sys.platform != "linux" else (32,) if quick else (32, 4096):
        peaks = {
            name: _run(_PEAK.format(dim=dim, backend=backend, elements=elements))[0]
            for name, backend in [("torch-vmf", "auto"), ("portable", "portable")]
        }
        yield Result("peak memory", f"d={dim}", peaks | {"output": 4 * elements / 2**20}, "MiB")


def _run(program: str, **environment: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment)
    return [float(word) for word in output.split()]
