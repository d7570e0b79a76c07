"""The mixture as a network's output: from raw vectors, and its mode."""

import math

import mpmath
import pytest
import torch
import truth
from test_mixture import PARTS, parameters
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf import VonMisesFisherMixture as Mixture


@pytest.fixture(autouse=True)
def _portable():
    with tv.use_backend("portable"):  # Nothing here depends on the kernels.
        yield


def on_circle(angles):
    return torch.stack([angles.cos(), angles.sin()], -1)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_raw_vectors_give_the_same_mixture(batch):
    (logits, loc, kappa), x = parameters(*batch), truth.directions(5, 1, 3)
    logits, kappa[..., 0] = logits.expand(2, 4), 0.3
    law, natural = Mixture(logits, loc, kappa), loc * kappa[..., None]
    for other in (
        Mixture.from_direction(logits, natural, kappa),
        Mixture.from_natural(logits, natural),
    ):
        for part in [*PARTS.values(), Mixture.bic, lambda law, x: (law.loc, law.concentration)]:
            assert_close(part(other, x), part(law, x))
        assert_close(other[0].log_prob(x[:, 0].to_sparse()), law[0].log_prob(x[:, 0]))
        assert_close(*(p.sample((3,), torch.Generator().manual_seed(0)) for p in (other, law)))
    with pytest.raises(ValueError, match=r"logits and natural must have shapes"):
        Mixture.from_natural(logits, natural[..., :3, :])


@pytest.mark.parametrize("part", PARTS)
def test_gradients_are_right_at_a_component_of_zero(part):
    (logits, natural, _), x = parameters(), truth.directions(3)
    natural = natural * torch.tensor([[0.0], [0.5], [1], [4]])
    function = lambda *args: PARTS[part](Mixture.from_natural(*args), x)
    assert gradcheck(function, (logits.requires_grad_(), natural.requires_grad_()), fast_mode=True)


def test_an_output_of_zero_is_uniform():
    natural, x = torch.zeros(2, 3).double().requires_grad_(), truth.directions(3)
    law = Mixture.from_natural(torch.zeros(2), natural)
    assert_close(law.sample((9,)).norm(dim=-1), torch.ones(9).double())
    assert_close(law.covariance_matrix, torch.eye(3).double() / 3)
    assert_close(law.log_prob(law.mode), natural.new_tensor(-math.log(4 * math.pi)))
    assert_close(
        torch.autograd.grad(law.log_prob(x) + law.mode.sum(), natural)[0], x.expand(2, 3) / 2
    )


def test_many_rows_of_few_components_are_scored_as_one_is():
    args, x = [arg.requires_grad_() for arg in parameters(200)], truth.directions(200, 3)
    for name in "log_prob", "responsibilities", "mean":
        found = [PARTS[name](Mixture(*args)[:rows], x[:rows])[7] for rows in (200, 8)]
        assert_close(*[(value, torch.autograd.grad(value.sum(), args)) for value in found])
    law = Mixture(*args)
    assert law.logits.is_contiguous() and law.responsibilities(x).is_contiguous()


@pytest.mark.parametrize("count", [2, 7])
def test_no_point_of_a_fine_grid_is_higher_than_the_mode(count):
    logits, angles, logs = torch.randn(3, 300, count, dtype=torch.float64)
    law = Mixture(logits, on_circle(angles), (1 + logs).exp())
    grid = law.log_prob(on_circle(torch.linspace(0, 2 * math.pi, 1500).double())[:, None]).amax(0)
    assert (law.log_prob(law.mode) >= grid - 1e-12).all()
    assert (law.log_prob(law.loc.movedim(1, 0)).amax(0) < grid - 1e-3).sum() > 30


@pytest.mark.parametrize("dim", [3, 768])
@pytest.mark.parametrize("kappa", [10, 1e4, 1e10])
@pytest.mark.parametrize("separation", [0.5, 0.99, 1.01, 3])
def test_two_equal_components_split_at_two_spreads_apart(separation, kappa, dim):
    """At +-h on a great circle, the density there is exp(k cos h cos t) cosh(k sin h sin t)."""
    with mpmath.workdps(50):
        half = mpmath.acos(
            (mpmath.sqrt(separation**4 + 4 * mpmath.mpf(kappa) ** 2) - separation**2) / (2 * kappa)
        )
        slope = lambda t: mpmath.tanh(kappa * mpmath.sin(half) * mpmath.sin(t)) / mpmath.tan(t)
        root = lambda u: slope(u * half) * mpmath.tan(half) - 1
        peak = 0 if separation < 1 else half * mpmath.findroot(root, (0.01, 1.1), "anderson")
    plane = torch.linalg.qr(torch.randn(dim, 2).double())[0].T
    loc = on_circle(torch.tensor([half, -half], dtype=torch.float64)) @ plane
    cosine, sine = plane @ Mixture(torch.zeros(2), loc, kappa).mode
    error = abs(sine.abs().atan2(cosine) - float(peak)) * kappa**0.5
    assert error < 1e-9 + 1e-13 * kappa


def test_a_light_but_tight_component_holds_the_mode():
    logits, kappa = torch.tensor([0, -5, -math.inf]), torch.tensor([10.0, 1e12, 1e12])
    assert_close(Mixture(logits, torch.eye(3), kappa).mode, torch.eye(3)[1])


@pytest.mark.parametrize("dim", [3, 6])
def test_the_mode_has_two_derivatives(dim):
    logits, loc, _ = parameters(2, dim=dim)
    args = logits.requires_grad_(), (3 * loc[0] + 1).requires_grad_()
    function = lambda *args: Mixture.from_natural(*args).mode
    assert gradcheck(function, args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, args, fast_mode=True)
