"""The draw and its backward pass in plain torch."""

import torch
from torch import Generator, Tensor

from ..._geometry import broadcast_shape, direction_or_zero, row_dot
from ..._precision import result_dtype, rounds_products, upcast
from ..._runtime.backends import with_kernels
from ..._runtime.chunks import chunks, distinct
from ..angle import AngleDerivative
from ..angle.portable import draw_half_tangents, scratch_bytes
from . import formulas

# Below these sizes a batched product takes longer than a broadcast one.
_LEAST_BATCHED_ROWS, _LEAST_BATCHED_DIM = 32, 16


def angle_dtype(loc: torch.dtype, k: torch.dtype, natural: bool) -> torch.dtype:
    return result_dtype(loc) if natural else result_dtype(loc, k)


@with_kernels("numba", "triton")
def draw(
    loc: Tensor,
    k: Tensor,
    seed: Tensor,
    generator: Generator | None,
    family: str,
    natural: bool,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Uses `generator` and not `seed`, because reading a seed would wait for the device."""
    shape, dim = broadcast_shape(loc.shape[:-1], k.shape), loc.shape[-1]
    results = [loc.new_empty((*shape, dim))]
    if outputs > 1:
        results.append(loc.new_empty(shape, dtype=angle_dtype(loc.dtype, k.dtype, natural)))
    if outputs > 2:
        results.append(torch.empty_like(results[0]))
    row_bytes = scratch_bytes(family, dim, k) + (24 if loc.numel() == dim else 48) * dim
    loc, k, spare = loc.expand_as(results[0]), k.expand(shape), results[0].numel() // 4
    for chunk in chunks(shape, row_bytes, loc, spare):
        t = draw_half_tangents(k[chunk], family, dim, generator)
        mu = direction_or_zero(distinct(loc[chunk], event_rank=1))[0]
        out = results[0][chunk]
        x = out if out.dtype.itemsize > 2 else torch.empty_like(out, dtype=torch.float32)
        _place(x, mu.to(x.dtype), t, generator, natural)
        if x is not out:
            out.copy_(x)
        if outputs > 1:
            results[1][chunk] = t
        if outputs > 2:
            results[2][chunk] = x - mu
    return tuple(results)


def _place(z: Tensor, mu: Tensor, t: Tensor, generator: Generator | None, natural: bool) -> None:
    """Fill `z` with points at these angles from `mu`, in uniform directions."""
    z.normal_(generator=generator)
    z[..., 0] = 0
    if z.shape[-1] < 8:  # So few entries could all be zero, which would leave no direction.
        z[..., 1].masked_fill_(z[..., 1] == 0, 2**-30)
    # A matrix product rounds its factors where TF32 or bfloat16 is allowed.
    is_exact = z.dtype == torch.float64 or not rounds_products(z)
    rows, is_single = z.view(-1, z.shape[-1]), is_exact and mu.numel() == mu.shape[-1]
    if is_single:  # Autocast leaves `out=` and in-place calls alone.
        z_mu = torch.mv(rows, mu.view(-1), out=z.new_empty(rows.shape[0])).view(t.shape)
    else:
        z_mu = (z * mu).sum(-1)
    z_z, z_mu, mu_1 = upcast((z * z).sum(-1)), upcast(z_mu), upcast(mu[..., 0])
    mu_mu = upcast(mu).square().sum(-1)
    scale, along, head, _ = formulas.reflection(t, z_z, z_mu, mu_mu, mu_1, natural)
    z[..., 0] = head
    z.mul_(scale.to(z.dtype).unsqueeze(-1))
    along = along.to(z.dtype).unsqueeze(-1)
    if is_single:
        rows.addmm_(along.view(-1, 1), mu.view(1, -1))
    elif is_exact and _pays_to_batch(z, mu):
        count, dim = z.shape[-2:]
        centres = mu.expand(*z.shape[:-2], 1, dim).reshape(-1, 1, dim)
        z.view(-1, count, dim).baddbmm_(along.view(-1, count, 1), centres)
    else:
        z.addcmul_(along, mu)


def _pays_to_batch(z: Tensor, mu: Tensor) -> bool:
    """Whether each direction has a contiguous run of many long rows."""
    if z.dim() < 3 or mu.shape[-2] != 1:
        return False
    return z.shape[-2] >= _LEAST_BATCHED_ROWS and z.shape[-1] >= _LEAST_BATCHED_DIM


@with_kernels("numba", "triton")
def backward(
    grad: Tensor,
    x: Tensor,
    loc: Tensor,
    k: Tensor,
    t: Tensor,
    family: str,
    needs_k: bool,
    *flags: bool,
) -> tuple[Tensor, Tensor]:
    shape, dtype = t.shape, result_dtype(loc.dtype)
    dy_dk = AngleDerivative(k, t, family, x.shape[-1], dtype).forward() if needs_k else t
    grad_loc, grad_k = x.new_empty(x.shape), t.new_empty(shape)
    loc, k = loc.expand_as(x), k.expand(shape)
    for chunk in chunks(shape, 64 * x.shape[-1] + 256, x):
        rows = grad[chunk], x[chunk], distinct(loc[chunk], event_rank=1)
        scalars = k[chunk], t[chunk], dy_dk[chunk]
        grad_loc[chunk], grad_k[chunk] = pull_back(*rows, *scalars, *flags)
    return grad_loc, grad_k


def pull_back(
    grad: Tensor,
    x: Tensor,
    loc: Tensor,
    k: Tensor,
    t: Tensor,
    dy_dk: Tensor,
    is_chord: bool,
    natural: bool,
) -> tuple[Tensor, Tensor]:
    """Each row's gradients in `loc` and `k`. It can be differentiated."""
    (mu, length), grad, x = direction_or_zero(loc), upcast(grad), upcast(x)
    x = x + mu if is_chord else x
    # A row that is NaN and has no cotangent gets harmless numbers, and so gives zero.
    dropped = x[..., :1].isnan() & (grad == 0).all(-1, keepdim=True)
    x = x.masked_fill(dropped, 0)
    t, dy_dk, k = (upcast(s).unsqueeze(-1).masked_fill(dropped, 1) for s in (t, dy_dk, k))
    x_mu, g_mu = row_dot(x, mu), row_dot(grad, mu)
    g_across = row_dot(grad, x) - x_mu * g_mu
    parts = formulas.cotangents(t, dy_dk, k, g_across, g_mu, x_mu, x.shape[-1], natural)
    grad_loc = parts.of_grad * grad + parts.of_sample * x
    grad_loc = grad_loc + parts.of_direction * mu if natural else grad_loc / length
    return grad_loc, parts.concentration.squeeze(-1)
