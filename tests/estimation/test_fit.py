"""`VonMisesFisher.fit`, and the checks of data that every estimate shares."""

import functools
import math

import numpy as np
import pytest
import torch
import truth
from torch import distributed as dist
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import normalize
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf.estimation import data, resultant
from torch_vmf.estimation.ranks import Ranks

fit = tv.VonMisesFisher.fit
ESTIMATES = {
    "fit": lambda x, weights=None: fit(x, weights).concentration,
    "summarize": lambda x, weights=None: tv.summarize(x, weights).cone(),
    "mixture": lambda x, weights=None: (
        tv.VonMisesFisherMixture.fit(x, 1, weights=weights).concentration
    ),
}
each_estimate = pytest.mark.parametrize("estimate", ESTIMATES.values(), ids=ESTIMATES)


def sample(*shape, dim=3, kappa=5.0):
    return tv.VonMisesFisher(truth.directions(dim), kappa).sample(shape)


def parameters(law):
    return law.loc, law.concentration


@pytest.mark.parametrize("kappa", [1e-6, 0.1, 30, 1e4, 1e12])
@pytest.mark.parametrize("dim", [2, 3, 67, 768, 4096])
def test_the_estimate_solves_the_likelihood_equation(dim, kappa, backend):
    ratio = truth.ratio_derivatives(dim, kappa)[0]
    x = torch.zeros(2, dim, dtype=torch.float64)
    x[:, 0], x[0, 1] = float(ratio), math.sqrt(1 - ratio**2)
    x[1, 1] = -x[0, 1]
    law = fit(x)
    assert law.concentration.item() == pytest.approx(kappa, rel=1e-11, abs=0)
    assert law.loc[0] == 1


@pytest.mark.parametrize("points", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 3, 16, 128, 768, 4096])
def test_simulated_parameters_are_recovered(dim, points):
    for kappa in [0.1, 1, 10, 1e2, 1e3, 1e5, 1e7]:
        ratio, slope, _ = map(float, truth.ratio_derivatives(dim, kappa))
        count = max(math.ceil(100 / ratio**2), 200, 20_000 // dim)
        if count * dim > 2e7:
            continue
        loc = truth.directions(dim, dtype=points)
        law = fit(tv.VonMisesFisher(loc, kappa).sample((count,)))
        # Four standard errors, and twice the bias of the length, which is that of its square.
        across = (dim - 1) * ratio / kappa / count
        bound = 4 / math.sqrt(count * slope) + across / (ratio * slope)
        assert abs(law.concentration - kappa) < bound
        assert truth.angle_between(law.loc, loc) < math.sqrt(across) / ratio * (1 + 4 / dim**0.5)


@pytest.mark.parametrize(("dim", "kappa"), [(3, 30.0), (3, 1e6), (16, 50.0), (384, 200.0)])
def test_the_correction_removes_most_of_the_bias(dim, kappa):
    x = sample(5, 2000, dim=dim, kappa=kappa)
    plain, corrected = (fit(x, bias_corrected=b).concentration / kappa - 1 for b in (False, True))
    assert plain.mean() > 0.25
    assert corrected.mean().abs() < 0.04
    assert corrected.square().mean() < 0.6 * plain.square().mean()


def test_a_mean_of_zero_gives_the_uniform_law():
    x = truth.directions(50, 7)
    for corrected in (False, True):
        law = fit(torch.cat([x, -x]), bias_corrected=corrected)
        assert law.concentration == 0 and law.loc.norm() == 1
    assert (
        fit(torch.eye(3)[:2] * torch.tensor([[1.0], [-1]]), bias_corrected=True).concentration
        < 1e-7
    )


def test_weights_count_as_repeats_at_any_scale():
    x, counts = sample(30), torch.randint(4, (30,))
    expected = parameters(fit(x.repeat_interleave(counts, 0)))
    for weights in (counts, counts.tolist(), counts.double() * 1e-300, counts.double() * 1e300):
        assert_close(parameters(fit(x, weights)), expected)


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(
    ("points", "weights"), [((2, 4), (2, 4)), ((2, 4), ()), ((), (2, 4)), ((2, 1), (4,))]
)
def test_batches_broadcast_and_chunks_change_nothing(points, weights, corrected, monkeypatch):
    x, w = sample(20, *points), torch.rand(20, *weights)
    full_x = x.movedim(0, -2).expand(2, 4, 20, 3).flatten(0, 1)
    full_w = w.movedim(0, -1).expand(2, 4, 20).flatten(0, 1)
    each = [fit(*one, bias_corrected=corrected) for one in zip(full_x, full_w, strict=True)]
    for module in (data, resultant):
        monkeypatch.setattr(module, "chunk_rows", lambda *_: 7)
    law = fit(x, w, bias_corrected=corrected)
    assert law.batch_shape == (2, 4)
    assert_close(law.loc.flatten(0, 1), torch.stack([one.loc for one in each]))
    assert_close(law.concentration.flatten(), torch.stack([one.concentration for one in each]))


def test_many_rows_of_any_dtype_lose_no_precision(dtype):
    x = sample(1000, kappa=300.0).to(dtype)
    law, exact = fit(x.repeat(500, 1)), fit(truth.normalized(x))
    wide = torch.promote_types(dtype, torch.float32)
    assert_close(parameters(law), [part.to(wide) for part in parameters(exact)])


@pytest.mark.parametrize("dim", [2, 8, 9, 50])
def test_strided_rows_and_weights_over_several_pieces(dim, backend):
    x = torch.nn.functional.pad(sample(9001, dim=dim), (0, 3))[::2, :dim]
    weights = torch.rand(len(x), dtype=torch.float64)
    mean = weights @ x / weights.sum()
    law = fit(x * (1 + 0.01 * torch.rand_like(x[:, :1])), weights), fit(x, weights)
    assert_close([one.mean for one in law], [mean] * 2, rtol=1e-12, atol=1e-14)


def test_derivatives_in_points_and_weights():
    args = sample(6).requires_grad_(), (1 + torch.rand(6, 2).double()).requires_grad_()
    for corrected in (False, True):
        function = lambda *args, b=corrected: parameters(fit(*args, bias_corrected=b))
        assert gradcheck(function, args, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(function, args, fast_mode=True)


@each_estimate
@pytest.mark.filterwarnings("error")
def test_arrays_in_any_layout_are_accepted_and_left_alone(estimate, tmp_path):
    x, weights = sample(20), torch.rand(20).double()
    array, expected, before = x.numpy(), estimate(x, weights), (x.clone(), weights.clone())
    np.save(tmp_path / "x.npy", array)
    for form in (
        array,
        array.tolist(),
        array.astype(">f8"),
        array.astype(np.longdouble),
        np.asfortranarray(array),
        array[::-1].copy()[::-1],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
    ):
        assert_close(estimate(form, weights.numpy()), expected)
    assert_close((x, weights), before, rtol=0, atol=0)


POINTS = normalize(torch.tensor([[1.0, 2, 3], [2, 1, 3], [3, 1, 2]]), dim=-1)


@each_estimate
@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        (POINTS[:0], None, "no rows"),
        ([], None, "no rows"),
        (POINTS[0], None, "one point a row"),
        (torch.ones(5, 1), None, "at least 2"),
        (POINTS.index_fill(0, torch.tensor(1), math.nan), None, "row 1 holds NaN"),
        (POINTS.index_fill(0, torch.tensor(2), math.inf), None, "row 2 holds NaN or infinity"),
        (POINTS.index_fill(0, torch.tensor(2), 0), None, "unit vectors"),
        (2 * POINTS, None, r"length of 2 .*normalize\(x"),
        (POINTS.cfloat(), None, "complex"),
        ([["a", "b"]], None, "real numbers"),
        (np.ma.masked_greater(POINTS.numpy(), 0.7), None, "masked"),
        (POINTS, [1, -1, 1], "negative"),
        (POINTS, [0, 0, 0], "all zero"),
        (POINTS, [1, math.nan, 1], "weights must be finite"),
        (POINTS, [1, 1], "each of the 3 rows"),
    ],
)
def test_bad_data_is_named(estimate, x, weights, message):
    with pytest.raises(ValueError, match=message):
        estimate(x, weights)


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        (POINTS[:1], None, "one point.*no finite"),
        (POINTS[:1].repeat(1000, 1), None, "identical.*no finite"),
        (POINTS[:1].repeat(7, 1).bfloat16(), torch.arange(7), "identical.*no finite"),
        (normalize(POINTS[:1] * torch.linspace(0.1, 1, 9)[:, None]), None, "identical.*no finite"),
        (POINTS, [0, 1, 0], "one point.*no finite"),
    ],
)
def test_one_point_has_a_direction_but_no_concentration(x, weights, message):
    for name in ("fit", "mixture"):
        with pytest.raises(ValueError, match=message):
            ESTIMATES[name](x, weights)
    summary, single = tv.summarize(x, weights), message.startswith("one point")
    assert_close(summary.mean_direction, normalize(x[len(x) // 2].float(), dim=0))
    assert summary.mean_resultant_length == 1
    assert summary.standard_error == (math.inf if single else 0)
    assert summary.cone() == summary.cone(asymptotic=True) == (math.pi if single else 0)


def test_a_bad_member_of_a_batch_is_named():
    x = sample(5, 3)
    x[:, 2] = x[0, 2]
    with pytest.raises(ValueError, match=r"identical.*index \(2,\)"):
        fit(x)
    with pytest.raises(ValueError, match="x and weights do not match"):
        fit(x, torch.ones(5, 2))


@each_estimate
def test_a_column_of_weights_is_a_batch_of_one(estimate):
    x, weights = sample(5), torch.rand(5, 1)
    if estimate is ESTIMATES["mixture"]:
        with pytest.raises(ValueError, match=r"\(n, d\) and \(n,\)"):
            estimate(x, weights)
    else:
        assert_close(estimate(x, weights), estimate(x, weights[:, 0])[None])


def weighted_fits():
    """Each kind of fit, and a function that draws points for it."""
    frames = tv.MatrixFisherSO3(3 * torch.eye(3).double())
    return {
        "VonMisesFisher": (fit, sample),
        "Watson": (tv.Watson.fit, sample),
        "Watson of few points": (
            functools.partial(tv.Watson.fit, shape="bipolar"),
            lambda *shape: sample(*shape, dim=16),
        ),
        "Bingham": (tv.Bingham.fit, sample),
        "Kent": (tv.Kent.fit, sample),
        "MatrixFisherSO3": (tv.MatrixFisherSO3.fit, lambda *shape: frames.sample(shape)),
        "MatrixVonMisesFisher": (
            tv.MatrixVonMisesFisher.fit,
            lambda *shape: frames.sample(shape)[..., :2],
        ),
    }.items()


each_fit = pytest.mark.parametrize(
    ("estimate", "draw"), [pytest.param(*pair, id=name) for name, pair in weighted_fits()]
)


@each_fit
@pytest.mark.parametrize(("points", "weights"), [((), (3,)), ((3, 3), (3,)), ((3,), (2, 1))])
def test_every_fit_broadcasts_its_weights(estimate, draw, points, weights):
    x, counts = draw(12, *points), torch.randint(1, 4, (12, *weights))
    law = estimate(x, counts)
    assert law.batch_shape == torch.broadcast_shapes(points, weights)
    # The member at (..., -1, 0), whose weights tell the two last axes apart.
    member = lambda rank: (-1, 0)[2 - rank :]
    own = x[:, *member(len(points))]
    repeats = counts[:, *member(len(weights))]
    alone = estimate(own.repeat_interleave(repeats, 0))
    found = law.log_prob(own[0])[member(len(law.batch_shape))]
    assert_close(found, alone.log_prob(own[0]), rtol=1e-6, atol=1e-6)


@each_fit
def test_every_fit_refuses_the_same_weights(estimate, draw):
    x, column = draw(10, 4), torch.rand(10, 4, 1)
    with pytest.raises(ValueError, match=r"weights.squeeze\(-1\)"):
        estimate(x, column)
    with pytest.raises(ValueError, match="x and weights do not match"):
        estimate(x, torch.ones(10, 3))


def test_a_column_of_weights_pairs_with_a_batch_only_on_request():
    x, weights = sample(10, 4), torch.rand(10, 4, 1)
    with pytest.raises(ValueError, match=r"weights.squeeze\(-1\)"):
        tv.summarize(x, weights)
    assert fit(x[:, None], weights).batch_shape == (4, 4)


@pytest.mark.parametrize(
    ("config", "device"), [("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")]
)
def test_sums_go_to_a_device_that_the_group_serves(config, device, monkeypatch):
    """As a plain `init_process_group()` leaves a group on a GPU machine, with meta for the GPU."""

    def all_reduce(tensor, group):
        raise InterruptedError(tensor.device)

    monkeypatch.setattr(dist, "get_backend", lambda group: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(InterruptedError, match=device):
        Ranks(dist.ProcessGroup(dist.HashStore(), 0, 1)).sum(torch.ones(2))
