"""What every benchmark yields."""

from typing import NamedTuple


class Result(NamedTuple):
    """One case. `values` maps each candidate to its cost in `unit`; the last one is the peer."""

    work: str
    case: str
    values: dict[str, float]
    unit: str = "s"
