"""What only a GPU can show, with the most important first: every law, graphs, waits and streams."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
import truth
from checks import SIGMAS, assert_law
from laws import LAWS, PARTS
from torch.distributions import kl_divergence
from torch.nn.functional import normalize
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._backends import choice

pytestmark = pytest.mark.on_device
DIM, DRAWS = 4, 20000
NEVER_WAIT = "vmf", "natural", "uniform", "power", "cauchy", "watson"


@pytest.fixture(autouse=True)
def _needs_a_gpu(device):
    if device.type == "cpu":
        pytest.skip("needs a CUDA device")


def law_inputs(entry, device):
    """Parameters for a batch of three, with concentrations on both sides of 1, and a point."""
    event = entry.space.event_shape(DIM)
    with torch.device("cpu"):
        vector = normalize(torch.randn(3, *event), dim=-1)
        scalar, point = torch.linspace(-1, 1.5, 3) + torch.rand(3) / 2, entry.space.points(*event)
    leaves = [tensor.to(device).requires_grad_() for tensor in (vector, scalar)]
    return *leaves, point.float().to(device)


def exact_parts(entry, law, point):
    names = [name for name in ("entropy", "kl_to_uniform") if name not in entry.lacks]
    return [law.log_prob(point), *(PARTS[name](law, entry.space, point) for name in names)]


def sampled(entry, vector, scalar, point):
    """A Monte Carlo mean, and then the exact parts of a loss."""
    law = entry.build(vector, scalar)
    draws = (law.rsample if law.has_rsample else law.sample)((DRAWS,))
    return draws.mean(0), *exact_parts(entry, law, point)


def gradients(entry, values, leaves):
    """Of the mean, if samples have gradients, and of the exact parts."""
    losses = [sum(value.sum() for value in values[1:])]
    losses += [values[0].sum()] * ("rsample" not in entry.lacks)
    return torch.autograd.grad(sum(losses), leaves) if entry.has_parameters else ()


def assert_agrees_with_the_cpu(entry, function, device):
    """`function` stands for `sampled`. The CPU's float64 is held to exact values elsewhere."""
    args = law_inputs(entry, device)
    with torch.device("cpu"), tv.use_backend("portable"):
        vector, scalar, point = (arg.detach().cpu().double().requires_grad_() for arg in args)
        law = entry.build(vector, scalar)
        exact = law.mean, *exact_parts(entry, law, point.detach())
        expected = [t.double() for t in (*exact, *gradients(entry, exact, (vector, scalar)))]
    values = function(entry, *args)
    actual = [t.detach().cpu().double() for t in (*values, *gradients(entry, values, args[:2]))]
    count, error = len(values), SIGMAS / DRAWS**0.5  # An entry's variance is at most 1.
    assert_close(actual[0], expected[0], rtol=0, atol=error)
    assert_close(actual[1:count], expected[1:count], rtol=1e-5, atol=1e-5)
    assert_close(actual[count:], expected[count:], rtol=1e-5, atol=2 * error)


def parameters(dtype=torch.float32, device=None):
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
    assert choice.backend_for(torch.empty(1)) == "triton"


@pytest.mark.parametrize("name", LAWS)
def test_a_law_agrees_with_the_cpu(name, backend, device):
    assert_agrees_with_the_cpu(LAWS[name], sampled, device)


@pytest.mark.parametrize(  # Saw's graphs have 3,000 nodes, and the others' have 700 at most.
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "saw")) for name in LAWS]
)
def test_reduce_overhead_from_the_first_call(name):
    """In a new process, in which nothing is on the device yet."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # Other workers compile too.
    subprocess.run([sys.executable, __file__, name], env=environment, check=True, timeout=1200)


def run_with_reduced_overhead(name, device):
    """The first call warms up, the second records, and the others replay."""
    torch.manual_seed(0)
    compiled = torch.compile(sampled, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_agrees_with_the_cpu(LAWS[name], compiled, device)
    if name in NEVER_WAIT:
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", NEVER_WAIT)
def test_a_warm_step_never_waits_and_can_be_captured(name, backend, device):
    torch.distributions.Distribution.set_default_validate_args(False)
    entry, args = LAWS[name], law_inputs(LAWS[name], device)

    def run():
        values = sampled(entry, *args)
        return *(value.detach() for value in values), *gradients(entry, values, args[:2])

    torch.manual_seed(1)
    expected = run()  # It also compiles the kernels, and copies their constants to the device.
    with waits() as found:
        run()
    assert not found
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run()
    torch.manual_seed(1)
    graph.replay()
    assert_close(actual, expected)


def test_a_step_never_waits(dtype, backend):
    args = parameters(dtype)
    step(*args)
    with waits() as found:
        step(*args)
    assert not found


def test_validation_waits_once(backend):
    args = parameters()
    tv.VonMisesFisher(*args, validate_args=True)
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
    del x, head, tail
    torch.cuda.empty_cache()  # Other workers share the device.


if __name__ == "__main__":
    run_with_reduced_overhead(sys.argv[1], "cuda")
