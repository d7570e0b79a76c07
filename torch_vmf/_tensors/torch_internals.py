"""Every private name of torch that this package uses, with the reason.

Each is looked up once, and has a public stand-in that is slower or more cautious. So a torch that
drops one still imports, and still gives right results.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

MISSING: list[str] = []
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _find(path: str, stand_in: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append(path)
        return stand_in


# Torch's dispatcher costs as much as a small kernel, so plain eager calls go round it. These tell
# whether a call is plain. Their stand-ins say that it is not.
_is_transformed = _find("_C._are_functorch_transforms_active", lambda: True)
dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)
_is_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_has_storage = _find("_C._has_storage", lambda tensor: False)  # Batched gradients have none.
_is_zero_tensor = _find("Tensor._is_zerotensor", lambda tensor: True)  # These have no memory.
_forward_mode: Any = forward_ad
if _find("autograd.forward_ad._current_level", None) is None:
    _forward_mode = SimpleNamespace(_current_level=0)

# Unlike `all`, this can be read under vmap.
all_true: Callable[[Tensor], Tensor] = _find("_is_all_true", torch.all)
# Fake tensors have no values to validate, whatever wraps them.
is_fake: Callable[[Tensor], bool] = _find(
    "_subclasses.fake_tensor.is_fake", lambda tensor: type(tensor) not in _PLAIN_TYPES
)
# Torch turns forward mode off inside `jvp`, which would silently zero a jvp of that jvp.
enable_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled", None)
# An op's autograd kernel hands the call on with this. `torch.library.register_autograd` does it
# too, but drops forward-mode tangents without a word.
below_autograd = _find("_C._AutoDispatchBelowAutograd", None)
# The compiler's own way to make a CPU tensor from a shape, strides and a dtype, with no dispatch.
empty_on_cpu: Callable[..., Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# Once the compiler is imported, this has a `config` with its `activation_memory_budget`.
_functorch = _find("_functorch", None)
# The registries that tell `vmap`, export and `default_collate` what a container holds.
register_pytree_node = _find("utils._pytree.register_pytree_node", lambda *args, **kwargs: None)
AttributeKey = _find("utils._pytree.GetAttrKey", str)
collate_functions = _find("utils.data._utils.collate.default_collate_fn_map", {})
# The compiler's check of tensors' types, dispatch keys, dtypes, devices, sizes and strides, which
# is much quicker than reading them in Python. The stand-in matches none.
_TensorGuards = _find(
    "_C._dynamo.guards.TensorGuards", lambda *_, **__: SimpleNamespace(check=lambda *_: False)
)


def tensor_guards(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors differ from these in nothing but their memory."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these tensors are just their memory, and nothing traces or transforms the call."""
    if (
        is_dynamo_compiling()
        or _is_transformed()
        or dispatch_modes()
        or _is_tracing()
        or _forward_mode._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or not _has_storage(tensor)
            or tensor.is_meta
            or tensor.is_neg()
            or _is_zero_tensor(tensor)
        ):
            return False
    return True


def require_memory(tensor: Tensor) -> None:
    """Raise if the storage has been freed, as FSDP does between uses. Torch's own ops may crash."""
    if is_plain(tensor) and not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} has been freed")


def has_values(tensor: Tensor) -> bool:
    """Whether no graph is being recorded, and the tensor is neither fake nor on `meta`."""
    if is_plain(tensor):
        return True
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode():
        return False
    return not (tensor.is_meta or is_fake(tensor))


def is_traced(tensor: Tensor) -> bool:
    """Whether a graph is being recorded, or the tensor is fake."""
    return torch.compiler.is_compiling() or not (has_values(tensor) or tensor.is_meta)


def can_read_values(*tensors: Tensor) -> bool:
    """Whether Python can branch on them, with no wait for a device and under no transform."""
    return is_plain(*tensors) and tensors[0].is_cpu


def is_under_transform(gradient: Tensor) -> bool:
    """Whether `torch.func`, forward mode or `is_grads_batched` may act on a backward pass."""
    if _is_transformed() or _forward_mode._current_level >= 0:
        return True
    return type(gradient) is Tensor and not _has_storage(gradient)


def is_exporting_to_onnx() -> bool:
    """Also in the exporter's second attempt, where Dynamo answers False for torch's own test."""
    return torch.onnx.is_in_onnx_export()


# `torch.compiler.assume_constant_result` does this, but imports Dynamo, which takes seconds.
is_exporting_to_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiler_saves_memory() -> bool:
    """Whether the graph being compiled may repeat any op in its backward pass, random or not."""
    if _is_transformed():  # `torch.func` refuses checkpoints.
        return False
    return getattr(getattr(_functorch, "config", None), "activation_memory_budget", 1) < 1


def forward_mode_enabled() -> Any:
    return nullcontext() if enable_forward_mode is None else enable_forward_mode(True)


def plain_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, without the preparation for transforms that `is_plain` has ruled out."""
    return getattr(super(Function, function), "apply", function.apply)
