"""The search for the likeliest mixture: one seeding, and then swaps.

EM cannot move a component to a cluster that its start has missed. A swap can: it adds components
where they gain most, and merges as many pairs where that costs least.
"""

import math
import numbers
import warnings
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Generator
from tqdm import tqdm

from .candidates import Candidates, propose, survey
from .em import Dataset, Expectation, Parameters, assign, expect, join
from .merging import cheapest_pairs, merge, merge_costs
from .run import Run
from .sampling import Draws, subsample
from .seeding import choose_seeds

# The first iterations take a subsample of large data.
_LEAST_POOL = 2**13
_POOL_PER_COMPONENT = 128
# Small problems have many local optima, and cheap seedings. Their number is this divided by n d K.
_SEEDING_BUDGET = 2**17
_MOST_SEEDINGS = 50
_SHARED_SEEDINGS = 3  # Swaps do less for components that cannot differ in width.
_FIRST_BACKGROUND = 0.1
# Until the search ends, EM stops at this gain or after this many iterations.
_ROUGH_TOLERANCE = 1e-4
_ROUGH_ITERATIONS = 30
_SETTLING_ITERATIONS = 4  # between adding components and merging others
_PATIENCE = 10  # A swap is given up once it trails by this many times its last gain.
# Gains over costs, both estimated before EM. Between these ratios, only the best swap is tried.
_HOPELESS, _PROMISING = 1 / 16, 1 / 4
# A round fails if it adds less than this to the mean log-density, or this share of its costs.
_LEAST_PROGRESS, _LEAST_SHARE = 3e-4, 0.03
_CLEAR_PROGRESS = 100  # in the sum over all points. In large data, a small cluster adds no more.
_MOST_FAILURES = 3  # in a row
_MOST_ROUNDS = 30
_LEAST_GAP_IN_EPS = 512  # Sums give a gap to a few eps, and so a smaller one to worse than 1%.
_NOISE = 1e-6  # the most that rounding takes from a mean log-density


class Convergence(NamedTuple):
    """How EM went from the start that won, since its bounds on the concentrations last changed.

    Attributes:
        converged: whether the last iteration gained no more than the tolerance.
        iterations: how many there were.
        log_likelihoods: the mean log-density of the points after each, with respect to the uniform
            distribution.
    """

    converged: bool
    iterations: int
    log_likelihoods: tuple[float, ...]


@dataclass(frozen=True)
class Options:
    """As `VonMisesFisherMixture.fit` describes them. All ranks must have the same."""

    components: int
    shared_concentration: bool
    background: bool
    restarts: int | None
    max_iterations: int
    tolerance: float

    def __post_init__(self) -> None:
        _check_count("components", self.components)
        if self.restarts is not None:
            _check_count("restarts", self.restarts)
        _check_count("max_iterations", self.max_iterations)
        if not isinstance(self.tolerance, numbers.Real) or not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and at least 0, but is {self.tolerance!r}")

    def rough(self) -> Self:
        """For a search whose result is only another EM's start."""
        return replace(self, tolerance=max(self.tolerance, _ROUGH_TOLERANCE))


def search(
    data: Dataset,
    options: Options,
    init: Parameters | None,
    generator: Generator | None,
    progress: bool,
) -> tuple[Parameters, Convergence]:
    """The best parameters found, in the columns of `data`. All ranks get those of rank 0.

    The components keep the order of `init`. Without one, the heaviest comes first.
    """
    data.ranks.check_same(**asdict(options), **{"having an init": init is not None})
    if options.components > data.points:
        raise ValueError(
            f"there are more components ({options.components}) than distinct points with weight "
            f"({data.points})"
        )
    with progress_bar(data, progress) as bar:
        searcher = _Search(data, options, bar)
        run = searcher.explore(Draws(data, generator)) if init is None else searcher.resume(init)
        searcher.advance(run, options.tolerance, options.max_iterations)
    _check_resolved(run)
    report = Convergence(run.gain <= options.tolerance, len(run.history), tuple(run.history))
    log_weights, loc, k, background = _of_first_rank(data, run.parameters)
    if init is None:
        order = log_weights.argsort(descending=True, stable=True)
        log_weights, loc, k = log_weights[order], loc[order], k if run.shared else k[order]
    return Parameters(log_weights, loc, k, background), report


def progress_bar(data: Dataset, is_wanted: bool) -> tqdm:
    """It is cleared at the end if it sits below the caller's own bar."""
    is_shown = is_wanted and data.ranks.rank == 0
    return tqdm(desc="EM", unit=" iterations", disable=not is_shown, delay=3, leave=None)


def warn_unless_converged(converged: bool, iterations: int) -> None:
    if not converged:
        message = f"EM has not converged in {iterations} iterations: raise max_iterations"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


@dataclass(frozen=True)
class _Search:
    data: Dataset
    options: Options
    bar: tqdm

    def resume(self, init: Parameters) -> Run:
        """The first iteration's gain is measured from `init`, so that one can show convergence."""
        start = expect(self.data, _of_first_rank(self.data, init))
        run = self._run(self.data, start)
        if (gain := run.history[0] - start.log_likelihood) > -_NOISE:  # or `init` broke a bound
            run.gain = gain
        return run

    def explore(self, draws: Draws) -> Run:
        """The best of all restarts, on all rows."""
        data, count = self.data, int(self.options.components)
        if count == 1 and not (self.options.background or data.is_axial):
            return self._run(data, assign(data, data.weights.new_zeros(1, data.x.shape[1])))
        if self.options.restarts is None:
            seedings = min(_MOST_SEEDINGS, _SEEDING_BUDGET // (data.points * data.dim * count))
            least = _SHARED_SEEDINGS if self.options.shared_concentration else 1
            return self._restart(range(max(least, seedings)), draws)
        starts = (range(index, index + 1) for index in range(self.options.restarts))
        return max((self._restart(styles, draws) for styles in starts), key=_log_likelihood)

    def advance(
        self,
        run: Run,
        tolerance: float = _ROUGH_TOLERANCE,
        iterations: int = _ROUGH_ITERATIONS,
        rival: float = -math.inf,
    ) -> Run:
        """EM, until it converges or cannot hope to reach the rival's log-likelihood."""
        while len(run.history) < min(iterations, self.options.max_iterations):
            if run.gain <= max(tolerance, self.options.tolerance):
                if not run.revise_bounds():
                    break
            elif rival - run.history[-1] > _PATIENCE * run.gain:
                break
            else:
                run.iterate()
            self.bar.set_postfix_str(f"log-likelihood {run.history[-1]:.6f}", refresh=False)
            self.bar.update()
        return run

    def _restart(self, styles: range, draws: Draws) -> Run:
        size = max(_LEAST_POOL, _POOL_PER_COMPONENT * self.options.components)
        pool = subsample(self.data, size, draws)
        if self.options.shared_concentration and self.options.background:
            # Seeds begin wide, and no narrow source could gain beside them at their concentration.
            free = replace(self, options=replace(self.options, shared_concentration=False))
            run = self.advance(self._run(self.data, free._restart(styles, draws).expectation))
        else:
            run = self._seed(pool, styles, draws)
        if run.data is not self.data:  # Swaps would fit its noise, and it may lack small clusters.
            run = self.advance(self._run(self.data, expect(self.data, run.parameters)))
        return self._swap(run, pool, draws)

    def _seed(self, data: Dataset, styles: range, draws: Draws) -> Run:
        """The best of these seedings, after some EM."""
        best: list[Run] = []
        for style in styles:
            start = assign(data, choose_seeds(data, int(self.options.components), style, draws))
            if self.options.background:
                start = start._replace(background=_FIRST_BACKGROUND / (1 - _FIRST_BACKGROUND))
            rival = best[0].history[-1] if best else -math.inf
            run = self.advance(self._run(data, start), rival=rival)
            best = best if run.history[-1] <= rival else [run]
        return best[0]

    def _swap(self, run: Run, pool: Dataset, draws: Draws) -> Run:
        most, failures = math.ceil(self.options.components / 4), 0
        least = min(_LEAST_PROGRESS, _CLEAR_PROGRESS / run.data.points)
        surveyed_run, tried = None, run.parameters.loc[:0]
        for _ in range(_MOST_ROUNDS):
            if run is not surveyed_run:
                costs, partners = merge_costs(run)
                if not len(costs := costs[cheapest_pairs(costs, partners)]):
                    break  # One component has nothing to merge with.
                surveyed, surveyed_run = survey(run, pool, draws), run
            found = propose(run, surveyed, min(most, len(costs)), tried, draws)
            if not (found.gains[:1] > _HOPELESS * costs[0]).any():
                break
            count = max(1, int((found.gains > _PROMISING * costs[: len(found.gains)]).sum()))
            # After a failure the new components may not merge, which would only undo the swap.
            trial = self._exchange(run, found.take(slice(count)), spare=failures > 0)
            progress = trial.history[-1] - run.history[-1]
            if progress > max(least, _LEAST_SHARE * float(costs[:count].sum())):
                failures, tried = 0, tried[:0]
            else:
                tried = torch.cat([tried, found.loc[: count if failures else 0]])
                most, failures = max(1, count // 2), failures + 1
            run = max(run, trial, key=_log_likelihood)
            if failures == _MOST_FAILURES:
                break
        return run

    def _exchange(self, run: Run, new: Candidates, spare: bool) -> Run:
        """Add these components, and merge as many pairs."""
        data, count = run.data, int(self.options.components)
        trial = self._run(data, expect(data, join(run.parameters, new.parameters)))
        self.advance(trial, iterations=_SETTLING_ITERATIONS)
        while (excess := len(trial.expectation.mass) - count) > 0:
            costs, partners = merge_costs(trial, spared=len(new.gains) * spare)
            pairs = cheapest_pairs(costs, partners)
            # Where two pairs meet, one that is nearly as cheap saves another round.
            limit = costs[pairs[:excess][-1]]
            pairs = pairs[costs[pairs] <= limit + limit.abs() / 4]
            merged = merge(trial.expectation, pairs, partners, excess, data.is_axial)
            trial = self._run(data, merged)
        return self.advance(trial, rival=run.history[-1])

    def _run(self, data: Dataset, start: Expectation) -> Run:
        return Run(data, start, self.options.shared_concentration)


def _log_likelihood(run: Run) -> float:
    return run.history[-1]


def _of_first_rank(data: Dataset, parameters: Parameters) -> Parameters:
    parts = (part.to(data.weights) for part in parameters[:3])
    log_weights, loc, k = (data.ranks.sum(part * (data.ranks.rank == 0)) for part in parts)
    return Parameters(log_weights, loc, k, data.ranks.gather(parameters.background)[0])


def _check_resolved(run: Run) -> None:
    gaps = run.expectation.gaps(run.shared).maximum(run.least_gaps)
    least = _LEAST_GAP_IN_EPS * torch.finfo(gaps.dtype).eps
    if gaps.min() < least:
        raise ValueError(
            "x has a cluster of identical points, or one so tight that a mixture cannot resolve "
            f"its concentration (above {(run.data.dim - 1) / (2 * least):.0e}). Fit that "
            "cluster alone, with VonMisesFisher.fit."
        )


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, but is {count!r}")
