"""EM from several starts, of which the best is run to convergence."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from .._inverse_ratio import solve_concentration
from ..estimation.resultant import resultant
from .dataset import Dataset
from .em import Parameters, expect, maximize
from .seeding import choose_seeds

# Candidates for each seed, by turns. Many find every cluster in high dimensions, where distances
# differ little; few make the starts differ.
_TRIALS = (32, 1, 4)
_SCREENING_TOLERANCE = 1e-4  # Starts are compared once they gain less than this.
_HARD = 1e15  # At this concentration each point belongs to its nearest seed alone.


class Convergence(NamedTuple):
    """How EM went from the start that won.

    `log_likelihoods` holds the mean log-density of the points, with respect to the uniform law,
    after each iteration.
    """

    converged: bool
    iterations: int
    log_likelihoods: tuple[float, ...]


class Run:
    """EM from one set of seeds."""

    def __init__(self, data: Dataset, seeds: Tensor, concentration: Tensor) -> None:
        nearest = Parameters(seeds.new_zeros(len(seeds)), seeds, seeds.new_full((1,), _HARD))
        self.data, self.gain = data, math.inf
        self.parameters = maximize(expect(data, nearest), concentration)
        self.expectation = expect(data, self.parameters)
        self.history = [self.expectation.log_likelihood]

    def iterate(self) -> None:
        self.parameters = maximize(self.expectation, self.parameters.concentration)
        self.expectation = expect(self.data, self.parameters)
        self.gain = self.expectation.log_likelihood - self.history[-1]
        self.history.append(self.expectation.log_likelihood)


def search(
    x: Tensor,
    weights: Tensor,
    components: int,
    shared: bool,
    restarts: int,
    max_iterations: int,
    tolerance: float,
    generator: Generator | None,
    progress: bool,
) -> tuple[Parameters, Convergence]:
    """The best parameters found for checked points (n, d) with weights (n,)."""
    overall, data = resultant(x, weights), Dataset(x, weights)
    if components > len(data.distinct):
        raise ValueError(
            f"there are more components ({components}) than distinct points with weight "
            f"({len(data.distinct)})"
        )
    start = solve_concentration(x.shape[1], overall.length, overall.gap)
    start = start.expand(1 if shared else components)
    restarts = 1 if components == 1 else restarts
    # The bar appears only once a fit has run for some seconds. Zero `miniters` lets it redraw
    # between starts.
    bar = tqdm(desc="EM", total=restarts + 1, unit="run", delay=3, miniters=0, disable=not progress)

    def advance(run: Run, tolerance: float) -> Run:
        while run.gain > tolerance and len(run.history) < max_iterations:
            run.iterate()
            status = f"iteration {len(run.history)}, log-likelihood {run.history[-1]:.6f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)
        bar.update()
        return run

    with bar, torch.autocast(x.device.type, enabled=False):
        trials = itertools.islice(itertools.cycle(_TRIALS), restarts)
        runs = (Run(data, choose_seeds(data, components, t, generator), start) for t in trials)
        screened = (advance(run, max(tolerance, _SCREENING_TOLERANCE)) for run in runs)
        best = advance(max(screened, key=lambda run: run.history[-1]), tolerance)
    report = Convergence(best.gain <= tolerance, len(best.history), tuple(best.history))
    return best.parameters, report
