"""The tiny training step that a device's kernels must get right before they are trusted."""

import torch
from torch import Tensor
from torch.testing import assert_close

from .._backends.choice import use_backend
from .._tensors.geometry import row_dot, unit
from .normalizer import Term
from .sample import Rsample, SampleBackward

_ROWS, _DIM = 64, 16


def compare_with_portable(device: torch.device) -> None:
    """Raise unless the chosen back end agrees. The seed is fixed, so no random state changes."""
    numbers = torch.arange(_ROWS * _DIM, dtype=torch.float32, device="cpu").view(_ROWS, _DIM)
    loc, grad, k = numbers.square().cos(), numbers.sin(), numbers[:, 0] / 8
    seed = torch.ones((), dtype=torch.int64, device=device)
    x, t = Rsample(loc.to(device), k.to(device), seed, None, "vmf", False).forward()
    given = [tensor.cpu() for tensor in (grad, x, loc, k, t)]
    found = [result.cpu() for result in _rest_of_step(*(tensor.to(device) for tensor in given))]
    with use_backend("portable"):
        assert_close(found, _rest_of_step(*given), rtol=1e-3, atol=1e-4)

    # Back ends draw different points. These must lie at their angles, whose mean is known.
    x, odds, (mean, variance) = given[1], given[4].square(), found[2:]
    cosine = row_dot(x, unit(loc))[:, 0].float()
    assert_close([x.norm(dim=-1), cosine], [1 + 0 * odds, 2 / (1 + odds) - 1], rtol=0, atol=1e-4)
    score = ((cosine - mean) / variance.sqrt()).mean() * _ROWS**0.5
    assert_close(score, 0 * score, rtol=0, atol=5, msg="the angles have the wrong mean")


def _rest_of_step(grad: Tensor, x: Tensor, loc: Tensor, k: Tensor, t: Tensor) -> list[Tensor]:
    gradients = SampleBackward(grad, x, loc, k, t, "vmf", True, False, False).forward()
    return [*gradients, *Term(k, "vmf", float(_DIM), "a", k.dtype).forward()]
