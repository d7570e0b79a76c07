"""The spectrum and the cumulants of exp(x'Bx) up to four dimensions, and so those of a rotation.

Each is one formula, which is one kernel. Jacobi's method finds the spectrum. The normaliser is the
integral in `contour`, but so few coordinates leave its saddle nearly in place, and a fixed
contour serves. Plain torch would launch thousands of kernels for these formulas, so it takes the
same steps on whole matrices.
"""

import functools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.choice import backend_for
from .._backends.elementwise import Elementwise, new_table
from .._backends.primitives import Real, Reals, absolute, entry, log, rsqrt, where
from .._backends.tables import Table
from .._core.gradients import Masked, mask_or_none
from .._core.op import Matrices, Op
from .._core.validation import LARGEST_PARAMETER, OutOfRangeError, insists_on_range, is_in_range
from .._tensors.chunks import in_chunks
from .._tensors.precision import constant, in_float64, least_square, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import all_true, has_values
from .bingham import SERIES_REACH, covariance_from_moments, near_uniform, series
from .contour import square_root, times
from .jacobi import eigenpairs, plain_eigh
from .spectrum import FORMS, QUATERNION, QuadraticForm
from .tuples import (
    add,
    block,
    columns_of,
    congruence,
    coordinate,
    either,
    entrywise,
    filled,
    inner,
    leading,
    mix,
    picks_of,
    reciprocal,
    scale,
    select,
    symmetric,
    total,
    transposed,
)

MOST_DIMENSIONS = 4
NODES = 16  # in the upper half plane

_CIRCLE_REACH = 0.5  # The circle serves up to this depth.
_LEAST_SQUARE = least_square(torch.float64)
_HUGE = 1e10  # A matrix whose entries' sizes add up to more is past the range.
_LIMIT = 1.01 * LARGEST_PARAMETER  # as in `is_in_range`


def talbot_rule(count: int, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Complex nodes z, and their weights in the integral of exp(z) z^(-1/2) dz / (2 pi i).

    The contour has the shape in Trefethen, Weideman and Schmelzer (2006, BIT 46).
    """
    u = (np.arange(count) + 0.5) * np.pi / count
    angle = 0.6407 * u
    z = width * (0.5017 * u / np.tan(angle) - 0.6122 + 0.2645j * u)
    # sin(2 angle) - 2 angle, whose two terms would cancel at the heaviest nodes.
    defect = sum((-1) ** (n // 2) * (2 * angle) ** n / math.gamma(n + 1) for n in range(3, 40, 2))
    slope = width * (0.5017 * defect / (2 * np.sin(angle) ** 2) + 0.2645j)
    return z, np.exp(z) / np.sqrt(z) * slope / (count * 1j)


def _circle_rule(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """For depths well inside it. Its terms do not cancel, so a log near 0 keeps its digits.

    The normaliser is the sum of c_k / (dim / 2)_k, where prod (1 + depths / z)^(-1/2) is that of
    c_k z^-k. Fourier's transform finds the c_k.
    """
    z = 2 * np.exp(1j * (np.arange(NODES) + 0.5) * np.pi / NODES)
    terms = np.cumprod(z[:, None] / (dim / 2 + np.arange(2 * NODES - 1)), -1)
    return z, (1 + terms.sum(-1)) * z ** ((dim - 1) / 2) / NODES


def _rules(dim: int) -> tuple[Table, tuple[float, ...]]:
    """Talbot's rule, whose averages hold 3e-13, then the circle's: by node, and in polar form."""
    (far, weights), (near, near_weights) = talbot_rule(NODES, 30), _circle_rule(dim)
    z, w = np.stack([far, near]), np.stack([weights * math.gamma(dim / 2), near_weights])
    polar = np.stack([z.real, z.imag, np.abs(w), np.angle(w)], 1)
    return Table(np.stack([z.real, z.imag, w.real, w.imag], -1).flat), tuple(polar.ravel().tolist())


RULES = {dim: _rules(dim)[0] for dim in (2, 3, 4)}
_POLAR = {dim: _rules(dim)[1] for dim in RULES}


def _matrix(m: Reals, is_rotation: int) -> Reals:
    """`QuadraticForm.matrix`. A rotation's parameter is the top left of m."""
    if is_rotation:
        d = m[0] - m[5] - m[10], m[5] - m[0] - m[10], m[10] - m[0] - m[5], m[0] + m[5] + m[10]
        b01, b02, b03 = m[1] + m[4], m[2] + m[8], m[9] - m[6]
        b12, b13, b23 = m[6] + m[9], m[2] - m[8], m[4] - m[1]
    else:
        d = m[0], m[5], m[10], m[15]
        b01, b02, b03 = (m[1] + m[4]) / 2, (m[2] + m[8]) / 2, (m[3] + m[12]) / 2
        b12, b13, b23 = (m[6] + m[9]) / 2, (m[7] + m[13]) / 2, (m[11] + m[14]) / 2
    return symmetric(d, b01, b02, b03, b12, b13, b23)


def _adjoint(s: Reals, is_rotation: int) -> Reals:
    """`QuadraticForm.adjoint`, in the same places."""
    if is_rotation:
        first = (s[15] - s[10]) + (s[0] - s[5]), 2 * (s[1] - s[11]), 2 * (s[2] + s[7]), s[3]
        second = 2 * (s[1] + s[11]), (s[15] - s[10]) - (s[0] - s[5]), 2 * (s[6] - s[3]), s[7]
        third = 2 * (s[2] - s[7]), 2 * (s[6] + s[3]), (s[15] - s[0]) + (s[10] - s[5]), s[11]
        s = first + second + third + s[12:16]
    return s


def node_at(rules: Table, index: int, zero: Real) -> Reals:
    """The parts of a node and of its weight."""
    at = 4 * index
    parts = entry(rules, at), entry(rules, at + 1), entry(rules, at + 2), entry(rules, at + 3)
    return add(filled(zero), parts)


def term_at(node: Reals, depths: Reals, count: int) -> Reals:
    """A node's term in the integral over the first `count` coordinates, and all four resolvents.

    The factors share one root, which changes sign where their product has gone round once.
    """
    real, imag, zero = add(filled(node[0]), depths), node[1], 0 * depths[0]
    one = zero + 1
    a, b = either(count > 1, real[1], one), either(count > 1, imag, zero)
    a, below = times(a, b, either(count > 2, real[2], one), either(count > 2, imag, zero))
    a, b = times(a, below, either(count > 3, real[3], one), either(count > 3, imag, zero))
    root_re, root_im, size = square_root(a, b)
    factor = where((below < 0) & (b >= 0), -one, one) / size
    term_re, term_im = times(factor * root_re, -factor * root_im, node[2], node[3])
    inverse = reciprocal(add(entrywise(real, real), filled(imag * imag)))
    return term_re, term_im, entrywise(real, inverse), scale(-imag, inverse)


def _integrals(rules: Table, depths: Reals, dim: int) -> Reals:
    """Those of 1, of R, and of R times its last three entries."""
    zero, is_near = 0 * depths[0], coordinate(depths, dim - 1) < _CIRCLE_REACH
    mass, first, s1, s2, s3 = zero, filled(zero), filled(zero), filled(zero), filled(zero)
    for index in range(NODES):
        node = select(is_near, node_at(rules, NODES + index, zero), node_at(rules, index, zero))
        term_re, term_im, r_re, r_im = term_at(node, depths, dim)
        real, imag = mix(term_re, r_re, -term_im, r_im), mix(term_re, r_im, term_im, r_re)
        mass, first = mass + term_re, add(first, real)
        s1 = add(s1, mix(real[1], r_re, -imag[1], r_im))
        s2 = add(s2, mix(real[2], r_re, -imag[2], r_im))
        s3 = add(s3, mix(real[3], r_re, -imag[3], r_im))
    return mass, leading(first, dim), s1, s2, s3


def _sizes(u: Reals) -> Real:
    return absolute(u[0]) + absolute(u[1]) + absolute(u[2]) + absolute(u[3])


def _summary(entries: Reals, rules: Table, dim: int, is_rotation: int) -> Reals:
    """The fields of `Summary`, padded."""
    b = block(_matrix(entries, is_rotation), dim)
    size = _sizes(b[0:4]) + _sizes(b[4:8]) + _sizes(b[8:12]) + _sizes(b[12:16])
    is_valid = size < _HUGE
    size = where(is_valid, size, 0.0)
    zero = 0 * size
    upper = select(is_valid, b[0:4], filled(zero)) + select(is_valid, b[4:8], filled(zero))
    lower = select(is_valid, b[8:12], filled(zero)) + select(is_valid, b[12:16], filled(zero))
    values, axes = eigenpairs(upper + lower, size, dim)
    top = values[0]
    depths = leading(mix(1.0, filled(top), -1.0, values), dim)
    if is_rotation:
        is_valid &= (depths[2] + depths[3] - depths[1]) / 4 <= _LIMIT
    else:
        is_valid &= (top <= _LIMIT) & (-coordinate(values, dim - 1) <= _LIMIT)

    mass, first, _, _, _ = _integrals(rules, depths, dim)
    centred = leading(mix(1.0, filled(total(depths) / dim), -1.0, depths), dim)
    square = entrywise(centred, centred)
    near = series(total(square), inner(square, centred), inner(square, square), zero + dim)
    is_near = coordinate(depths, dim - 1) < SERIES_REACH
    excess = where(is_near, near - total(depths) / dim, log(mass))
    squares = scale(1 / total(first), first)
    kl = -inner(depths, squares) - excess
    scatter = congruence(axes, symmetric(squares, zero, zero, zero, zero, zero, zero))
    scalars = where(is_valid, zero + 1, zero), top, top + excess, where(kl > 0, kl, zero)
    return scalars + axes + depths + _adjoint(scatter, is_rotation)


def _covariance(entries: Reals, rules: Table, dim: int, is_rotation: int) -> Reals:
    """`bingham.covariance_from_moments`, of a spectrum and a direction."""
    axes, depths = block(entries[0:16], dim), leading(entries[16:20], dim)
    c = congruence(transposed(axes), _matrix(entries[20:36], is_rotation))
    mass, first, s1, s2, s3 = _integrals(rules, depths, dim)
    d = leading((0 * mass, c[5] - c[0], c[10] - c[0], c[15] - c[0]), dim)
    joint = d[0], inner(s1, d), inner(s2, d), inner(s3, d)
    between = mix(0.5, joint, -0.5 * inner(first, d) / mass, first)
    lower = leading(add(between, entrywise((mass, s1[1], s2[2], s3[3]), d)), dim)
    diagonal = -(lower[1] + lower[2] + lower[3]), lower[1], lower[2], lower[3]
    b01, b02, b03 = s1[0] * c[1], s2[0] * c[2], s3[0] * c[3]
    m = congruence(
        axes, symmetric(diagonal, b01, b02, b03, s2[1] * c[6], s3[1] * c[7], s3[2] * c[11])
    )
    half = 0.5 / mass
    m = scale(half, m[0:4]) + scale(half, m[4:8]) + scale(half, m[8:12]) + scale(half, m[12:16])
    return _adjoint(m, is_rotation)


def _products(entries: Reals, dim: int) -> Reals:
    """Whether a vector has a direction u, and uu' with half its diagonal."""
    x = leading(entries, dim)
    square = inner(x, x)
    is_valid = (square > _LEAST_SQUARE) & (square < math.inf)
    zero = 0 * where(is_valid, square, 0.0)
    u = select(is_valid, scale(rsqrt(square), x), filled(zero))
    a, b, c = scale(u[0], u), scale(u[1], u), u[2] * u[3]
    flag = (where(is_valid, zero + 1, zero),)
    return flag + symmetric(scale(0.5, entrywise(u, u)), a[1], a[2], a[3], b[2], b[3], c)


def is_small(form: QuadraticForm, natural: Tensor) -> bool:
    return form.dimension(natural) <= MOST_DIMENSIONS


def has_kernels(tensor: Tensor) -> bool:
    return backend_for(tensor) != "portable" and widest_dtype(tensor.device) == torch.float64


def spectrum_columns(dim: int) -> list[int]:
    """Where a formula finds the eigenvectors and the depths in a flattened spectrum."""
    return columns_of(dim, dim) + [dim * dim + place for place in columns_of(1, dim, 1)]


@functools.cache
def _summary_job(form: QuadraticForm, size: int, dim: int, has_moments: bool) -> Elementwise:
    picks = [0, 1, *picks_of(dim, 4), *range(20, 20 + dim)]
    return Elementwise(
        _summary,
        (RULES[dim], dim, int(form is QUATERNION)),
        torch.float64,
        picks=picks + [2, 3, *picks_of(size, 24)] * has_moments,
        stacked=True,
        columns=[columns_of(size, size)],
        packed=True,
        cost=150,
    )


@functools.cache
def _covariance_job(form: QuadraticForm, size: int, dim: int) -> Elementwise:
    return Elementwise(
        _covariance,
        (RULES[dim], dim, int(form is QUATERNION)),
        torch.float64,
        picks=picks_of(size),
        stacked=True,
        columns=[spectrum_columns(dim), columns_of(size, size)],
        packed=True,
        cost=150,
    )


@functools.cache
def _products_job(dim: int) -> Elementwise:
    return Elementwise(
        _products,
        (dim,),
        torch.float64,
        picks=[0, *(1 + 4 * i + j for i in range(dim) for j in range(i, dim))],
        stacked=True,
        columns=[columns_of(1, dim, 1)],
        packed=True,
    )


class Summary(NamedTuple):
    """Views of one table. A bad row, which is not finite or past the range, has finite values."""

    table: Tensor
    size: int  # of the parameter
    dim: int

    def is_valid(self) -> Tensor:
        return self.table[..., 0] > 0

    def top(self) -> Tensor:
        """The largest eigenvalue of B."""
        return self.table[..., 1]

    def spectrum(self) -> Tensor:
        """B's eigenvectors as columns, above a last row of their depths, which ascend from 0."""
        return self.table[..., 2 : self._end()].unflatten(-1, (self.dim + 1, self.dim))

    def log_partition(self) -> Tensor:
        return self.table[..., self._end()]

    def kl_to_uniform(self) -> Tensor:
        return self.table[..., self._end() + 1]

    def mean(self) -> Tensor:
        return self.table[..., self._end() + 2 :].unflatten(-1, (self.size, self.size))

    def _end(self) -> int:
        return 2 + (self.dim + 1) * self.dim


def summarize(
    natural: Tensor, form: str, has_moments: bool, validates: bool = False
) -> tuple[Summary, Tensor | None]:
    """Without gradients, for parameters in the widest dtype. The mask is None if no row is bad.

    Without `has_moments`, the summary ends with the spectrum.
    """
    # Samples depend on the eigenvectors' signs, so compiled and eager ones need the same method.
    may_wait = has_moments and not torch.compiler.is_compiling()
    table = Summarize.apply(stop_gradient(natural), form, has_moments, may_wait)
    summary = Summary(table, natural.shape[-1], FORMS[form].dimension(natural))
    is_valid = mask_or_none(summary.is_valid())
    if validates and is_valid is not None and has_values(natural):
        _check_rows(form, is_valid)
    return summary, is_valid


def _check_rows(form: str, is_valid: Tensor) -> None:
    if not all_true(is_valid):
        limit = f"above the limit of {LARGEST_PARAMETER:.0e}"
        raise OutOfRangeError(f"{FORMS[form].measure} whose size is {limit}, or is not finite")


class Summarize(Op, name="Summarize"):
    """With `may_wait`, which no compiled graph sets, plain torch saves launches by using `eigh`."""

    natural: Matrices
    form: str
    has_moments: bool
    may_wait: bool

    def forward(self) -> Tensor:
        table = self._table()
        if insists_on_range.get():
            _check_rows(self.form, table[..., 0] > 0)
        return table

    def _table(self) -> Tensor:
        natural, form = self.natural, FORMS[self.form]
        if has_kernels(natural):
            job = _summary_job(form, natural.shape[-1], form.dimension(natural), self.has_moments)
            return job(natural.flatten(-2))[0]
        function = partial(_plain_summary, form, self.has_moments, self.may_wait)
        if torch.onnx.is_in_onnx_export():
            return function(natural)
        return self.fake().copy_(in_float64(partial(in_chunks, function, 1024, 2), natural))

    def fake(self) -> Tensor:
        size, dim = self.natural.shape[-1], FORMS[self.form].dimension(self.natural)
        count = 2 + (dim + 1) * dim + (2 + size * size) * self.has_moments
        return new_table(self.natural, self.natural.shape[:-2], count, self.natural.dtype)


def covariance(form: QuadraticForm, spectrum: Tensor, direction: Tensor) -> Tensor:
    if not has_kernels(spectrum):
        function = partial(in_chunks, partial(_plain_covariance, form), 4096, 2)
        return in_float64(function, spectrum, direction)
    size = direction.shape[-1]
    job = _covariance_job(form, size, spectrum.shape[-1])
    (table,) = job(spectrum.flatten(-2), direction.flatten(-2))
    return table.unflatten(-1, (size, size)).contiguous()


def as_linear(matrix: Tensor, x: Tensor) -> tuple[Masked, Tensor]:
    """Vectors whose dot product is u'Mu, for the direction u of x. They have no gradients."""
    dim = x.shape[-1]
    (table,), (i, j) = _products_job(dim)(x), torch.triu_indices(dim, dim, device=x.device)
    return Masked(table[..., 1:], mask_or_none(table[..., 0] > 0)), (matrix + matrix.mT)[..., i, j]


def _plain_summary(
    form: QuadraticForm, has_moments: bool, may_wait: bool, natural: Tensor
) -> Tensor:
    b = form.matrix(natural)
    size = b.abs().sum((-2, -1), keepdim=True)
    is_finite = size < _HUGE
    negated, axes = plain_eigh((-b).masked_fill(~is_finite, 0), size, may_wait)
    values = -negated
    top, depths = values[..., :1], negated - negated[..., :1]
    is_valid = is_finite[..., 0] & is_in_range(form.size(values))[..., None]
    parts = [is_valid.to(b.dtype), top, axes.flatten(-2), depths]
    if has_moments:
        nodes, is_near = _Nodes(depths), depths[..., -1:] < SERIES_REACH
        excess = near_uniform(depths)[..., None].where(is_near, nodes.mass().log())
        first = nodes.first()
        squares = first / first.sum(-1, keepdim=True)
        kl = -(depths * squares).sum(-1, keepdim=True) - excess
        scatter = axes * squares[..., None, :] @ axes.mT
        parts += [top + excess, kl.clamp(min=0), form.adjoint(scatter).flatten(-2)]
    return torch.cat(parts, -1)


def _plain_covariance(form: QuadraticForm, spectrum: Tensor, direction: Tensor) -> Tensor:
    nodes = _Nodes(spectrum[..., -1, :])
    mass = nodes.mass()
    first, second = nodes.first() / mass, nodes.second() / mass[..., None]
    return covariance_from_moments(form, spectrum[..., :-1, :], first, second, direction)


class _Nodes:
    """The integrals of 1, R and R R', in polar form since ONNX has no complex numbers."""

    def __init__(self, depths: Tensor) -> None:
        far, near = constant(_POLAR[depths.shape[-1]], depths).view(2, 4, NODES)
        rule = near.where(depths[..., -1:, None] < _CIRCLE_REACH, far)
        z_re, z_im, size, phase = rule.split(1, -2)
        real = z_re + depths[..., None]
        radii = torch.addcmul(z_im * z_im, real, real).sqrt()
        self._halves, self._inverses = (z_im / (radii + real)).atan(), radii.reciprocal()
        self._size = size * self._inverses[..., 1:, :].prod(-2, keepdim=True).sqrt()
        self._phase = phase - self._halves[..., 1:, :].sum(-2, keepdim=True)

    def mass(self) -> Tensor:
        return (self._size * self._phase.cos()).sum(-1)

    def first(self) -> Tensor:
        return (self._size * self._inverses * (self._phase - 2 * self._halves).cos()).sum(-1)

    def second(self) -> Tensor:
        size, phase = self._size * self._inverses, self._phase - 2 * self._halves
        size = size[..., None, :] * self._inverses[..., None, :, :]
        return (size * (phase[..., None, :] - 2 * self._halves[..., None, :, :]).cos()).sum(-1)
