"""Ops that programs exported by earlier releases name, in terms of those that replaced them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._core.gradients import Limit
from ._exponential import Covariance, FirstCumulants, LogPartition, Mean
from ._symmetric.tails import AngleLogProb, AngleMoment

_library = torch.library.Library("torch_vmf", "FRAGMENT")


def _replace(schema: str, new: Callable[..., object], dropped: int = 0) -> None:
    """The new op takes the same arguments, but for the last `dropped`."""
    name = _library.define(schema)
    _library.impl(
        name, lambda *args: new(*args[: len(args) - dropped]), "CompositeImplicitAutograd"
    )


def _moment_about(
    k: Tensor, centre: Tensor, family: str, dim: int, variable: int, power: int
) -> Tensor:
    given = k, family, dim, torch.float64, variable
    offset = AngleMoment.registered(*given, 1, 0) - centre
    return offset if power == 1 else AngleMoment.registered(*given, 2, 0) + offset * offset


# 0.2.0
_replace(
    "tails_Expectation(Tensor k, Tensor centre, str family, int dim, int variable, int power,"
    " int order) -> Tensor",
    _moment_about,
    dropped=1,  # Forward graphs have only the order 0.
)
_replace(
    "limits_Limit(Tensor tensor, Tensor? own_orders, int orders, str message) -> Tensor",
    Limit.registered,
)
_replace(
    "tails_AngleLogProb(Tensor k, Tensor value, str family, int dim, ScalarType dtype,"
    " int variable, int doublings, int sines) -> Tensor",
    AngleLogProb.registered,
)
_op: Any
for _op, _arguments, _returns in [
    (FirstCumulants, "bool saves", "(Tensor, Tensor, Tensor)"),
    (LogPartition, "Tensor value, Tensor mean, Tensor saved", "Tensor"),
    (Mean, "Tensor value, Tensor saved", "Tensor"),
    (Covariance, "Tensor saved, Tensor direction", "Tensor"),
]:
    _schema = f"(Tensor natural, {_arguments}, str family, int[] counts) -> {_returns}"
    _replace(f"cumulants_{_op.__name__}{_schema}", _op.registered, dropped=1)
