"""The kernels as torch ops, so that their loops can be traced and mapped. None is differentiable.

`manifold` is "frames" or "rotations". Matrices come and go in the precise dtype, and broadcast.
One that is not finite gives NaN in its own place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._geometry import broadcast_shape
from .._kernels.library import define, mapped_first
from .._precision import precise_dtype
from ._kernels import frames, rotations

_KERNELS = {"frames": frames, "rotations": rotations}


def run(name: str, manifold: str, *matrices: Tensor, extras: tuple[Any, ...] = ()) -> Any:
    """Call a kernel on finite float64 matrices, on the CPU if their device has no float64."""
    like = matrices[0]
    is_finite = [matrix.isfinite().all((-2, -1), keepdim=True) for matrix in matrices]
    clean = [
        matrix.detach().where(finite, 0).to(_kernel_device(like)).double()
        for matrix, finite in zip(matrices, is_finite, strict=True)
    ]
    valid = functools.reduce(torch.logical_and, is_finite)

    def finish(result: Tensor, valid: Tensor) -> Tensor:
        return result.to(like.dtype).to(like.device).where(valid, torch.nan).contiguous()

    result = getattr(_KERNELS[manifold], name)(*clean, *extras)
    if isinstance(result, tuple):
        return finish(result[0], valid[..., 0, 0]), finish(result[1], valid)
    return finish(result, valid)


def _kernel_device(like: Tensor) -> torch.device:
    return like.device if precise_dtype(like.device) == torch.float64 else torch.device("cpu")


def _fake_matrix(manifold: str, *matrices: Tensor) -> Tensor:
    return matrices[0].new_empty(functools.reduce(broadcast_shape, [m.shape for m in matrices]))


def _define_batched(name: str, signature: str, fake: Callable = _fake_matrix) -> Any:
    """An op on matrices of one rank, whose batch axes are independent."""

    def vmap(info: Any, axes: Any, manifold: str, *matrices: Tensor) -> Any:
        pairs = zip(matrices, axes[1:], strict=True)
        result = op(manifold, *(mapped_first(matrix, axis, 1) for matrix, axis in pairs))
        return result, (0, 0) if isinstance(result, tuple) else 0

    schema = f"matrix_{name}(str manifold, {signature}"
    op = define(schema, functools.partial(run, name), fake, vmap)
    return op


def _draw(manifold: str, natural: Tensor, seed: Tensor, shape: list[int]) -> Tensor:
    generator = torch.Generator(_kernel_device(natural)).manual_seed(int(seed))
    return run("draw", manifold, natural, extras=(shape, generator))


def _vmap_draw(
    info: Any, axes: Any, manifold: str, natural: Tensor, seed: Tensor, shape: list[int]
) -> Any:
    if axes[2] is None:  # randomness="same"
        return torch.stack([draw(manifold, one, seed, shape) for one in natural.unbind(axes[1])]), 0
    natural = mapped_first(natural, axes[1], 1, len(shape) + 2)
    return draw(manifold, natural, seed.sum(axes[2]), [info.batch_size, *shape]), 0


nearest = _define_batched("nearest", "Tensor matrix) -> Tensor")
moments = _define_batched(
    "moments",
    "Tensor natural) -> (Tensor log_partition, Tensor mean)",
    lambda _, natural: (natural.new_empty(natural.shape[:-2]), natural.new_empty(natural.shape)),
)
covariance = _define_batched("covariance", "Tensor natural, Tensor direction) -> Tensor")
third_cumulant = _define_batched(
    "third_cumulant", "Tensor natural, Tensor first, Tensor second) -> Tensor"
)
fit = _define_batched("fit", "Tensor mean) -> Tensor")
draw = define(
    "matrix_draw(str manifold, Tensor natural, Tensor seed, SymInt[] shape) -> Tensor",
    _draw,
    lambda _, natural, seed, shape: natural.new_empty((*shape, *natural.shape[-2:])),
    _vmap_draw,
)
