"""A formula over tensors in Numba: read a block of each argument, compute, write the results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .elementwise import Elementwise, new_table
from .numba.compiler import inlined
from .numba.lanes import LANES, Lanes, lane_numbers, lanes_at
from .numba.launch import Allocate, Kernel, Launch, allocator, constant
from .numba.memory import BLOCK, Pointer, advance, on_stack, pointer_to, stack
from .numba.random import four_uniforms
from .numba.rows import describe, read_block, write_block
from .operands import Form, cached_plan, form

# Binding replaces these four. SEED is the seed's place among the tensors, or 0 if there is none.
formula: Any = None
ARGUMENTS, PACKED, SEED = 0, False, 0


def run(like: Tensor, job: Elementwise, tensors: Sequence[Tensor]) -> list[Tensor]:
    launch, allocators = _plan(job, *map(form, tensors))
    results = [allocate() for allocate in allocators]
    launch(*tensors, *results)
    return results


def draw(like: Tensor, job: Elementwise, tensors: Sequence[Tensor], portable: Any) -> Tensor:
    return run(like, job, tensors)[0]


@cached_plan
def _plan(job: Elementwise, *forms: Form) -> tuple[Launch, list[Allocate]]:
    shape, given, results = job.fields(forms)
    described = [describe(field.form, shape, field.offset) for field in given]
    described += [describe(field.form, field.form.shape, field.offset) for field in results]
    picks = [0] * len(given) + list(job.picks)
    fields = [
        (field.tensor, layout.data_ptr(), pick)
        for field, layout, pick in zip(given + results, described, picks, strict=True)
    ]
    choices = ("formula", job.formula), ("ARGUMENTS", len(given)), ("PACKED", job.packed)
    random = ("SEED", job.is_random * (len(forms) - 1)), ("four_uniforms", four_uniforms)
    launch = _elementwise.plan(
        shape.numel(),
        job.cost,
        results[-1].tensor + 1,
        (constant(fields), len(fields), job.constants),
        choices=job.choices + choices + random,
        held=described,
    )
    if not job.stacked:
        return launch, [allocator(shape, job.dtype)] * len(results)
    table = new_table(torch.empty(0, device="meta"), shape, len(results), job.dtype)
    return launch, [allocator(table.shape, job.dtype, table.stride())]


@intrinsic(prefer_literal=True)
def _load_arguments(typing: Any, blocks: Any, count: Any) -> Any:
    """Lanes from each of `count` blocks, as a tuple."""
    kind = types.UniTuple(Lanes(types.float64), count.literal_value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        places = [lanes_at(builder, args[0], n * BLOCK) for n in range(len(kind))]
        return context.make_tuple(builder, kind, [builder.load(p, align=8) for p in places])

    return kind(blocks, count), generate


@intrinsic
def _store_results(typing: Any, lane: Any, results: Any) -> Any:
    """Into a block for each, in the caller's frame. Returns the first block."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        blocks = on_stack(context, builder, types.float64, len(results))
        for n in range(len(results)):
            place = lanes_at(builder, builder.gep(blocks, [args[0]]), n * BLOCK)
            builder.store(builder.extract_value(args[1], n), place, align=8)
        return blocks

    return types.CPointer(types.float64)(types.int64, results), generate


@inlined
def _field(fields: Pointer, addresses: Pointer, index: int) -> tuple[int, Pointer, int]:
    """A field's address, layout and pick."""
    layout = pointer_to(np.int64, fields[3 * index + 1])
    return addresses[fields[3 * index]], layout, fields[3 * index + 2]


@Kernel
def _elementwise(
    start: int, stop: int, fields: Pointer, field_count: int, constants: Any, addresses: Pointer
) -> int:
    given = results = stack(np.float64, ARGUMENTS)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for index in range(ARGUMENTS):
            address, layout, _ = _field(fields, addresses, index)
            read_block(advance(given, index * BLOCK), address, layout, first, count)
        for lane in range(0, count, LANES):
            entries = _load_arguments(advance(given, lane), ARGUMENTS)
            index_of_lane = lane_numbers() + (first + lane)
            random = (pointer_to(np.int64, addresses[SEED])[0], index_of_lane) if SEED else ()
            arguments = ((entries,) if PACKED else entries) + random + constants
            results = _store_results(lane, formula(*arguments))
        for index in range(ARGUMENTS, field_count):
            address, layout, pick = _field(fields, addresses, index)
            write_block(advance(results, pick * BLOCK), address, layout, first, count)
    return 0
