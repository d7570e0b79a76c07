"""Saw's (1978) family of rotationally symmetric distributions."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Generator, Tensor

from ._backends.tables import along_nodes
from ._captured import Detached
from ._core import validation
from ._core.op import is_differentiated
from ._saw.marginal import TabulatedMarginal
from ._saw.profile import Profile, Scratch, by_chunks_of_rows, masked_profile, rows_of
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import Moments
from ._symmetric.parameters import Polar
from ._symmetric.versine import versine
from ._tensors.chunks import distinct
from ._tensors.precision import to_widest
from ._tensors.torch_internals import has_values, is_exporting_to_onnx

# Where validation looks: at even steps, and at ever finer ones towards the three cosines at which
# mass can gather.
_FINE = [2 ** (-1.25 * n) for n in range(33)]
_UPPER_HALF = [n / 128 for n in range(129)] + _FINE + [1 - step for step in _FINE]
_CHECKED_COSINES = tuple(sorted({sign * cosine for cosine in _UPPER_HALF for sign in (1, -1)}))


class Saw(DirectedDistribution):
    r"""The distribution on unit vectors whose density is any increasing function of `loc . x`.

    With respect to surface area, and with :math:`\mu` for `loc` and :math:`\kappa` for the
    concentration, the density is

    .. math::
        p(x) = \frac{g(\kappa \, \mu^\top x)}{Z}, \qquad
        Z = \frac{2 \pi^{(d - 1) / 2}}{\Gamma((d - 1) / 2)}
            \int_{-1}^{1} g(\kappa t) \, (1 - t^2)^{(d - 3) / 2} \, dt.

    The exponential gives the von Mises-Fisher distribution. Each call finds the integral by
    adaptive quadrature, and raises `ValueError` if that cannot resolve the density. See Saw (1978),
    `A family of distributions on the m-sphere and some hypothesis tests
    <https://www.jstor.org/stable/2335278>`_.

    Args:
        loc: mean directions, as unit vectors of shape (..., d) with d >= 2.
        concentration: a number, or a tensor of shape (...).
        log_g: the log of a non-negative g that never decreases, as an elementwise function in
            torch; -inf where g is 0. It gets float64 tensors, and may close over tensors that
            broadcast against the batch. For a continuous g, gradients reach such tensors too.
            The backward pass of a large batch calls it again.
        validate_args: whether to check the values, and `log_g` on a grid.

    Example:
        >>> lambert = Saw(torch.tensor([0.0, 0.0, 1.0]), 1.0, lambda u: u.clamp(min=0).log())
        >>> lambert.mean  # The density is proportional to the cosine, on a hemisphere.
        tensor([0.0000, 0.0000, 0.6667])
    """

    _stored = *DirectedDistribution._stored, "log_g"

    def __init__(
        self,
        loc: Tensor,
        concentration: Tensor | float,
        log_g: Callable[[Tensor], Tensor],
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(loc, concentration, validate_args)
        if not callable(log_g):
            raise ValueError(f"log_g must be a function, not {type(log_g).__name__}")
        self.log_g, k = log_g, to_widest(self._concentration.detach())
        at_mode = log_g(k[None].clone())
        if not isinstance(at_mode, Tensor) or at_mode.dim() <= k.dim():
            raise ValueError("log_g must return a tensor with a value for each of its inputs")
        k = rows_of(log_g, k)
        self._batch_shape = validation.joint_shape(
            "loc and log_g's values", self._batch_shape, k.shape
        )
        if self._validate_args and has_values(loc):
            _check(Profile(log_g, k))

    @classmethod
    def from_direction(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Not implemented."""
        raise NotImplementedError("Saw takes unit vectors: pass normalize(direction, dim=-1)")

    def detach(self) -> Self:
        """The same distribution, with no gradient to its parameters or to the tensors of log_g."""
        new = super().detach()
        new.log_g = self.log_g if isinstance(self.log_g, Detached) else Detached(self.log_g)
        return new

    def _check_members_are_separate(self) -> None:
        one = torch.ones([1] * len(self._batch_shape), device=self.device)
        if (values := self.log_g(to_widest(one))).numel() > 1:
            raise ValueError(
                f"log_g holds a batch of its own, of shape {tuple(values.shape)}, which cannot be "
                "indexed, reshaped or joined: do that to the tensors, and build the Saw from them"
            )

    def _marginal(self, dtype: torch.dtype = torch.float64) -> TabulatedMarginal:
        if is_exporting_to_onnx():
            raise ValueError("a Saw cannot be exported to ONNX, which lacks ops of its quadrature")
        k = self._concentration
        if not is_differentiated(k):  # Rows that `expand` made share one table.
            k = distinct(k)
        return TabulatedMarginal(masked_profile(self.log_g, k), self.dim, dtype)

    def _moments(self) -> Moments:
        return self._marginal().moments()

    def _kl_to_uniform(self) -> Tensor:
        return self._marginal(self._dtype).kl_to_uniform().to(self._dtype)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        t = self._marginal(self._dtype).draw(shape, self._dtype, generator)
        return self._place(Polar(self._vector, t), "given", shape, generator)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        gaps = versine(value, self._vector, self._dtype)
        return self._marginal(gaps.dtype).log_density_at_versine(gaps, offset)


def _check(profile: Profile) -> None:
    def examine(profile: Profile, _: Tensor) -> Tensor:
        values = profile.detached(along_nodes(_CHECKED_COSINES, profile.k))
        slack = 1e-6 * (1 + values[:-1].abs())  # log_g may round to float32 inside
        rises = (values[1:] >= values[:-1] - slack).all(0) & (values[-1] >= values[0] - 1e-12)
        return torch.stack([(values < math.inf).all(0), rises, values[-1] > -math.inf])

    scratch = Scratch(64 * len(_CHECKED_COSINES))  # 8 tensors of float64
    with torch.no_grad():
        is_number, rises, has_mass = by_chunks_of_rows(
            examine, scratch, profile, profile.k[None][:0]
        )
    validation.check_all(
        (
            is_number,
            "log_g gives NaN or +inf between -concentration and concentration; where g is 0 it "
            "must give -inf",
        ),
        (rises, "log_g must be increasing, but it decreases"),
        (has_mass, "log_g is -inf at the concentration, so g has no mass"),
    )
