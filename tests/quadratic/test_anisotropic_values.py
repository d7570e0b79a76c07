"""The Bingham and Kent densities, moments and divergences, against tables and closed forms."""

import csv
import math
from pathlib import Path

import pytest
import torch
import truth
from laws import LAWS
from matrices import Rotations, rotation, symmetric, turned
from numpy.polynomial.legendre import leggauss
from scipy.spatial.transform import Rotation
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._quadratic.contour import resolvent_moments, tail_moments
from torch_vmf._quadratic.spectrum import eigh

EYE = torch.eye(3, dtype=torch.float64)


def table(*laws):
    with (Path(__file__).parents[1] / "reference" / "anisotropic.csv").open() as file:
        for line, row in enumerate(csv.DictReader(file), 2):
            if row["law"] in laws:
                yield pytest.param(row, id=f"{row['law']} {row['dim']} line {line}")


def groups(cell):
    """The values and counts of a cell such as "1.0 0.0*9"."""
    pairs = [f"{word}*1".split("*")[:2] for word in cell.split()]
    values = torch.tensor([float(value) for value, _ in pairs], dtype=torch.float64)
    return values, torch.tensor([int(count) for _, count in pairs])


def vector(cell):
    return torch.repeat_interleave(*groups(cell))


@pytest.mark.parametrize("row", [*table("Bingham", "Watson")])
def test_the_contour_with_repeated_eigenvalues(row, backend):
    values = vector(row["eigenvalues"])
    log, first, _ = resolvent_moments(values.max() - values)
    assert (values.max() + log).item() == pytest.approx(float(row["log_partition"]), 1e-12, 1e-13)
    assert_close(first / first.sum(), vector(row["squares"]), rtol=1e-12, atol=0)


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("row", [*table("Bingham", "Kent", "Watson")])
def test_reference_table(row, is_rotated):
    values, b, mean, squares = (vector(row[key]) for key in ("eigenvalues", "b", "mean", "squares"))
    dim, log = len(b), float(row["log_partition"])
    frame = rotation(dim) if is_rotated else torch.eye(dim, dtype=torch.float64)
    if row["law"] == "Kent":
        law = tv.Kent(frame, b[0], values[1])
    elif row["law"] == "Watson":
        law = tv.Watson(frame[:, 0], values[0])
    else:
        law = tv.Bingham(frame * values @ frame.T)
    rounding = 1e-15 * (b.abs().max() + values.abs().max()).item()  # of the exponent
    close = lambda actual, expected: assert_close(
        actual, expected, rtol=1e-10, atol=1e-13 + rounding
    )
    close(law.log_prob_wrt_uniform(frame[:, 0]), b[0] + values[0] - log)
    close(law.log_partition.item(), log)
    assert_close(law.mean @ frame, mean, rtol=1e-10, atol=1e-15)
    scatter = frame.T @ (law.covariance_matrix + law.mean[:, None] * law.mean) @ frame
    assert_close(scatter, squares.diag(), rtol=1e-10, atol=1e-14 + is_rotated * rounding / 10)
    if dim < 1000:
        uniform = tv.SphericalUniform(dim, dtype=torch.float64)
        close(kl_divergence(law, uniform), b @ mean + values @ squares - log)
        close(law.entropy(), uniform.entropy() - (b @ mean + values @ squares - log))
        close(kl_divergence(uniform, law), log - values.mean())


def test_a_nearly_uniform_normaliser_keeps_its_digits():
    law = tv.Bingham(torch.tensor([1e-6, 0, -2e-6], dtype=torch.float64).diag())
    assert law.log_prob_wrt_uniform(EYE[1]).item() == pytest.approx(3.3333302222225043e-7, 1e-12)


@pytest.mark.parametrize("k", [0, 1e-3, 1, 30, 1e4, 1e8])
def test_kent_without_ovalness_is_von_mises_fisher(k):
    frames = torch.stack([rotation(3), rotation(3)])
    x = tv.VonMisesFisher(frames[0, :, 0], k).sample((5,))

    def parts(p, q):
        return p.log_prob(x), p.entropy(), p.mean, p.mode, p.log_partition, kl_divergence(p, q)

    kent = tv.Kent(frames[0], k, 0), tv.Kent(frames[1], 2.0, 0)
    fisher = tv.VonMisesFisher(frames[0, :, 0], k), tv.VonMisesFisher(frames[1, :, 0], 2.0)
    assert_close(parts(*kent), parts(*fisher), rtol=1e-12, atol=1e-13 + 1e-15 * k)
    along_axis = tv.Kent(EYE, k, 0).variance, tv.VonMisesFisher(EYE[0], k).variance
    assert_close(*along_axis, rtol=1e-9, atol=0)  # The first is 1 / k^2.


def test_kent_without_concentration_is_bingham():
    frame, x = rotation(3), truth.directions(5, 3)
    kent = tv.Kent(frame, 0, -7.0)
    bingham = tv.Bingham(7 * (frame[:, 2:] @ frame[:, 2:].T - frame[:, 1:2] @ frame[:, 1:2].T))
    assert_close(*[(one.log_prob(x), one.covariance_matrix) for one in (kent, bingham)])


def test_a_rotation_s_quaternion_is_bingham():
    """With signed singular values s, B is diagonal, with entries such as s1 - s2 - s3."""
    s, q = torch.tensor([5.0, 3.0, -1.0], dtype=torch.float64), truth.directions(6, 4)
    bingham = tv.Bingham(torch.cat([2 * s - s.sum(), s.sum()[None]]).diag())
    x = torch.from_numpy(Rotation.from_quat(q).as_matrix())
    assert_close(Rotations(s.diag()).log_prob_wrt_uniform(x), bingham.log_prob_wrt_uniform(q))


def test_conversions_take_hamilton_s_quaternions_with_w_first():
    q, matrix = truth.directions(6, 4), torch.randn(6, 4, 4, dtype=torch.float64)
    x = torch.from_numpy(Rotation.from_quat(q.roll(-1, -1)).as_matrix())
    bingham = tv.Bingham(matrix).expand((2, 6))
    rotations = Rotations.from_bingham(bingham)
    for same in (bingham, rotations.to_bingham()):
        assert_close(rotations.log_prob_wrt_uniform(x), same.log_prob_wrt_uniform(q))
    assert_close(rotations.log_partition, rotations.to_bingham().log_partition)
    for bad, message in [(matrix, "must be a Bingham"), (tv.Bingham(EYE), "dimension 4")]:
        with pytest.raises(ValueError, match=message):
            Rotations.from_bingham(bad)


@pytest.mark.parametrize("dim", [3, 6])
def test_watson_has_the_divergences_of_its_bingham_matrix(dim):
    k = EYE.new_tensor([[-300], [-1], [0], [2], [1e4]]).requires_grad_()
    vector, matrix = (torch.randn(2, *[dim] * n).double().requires_grad_() for n in (1, 2))
    watson, other = tv.Watson.from_direction(vector[:, None, None], k), tv.Bingham(matrix)
    same = tv.Bingham(k[..., None, None] * watson.loc[..., None] * watson.loc[..., None, :])

    def parts(law):
        for value in (kl_divergence(law, other), kl_divergence(other, law), law.log_partition):
            leaves = k, vector, matrix
            options = {"retain_graph": True, "materialize_grads": True}
            yield value, torch.autograd.grad(value.sum(), leaves, **options)

    assert_close([*parts(watson)], [*parts(same)], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["Bingham", "Kent"])
def test_divergences_and_modes_against_quadrature(name):
    if name == "Kent":
        ovalness = torch.tensor([1.0, 4.0, -3.0], dtype=torch.float64)
        p, q = tv.Kent(rotation(3), 4.0, ovalness), tv.Kent(-rotation(3), 2.0, -1.5)
    else:
        p, q = (tv.Bingham(2 * torch.randn(*n, 3, 3, dtype=torch.float64)) for n in ((3,), ()))
    x, areas = sphere_rule(60)
    log_p, log_q = p.log_prob(x[:, None]), q.log_prob(x[:, None])
    assert_close(areas @ log_p.exp(), torch.ones(3, dtype=torch.float64), rtol=1e-12, atol=0)
    assert_close(kl_divergence(p, q), areas @ (log_p.exp() * (log_p - log_q)), rtol=1e-11, atol=0)
    excess = p.log_prob(p.mode) - log_p.amax(0)
    assert ((excess >= 0) & (excess < 0.01)).all()


def sphere_rule(count):
    """Gauss-Legendre nodes in the height, and equal steps in the longitude."""
    heights, weights = map(torch.from_numpy, leggauss(count))
    angles = torch.arange(2 * count, dtype=torch.float64) * math.pi / count
    t, angle = torch.cartesian_prod(heights, angles).T
    x = torch.stack([t, (1 - t * t).sqrt() * angle.cos(), (1 - t * t).sqrt() * angle.sin()], -1)
    return x, weights.repeat_interleave(2 * count) * math.pi / count


@pytest.mark.parametrize("values", [(0, 0, 0), (2, 2, 2), (3, 3, -1), (4, 0, 0, 0), (1, 1, -5, -5)])
def test_bingham_derivatives_at_ties(values):
    matrix = symmetric(values).requires_grad_()
    other = tv.Bingham(torch.randn_like(matrix))
    x = other.sample()

    def parts(matrix):
        law = tv.Bingham(matrix)
        divergences = kl_divergence(law, other), kl_divergence(other, law)
        total = law.log_prob(x) + 2 * law.entropy() + 3 * divergences[0] + 5 * divergences[1]
        return (total, law.mode) if values[0] > values[1] else total

    assert gradcheck(parts, matrix, eps=1e-5, atol=1e-7, rtol=1e-7, fast_mode=True)
    assert gradgradcheck(parts, matrix, eps=1e-5, atol=1e-7, rtol=1e-7, fast_mode=True)


@pytest.mark.parametrize(("k", "ovalness"), [(0, 0), (0, 3), (3, 0), (4, 2)])
def test_kent_derivatives_at_zero_and_where_the_mode_splits(k, ovalness):
    frame, other = rotation(3), tv.Kent(rotation(3), 2.0, 1.5)
    x, step = other.sample(), 1e-5

    def parts(pair):
        """A negative concentration is the same as the opposite mean direction."""
        sign = -1 if pair[0] < 0 else 1
        law = tv.Kent(sign * frame, sign * pair[0], pair[1])
        divergences = kl_divergence(law, other), kl_divergence(other, law)
        return torch.stack([law.log_prob(x), law.entropy(), *divergences])

    pair, shifts = EYE.new_tensor([k, ovalness]), step * EYE[:2, :2]
    differences = torch.stack([parts(pair + s) - parts(pair - s) for s in shifts], -1) / (2 * step)
    assert_close(torch.autograd.functional.jacobian(parts, pair), differences, rtol=0, atol=1e-8)


def test_tight_entropies_have_the_gaussian_s_gradient():
    matrix = torch.tensor([0, -1e6, -4e7], dtype=torch.float64).diag().requires_grad_()
    tv.Bingham(matrix).entropy().backward()
    expected = EYE.new_tensor([-5e-7 - 1.25e-8, 5e-7, 1.25e-8])
    assert_close(matrix.grad.diagonal(), expected, rtol=1e-5, atol=0)

    k, ovalness = (EYE.new_tensor(value).requires_grad_() for value in (1e7, 2e6))
    tv.Kent(EYE, k, ovalness).entropy().backward()
    expected = -k / (k**2 - 4 * ovalness**2), 4 * ovalness / (k**2 - 4 * ovalness**2)
    assert_close((k.grad, ovalness.grad), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda s: tv.Bingham(s * EYE[0].diag().to(s.dtype)),
        lambda s: tv.Kent(EYE.to(s.dtype), s, 0.0),
        lambda s: Rotations(s * EYE.to(s.dtype)),
        lambda s: tv.MatrixVonMisesFisher(s * EYE[:, :2].to(s.dtype)),
    ],
    ids=["bingham", "kent", "rotations", "frames"],
)
@pytest.mark.parametrize(("low", "size"), [(torch.bfloat16, 1024.0), (torch.float32, 2.0**26)])
def test_a_low_precision_parameter_keeps_its_gradient(build, low, size):
    """At the mode the log-density grows as half the dimension times the log of the scale."""
    scale = torch.tensor(size, dtype=low, requires_grad=True)
    law = build(scale)
    half_dim = 1.5 if len(law.event_shape) == 2 else 1.0
    for value in (law.log_prob(law.mode.detach()), -law.entropy()):
        (gradient,) = torch.autograd.grad(value, scale, retain_graph=True)
        assert size * gradient.item() == pytest.approx(half_dim, rel=0.01)


def test_large_batches_are_cut_into_chunks(monkeypatch):
    natural = torch.stack([turned(3, [s, 2, 1]) for s in range(3, 9)]).view(2, 3, 3, 3)

    def parts():
        torch.manual_seed(0)
        laws = tv.Bingham(natural.requires_grad_()), tv.Kent(EYE, natural[..., 0, 0] ** 2, 1.0)
        values = [law.entropy().sum() for law in laws]
        return values, torch.autograd.grad(sum(values), natural)

    expected = parts()
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 16 * 520)
    assert_close(parts(), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dim", [2, 3, 4, 7, 16])
def test_the_kernels_agree_with_plain_torch(dim):
    """37 rows fill two groups of lanes and part of a third."""
    scales = torch.logspace(-9, 7, 37, dtype=torch.float64)[:, None]
    values = scales * torch.randn(37, dim).round(decimals=1)  # Rounding makes ties.
    values[0] = 0
    matrices = torch.stack([symmetric(row) for row in values])
    matrices = (matrices + matrices.mT) / 2
    depths = values.sort().values - values.amin(-1, True)
    x = 10 ** (6 * torch.rand(37, dtype=torch.float64) - 4)

    def results():
        found, axes = eigh(matrices)
        assert_close(axes.mT @ axes, torch.eye(dim).double().expand_as(axes), rtol=0, atol=1e-14)
        rebuilt = axes * (found / scales)[:, None] @ axes.mT
        tails = tail_moments(depths, x)
        relative = tails / tails.abs().amax(-1, keepdim=True)
        return (
            found / scales,
            rebuilt,
            relative,
            *resolvent_moments(depths),
        )

    with tv.use_backend("portable"):
        expected = results()
    assert_close(results(), expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ["bingham", "kent", "rotations", "frames"])
def test_an_exported_program_has_the_same_gradients(name):
    entry = LAWS[name]
    x = entry.space.points(*entry.space.event_shape(3))

    class Step(torch.nn.Module):
        def forward(self, vector, scalar):
            law = entry.build(vector, scalar)
            drawn = law.rsample() if law.has_rsample else law.mean
            return (law.log_prob(x) + 2 * law.entropy()).sum() + drawn.square().cumsum(-1).sum()

    args = torch.randn(2, *x.shape).double().requires_grad_(), EYE[0, :2].clone().requires_grad_()
    gradients = []
    for step in (Step(), torch.export.export(Step(), tuple(a.detach() for a in args)).module()):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(step(*args), args))
    assert_close(*gradients)


@pytest.mark.parametrize("name", ["bingham", "kent", "rotations", "frames"])
def test_a_device_without_float64(name, monkeypatch):
    entry = LAWS[name]
    args = (
        torch.randn(5, *entry.space.event_shape(3)).requires_grad_(),
        torch.randn(5).requires_grad_(),
    )

    def results():
        torch.manual_seed(0)
        law = entry.build(*args)
        x = law.rsample() if law.has_rsample else law.mode
        total = (law.log_prob(x.flip(0)) + 2 * law.entropy()).sum()
        return total, torch.autograd.grad(total, args)

    with tv.use_backend("portable"):
        expected = results()
        monkeypatch.setattr("torch_vmf._tensors.precision._DEVICES_WITHOUT_FLOAT64", ("cpu",))
        assert_close(results(), expected, rtol=1e-4, atol=1e-4)
