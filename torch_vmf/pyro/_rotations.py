"""The distribution of rotations in Pyro, and an automatic guide that is made of it."""

from operator import attrgetter
from typing import Any

import torch
from pyro.infer.autoguide.utils import deep_setattr
from pyro.nn import PyroModule, PyroParam
from torch.distributions.constraints import Constraint, positive

import torch_vmf as tv

from .._tensors.precision import cast, result_dtype, to_widest
from ..matrix.constraints import rotations
from ._angular import PyroWithAngle
from ._distributions import Bingham
from ._guide import ManifoldGuide

_CONCENTRATION = 30.0  # a spread of 0.13 radians about each axis


class MatrixFisherSO3(tv.MatrixFisherSO3, PyroWithAngle):
    _bingham_law = Bingham


# Release 0.1.0 stored it under this name.
torch.serialization.add_safe_globals([(MatrixFisherSO3, "torch_vmf.pyro.MatrixFisherSO3")])


class AutoMatrixFisher(ManifoldGuide):
    r"""A guide that gives each latent rotation of a model its own `MatrixFisherSO3`.

    An optimiser's steps have a fixed size, so they would take thousands to grow a raw `natural` to
    a posterior's size. This guide learns the mode R, and the log-size and the shape of the
    precision H of small turns about it. Together they reach every `natural`:

    .. math::
        F = R \left(\frac{\operatorname{tr} H}{2} I - H\right), \quad
        H = 2 \kappa\, (I + S/2) (I + S/2)^\top

    After a first call, site `z` has the parameters `guide.locs.z` (R), `guide.concentrations.z`
    (kappa) and `guide.shapes.z` (S). The guide leaves enumerated sites alone and, as part of an
    `AutoGuideList`, all that are not rotations.

    Args:
        model: a Pyro model.
        init_loc_fn: one of Pyro's initialisers. The default is a draw from the prior.
        init_concentration: by default 30, a spread of 0.13 radians about each axis.
        create_plates: a function of the model's arguments that returns plates, for subsampling.

    Example:
        >>> import pyro
        >>> def model():
        ...     pyro.sample("z", MatrixFisherSO3(torch.zeros(3, 3)))
        >>> with pyro.get_param_store().scope():
        ...     AutoMatrixFisher(model)()["z"].shape
        torch.Size([3, 3])
    """

    _where = "a rotation"

    @staticmethod
    def _serves(support: Constraint) -> bool:
        return support is rotations

    def _law(self, name: str) -> MatrixFisherSO3:
        loc, k, shape = map(attrgetter(name), (self.locs, self.concentrations, self.shapes))
        root = to_widest(shape) / 2 + torch.eye(3, device=shape.device)
        precision = 2 * k[..., None, None] * root @ root.mT
        half_trace = precision.diagonal(0, -2, -1).sum(-1)[..., None, None] / 2
        rotation = to_widest(loc)
        return MatrixFisherSO3(cast(half_trace * rotation - rotation @ precision, loc.dtype))

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.locs, self.concentrations, self.shapes = PyroModule(), PyroModule(), PyroModule()
        for name, site in self._sites().items():
            loc, event_dim = self._start(site), site["fn"].event_dim
            shape = torch.zeros_like(loc, dtype=result_dtype(loc.dtype))
            k = shape.new_full(loc.shape[:-2], self._init_concentration or _CONCENTRATION)
            deep_setattr(self.locs, name, PyroParam(loc, rotations, event_dim))
            deep_setattr(self.concentrations, name, PyroParam(k, positive, event_dim - 2))
            deep_setattr(self.shapes, name, PyroParam(shape, event_dim=event_dim))
