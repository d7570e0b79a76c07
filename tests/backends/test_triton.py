"""What is particular to the Triton kernels: their tiles, their random numbers, and their choice."""

import importlib
import sys

import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._backends import choice, replay
from torch_vmf._backends.triton import launch, random
from torch_vmf._backends.triton import rows as tiles
from torch_vmf._core.rows import Length, Scale
from torch_vmf._symmetric import sample, sample_triton
from torch_vmf._symmetric.angle import AngleDerivative
from torch_vmf._symmetric.sample import SampleBackward
from torch_vmf._symmetric.versine import Versine, VersineBackward

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

pytestmark = pytest.mark.on_device
bound_philox, bound_normals = map(launch.binder.bind, (random.philox, random.normals))


@triton.jit
def philox(out, key):
    words = bound_philox(
        tl.load(key), tl.load(out), tl.load(out + 1), tl.load(out + 2), tl.load(out + 3)
    )
    for index in tl.static_range(4):
        tl.store(out + index, words[index])


def test_philox():
    """A known answer published with Random123 (Salmon et al., 2011)."""
    words = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], dtype=torch.uint32)
    philox[(1,)](words, torch.tensor(0x299F31D0_A4093822))
    assert words.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@triton.jit
def normals(out, rows):
    index = tl.arange(0, 4)
    z = bound_normals(tl.full((), 1, tl.int64), tl.load(rows + index), 0, 8, tl.float32)
    tl.store(out + 8 * index[:, None] + tl.arange(0, 8)[None, :], z)


def test_rows_beyond_32_bits_have_their_own_random_numbers():
    z = torch.empty(4, 8)
    normals[(1,)](z, torch.tensor([0, 2**31, 2**32, 2**33]))
    assert len(z.unique()) == z.numel()


def forget_plans():
    replay._calls.clear()
    for package in "_core.rows _symmetric.sample _symmetric.versine _backends.elementwise".split():
        for name, value in vars(importlib.import_module(f"torch_vmf.{package}_triton")).items():
            if name.startswith("_plan"):
                value.cache_clear()


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Calling this makes the interpreter cut its work as a GPU does."""
    yield lambda: (monkeypatch.setattr(tiles, "_INTERPRETED_TILE", 0), forget_plans())
    forget_plans()


@pytest.mark.parametrize(("rows", "dim"), [(37, 2), (19, 50), (2, 2100)])
def test_a_seed_gives_the_same_draws_in_any_tiles(rows, dim, gpu_tiles):
    loc, kappa = truth.directions(rows, dim, dtype=torch.float32), dim * torch.rand(rows)
    args = loc, kappa, torch.tensor(2**62 + 5), None, "vmf", False, 2
    expected = sample_triton.draw_points(*args)
    gpu_tiles()
    assert_close(sample_triton.draw_points(*args), expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize(("rows", "dim"), [(5, 3), (3, 100), (1, 4200)])
def test_gpu_tiles_agree_with_the_portable_back_end(rows, dim, gpu_tiles):
    gpu_tiles()
    loc = 3 * truth.directions(rows, 2, dim + 1)[:, 0, 1:]  # neither dense nor aligned
    kappa = 10.0 ** torch.linspace(-1, 6, 2 * rows, dtype=torch.float64).view(rows, 2).T
    x, t = sample.draw_points.__wrapped__(loc, kappa, None, None, "vmf", False, 2)
    grad = torch.randn_like(x[:, :1]).expand_as(x)
    natural = kappa[..., None] * loc / loc.norm(dim=-1, keepdim=True)
    for op, args in [
        (AngleDerivative, (kappa, t, "vmf", dim, torch.float64)),
        (SampleBackward, (grad, x, loc, kappa, t, "vmf", True, False, False)),
        (SampleBackward, (grad, x, natural, kappa, t, "vmf", True, False, True)),
        (SampleBackward, (grad, x, loc, t, t, "given", True, False, False)),
        (Versine, (x, loc, torch.float64)),
        (Versine, (x.view(-1, 1, dim), loc, torch.float64)),
        (VersineBackward, (kappa.log(), None, loc, x, None, False)),
        (VersineBackward, (kappa.log(), t, loc, x, None, True)),
        (Length, (loc,)),
        (Scale, (loc, kappa, True)),
    ]:
        actual, expected = (
            tv.use_backend(name)(op.apply)(*args) for name in ("triton", "portable")
        )
        assert_close(actual, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_an_empty_batch(shape):
    loc, kappa = torch.empty(*shape, 4, requires_grad=True), torch.empty(shape, requires_grad=True)
    with tv.use_backend("triton"):
        law = tv.VonMisesFisher(loc, kappa)
        law.log_prob(law.rsample()).sum().backward()
    assert (loc.grad.shape, kappa.grad.shape) == (loc.shape, kappa.shape)


def reads(function):
    """Its reads of values, which on a GPU are waits. A dispatch mode would change its path."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in profile.events()]
    return names.count("aten::_local_scalar_dense") + names.count("aten::nonzero")


def test_a_step_reads_no_value_and_validation_reads_one():
    loc = truth.directions(3, 8, dtype=torch.float32).requires_grad_()
    kappa = torch.rand(3, requires_grad=True)

    def step():
        law = tv.VonMisesFisher(loc, kappa, validate_args=False)
        kl = kl_divergence(law, tv.SphericalUniform(8, validate_args=False))
        (law.log_prob(law.rsample()) + kl).sum().backward()

    with tv.use_backend("triton"):
        assert reads(step) == 0
        assert reads(lambda: tv.VonMisesFisher(loc, kappa, validate_args=True)) == 1


@pytest.mark.parametrize(
    ("family", "natural"), [("vmf", False), ("vmf", True), ("power", False), ("given", False)]
)
@pytest.mark.parametrize("dim", [2, 3, 8])
def test_the_portable_draw_reads_no_value_off_the_cpu(dim, family, natural):
    loc, kappa = torch.empty(5, dim, device="meta"), torch.empty(5, device="meta")
    assert sample.draw_points(loc, kappa, None, None, family, natural, 2)[0].shape == (5, dim)


@pytest.fixture
def default_for(monkeypatch):
    """The default back end of a device, without what earlier calls remember."""
    monkeypatch.setattr(choice, "_obstacle_to_triton", choice._obstacle_to_triton.__wrapped__)
    monkeypatch.setattr(choice, "_usable", {})
    return lambda name: choice._choose("auto", torch.device(name))


def test_other_devices_get_the_portable_back_end(default_for):
    assert default_for("mps") == "portable"
    with tv.use_backend("triton"), pytest.raises(ValueError, match="needs tensors on a CUDA"):
        choice.backend_for(torch.empty(1, device="meta"))


def test_without_triton_a_gpu_gets_the_portable_back_end(default_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="not installed"):
        assert default_for("cuda") == "portable"


def test_an_old_gpu_gets_the_portable_back_end(default_for, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.warns(UserWarning, match=r"compute capability 7\.5"):
        assert default_for("cuda") == "portable"
