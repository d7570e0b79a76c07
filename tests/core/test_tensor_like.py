"""Every law can be indexed, detached, moved and stored as a tensor can."""

import importlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pytest
import torch
import truth
from laws import LAWS
from torch.distributions import kl_divergence
from torch.testing import assert_close
from walks import reopened

import torch_vmf as tv

NAMES = [*LAWS, "angle"]
INDICES = [
    1,
    (-1, 2),
    (..., 0),
    (slice(None), None),
    (None, ..., slice(1, None, 2)),
    [1, 1, 0],
    (torch.tensor([[0], [1]]), torch.tensor([2, 0])),
    torch.tensor([[True, False, True], [False, False, True]]),
    (),
]


@pytest.fixture(autouse=True)
def _portable():
    with tv.use_backend("portable"):  # Nothing here depends on the kernels.
        yield


def build(name):
    """A batch (2, 3) whose parameters only broadcast to that shape, and those parameters."""
    entry = LAWS["vmf" if name == "angle" else name]
    vector = torch.randn(3, *entry.space.event_shape(4), dtype=torch.float64, requires_grad=True)
    scalar = torch.randn(2, 1, dtype=torch.float64).requires_grad_()
    law = entry.build(*((vector, scalar.expand(2, 3)) if name == "mixture" else (vector, scalar)))
    law = law.expand((2, 3))
    return law.angle if name == "angle" else law, [vector, scalar]


def gradients(result, leaves):
    if not result.requires_grad:
        return []
    return torch.autograd.grad(result.sum(), leaves, retain_graph=True, materialize_grads=True)


@pytest.mark.parametrize("name", NAMES)
def test_an_index_picks_from_the_batch(name):
    law, leaves = build(name)
    x = law.sample()[0, 0]
    whole = law.log_prob(x)
    for index in INDICES:
        part = law[index]
        assert (type(part), part.batch_shape) == (type(law), whole[index].shape)
        assert_close(part.log_prob(x), whole[index])
        assert part.mean.shape == part.batch_shape + law.event_shape
    assert law[1, 1:].sample((4,)).shape == (4, 2, *law.event_shape)
    assert law[:0].batch_shape == (0, 3)
    picked = law[[1, 1, 0]].log_prob(x)
    assert_close(gradients(picked, leaves), gradients(whole[[1, 1, 0]], leaves))
    for index in [2, (0, 0, 0)]:
        with pytest.raises(IndexError):
            law[index]


@pytest.mark.parametrize("name", NAMES)
def test_detach_keeps_only_the_gradient_in_the_value(name):
    law, leaves = build(name)
    x = law.sample().requires_grad_()
    assert not law.detach().log_prob(x.detach()).requires_grad
    assert_close(law.detach().log_prob(x), law.log_prob(x))
    assert_close(gradients(law.detach().log_prob(x), x), gradients(law.log_prob(x), x))
    if name == "angle" or LAWS[name].has_parameters:
        assert gradients(law.log_prob(x), leaves)[1].any()


@pytest.mark.parametrize("name", NAMES)
def test_to_casts_and_moves(name):
    law, leaves = build(name)
    x, single = law.sample(), law.to(torch.float32)
    assert (single.sample().dtype, law.mean.dtype) == (torch.float32, torch.float64)
    exact, rounded = law.log_prob(x), single.log_prob(x.float())
    assert_close(rounded, exact.float(), rtol=1e-4, atol=1e-4)
    assert_close(gradients(rounded, leaves), gradients(exact, leaves), rtol=1e-4, atol=1e-4)
    for moved in (law.to("meta", torch.bfloat16), law.to(x.to("meta", torch.bfloat16))):
        assert (moved.mean.device.type, moved.mean.dtype) == ("meta", torch.bfloat16)
    with pytest.raises(ValueError, match=r"not torch\.int64"):
        law.to(torch.int64)


@pytest.mark.parametrize("family", [tv.VonMisesFisher, tv.PowerSpherical, tv.Watson])
def test_to_keeps_a_direction_that_the_new_dtype_can_hold(family, dtype):
    direction = torch.randint(-127, 128, (5, 64)).to(dtype)
    law, exact = (family.from_direction(v, 1e6) for v in (direction, direction.double()))
    for target in ("cpu", torch.float64, torch.float32, torch.bfloat16, torch.float16):
        assert kl_divergence(exact, law.to(target)).max() < 1e-9


@pytest.mark.parametrize("scale", [2.0**-1070, 1e-30, 1e30, 4.4e307])
def test_to_brings_any_length_into_range(scale):
    direction = torch.tensor([[3.0, 4.0], [0, 0], [torch.inf, 1]], dtype=torch.float64) * scale
    law = tv.VonMisesFisher.from_direction(direction.requires_grad_(), 5.0, False)
    loc = law.to(torch.float16).loc
    assert_close(loc[0], torch.tensor([0.6, 0.8]).half())
    assert loc[1:].isnan().any(-1).all()
    assert not gradients(loc[0, 0], direction)[0][1:].any()


def test_half_precision_leaves_the_concentration_its_range():
    law = tv.VonMisesFisher(truth.directions(3), 123_456.0).to(torch.float16)
    assert (law.loc.dtype, law.concentration.item()) == (torch.float16, 123_456.0)


def test_a_saw_detaches_what_log_g_holds_and_refuses_to_index_it():
    slope, loc = torch.tensor([1.0, 2.0], requires_grad=True), truth.directions(3).float()
    law = tv.Saw(loc, 2.0, lambda u: u * torch.stack([slope, slope]).sum(0))
    x = law.sample().requires_grad_()
    assert not law.detach().log_prob(x.detach()).requires_grad
    assert_close(gradients(law.detach().log_prob(x), x), gradients(law.log_prob(x), x))
    with pytest.raises(ValueError, match=r"log_g holds a batch of its own, of shape \(2,\)"):
        law[0]


def test_a_law_is_not_taken_for_a_sequence():
    law = tv.VonMisesFisher(truth.directions(2, 3), 5.0)
    assert not isinstance(law, Iterable)
    with pytest.raises(TypeError, match="not iterable"):
        list(law)
    assert np.array([law, law]).shape == (2,)
    assert torch.utils.data.default_convert(law) is law


def test_the_compiler_traces_them():
    def score(loc, k):
        law = tv.VonMisesFisher(loc, k)
        return law[:, None].to(torch.float64).log_prob(law.detach().loc)

    loc, k = truth.directions(3, 4).float(), torch.rand(3)
    assert_close(torch.compile(score, fullgraph=True, backend="eager")(loc, k), score(loc, k))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "saw"])
def test_checkpoints_load_with_weights_only(name):
    law = build(name)[0].detach()
    x = law.sample()
    assert_close(reopened({"prior": law})["prior"].log_prob(x), law.log_prob(x), rtol=0, atol=0)


def test_what_holds_laws_loads_with_weights_only():
    fitted = tv.VonMisesFisherMixture.fit(truth.directions(30, 3), 1)
    mixture, laws = reopened([fitted, tv.dot_product_laws(5)])
    assert (type(mixture), mixture.convergence) == (type(fitted), fitted.convergence)
    assert laws.cosine.variance == pytest.approx(1 / 5)


@pytest.mark.torchscript
def test_of_the_first_release_only_the_function_in_a_saw_needs_allowing():
    importlib.import_module("torch_vmf.pyro")
    path = Path(__file__).parents[1] / "stored" / "0.1.0.pt"
    function = {"builtins.getattr", "torch._C._VariableFunctionsClass"}  # of torch.asinh
    assert set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) == function
    with torch.serialization.safe_globals([getattr, torch._C._VariableFunctionsClass]):
        stored = torch.load(path, weights_only=True)
    assert repr(stored) == repr(torch.load(path, weights_only=False))
