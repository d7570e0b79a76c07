"""Ops that programs exported by earlier releases name, in terms of those that replaced them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._core.gradients import Limit
from ._exponential import Covariance, FirstCumulants, LogPartition, Mean
from ._quadratic.kent import KentTerms
from ._quadratic.kent_sample import SampleKent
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
_replace(
    "sample_kent_SampleKent(Tensor parameters, Tensor rows, Tensor seed) -> Tensor",
    lambda pairs, rows, seed: SampleKent.registered(*pairs.unbind(-1), rows, seed, None),
)


def _kent_terms(natural: Tensor, names: str, order: int = 0) -> Tensor:
    """Kent's was the family "diagonal", whose parameter had the rows (k, 0, 0) and (0, b, -b)."""
    return KentTerms.registered(natural[..., 0, 0], natural[..., 1, 1], names, order)


def _kent_log_partition(natural: Tensor, *_: Any) -> Tensor:
    return _kent_terms(natural, "log_partition")[..., 0]


def _kent_mean(natural: Tensor, *_: Any) -> Tensor:
    """Of the rows x and x^2."""
    mean, second, third = _kent_terms(natural, "mean x2x2 x3x3").unbind(-1)
    entries = mean, 0 * mean, 0 * mean, 1 - second - third, second, third
    return torch.stack(entries, -1).unflatten(-1, (2, 3))


def _kent_first_cumulants(natural: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _kent_log_partition(natural), _kent_mean(natural), natural[..., :1, :0].clone()


def _kent_covariance(natural: Tensor, saved: Tensor, direction: Tensor, *_: Any) -> Tensor:
    """Programs read only the variance of x_1."""
    return _kent_terms(natural, "mean", order=1)[..., :1, :] * direction


def _by_family(op: Callable[..., object], of_kent: Callable[..., object], *args: Any) -> object:
    return (of_kent if args[-1] == "diagonal" else op)(*args)


_op: Any
for _op, _of_kent, _arguments, _returns in [
    (FirstCumulants, _kent_first_cumulants, "bool saves", "(Tensor, Tensor, Tensor)"),
    (LogPartition, _kent_log_partition, "Tensor value, Tensor mean, Tensor saved", "Tensor"),
    (Mean, _kent_mean, "Tensor value, Tensor saved", "Tensor"),
    (Covariance, _kent_covariance, "Tensor saved, Tensor direction", "Tensor"),
]:
    _schema = f"(Tensor natural, {_arguments}, str family, int[] counts) -> {_returns}"
    _new = partial(_by_family, _op.registered, _of_kent)  # type: ignore[arg-type]
    _replace(f"cumulants_{_op.__name__}{_schema}", _new, dropped=1)
