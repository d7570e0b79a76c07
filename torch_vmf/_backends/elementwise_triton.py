"""A formula over tensors in Triton, with a thread for each entry."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .elementwise import Elementwise
from .operands import Form, cached_plan, form
from .tables import Table
from .triton.launch import Kernel
from .triton.random import four_uniforms
from .triton.rows import layout_of, locate, program_rows, read, scalar_tile, write

formula: Any = None  # Binding replaces these three.
PACKED, SEEDS = False, 0


def run(like: Tensor, job: Elementwise, tensors: Sequence[Tensor]) -> list[Tensor]:
    launch, shape, places, tables = _plan(job, like.device, *map(form, tensors))
    results = job.new_results(like, shape)
    every = *tensors, *results
    launch(*[every[place] for place in places], *tables)
    return results


def draw(like: Tensor, job: Elementwise, tensors: Sequence[Tensor], portable: Any) -> Tensor:
    return run(like, job, tensors)[0]


@cached_plan
def _plan(job: Elementwise, device: torch.device, *forms: Form) -> tuple[Any, ...]:
    """Tables come before ints among a formula's constants."""
    shape, given, results = job.fields(forms)
    tables = [constant.on(device) for constant in job.constants if isinstance(constant, Table)]
    layouts = tuple(layout_of(shape, field.form) for field in given)
    offsets = tuple(field.offset for field in given + results)
    rest = layouts, offsets, job.picks, job.constants[len(tables) :]
    places = [field.tensor for field in given + results] + [len(forms) - 1] * job.is_random
    total, choices = shape.numel(), (*job.choices, ("formula", job.formula), ("PACKED", job.packed))
    random = ("SEEDS", int(job.is_random)), ("four_uniforms", four_uniforms)
    launch = _elementwise.plan(scalar_tile(total), total, *rest, choices=choices + random)
    return launch, shape, places, tables


def _map(
    pointers: tl.tuple,
    total: tl.tensor,
    layouts: tl.tuple,
    offsets: tl.tuple,
    PICKS: tl.constexpr,
    FLAGS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = program_rows(total, ROWS)
    arguments = ()  # type: Any
    for n in tl.static_range(len(layouts)):
        arguments += (read(pointers[n] + offsets[n] + locate(row, layouts[n])).to(tl.float64),)
    if PACKED:
        arguments = (arguments,)
    if SEEDS:
        arguments += (tl.load(pointers[len(offsets)]), row)
    for n in tl.static_range(len(offsets) + SEEDS, len(pointers)):
        arguments += (pointers[n],)
    results = formula(*(arguments + FLAGS))  # Triton 3.6 cannot unpack a constant by itself.
    for n in tl.static_range(len(layouts), len(offsets)):
        write(pointers[n] + offsets[n] + row, results[PICKS[n - len(layouts)]], exists)


_elementwise = Kernel(_map, takes_tuple=True)
