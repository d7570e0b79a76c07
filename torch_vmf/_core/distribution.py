"""The base classes: of all distributions, of those on a manifold, on a sphere, and uniform."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint
from torch.utils.checkpoint import checkpoint

from .. import constraints
from .._backends.onnx import keeps_digits
from .._tensors.geometry import broadcast_shape, expanded, log_area
from .._tensors.precision import at_least_float32, cast, result_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import compiler_saves_memory
from . import validation


class BaseDistribution(Distribution):
    """A law that can be indexed, detached, moved and stored as a tensor can.

    Subclasses store their parameters as given, without broadcasting, and cache nothing that is
    computed from them: a cached value would keep a freed graph, or none.
    """

    # The attributes that hold a tensor or a law, and how many axes of each follow the batch's.
    _event_ranks: ClassVar[dict[str, int]] = {}
    _stored: ClassVar[tuple[str, ...]] = ()  # the other attributes that a subclass sets

    __iter__ = None  # Python would otherwise iterate by `__getitem__`, and take this for a list.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Allow only our classes in weights_only loads.
        if cls.__module__.startswith("torch_vmf."):
            torch.serialization.add_safe_globals([cls])

    def __getitem__(self, index: Any) -> Self:
        """The members of the batch that this index would pick from a tensor of `batch_shape`."""
        index = index if isinstance(index, tuple) else (index,)
        devices = [part.device for part in index if isinstance(part, Tensor) and not part.is_cpu]
        batch = torch.empty((), dtype=torch.bool, device=devices[0] if devices else "cpu")
        shape = batch.expand(self._batch_shape)[index].shape

        def pick(part: Any, rank: int) -> Any:
            stored = part.shape if isinstance(part, Tensor) else part.batch_shape
            whole = part.expand(self._batch_shape + stored[len(stored) - rank :])
            return whole[index + (slice(None),) * rank]

        new = self._map(pick)
        new._batch_shape = shape
        return new

    def detach(self) -> Self:
        """The same distribution, through whose parameters no gradient flows."""
        return self._map(
            lambda part, rank: stop_gradient(part) if isinstance(part, Tensor) else part.detach()
        )

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The distribution on another device or in another dtype, given as for `Tensor.to`.

        Gradients flow back through it. A `concentration` goes no lower than float32, since half
        precision has neither the range nor the digits for it. A natural parameter or a matrix is
        rounded as a tensor is, and validation refuses one that overflows.
        """

        def move(part: Any, rank: int) -> Any:
            moved = part.to(*args, **kwargs)
            if isinstance(part, Tensor):
                validation.check_dtype("dtype", moved.dtype)
                if rank == 0 and moved.dtype != part.dtype and moved.dtype.itemsize == 2:
                    return part.to(moved.device, torch.float32)
                if self._validate_args and moved.dtype != part.dtype:
                    name = f"each parameter that is cast to {moved.dtype}"
                    validation.check_finite(
                        name, moved.masked_fill(part.isinf().to(moved.device), 0)
                    )
            return moved

        return self._map(move)

    def _copy(self, instance: Any = None) -> Self:
        new = type(self).__new__(type(self)) if instance is None else instance
        # Torch 2.11's compiler cannot list an object's attributes.
        names = "_batch_shape", "_event_shape", "_validate_args", *self._event_ranks, *self._stored
        for name in names if torch.compiler.is_dynamo_compiling() else self.__dict__:
            setattr(new, name, getattr(self, name, None))
        return new

    def _map(self, function: Callable[[Any, int], Any]) -> Self:
        """A copy with `function(part, its event rank)` for each tensor or law that this holds."""
        new = self._copy()
        for name, rank in self._event_ranks.items():
            if (part := getattr(self, name)) is not None:
                setattr(new, name, function(part, rank))
        return new

    def _widened(self) -> Self:
        """A copy whose half-precision parameters are in float32."""
        return self._map(
            lambda part, rank: (
                at_least_float32(part) if isinstance(part, Tensor) else part._widened()
            )
        )


class ManifoldDistribution(BaseDistribution):
    """A law on a manifold of finite volume."""

    def __init__(
        self, batch_shape: torch.Size, event_shape: torch.Size, validate_args: bool | None
    ) -> None:
        # Not `super().__init__`, whose checks of values cannot be compiled or run on `meta`.
        self._batch_shape = torch.Size(batch_shape)  # A ProvenanceTensor's shape is a tuple.
        self._event_shape = event_shape
        if validate_args is not None:
            self._validate_args = validate_args

    def rsample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        """Draw points with unbiased gradients in the parameters.

        Args:
            sample_shape: the result has shape `sample_shape + batch_shape + event_shape`.
            generator: the source of random numbers; by default torch's own.
        """
        if not type(self).has_rsample:
            raise NotImplementedError(
                f"{type(self).__name__} has no pathwise gradient: use sample, and take "
                "score-function gradients through log_prob"
            )
        shape = self._draw_shape(sample_shape, generator)
        return self._repeatably(self._for_drawing()._draw, shape, generator=generator)

    def sample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        """Draw points without gradients."""
        shape = self._draw_shape(sample_shape, generator)
        draw = self._for_drawing()._draw
        return self._repeatably(without_gradients, draw, shape, generator=generator)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density with respect to volume, which on a sphere is surface area."""
        return self._log_prob(value, -self._log_volume())

    def log_prob_wrt_uniform(self, value: Tensor) -> Tensor:
        """The log-density with respect to the uniform distribution."""
        return self._log_prob(value, 0.0)

    @keeps_digits
    def entropy(self) -> Tensor:
        """The differential entropy with respect to volume."""
        return expanded(self._log_volume() - self._kl_to_uniform(), self._batch_shape)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distribution with a larger batch shape. No parameter is copied."""
        batch_shape = torch.Size(batch_shape)
        joint = broadcast_shape(self._batch_shape, batch_shape)
        if not torch.jit.is_tracing() and joint != batch_shape:
            raise ValueError(
                f"batch_shape {tuple(batch_shape)} is no expansion of {tuple(self._batch_shape)}"
            )
        new = self._copy(_instance)
        new._batch_shape = batch_shape
        return new

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError

    @property
    def _sample_dtype(self) -> torch.dtype:
        """Outside autocast."""
        raise NotImplementedError

    def _for_drawing(self) -> Self:
        """Under autocast, the law in float32 at least: rounded samples would bias gradients."""
        if self._sample_dtype.itemsize > 2:
            return self
        kind = self._device.type
        return self._widened() if kind != "meta" and torch.is_autocast_enabled(kind) else self

    def _repeatably(
        self, draw: Callable[..., Tensor], *args: Any, generator: Generator | None
    ) -> Tensor:
        """`draw(*args, generator)`, with the same numbers if a compiled backward pass repeats it.

        The compiler restores the random state only in a checkpoint, and not in one that is entered
        under `no_grad`.
        """
        if not torch.compiler.is_dynamo_compiling():
            return draw(*args, generator)
        if generator is not None:  # No graph can hold one, so the whole draw stays outside.
            return torch.compiler.disable(draw)(*args, generator)
        if not compiler_saves_memory():
            return draw(*args, None)
        # A checkpoint finds the devices whose state it must keep among its arguments.
        on_device = torch.empty(0, device=self._device)
        return checkpoint(lambda _: draw(*args, None), on_device, use_reentrant=False)

    def _draw_shape(self, sample_shape: Sequence[int], generator: Generator | None) -> torch.Size:
        if generator is not None:
            validation.check_generator(generator)
        if type(sample_shape) is tuple and not sample_shape:
            return self._batch_shape
        return validation.as_sample_shape(sample_shape) + self._batch_shape

    def _log_prob(self, value: Tensor, offset: float) -> Tensor:
        self._check_value(value)
        batch = value.shape[: -len(self._event_shape)]
        shape = validation.joint_shape("value and the distribution", batch, self._batch_shape)
        return expanded(self._log_density(value, offset), shape)

    def _joint_shape(self, other: "ManifoldDistribution") -> torch.Size:
        """The batch shape of a divergence from this distribution, p, to another, q."""
        if self._event_shape != other._event_shape:
            raise ValueError(f"p has {_describe(self)}, but q has {_describe(other)}")
        return validation.joint_shape("p and q", self._batch_shape, other._batch_shape)

    def _log_volume(self) -> float:
        raise NotImplementedError

    def _check_value(self, value: Tensor) -> None:
        """Check the type and event shape and, if validation is on, the support."""
        raise NotImplementedError

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        """Samples of shape (*shape, *event_shape)."""
        raise NotImplementedError

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        """`offset` plus the log-density with respect to the uniform law; it need only broadcast."""
        raise NotImplementedError

    def _kl_to_uniform(self) -> Tensor:
        """The KL divergence to the uniform law; it need only broadcast."""
        raise NotImplementedError


def without_gradients(draw: Callable[..., Tensor], *args: Any) -> Tensor:
    with torch.no_grad():
        return stop_gradient(draw(*args))


def _describe(law: Distribution) -> str:
    shape = tuple(law.event_shape)
    return f"dimension {shape[0]}" if len(shape) == 1 else f"matrices of shape {shape}"


class SphericalDistribution(ManifoldDistribution):
    """A law on the unit vectors of `dim` dimensions."""

    support = constraints.sphere
    has_rsample = True

    def __init__(self, batch_shape: torch.Size, dim: int, validate_args: bool | None) -> None:
        super().__init__(batch_shape, torch.Size([operator.index(dim)]), validate_args)

    @property
    def dim(self) -> int:
        """The number of coordinates. The sphere itself has one dimension less."""
        return self._event_shape[0]

    def _log_volume(self) -> float:
        return log_area(self.dim)

    def _check_value(self, value: Tensor) -> None:
        validation.check_vectors("value", value)
        if operator.index(value.size(-1)) != self.dim:
            raise ValueError(
                f"value has dimension {value.size(-1)}, but the distribution has {self.dim}"
            )
        if self._validate_args:
            validation.check_directions("value", value)


class UniformDistribution(ManifoldDistribution):
    """It has no parameters, only the dtype and the device of its samples."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}  # type: ignore[misc]
    _stored = "dtype", "device"

    def _place_on(self, dtype: torch.dtype | None, device: torch.device | str | int | None) -> None:
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        self.device = torch.empty(0, device=device).device
        validation.check_dtype("dtype", self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The distribution on another device or in another dtype, given as for `Tensor.to`."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        new = self._copy()
        new._place_on(like.dtype, like.device)
        return new

    @property
    def mean(self) -> Tensor:
        return self._filled(0.0)

    @property
    def mode(self) -> Tensor:
        """NaN, since every point is one."""
        return self._filled(math.nan)

    @property
    def variance(self) -> Tensor:
        return self._filled(1 / self._event_shape[0])

    @property
    def _sample_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def _device(self) -> torch.device:
        return self.device

    def _widened(self) -> Self:
        return self.to(result_dtype(self.dtype))

    @keeps_digits
    def _filled(self, value: float) -> Tensor:
        shape = self._batch_shape + self._event_shape
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    @keeps_digits
    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        batch = value.shape[: -len(self._event_shape)]
        return value.new_full(batch, offset, dtype=result_dtype(self.dtype, value.dtype))

    def _kl_to_uniform(self) -> Tensor:
        return torch.zeros(self._batch_shape, dtype=result_dtype(self.dtype), device=self.device)


def kl_to_uniform(p: ManifoldDistribution, q: UniformDistribution) -> Tensor:
    shape, kl = p._joint_shape(q), p._kl_to_uniform()
    return expanded(cast(kl, result_dtype(kl.dtype, q.dtype)), shape)
