"""Maximum likelihood for the Bingham and Kent distributions."""

import numpy as np
import pytest
import torch
import truth
from matrices import Frames, Rotations, rotation, symmetric
from scipy.optimize import minimize
from torch.distributions import kl_divergence
from torch.nn.functional import normalize
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.estimation.kent import FitKent

EYE = torch.eye(3, dtype=torch.float64)


@pytest.mark.parametrize(
    "values", [(2, 0), (0, 0, 0), (0, 0, -1e6), (0, -3, -50, -1e7), [-(i**2) for i in range(60)]]
)
def test_bingham_matches_the_scatter(values):
    true = tv.Bingham(symmetric(values))
    x = true.sample((2000,))
    fitted = tv.Bingham.fit(x)
    assert_close(fitted.covariance_matrix, x.T @ x / len(x), rtol=0, atol=1e-9)
    assert torch.linalg.eigvalsh(fitted.matrix)[-1].abs() < 1e-8
    assert 2 * len(x) * kl_divergence(true, fitted) < 0.7 * true.dim**2 + 20  # chi-squared


def test_kent_is_recovered_from_its_moments_at_every_scale():
    k = torch.tensor([0.01, 1, 30, 1e4, 1e7], dtype=torch.float64)[:, None]
    ovalness = k * torch.tensor([0, 0.1, 0.45, 0.4995, 0.5, 0.6, 5])
    true = tv.Kent(tv.StiefelUniform(3, 3, dtype=torch.float64).sample(ovalness.shape), k, ovalness)
    variances, axes = torch.linalg.eigh(true.covariance_matrix)
    frame, parameters = FitKent.apply(axes, true.mean, variances.diag_embed())
    assert_close(frame.det(), torch.ones_like(ovalness))
    assert ((parameters[..., 0] / k - 1).abs() < 1e-4).all()
    assert ((parameters[..., 1] - ovalness).abs() < 1e-4 * k).all()
    assert kl_divergence(true, tv.Kent(frame, *parameters.unbind(-1))).max() < 1e-6


def test_no_search_beats_kent_s_fit_of_data_that_are_not_kent():
    """Three or six points in a random ellipse often have several local maxima."""
    x = torch.randn(6, 12, 3, dtype=torch.float64) * 3 * torch.rand(12, 3) + torch.randn(12, 3)
    x, weights = normalize(x, dim=-1), torch.rand(6, 12, dtype=torch.float64)
    weights[3:, ::2] = 0
    fitted = tv.Kent.fit(x, weights)
    best = (weights * fitted.log_prob(x)).sum(0)

    def loss(vector):
        """Six starts for each set of points. They are independent, so one search serves all."""
        raw = torch.from_numpy(vector).view(6, 12, 5).requires_grad_()
        turn = torch.linalg.cross(EYE.expand(6, 12, 3, 3), raw[..., None, :3].expand(-1, -1, 3, -1))
        law = tv.Kent(turn.matrix_exp(), raw[..., 3].abs(), raw[..., 4])
        found[:] = (weights[:, None] * law.log_prob(x[:, None])).sum(0).detach()
        total = -(weights[:, None] * law.log_prob(x[:, None])).sum()
        return total.item(), torch.autograd.grad(total, raw)[0].flatten().numpy()

    found, start = (
        torch.zeros(6, 12, dtype=torch.float64),
        2 * np.random.default_rng(0).normal(size=360),
    )
    minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxfun": 80})
    assert (best >= found - 1e-9).all()
    assert (best - found.amax(0)).min() < 0.01  # The search does get somewhere.


@pytest.mark.parametrize("law", [tv.Bingham, tv.Kent])
def test_weights_batches_and_arrays(law):
    x, counts = tv.Kent(rotation(3), 8.0, 3.0).sample((30, 2)), torch.randint(4, (30, 2))
    alone = [law.fit(x[:, i].repeat_interleave(counts[:, i], 0)).log_prob(x[:, i]) for i in (0, 1)]
    assert_close(law.fit(x, 1e307 * counts.double()).log_prob(x), torch.stack(alone, -1))
    assert_close(law.fit(x.numpy(), counts[:, 0].tolist()).log_prob(x)[:, 0], alone[0])
    assert law.fit(x.bfloat16()).mean.dtype == torch.float32
    with pytest.raises(NotImplementedError, match="detach x"):
        law.fit(x.requires_grad_()).entropy().sum().backward()


@pytest.mark.parametrize(
    ("law", "distinct", "cause"),
    [
        (tv.Bingham, 2, "subspace"),
        (tv.Kent, 1, "three distinct points"),
        (tv.Kent, 2, "three distinct points"),
        (Frames, 1, "too few matrices"),
        (Rotations, 3, "too few matrices"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_degenerate_member_is_named(law, distinct, cause, dtype):
    is_matrix = law in (Frames, Rotations)
    x = Rotations(EYE).sample((12, 2, 3)) if is_matrix else truth.directions(12, 2, 3, 3)
    x[:, 1, 2] = x[torch.arange(12) % distinct, 1, 2]
    with pytest.raises(ValueError, match=rf"too little spread.*{cause}.*index \(1, 2\)"):
        law.fit(x.to(dtype))
