"""EM from several starts, of which the best is run to convergence."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from tqdm import tqdm

from .._data import NO_SCATTER
from .dataset import Dataset
from .em import Parameters, expect, maximize
from .seeding import choose_seeds

# The surplus and the trials of `choose_seeds`, by turns. Thorough seeding finds every cluster in
# high dimensions, where distances differ little; plain seeding makes the starts differ.
_STYLES = ((3, 4), (2, 4), (1, 2))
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

    def __init__(self, data: Dataset, seeds: Tensor, shared: bool) -> None:
        nearest = Parameters(seeds.new_zeros(len(seeds)), seeds, seeds.new_full((1,), _HARD))
        self.data, self.gain = data, math.inf
        self.parameters = maximize(
            expect(data, nearest), seeds.new_zeros(1 if shared else len(seeds))
        )
        self.expectation = expect(data, self.parameters)
        self.history = [self.expectation.log_likelihood]

    def iterate(self) -> None:
        parameters = maximize(self.expectation, self.parameters.concentration)
        expectation = expect(self.data, parameters)
        self.gain = expectation.log_likelihood - self.history[-1]
        if self.gain >= 0:  # Otherwise rounding has the last word, and the run is over.
            self.parameters, self.expectation = parameters, expectation
            self.history.append(expectation.log_likelihood)


def search(
    x: Tensor,
    weights: Tensor,
    components: int,
    shared: bool,
    restarts: int | None,
    max_iterations: int,
    tolerance: float,
    generator: Generator | None,
    progress: bool,
) -> tuple[Parameters, Convergence]:
    """The best parameters found for checked points (n, d) with weights (n,)."""
    data = Dataset(x, weights)
    if len(data.distinct) == 1:
        raise ValueError(NO_SCATTER)
    if components > len(data.distinct):
        raise ValueError(
            f"there are more components ({components}) than distinct points with weight "
            f"({len(data.distinct)})"
        )
    if components == 1:
        restarts = 1
    elif restarts is None:  # Small samples have many local optima, and cost little.
        restarts = 50 if len(data.distinct) * x.shape[1] * components < 2**16 else 10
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
        styles = itertools.islice(itertools.cycle(_STYLES), restarts)
        runs = (Run(data, choose_seeds(data, components, *s, generator), shared) for s in styles)
        screened = (advance(run, max(tolerance, _SCREENING_TOLERANCE)) for run in runs)
        best = advance(max(screened, key=lambda run: run.history[-1]), tolerance)
    report = Convergence(best.gain <= tolerance, len(best.history), tuple(best.history))
    return best.parameters, report
