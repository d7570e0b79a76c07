"""Automatic guides with one distribution for each latent site of a manifold, such as the sphere."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoGuide, init_to_sample
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.infer.autoguide.utils import deep_setattr
from pyro.nn import PyroModule, PyroParam, pyro_method
from pyro.ops.tensor_utils import periodic_repeat
from torch import Tensor
from torch.distributions.constraints import (
    Constraint,
    MixtureSameFamilyConstraint,
    independent,
    positive,
)

from .._tensors.precision import result_dtype
from ..constraints import sphere
from ._conjugate import VonMisesFisher

Site = dict[str, Any]


class ManifoldGuide(AutoGuide):
    """It leaves enumerated sites alone and, in an `AutoGuideList`, those of other supports."""

    _where: ClassVar[str]  # completes "site z is not ..."

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_loc_fn: Callable[[Site], Tensor] = init_to_sample,
        init_concentration: float | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        k = init_concentration
        if k is not None and not (isinstance(k, numbers.Real) and 0 < k < math.inf):
            raise ValueError(f"init_concentration must be a positive, finite number, but is {k!r}")
        initialized = InitMessenger(functools.partial(self._init_if_own, init_loc_fn))(model)
        super().__init__(initialized, create_plates=create_plates)
        self._init_concentration = k

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample each of this guide's sites, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates, values = self._create_plates(*args, **kwargs), {}
        for name, site in self._sites().items():
            with contextlib.ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                # Read inside the plates, the parameters are subsampled with them.
                law = self._law(name)
                values[name] = pyro.sample(name, law.to_event(site["fn"].event_dim - law.event_dim))
        return values

    @pyro_method  # So that it reads a loaded parameter store, as a call does.
    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's mode, about which its distribution is symmetric."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        return {name: self._law(name).mode for name in self._sites()}

    @staticmethod
    def _serves(support: Constraint) -> bool:
        raise NotImplementedError

    def _law(self, name: str) -> Any:
        raise NotImplementedError

    def _sites(self) -> dict[str, Site]:
        return dict(self.prototype_trace.iter_stochastic_nodes())

    def _start(self, site: Site) -> Tensor:
        """The site's initial value, at the full size of its plates."""
        loc, event_dim = site["value"].detach().expand(site["fn"].shape()), site["fn"].event_dim
        for frame in site["cond_indep_stack"]:
            loc = periodic_repeat(loc, frame.full_size or frame.size, frame.dim - event_dim)
        return loc

    def _prototype_hide_fn(self, site: Site) -> bool:
        if AutoGuide._prototype_hide_fn(site) or site["infer"].get("enumerate"):
            return True
        if self.master is None and not self._is_own(site):
            raise ValueError(
                f"site {site['name']!r} is not {self._where}. Put {type(self).__name__} in an "
                "AutoGuideList, beside a guide for the other sites."
            )
        return not self._is_own(site)

    @classmethod
    def _is_own(cls, site: Site) -> bool:
        """Whether the site's values are points of the manifold, or arrays of them."""
        support = site["fn"].support
        while isinstance(support, (independent, MixtureSameFamilyConstraint)):
            support = support.base_constraint
        return cls._serves(support)

    @classmethod
    def _init_if_own(cls, init_loc_fn: Callable[[Site], Tensor], site: Site) -> Tensor | None:
        """None lets other sites, which an initialiser may refuse, draw from their priors."""
        if not callable(law := site["fn"]):
            raise ValueError(
                f"site {site['name']!r} has a plain {type(law).__name__}, which Pyro cannot "
                "sample. Take the class from torch_vmf.pyro, or from pyro.distributions."
            )
        return init_loc_fn(site) if cls._is_own(site) else None


class AutoVonMisesFisher(ManifoldGuide):
    r"""A guide that gives each latent unit vector its own von Mises-Fisher distribution.

    .. math:: q(z) = \prod_i C_d(\kappa_i) \exp(\kappa_i \mu_i^\top z_i), \qquad
        C_d(\kappa) = \frac{\kappa^{d/2 - 1}}{(2\pi)^{d/2} I_{d/2 - 1}(\kappa)}

    It leaves enumerated sites alone and, as part of an `AutoGuideList`, all that are not spherical.
    After a first call, site `z` has the parameters `guide.locs.z`, of shape `(..., d)`, and
    `guide.concentrations.z`, of shape `(...)`.

    Args:
        model: a Pyro model.
        init_loc_fn: one of Pyro's initialisers. The default, a draw from the prior, starts the
            components of a mixture apart.
        init_concentration: by default 10 d, a spread of about 0.3 radians in any dimension d.
        create_plates: a function of the model's arguments that returns plates, for subsampling.

    Example:
        >>> import pyro
        >>> def model():
        ...     pyro.sample("z", VonMisesFisher(torch.tensor([0.0, 0.6, 0.8]), 5.0))
        >>> with pyro.get_param_store().scope():
        ...     AutoVonMisesFisher(model)()["z"].shape
        torch.Size([3])
    """

    _where = "on a sphere"

    @staticmethod
    def _serves(support: Constraint) -> bool:
        return support is sphere or isinstance(support, type(dist.constraints.sphere))

    def _law(self, name: str) -> VonMisesFisher:
        read = attrgetter(name)
        return VonMisesFisher(read(self.locs), read(self.concentrations))

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.locs, self.concentrations = PyroModule(), PyroModule()
        for name, site in self._sites().items():
            loc, event_dim = self._start(site), site["fn"].event_dim
            k = self._init_concentration or 10 * loc.shape[-1]
            concentration = loc.new_full(loc.shape[:-1], k, dtype=result_dtype(loc.dtype))
            deep_setattr(self.locs, name, PyroParam(loc, sphere, event_dim))
            deep_setattr(
                self.concentrations, name, PyroParam(concentration, positive, event_dim - 1)
            )
