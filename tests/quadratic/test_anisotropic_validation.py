"""What the Bingham, Kent and uniform-frame distributions refuse, and how bad rows stay apart."""

import math
import re

import pytest
import torch
from matrices import Frames, Rotations
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

EYE = torch.eye(3)
FOUR = EYE.expand(4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tv.Bingham([[1.0]]), "matrix must be a torch.Tensor"),
        (lambda: tv.Bingham(EYE.long()), "matrix must be float16"),
        (lambda: tv.Bingham(EYE[0]), r"matrix must have shape \(..., d, d\)"),
        (lambda: tv.Bingham(EYE[:2]), r"matrix must have shape \(..., d, d\)"),
        (lambda: tv.Bingham(EYE / 0), "matrix must be finite"),
        (lambda: tv.Bingham(EYE[0, 0].expand(4097, 4097)), "limit of 4096"),
        (lambda: tv.Bingham.fit(torch.eye(2, 4097)), "limit of 4096"),
        (lambda: tv.Bingham.fit(2 * EYE), "x must hold unit vectors"),
        (lambda: tv.Bingham.fit(EYE.expand(3, 3, 3), EYE[:, :2]), "x and weights do not match"),
        (lambda: tv.Bingham(EYE).log_prob(2 * EYE), "value must hold unit vectors"),
        (lambda: tv.Bingham(EYE).log_prob(EYE.to("meta")), "value is on device meta"),
        (lambda: kl_divergence(tv.Bingham(EYE), tv.Bingham(EYE[:2, :2])), "p has dimension 3"),
        (lambda: tv.Kent(torch.eye(4), 1, 1), r"frame must have shape \(..., 3, 3\)"),
        (lambda: tv.Kent(EYE[0], 1, 1), r"frame must have shape \(..., 3, 3\)"),
        (lambda: tv.Kent(2 * EYE, 1, 1), "frame must hold frames"),
        (lambda: tv.Kent(EYE, -1, 1), "concentration must lie in"),
        (lambda: tv.Kent(EYE, math.inf, 1), "concentration must be finite"),
        (lambda: tv.Kent(EYE, 1, math.nan), "ovalness must be finite"),
        (lambda: tv.Kent(EYE, 1, "1"), "ovalness must be a torch.Tensor or a number"),
        (lambda: tv.Kent(FOUR, torch.ones(3), 1), "do not broadcast"),
        (lambda: tv.Kent(FOUR, torch.ones(4, 1), 1, False), "concentration is a column"),
        (lambda: tv.Kent(FOUR, 1, torch.ones(4, 1), False), "is a column"),
        (lambda: tv.Kent(EYE, torch.ones(4, 1), torch.ones(4)), "is a column"),
        (lambda: tv.Kent.fit(torch.eye(4)), r"x must have shape \(n, ..., 3\)"),
        (lambda: tv.StiefelUniform(3, 4), "1 <= columns <= rows"),
        (lambda: tv.StiefelUniform(3.0, 2), "must be integers"),
        (lambda: tv.StiefelUniform(3, 2, dtype=torch.int32), "dtype must be float16"),
        (lambda: tv.StiefelUniform(3, 3).log_prob(2 * EYE), "value must hold frames"),
        (lambda: tv.StiefelUniform(3, 2).sample((), generator=0), "must be a torch.Generator"),
        (lambda: kl_divergence(Frames(EYE), tv.StiefelUniform(3, 2)), "p has matrices"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda size: tv.Bingham(size * torch.tensor([1, 0, -1.0]).double().diag()), 1e8),
        (lambda size: tv.Kent(EYE.double(), size, 0), 1e14),
        (lambda size: tv.Kent(EYE.double(), 1, -size), 1e14),
    ],
)
def test_the_limit_on_parameters(build, limit):
    law = build(limit)
    assert law.log_prob(law.sample((9,))).isfinite().all()
    for beyond in map(build, (2 * limit, 1e308)):
        for call in (beyond.entropy, beyond.sample):
            with pytest.raises(ValueError, match=re.escape(f"above the limit of {limit:.0e}")):
                call()


@pytest.mark.parametrize("law", [Frames, Rotations, tv.Bingham])
@pytest.mark.parametrize("scale", [1e-300, 1e307])
def test_a_mode_is_right_at_any_scale(law, scale):
    natural = torch.randn(3, 3, dtype=torch.float64)
    assert_close(law(scale * natural).mode, law(natural).mode)


def _kent(rows, validate_args):
    frame = EYE + 0.1 * rows.nan_to_num(1, 1, 1).tanh()
    return tv.Kent(frame * rows[..., :1, :1].sign(), rows[..., 1, 1].abs(), rows[..., 2, 2], False)


@pytest.mark.parametrize("law", [Frames, Rotations, tv.Bingham, _kent])
@pytest.mark.parametrize("padding", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("padded", ["parameter", "value"])
def test_a_row_that_the_loss_drops_adds_no_gradient(law, padding, padded):
    shared = torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)
    other = law(torch.randn(3, 3, dtype=torch.float64), False)
    x = other.sample((3,))

    def loss(is_padded):
        rows, value = shared + 0, x.clone()
        if is_padded and padded == "value":
            rows, value[1] = shared[0].expand(3, 3, 3), padding
        elif padded == "value":
            rows = shared[0].expand(3, 3, 3)
        elif is_padded:  # A sum, unlike an assignment, passes the bad row's gradient on.
            rows = rows + torch.stack([0 * rows[0], padding - rows[1], 0 * rows[0]]).detach()
        one = law(rows, False)
        parts = one.log_prob(value), one.entropy(), one.mean, one.mode
        parts += kl_divergence(one, other), kl_divergence(other, one)
        total = sum(part[::2].sum() for part in parts)
        if one.has_rsample:  # Its draws depend on the other rows, so only its finiteness counts.
            total = total + 1e-20 * one.rsample()[::2].sum()
        return torch.autograd.grad(total, shared)

    assert_close(loss(True), loss(False))


@pytest.mark.parametrize(
    "law",
    [
        tv.Bingham(FOUR[:2] * torch.tensor([1, math.inf])[:, None, None], False),
        tv.Kent(EYE, torch.tensor([1.0, -1.0]), 0.2, False),
        tv.Kent(EYE, 1.0, torch.tensor([1, math.nan]), False),
        tv.Kent(torch.stack([EYE, 0 * EYE]), 1.0, 0.2, False),
    ],
)
def test_without_validation_nan_stays_in_its_own_row(law):
    for part in (law.sample(), law.mean, law.mode, law.variance, law.log_prob(EYE[0])):
        assert part[0].isfinite().all() and part[1].isnan().all()
