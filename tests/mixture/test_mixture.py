"""The mixture as a distribution."""

import math

import pytest
import torch
import truth
from scipy import stats
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf import VonMisesFisherMixture as Mixture


def parameters(*batch, dim=3):
    scalars = torch.randn(2, *batch, 4, dtype=torch.float64)
    return scalars[0], truth.directions(*batch, 4, dim), 5 * scalars[1].exp()


@pytest.mark.parametrize("dim", [2, 3, 768])
def test_densities_responsibilities_and_bic(dim, backend):
    logits, loc, kappa = parameters(dim=dim)
    law, x = Mixture(logits, loc, kappa), truth.directions(9, dim)
    partitions = kappa.new_tensor([float(truth.log_partition(dim, k)) for k in kappa.tolist()])
    joint = logits.log_softmax(0) + kappa * (x @ loc.T) - partitions
    density = joint.logsumexp(-1)
    assert_close(law.log_prob_wrt_uniform(x), density)
    assert_close(law.log_prob(x), density - float(truth.log_area(dim)))
    assert_close(law.responsibilities(x.numpy()), joint.softmax(-1))
    assert_close(law.bic(x), (4 * (dim + 1) - 1) * math.log(9) - 2 * density.sum())


def test_a_shared_concentration_counts_once():
    (logits, loc, _), x = parameters(), truth.directions(9, 3)
    apart = Mixture(logits, loc, torch.full((4,), 2.0)).bic(x)
    for shared in (2.0, torch.tensor(2.0), torch.tensor([2.0])):
        assert_close(Mixture(logits, loc, shared).bic(x), apart - 3 * math.log(9))


def test_a_batch_is_its_members():
    batch, x = parameters(2), truth.directions(9, 3)
    law, members = Mixture(*batch), [Mixture(*one) for one in zip(*batch, strict=True)]
    assert_close(law.bic(x), torch.stack([one.bic(x) for one in members]))
    shares = torch.stack([one.responsibilities(x) for one in members], 1)
    assert_close(law.responsibilities(x[:, None]), shares)


def test_samples_follow_the_density(backend):
    logits = torch.tensor([[0.0, 1, -math.inf, -1], [2, 0, 0, -math.inf]]).double()
    loc, kappa = torch.eye(4).double(), torch.tensor([200.0, 400, 800, 1600]).double()
    x = Mixture(logits, loc, kappa).sample((20_000,))
    cosines, chosen = x.max(-1)
    for member, probs in enumerate(logits.softmax(-1)):
        counts = chosen[:, member].bincount(minlength=4)
        assert not counts[probs == 0].any()
        assert stats.chisquare(counts[probs > 0], 20_000 * probs[probs > 0]).pvalue > 1e-3
    for index, k in enumerate(kappa.tolist()):
        angles = cosines[chosen == index].acos()
        test = lambda k, angles=angles: stats.kstest(angles, lambda a: truth.angle_cdf(4, k, a))
        assert test(k).pvalue > 1e-3 > test(1.2 * k).pvalue


def test_moments_match_samples():
    law = Mixture(*parameters())
    x = law.sample((100_000,))
    expected = x.mean(0), x.var(0), x.T.cov()
    assert_close((law.mean, law.variance, law.covariance_matrix), expected, rtol=0, atol=0.008)


def test_a_component_without_weight_leaves_gradients_finite():
    args = parameters()
    args[0][1] = -math.inf
    density = Mixture(*(arg.requires_grad_() for arg in args)).log_prob(truth.directions(5, 3))
    assert all(g.isfinite().all() for g in torch.autograd.grad(density.sum(), args))


@pytest.mark.parametrize(
    ("logits", "loc", "kappa", "message"),
    [
        ([0.0] * 3, torch.eye(3), 1.0, "logits must be a torch.Tensor"),
        (torch.zeros(2), torch.eye(3), 1.0, r"\(..., K\) and \(..., K, d\)"),
        (torch.zeros(0), torch.eye(3)[:0], 1.0, "K >= 1"),
        (torch.zeros(1), torch.eye(3)[:1], torch.ones(2), "concentration has 2 components"),
        (torch.zeros(2, 3), torch.eye(3).expand(4, 3, 3), 1.0, "logits and loc do not match"),
        (torch.tensor([0, math.nan, 0]), torch.eye(3), 1.0, "logits"),
        (torch.full((3,), -math.inf), torch.eye(3), 1.0, "logits"),
        (torch.zeros(3), torch.ones(3, 3), 1.0, "unit vectors"),
        (torch.zeros(3), torch.eye(3), -1.0, "negative"),
    ],
)
def test_bad_parameters_are_named(logits, loc, kappa, message):
    with pytest.raises(ValueError, match=message):
        Mixture(logits, loc, kappa)


@pytest.mark.parametrize("method", ["log_prob", "responsibilities", "bic"])
def test_bad_points_are_named(method):
    score = getattr(Mixture(*parameters(2)), method)
    for x, message in [
        (torch.eye(4), "dimension 4"),
        (torch.ones(2, 3), "unit vectors"),
        (truth.directions(5, 3, 3), "do not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            score(x)


def test_weights_count_as_repeats_in_the_bic():
    law, x, counts = Mixture(*parameters(2)), truth.directions(9, 3), torch.arange(9) % 4
    assert_close(law.bic(x, counts), law.bic(x.repeat_interleave(counts, 0)))
    for weights, message in [(0 * counts, "all zero"), (counts[:, None], r"shape \(n,\)")]:
        with pytest.raises(ValueError, match=message):
            law.bic(x, weights)


PARTS = {
    "log_prob": Mixture.log_prob,
    "responsibilities": lambda law, x: law.responsibilities(x)[..., 0],
    "mean": lambda law, x: law.mean,
    "variance": lambda law, x: law.variance,
    "covariance": lambda law, x: law.covariance_matrix,
    "mode": lambda law, x: law.mode,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("spoilt", ["logits", "loc", "concentration", "x"])
def test_a_dropped_row_of_padding_changes_no_gradient(spoilt, part):
    """One argument has a batch, whose last row is bad. The others are shared."""
    index = ["logits", "loc", "concentration", "x"].index(spoilt)
    args = [*parameters(), truth.directions(3)]
    args[index] = torch.stack([args[index], args[index] * (0 if index % 2 else math.nan)])
    args = [arg.requires_grad_() for arg in args]

    def gradients(batch):
        *given, x = (*args[:index], batch, *args[index + 1 :])
        result = PARTS[part](Mixture(*given, validate_args=False).expand(batch.shape[:1]), x)
        return torch.autograd.grad(result[0].sum(), args, materialize_grads=True)

    assert_close(gradients(args[index]), gradients(args[index][:1]))


@pytest.mark.parametrize("part", PARTS)
def test_low_precision_parameters_have_their_gradients_rounded_once(part, monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4 * 100)
    args, x = [arg.bfloat16() for arg in parameters()], truth.directions(500, 3).float()
    grads = []
    for dtype in (torch.bfloat16, torch.float32):
        given = [arg.detach().to(dtype).requires_grad_() for arg in args]
        grads.append(torch.autograd.grad(PARTS[part](Mixture(*given), x).sum(), given))
    assert_close(grads[0], [grad.bfloat16() for grad in grads[1]], rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (4,)])
def test_a_column_of_concentrations_is_refused(batch, validate):
    logits, loc, kappa = parameters(*batch)
    with pytest.raises(ValueError, match="column"):
        Mixture(logits, loc, kappa[..., None], validate)
    assert Mixture(logits, loc, kappa[..., :1], validate).batch_shape == batch


def test_tight_components_keep_their_variance():
    loc = truth.directions(3)
    law, one = Mixture(torch.zeros(2), loc.expand(2, 3), 1e15), tv.VonMisesFisher(loc, 1e15)
    assert_close(law.covariance_matrix, one.covariance_matrix, rtol=1e-9, atol=0)


def test_members_that_share_their_directions_do_not_copy_them(monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4 * 10_000)
    members, count, dim = 100, 200, 16
    logits, kappa = torch.randn(2, members, count, dtype=torch.float64)
    law = Mixture(logits, truth.directions(count, dim), kappa.exp())
    with torch.profiler.profile(profile_memory=True) as profile:
        moments = law.mean, law.variance, law.covariance_matrix, law.sample()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest < 8 * members * count * dim
    weights, parts = law.probs[..., None], law.components
    second = (weights * (parts.variance + parts.mean**2)).sum(1)
    assert_close(
        (moments[0], moments[1] + moments[0] ** 2), ((weights * parts.mean).sum(1), second)
    )
