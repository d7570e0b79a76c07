"""What a warm step asks of a device: kernel launches, copies from the host, and waits.

The meta device stands in for a GPU. It has no values, so whatever would wait for one raises.
"""

import functools

import pytest
import torch
from functorch.compile import aot_module_simplified, make_boxed_func
from laws import LAWS, PARTS
from torch.distributions import kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_vmf as tv
from bench.step import direction_step, natural_step, normal_step, spherical_step
from torch_vmf._backends import choice
from torch_vmf._tensors import precision

BATCH = 256
STEPS = {
    "vmf": functools.partial(spherical_step, tv.VonMisesFisher),
    "from_direction": functools.partial(direction_step, tv.VonMisesFisher),
    "from_natural": natural_step,
    "vmf_prior": functools.partial(direction_step, tv.VonMisesFisher, vmf_prior=True),
    "power": functools.partial(direction_step, tv.PowerSpherical),
}


def log_prob_step(family, batch, dim, device):
    """Without a `family`, the vector is a natural parameter."""
    vector, x = torch.empty(2, batch, dim, device=device)
    leaves = [vector.requires_grad_(), torch.empty(batch, device=device, requires_grad=True)]
    build = family.from_direction if family else tv.VonMisesFisher.from_natural
    leaves = leaves if family else leaves[:1]
    return lambda: torch.autograd.grad(build(*leaves, False).log_prob(x).sum(), leaves)


# Each step, with its most launches in plain torch: on a device with float64, and on one without.
PORTABLE_BUDGETS = {
    "vmf": (STEPS["vmf"], 286, 295),
    "from_direction": (STEPS["from_direction"], 269, 278),
    "from_natural": (natural_step, 292, 300),
    "power": (STEPS["power"], 262, 271),
    "vmf_prior": (STEPS["vmf_prior"], 353, 379),
    "watson": (functools.partial(direction_step, tv.Watson), 297, 306),
    "cauchy": (functools.partial(direction_step, tv.SphericalCauchy), 151, 160),
    "log_prob": (functools.partial(log_prob_step, tv.VonMisesFisher), 63, 80),
    "natural_log_prob": (functools.partial(log_prob_step, None), 72, 97),
    "power_log_prob": (functools.partial(log_prob_step, tv.PowerSpherical), 116, 141),
    "watson_log_prob": (functools.partial(log_prob_step, tv.Watson), 112, 137),
    "cauchy_log_prob": (functools.partial(log_prob_step, tv.SphericalCauchy), 81, 98),
}


class Device(TorchDispatchMode):
    """Records the ops that compute, inside the package's own ops too, and copies from the host."""

    def __init__(self):
        super().__init__()
        self.launches, self.copies, self.unsafe = [], [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.cudagraph_unsafe in op.tags:
            self.unsafe.add(op.name())
            return op(*args, **kwargs or {})  # which makes empty outputs
        if op.namespace == "torch_vmf":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = op(*args, **kwargs or {})
        is_free = op.is_view or "empty" in op.name() or "view" in op.name()
        if not is_free and getattr(tree_leaves(result)[0], "is_meta", False):
            self.launches.append(op.name())
            on_host = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.is_cpu]
            if any(tensor.dim() or "copy" in op.name() for tensor in on_host):
                self.copies.append(op.name())
        return result

    def watching(self, constructor):
        """A dispatch mode does not see numbers that are turned into a tensor on the meta device."""

        def watched(*args, **kwargs):
            result = constructor(*args, **kwargs)
            if result.is_meta and not isinstance(args[-1], torch.Tensor):
                self.copies.append(constructor.__name__)
            return result

        return watched

    def warm(self, step):
        with self:
            step()
            self.launches, self.copies = [], []
            step()
        return self


@pytest.fixture
def gpu(monkeypatch):
    gpu = Device()
    for owner, name in [(torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")]:
        monkeypatch.setattr(owner, name, gpu.watching(getattr(owner, name)))
    return gpu


@pytest.fixture
def triton(gpu, monkeypatch):
    """The Triton back end, whose launches are counted and not run."""
    launch = pytest.importorskip("torch_vmf._backends.triton.launch", exc_type=ImportError)
    monkeypatch.setitem(choice._usable, ("auto", torch.device("meta")), "triton")
    monkeypatch.setattr(launch.Launch, "__call__", lambda *args: gpu.launches.append("triton"))


def test_copies_and_waits_are_noticed(gpu):
    x = torch.empty(3, device="meta")
    for copy in (x.new_tensor, lambda v: torch.tensor(v, device="meta")):
        assert gpu.warm(functools.partial(copy, [1.0])).copies
    assert gpu.warm(lambda: torch.ones(()).to("meta")).copies
    assert not gpu.warm(lambda: 2 * x.new_ones(())).copies
    assert len(gpu.launches) == 2
    with pytest.raises(RuntimeError, match="meta"):
        gpu.warm(lambda: bool(x.any()))


@pytest.mark.parametrize("dim", [3, 64])
@pytest.mark.parametrize("name", STEPS)
def test_a_triton_step_launches_no_more_than_a_normals(name, dim, gpu, triton):
    budget = len(gpu.warm(normal_step(BATCH, dim, "meta")).launches)
    gpu.warm(STEPS[name](BATCH, dim, "meta"))
    assert "triton" in gpu.launches
    assert len(gpu.launches) <= budget
    assert not gpu.copies


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize(("batch", "dim"), [(BATCH, 2), (BATCH, 3), (65536, 256)])
@pytest.mark.parametrize("name", PORTABLE_BUDGETS)
def test_a_portable_step_keeps_to_its_budget(name, batch, dim, has_float64, gpu, monkeypatch):
    step, *budgets = PORTABLE_BUDGETS[name]
    monkeypatch.setattr(precision, "_DEVICES_WITHOUT_FLOAT64", () if has_float64 else ("meta",))
    gpu.warm(step(batch, dim, "meta"))
    assert len(gpu.launches) <= budgets[not has_float64]
    assert not gpu.copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [tv.VonMisesFisher, tv.PowerSpherical])
def test_numbers_reach_the_device_as_fills(family, dtype, gpu, triton):
    loc = torch.empty(BATCH, 8, dtype=dtype, device="meta", requires_grad=True)

    def step():
        law = family(loc, 5.0, validate_args=False)
        prior = tv.VonMisesFisher(loc.detach(), 1.0, validate_args=False)
        values = law.log_prob(law.rsample()), law.entropy(), kl_divergence(law, prior), law.mean
        tails = law.angle.cdf(0.3), law.angle.icdf(0.9), law.radial.sample(), law.variance
        torch.autograd.grad(sum(value.sum() for value in values + tails), loc)

    assert not gpu.warm(step).copies


@pytest.mark.parametrize("name", [name for name in LAWS if name != "saw"])
def test_every_op_that_waits_is_kept_out_of_cuda_graphs(name, gpu):
    torch.distributions.Distribution.set_default_validate_args(False)
    entry = LAWS[name]
    vector = torch.empty(5, *entry.space.event_shape(4), device="meta", requires_grad=True)
    scalar = torch.empty(5, device="meta", requires_grad=True)

    def step():
        law = entry.build(vector, scalar)
        x = law.rsample() if law.has_rsample else law.sample()
        parts = [part(law, entry.space, x) for key, part in PARTS.items() if key not in entry.lacks]
        sum(part.sum() for part in [*parts, law.log_prob(x), vector]).backward()

    assert not gpu.warm(step).copies
    mode = {"torch_vmf::MixtureMode"}
    assert bool(gpu.unsafe - mode) == (name in ("stiefel", "frames"))
    assert (mode <= gpu.unsafe) == (name == "mixture")


SMALL = pytest.mark.parametrize(("law", "size"), [(tv.MatrixFisherSO3, 3), (tv.Bingham, 4)])


def small_steps(law, size, batch):
    """The loss, and a step with a sample."""
    natural = torch.empty(batch, size, size, device="meta", requires_grad=True)
    x = torch.empty(batch, *law(natural, False).event_shape, device="meta")
    losses = lambda p: -p.log_prob(x).mean(), lambda p: (p.rsample() * x).sum() + p.entropy().sum()
    return [lambda f=f: torch.autograd.grad(f(law(natural, False)), natural) for f in losses]


@SMALL
@pytest.mark.parametrize("batch", [BATCH, 65536])
def test_small_matrices_keep_to_their_budgets(law, size, batch, gpu, triton):
    for step, budget in zip(small_steps(law, size, batch), (80, 200), strict=True):
        assert len(gpu.warm(step).launches) <= budget
        assert "triton" in gpu.launches and not gpu.copies and not gpu.unsafe


@SMALL
def test_the_portable_loss_of_small_matrices_keeps_to_its_budget(law, size, gpu):
    assert len(gpu.warm(small_steps(law, size, BATCH)[0]).launches) <= 150
    assert not gpu.copies


@SMALL
def test_a_compiled_portable_step_of_small_matrices_decomposes_with_no_wait(
    law, size, gpu, monkeypatch
):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    for step in small_steps(law, size, BATCH):
        assert not any("linalg" in name for name in gpu.warm(step).launches)


@pytest.mark.parametrize("batch", [BATCH, 65536])
def test_kent_keeps_to_its_budgets(batch, gpu, triton):
    shapes, x = [(batch, 3, 3), batch, batch], torch.empty(batch, 3, device="meta")
    leaves = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    losses = {
        30: lambda p: -p.log_prob(x).mean(),
        45: lambda p: (p.rsample() * x).sum() + p.entropy().sum(),
    }
    for budget, loss in losses.items():
        gpu.warm(lambda loss=loss: torch.autograd.grad(loss(tv.Kent(*leaves, False)), leaves))
        assert len(gpu.launches) <= budget
        assert "triton" in gpu.launches and not gpu.copies and not gpu.unsafe


@pytest.mark.parametrize("natural", [False, True])
def test_a_compiled_step_keeps_the_fused_backward_passes(natural):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    def loss(vector, kappa, x):
        law = tv.VonMisesFisher.from_direction(vector, kappa, validate_args=False)
        if natural:
            law = tv.VonMisesFisher.from_natural(vector, validate_args=False)
        prior = tv.VonMisesFisher(x, 2.0, validate_args=False)
        return (law.log_prob(x) + law.log_prob(law.rsample()) + kl_divergence(law, prior)).sum()

    torch.compiler.reset()
    backend = functools.partial(aot_module_simplified, fw_compiler=keep)
    vector, kappa = torch.randn(5, 8, requires_grad=True), torch.rand(5, requires_grad=True)
    with tv.use_backend("portable"):
        compiled = torch.compile(loss, fullgraph=True, backend=backend)
        compiled(vector, kappa, torch.randn(5, 8)).backward()
    _, backward = graphs
    targets = " ".join(str(node.target) for node in backward.nodes)
    for name in "SampleBackward VersineBackward PairBackward".split():
        assert name in targets
    assert targets.count("PairBackward") == 3  # for two log-densities and the divergence
    values = tree_leaves([node.meta.get("val") for node in backward.nodes])
    rows = [value for value in values if value is not None and value.shape == vector.shape]
    assert {value.dtype for value in rows} == {torch.float32}
