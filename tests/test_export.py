"""An exported or traced program trains as the eager code does."""

import math

import pytest
import torch
from laws import LAWS, PARTS
from programs import Program
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


def exported(function, *args):
    return torch.export.export(Program(function), tuple(arg.detach() for arg in args)).module()


def traced(function, *args):
    """Without a table of decompositions, torch 2.16 drops every `detach` from the graph."""
    return make_fx(function, decomposition_table={})(*args)


def test_the_gradient_of_an_exported_density():
    loc, k = (
        torch.tensor([0.0, 0.0, 1.0], requires_grad=True),
        torch.tensor(5.0, requires_grad=True),
    )
    x = torch.tensor([0.0, 0.6, 0.8])
    program = exported(lambda loc, k: tv.VonMisesFisher(loc, k).log_prob(x), loc, k)
    program(loc, k).backward()
    slope = 0.8 - (1 / math.tanh(5) - 1 / 5)
    assert k.grad.item() == pytest.approx(slope, abs=1e-7)
    assert_close(loc.grad, torch.tensor([0.0, 3.0, 0.0]))
    with forward_ad.dual_level():
        dual = program(loc, forward_ad.make_dual(k, torch.ones(())))
        assert forward_ad.unpack_dual(dual).tangent.item() == pytest.approx(slope, abs=1e-7)
    with pytest.raises((NotImplementedError, RuntimeError)):
        torch.func.grad(program, 1)(loc, k)


@pytest.mark.parametrize("trace", [exported, traced], ids=["export", "fx"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("vmf", "natural", "power")))
        for name, entry in LAWS.items()
        if entry.has_parameters
    ],
)
def test_every_part_keeps_its_gradient(name, trace):
    entry = LAWS[name]
    shape = entry.space.event_shape(4)
    x = entry.space.points(*shape)

    def function(vector, scalar):
        law = entry.build(vector, scalar)
        parts = [part(law, entry.space, x) for key, part in PARTS.items() if key not in entry.lacks]
        if hasattr(law, "angle") and name != "saw":
            parts += [law.angle.cdf(1.0), law.radial.icdf(0.3), law.angle.rsample()]
        return law.log_prob(x), *parts

    args = [torch.randn(3, *s, dtype=torch.float64, requires_grad=True) for s in (shape, ())]
    results = []
    for run in (trace(function, *args), function):
        torch.manual_seed(1)
        parts = run(*args)
        gradient = lambda part: torch.autograd.grad(
            part.sin().sum(), args, retain_graph=True, materialize_grads=True
        )
        results.append([(part, gradient(part)) for part in parts])
    assert_close(*results)
