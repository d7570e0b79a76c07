"""The ops that every back end implements, registered with torch so that it can trace and map them.

No op is differentiable: `_autodiff` holds the derivatives. A concentration outside [0, inf) gives
NaN in its own row. In plain eager mode an op skips torch's dispatcher, which costs as much as a
small kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._geometry import broadcast_shape
from .._precision import precise_dtype, result_dtype
from .backends import backend_for
from .formulas import Term
from .library import define, mapped_first, rewinding

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor) -> bool:
    """Whether these tensors are just their memory, and nothing traces or transforms the call."""
    if (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not _has_storage(tensor):
            return False
        if tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True


def normalizer(concentration: Tensor, dim: float, dtype: torch.dtype) -> Tensor:
    """Every `Term` in float32 or float64, as a table of shape (len(Term), *concentration.shape)."""
    if is_plain(concentration):
        return backend_for(concentration).normalizer(concentration, dim, dtype)
    return torch.ops.torch_vmf.normalizer(concentration, float(dim), dtype)


def draw(
    loc: Tensor,
    parameter: Tensor,
    seed: Tensor,
    generator: Generator | None,
    source: int,
    keep_angle: bool,
) -> tuple[Tensor, Tensor]:
    """One sample for each parameter and, if kept, tan(theta / 2) of its angle from `loc`.

    `source` is a `Source`. `loc` may have any length, and broadcasts to the parameter's shape.
    `seed` is a fresh `torch.randint` from `generator`, which also tells the compiler and vmap that
    this is random.
    """
    if is_plain(loc, parameter, seed):
        return backend_for(loc).draw(loc, parameter, seed, generator, source, keep_angle)
    return torch.ops.torch_vmf.draw(loc, parameter, seed, generator, source, keep_angle)


def gamma(alpha: Tensor, seed: Tensor, generator: Generator | None) -> Tensor:
    """One Gamma variate for each shape parameter, in the same way on every back end."""
    if is_plain(alpha, seed):
        return _gamma(alpha, seed, generator)
    return torch.ops.torch_vmf.gamma(alpha, seed, generator)


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    """(dtheta/dk) / sin(theta) at a fixed quantile of the angle, to the accuracy of `dtype`.

    The two tensors have one shape. With f the angle's density, holding its CDF fixed gives
    dtheta/dk = integral of (cos a - A) f(a) / f(theta) from theta to either pole.
    """
    if is_plain(concentration, half_tangent):
        return backend_for(half_tangent).angle_drift(concentration, half_tangent, dim, dtype)
    return torch.ops.torch_vmf.angle_drift(concentration, half_tangent, dim, dtype)


def versine(first: Tensor, second: Tensor) -> Tensor:
    """1 - cos of the angle between broadcast rows of any length, accurate for small angles."""
    if is_plain(first, second):
        return backend_for(first).versine(first, second)
    return torch.ops.torch_vmf.versine(first, second)


def _gamma(alpha: Tensor, seed: Tensor, generator: Generator | None) -> Tensor:
    if not alpha.is_cpu:
        return torch._standard_gamma(alpha.contiguous(), generator)
    # Torch's CPU sampler is slower, and would advance `generator` by an amount that `alpha` sets.
    out = alpha.new_empty(alpha.shape, dtype=torch.float64)
    np.random.default_rng(abs(int(seed))).standard_gamma(alpha.detach().numpy(), out=out.numpy())
    return out.to(alpha.dtype)


def _on_backend(name: str) -> Callable:
    return lambda *args: getattr(backend_for(args[0]), name)(*args)


def _new_precise(like: Tensor, shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=precise_dtype(like.device))


def _fake_draw(
    loc: Tensor, k: Tensor, seed: Tensor, generator: Any, source: int, keep_angle: bool
) -> Any:
    return loc.new_empty((*k.shape, loc.shape[-1])), _new_precise(k, k.shape if keep_angle else 0)


def _vmap_draw(
    info: Any,
    axes: Any,
    loc: Tensor,
    k: Tensor,
    seed: Tensor,
    generator: Any,
    source: int,
    keep_angle: bool,
) -> Any:
    k = mapped_first(k, axes[1], info.batch_size)
    loc = mapped_first(loc, axes[0], info.batch_size, k.dim())
    out_axes = (0, 0 if keep_angle else None)
    if axes[2] is not None:  # randomness="different"
        return draw(loc, k, seed.sum(axes[2]), generator, source, keep_angle), out_axes

    members = [
        draw(loc[member], k[member], seed, stream, source, keep_angle)
        for member, stream in rewinding(info.batch_size, generator, loc.device)
    ]
    samples, angles = zip(*members, strict=True)
    return (torch.stack(samples), torch.stack(angles) if keep_angle else angles[0]), out_axes


def _vmap_gamma(info: Any, axes: Any, alpha: Tensor, seed: Tensor, generator: Any) -> Any:
    alpha = mapped_first(alpha, axes[0], info.batch_size)
    if axes[1] is not None:  # randomness="different"
        return gamma(alpha, seed.sum(axes[1]), generator), 0
    streams = rewinding(info.batch_size, generator, alpha.device)
    return torch.stack([gamma(alpha[member], seed, stream) for member, stream in streams]), 0


def _vmap_angle_drift(info: Any, axes: Any, k: Tensor, half_tangent: Tensor, *rest: Any) -> Any:
    k = mapped_first(k, axes[0], info.batch_size)
    return angle_drift(k, mapped_first(half_tangent, axes[1], info.batch_size), *rest), 0


def _fake_versine(first: Tensor, second: Tensor) -> Tensor:
    shape = broadcast_shape(first.shape[:-1], second.shape[:-1])
    return first.new_empty(shape, dtype=result_dtype(first.dtype, second.dtype))


def _vmap_versine(info: Any, axes: Any, first: Tensor, second: Tensor) -> Any:
    rank = max(first.dim() - (axes[0] is not None), second.dim() - (axes[1] is not None))
    first, second = mapped_first(first, axes[0], 1, rank), mapped_first(second, axes[1], 1, rank)
    return versine(first, second), 0


define(
    "normalizer(Tensor concentration, float dim, ScalarType dtype) -> Tensor",
    _on_backend("normalizer"),
    fake=lambda k, dim, dtype: k.new_empty((len(Term), *k.shape), dtype=dtype),
    vmap=lambda info, axes, *args: (normalizer(*args), axes[0] + 1),
)
define(
    "draw(Tensor loc, Tensor parameter, Tensor seed, Generator? generator, int source,"
    " bool keep_angle) -> (Tensor, Tensor)",
    _on_backend("draw"),
    fake=_fake_draw,
    vmap=_vmap_draw,
    random=True,
)
define(
    "gamma(Tensor alpha, Tensor seed, Generator? generator) -> Tensor",
    _gamma,
    fake=lambda alpha, seed, generator: alpha.new_empty(alpha.shape),
    vmap=_vmap_gamma,
    random=True,
)
define(
    "angle_drift(Tensor concentration, Tensor half_tangent, int dim, ScalarType dtype) -> Tensor",
    _on_backend("angle_drift"),
    fake=lambda k, half_tangent, dim, dtype: _new_precise(k, k.shape),
    vmap=_vmap_angle_drift,
)
define(
    "versine(Tensor first, Tensor second) -> Tensor",
    _on_backend("versine"),
    fake=_fake_versine,
    vmap=_vmap_versine,
)
