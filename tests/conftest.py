"""Where the suites run.

On a GPU the tests marked `on_device` make all their tensors there, and try its two back ends.
Elsewhere they try the two of the CPU, and run the Triton kernels under Triton's interpreter. That
is slow, so it takes the cases marked `interpreted`, unless `--interpret-all` is given.

On a GPU, `-m on_device` alone is a short run: `SHORT_RUN`, and then the cases marked `interpreted`.
The others would compile a kernel for each of their many dimensions and dtypes.
"""

import importlib.util
import os

import pytest
import torch

import torch_vmf as tv

# Torch 2.16 has no TorchScript, without which Pyro 1.9.2 does not import.
LACKS_TORCHSCRIPT = not hasattr(torch.jit, "trace")
collect_ignore = ["in_pyro", "test_stored.py", "scripts/test_pyro_examples.py"] * LACKS_TORCHSCRIPT
SHORT_RUN = ["test_gpu.py", "test_triton.py"]


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=["cpu", "cuda"], default=default, help="where to test")
    parser.addoption("--interpret-all", action="store_true", help="interpret unmarked cases too")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "interpreted(**values): also under the interpreter, with these parameters"
    )
    config.addinivalue_line("markers", "on_device: runs on the GPU, if there is one")
    config.addinivalue_line("markers", "torchscript: needs torch.jit.trace, or Pyro")
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = "1" if config.getoption("device") == "cpu" else "0"
    if is_short_run(config):
        config.option.maxschedchunk = 1  # Workers then take the tests in order, not in blocks.


def is_short_run(config):
    return config.getoption("markexpr") == "on_device" and config.getoption("device") != "cpu"


def pytest_ignore_collect(collection_path, config):
    """Modules with nothing for the device may import packages that a GPU's machine lacks."""
    if config.getoption("markexpr") == "on_device" and collection_path.match("test_*.py"):
        return "on_device" not in collection_path.read_text(encoding="utf-8") or None


def device_of(test):
    return test.config.getoption("device") if test.get_closest_marker("on_device") else "cpu"


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    names = ["numba", "portable"] if device_of(test) == "cpu" else ["portable"]
    if test.get_closest_marker("on_device") and importlib.util.find_spec("triton"):
        names.append("triton")
    metafunc.parametrize("backend", names, indirect=True)


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def uses_triton(item):
    return parameters_of(item).get("backend") == "triton"


def is_marked(item):
    return any(
        all(parameters_of(item)[name] in values for name, values in mark.kwargs.items())
        for mark in item.iter_markers("interpreted")
    )


def needs_further_kernels(item):
    """Each dtype, and the circle, has CPU kernels that take seconds to compile."""
    given = parameters_of(item)
    is_half = "float16" in str(given.get("dtype"))
    return given.get("backend") != "portable" and (is_half or given.get("dim") == 2)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if needs_further_kernels(item):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("torchscript"):
            item.add_marker(pytest.mark.skipif(LACKS_TORCHSCRIPT, reason="needs TorchScript"))
        if item.get_closest_marker("interpreted") and not item.get_closest_marker("on_device"):
            raise pytest.UsageError(f"{item.nodeid} is `interpreted`, so it needs `on_device` too")
    if is_short_run(config):
        first = [item for name in SHORT_RUN for item in items if item.path.name == name]
        chosen = dict.fromkeys(first + [i for i in items if uses_triton(i) and is_marked(i)])
        items[:] = [item for item in chosen if not item.get_closest_marker("exhaustive")]
    elif config.getoption("device") == "cpu" and not config.getoption("interpret_all"):
        items[:] = [item for item in items if not uses_triton(item) or is_marked(item)]


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.distributions.Distribution.set_default_validate_args(True)  # Dynamo turns it off.
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def device(request):
    name = device_of(request.node)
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
