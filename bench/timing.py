"""How every benchmark here measures time."""

import statistics
import timeit
from collections.abc import Callable

_ROUNDS = 25


def median_seconds(functions: dict[str, Callable[[], object]], window: float) -> dict[str, float]:
    """Each function's median time in about `window` seconds of calls, after one to warm up.

    The functions take turns, so that a machine whose speed drifts slows them all alike.
    """
    timers = {name: timeit.Timer(function) for name, function in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for timer in timers.values():
        timer.timeit(1)
    for rounds in range(1, _ROUNDS + 1):
        for name, timer in timers.items():
            spent = sum(times[name])
            while spent < window * rounds / _ROUNDS:
                times[name].append(timer.timeit(1))
                spent += times[name][-1]
    return {name: statistics.median(seconds) for name, seconds in times.items()}
