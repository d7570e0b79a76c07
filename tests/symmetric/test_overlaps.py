"""The closed forms between two distributions, against mpmath."""

import functools
import math

import mpmath as mp
import overlaps
import pytest
import torch
import truth
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.on_device

VMF = tv.VonMisesFisher
FUNCTIONS = {
    "log_expected_likelihood": tv.log_expected_likelihood,
    "bhattacharyya_distance": tv.bhattacharyya_distance,
    "log_mgf": lambda p, q: p.log_mgf(q.natural),
    "power_kl": kl_divergence,
}
OVERLAPS = list(FUNCTIONS)[:3]
CASES = [  # the two concentrations, and the angle
    (0, 0, 1),
    (0, 4, 1),
    (4, 0, 1),
    (1e-3, 2e-3, 2),
    (0.25, 0.5, 1e-3),
    (0.5, 1e8, 0.1),
    (1e8, 0.5, 0.1),
    (30, 70, 3),
    (40, 40, 0),
    (1e5, 1e5, 3e-3),
    (1e8, 3e8, 1e-4),
    (1e8, 2e8, 0),
    (2, 2, math.pi),
    (1e8, 1e8, math.pi),
    (1e8, 1e8, math.pi - 1e-4),
]


@pytest.fixture
def portable():
    with tv.use_backend("portable"):
        yield


def call(name, p_vector, p_k, q_vector, q_k, validate=None):
    """A vector without a concentration is natural."""
    kind = tv.PowerSpherical if name == "power_kl" else VMF
    p, q = (
        VMF.from_natural(v, validate) if k is None else kind.from_direction(v, k, validate)
        for v, k in ((p_vector, p_k), (q_vector, q_k))
    )
    return FUNCTIONS[name](p, q)


def case_tensors(dim, dtype):
    p_k, q_k, angles = zip(*CASES, strict=True)
    first, second = overlaps.pairs(dim, angles, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    return first, torch.tensor(p_k, dtype=wide), second, torch.tensor(q_k, dtype=wide)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dim", [2, 3, 64, 4096])
@pytest.mark.interpreted(dim=[64], dtype=["float64"])
def test_values(name, dim, dtype, backend):
    first, p_k, second, q_k = case_tensors(dim, dtype)
    if name == "log_mgf":
        second = (second * q_k[:, None].clamp(max=torch.finfo(dtype).max)).to(dtype)
        actual, q_k = VMF(first, p_k).log_mgf(second), second.double().norm(dim=-1)
        second = torch.where(q_k[:, None] == 0, first, second)
    else:
        actual = call(name, first, p_k, second, q_k)
    assert actual.dtype == p_k.dtype
    tolerance = 1e-11 if dtype == torch.float64 else 1e-6
    for row, case in enumerate(CASES):
        ks = mp.mpf(p_k[row].item()), mp.mpf(q_k[row].item())
        exact = getattr(overlaps, name)(dim, *ks, overlaps.exact_angle(first[row], second[row]))
        # As in the KL, the two normalisers are rounded to float64 before they cancel.
        floor = 1e-15 * float(min(sum(ks), dim * mp.log(2 + sum(ks)))) + 1e-25
        if name == "log_mgf":  # Its terms have either sign.
            floor += tolerance * min(case[1], 1)
        assert actual[row].item() == pytest.approx(float(exact), rel=tolerance, abs=floor), case


@functools.cache
def exact_slopes(name, dim):
    """In the two concentrations and in the angle, for each case."""
    function, rows = functools.partial(getattr(overlaps, name), dim), []
    for p_k, q_k, angle in CASES:
        point = mp.mpf(p_k), mp.mpf(q_k), mp.pi if angle == math.pi else mp.mpf(angle)
        orders = (1, 0, 0), (0, 1, 0), (0, 0, 1)
        rows.append([float(mp.diff(function, point, order, h=1e-22)) for order in orders])
    return torch.tensor(rows, dtype=torch.float64).T


@pytest.mark.parametrize("name", OVERLAPS)
@pytest.mark.parametrize("dim", [3, 512])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.interpreted(dim=[512], create_graph=[False])
def test_gradients_of_overlaps(name, dim, create_graph, backend):
    leaves = [
        torch.tensor(column, dtype=torch.float64, requires_grad=True)
        for column in zip(*CASES, strict=True)
    ]
    (p_k, q_k, angle), axes = leaves, torch.eye(2, dim, dtype=torch.float64)
    sine = angle.sin() - torch.where(angle == math.pi, angle.sin(), 0).detach()
    second = angle.cos()[:, None] * axes[0] + sine[:, None] * axes[1]
    result = call(name, axes[0], p_k, second, q_k)
    slopes = torch.autograd.grad(result.sum(), leaves, create_graph=create_graph)
    exact, rounding = exact_slopes(name, dim), 1e-16 * q_k * (name == "log_mgf")  # of its argument
    assert ((torch.stack(slopes) - exact).abs() <= 1e-9 * exact.abs() + 1e-15 + rounding).all()


@pytest.mark.parametrize("dim", [2, 5, 512])
def test_gradients_of_the_power_spherical_kl(dim, backend):
    axes = torch.eye(2, dim, dtype=torch.float64)
    for case in [(0, 4, 1), (0.25, 0.5, 1e-3), (1e5, 2e5, 3e-3), (1e8, 1e8, 3.13)]:
        point = torch.tensor(case, dtype=torch.float64, requires_grad=True)
        p_k, q_k, angle = point
        result = call("power_kl", axes[0], p_k, angle.cos() * axes[0] + angle.sin() * axes[1], q_k)
        exact = overlaps.power_kl_slopes(dim, *case)
        (slopes,) = torch.autograd.grad(result, point)
        assert slopes.tolist() == pytest.approx(exact, rel=1e-9, abs=1e-10)  # differences' noise


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "log_mgf"])
def test_float32_gradients_vanish_across_exact_antipodes(name, backend):
    first, second = (v.requires_grad_() for v in overlaps.pairs(8, [math.pi] * 2, torch.float32))
    result = call(name, first, 1e5, second, 1e5)
    for gradient in torch.autograd.grad(result.sum(), (first, second)):
        assert gradient.abs().max() < 1e-5  # Beside them it is 1e5.


@pytest.mark.parametrize(
    ("name", "naturals"),
    [
        ("log_expected_likelihood", (False, False)),
        ("log_expected_likelihood", (True, False)),
        ("bhattacharyya_distance", (True, True)),
        ("log_mgf", (False, True)),
        ("power_kl", (False, False)),
    ],
)
def test_two_derivatives_of_all_pairs(name, naturals, portable):
    """The pairs are equal, antipodal and apart, and natural parameters are zero and short too."""
    loc, k = truth.directions(2, 3), torch.tensor([6.0, 0.4, 2.0], dtype=torch.float64)
    leaves = []
    for natural, rows in zip(naturals, (loc[[0, 1, 1], None], loc[[0, 0, 1]]), strict=True):
        own = k.view(rows.shape[:-1]).clone()
        if rows.dim() == 2:
            rows[0] *= -1
        if natural:
            own[1 if rows.dim() == 2 else 2] = 0
        leaves += (rows * own[..., None], None) if natural else (rows, own)
    leaves = [leaf if leaf is None else leaf.requires_grad_() for leaf in leaves]
    function = functools.partial(call, name, validate=False)
    assert gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_masked_rows_give_zero_gradient(name, create_graph, backend):
    first, second, k = truth.directions(5, 1, 4), truth.directions(3, 4), torch.rand(5, 1) * 9
    first[0], first[1], k[2] = 0, math.nan, math.nan
    leaves = [first, k.double(), second, torch.tensor([0.5, 3.0, 20.0], dtype=torch.float64)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    result = call(name, *leaves, validate=False)
    assert result[:3].isnan().all()
    actual = torch.autograd.grad(result[3:].sum(), leaves, create_graph=create_graph)
    clean = call(name, first[3:], leaves[1][3:], *leaves[2:], validate=False)
    assert_close(actual, torch.autograd.grad(clean.sum(), leaves))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_all_pairs_equal_paired_rows_whatever_autocast_says(name, backend):
    first, p_k, second, q_k = case_tensors(16, torch.float32)
    with torch.autocast(first.device.type, torch.bfloat16):
        table = call(name, first[:, None], p_k[:, None], second, q_k)
    rows = first[:, None].expand(-1, len(CASES), -1)
    assert_close(table, call(name, rows, p_k[:, None], second[None], q_k), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", OVERLAPS)
def test_all_pairs_take_one_matrix_product(name):
    first, second, k = torch.randn(30, 1, 64), torch.randn(20, 64), 100 * torch.rand(20)
    with torch.profiler.profile() as profile:
        call(name, first, 5.0, second, k)
    assert sum(event.name in ("aten::mm", "aten::bmm") for event in profile.events()) == 1


@pytest.mark.parametrize("name", ["bhattacharyya_distance", "power_kl"])
@pytest.mark.parametrize("dim", [2, 768])
def test_a_distance_is_zero_to_itself_and_never_negative(name, dim, dtype, backend):
    loc, k = truth.directions(50, dim, dtype=dtype), torch.logspace(-8, 8, 50, dtype=torch.float64)
    k = k.to(torch.promote_types(dtype, torch.float32))
    assert not call(name, loc, k, loc, k).any()
    assert call(name, loc, k, loc, k.nextafter(2 * k)).min() >= 0


@pytest.mark.parametrize(("p_k", "q_k", "angle"), [(0.3, 2, 0.01), (7.5, 3, 2), (40, 50, 3.1)])
def test_the_power_spherical_integral_is_the_kl_on_a_circle(p_k, q_k, angle):
    def log_density(theta, k):
        constant = mp.log(2 * mp.beta(0.5, k + 0.5))
        return k * mp.log(mp.cos(theta / 2) ** 2) - constant

    def integrand(theta):
        own = log_density(theta, p_k)
        return mp.exp(own) * (own - log_density(theta - angle, q_k))

    with mp.workdps(20):
        exact = mp.quad(integrand, [-mp.pi, angle - mp.pi, 0, mp.pi])
    assert abs(overlaps.power_kl(2, *map(mp.mpf, (p_k, q_k, angle))) / exact - 1) < 1e-13


def test_the_power_spherical_kl_is_the_mean_log_ratio(portable):
    loc = overlaps.pairs(20, [1.0], torch.float64)
    p, q = tv.PowerSpherical(loc[0], 30.0), tv.PowerSpherical(loc[1], 12.0)
    x = p.sample((40_000,))
    ratios = p.log_prob(x) - q.log_prob(x)
    assert abs(ratios.mean() - kl_divergence(p, q)) < 4 * ratios.std() / 200 < 0.015 * ratios.mean()


def test_natural_is_concentration_times_direction(dtype, backend):
    loc = truth.directions(4, 5, dtype=dtype)
    k = torch.tensor([0, 1e-3, 7, 1e8], dtype=torch.promote_types(dtype, torch.float32))
    natural = VMF(loc, k.requires_grad_()).expand((2, 4)).natural
    exact = (k[:, None] * truth.normalized(loc)).to(k.dtype)
    assert_close(natural, exact.expand(2, 4, 5), rtol=4 * torch.finfo(k.dtype).eps, atol=0)
    assert_close(torch.autograd.grad(natural.sum(), k), torch.autograd.grad(2 * exact.sum(), k))
    zero = torch.zeros(5, dtype=dtype, requires_grad=True)
    assert torch.autograd.grad(VMF.from_natural(zero).natural.sum(), zero)[0].eq(1).all()


def test_mismatches_are_named():
    p = VMF(truth.directions(2, 3), 1.0)
    for function in (tv.log_expected_likelihood, tv.bhattacharyya_distance):
        for q, message in [
            (VMF(truth.directions(4), 1.0), "p has dimension 3, but q has dimension 4"),
            (p.to("meta"), "p is on device .*, but q is on meta"),
            (p[[0, 1, 0]], r"batch shapes \(2,\) and \(3,\) do not broadcast"),
            (tv.PowerSpherical(p.loc, 1.0), "q must be a VonMisesFisher, not PowerSpherical"),
        ]:
            with pytest.raises(ValueError, match=message):
                function(p, q)
    for v, message in [
        (torch.ones(4), "v has dimension 4, but the distribution has 3"),
        (torch.ones(3, device="meta"), "v is on device meta, but the distribution is on"),
        (torch.ones(3, 3), "v and the distribution do not match"),
        (torch.full((3,), math.inf), "v must be finite"),
        ([1.0, 0.0, 0.0], r"v must be a torch\.Tensor, not list"),
    ]:
        with pytest.raises(ValueError, match=message):
            p.log_mgf(v)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_under_vmap_and_the_compiler(name, portable):
    leaves = [tensor[:8].requires_grad_() for tensor in case_tensors(64, torch.float64)]
    function = functools.partial(call, name, validate=False)
    expected = function(*leaves)
    slopes = torch.autograd.grad(expected.sum(), leaves)
    assert_close(torch.vmap(torch.func.grad(function, (0, 1, 2, 3)))(*leaves), slopes)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")(*leaves)
    assert_close((compiled, torch.autograd.grad(compiled.sum(), leaves)), (expected, slopes))
