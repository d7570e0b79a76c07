"""Exact samples of exp(x'Bx) on the sphere, with an unbiased pathwise gradient.

`form` names the kind of parameter in `spectrum.FORMS`: a Bingham matrix, or that of a
rotation, whose samples are then its quaternions.

The gradient is by implicit reparameterisation.
In the eigenbasis the density is exp(-sum(depths x^2)), with ascending depths. The last coordinate
keeps its quantile, then the one before keeps its quantile given the last, and so on. Given the
later coordinates, the first k are a Bingham sample on a sphere of squared radius rho_k, the sum of
their squares, so each of these distribution functions is a ratio of two contour integrals.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from .._backends import elementwise
from .._core.gradients import Masked, finite_rows, forbid_derivative
from .._core.numerics import (
    find_root,
    first_accepted,
    parameter_index,
    positions_in_chunks,
    seeded_generator,
)
from .._core.op import Gradients, Matrices, Needs, Op, Scalars, Vectors, mapped_first
from .._tensors.chunks import in_chunks
from .._tensors.geometry import broadcast_shape, dot, row_dot
from .._tensors.precision import float64_device, in_float64
from .._tensors.stop_gradient import stop_gradient
from .contour import NODES, resolvent_moments, tail_moments
from .small import MOST_DIMENSIONS, has_kernels, is_small, summarize
from .small_sample import LEAST_FIRST, MOST_PROPOSALS, draw_job, pull_back_small
from .spectrum import FORMS, QuadraticForm

_NO_SECOND_DERIVATIVE = "samples have no second derivative in `matrix` or in `natural`"


def draw(
    natural: Tensor,
    rows: Tensor,
    seed: Tensor,
    generator: Generator | None,
    form: str,
    validates: bool,
) -> Masked:
    """Differentiable samples, for parameters in the widest dtype."""
    if not is_small(FORMS[form], natural):
        natural, is_valid = finite_rows(natural, 2)
        return Masked(SampleBingham.apply(natural, rows, seed, form), is_valid)
    summary, is_valid = summarize(natural, form, False, validates)
    x = SampleSmallBingham.apply(natural, summary.spectrum(), rows, seed, generator, form)
    return Masked(x, is_valid)


class SampleBingham(Op, name="sample_bingham_SampleBingham"):
    """A unit vector for each entry of `rows`, which gives only its shape.

    The further output has B's eigenvectors as columns, above a last row of their depths.
    """

    natural: Matrices
    rows: Scalars
    seed: Scalars
    form: str
    outputs, waits, keeps_result = 2, True, True

    def forward(self) -> tuple[Tensor, Tensor]:
        generator = seeded_generator(self.seed)
        draw = partial(_draw, FORMS[self.form], self.rows.shape, generator)
        return in_float64(draw, self.natural)

    def fake(self) -> tuple[Tensor, Tensor]:
        batch, dim = self.natural.shape[:-2], FORMS[self.form].dimension(self.natural)
        return self.empty(dim), self.natural.new_empty((*batch, dim + 1, dim))

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor, spectrum: Tensor) -> Gradients:
        return (_gradient(FORMS[self.form], self.natural, spectrum, x, grad),)


class SampleSmallBingham(Op, name="SampleSmallBingham"):
    """The same up to four dimensions, from the spectrum of `natural` and with no wait."""

    natural: Matrices
    spectrum: Matrices
    rows: Scalars
    seed: Scalars
    generator: Generator | None
    form: str
    keeps_result = True

    def forward(self) -> Tensor:
        _, spectrum, rows, seed, generator, _ = self.arguments
        job, tensors = draw_job(spectrum.shape[-1]), (spectrum.flatten(-2), rows, seed)
        portable = partial(_draw_small, spectrum, rows.shape, seed, generator)
        return elementwise.draw(spectrum, job, tensors, portable).contiguous()

    def fake(self) -> Tensor:
        return self.empty(self.spectrum.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        return (_gradient(FORMS[self.form], self.natural, self.spectrum, x, grad),)


def _gradient(
    form: QuadraticForm, natural: Tensor, spectrum: Tensor, x: Tensor, grad: Tensor
) -> Tensor:
    gradient = form.adjoint(Pullback.apply(spectrum, stop_gradient(x), grad))
    return forbid_derivative(gradient, natural, _NO_SECOND_DERIVATIVE)


class Pullback(Op, name="sample_bingham_Pullback"):
    """The gradient in B, summed over the samples that share it. It is linear in the cotangent.

    A sample's Jacobian has d^3 entries, so it is applied and never stored.
    """

    spectrum: Matrices
    x: Vectors
    cotangent: Vectors

    def forward(self) -> Tensor:
        if self.x.shape[-1] <= MOST_DIMENSIONS and has_kernels(self.x):
            return pull_back_small(*self.arguments)
        return in_float64(pull_back, *self.arguments)

    def fake(self) -> Tensor:
        return self.spectrum.new_empty(self.spectrum[..., :-1, :].shape)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        """Each member gets a copy of the spectrum, so that their gradients are not summed."""
        spectrum, x, cotangent = args
        spectrum = mapped_first(spectrum, axes[0], info.batch_size)
        result, _ = super().vmap(info, (0, *axes[1:]), spectrum, x, cotangent)
        return result.reshape(spectrum[..., :-1, :].shape), 0

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return None, None, Pushforward.apply(self.spectrum, self.x, grad)


class Pushforward(Op, name="sample_bingham_Pushforward"):
    """The samples' change along a tangent of B: the transpose of `Pullback`."""

    spectrum: Matrices
    x: Vectors
    tangent: Matrices

    def forward(self) -> Tensor:
        return in_float64(push_forward, *self.arguments)

    def fake(self) -> Tensor:
        return self.empty(self.x.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return None, None, Pullback.apply(self.spectrum, self.x, grad)


def _draw(
    form: QuadraticForm, shape: torch.Size, generator: Generator, natural: Tensor
) -> tuple[Tensor, Tensor]:
    _, depths, axes = form.spectrum(natural)
    spectrum = torch.cat([axes, depths[..., None, :]], -2)
    return _in_rounds(shape, generator, spectrum), spectrum


def _in_rounds(shape: torch.Size, generator: Generator, spectrum: Tensor) -> Tensor:
    precisions = _precisions(spectrum).reshape(-1, dim := spectrum.shape[-1])

    def propose(index: Tensor) -> tuple[Tensor, Tensor]:
        x, passes = _propose(precisions[index], generator)
        kept = passes.nonzero()[:, 0]
        return x[kept], kept

    index = parameter_index(spectrum.shape[:-2], shape, spectrum.device)
    x = first_accepted(propose, index, spectrum.new_empty(len(index), dim))
    return dot(spectrum[..., :-1, :], x.view(*shape, 1, dim))


def _draw_small(
    spectrum: Tensor, shape: torch.Size, seed: Tensor, generator: Generator | None
) -> Tensor:
    """Off the CPU, a look at which proposals passed would be a wait, so all are made at once."""
    if float64_device(spectrum).type == "cpu":
        return in_float64(partial(_in_rounds, shape, seeded_generator(seed)), spectrum)
    dim = spectrum.shape[-1]

    def first_to_pass(precisions: Tensor) -> Tensor:
        x, passes = _propose(precisions.expand(MOST_PROPOSALS, *precisions.shape), generator)
        has_passed, first = passes.max(0, keepdim=True)
        return x.take_along_dim(first, 0).masked_fill(~has_passed, math.nan)[0]

    precisions = _precisions(spectrum).expand(*shape, dim)
    x = in_chunks(first_to_pass, 16 * dim * MOST_PROPOSALS, 1, precisions)
    return dot(spectrum[..., :-1, :], x[..., None, :])


def _precisions(spectrum: Tensor) -> Tensor:
    doubled = 2 * spectrum[..., -1, :]
    return doubled + _best_offset(doubled)


def _propose(precisions: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
    """Points from an angular Gaussian (Kent, Ganeiber and Mardia 2018), and whether each passes.

    At least 44% do at d = 4, and about 0.85 / sqrt(d) of them at large d.
    """
    dim, normal = precisions.shape[-1], precisions.new_empty(precisions.shape)
    x = normal.normal_(generator=generator) * precisions.rsqrt()
    square = row_dot(x, x)
    ratio = row_dot(normal, normal) / (dim * square)
    level = torch.empty_like(ratio).uniform_(generator=generator).log()
    return x * square.rsqrt(), level < dim / 2 * (ratio.log() + 1 - ratio)


def _best_offset(doubled: Tensor) -> Tensor:
    """Any b > 0 gives an envelope. The best one solves sum 1 / (b + 2 depths) = 1."""

    def newton(b: Tensor) -> tuple[Tensor, Tensor]:
        inverse = (b + doubled).reciprocal()
        total = inverse.sum(-1, keepdim=True)
        step = total * (total - 1) / row_dot(inverse, inverse)  # on 1 / total, which is concave
        return step, torch.zeros_like(step, dtype=torch.bool)

    # The acceptance rate is flat near the best b. A fixed count keeps a seed's samples the same
    # under every transform.
    steps = math.ceil(math.log(doubled.shape[-1], 4))
    return find_root(newton, torch.ones_like(doubled[..., :1]), steps)


def pull_back(spectrum: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    axes, depths = spectrum[..., :-1, :], spectrum[..., -1, :]
    x, cotangent = torch.broadcast_tensors(*(dot(axes.mT, v[..., None, :]) for v in (x, cotangent)))
    total = axes.new_zeros(axes.shape[:-2].numel(), *axes.shape[-2:])
    rows = cotangent.reshape(-1, x.shape[-1])
    for chunk, index, local, velocity, rates in _jacobians(depths, x):
        g = rows[chunk][..., None]
        gradient = rates * g * local[:, None]
        gradient.diagonal(0, -2, -1).copy_(-(velocity * g).sum(-2))
        total.index_add_(0, index, gradient)
    total = total.view(axes.shape)
    return axes @ ((total + total.mT) / 2) @ axes.mT


def push_forward(spectrum: Tensor, x: Tensor, tangent: Tensor) -> Tensor:
    axes, depths = spectrum[..., :-1, :], spectrum[..., -1, :]
    changes = axes.mT @ ((tangent + tangent.mT) / 2) @ axes
    dim, batch = x.shape[-1], changes.shape[:-2]
    x = dot(axes.mT, x[..., None, :]).expand(*broadcast_shape(x.shape[:-1], batch), dim)
    changes, moved = changes.reshape(-1, dim, dim), x.new_empty(x.shape[:-1].numel(), dim)
    for chunk, index, local, velocity, rates in _jacobians(depths.expand(*batch, dim), x):
        change = changes[index]
        along = velocity * change.diagonal(0, -2, -1)[:, None]
        moved[chunk] = (rates * change * local[:, None] - along).sum(-1)
    return dot(axes, moved.view(*x.shape[:-1], 1, dim))


def _jacobians(depths: Tensor, x: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each chunk of samples: their positions, parameters' indices, values and two matrices."""
    dim = x.shape[-1]
    index = parameter_index(depths.shape[:-1], x.shape[:-1], x.device)
    depths, x = depths.reshape(-1, dim), x.reshape(-1, dim)
    for chunk in positions_in_chunks(index, dim * max(dim, NODES)):
        some_depths, local = depths[index[chunk]], x[chunk]
        yield (
            chunk,
            index[chunk],
            local,
            along_depths(some_depths, local),
            turning_rates(some_depths, local),
        )


def along_depths(depths: Tensor, x: Tensor) -> Tensor:
    """dx_i / d depths_j, of shape (..., d, d), for arguments of shape (..., d)."""
    x = torch.cat([x[..., :1].abs().clamp(min=LEAST_FIRST).copysign(x[..., :1]), x[..., 1:]], -1)
    radii, dim = x.square().cumsum(-1).sqrt(), x.shape[-1]
    velocity = x.new_zeros(*x.shape, dim)
    growth = torch.zeros_like(x)  # d rho_k / d depths
    # The averages of R and of z, on the sphere that includes coordinate k. The whole sphere's
    # radius is fixed, so its z has no effect.
    outer_r, outer_z = resolvent_moments(depths).first, x.new_zeros(())
    for k in range(dim - 1, 0, -1):
        x_k, radius = x[..., k : k + 1], radii[..., k - 1 : k]
        # Scaled to the unit sphere, the first k coordinates have the depths times rho.
        rho = radius * radius
        plain, tails = tail_moments(
            rho * depths[..., : k + 1], (x_k.abs() / radius)[..., 0]
        ).unbind(-2)
        inner_r, tails = rho * plain[..., 2:], x_k.sign() * radius * tails
        tail, tail_z, tail_r = tails[..., :1], tails[..., 1:2] / rho, rho * tails[..., 2:]

        row = velocity[..., k, :]
        row[..., : k + 1] = (tail * outer_r - tail_r) / 2
        row[..., k : k + 1] -= x_k * inner_r[..., k:] / 2
        row += (tail_z - tail * outer_z) * growth
        growth -= 2 * x_k * row
        outer_r, outer_z = inner_r[..., :k], plain[..., 1:2] / rho
    velocity[..., 0, :] = growth / (2 * x[..., :1])
    return velocity


def turning_rates(depths: Tensor, x: Tensor) -> Tensor:
    """The antisymmetric C for which a symmetric change dB, off the diagonal, gives dx = (C dB) x.

    The product C dB is elementwise. Turning with the eigenvectors alone would divide by the gap.
    This rate adds a rotation that leaves the density as it is, and stays bounded at ties.
    """
    i, j = torch.triu_indices(x.shape[-1], x.shape[-1], 1, device=x.device)
    gap, squares = (depths[..., j] - depths[..., i]).clamp(min=1e-100), x.square()
    excess = (gap * squares[..., i]).expm1() + (-gap * squares[..., j]).expm1()
    rates = x.new_zeros(*gap.shape[:-1], x.shape[-1], x.shape[-1])
    rates[..., j, i] = 1 / (gap * (1 + 2 / excess))
    return rates - rates.mT
