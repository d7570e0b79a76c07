"""EM from several starts, of which the best is run to convergence."""

import itertools
import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from tqdm import tqdm

from .._precision import result_dtype
from .._validation import check_generator
from ..estimation.data import ArrayLike, as_points, as_weights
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


@dataclass(frozen=True)
class Options:
    """As `VonMisesFisherMixture.fit` describes them."""

    shared: bool
    restarts: int | None
    max_iterations: int
    tolerance: float
    progress: bool

    def __post_init__(self) -> None:
        if self.restarts is not None:
            _check_count("restarts", self.restarts)
        _check_count("max_iterations", self.max_iterations)
        if not isinstance(self.tolerance, numbers.Real) or not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and at least 0, but is {self.tolerance!r}")


class Run:
    """EM from one set of seeds."""

    def __init__(self, data: Dataset, seeds: Tensor, shared: bool) -> None:
        nearest = Parameters(seeds.new_zeros(len(seeds)), seeds, seeds.new_full((1,), _HARD))
        self.data, self.shared, self.first = data, shared, expect(data, nearest)
        self.held = seeds.new_zeros(len(seeds), dtype=torch.bool)
        self._start()

    def _start(self) -> None:
        loose = self.first.mass.new_zeros(1 if self.shared else len(self.held))
        self.parameters = maximize(self.first, loose, self.held)
        self.expectation = expect(self.data, self.parameters)
        self.gain, self.history = math.inf, [self.expectation.log_likelihood]
        self.suspects = self.first.lopsided
        self._hold_collapsed()

    def _hold_collapsed(self) -> None:
        """Start again if a component has closed in on one heavy point."""
        self.suspects = (self.suspects | self.expectation.lopsided) & ~self.held
        collapsed = self.suspects & self.expectation.thin
        if not self.shared and collapsed.any():
            self.held = self.held | collapsed
            self._start()

    def iterate(self) -> None:
        parameters = maximize(self.expectation, self.parameters.concentration, self.held)
        expectation = expect(self.data, parameters)
        self.gain = expectation.log_likelihood - self.history[-1]
        if self.gain >= 0:  # Otherwise rounding has the last word, and the run is over.
            self.parameters, self.expectation = parameters, expectation
            self.history.append(expectation.log_likelihood)
            self._hold_collapsed()


def search(
    x: ArrayLike,
    weights: ArrayLike | None,
    components: int,
    options: Options,
    generator: Generator | None,
) -> tuple[Parameters, Convergence]:
    """The best parameters found, heaviest component first, in the dtype of `x` or float32."""
    _check_count("components", components)
    check_generator(generator)
    x = as_points(x).detach()
    data = Dataset(x, as_weights(weights, x).detach())
    if components > len(data.distinct):
        raise ValueError(
            f"there are more components ({components}) than distinct points with weight "
            f"({len(data.distinct)})"
        )
    with torch.autocast(x.device.type, enabled=False):
        best = _best_run(data, int(components), options, generator)
    logits, loc, k = (parameter.to(result_dtype(x.dtype)) for parameter in best.parameters)
    order = logits.argsort(descending=True, stable=True)
    report = Convergence(best.gain <= options.tolerance, len(best.history), tuple(best.history))
    return Parameters(logits[order], loc[order], k if options.shared else k[order]), report


def _best_run(data: Dataset, count: int, options: Options, generator: Generator | None) -> Run:
    # Small samples have many local optima, and cost little.
    usual = 50 if len(data.distinct) * data.x.shape[1] * count < 2**16 else 10
    restarts = 1 if count == 1 else options.restarts or usual
    bar = tqdm(
        desc="EM",
        total=restarts + 1,
        unit="run",
        disable=not options.progress,
        delay=3,
        miniters=0,  # so that it is redrawn within a run
        leave=None,  # It is cleared if it sits below the caller's own bar.
    )

    def advance(run: Run, tolerance: float) -> Run:
        while run.gain > tolerance and len(run.history) < options.max_iterations:
            run.iterate()
            status = f"iteration {len(run.history)}, log-likelihood {run.history[-1]:.6f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)
        bar.update()
        return run

    with bar:
        styles = itertools.islice(itertools.cycle(_STYLES), restarts)
        runs = (Run(data, choose_seeds(data, count, *s, generator), options.shared) for s in styles)
        screened = (advance(run, max(options.tolerance, _SCREENING_TOLERANCE)) for run in runs)
        return advance(max(screened, key=lambda run: run.history[-1]), options.tolerance)


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, but is {count!r}")
