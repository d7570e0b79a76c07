"""Hides the ops' Functions from Dynamo, which refuses one that has a `jvp`.

The compiler's later stages still trace through them. This module imports Dynamo, which takes
seconds, so it is itself imported only from code that Dynamo is tracing.
"""

from typing import Any

import torch

from .op import FUNCTIONS


@torch.compiler.allow_in_graph
def apply_opaquely(name: str, *args: Any) -> Any:
    return FUNCTIONS[name].apply(*args)
