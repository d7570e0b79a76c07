"""Padding, low precision, huge values, and tensors that change under a law."""

import math

import mpmath as mp
import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.on_device]


def pole():
    return torch.tensor([0.0, 0.6, 0.8])


BUILDERS = {
    "vmf": lambda v, k: tv.VonMisesFisher.from_direction(v, k, False),
    "natural": lambda v, k: tv.VonMisesFisher.from_natural(v * k.detach()[..., None], False),
    "power": lambda v, k: tv.PowerSpherical.from_direction(v, k, False),
    "cauchy": lambda v, k: tv.SphericalCauchy.from_direction(v, k, False),
    "watson": lambda v, k: tv.Watson.from_direction(v, k, False),
}
USES = {
    "rsample": lambda law, x: law.rsample(),
    "log_prob": lambda law, x: law.log_prob(x),
    "pairwise": lambda law, x: law.log_prob(x[2:, None]).T,
    "entropy": lambda law, x: law.entropy(),
    "kl": lambda law, x: kl_divergence(law, tv.VonMisesFisher.from_direction(x, 3.0, False)),
    "kl_to_natural": lambda law, x: kl_divergence(law, tv.VonMisesFisher.from_natural(x, False)),
    "kl_to_itself": lambda law, x: kl_divergence(law, law[2]),
    "mean": lambda law, x: law.mean + law.mode + law.variance,
    "covariance": lambda law, x: law.covariance_matrix,
    "angle": lambda law, x: law.angle.cdf(1.0) + law.radial.icdf(0.3) + law.angle.log_prob(1.0),
    "angle_moments": lambda law, x: law.angle.entropy() + law.radial.mean + law.angle.variance,
}


@pytest.mark.parametrize("differentiate", ["autograd", "func"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.interpreted(
    name=["vmf", "natural"], use=["rsample", "log_prob"], differentiate=["autograd"]
)
def test_a_row_that_the_loss_drops_gives_zero(name, use, differentiate):
    def gradients(vector, k, x):
        def loss(vector, k, x):
            torch.manual_seed(1)
            return USES[use](BUILDERS[name](vector, k), x)[2:].sum()

        if differentiate == "func":
            return torch.func.grad(loss, (0, 1, 2))(vector, k, x)
        leaves = [t.clone().requires_grad_() for t in (vector, k, x)]
        total = loss(*leaves) + 0 * leaves[0][2:].sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    clean = (
        truth.directions(4, 3),
        torch.tensor([2.0, 0.5, 0.3, 7.0]).double(),
        truth.directions(4, 3),
    )
    for place, fills in enumerate([(0, math.nan), (-1, math.nan), (0, math.inf)]):
        if (name, place) == ("natural", 1) or (use, place) == ("rsample", 1):
            continue  # The builder spreads the NaN, or the rejection step takes other numbers.
        spoilt = [tensor.clone() for tensor in clean]
        spoilt[place][0], spoilt[place][1] = fills
        assert_close(gradients(*spoilt), gradients(*clean))
    shared = clean[1][3]
    padded = clean[0] * torch.tensor([0, 0, 1, 1])[:, None]
    if name != "natural":
        assert_close(gradients(padded, shared, clean[2]), gradients(clean[0], shared, clean[2]))


@pytest.mark.slow
def test_a_padded_row_under_the_compiler():
    def loss(vector, k, x):
        law = tv.VonMisesFisher.from_direction(vector, k)
        return (law.log_prob(x) + law.rsample()[:, 0])[1:].sum()

    torch.compiler.reset()
    args = torch.randn(3, 3), torch.tensor(2.0), truth.directions(3, 3, dtype=torch.float32)
    args[0][0] = args[2][0] = 0
    args = [arg.requires_grad_() for arg in args]
    grads = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*args), args)
    assert all(grad.isfinite().all() for grad in grads) and not grads[0][0].any()


@pytest.mark.parametrize(("dtype", "kappa"), [(torch.bfloat16, 1000.0), (torch.float32, 1e8)])
@pytest.mark.parametrize("law", [tv.VonMisesFisher, tv.PowerSpherical])
@pytest.mark.slow
def test_low_precision_concentrations_keep_their_gradient(law, dtype, kappa):
    loc = torch.eye(3)[0]
    x = truth.at_angle(loc, torch.tensor(kappa**-0.5)).float()
    for use in (
        lambda law: law.log_prob(x),
        lambda law: law.angle.icdf(0.5),
        lambda law: law.angle.log_prob(kappa**-0.5),
        lambda law: law.angle.entropy(),
        lambda law: kl_divergence(law, tv.VonMisesFisher(loc, 0.3 * kappa)),
    ):
        ks = [
            torch.tensor(kappa, dtype=kind, requires_grad=True) for kind in (dtype, torch.float64)
        ]
        low, exact = (torch.autograd.grad(use(law(loc, k)), k)[0].item() for k in ks)
        assert low == pytest.approx(exact, rel=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kappa", [1e20, 1e40, 1e100, 1e150])
@pytest.mark.parametrize("dim", [3, 10])
@pytest.mark.parametrize(("law", "rate"), [(tv.VonMisesFisher, 1), (tv.PowerSpherical, 0.5)])
@pytest.mark.slow
def test_gradients_far_past_the_range(law, rate, dim, kappa):
    """There 1 - cos(theta) is a Gamma variate of shape (d - 1) / 2 and of this rate times k."""
    loc, k = truth.directions(dim), torch.full((4000,), kappa, dtype=torch.float64)
    law(loc, k.requires_grad_()).rsample().backward(loc.expand(4000, dim))
    assert (k.grad * kappa * kappa).mean().item() == pytest.approx((dim - 1) / 2 / rate, rel=0.08)
    (slope,) = torch.autograd.grad(law(loc, k).entropy().sum(), k)
    assert (slope * kappa).mean().item() == pytest.approx((1 - dim) / 2)


@pytest.mark.parametrize("dim", [3, 20])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float64, 1e300),
        (torch.float64, 1e-300),
        (torch.float32, 1e37),
        (torch.float32, 1e-36),
    ],
)
@pytest.mark.interpreted(dim=[3])
def test_directions_of_any_length(dtype, size, dim):
    loc, x, k = truth.directions(5, dim, dtype=dtype), truth.directions(5, dim, dtype=dtype), 4.0
    size, results = 2.0 ** round(math.log2(size)), []
    for scale in (1.0, size):
        vector = (loc * scale).requires_grad_()
        law = tv.VonMisesFisher.from_direction(vector, k)
        torch.manual_seed(1)
        parts = law.rsample(), law.log_prob(x), law.log_prob(x[:, None]), law.mean, law.variance
        results.append([(p, scale * torch.autograd.grad(p.sin().sum(), vector)[0]) for p in parts])
        assert_close(law.loc, loc)
    assert_close(*results)


def test_a_natural_parameter_whose_square_overflows():
    natural = (1e160 * pole().double()).requires_grad_()
    law, mode = tv.VonMisesFisher.from_natural(natural), truth.normalized(pole())
    assert_close([law.rsample(), law.mean, law.mode], [mode] * 3)
    assert law.entropy().item() == pytest.approx(float(1 + mp.log(2 * mp.pi / 1e160)))
    assert law.concentration.item() == pytest.approx(1e160)


@pytest.mark.slow
def test_float16_subnormals_survive_flushing():
    loc = torch.tensor([3e-7, -4e-7, 0], dtype=torch.float16)
    law = tv.VonMisesFisher.from_direction(loc, torch.tensor(3e-5, dtype=torch.float16))
    expected = law.mode, law.log_prob_wrt_uniform(pole())
    torch.set_flush_denormal(True)
    try:
        assert_close((law.mode, law.log_prob_wrt_uniform(pole())), expected, rtol=0, atol=0)
    finally:
        torch.set_flush_denormal(False)
    assert_close(expected[0], truth.normalized(loc).half())


def gradients_of_a_step(loc, k):
    torch.manual_seed(1)
    law = tv.VonMisesFisher(loc, k)
    x = law.rsample()
    loss = (
        x[:, 0]
        + law.log_prob(pole())
        + law.entropy()
        + kl_divergence(law, tv.VonMisesFisher(pole(), 2))
    )
    return torch.autograd.grad(loss.sum(), (loc, k))


def test_saved_tensors_may_come_back_as_negative_views():
    args = (
        truth.directions(4, 3, dtype=torch.float32).requires_grad_(),
        torch.rand(4).requires_grad_(),
    )
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
        actual = gradients_of_a_step(*args)
    assert_close(actual, gradients_of_a_step(*args))


def test_a_sparse_cotangent():
    loc, rows = truth.directions(4, 3).requires_grad_(), torch.tensor([0, 2])
    x = tv.VonMisesFisher(loc, 3.0).rsample()
    lookups = (torch.nn.functional.embedding(rows, x, sparse=sparse) for sparse in (True, False))
    assert_close(*(torch.autograd.grad(y.sum(), loc, retain_graph=True) for y in lookups))


@pytest.mark.parametrize("use", ["rsample", "log_prob", "entropy", "mean", "kl"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda p: setattr(p, "data", p.data[:10].clone()),
        lambda p: p.untyped_storage().resize_(0),
    ],
    ids=["cut", "freed"],
)
@pytest.mark.parametrize("name", ["vmf", "natural"])
def test_parameters_that_lose_their_memory_raise(name, spoil, use):
    vector, k = torch.randn(1000, 3), torch.rand(1000)
    x = truth.directions(1000, 3, dtype=torch.float32)
    law = tv.VonMisesFisher.from_natural(vector) if name == "natural" else BUILDERS[name](vector, k)
    spoil(k if (name, use) == ("vmf", "entropy") else vector)
    with pytest.raises((RuntimeError, ValueError)):
        USES[use](law, x)


@pytest.mark.parametrize("rows", [2000, 200_000])
def test_the_gradient_of_many_rows_at_their_own_mean_keeps_its_digits(rows):
    """No pair is close, but the rows' sum is nearly parallel to the direction."""
    loc = truth.directions(2, 40, dtype=torch.float32)
    x, wide = tv.VonMisesFisher(loc[0], 30.0).sample((rows, 1)), loc.double().requires_grad_()
    tv.VonMisesFisher(loc.requires_grad_(), 30.0).log_prob(x).sum().backward()
    (30 * truth.normalized(x).sum((0, 1)) * truth.normalized(wide)).sum().backward()
    assert ((loc.grad - wide.grad).norm(dim=-1) < 1e-6 * wide.grad.norm(dim=-1)).all()


def test_long_rows_whose_squares_overflow():
    vector = torch.full((2049,), 1e160, dtype=torch.float64)
    assert tv.VonMisesFisher.from_natural(vector).concentration.item() == pytest.approx(
        1e160 * 2049**0.5
    )
    assert_close(tv.VonMisesFisher.from_direction(vector, 5.0).mode, vector / 1e160 / 2049**0.5)


def test_a_factor_and_a_length_that_are_far_apart():
    short = tv.VonMisesFisher.from_direction(torch.full((4,), 1e-14), 1e26)
    long = tv.VonMisesFisher.from_direction(torch.full((4,), 1e14), 1e-30)
    assert short.natural[0].item() == pytest.approx(5e25)
    assert long.mean[0].item() == pytest.approx(1e-30 / 8, abs=0, rel=1e-6)


def test_the_covariance_far_past_the_range():
    loc = truth.normalized(pole())
    covariance = tv.VonMisesFisher(loc, 1e110).covariance_matrix
    assert_close(1e110 * covariance, torch.eye(3) - loc[:, None] * loc)


def test_half_precision_takes_what_it_can_hold_and_refuses_the_rest():
    for length in (1e6, 1e-9):
        law = tv.VonMisesFisher.from_direction(length * pole(), 1e5).to(torch.float16)
        assert_close((law.loc, law.concentration.item()), (pole().half(), 1e5))
    mixture = tv.VonMisesFisherMixture(torch.tensor([1000.0, 1001]), torch.eye(2), 1.0)
    assert mixture.to(torch.bfloat16).probs[0].item() == pytest.approx(1 / (1 + math.e))
    for law in (tv.VonMisesFisher.from_natural(1e5 * pole()), tv.Bingham(1e5 * pole().diag())):
        with pytest.raises(ValueError, match=r"cast to torch\.float16 must be finite"):
            law.to(torch.float16)
