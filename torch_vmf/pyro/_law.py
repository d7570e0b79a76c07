"""What turns one of our distributions into one of Pyro's."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from .._validation import joint_shape
from ..constraints import sphere


class PyroLaw(Distribution, TorchDistributionMixin):
    """The second base of a Pyro class, after the law itself."""

    def __init_subclass__(cls) -> None:
        cls._broadcasts_columns = (
            True  # Plates check shapes, and particles make columns on purpose.
        )
        cls.__doc__ = cls.__doc__ or cls.__bases__[0].__doc__

    @classmethod
    def infer_shapes(
        cls: Any, *args: Sequence[int], **kwargs: Sequence[int]
    ) -> tuple[torch.Size, torch.Size]:
        """The batch shape and the event shape, given the shapes of the arguments."""
        if not cls.arg_constraints:
            raise NotImplementedError(f"{cls.__name__} has no tensor to take its shapes from")
        given = inspect.signature(cls).bind_partial(*args, **kwargs).arguments
        batches, events = [], []
        for name, constraint in cls.arg_constraints.items():
            if name not in given or (split := len(given[name]) - constraint.event_dim) < 0:
                raise ValueError(
                    f"{name} needs a shape of at least {constraint.event_dim} dimensions, "
                    f"but has {given.get(name)}"
                )
            batches.append(torch.Size(given[name][:split]))
            events.append(torch.Size(given[name][split:]))
        join = functools.partial(joint_shape, " and ".join(cls.arg_constraints))
        # The parameter of the highest rank, such as `loc`, ends with the shape of a sample.
        return functools.reduce(join, batches), max(events, key=len)[-cls.support.event_dim :]


def is_spherical(law: Distribution) -> bool:
    """Whether samples are unit vectors, or arrays of them."""
    support = law.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is sphere or isinstance(support, type(dist.constraints.sphere))


@register_kl(dist.Delta, PyroLaw)
@register_kl(dist.Delta, dist.Independent)
@register_kl(dist.Delta, dist.MaskedDistribution)
def _kl_delta(p: dist.Delta, q: Distribution) -> Tensor:
    """Pyro's own rule, which other supports keep, drops the Jacobian that Gaussian guides put in
    `log_density`. On the sphere, nothing else would bound the radius under `TraceMeanField_ELBO`.
    """
    cross_entropy = -q.log_prob(p.v)
    return cross_entropy + p.log_density if is_spherical(q) else cross_entropy
