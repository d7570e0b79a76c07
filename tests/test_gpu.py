"""What only a GPU can show: no waits, graphs, streams, devices, and more than 2^31 elements."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import truth
from checks import assert_law
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from bench import gpu
from torch_vmf._runtime import backends

pytestmark = pytest.mark.on_device


@pytest.fixture(autouse=True)
def _needs_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")


def parameters(dtype=torch.float32, device="cuda"):
    loc, kappa = truth.directions(256, 64, dtype=dtype), 1 + 100 * torch.rand(256)
    return loc.to(device).requires_grad_(), kappa.to(device).requires_grad_()


def step(loc, kappa):
    """The sample, its log-density and the gradients."""
    law = tv.VonMisesFisher(loc, kappa, validate_args=False)
    prior = tv.SphericalUniform(law.dim, device=loc.device, validate_args=False)
    x = law.rsample()
    log_prob = law.log_prob(x)
    loss = (x[:, 0] + log_prob + 2 * kl_divergence(law, prior)).sum()
    return x.detach(), log_prob.detach(), *torch.autograd.grad(loss, (loc, kappa))


def seeded_step(*args):
    torch.manual_seed(1)
    return step(*args)


@contextmanager
def waits():
    """A list that gets an entry for each wait for the device, when the block ends."""
    found = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            torch.autograd.set_multithreading_enabled(False),
        ):
            warnings.simplefilter("always")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def test_triton_is_the_default():
    pytest.importorskip("triton")
    assert backends.backend_for(torch.empty(1)) == "triton"


def test_a_step_never_waits(dtype, backend):
    args = parameters(dtype)
    with waits() as found:
        step(*args)
    assert not found


def test_validation_waits_once(backend):
    args = parameters()
    with waits() as found:
        tv.VonMisesFisher(*args, validate_args=True)
    assert len(found) == 1


def test_a_graph_replays_with_fresh_samples_and_current_parameters(dtype, backend):
    loc, kappa = parameters(dtype)
    step(loc, kappa)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(loc, kappa)

    loc.data.neg_(), kappa.data.fill_(30)
    draws = []
    for _ in range(20):
        graph.replay()
        draws.append(outputs[0].clone())
    assert not torch.equal(draws[0], draws[1])
    assert_law(torch.cat(draws)[:, None], loc.detach().repeat(20, 1)[:, None], [30.0])

    torch.manual_seed(1)
    graph.replay()
    assert_close(outputs, seeded_step(loc, kappa))


def test_work_goes_to_the_current_stream(backend):
    args = parameters()
    expected = seeded_step(*args)
    late = [torch.zeros_like(arg) for arg in args]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        seeded_step(*args)  # The stream's first allocations could wait for the device.
        torch.cuda._sleep(10**9)  # A kernel on another stream would meanwhile read zeros.
        late = [
            copy.copy_(arg.detach()).requires_grad_() for copy, arg in zip(late, args, strict=True)
        ]
        actual = seeded_step(*late)
    torch.cuda.synchronize()
    assert_close(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_work_goes_to_the_device_of_the_tensors(backend):
    args = parameters(device="cuda:1")
    with torch.cuda.device(1):
        expected = seeded_step(*args)
    with torch.cuda.device(0):
        assert_close(seeded_step(*args), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "dim"), [(2**19 + 4096, 4096), (2**31 + 4096, 2)])
def test_more_than_2_to_the_31_elements(rows, dim):
    pytest.importorskip("triton")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of device memory")
    loc = truth.directions(dim, dtype=torch.float16)
    law = tv.VonMisesFisher(loc, float(dim), validate_args=False)
    x = law.sample((rows, 1))
    head, tail = x[:4096], x[-4096:]
    assert_law(tail, loc, [float(dim)])
    assert not torch.equal(head, tail)
    assert_close(law.log_prob(x)[-4096:], law.log_prob(tail.clone()))


def test_the_benchmark_runs():
    pytest.importorskip("triton")
    assert {result.work for result in gpu.results(quick=True)} == set(gpu.TARGETS)
