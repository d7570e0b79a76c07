"""What a family of angles is: a module with these members. Mypy checks each against them.

Notation: d is the dimension, k the concentration, theta the angle from the mode, t = tan(theta / 2)
and y = log t. A family's density on the sphere is proportional to exp(-U). The energy U is a
function of k and of a statistic T of the angle, and both are 0 at the mode. In an exponential
family U is k T, and `common` has the members that follow from that.

An axial family is folded at the equator: its tails, quantiles and density of y are those of
min(theta, pi - theta). The variable x runs over the whole line, and has one peak. It is y, or
log tan(theta) for a folded angle.

Formulas reach the family through the global name `family`, which binding replaces.
"""

from typing import Any, Protocol

import torch

from ..._backends.primitives import Real
from ..._backends.tables import Table

UNBOUND: Any = None


class Draws(Protocol):
    """What fused samples and their gradients need."""

    IS_AXIAL: bool  # whether theta and pi - theta are equally likely
    ACCEPTANCE: float  # the least share of proposals that pass
    UNIFORMS: int  # 1 if `propose` reads only u, and otherwise 3
    SINGULAR_DIMS: tuple[int, ...]  # where `dy_dk` has a singularity that float32 cannot resolve
    NODES: dict[bool, tuple[int, float]]  # the quadrature's count and depth; True is for float64

    def constants(self, dim: float, dtype: torch.dtype) -> list[float]:
        """The numbers that follow `common.header` in the family's `rule`."""

    def nan_if_invalid(self, k: Real) -> Real:
        """k, or NaN outside the family's range."""

    def propose(self, k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
        """t from three uniform values, and whether it is rejected."""

    def dy_dk(self, k: Real, t: Real, rule: Table, nodes: Table) -> Real:
        """At a fixed quantile: `common.dy_dk`, or a closed form."""


class Family(Draws, Protocol):
    """What densities, tails, quantiles and moments need too."""

    DERIVATIVES: dict[str, str]  # for each of the terms whose derivative in k is another, that one
    COST: int  # of `normalizer`, roughly in nanoseconds on a CPU
    READS_VERCOSINE: bool  # whether T needs the digits of 1 + cos(theta) near the antipode

    @property
    def Terms(self) -> Any:
        """The named tuple that `normalizer` gives.

        It has `log_peak`, `kl`, `mean` and `dmean`, as `common.Terms` does.
        """

    def normalizer(self, k: Real, rule: Table) -> Any: ...

    def mean(self, k: Real, rule: Table) -> Real:
        """The term of that name alone."""

    def energy(self, k: Real, statistic: Real, dim: Real) -> Any:
        """The `common.Energy`."""

    def statistic(self, k: Real, y: Real) -> Real:
        """T, to which the sign of k may add a constant."""

    def statistic_slope(self, y: Real) -> Real:
        """dT/dy."""

    def statistic_of_versines(self, k: Real, near: Real, far: Real) -> tuple[Real, Real]:
        """T and its derivative in `near`, from near = 1 - cos(theta) and far = 1 + cos(theta)."""

    def second_derivatives(self, k: Real, t: Real, rule: Table, nodes: Table) -> tuple[Real, Real]:
        """The partial derivatives of `dy_dk` in k and in t."""

    def trapezoids(self, dim: float, depth: float) -> list[tuple[float, float]]:
        """Nodes in x, in widths from the peak, and weights, for moments within exp(-depth)."""

    def mode_and_width(self, k: Real, dim: Real) -> tuple[Real, Real]:
        """exp(x) at the peak of the density of x, and that peak's width."""

    def tail_mass(self, k: Real, mean: Real, t: Real, rule: Table, nodes: Table) -> Real:
        """`common.tail_mass`, or a closed form."""

    def window(self, k: Real, mean: Real, t: Real, dim: Real, depth: Real) -> Any:
        """The `common.Window` of the tail beyond t, in which the log-density falls by `depth`."""

    def node(self, state: Any, share: Real) -> tuple[Real, Real, Real]:
        """The change in log-density, a factor of the Jacobian, and the relative rise in T."""
