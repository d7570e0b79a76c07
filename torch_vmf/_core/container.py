"""What lets torch see the tensors in a distribution.

FSDP, DDP and Lightning look inside dataclasses, and `vmap` and export inside pytrees, so each class
is both. The dataclass shows the stored tensors themselves, since FSDP hooks their gradients. The
pytree shows them broadcast to the whole batch, or `vmap` would map another axis of each.
"""

import enum
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import InitVar, make_dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._tensors.geometry import expanded
from .._tensors.torch_internals import AttributeKey, register_pytree_node


def register(cls: Any, names: Iterable[str]) -> None:
    """Make the class a dataclass of these attributes, and a node of pytrees."""
    # The decorator would write methods of its own, where only the list of fields is wanted.
    declared: list[Any] = [*names, ("_source", InitVar[Any], None)]
    record: Any = make_dataclass(cls.__name__, declared, init=False, repr=False, eq=False)
    cls.__dataclass_fields__ = record.__dataclass_fields__
    cls.__dataclass_params__ = record.__dataclass_params__
    cls._source = property(lambda self: self)
    if "__init__" in vars(cls):
        cls.__init__ = _also_replacing(cls.__init__)
    register_pytree_node(
        cls,
        flatten,
        functools.partial(unflatten, cls),
        flatten_with_keys_fn=_flatten_with_keys,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=_dumps,
        from_dumpable_context=_loads,
    )


def _also_replacing(init: Callable[..., None]) -> Callable[..., None]:
    """`dataclasses.replace` calls the class with its fields, and with the original as `_source`."""

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, _source: Any = None, **kwargs: Any) -> None:
        if _source is None:
            return init(self, *args, **kwargs)
        _assign(_source._copy(self), kwargs.items())

    return __init__


class Validation(enum.Enum):
    """`validate_args`, whose two values are equal: a program exported with one takes the other."""

    OFF, ON = False, True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Validation)

    def __hash__(self) -> int:
        return 0


# The children's names, and the other attributes. Strict export takes no class here but an enum.
Context: TypeAlias = tuple[list[str], dict[str, Any], Validation]


def _dumps(context: Context) -> str:
    names, settings, validation = context
    return json.dumps([names, settings, validation.value])


def _loads(text: str) -> Context:
    names, settings, validates = json.loads(text)
    settings["_event_shape"] = torch.Size(settings["_event_shape"])
    return names, settings, Validation(validates)


def flatten(law: Any) -> tuple[list[Any], Context]:
    ranks, settings = law._field_ranks(), law._settings()
    names = [name for name in ranks if getattr(law, name) is not None]
    settings.update({name: None for name in ranks if name not in names})
    children = [broadcast(getattr(law, name), ranks[name], law._batch_shape) for name in names]
    return children, (names, settings, Validation.ON if law._validate_args else Validation.OFF)


def _flatten_with_keys(law: Any) -> tuple[list[tuple[Any, Any]], Context]:
    children, context = flatten(law)
    return list(zip(map(AttributeKey, context[0]), children, strict=True)), context


def unflatten(cls: Any, children: Iterable[Any], context: Context) -> Any:
    law, parts, (names, settings, validation) = cls.__new__(cls), list(children), context
    _assign(law, [*zip(names, parts, strict=True), *settings.items()])
    shape = _shape(parts[0]) if _is_part(parts[0]) else torch.Size()
    law._batch_shape = shape[: len(shape) - law._field_ranks()[names[0]]]
    law._validate_args = validation.value
    return law


def join(function: Callable[..., Any], laws: Sequence[Any], dim: int) -> Any:
    """`torch.cat` or `torch.stack` along a batch axis."""
    cls, name = type(laws[0]), function.__name__
    for law in laws:
        if type(law) is not cls:
            raise ValueError(
                f"{name} needs distributions of one class, but got {_name(cls)} and "
                f"{_name(type(law))}"
            )
        law._check_members_are_separate()
    dim = _joining_axis(function, [law._batch_shape for law in laws], dim)
    members, contexts = zip(*[flatten(law) for law in cls._in_one_form(laws)], strict=True)
    for _, settings, _ in contexts[1:]:
        _check_same_settings(name, contexts[0][1], settings)
    children = [function(parts, dim) for parts in zip(*members, strict=True)]
    return unflatten(cls, children, contexts[0])


def broadcast(part: Any, rank: int, batch_shape: torch.Size) -> Any:
    """A tensor or a law with the whole batch in front of its last `rank` axes."""
    if not _is_part(part):
        return part
    shape = batch_shape + trailing_shape(part, rank)
    return expanded(part, shape) if isinstance(part, Tensor) else part.expand(shape)


def trailing_shape(part: Any, rank: int) -> torch.Size:
    shape = _shape(part)
    return shape[len(shape) - rank :]


def _joining_axis(function: Callable[..., Any], shapes: list[torch.Size], dim: int) -> int:
    """The axis counted from the left, where batches and their parameters agree."""
    first, is_new = shapes[0], function is torch.stack
    count = len(first) + is_new
    if not -count <= dim < count:
        raise IndexError(
            f"{function.__name__} has no axis {dim} for distributions of batch shape {tuple(first)}"
        )
    dim %= count
    for shape in shapes[1:]:
        axes = [axis for axis in range(len(first)) if is_new or axis != dim]
        if len(shape) != len(first) or any(shape[axis] != first[axis] for axis in axes):
            raise ValueError(
                f"{function.__name__} along axis {dim} cannot join batch shapes {tuple(first)} "
                f"and {tuple(shape)}"
            )
    return dim


def _check_same_settings(caller: str, first: dict[str, Any], second: dict[str, Any]) -> None:
    for name in [*first, *second]:
        one, other = first.get(name), second.get(name)
        if one is other:
            continue
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            raise ValueError(f"{caller} cannot join {name}: name it in the class's event_ranks")
        if one != other:
            raise ValueError(
                f"{caller} needs distributions with the same {name.lstrip('_')}, but got {one} "
                f"and {other}"
            )


def _is_part(value: Any) -> bool:
    """Torch also fills pytrees with placeholders, such as axes and names."""
    return isinstance(value, (Tensor, Distribution))


def _shape(part: Any) -> torch.Size:
    return torch.Size(part.shape) if isinstance(part, Tensor) else part.batch_shape


def _assign(law: Any, attributes: Iterable[tuple[str, Any]]) -> None:
    for name, value in attributes:
        setattr(law, name, value)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
