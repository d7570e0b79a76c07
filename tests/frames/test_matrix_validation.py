"""What the matrix laws refuse, and what they say."""

import math

import pytest
import torch
from matrices import Frames, Rotations, turned
from torch.distributions import kl_divergence, transform_to
from torch.testing import assert_close

EYE = torch.eye(3)
THREE = EYE.expand(3, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Frames([[1.0], [0.0]]), "natural must be a torch.Tensor"),
        (lambda: Frames(EYE.long()), "natural must be float16"),
        (lambda: Frames(EYE[0]), "natural must hold matrices"),
        (lambda: Frames(EYE[:2]), "1 <= p <= n"),
        (lambda: Frames(torch.eye(11)), "11 columns, above the limit of 10"),
        (lambda: Frames(EYE / 0), "natural must be finite"),
        (lambda: Rotations(EYE[:, :2]), "3 x 3"),
        (lambda: Frames(EYE).log_prob(2 * EYE), "value must hold frames"),
        (lambda: Rotations(EYE).log_prob(-EYE), "value must hold rotations"),
        (lambda: Frames(EYE).log_prob(EYE[:, :2]), r"value has matrices of shape \(3, 2\)"),
        (lambda: Frames(THREE).log_prob(THREE[:2]), "do not broadcast"),
        (lambda: kl_divergence(Frames(EYE), Frames(EYE[:, :2])), "p has matrices"),
        (lambda: Frames.fit(EYE), "x must stack"),
        (lambda: Frames.fit(THREE[:0]), "x must stack"),
        (lambda: Frames.fit(THREE * math.nan), "x must hold frames"),
        (lambda: Frames.fit(THREE), "too little spread"),
        (lambda: Rotations.fit(Rotations(EYE).sample((3,))), "too little spread"),
        (lambda: Frames.fit(THREE, -EYE[0]), "weights must not be negative"),
        (lambda: Frames.fit(THREE, 0 * EYE[0]), "weights are all zero"),
        (lambda: Frames.fit(THREE.expand(3, 3, 3, 3), EYE[:, :2]), "x and weights do not match"),
        (lambda: transform_to(Rotations.support)(torch.eye(4)), "cannot hold rotations"),
        (lambda: transform_to(Frames.support)(EYE[:2]), "cannot hold frames"),
        (lambda: transform_to(Frames.support)(EYE.long()), "cannot hold frames"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("law", [Frames, Rotations])
def test_the_limit_on_singular_values(law):
    assert law(turned(3, [1e8] * 3).float()).entropy().isfinite()
    for size in (1e8, 1e308):
        beyond = law(torch.full((3, 3), size, dtype=torch.float64))
        for call in (beyond.entropy, beyond.sample):
            with pytest.raises(ValueError, match=r"above the limit of 1e\+08"):
                call()


@pytest.mark.parametrize(("law", "size"), [(Frames, 3), (Frames, 6), (Rotations, 3)])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_without_validation_nan_stays_in_its_own_row(law, size, bad):
    natural = torch.randn(3, size, size)
    natural[1, 0, 0] = bad
    one = law(natural.requires_grad_(), validate_args=False)
    (gradient,) = torch.autograd.grad(one.entropy().sum(), natural)
    for part in (one.sample(), one.mean, one.mode, one.log_prob(torch.eye(size)), gradient):
        assert part[1].isnan().all() and part[::2].isfinite().all()
    assert_close(one.entropy()[::2], law(natural[::2]).entropy())


def test_fit_has_no_derivative():
    x = Rotations(EYE).sample((20,)).requires_grad_()
    with pytest.raises(NotImplementedError, match="detach x"):
        Rotations.fit(x).entropy().backward()


def test_frames_and_rotations_have_no_divergence():
    with pytest.raises(NotImplementedError):
        kl_divergence(Frames(EYE), Rotations(EYE))
