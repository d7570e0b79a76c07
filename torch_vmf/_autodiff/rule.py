"""One derivative rule, written once, that serves autograd, `torch.func` and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from .._kernels.ops import is_plain

RULES: dict[str, type["Rule"]] = {}


def is_differentiated(*tensors: Tensor) -> bool:
    """Whether a derivative in any of these tensors may be asked for."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return not is_plain(*tensors)


class Rule:
    """A function of `tensors` tensors, and then of constants, with a hand-written pullback.

    Forward mode is the pullback's transpose, and higher orders differentiate the pullback.
    """

    tensors: ClassVar[int]
    keeps_outputs: ClassVar[bool] = False
    apply_eagerly: ClassVar[Callable[..., Any]]
    general: ClassVar[type[Function]]

    @staticmethod
    def forward(*args: Any) -> Any:
        """The result, or a tuple of the result and tensors that only the pullback needs."""
        raise NotImplementedError

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Sequence[Tensor | None]:
        """Gradients of the leading arguments. `args` end with the outputs, if those are kept."""
        raise NotImplementedError

    @classmethod
    def fused_pullback(cls, *args: Any) -> Sequence[Tensor | None]:
        """`pullback` where it is neither traced, mapped nor differentiated: kernels may run."""
        return cls.pullback(*args)

    @classmethod
    def apply(cls, *args: Any) -> Any:
        tensors = args[: cls.tensors]
        if is_plain(*tensors):
            if torch.is_grad_enabled():
                for tensor in tensors:
                    if tensor.requires_grad:
                        return cls.apply_eagerly(*args)
            return cls.forward(*args)
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import apply_opaquely

            return apply_opaquely(cls.__name__, *args)
        # A wrapper subclass, such as Pyro's ProvenanceTensor, would lose a Function's graph.
        if has_torch_function(tensors):
            return handle_torch_function(cls.apply, tensors, *args)
        return cls.general.apply(*args)

    def __init_subclass__(cls) -> None:
        RULES[cls.__name__] = cls
        eager, cls.general = _functions(cls)
        # `Function.apply` first prepares for transforms, which `is_plain` has ruled out.
        cls.apply_eagerly = super(Function, eager).apply  # type: ignore[misc]


def _functions(rule: type[Rule]) -> tuple[type[Function], type[Function]]:
    """The rule as two autograd Functions: a cheap one, and one that transforms accept."""

    count, keeps_outputs = rule.tensors, rule.keeps_outputs

    def save(ctx: Any, args: tuple[Any, ...], output: Any) -> tuple[Tensor, ...]:
        saved = args[:count] + output if keeps_outputs else args[:count]
        ctx.constants = args[count:]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if keeps_outputs:
            ctx.mark_non_differentiable(*output[1:])
        return saved

    def backward(ctx: Any, grad: Tensor | None, *_: Any, pullback: Any = rule.pullback) -> Any:
        needs, saved = ctx.needs_input_grad, ctx.saved_tensors
        if grad is None:
            return (None,) * len(needs)
        grads = pullback(grad, needs, *saved[:count], *ctx.constants, *saved[count:])
        return *grads, *[None] * (len(needs) - len(grads))

    def eager_forward(ctx: Any, *args: Any) -> Any:
        output = rule.forward(*args)
        save(ctx, args, output)
        return output

    def eager_backward(ctx: Any, grad: Any, *_: Any) -> Any:
        fused = not torch.is_grad_enabled() and is_plain(grad)
        return backward(ctx, grad, pullback=rule.fused_pullback if fused else rule.pullback)

    def setup_context(ctx: Any, args: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_forward(*save(ctx, args, output))
        result = output[0] if keeps_outputs else output
        ctx.result = result.shape, result.dtype, result.device
        ctx.extras = len(output) - 1 if keeps_outputs else 0

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        needs = [tangent is not None for tangent in tangents]
        given = [tangent for tangent in tangents if tangent is not None]
        shape, dtype, device = ctx.result

        def linear(grad: Tensor) -> list[Tensor]:
            grads: Any = rule.pullback(
                grad, needs, *primals[:count], *ctx.constants, *primals[count:]
            )
            wanted = [grad for grad, need in zip(grads, needs, strict=False) if need]
            return [g.sum_to_size(t.shape).to(t.dtype) for g, t in zip(wanted, given, strict=True)]

        # Torch turns forward mode off in here, which would silently zero a jvp of this jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors
            ]
            transpose = torch.func.vjp(linear, torch.zeros(shape, dtype=dtype, device=device))[1]
            (tangent,) = transpose(given)
        return (tangent, *[None] * ctx.extras) if ctx.extras else tangent

    def function(generate_vmap_rule: bool, **methods: Any) -> type[Function]:
        body: dict[str, Any] = {name: staticmethod(method) for name, method in methods.items()}
        return type(rule.__name__, (Function,), body | {"generate_vmap_rule": generate_vmap_rule})

    return (
        function(False, forward=eager_forward, backward=eager_backward),
        function(
            True, forward=rule.forward, setup_context=setup_context, backward=backward, jvp=jvp
        ),
    )


class Underivable(Rule):
    """The identity, for a value whose derivative is unknown: asking for that raises `message`."""

    tensors = 1

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], tensor: Tensor, message: str) -> Any:
        raise NotImplementedError(message)
