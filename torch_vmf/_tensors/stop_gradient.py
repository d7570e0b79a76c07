"""`Tensor.detach` in a form that lasts in a recorded graph.

`ExportedProgram.run_decompositions` drops `detach` and `no_grad`, as if the graph would never be
differentiated. It keeps an op that it does not know.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .torch_internals import dispatch_modes


def stop_gradient(tensor: Tensor) -> Tensor:
    """Use this wherever a gradient would be wrong without it."""
    if is_dynamo_compiling():  # `torch.compile` differentiates before it decomposes.
        return _op(tensor) if is_exporting() else tensor.detach()
    if dispatch_modes() and get_proxy_mode() and not torch.onnx.is_in_onnx_export():
        return _op(tensor)
    return tensor.detach()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


_library = torch.library.Library("torch_vmf", "FRAGMENT")
_library.define("stop_gradient(Tensor tensor) -> Tensor")
_library.impl("stop_gradient", _copy, "CompositeExplicitAutograd")
_library.impl("stop_gradient", torch.library.fallthrough_kernel, "Autograd")
_op = torch.ops.torch_vmf.stop_gradient.default
torch.library.register_fake(_op, _copy, lib=_library)
torch.library.register_vmap(_op, lambda info, axes, tensor: (_op(tensor), axes[0]), lib=_library)
