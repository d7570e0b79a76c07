"""The ways in which torch and its relatives take a law apart and put it together again."""

import copy
import dataclasses
import io

import torch


def by_replacing(function, value):
    """How FSDP casts a module's arguments."""
    if not dataclasses.is_dataclass(value):
        return function(value) if isinstance(value, torch.Tensor) else value
    names = [field.name for field in dataclasses.fields(value)]
    changes = {name: by_replacing(function, getattr(value, name)) for name in names}
    return dataclasses.replace(value, **changes)


def by_assigning(function, value):
    """How Lightning's `apply_to_collection` does."""
    if not dataclasses.is_dataclass(value):
        return function(value) if isinstance(value, torch.Tensor) else value
    parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    new = copy.deepcopy(value, {id(part): part for part in parts.values()})
    for name, part in parts.items():
        setattr(new, name, by_assigning(function, part))
    return new


def reopened(thing):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
