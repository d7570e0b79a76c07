"""Drawing angles in plain torch."""

import math

import torch
from torch import Generator, Tensor

from ..._precision import upcast
from ..._runtime.backends import with_kernels
from ..._runtime.chunks import chunks, distinct
from ..._torch_internals import has_values
from ..families import family_for
from ..families.common import MOST_PROPOSALS


@with_kernels("numba", "triton")
def draw(
    k: Tensor, seed: Tensor, generator: Generator | None, family: str, dim: int, dtype: torch.dtype
) -> Tensor:
    out = k.new_empty(k.shape, dtype=dtype)
    for chunk in chunks(k.shape, scratch_bytes(family, dim, k), k):
        out[chunk] = draw_half_tangents(k[chunk], family, dim, generator)
    return out


def scratch_bytes(family: str, dim: int, k: Tensor) -> int:
    """For one row."""
    return 160 * _tries(family, dim, k)


def _can_retry(k: Tensor) -> bool:
    """Under a transform too, so that a seed gives the same draws there."""
    return k.is_cpu and has_values(k)


def _tries(family: str, dim: int, k: Tensor) -> int:
    """Where looking at the failures would mean a wait: so many that all fail once in 2^54."""
    acceptance = family_for(family, dim).ACCEPTANCE
    return 1 if acceptance == 1 or _can_retry(k) else math.ceil(-54 / math.log2(1 - acceptance))


def draw_half_tangents(
    k: Tensor, family: str, dim: int, generator: Generator | None, rounds: int = MOST_PROPOSALS
) -> Tensor:
    """In the precise dtype. A row whose proposals all fail is NaN."""
    record, tries = family_for(family, dim), _tries(family, dim, k)
    own = record.nan_if_invalid(upcast(distinct(k).contiguous()))
    uniforms = own.new_empty((1 if record.ACCEPTANCE == 1 else 3, tries, *k.shape))
    uniforms = uniforms.uniform_(generator=generator).clamp_(min=torch.finfo(own.dtype).eps / 4)
    t, rejected = record.propose(own, dim, *uniforms.expand(3, *uniforms.shape[1:]))
    if tries > 1 or rounds == 1:
        t = t.masked_fill(rejected, math.nan)
        return t.gather(0, rejected.to(torch.uint8).argmin(0, keepdim=True))[0]
    t = t.expand(1, *k.shape)[0]
    if record.ACCEPTANCE < 1 and len(again := rejected.view(-1).nonzero()[:, 0]):
        is_shared = own.dim() <= 1 and own.numel() == 1  # Then it stays one value.
        rest = own.expand(len(again)) if is_shared else k.reshape(-1)[again]
        t.view(-1)[again] = draw_half_tangents(rest, family, dim, generator, rounds - 1)
    return t
