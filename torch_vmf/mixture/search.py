"""EM from several starts, of which the best is run to convergence.

The likelihood grows without limit as a component closes in on a few points. So EM maximises it
subject to one bound: a component whose own estimate of the concentration would rest on fewer than
five distinct points may be no tighter than the pooled estimate of all components, or 1.7 times that
if it has three or more.

Which components those are shows only as EM goes. The bounds stay fixed while it climbs, so the
likelihood never falls. When they have to change, it climbs anew from where it stands.
"""

import heapq
import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from tqdm import tqdm

from ..estimation.data import Shard
from .copies import distinct_points
from .em import Dataset, Expectation, Parameters, assign, expect, extrapolate, maximize, prepare
from .seeding import choose_seeds

# A component needs five points for a concentration of its own, less some room for the shares that
# other components have of them. Three or four of a small sample lie close by chance so often that
# the BIC would split a single cluster.
_LEAST_POINTS = 4.4
# What three or four may have over the pooled estimate. Hornik and Grün's (2014) five clusters of
# household spending need over 1.5, and more would split small samples more often.
_ALLOWANCE = 1.7
_LEAST_POINTS_TO_POOL = 2.5  # three points for the average component, with such room
# The pooled estimate depends a little on the bounds. They follow it to this relative error.
_POOLING_TOLERANCE = 1e-3
_MOST_REVISIONS = 10
_SLOW = 0.6  # Where each gain is this much of the last, extrapolating is worth its E step.


class Run:
    """EM from a first E step.

    Attributes:
        least_gaps: the bounds: for each component or, if `shared`, for all. 0 is no bound.
        history: the log-likelihood after each iteration under the present bounds.
        gain: what the last plain step added to it.
        reach: how many steps ahead the next jump may go. It grows as jumps succeed.
    """

    history: list[float]
    gain: float
    reach: float

    def __init__(self, data: Dataset, start: Expectation, shared: bool) -> None:
        self.data, self.expectation, self.shared = data, start, shared
        self.collapses, self.revisions = start.mass.new_zeros(1 if shared else len(start.mass)), 0
        self._climb_anew(self._bounds())

    def iterate(self) -> None:
        collapsed = (self.least_gaps == 0) & self._rests_on_few()
        if collapsed.any():
            self.collapses += collapsed
            return self._climb_anew(torch.where(collapsed, self._least_gap(), self.least_gaps))
        earlier, last_gain = self.expectation, self.gain
        self.gain = self._step(earlier)
        self.steps_since_jump += 1
        if self.steps_since_jump > 2 and self.gain > _SLOW * last_gain > 0:
            self._jump(earlier, math.sqrt(self.gain / last_gain))

    def revise_bounds(self) -> bool:
        """Bring the bounds up to date once EM has converged, and say if it has to go on."""
        if self.revisions == _MOST_REVISIONS:
            return False
        bounds, gaps = self._bounds(), self.expectation.gaps(self.shared)
        old, new = gaps.maximum(self.least_gaps), gaps.maximum(bounds)
        if torch.allclose(old, new, rtol=_POOLING_TOLERANCE, atol=0):
            return False
        self.revisions += 1
        self._climb_anew(bounds)
        return True

    def _step(self, start: Expectation) -> float:
        """An M and an E step, which are kept unless they lose.

        From the present sums only rounding can make them lose, and then EM has converged.
        """
        parameters = maximize(start, self.least_gaps)
        expectation = expect(self.data, parameters)
        gain = expectation.log_likelihood - self.history[-1]
        if gain >= 0:
            self.parameters, self.expectation = parameters, expectation
            self.history.append(expectation.log_likelihood)
        return gain

    def _jump(self, earlier: Expectation, rate: float) -> None:
        """Aitken's acceleration: go to where steps that shrink at this rate would end."""
        self.steps_since_jump, now = 0, self.expectation
        factor = min(self.reach, rate / (1 - rate) if rate < 1 else math.inf)
        ahead = extrapolate(earlier, now, factor)
        is_tame = (ahead.mass > now.mass / 2).all() and (ahead.gaps() > now.gaps() / 2).all()
        if is_tame and self._step(ahead) >= 0:
            self.history.pop(-2)  # The jump counts as part of its iteration.
            self.reach = max(self.reach, 2 * factor)
        else:
            self.reach = max(1, factor / 4)

    def _climb_anew(self, least_gaps: Tensor) -> None:
        self.least_gaps = least_gaps
        self.parameters = maximize(self.expectation, least_gaps)
        self.expectation = expect(self.data, self.parameters)
        self.gain, self.history = math.inf, [self.expectation.log_likelihood]
        self.reach, self.steps_since_jump = 4.0, 0

    def _bounds(self) -> Tensor:
        """A component that has found more points is freed, unless it has lost them twice."""
        return torch.where(self._rests_on_few() | (self.collapses > 1), self._least_gap(), 0)

    def _rests_on_few(self) -> Tensor:
        points = distinct_points(self.data, self.expectation)
        return (
            points.mean(0, True) < _LEAST_POINTS_TO_POOL if self.shared else points < _LEAST_POINTS
        )

    def _least_gap(self) -> Tensor:
        """Gaps are pooled as variances are. With too few points, the whole sample's serves."""
        points, gaps = distinct_points(self.data, self.expectation), self.expectation.gaps()
        whole = gaps.new_tensor(self.data.gap)
        if self.shared or points.mean() < _LEAST_POINTS_TO_POOL:
            return whole.clamp(min=torch.finfo(whole.dtype).eps)
        pooled = points @ gaps / (points - 1).clamp(min=0).sum()
        least = pooled / (points - 1).clamp(1, _ALLOWANCE)
        return least.minimum(whole).clamp(min=torch.finfo(whole.dtype).eps)


# Successive halving: all starts get the first iterations, the best third get more, and then the
# best is run to convergence. A start's turn also ends once it gains less than the tolerance.
_FIRST_ITERATIONS = 8
_SECOND_ITERATIONS = 32
_SCREENING_TOLERANCE = 1e-4
_SMALL_PROBLEM = 2**16  # Below this n d K there are many local optima, and starts cost little.
_LEAST_GAP_IN_EPS = 512  # Sums give a gap to a few eps, and so a smaller one to worse than 1%.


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


def search(
    shard: Shard,
    options: Options,
    init: Parameters | None,
    generator: Generator | None,
    progress: bool,
) -> tuple[Parameters, Convergence]:
    """The best parameters found, heaviest component first. All ranks get those of rank 0."""
    shard.ranks.check_same(**asdict(options), **{"having an init": init is not None})
    with torch.no_grad(), torch.autocast(shard.x.device.type, enabled=False):
        data, count = prepare(shard), int(options.components)
        if count > data.points:
            raise ValueError(
                f"there are more components ({count}) than distinct points with weight "
                f"({data.points})"
            )
        starts: Iterable[Expectation]
        if init is None:
            usual = 50 if data.points * data.x.shape[1] * count < _SMALL_PROBLEM else 10
            total = 1 if count == 1 else options.restarts or usual
            starts = (assign(data, seeds) for seeds in choose_seeds(data, count, total, generator))
        else:
            total, starts = 1, [expect(data, _of_first_rank(data, init))]
        best = _best_run(data, starts, total, options, progress and data.ranks.rank == 0)
    _check_resolved(best)
    logits, loc, k = (part.to(data.dtype) for part in _of_first_rank(data, best.parameters))
    order = logits.argsort(descending=True, stable=True)
    report = Convergence(best.gain <= options.tolerance, len(best.history), tuple(best.history))
    return Parameters(
        logits[order], loc[order].contiguous(), k if best.shared else k[order]
    ), report


def _best_run(
    data: Dataset, starts: Iterable[Expectation], total: int, options: Options, progress: bool
) -> Run:
    finalists = math.ceil(total / 3)
    bar = tqdm(
        desc="EM",
        total=total + finalists,
        unit="run",
        disable=not progress,
        delay=3,
        miniters=0,  # so that it is redrawn within a run
        leave=None,  # It is cleared if it sits below the caller's own bar.
    )

    def advance(run: Run, tolerance: float, iterations: int = options.max_iterations) -> Run:
        while len(run.history) < min(iterations, options.max_iterations):
            if run.gain > tolerance:
                run.iterate()
            elif not run.revise_bounds():
                break
            status = f"iteration {len(run.history)}, log-likelihood {run.history[-1]:.6f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)
        return run

    def screen(runs: Iterable[Run], iterations: int, kept: int) -> list[Run]:
        def each() -> Iterator[Run]:
            for run in runs:
                yield advance(run, max(options.tolerance, _SCREENING_TOLERANCE), iterations)
                bar.update()

        return heapq.nlargest(kept, each(), key=lambda run: run.history[-1])

    with bar:
        runs = (Run(data, start, options.shared_concentration) for start in starts)
        (best,) = screen(screen(runs, _FIRST_ITERATIONS, finalists), _SECOND_ITERATIONS, 1)
        return advance(best, options.tolerance)


def _of_first_rank(data: Dataset, parameters: Parameters) -> Parameters:
    parts = (part.to(data.weights) for part in parameters)
    return Parameters(*(data.ranks.sum(part * (data.ranks.rank == 0)) for part in parts))


def _check_resolved(run: Run) -> None:
    gaps = run.expectation.gaps(run.shared).maximum(run.least_gaps)
    least = _LEAST_GAP_IN_EPS * torch.finfo(gaps.dtype).eps
    if gaps.min() < least:
        raise ValueError(
            "x has a cluster of identical points, or one so tight that a mixture cannot resolve "
            f"its concentration (above {(run.data.x.shape[1] - 1) / (2 * least):.0e}). Fit that "
            "cluster alone, with VonMisesFisher.fit."
        )


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, but is {count!r}")
