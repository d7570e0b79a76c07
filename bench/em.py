"""EM for a mixture: an iteration beside its two products, a fit beside k-means, and scaling."""

import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import normalize

import torch_vmf as tv
from torch_vmf.estimation.data import read_shard
from torch_vmf.estimation.ranks import Ranks
from torch_vmf.mixture import em
from torch_vmf.mixture.em import prepare

from .memory import added_mebibytes
from .result import Result
from .timing import median_seconds

DIM, COMPONENTS = 384, 50
WORDS, TOPICS = 15_000, 20
fit = partial(tv.VonMisesFisherMixture.fit, progress=False)


def results(quick: bool) -> Iterator[Result]:
    rows, window = (4_000, 0.05) if quick else (100_000, 1.5)
    for count in (rows, 10 * rows) if sys.platform == "linux" else ():
        case = f"{count:,} x {DIM}, {COMPONENTS} components"
        yield Result("EM memory", case, _memory(count), "MiB")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context) as pool, tempfile.TemporaryDirectory() as folder:
        times, _ = pool.map(partial(_on_two_ranks, Path(folder), rows), range(2))
    yield Result("EM on two ranks", f"{rows:,} x {DIM}, {COMPONENTS} components", times)

    yield from _iterations(_points(10 * rows)[0].numpy(), COMPONENTS, window)
    yield from _iterations(_documents(2 * rows)[0], TOPICS, window)
    for count in (500,) if quick else (2_500, 10_000):
        x, labels = _points(count, TOPICS, concentration=100.0)
        yield from fits(x.numpy(), labels.numpy())
        yield from fits(*_documents(count))


def _iterations(x: np.ndarray | sparse.csr_array, count: int, window: float) -> Iterator[Result]:
    few = x[: x.shape[0] // 10]
    small, large = _iteration(few, count), _iteration(x, count)
    vectors, shares = (np.random.rand(size, count).astype(x.dtype) for size in few.shape[::-1])
    if sparse.issparse(x):
        products = lambda: (few @ vectors, few.T @ shares)
    else:
        rows, vectors, shares = (torch.tensor(a) for a in (few, vectors, shares.T.copy()))
        products = lambda: (rows @ vectors, shares @ rows)
    pair = {"torch-vmf": small, "two products": products}
    yield Result("EM iteration", _case(few, count), median_seconds(pair, window))
    pair = {"torch-vmf": large, "ten times a tenth": lambda: [small() for _ in range(10)]}
    yield Result("EM scaling", _case(x, count), median_seconds(pair, window))


def _iteration(x: np.ndarray | sparse.csr_array, count: int) -> Callable[[], object]:
    data = prepare(read_shard(x, None, Ranks()))
    clusters = em.assign(data, data.x[:count].to_dense().double())
    return lambda: em.expect(data, em.maximize(data, clusters, torch.zeros_like(clusters.mass)))


def fits(
    x: np.ndarray | sparse.csr_array, labels: np.ndarray, count: int = TOPICS
) -> Iterator[Result]:
    """Whole fits with default settings, and how well their labels agree with the true ones."""
    methods = {
        "torch-vmf": lambda x: fit(x, count).responsibilities(x).argmax(-1),
        "KMeans(n_init=10)": lambda x: KMeans(count, n_init=10, random_state=0).fit_predict(x),
    }
    seconds, scores = {}, {}
    for name, method in methods.items():
        method(x[:500])  # Loads the kernels.
        start = time.perf_counter()
        found = method(x)
        seconds[name] = time.perf_counter() - start
        scores[name] = normalized_mutual_info_score(labels, found)
    yield Result("mixture fit", _case(x, count), seconds)
    yield Result("mixture labels", _case(x, count), scores, "normalised mutual information")


def _case(x: np.ndarray | sparse.csr_array, count: int) -> str:
    kind = "sparse " if sparse.issparse(x) else ""
    return f"{kind}{x.shape[0]:,} x {x.shape[1]:,}, {count} components"


def _points(
    rows: int, count: int = COMPONENTS, concentration: float = 300.0
) -> tuple[Tensor, Tensor]:
    """Clusters like those of text embeddings, and their labels."""
    torch.manual_seed(0)
    loc = normalize(torch.randn(count, DIM) + torch.randn(DIM), dim=-1)
    labels = torch.randint(count, (rows,))
    return tv.VonMisesFisher(loc[labels], concentration).sample(), labels


def _documents(rows: int, length: int = 100) -> tuple[sparse.csr_array, np.ndarray]:
    """Tf-idf vectors of words that follow Zipf's law, a fifth of them in their topic's order."""
    rng = np.random.default_rng(0)
    labels, orders = rng.integers(TOPICS, size=rows), rng.random((TOPICS, WORDS)).argsort()
    words = (WORDS ** rng.random((rows, length))).astype(int)
    words = np.where(rng.random(words.shape) < 0.2, orders[labels[:, None], words], words)
    places = np.arange(rows, dtype=np.int32).repeat(length), words.ravel().astype(np.int32)
    counts = sparse.csr_array((np.ones(words.size), places), (rows, WORDS))
    return sparse.csr_array(TfidfTransformer().fit_transform(counts)), labels


def _memory(rows: int) -> dict[str, float]:
    """What a whole fit, with its checks and its seeding, adds to the process's peak."""
    x = _points(rows)[0]
    with warnings.catch_warnings(action="ignore"):  # that EM has not converged
        peak = added_mebibytes(partial(fit, x, COMPONENTS, restarts=1, max_iterations=3))
    return {"torch-vmf": peak, "the data": x.nbytes / 2**20}


def _on_two_ranks(folder: Path, rows: int, rank: int) -> dict[str, float]:
    """A whole fit on two ranks of one thread, and then on rank 0 alone."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    x = _points(rows)[0]

    def seconds(x: Tensor, group: dist.ProcessGroup | None) -> float:
        fit(x[:200], 2, restarts=1, group=group)  # Loads the kernels, and lets the ranks meet.
        start = time.perf_counter()
        fit(x, COMPONENTS, generator=torch.Generator().manual_seed(0), group=group)
        return time.perf_counter() - start

    together = seconds(x.chunk(2)[rank], dist.group.WORLD)
    dist.destroy_process_group()
    return {} if rank else {"two ranks": together, "one process": seconds(x, None)}
