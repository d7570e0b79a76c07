"""EM for a mixture: an iteration beside its two matrix products, and how a fit scales."""

import multiprocessing
import resource
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import normalize

import torch_vmf as tv
from torch_vmf.estimation.data import as_weights
from torch_vmf.mixture.dataset import Dataset
from torch_vmf.mixture.search import Run

from .result import Result
from .timing import median_seconds

DIM, COMPONENTS = 384, 50


def results(quick: bool) -> Iterator[Result]:
    rows, window = (4_000, 0.05) if quick else (100_000, 3.0)
    case = f"{10 * rows:,} x {DIM}, {COMPONENTS} components"
    # A fresh process, because the peak of this one's memory may be behind it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        memory = pool.submit(_memory, 10 * rows).result()
    yield Result("EM memory", case, memory, "B")

    x = _points(10 * rows)
    few = x[:rows]
    seeds, shares = few[:COMPONENTS], torch.rand(COMPONENTS, rows)
    small, large = (
        Run(Dataset(part, as_weights(None, part)), seeds.double(), shared=False)
        for part in (few, x)
    )
    pair = {"torch-vmf": small.iterate, "two products": lambda: (few @ seeds.T, shares @ few)}
    small_case = f"{rows:,} x {DIM}, {COMPONENTS} components"
    yield Result("EM iteration", small_case, median_seconds(pair, window))
    pair = {
        "torch-vmf": large.iterate,
        "ten times a tenth": lambda: [small.iterate() for _ in range(10)],
    }
    yield Result("EM scaling", case, median_seconds(pair, window))


def _points(rows: int) -> Tensor:
    """Clusters as tight as those of text embeddings, drawn in pieces so as to set no peak."""
    torch.manual_seed(0)
    loc = normalize(torch.randn(COMPONENTS, DIM), dim=-1)
    law, x = tv.VonMisesFisherMixture(torch.zeros(COMPONENTS), loc, 300.0), torch.empty(rows, DIM)
    for piece in x.split(1000):
        piece.copy_(law.sample((len(piece),)))
    return x


def _memory(rows: int) -> dict[str, float]:
    """What a whole fit, with its checks and its seeding, adds to the process's peak."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def fit(x: Tensor) -> None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            tv.VonMisesFisherMixture.fit(
                x, COMPONENTS, restarts=1, max_iterations=3, progress=False
            )

    fit(_points(200))  # Loads the kernels.
    x = _points(rows)
    before = peak()
    fit(x)
    return {"torch-vmf": peak() - before, "the data": x.nbytes}
