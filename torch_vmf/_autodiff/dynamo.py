"""Hides the rules from Dynamo, which refuses a Function with a `jvp`.

The compiler's later stages still trace through them. This module imports Dynamo, which takes
seconds, so it is itself imported only from code that Dynamo is tracing.
"""

from typing import Any

import torch

from .rule import RULES


@torch.compiler.allow_in_graph
def apply_opaquely(name: str, *args: Any) -> Any:
    return RULES[name].general.apply(*args)
