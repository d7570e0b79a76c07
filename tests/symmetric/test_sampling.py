"""Samples against their exact law. Each check is also shown to catch a planted error."""

import math

import pytest
import torch
import truth
from checks import (
    LEVEL,
    SIGMAS,
    assert_angles,
    assert_law,
    assert_tangents,
    assert_uniform,
    assert_unit,
)

import torch_vmf as tv
from torch_vmf._symmetric import angle as portable

pytestmark = pytest.mark.on_device


def test_the_exact_cdf_matches_the_reference_table():
    for row in truth.ANGLE:
        cdf = truth.angle_cdf(int(row["dim"]), row["kappa"], row["angle"])
        assert cdf == pytest.approx(row["cdf"], abs=1e-6)


@pytest.mark.parametrize("dim", truth.DIMS)
@pytest.mark.interpreted(dim=[2, 64], dtype=["float32"])
@pytest.mark.interpreted(dim=[3], dtype=["float64", "float16"])
@pytest.mark.interpreted(dim=[5], dtype=["bfloat16"])
@pytest.mark.slow
def test_a_different_direction_and_concentration_in_every_row(dim, dtype, backend):
    kappas = [*truth.KAPPAS, 1e12, 0.4 * dim]
    count = max(8, min(4000, 2**17 // dim))
    loc = truth.awkward_directions(count * len(kappas), dim).view(count, -1, dim).to(dtype)
    kappa = torch.tensor(kappas, dtype=torch.promote_types(dtype, torch.float32))
    x = tv.VonMisesFisher(loc, kappa).sample()
    assert x.dtype == dtype
    assert_law(x, loc, kappas)


@pytest.mark.parametrize("dim", [2, 3, 4, 33])
def test_one_shared_direction(dim, dtype, backend):
    for loc in truth.awkward_directions(6, dim).to(dtype):
        assert_law(tv.VonMisesFisher(loc, 4.0).sample((20000, 1)), loc, [4.0])


@pytest.mark.parametrize(("dim", "kappa"), [(2, 1.0), (2, 1e3), (3, 2.0), (5, 20.0)])
def test_a_million_angles(dim, kappa, backend):
    loc = truth.directions(dim, dtype=torch.float32)
    assert_angles(tv.VonMisesFisher(loc, kappa).sample((10**6, 1)), loc, [kappa])


def test_a_million_dimensions(dtype, backend):
    loc = torch.full((10**6,), 1e-3, dtype=dtype)
    x = tv.VonMisesFisher(loc, 1e6).sample((3,))
    assert_unit(x)
    quantile = truth.angle_cdf(10**6, 1e6, truth.angle_between(x, loc).cpu().numpy())
    assert (abs(quantile - 0.5) < 0.5 - LEVEL).all()


@pytest.mark.parametrize("dim", [2, 3, 20])
@pytest.mark.interpreted(dim=[3], dtype=["float32"])
def test_uniform_and_natural_laws(dim, dtype, backend):
    loc, zeros = truth.directions(dim), torch.zeros(dim, dtype=dtype)
    for law in (tv.SphericalUniform(dim, dtype=dtype), tv.VonMisesFisher.from_natural(zeros)):
        assert_law(law.sample((20000, 1)), loc, [0.0])
    natural = (3 * loc).to(dtype).requires_grad_()
    x = tv.VonMisesFisher.from_natural(natural).rsample((20000, 1)).detach()
    assert_law(x, natural.detach(), [natural.double().norm().item()])


@pytest.mark.parametrize("dim", [2, 9])
def test_the_rejection_step_of_devices_that_cannot_be_read(dim, monkeypatch):
    monkeypatch.setattr(portable, "_can_retry", lambda k: False)
    kappa = torch.full((50000,), 30.0, dtype=torch.float64)
    tangent = portable.draw_half_tangents(kappa, "vmf", dim, None)
    quantile = truth.angle_cdf(dim, 30.0, 2 * tangent.atan().cpu().numpy())
    assert_uniform(quantile, quantile)


def assert_independent(first, second):
    for power in (1, 2):
        correlation = (
            torch.stack([first.flatten(), second.flatten()]).double().pow(power).corrcoef()[0, 1]
        )
        assert abs(correlation) < SIGMAS / first.numel() ** 0.5


@pytest.mark.interpreted
def test_rows_and_calls_are_independent(backend):
    law = tv.SphericalUniform(6)
    x = law.sample((100000,))
    assert_independent(x, law.sample((100000,)))
    for lag in (1, 2, 128, 256, 341, 512):
        assert_independent(x[lag:], x[:-lag])
    assert len(x.unique(dim=0)) == len(x)


def test_the_checks_catch_planted_errors():
    loc = truth.directions(8)
    x = tv.VonMisesFisher(loc, 20.0).sample((20000, 1))
    tangent = x - (x @ loc)[..., None] * loc
    stretched = tangent * torch.tensor([1.1] + [1.0] * 7)
    stretched = truth.normalized(stretched - (stretched @ loc)[..., None] * loc)
    for check in (
        lambda: assert_angles(x, loc, [21.0]),
        lambda: assert_tangents(x - tangent + stretched * tangent.norm(dim=-1, keepdim=True), loc),
        lambda: assert_law(x * (1 + 1e-13), loc, [20.0]),
        lambda: assert_independent(tangent[1:], tangent[1:].roll(5, 0) + 0.03 * tangent[1:]),
    ):
        with pytest.raises(AssertionError):
            check()


@pytest.mark.parametrize("shapes", [((3, 1, 5), (4, 1)), ((2, 1), (3, 1, 700)), ((), (7,))])
@pytest.mark.interpreted(shapes=[((3, 1, 5), (4, 1))])
def test_each_sample_follows_its_own_broadcast_parameters(shapes, backend):
    loc = truth.directions(*shapes[0], 200)
    kappa = 10.0 ** torch.randint(4, 12, shapes[1]).double()
    angle = truth.angle_between(tv.VonMisesFisher(loc, kappa).sample((2,)), loc)
    assert ((angle * (kappa / 199).sqrt() - 1).abs() < 0.3).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(dtype, backend):
    loc, kappa = truth.directions(300, 50, dtype=dtype), torch.rand(300) * 100
    draws = []
    for vector in (loc, loc.float()):
        torch.manual_seed(1)
        draws.append(tv.VonMisesFisher(vector, kappa).sample((10,)).to(dtype))
    assert (draws[0] != draws[1]).float().mean() < 1e-3  # Sums in another order can flip a tie.


@pytest.mark.parametrize("dim", [2, 3, 40])
@pytest.mark.interpreted(dim=[3], dtype=["float32"])
def test_bad_parameters_spoil_only_their_own_row_without_validation(dim, dtype, backend):
    loc = truth.directions(7, dim, dtype=dtype)
    loc[0, -1], loc[1], loc[2, 0] = math.nan, 0, math.inf
    kappa = torch.tensor([1, 1, 1, math.nan, -1, math.inf, 1], requires_grad=True)
    law = tv.VonMisesFisher(loc.requires_grad_(), kappa, validate_args=False)
    x = truth.directions(3, 1, dim, dtype=dtype)
    (law.rsample().float().sum() + law.log_prob(x[0]).sum()).backward()
    for result in (law.sample(), law.log_prob(x).T, loc.grad, kappa.grad):
        assert result[:6].isnan().all()
        assert result[6].isfinite().all()
