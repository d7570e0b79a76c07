"""The contour in plain torch, with the nodes along the last axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._numerics.roots import find_root
from ..._runtime.backends import with_kernels
from ..small_rows import is_small
from . import formulas
from .formulas import HYPERBOLA, MOST_TAIL_SIZE, NODES, WEIDEMAN


class Contour(NamedTuple):
    log: Tensor  # (...): the log-normaliser, less `formulas.log_constant`
    nodes: Tensor  # (..., NODES), complex
    shares: Tensor  # (..., NODES), complex; their real parts sum to 1
    resolvents: Tensor  # (..., n, NODES), complex
    at_vertex: Tensor  # (..., n, 1): the resolvents r


def contour(depths: Tensor, c: Tensor) -> Contour:
    depths, c = depths[..., None], c[..., None]
    total = lambda parts: [part.sum(-2, keepdim=True) for part in parts]
    step = lambda z: formulas.vertex_step(z, *total(formulas.slope_and_bend(z, depths, c)))
    start = formulas.least_vertex(depths, c).amax(-2, keepdim=True)
    z = find_root(lambda z: step(z)[:2], start, formulas.MOST_STEPS)
    r, width = 1 / (z + depths), step(z)[2]

    w_re, w_im, *weights = (width * column for column in HYPERBOLA.on(z.device).view(NODES, 4).T)
    ratio = w_re * r, w_im * r
    (real, imag), logs = formulas.resolvent(*ratio, r), formulas.log_factor(*ratio)
    pull = c * r * r
    values = formulas.term(w_re, w_im, *total([*logs, pull, pull * real, pull * imag]))
    terms = torch.complex(*formulas.times(*values, *weights))[..., 0, :]
    mass, half_dim = terms.real.sum(-1, keepdim=True), depths.shape[-2] / 2
    log = z - half_dim + formulas.log_at_vertex(z, depths, c, half_dim).sum(-2, keepdim=True)
    nodes = torch.complex(z + w_re, w_im)[..., 0, :]
    log, resolvents = (log[..., 0] + mass.log())[..., 0], torch.complex(real, imag)
    return Contour(log, nodes, terms * (1 / mass), resolvents, r)


@with_kernels("numba", when=is_small)
def resolvent_moments(depths: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log, _, shares, resolvents, r = contour(depths, c)
    deviations = resolvents - r  # Where R hardly varies, these sum without rounding.
    weighted = deviations * shares[..., None, :]
    shift, centred = weighted.sum(-1, keepdim=True).real, (weighted @ deviations.mT).real
    return log, (r + shift)[..., 0], formulas.product_mean(centred, r, shift, r.mT, shift.mT)


@with_kernels("numba", when=lambda depths, x: depths.shape[-1] <= MOST_TAIL_SIZE)
def tail_moments(depths: Tensor, x: Tensor) -> Tensor:
    """The averages of (1, K) times (1, z, R_1 ... R_n), of shape (..., 2, n + 2).

    The contour is that of all the depths but the last. K is `tail_integral` at z plus that one.
    """
    _, nodes, shares, resolvents, _ = contour(depths[..., :-1], torch.zeros_like(depths[..., :-1]))
    last = nodes + depths[..., -1:]
    tails = formulas.tail(last.real, last.imag, x[..., None], WEIDEMAN)
    weights = torch.stack([shares, shares * torch.complex(*tails)], -2)
    values = torch.cat(
        [torch.stack([torch.ones_like(nodes), nodes], -2), resolvents, 1 / last[..., None, :]], -2
    )
    return (weights @ values.mT).real
