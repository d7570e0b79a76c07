"""`Op`: one declaration that serves eager calls, autograd, `torch.func`, the compiler and export.

A call takes one of two routes. Plain eager tensors go straight to `forward`, through the cheapest
kind of `autograd.Function` if they need gradients. All others go through a Function that
transforms accept, and then through a registered torch op, which a tracer records as one step. That
op has the same derivative rule, so a graph that holds it trains as the eager code does.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, TypeAlias, dataclass_transform, get_args

import torch
from torch import Generator, Tensor, is_grad_enabled
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from .._backends.choice import chosen, use_backend
from .._backends.onnx import trace
from .._backends.replay import find_call
from .._tensors.geometry import broadcast_shape, with_rank
from .._tensors.precision import to_widest
from .._tensors.torch_internals import (
    below_autograd,
    forward_mode_enabled,
    is_plain,
    is_under_transform,
    plain_apply,
)

_library = torch.library.Library("torch_vmf", "FRAGMENT")

Gradients = Sequence[Tensor | None]
Needs = Sequence[bool]

# The kinds of tensor that ops take, with their event ranks. The axes before those are batch axes,
# which broadcast and come first in every output.
Scalars: TypeAlias = Annotated[Tensor, 0]
Vectors: TypeAlias = Annotated[Tensor, 1]
Matrices: TypeAlias = Annotated[Tensor, 2]

_SCHEMA_TYPES = {torch.dtype: "ScalarType", Sequence[int]: "int[]"}

# Each op's Function by name, since Dynamo can pass a name but not a class.
FUNCTIONS: dict[str, type[Function]] = {}


@dataclass_transform(eq_default=False)
class Op:
    """One call of a function. Subclass it, declare the arguments as fields, and call `apply`.

    Tensors come first, and all but the first may be optional. Other arguments must be hashable.
    In a random op the last of them is `seed`, from
    `new_seed`, and a generator comes next. Exported programs hold the class's keyword `name` and
    its fields, so neither changes without an entry in `_migrations`. A base class has no name.

    An op with a `pullback` has one differentiable result. `forward` may return further tensors
    after it, which only the pullback gets. Forward mode is the pullback's transpose, and higher
    orders differentiate the pullback. An op without a pullback returns all its outputs, and raises
    if their derivative is asked for.

    Attributes:
        outputs: how many tensors `forward` returns, or None for a list of any length.
        waits: whether `forward` waits for the device, which keeps it out of CUDA graphs.
        keeps_result: whether the pullback gets the result, before the further outputs.
        no_derivative: the message of an op without a pullback.
    """

    outputs: ClassVar[int | None] = 1
    waits: ClassVar[bool] = False
    keeps_result: ClassVar[bool] = False
    no_derivative: ClassVar[str] = "torch_vmf has no derivative of this order"

    registered: ClassVar[Callable[..., Any]]
    event_ranks: ClassVar[tuple[int, ...]]
    _name: ClassVar[str]
    _is_random: ClassVar[bool]
    _apply_eagerly: ClassVar[Callable[..., Any]]
    _forward: ClassVar[Callable[..., Any]]
    _tensors: ClassVar[int]
    _hides_outputs: ClassVar[bool]

    def forward(self) -> Any:
        """The outputs for plain tensors: new, contiguous tensors."""
        raise NotImplementedError

    def fake(self) -> Any:
        """Empty outputs. A `forward` in plain torch that reads no values serves as its own."""
        return self.forward()

    def pullback(self, grad: Tensor, needs: Needs, *outputs: Any, **_: Any) -> Gradients:
        """The gradients of the leading arguments, of which `needs` says which are wanted.

        Autograd sums them over broadcast axes, and casts them.
        """
        raise NotImplementedError(self.no_derivative)

    def fused_pullback(self, grad: Tensor, needs: Needs, *outputs: Any, **_: Any) -> Gradients:
        """`pullback` where it will not be differentiated, so it may use ops that cannot be."""
        return self.pullback(grad, needs, *outputs)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """Torch's kind of vmap rule. By default, vmap's axis becomes the first batch axis."""
        rule = map_random if cls._is_random else map_batch
        return rule(cls.registered, cls.event_ranks, info.batch_size, axes, args)

    @classmethod
    def apply(cls, *args: Any) -> Any:
        tensors = args[: cls._tensors]
        if not is_dynamo_compiling() and (
            call := find_call(cls._forward, tensors, args[cls._tensors :])
        ):
            if is_grad_enabled():
                for tensor in tensors:
                    if tensor is not None and tensor.requires_grad:
                        return cls._apply_eagerly(*tensors, call)
            outputs = call.run(tensors)
        elif is_dynamo_compiling():
            from .dynamo import apply_opaquely

            outputs = apply_opaquely(cls._name, *args)
        elif torch.onnx.is_in_onnx_export():
            outputs = trace(lambda *args: cls(*args).forward(), *args)
        elif has_torch_function(tensors):
            # A wrapper subclass, such as Pyro's ProvenanceTensor, would lose a Function's graph.
            return handle_torch_function(cls.apply, tensors, *args)
        else:
            outputs = FUNCTIONS[cls._name].apply(*args)
        return outputs[0] if cls._hides_outputs else outputs

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def batch_shape(self) -> torch.Size:
        pairs = zip(self.arguments, self.event_ranks, strict=False)
        shapes = [t.shape[: t.dim() - rank] for t, rank in pairs if t is not None]
        return functools.reduce(broadcast_shape, shapes)

    def empty(self, *event_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """An output for `fake`, by default in the dtype of the first tensor."""
        return self.arguments[0].new_empty((*self.batch_shape(), *event_shape), dtype=dtype)

    def __init_subclass__(cls, name: str | None = None) -> None:
        record: Any = dataclass(eq=False)(cls)
        declared = {field.name: field.type for field in fields(record)}
        if name is None:
            return
        types, ranks = zip(*map(_schema_type, declared.values()), strict=True)
        cls.event_ranks = tuple(rank for rank in ranks if rank is not None)
        cls._name, cls._tensors, cls._is_random = name, len(cls.event_ranks), "seed" in declared
        cls._hides_outputs = cls.pullback is not Op.pullback and cls.outputs != 1
        arguments = ", ".join(map("{} {}".format, types, declared))
        returns = f"({', '.join(['Tensor'] * cls.outputs)})" if cls.outputs else "Tensor[]"
        cls._forward = lambda tensors, constants: cls(*tensors, *constants).forward()
        eager, general = _functions(cls)
        cls.registered = _register(cls, f"({arguments}) -> {returns}", general)
        cls._apply_eagerly, FUNCTIONS[name] = plain_apply(eager), general


def _schema_type(kind: Any) -> tuple[str, int | None]:
    """A field's type in torch's notation and, for a tensor, its event rank."""
    if type(None) in get_args(kind):
        name, rank = _schema_type(get_args(kind)[0])
        return name + "?", rank
    if get_args(kind)[:1] == (Tensor,):
        return "Tensor", get_args(kind)[1]
    return _SCHEMA_TYPES.get(kind, kind.__name__), None


class KnownValue(Op):
    """Makes its second tensor, a value that is already known, a function of the first.

    A subclass gives the derivative, as its `pullback`.
    """

    def forward(self) -> Tensor:
        value, rank = self.arguments[1], self.event_ranks[1]
        shape = *self.batch_shape(), *value.shape[value.dim() - rank :]
        return value.expand(shape).clone(memory_format=torch.contiguous_format)


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Whether a derivative in any of these tensors may be asked for."""
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return not is_plain(*tensors)


def new_seed(like: Tensor, generator: Generator | None) -> Tensor:
    """63 random bits. Drawing them also tells the compiler and vmap that an op is random."""
    if generator is None:
        return torch.randint(2**63 - 1, (), device=like.device)
    return torch.randint(2**63 - 1, (), device=like.device, generator=generator)


def draw_uniform(shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
    """Values in [0, 1). Dynamo cannot trace `generator=None` beside symbolic sizes."""
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    return torch.rand(shape, dtype=like.dtype, device=like.device, **source)


def scale_gradient(grad: Tensor, derivative: Tensor) -> Tensor:
    """`grad * derivative`, in which a cotangent of zero gives zero even beside NaN or infinity."""
    return grad * torch.where((grad == 0) & ~derivative.isfinite(), 0, derivative)


def pullback_of(
    function: Callable[..., Tensor], grad: Tensor, needs: Needs, args: Sequence[Any]
) -> Gradients:
    """A pullback by differentiating `function(*args)`, which can be differentiated again."""
    wanted = [place for place, need in enumerate(needs) if need]

    def of_wanted(*tensors: Tensor) -> Tensor:
        given = dict(zip(wanted, tensors, strict=True))
        return function(*(given.get(place, arg) for place, arg in enumerate(args)))

    inputs = [to_widest(args[place]) for place in wanted]
    if is_grad_enabled() and is_plain(grad, *inputs):  # `vjp` refuses hooks on saved tensors.
        inputs = [tensor.view_as(tensor) for tensor in inputs]  # One may depend on another.
        result = of_wanted(*inputs)
        found = torch.autograd.grad(result, inputs, grad.to(result.dtype), create_graph=True)
    else:
        result, transpose = torch.func.vjp(of_wanted, *inputs)[:2]
        found = transpose(grad.to(result.dtype))
    grads = dict(zip(wanted, found, strict=True))
    return [grads.get(place) for place in range(len(needs))]


def _register(op: type[Op], schema: str, general: type[Function]) -> Any:
    """Define the torch op. A name that is taken raises."""
    name, tags = op._name, [torch.Tag.nondeterministic_seeded] * op._is_random
    _library.define(name + schema, tags=tags + [torch.Tag.cudagraph_unsafe] * op.waits)
    registered = getattr(torch.ops.torch_vmf, name).default
    has_lists = "int[]" in schema

    def autograd_kernel(*args: Any) -> Any:
        tensors, constants = args[: op._tensors], args[op._tensors :]
        if is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return general.apply(*args)
        if has_lists:
            constants = tuple(tuple(c) if type(c) is list else c for c in constants)
        if call := find_call(op._forward, tensors, constants):  # as when a compiled graph runs
            return call.run(tensors)
        if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            return general.apply(*args)
        with below_autograd():
            return registered(*args)

    def kernel(*args: Any) -> Any:
        """Forward mode refuses an output that is a view."""
        output = op(*args).forward()
        return output.detach() if isinstance(output, Tensor) else [t.detach() for t in output]

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(registered, lambda *args: op(*args).fake(), lib=_library)
    torch.library.register_vmap(registered, op.vmap, lib=_library)
    if below_autograd is None:
        setup = general.setup_context
        torch.library.register_autograd(registered, general.backward, setup_context=setup)
    else:
        _library.impl(name, autograd_kernel, "Autograd")
    return registered


def _functions(op: type[Op]) -> tuple[type[Function], type[Function]]:
    """The op as two autograd Functions: a cheap one, and one that transforms accept."""
    count, hides_outputs, first_kept = op._tensors, op._hides_outputs, int(not op.keeps_result)

    def save(ctx: Any, tensors: tuple, constants: tuple, output: Any) -> tuple[Tensor, ...]:
        saved = tensors + (output if hides_outputs else (output,))[first_kept:]
        ctx.constants, ctx.backend = constants, chosen.get()
        ctx.save_for_backward(*saved)
        return saved

    def eager_forward(ctx: Any, *args: Any) -> Any:
        tensors, call = args[:count], args[count]
        output = call.run(tensors)
        save(ctx, tensors, call.constants, output)
        return output[0] if hides_outputs else output

    def pull_back(tensors: tuple, given: tuple, method: str = "fused_pullback") -> Gradients:
        (grad, *saved), (needs, constants) = tensors, given
        grads = getattr(op(*saved[:count], *constants), method)(grad, needs, *saved[count:])
        return *grads, *[None] * (len(needs) - len(grads))

    def backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> Any:
        if ctx.backend != chosen.get():
            with use_backend(ctx.backend):
                return backward(ctx, grad, *others)
        needs = ctx.needs_input_grad
        if grad is None:
            if hides_outputs or all(other is None for other in others):
                return (None,) * len(needs)
            raise NotImplementedError(op.no_derivative)
        if grad.layout is not torch.strided:
            grad = grad.to_dense()
        tensors, given = (grad, *ctx.saved_tensors), (needs, ctx.constants)
        if is_grad_enabled():
            return pull_back(tensors, given, "pullback")
        if call := find_call(pull_back, tensors, given):
            return call.run(tensors)
        return pull_back(
            tensors, given, "pullback" if is_under_transform(grad) else "fused_pullback"
        )

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_forward(*save(ctx, inputs[:count], inputs[count:], output))
        ctx.set_materialize_grads(False)
        result, *hidden = output if isinstance(output, tuple) else (output,)
        if hides_outputs:
            ctx.mark_non_differentiable(*hidden)
        ctx.result, ctx.hidden = (result.shape, result.dtype, result.device), len(hidden)

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        needs = [tangent is not None for tangent in tangents]
        given = [tangent for tangent in tangents if tangent is not None]
        shape, dtype, device = ctx.result

        def linear(grad: Tensor) -> list[Tensor]:
            grads: Any = op(*saved[:count], *ctx.constants).pullback(grad, needs, *saved[count:])
            wanted = [grad for grad, need in zip(grads, needs, strict=False) if need]
            return [g.sum_to_size(t.shape).to(t.dtype) for g, t in zip(wanted, given, strict=True)]

        with forward_mode_enabled():
            saved = [
                None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal
                for tensor in ctx.saved_tensors
            ]
            transpose = torch.func.vjp(linear, torch.zeros(shape, dtype=dtype, device=device))[1]
            (tangent,) = transpose(given)
        return (tangent, *[None] * ctx.hidden) if ctx.hidden else tangent

    def function(generate_vmap_rule: bool, **methods: Any) -> type[Function]:
        body: dict[str, Any] = {name: staticmethod(method) for name, method in methods.items()}
        return type(op.__name__, (Function,), body | {"generate_vmap_rule": generate_vmap_rule})

    def forward(*args: Any) -> Any:
        output = op.registered(*args)
        return tuple(output) if isinstance(output, list) else output

    return (
        function(False, forward=eager_forward, backward=backward),
        function(True, forward=forward, setup_context=setup_context, backward=backward, jvp=jvp),
    )


Axes = Sequence[int | None]


def mapped_first(tensor: Tensor, axis: int | None, size: int, rank: int = 0) -> Tensor:
    """A view with vmap's axis in front, followed by at least `rank` others."""
    tensor = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
    return with_rank(tensor, rank + 1)


def map_batch(
    op: Callable[..., Any], ranks: Sequence[int], size: int, axes: Axes, args: Sequence[Any]
) -> tuple[Any, int]:
    outputs = op(*_aligned(args, axes, ranks, 1), *args[len(ranks) :])
    if isinstance(outputs, Tensor):
        return outputs, 0
    # An output that depends on no mapped argument has an axis of size 1.
    return tuple(output.expand(size, *output.shape[1:]) for output in outputs), 0


def map_random(
    op: Callable[..., Any], ranks: Sequence[int], size: int, axes: Axes, args: Sequence[Any]
) -> tuple[Any, int]:
    place = len(ranks) - 1
    tensors, (seed, *rest) = _aligned(args, axes, ranks[:place], size), args[place:]
    if axes[place] is not None:  # randomness="different"
        return op(*tensors, seed.sum(axes[place]), *rest), 0

    members = []  # With randomness="same", each starts from the same state of the generator.
    devices = [] if seed.device.type == "cpu" else [seed.device]
    for member in range(size):
        rewinds = member < size - 1
        picked = [None if tensor is None else tensor[member] for tensor in tensors]
        others = [c.clone_state() if rewinds and isinstance(c, Generator) else c for c in rest]
        with torch.random.fork_rng(devices, enabled=rewinds, device_type=seed.device.type):
            members.append(op(*picked, seed, *others))
    if isinstance(members[0], Tensor):
        return torch.stack(members), 0
    return tuple(map(torch.stack, zip(*members, strict=True))), 0


def _aligned(args: Sequence[Any], axes: Axes, ranks: Sequence[int], size: int) -> list[Any]:
    """The tensors with vmap's axis first, and with as many batch axes as each other."""
    operands = list(zip(args, axes, ranks, strict=False))
    batch = max(t.dim() - (axis is not None) - rank for t, axis, rank in operands if t is not None)
    return [
        None if tensor is None else mapped_first(tensor, axis, size, batch + rank)
        for tensor, axis, rank in operands
    ]
