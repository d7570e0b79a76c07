"""Rejection loops end, and their proposals withstand a GPU's approximate float32 arithmetic."""

import math
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import torch_vmf as tv
from torch_vmf._backends import primitives
from torch_vmf._backends.binding import Binder
from torch_vmf._core.numerics import first_accepted
from torch_vmf._symmetric import angle
from torch_vmf._symmetric.angle import draw_angle
from torch_vmf._symmetric.families import common, registry
from torch_vmf._symmetric.sample import reflection


def propose(k, dim, u, v, w):
    return k + 0 * u, k + 0 * u > 1


@pytest.fixture
def stubborn(monkeypatch):
    """A family that proposes k itself, and never accepts it above 1."""
    family = ModuleType("torch_vmf._symmetric.families.stubborn")
    vars(family).update(IS_AXIAL=False, ACCEPTANCE=0.5, UNIFORMS=3, propose=propose)
    family.nan_if_invalid = common.nan_if_invalid
    monkeypatch.setattr(propose, "__module__", family.__name__)  # Only the package's are bound.
    monkeypatch.setitem(registry._FAMILIES, "stubborn", family)


def assert_only_the_stubborn_rows_are_nan():
    t = draw_angle(torch.tensor([0.5, 2.0, 0.25, 3.0]), "stubborn", 4, torch.float32, None)
    assert t.nan_to_num(-1).tolist() == [0.5, -1, 0.25, -1]


@pytest.mark.on_device
@pytest.mark.interpreted
def test_an_angle_that_is_never_accepted_is_nan(stubborn, backend):
    assert_only_the_stubborn_rows_are_nan()


def test_it_is_nan_on_devices_that_cannot_be_read(stubborn, monkeypatch):
    monkeypatch.setattr(angle, "_can_retry", lambda k: False)
    with tv.use_backend("portable"):
        assert_only_the_stubborn_rows_are_nan()


def test_a_point_that_is_never_accepted_is_nan():
    def evens(index):
        kept = (index % 2 == 0).nonzero()[:, 0]
        return index[kept, None].float(), kept

    points = first_accepted(evens, torch.arange(4), torch.zeros(4, 1))
    assert points[:, 0].nan_to_num(-1).tolist() == [0, -1, 2, -1]


class Erring(TorchFunctionMode):
    """Float32 quotients, roots and exponentials are off by 2^-22, about as far as PTX allows."""

    def __init__(self, sign):
        super().__init__()
        self.factor = 1 + sign * 2**-22

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        errs = function.__name__ in ("div", "__rdiv__", "sqrt", "rsqrt", "exp")
        return result * self.factor if errs and result.dtype == torch.float32 else result


# As in the kernels, all other primitives come from `elementary`.
OWN = "where absolute sqrt rsqrt exp log by_precision split nearest_power_of_two".split()
as_in_kernels = Binder(
    SimpleNamespace(
        divide=lambda x, y: (x / y.double()).float(),
        **{name: partial(getattr(primitives, name)) for name in OWN},
    ),
    lambda function: function,
    lambda value: value,
).bind


def erring_proposals(sign, name, dim, k, uniforms):
    with Erring(sign):
        return as_in_kernels(registry.family_for(name, dim).propose)(k, dim, *uniforms)


@pytest.mark.parametrize("sign", [-1, 0, 1])
@pytest.mark.parametrize("d", [2, 3, 17, 10**6])
@pytest.mark.parametrize("name", ["vmf", "power", "watson"])
def test_the_same_proposals_pass_as_in_float64(name, d, sign):
    k = [0, 1e-3, 1, d / 2, 10 * d, 1e12, 1e30] + [-1, -1e12, -1e30] * (name == "watson")
    k, uniforms = torch.tensor(k)[:, None], torch.rand(3, 4000).clamp(min=2**-24)
    uniforms[0, :500] = torch.logspace(-7, -2, 500)  # the envelope's far tail
    _, rejected = erring_proposals(sign, name, d, k, uniforms)
    _, exact = registry.family_for(name, d).propose(k.double(), d, *uniforms.double())
    assert (rejected != exact).sum(-1).max() <= 4


@pytest.mark.parametrize("sign", [-1, 0, 1])
@pytest.mark.parametrize("dim", [3, 17])
def test_a_tight_girdle_keeps_its_width_and_its_centre(dim, sign):
    """Its cosine is normal, with a variance of -1 / 2k."""
    t, rejected = erring_proposals(sign, "watson", dim, torch.tensor(-1e12), torch.rand(3, 10**5))
    one = torch.ones(())
    with Erring(sign):
        cosine = as_in_kernels(reflection)(t[~rejected], one, 0 * one, one, one, 0).along
    z = cosine.double() * math.sqrt(2e12)
    assert z.square().mean().item() == pytest.approx(1, abs=0.025)
    assert z.mean().item() == pytest.approx(0, abs=0.03)


def test_a_power_spherical_circle_puts_nothing_at_the_antipode():
    """Beyond 3.1 radians lies a mass of 2e-12."""
    law = tv.PowerSpherical(torch.tensor([1.0, 0.0]), 3.0)
    assert law.angle.sample((10**6,)).max() < 3.1
