"""Where the suites run.

On a GPU the suites in `ON_THE_GPU` make all their tensors there, and try its two back ends. Without
one they try the two of the CPU, and those in `INTERPRETED` also run the Triton kernels under
Triton's interpreter.
"""

import importlib.util
import os

import pytest
import torch

import torch_vmf as tv

INTERPRETED = {"test_values", "test_special", "test_sampling", "test_gradients", "test_triton"}
ON_THE_GPU = {*INTERPRETED, "test_contract", "test_gpu"}


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=["cpu", "cuda"], default=default)


def pytest_configure(config):
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = "1" if config.getoption("device") == "cpu" else "0"


def device_of(module, config):
    return config.getoption("device") if module.__name__ in ON_THE_GPU else "cpu"


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    if device_of(metafunc.module, metafunc.config) == "cuda":
        names = ["triton", "portable"]
    else:
        names = ["numba", "portable"]
        # Triton is made for Linux alone.
        if metafunc.module.__name__ in INTERPRETED and importlib.util.find_spec("triton"):
            names.append("triton")
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.distributions.Distribution.set_default_validate_args(True)  # Dynamo turns it off.
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def device(request):
    name = device_of(request.module, request.config)
    if name == "cuda":
        torch.set_default_device(name)
        request.addfinalizer(lambda: torch.set_default_device(None))
    return torch.device(name)


@pytest.fixture
def backend(request):
    with tv.use_backend(request.param):
        yield request.param


@pytest.fixture(params=["float64", "float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)
