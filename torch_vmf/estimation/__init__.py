"""What samples of directions say about the distributions that they came from."""

from .comparison import compare_means
from .data import ArrayLike
from .ranks import Group
from .resultant import estimate_parameters
from .summary import AxialSummary, Summary, summarize, summarize_axes
from .uniformity import HypothesisTest, uniformity_test

__all__ = [
    "ArrayLike",
    "AxialSummary",
    "Group",
    "HypothesisTest",
    "Summary",
    "compare_means",
    "estimate_parameters",
    "summarize",
    "summarize_axes",
    "uniformity_test",
]
