"""What turns one of our distributions into one of Pyro's."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, register_kl

from .._core import container
from .._core.validation import joint_shape
from ..matrix.constraints import frames
from ._square_frames import FrameSupport


class _Ours(Distribution, TorchDistributionMixin):
    """One of our distributions, bare or wrapped. `kl_divergence` sees only the outermost type."""

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        """The same distribution with this many batch axes, by default all, moved to the event."""
        law = super().to_event(reinterpreted_batch_ndims)
        if isinstance(law, dist.Independent):
            return Independent(law.base_dist, law.reinterpreted_batch_ndims)
        return law

    def mask(self, mask: bool | Tensor) -> "MaskedDistribution":
        """The same distribution with a log-density of zero where `mask` is false."""
        return MaskedDistribution(self, mask)  # type: ignore[arg-type]  # Pyro has no types.


class _Wrapper:
    """What `container` needs, so that FSDP, DDP and `vmap` see the distribution inside."""

    def expand(self: Any, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        """Torch asks for an instance where a class has an `__init__` of its own."""
        return super().expand(batch_shape, _instance or object.__new__(type(self)))  # type: ignore[misc]

    def _copy(self, instance: Any) -> Any:
        vars(instance).update(vars(self))
        return instance

    def _settings(self: Any) -> dict[str, Any]:
        apart = "_batch_shape", "_validate_args", *self._field_ranks()
        return {name: value for name, value in vars(self).items() if name not in apart}


class Independent(_Wrapper, dist.Independent, _Ours):
    __init__ = dist.Independent.__init__  # for `container` to wrap
    # Pyro's setter writes to the distribution inside, which keeps its own setting in a pytree.
    _validate_args = property(lambda self: self.base_dist._validate_args, lambda self, _: None)

    def _field_ranks(self) -> dict[str, int]:
        return {"base_dist": self.reinterpreted_batch_ndims}


class MaskedDistribution(_Wrapper, dist.MaskedDistribution, _Ours):
    __init__ = dist.MaskedDistribution.__init__

    def _field_ranks(self) -> dict[str, int]:
        return {"base_dist": 0} if isinstance(self._mask, bool) else {"base_dist": 0, "_mask": 0}


container.register(Independent, ["base_dist"])
container.register(MaskedDistribution, ["base_dist", "_mask"])
torch.serialization.add_safe_globals([Independent, MaskedDistribution])


class PyroLaw(_Ours):
    """The second base of each Pyro class, after the plain distribution."""

    def __init_subclass__(cls) -> None:
        # Plates check shapes, and vectorised particles make columns on purpose.
        cls._broadcasts_columns = True
        cls.__doc__ = cls.__doc__ or cls.__bases__[0].__doc__
        if inspect.getattr_static(cls, "support") is frames:
            cls.support = FrameSupport()  # type: ignore

    def score_parts(self, value: Tensor) -> ScoreParts:
        """The terms of the ELBO's gradient.

        Pyro's `mask` skips the score function, so a padded row's NaN is removed from it here. A row
        that is not masked still makes the loss NaN, through `log_prob`.
        """
        parts = super().score_parts(value)
        if self.has_rsample:
            return parts
        return parts._replace(score_function=parts.log_prob.masked_fill(parts.log_prob.isnan(), 0))

    @classmethod
    def infer_shapes(
        cls: Any, *args: Sequence[int], **kwargs: Sequence[int]
    ) -> tuple[torch.Size, torch.Size]:
        """The batch shape and the event shape, given the shapes of the arguments."""
        ranks = {name: constraint.event_dim for name, constraint in cls.arg_constraints.items()}
        if not ranks:
            raise NotImplementedError(f"{cls.__name__} has no tensor to take its shapes from")
        given = inspect.signature(cls).bind_partial(*args, **kwargs).arguments
        # The parameter of the highest rank, such as `loc`, ends with the shape of a sample.
        widest = max(ranks, key=ranks.__getitem__)
        batches = []
        for name, rank in ranks.items():
            least = rank if name == widest else 0  # Others may be numbers, shared by all.
            if name not in given or len(given[name]) < least:
                raise ValueError(
                    f"{name} needs a shape of at least {least} dimensions, "
                    f"but has {given.get(name)}"
                )
            batches.append(torch.Size(given[name][: -rank or None]))
        batch_shape = functools.reduce(functools.partial(joint_shape, " and ".join(ranks)), batches)
        return batch_shape, torch.Size(given[widest][-cls.support.event_dim :])


@register_kl(dist.Delta, _Ours)
def _kl_delta(p: dist.Delta, q: _Ours) -> Tensor:
    """Pyro's rule, plus `log_density`.

    Gaussian guides put the Jacobian there, and Pyro drops it. Without it, nothing would bound the
    auxiliary length under `TraceMeanField_ELBO`.
    """
    return p.log_density - q.log_prob(p.v)
