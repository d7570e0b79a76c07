"""The base classes: of all distributions, of those on a manifold, on a sphere, and uniform."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution, register_kl
from torch.distributions.constraints import Constraint
from torch.utils.checkpoint import checkpoint

from .. import constraints
from .._backends.onnx import keeps_digits
from .._tensors.geometry import broadcast_shape, expanded, log_area
from .._tensors.precision import at_least_float32, cast, result_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import collate_functions, compiler_saves_memory, is_plain
from . import container, validation

Formula = Callable[[Any, Any, torch.dtype], Tensor]


class BaseDistribution(Distribution):
    """A law that can be indexed, joined, detached, moved and stored as a tensor can.

    Subclasses store their parameters as given, without broadcasting, and cache nothing that is
    computed from them: a cached value would keep a freed graph, or none.
    """

    # The attributes that hold a tensor or a law, and how many axes of each follow the batch's.
    # The first has the device and the dtype of the samples.
    _event_ranks: ClassVar[dict[str, int]] = {}
    _stored: ClassVar[tuple[str, ...]] = ()  # the other attributes that a subclass sets

    __iter__ = None  # Python would otherwise iterate by `__getitem__`, and take this for a list.

    def __init_subclass__(cls, event_ranks: dict[str, int] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if event_ranks:
            cls._event_ranks = cls._event_ranks | event_ranks
        if names := cls._field_ranks():
            container.register(cls, names)
        # Allow only our classes in weights_only loads.
        if cls.__module__.startswith("torch_vmf."):
            torch.serialization.add_safe_globals([cls])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """`torch.cat` and `torch.stack`, along the axes of the batch."""
        if function not in (torch.cat, torch.concat, torch.concatenate, torch.stack):
            return NotImplemented
        return _join(function, *args, **(kwargs or {}))

    def __getitem__(self, index: Any) -> Self:
        """The members of the batch that this index would pick from a tensor of `batch_shape`."""
        index = index if isinstance(index, tuple) else (index,)
        devices = [part.device for part in index if isinstance(part, Tensor) and not part.is_cpu]
        shape = self._batch_stand_in(devices[0] if devices else "cpu")[index].shape
        return self._rearranged(shape, lambda whole, rank: whole[index + (slice(None),) * rank])

    def reshape(self, *batch_shape: Any) -> Self:
        """The same members in a batch of this shape, given as for `Tensor.reshape`."""
        shape = self._batch_stand_in("cpu").reshape(*batch_shape).shape
        return self._rearranged(
            shape, lambda whole, rank: whole.reshape(shape + container.trailing_shape(whole, rank))
        )

    @property
    def device(self) -> torch.device:
        """The device of its samples."""
        return getattr(self, next(iter(self._event_ranks))).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its samples, outside autocast."""
        return getattr(self, next(iter(self._event_ranks))).dtype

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
            if isinstance(part, Tensor) and not part.is_floating_point():  # a subclass's labels
                return part.to(part.new_empty(0).to(*args, **kwargs).device)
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

    @classmethod
    def _validates(cls, validate_args: bool | None) -> bool:
        return cls._validate_args if validate_args is None else validate_args

    @classmethod
    def _field_ranks(cls) -> dict[str, int]:
        """The attributes that torch sees, with their event ranks."""
        return cls._event_ranks

    def _settings(self) -> dict[str, Any]:
        """The other attributes, in which distributions must agree to be joined."""
        own = () if torch.compiler.is_dynamo_compiling() else self.__dict__
        apart = "_batch_shape", "_validate_args", *self._field_ranks()
        names = "_event_shape", *self._stored, *own
        return {name: getattr(self, name) for name in names if name not in apart}

    @classmethod
    def _in_one_form(cls, laws: Sequence[Self]) -> Sequence[Self]:
        """Equal distributions that all store their parameters in the same way."""
        return laws

    @classmethod
    def _true_of_all(cls, flag: str, laws: Sequence[Self]) -> Sequence[Self]:
        """Copies in which this attribute is true only if it is in all of them."""
        copies, value = [law._copy() for law in laws], all(getattr(law, flag) for law in laws)
        for law in copies:
            setattr(law, flag, value)
        return copies

    def _check_members_are_separate(self) -> None:
        """Raise if they differ in something that cannot be rearranged with their tensors."""

    def _batch_stand_in(self, device: torch.device | str) -> Tensor:
        return torch.empty((), dtype=torch.bool, device=device).expand(self._batch_shape)

    def _rearranged(self, batch_shape: torch.Size, function: Callable[[Any, int], Any]) -> Self:
        """`_map` over parts that are broadcast to the whole batch, which gets this shape."""
        self._check_members_are_separate()
        new = self._map(
            lambda part, rank: function(container.broadcast(part, rank, self._batch_shape), rank)
        )
        new._batch_shape = batch_shape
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

    def _is_plain(self) -> bool:
        parts = [getattr(self, name) for name in self._event_ranks]
        return all(p._is_plain() if isinstance(p, BaseDistribution) else is_plain(p) for p in parts)


def _join(function: Any, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    """The arguments have torch's names."""
    function = torch.stack if function is torch.stack else torch.cat
    if not isinstance(tensors[0], BaseDistribution):
        return NotImplemented
    return container.join(function, tensors, dim if axis is None else axis)


collate_functions[BaseDistribution] = lambda batch, collate_fn_map: torch.stack(batch)

_MOST_PRINTED = 24  # numbers, which fill about two lines


class ManifoldDistribution(BaseDistribution):
    """A law on a manifold of finite volume."""

    _serves_any_device: ClassVar[bool] = False  # in densities and divergences

    def __init__(
        self, batch_shape: torch.Size, event_shape: torch.Size, validate_args: bool | None
    ) -> None:
        # Not `super().__init__`, whose checks of values cannot be compiled or run on `meta`.
        is_size = isinstance(batch_shape, torch.Size)  # A ProvenanceTensor's shape is a tuple.
        self._batch_shape = batch_shape if is_size else torch.Size(batch_shape)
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
        shape = self._draw_shape(sample_shape)
        return self._repeatably(self._for_drawing()._draw, shape, generator=generator)

    def sample(
        self, sample_shape: Sequence[int] = (), generator: Generator | None = None
    ) -> Tensor:
        """Draw points without gradients."""
        shape = self._draw_shape(sample_shape)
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

    def _printed(self, **event_shapes: Sequence[int]) -> str:
        """A `repr` with the values of these parameters or, if there are many, their shapes."""
        shown: dict[str, Any] = {
            name: self._batch_shape + tuple(shape) for name, shape in event_shapes.items()
        }
        if self._is_plain() and 0 < sum(map(math.prod, shown.values())) <= _MOST_PRINTED:
            shown = {name: _digits(getattr(self, name).tolist()) for name in shown}
        return f"{type(self).__name__}({', '.join(f'{k}: {v}' for k, v in shown.items())})"

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of entropies and divergences."""
        return result_dtype(self.dtype)

    def _for_drawing(self) -> Self:
        """Under autocast, the law in float32 at least: rounded samples would bias gradients."""
        if self.dtype.itemsize > 2:
            return self
        kind = self.device.type
        return self._widened() if kind != "meta" and torch.is_autocast_enabled(kind) else self

    def _repeatably(
        self, draw: Callable[..., Tensor], *args: Any, generator: Generator | None
    ) -> Tensor:
        """`draw(*args, generator)`, with the same numbers if a compiled backward pass repeats it.

        The compiler restores the random state only in a checkpoint, and not in one that is entered
        under `no_grad`.
        """
        is_compiled = torch.compiler.is_dynamo_compiling()
        if generator is not None:  # No graph can hold one, so the whole draw stays outside.
            run = torch.compiler.disable(_with_generator) if is_compiled else _with_generator
            return run(generator, self.device, draw, *args)
        if not (is_compiled and compiler_saves_memory()):
            return draw(*args, None)
        # A checkpoint finds the devices whose state it must keep among its arguments.
        on_device = torch.empty(0, device=self.device)
        return checkpoint(lambda _: draw(*args, None), on_device, use_reentrant=False)

    def _draw_shape(self, sample_shape: Sequence[int]) -> torch.Size:
        if type(sample_shape) is tuple and not sample_shape:
            return self._batch_shape
        return validation.as_sample_shape(sample_shape) + self._batch_shape

    def _log_prob(self, value: Tensor, offset: float) -> Tensor:
        self._check_value(value)
        batch = value.shape[: -len(self._event_shape)]
        shape = validation.joint_shape("value and the distribution", batch, self._batch_shape)
        return expanded(self._log_density(value, offset), shape)

    def _shape_and_dtype(self, other: "ManifoldDistribution") -> tuple[torch.Size, torch.dtype]:
        """Of a divergence from this distribution, p, to another, q."""
        if self._event_shape != other._event_shape:
            raise ValueError(f"p has {_describe(self)}, but q has {_describe(other)}")
        if not (self._serves_any_device or other._serves_any_device):
            validation.check_same_device("p", self, "q", other)
        shape = validation.joint_shape("p and q", self._batch_shape, other._batch_shape)
        return shape, result_dtype(self._dtype, other._dtype)

    def _check_device(self, name: str, value: Any) -> None:
        if not self._serves_any_device:
            validation.check_same_device(name, value, "the distribution", self)

    def _log_volume(self) -> float:
        raise NotImplementedError

    def _check_value(self, value: Tensor) -> None:
        """Check the type, the event shape and the device and, if validation is on, the support."""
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


def register_divergence(p_class: type, q_class: type) -> Callable[[Formula], Formula]:
    """Makes `formula(p, q, dtype)` their KL divergence. Its result is cast and broadcast."""

    def register(formula: Formula) -> Formula:
        @register_kl(p_class, q_class)
        def kl(p: ManifoldDistribution, q: ManifoldDistribution) -> Tensor:
            shape, dtype = p._shape_and_dtype(q)
            return expanded(cast(formula(p, q, dtype), dtype), shape)

        return formula

    return register


def _with_generator(
    generator: Generator, device: torch.device, draw: Callable[..., Tensor], *args: Any
) -> Tensor:
    validation.check_generator(generator, device)
    return draw(*args, generator)


def without_gradients(draw: Callable[..., Tensor], *args: Any) -> Tensor:
    with torch.no_grad():
        return stop_gradient(draw(*args))


def _digits(values: float | list[Any]) -> str:
    return f"[{', '.join(map(_digits, values))}]" if isinstance(values, list) else f"{values:.4g}"


def _describe(law: Distribution) -> str:
    shape = tuple(law.event_shape)
    return f"dimension {shape[0]}" if len(shape) == 1 else f"matrices of shape {shape}"


class SphericalDistribution(ManifoldDistribution):
    """A law on the unit vectors of `dim` dimensions."""

    support = constraints.sphere
    has_rsample = True

    def __init__(self, batch_shape: torch.Size, dim: int, validate_args: bool | None) -> None:
        event_shape = torch.Size((operator.index(dim),))
        ManifoldDistribution.__init__(self, batch_shape, event_shape, validate_args)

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
                + validation.misplaced_axis("value", value)
            )
        self._check_device("value", value)
        if self._validate_args:
            validation.check_directions("value", value)


class UniformDistribution(ManifoldDistribution):
    """It has no parameters, only the dtype and the device of its samples."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}  # type: ignore[misc]
    _stored, _serves_any_device = ("dtype", "device"), True
    # Plain attributes, in place of the base's properties.
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")

    def _place_on(self, dtype: torch.dtype | None, device: torch.device | str | int | None) -> None:
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        self.device = torch.empty(0, device=device).device
        validation.check_dtype("dtype", self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The distribution on another device or in another dtype, given as for `Tensor.to`."""
        like = self._empty.to(*args, **kwargs)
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
    def _empty(self) -> Tensor:
        """The tensor through which torch sees the dtype, the device and the batch shape."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @_empty.setter
    def _empty(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            self.dtype, self.device = tensor.dtype, tensor.device

    @classmethod
    def _field_ranks(cls) -> dict[str, int]:
        return {"_empty": 1, **cls._event_ranks}

    def _settings(self) -> dict[str, Any]:
        return {k: v for k, v in super()._settings().items() if k not in ("dtype", "device")}

    def _widened(self) -> Self:
        return self.to(self._dtype)

    @keeps_digits
    def _filled(self, value: float) -> Tensor:
        shape = self._batch_shape + self._event_shape
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    @keeps_digits
    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        batch = value.shape[: -len(self._event_shape)]
        return value.new_full(batch, offset, dtype=result_dtype(self.dtype, value.dtype))

    def _kl_to_uniform(self) -> Tensor:
        return torch.zeros(self._batch_shape, dtype=self._dtype, device=self.device)


def kl_to_uniform(p: ManifoldDistribution, q: UniformDistribution, dtype: torch.dtype) -> Tensor:
    return p._kl_to_uniform()
