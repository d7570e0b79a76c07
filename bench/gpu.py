"""The GPU's table: `python -m bench.gpu` on any CUDA machine."""

import argparse
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal
from torch.nn.functional import normalize

import torch_vmf as tv

from . import wide
from .result import Result
from .step import CASES, direction_step, normal_step, spherical_step
from .timing import median_seconds

Work = Callable[[], object]

DEVICE = "cuda"
SAMPLE, PORTABLE, EAGER, GRAPH = "sample", "sample, by back end", "step, eager", "step, in a graph"
DIRECTION_EAGER, DIRECTION_GRAPH = "from_direction " + EAGER, "from_direction " + GRAPH
COMPILED, EVERY_LAW = "from_direction step, reduce-overhead", "draw, log_prob and backward"
# The most time over the peer's.
TARGETS = {SAMPLE: 1.25, PORTABLE: 1 / 3, EAGER: 1.5, GRAPH: 1.5}
TARGETS |= {DIRECTION_EAGER: 1.2, DIRECTION_GRAPH: 1.2}
_STEPS = [(direction_step, DIRECTION_EAGER, DIRECTION_GRAPH), (spherical_step, EAGER, GRAPH)]
_CALLS = 20  # between waits for the device, which would otherwise be much of what is timed


def results(quick: bool) -> Iterator[Result]:
    """The most important come first."""
    window = 0.02 if quick else 0.25
    for (build, eager, graph), (batch, dim) in product(_STEPS, CASES[:1] if quick else CASES):
        steps = {
            "torch-vmf": build(tv.VonMisesFisher, batch, dim, DEVICE),
            "Normal": normal_step(batch, dim, DEVICE),
        }
        case = f"batch={batch} d={dim}"
        yield Result(eager, case, _seconds(steps, window))
        graphs = {name: _captured(step) for name, step in steps.items()}
        yield Result(graph, case, _seconds(graphs, window))

    # No eager call has had this dimension, so the compiled step must make its own constants.
    steps = {
        "torch-vmf": direction_step(tv.VonMisesFisher, 256, 32, DEVICE, mode="reduce-overhead"),
        "Normal": normal_step(256, 32, DEVICE, mode="reduce-overhead"),
    }
    yield Result(COMPILED, "batch=256 d=32", _seconds(steps, window))

    elements, dims = (2**16, [64]) if quick else (2**26, [64, 256, 768, 1024, 4096])
    for dtype, dim in product(("float32", "bfloat16"), dims):
        ours, portable, randn = _draws(elements // dim, dim, getattr(torch, dtype))
        case = f"{dtype} d={dim}"
        yield Result(SAMPLE, case, _seconds({"torch-vmf": ours, "torch.randn": randn}, window))
        yield Result(PORTABLE, case, _seconds({"triton": ours, "portable": portable}, window))

    for name, law in wide.CASES.items():
        ours = _draw_and_score(law.build, *law.parameters(256))
        peer = _draw_and_score(Normal, torch.randn(256, wide.DIM), 1 + torch.rand(256, wide.DIM))
        yield Result(EVERY_LAW, name, _seconds({"torch-vmf": ours, "Normal": peer}, window))


def _draw_and_score(build: Callable[..., Distribution], *parameters: Tensor) -> Work:
    """Construction, a sample, its log-density, and the backward pass of both."""
    leaves = [parameter.to(DEVICE).requires_grad_() for parameter in parameters]

    def work() -> None:
        law = build(*leaves, validate_args=False)
        x = law.rsample() if law.has_rsample else law.sample()
        loss = x.sum() + law.log_prob(x).sum()
        if loss.requires_grad:
            torch.autograd.grad(loss, leaves)

    return work


def _draws(rows: int, dim: int, dtype: torch.dtype) -> tuple[Work, Work, Work]:
    loc = normalize(torch.randn(dim, device=DEVICE), dim=-1).to(dtype)
    law = tv.VonMisesFisher(loc, float(dim), validate_args=False)

    def on(backend: str) -> Work:
        return tv.use_backend(backend)(lambda: law.sample((rows,)))

    return on("triton"), on("portable"), lambda: torch.randn(rows, dim, dtype=dtype, device=DEVICE)


def _captured(step: Work) -> Work:
    """`step` must have run before, and must outlive the result: it owns the graph's inputs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _seconds(works: dict[str, Work], window: float) -> dict[str, float]:
    def finished(work: Work) -> Work:
        def run() -> None:
            for _ in range(_CALLS):
                work()
            torch.cuda.synchronize()

        return run

    times = median_seconds({name: finished(work) for name, work in works.items()}, window)
    return {name: seconds / _CALLS for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes and short windows")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch finds none.\n")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Work | Case | Ours, us | Peer | Peer, us | Ratio | Target | Met |\n" + "|---" * 8 + "|"
    )
    for result in results(args.quick):
        (_, ours), (peer, theirs) = result.values.items()
        ratio, target = ours / theirs, TARGETS.get(result.work)
        verdict = f"{target:.3g} | {'yes' if ratio <= target else 'no'}" if target else " | "
        print(
            f"| {result.work} | {result.case} | {ours * 1e6:.1f} | {peer} | {theirs * 1e6:.1f} "
            f"| {ratio:.3g} | {verdict} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
