"""What a sample of directions says about the one law that it came from."""

from .data import ArrayLike
from .resultant import estimate_parameters
from .summary import Summary, summarize

__all__ = ["ArrayLike", "Summary", "estimate_parameters", "summarize"]
