"""The arithmetic of devices without float64 (MPS), run on the CPU, to the bounds in docs/gpu.md."""

import math

import pytest
import torch
import truth
from checks import (
    assert_law,
    assert_log_prob,
    assert_relative,
    assert_unbiased,
    copies,
    differences,
    quadratic,
)
from laws import LAWS, PARTS, SPHERE
from torch.distributions import kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_vmf as tv
from torch_vmf._symmetric.angle import AngleDerivative
from torch_vmf._tensors import precision

EPS = 2.0**-23


@pytest.fixture(autouse=True)
def _without_float64(monkeypatch):
    monkeypatch.setattr(precision, "_DEVICES_WITHOUT_FLOAT64", ("cpu",))
    with tv.use_backend("portable"):
        yield


class RefuseFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(result)):
            raise TypeError(f"{function} made a float64 tensor")
        return result


@pytest.mark.parametrize("name", ["vmf", "natural", "uniform"])
def test_no_tensor_is_float64(name):
    args = torch.randn(3, 5, requires_grad=True), torch.randn(3, requires_grad=True)
    x = truth.directions(4, 1, 5, dtype=torch.float32)
    with RefuseFloat64():
        law = LAWS[name].build(*args)
        parts = [part(law, SPHERE, x[0]) for part in PARTS.values()]
        sum(part.sum() for part in [*parts, law.log_prob(x), args[1]]).backward()
        with pytest.raises(TypeError, match="float64"):
            x.double()


@pytest.mark.parametrize("dim", truth.DIMS)
def test_reference_tables(dim):
    row, loc = truth.columns(truth.VMF, dim), truth.directions(dim, dtype=torch.float32)
    kappa = row["kappa"].float().requires_grad_()
    law, ratio = tv.VonMisesFisher(loc, kappa), tv.special.bessel_ratio(dim, kappa)
    assert_relative(ratio, row["bessel_ratio"], 4 * EPS)
    assert_relative(kl_divergence(law, tv.SphericalUniform(dim)), row["kl_to_uniform"], 32 * EPS)
    assert_relative(torch.autograd.grad(ratio.sum(), kappa)[0], row["ratio_derivative"], 1e-4)

    row = truth.columns(truth.ANGLE, dim)
    half_tangent = (row["angle"] / 2).tan().float()
    slope = AngleDerivative.apply(row["kappa"].float(), half_tangent, "vmf", dim, torch.float32)
    assert_relative(slope * row["angle"].sin(), row["dangle_dkappa"], 3e-6 + 4 * EPS * dim**0.5)


@pytest.mark.parametrize("dim", [2, 3, 16, 768, 4096])
def test_log_prob(dim):
    row = truth.columns(truth.VMF, dim)
    kappa, at_mode = row["kappa"], row["log_density_at_mode"]
    loc = truth.directions(len(kappa), dim, dtype=torch.float32)
    angles = torch.tensor([0, 1e-7, 1e-4, 1e-2, 0.3, 1.5, 3, math.pi], dtype=torch.float64)
    x, law = truth.at_angle(loc, angles[:, None]).float(), tv.VonMisesFisher(loc, kappa.float())
    assert_log_prob(law.log_prob(x), at_mode, kappa, truth.angle_between(x, loc), dim)
    x = x.view(-1, 1, dim)
    angle, slack = truth.angle_between(x, loc), 16 * EPS * kappa
    assert_log_prob(law.log_prob(x), at_mode, kappa, angle, dim, slack)


@pytest.mark.parametrize("dim", [2, 3, 8, 768, 65536])
def test_samples(dim):
    kappas, count = [*truth.KAPPAS, 1e12], max(2, min(4000, 2**16 // dim))
    loc = truth.awkward_directions(count * len(kappas), dim).view(count, -1, dim).float()
    assert_law(tv.VonMisesFisher(loc, torch.tensor(kappas)).sample(), loc, kappas)


@pytest.mark.parametrize("kappa", [0.0, 0.5, 10.0])
def test_gradients_of_samples(kappa):
    function, expectation = quadratic(4)
    natural = copies(kappa * truth.directions(4, dtype=torch.float32))
    function(tv.VonMisesFisher.from_natural(natural).rsample()).sum().backward()
    assert_unbiased(natural.grad, differences(expectation, natural[0].detach().double()))
