"""EM from one start.

The likelihood grows without limit as a component closes in on a few points. So EM maximises it
subject to one bound: a component whose own estimate of the concentration would rest on fewer than
five distinct points may be no tighter than the pooled estimate of all components, or 1.7 times that
if it has three or more.

Which components those are shows only as EM goes. The bounds stay fixed while it climbs, so the
likelihood never falls. When they have to change, it climbs anew from where it stands.
"""

import math

import torch
from torch import Tensor

from .copies import distinct_points
from .em import Dataset, Expectation, expect, extrapolate, maximize

# A component needs five points for a concentration of its own, less some room for the shares that
# other components have of them. Three or four of a small sample lie close by chance so often that
# the BIC would split a single cluster.
LEAST_POINTS = 4.4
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
        parameters = maximize(self.data, start, self.least_gaps)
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
        self.parameters = maximize(self.data, self.expectation, least_gaps)
        self.expectation = expect(self.data, self.parameters)
        self.gain, self.history = math.inf, [self.expectation.log_likelihood]
        self.reach, self.steps_since_jump = 4.0, 0

    def _bounds(self) -> Tensor:
        """A component that has found more points is freed, unless it has lost them twice."""
        return torch.where(self._rests_on_few() | (self.collapses > 1), self._least_gap(), 0)

    def _rests_on_few(self) -> Tensor:
        points = distinct_points(self.data, self.expectation)
        return (
            points.mean(0, True) < _LEAST_POINTS_TO_POOL if self.shared else points < LEAST_POINTS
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
