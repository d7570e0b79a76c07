"""An exported or traced program trains as the eager code does."""

import math

import pytest
import torch
from checks import assert_unbiased
from laws import LAWS
from methods import case, dynamic_shapes, inputs, program
from programs import Program, with_gradients
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


def exported(function, *args):
    return torch.export.export(Program(function), tuple(arg.detach() for arg in args)).module()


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


def assert_trains_alike(graph, module, args):
    args, found = [arg.requires_grad_() for arg in args], []
    for run in (graph, module):
        torch.manual_seed(1)
        with tv.use_backend("portable"):
            found.append(with_gradients(run(*args), args))
    assert_close(*found)


@pytest.mark.parametrize(
    ("name", "is_shared", "methods"),
    [
        case("natural", methods=["rsample", "sample", "detach", "angle.variance"], mark=None),
        case("mixture", methods=["sample", "variance"], mark=None),
        case("saw", is_shared=True, methods=["rsample"]),
        case("bingham", methods=["angle.icdf", "angle.variance", "angle.rsample"]),
        *(case(name, mark="exhaustive" if name in ("saw", "kent") else "slow") for name in LAWS),
        *(case(name, is_shared=True, mark="exhaustive") for name in LAWS),
    ],
)
def test_a_decomposed_graph_is_right_at_another_batch_size(name, is_shared, methods):
    module = program(name, methods)
    example, other = (inputs(name, rows, is_shared, dim=4) for rows in (5, 7))
    graph = torch.export.export(module, example, dynamic_shapes=dynamic_shapes(is_shared))
    assert_trains_alike(graph.run_decompositions().module(), module, other)


@pytest.mark.parametrize(
    ("name", "is_shared", "methods"),
    [case(name, mark=None if name == "power" else "exhaustive") for name in LAWS],
)
def test_a_graph_from_make_fx_is_right(name, is_shared, methods):
    module, args = program(name, methods), inputs(name, 3, is_shared, dim=4)
    with tv.use_backend("portable"):
        graph = make_fx(module)(*args)
    assert_trains_alike(graph, module, inputs(name, 3, is_shared, dim=4))


def test_decomposed_samples_have_the_gradient_of_the_mean():
    draw = Program(lambda natural: tv.VonMisesFisher.from_natural(natural).rsample())
    natural = torch.tensor([2.0, 0.0, 0.0]).repeat(40_000, 1)
    graph = torch.export.export(draw, (natural,)).run_decompositions().module()
    with tv.use_backend("portable"):
        graph(natural.requires_grad_())[:, 0].sum().backward()
    assert_unbiased(natural.grad[:, 0], 1 / 4 - 1 / math.sinh(2) ** 2)
