"""`from_direction` gives the same distribution at every length that a dtype can hold."""

import math

import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.on_device


def values_and_gradients(family, direction, x):
    """The gradient in `direction` comes last."""
    torch.manual_seed(1)
    kappa = torch.tensor([0.5, 40.0], requires_grad=True)
    law = family.from_direction(direction.requires_grad_(), kappa)
    kl = kl_divergence(law, tv.VonMisesFisher(x, 3.0))
    values = law.rsample(), law.log_prob(x), law.mean, kl
    loss = (values[0] * x).sum() + values[1].sum() / 64
    return *values, *torch.autograd.grad(loss / 4, (kappa, direction))


@pytest.mark.parametrize("family", [tv.VonMisesFisher, tv.PowerSpherical])
@pytest.mark.parametrize("dim", [3, 70])
@pytest.mark.interpreted(family=[tv.VonMisesFisher], dim=[3], dtype=["float32"])
@pytest.mark.interpreted(family=[tv.PowerSpherical], dim=[70], dtype=["float16"])
def test_extreme_lengths(family, dim, dtype, backend):
    """Powers of two scale these entries exactly. The shortest are subnormal."""
    info = torch.finfo(dtype)
    eps = max(info.eps, 2**-23)  # The concentration is float32.
    direction, x = torch.randint(1, 8, (2, dim)).to(dtype), truth.directions(2, dim, dtype=dtype)
    *expected, gradient = values_and_gradients(family, direction.clone(), x)
    for scale in (info.tiny / 16, info.tiny * 2**6, 2.0 ** (math.frexp(info.max)[1] - 7)):
        *actual, scaled = values_and_gradients(family, (direction.double() * scale).to(dtype), x)
        assert_close(actual, expected, rtol=8 * eps, atol=eps)
        exact = gradient.double() / scale
        fits, slack = exact.abs() < info.max / 2, 8 * info.eps * gradient.abs().max().item()
        error = (scaled.double() * scale - gradient.double()).abs()
        assert (error[fits] <= slack + info.tiny * info.eps * scale).all()
