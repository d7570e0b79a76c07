import pytest
import torch

import torch_vmf as tv


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.distributions.Distribution.set_default_validate_args(True)  # Dynamo turns it off.
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(params=["numba", "portable"])
def backend(request):
    with tv.use_backend(request.param):
        yield request.param


@pytest.fixture(params=["float64", "float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)
