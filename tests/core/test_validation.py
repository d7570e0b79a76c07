"""Bad input gets a ValueError that names the argument and the cause."""

import math

import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.nn.functional import normalize
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf import SphericalUniform, VonMisesFisher

LOC = torch.tensor([0.6, 0.0, 0.8])
ROWS = LOC.expand(4, 3)
HUGE = torch.full((4,), 1e308, dtype=torch.float64)
LAW = VonMisesFisher(ROWS, 2.0)

BAD_VALUES = [
    (lambda **kw: VonMisesFisher(2 * LOC, 1.0, **kw), "loc must hold unit vectors.*length of 2"),
    (lambda **kw: VonMisesFisher(0 * LOC.bfloat16(), 1.0, **kw), "loc .*length of 0"),
    (lambda **kw: VonMisesFisher(LOC * math.nan, 1.0, **kw), "loc .*length of nan"),
    (lambda **kw: VonMisesFisher(2 * LOC, torch.ones(0), **kw), "loc must hold unit vectors"),
    (lambda **kw: VonMisesFisher(LOC, -1.0, **kw), "concentration .*negative.* has -1"),
    (lambda **kw: VonMisesFisher(LOC, math.inf, **kw), "concentration must be finite.* has inf"),
    (lambda **kw: VonMisesFisher(LOC, torch.tensor([1, math.nan]), **kw), r"nan at index \(1,\)"),
    (lambda **kw: VonMisesFisher.from_direction(0 * LOC, 1.0, **kw), "direction .*not zero.* of 0"),
    (lambda **kw: VonMisesFisher.from_direction(LOC / 0, 1.0, **kw), "direction must hold finite"),
    (lambda **kw: VonMisesFisher.from_direction(LOC, -1.0, **kw), "concentration .*negative"),
    (lambda **kw: VonMisesFisher.from_natural(HUGE, **kw), "natural must have a finite length"),
    (lambda **kw: VonMisesFisher.from_natural(torch.full((3,), 3e38), **kw), "length in .*float32"),
    (lambda **kw: VonMisesFisher.from_natural(LOC / 0, **kw), "natural must be finite"),
    (lambda **kw: VonMisesFisher(LOC, 1.0, **kw).log_prob(1.1 * LOC), "value must hold unit"),
    (lambda **kw: SphericalUniform(3, **kw).log_prob(0 * LOC), "value must hold unit"),
]

BAD_STRUCTURE = [
    (lambda: VonMisesFisher(ROWS, torch.ones(4, 1)), r"squeeze\(-1\).*loc\[None\]"),
    (lambda: VonMisesFisher(ROWS[None], torch.ones(1, 4, 1)), "is a column"),
    (lambda: VonMisesFisher(ROWS.expand(4, 4, 3), torch.ones(1, 4, 1)), "is a column"),
    (lambda: VonMisesFisher(ROWS.expand(4, 4, 3), torch.ones(4, 4, 1)), "is a column"),
    (lambda: VonMisesFisher(ROWS.expand(2, 4, 3), torch.ones(2, 4, 1)), "is a column"),
    (lambda: VonMisesFisher(ROWS[:, None], torch.ones(4, 1, 1)), "is a column"),
    (lambda: tv.PowerSpherical.from_direction(ROWS, torch.ones(5, 4, 1)), "is a column"),
    (lambda: tv.Saw(ROWS, torch.ones(4, 1), torch.clone), "is a column"),
    (lambda: VonMisesFisher(torch.ones(1), 1.0), "loc must have a last dimension of at least 2"),
    (lambda: VonMisesFisher(torch.ones(()), 1.0), "loc must have a last dimension"),
    (lambda: VonMisesFisher([1.0, 0.0], 1.0), "loc must be a torch.Tensor"),
    (lambda: VonMisesFisher(torch.tensor([1, 0]), 1.0), "loc must be float.*int64"),
    (lambda: VonMisesFisher(LOC, "1"), "concentration must be a torch.Tensor or a number"),
    (lambda: VonMisesFisher(LOC, torch.tensor(1j)), "concentration must be float"),
    (lambda: VonMisesFisher(ROWS, torch.ones(5)), r"loc and concentration.*\(4,\) and \(5,\)"),
    (lambda: VonMisesFisher(LOC, torch.ones(2, device="meta")), "concentration is on device meta"),
    (lambda: VonMisesFisher.from_natural(torch.ones(4, 1)), "natural must have a last dimension"),
    (lambda: LAW.log_prob(torch.tensor([1.0, 0.0])), "value has dimension 2, but .* 3"),
    (lambda: LAW.log_prob(LOC.expand(5, 3)), "value and the distribution.*do not broadcast"),
    (lambda: LAW.log_prob(LOC.to("meta")), "value is on device meta"),
    (lambda: LAW.log_prob(LOC.to_sparse()), "value must be dense"),
    (lambda: LAW.sample((-1,)), "sample_shape"),
    (lambda: LAW.rsample(5), r"sample_shape must be a tuple, such as \(5,\)"),
    (lambda: kl_divergence(LAW, SphericalUniform(4)), "p has dimension 3, but q has dimension 4"),
    (lambda: kl_divergence(LAW, VonMisesFisher(LOC.to("meta"), 1.0)), "p is on device cpu"),
    (lambda: SphericalUniform(1), "dim must be an integer of at least 2"),
    (lambda: SphericalUniform(2.5), "dim must be an integer"),
    (lambda: SphericalUniform(3, dtype=torch.int64), "dtype must be float"),
    (lambda: SphericalUniform(3, device="meta").sample(generator=torch.Generator()), "generator"),
    (lambda: tv.special.bessel_ratio(1, 2.0), "dim must be an integer of at least 2"),
    (lambda: tv.special.log_bessel_i(-1, 2.0), "order must be .*not negative"),
    (lambda: tv.use_backend("cuda").__enter__(), "name must be one of"),
]


@pytest.mark.parametrize(("call", "message"), BAD_VALUES)
def test_bad_values_are_refused_only_with_validation(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    call(validate_args=False)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize(("call", "message"), BAD_STRUCTURE)
def test_bad_types_shapes_and_devices_are_always_refused(call, message, validate, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validate)
    with pytest.raises(ValueError, match=message):
        call()


def test_values_are_checked_under_vmap():
    with pytest.raises(ValueError, match="loc must hold unit vectors"):
        torch.vmap(lambda loc: VonMisesFisher(loc, 1.0).mean)(2 * ROWS)


def test_both_cures_for_a_column_work():
    column = torch.ones(4, 1)
    assert VonMisesFisher(ROWS, column.squeeze(-1)).batch_shape == (4,)
    assert VonMisesFisher(ROWS[None], column).batch_shape == (4, 4)
    assert VonMisesFisher(ROWS[:1], column[:1]).batch_shape == (1, 1)


@pytest.mark.parametrize("dim", [2, 3, 166, 4096, 10**6])
def test_rounded_directions_are_accepted_and_zero_is_not(dim, dtype):
    count = max(2, 10**5 // dim)
    for loc in (
        truth.directions(count, dim, dtype=dtype),
        normalize(torch.randn(count, dim).to(dtype), dim=-1),
        torch.full((dim,), dim**-0.5, dtype=dtype),
    ):
        for upcast in (loc, loc.float(), loc.double()):
            assert VonMisesFisher(upcast, 1.0).log_prob(upcast).isfinite().all()
    assert not tv.constraints.sphere.check(torch.zeros(dim, dtype=dtype))


def test_directions_are_renormalised(backend):
    loc, x = truth.directions(2, 5)
    exact, rough = VonMisesFisher(loc, 1e4), VonMisesFisher(1.005 * loc, 1e4)
    assert_close(rough.log_prob(0.995 * x), exact.log_prob(x))
    assert_close(rough.mean, exact.mean)
    assert_close(*(law.sample(generator=torch.manual_seed(1)) for law in (rough, exact)))


@pytest.mark.parametrize(
    "build",
    [
        lambda frame, k: tv.VonMisesFisher(frame, k),
        lambda frame, k: tv.PowerSpherical.from_direction(frame, k),
        lambda frame, k: tv.Watson(frame, k),
        lambda frame, k: tv.Saw(frame, k, torch.asinh),
        lambda frame, k: tv.VonMisesFisherMixture(frame[0], frame, k),
        lambda frame, k: tv.Kent(frame, k, 1.0),
        lambda frame, k: tv.Kent(frame, 1.0, k),
    ],
)
def test_a_cpu_scalar_may_stand_beside_any_device(build):
    frame, k = torch.eye(3, device="meta"), torch.tensor(2.0, requires_grad=True)
    law = build(frame, k)
    score = law.log_prob(law.sample())
    assert score.is_meta and score.requires_grad
    assert build(frame, torch.tensor(2)).mean.is_meta
    with pytest.raises(ValueError, match="is on device cpu"):
        build(frame, k[None])


def test_an_angle_takes_a_cpu_scalar_on_any_device():
    assert tv.SphericalUniform(3, device="meta").angle.cdf(torch.tensor(1.0)).is_meta


def test_an_image_with_its_channels_first_is_told_to_move_them():
    out = torch.randn(2, 4, 5, 6)
    with pytest.raises(ValueError, match=r"vector axis of direction.*direction.movedim\(1, -1\)"):
        tv.VonMisesFisher.from_direction(out[:, :3], out[:, 3].exp())
    with pytest.raises(ValueError, match=r"dimension 6.*value.movedim\(1, -1\)"):
        tv.VonMisesFisher.from_direction(out[:, :3].movedim(1, -1), 10.0).log_prob(out[:, :3])
