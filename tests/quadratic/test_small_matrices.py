"""The formulas of rotations and of Bingham up to four dimensions, on every back end."""

import csv
import math
from pathlib import Path

import mpmath
import pytest
import torch
from matrices import Rotations, symmetric, turned
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._exponential import Cumulants, SmallCumulants
from torch_vmf._quadratic import bingham_sample, jacobi, small

pytestmark = pytest.mark.on_device
CASES = pytest.mark.parametrize("case", ["rotations", "axes 2", "axes 3", "axes 4"])


def parameters(case):
    """The family, and 37 matrices from zero to 1e7. Every other one has ties."""
    family, size = f"{case} 3".split()[:2]
    scales = torch.logspace(-9, 7, 37, dtype=torch.float64)[:, None]
    values = torch.randn(37, int(size)).clamp(-3, 3)
    values[::2], values[0] = values[::2].sign(), 0
    build = symmetric if family == "axes" else lambda row: turned(3, row)
    with torch.device("cpu"):
        matrices = torch.stack([build(row) for row in (scales * values).cpu()])
    return family, matrices.to(scales.device), 1 + scales[:, 0]


def assert_rows_close(actual, expected, tolerance):
    errors = (actual - expected).reshape(len(actual), -1).abs().amax(-1)
    assert (errors <= tolerance).all(), (errors / tolerance).max()


def largest(matrices):
    return matrices.abs().amax((-2, -1))


@pytest.mark.interpreted
def test_the_table_of_rotations(backend):
    with (Path(__file__).parents[1] / "reference" / "rotation.csv").open() as file:
        rows = [[[*map(float, cell.split())] for cell in row] for row in [*csv.reader(file)][1:]]
    _, values, log, means = (torch.tensor(c, dtype=torch.float64) for c in zip(*rows, strict=True))
    law = Rotations(values.diag_embed())
    assert_close(law.log_partition, log[:, 0], rtol=1e-12, atol=1e-14)
    assert_close(law.mean, means.diag_embed(), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.interpreted(size=[3])
def test_one_eigenvalue_gives_kummer_s_function(size, backend):
    """On both sides of where the series, the circle and Talbot's contour meet."""
    sizes = 1e-8, 1e-3, 4.99e-3, 5.01e-3, 0.05, 0.499, 0.501, 3, 30, 1e3, 1e8
    ks = [sign * k for sign in (1, -1) for k in sizes]
    matrix = torch.zeros(len(ks), size, size, dtype=torch.float64)
    matrix[:, 0, 0] = matrix.new_tensor(ks)
    with mpmath.workdps(40):
        logs = [mpmath.log(mpmath.hyp1f1(0.5, size / 2, k)) for k in ks]
        ratios = [mpmath.hyp1f1(1.5, size / 2 + 1, k) / mpmath.hyp1f1(0.5, size / 2, k) for k in ks]
    law = tv.Bingham(matrix)
    for actual, exact in [(law.log_partition, logs), (size * law.variance[:, 0], ratios)]:
        assert_close(actual, matrix.new_tensor([*map(float, exact)]), rtol=1e-12, atol=0)


def assert_agrees_with_the_moving_contour(case):
    """That contour and LAPACK share no formula with these. Rounding a tie moves the mean."""
    family, natural, sizes = parameters(case)
    direction = torch.randn_like(natural)
    parts = lambda c: (c.log_partition(), c.kl_to_uniform(), c.mean(), c.covariance(direction))
    actual = parts(SmallCumulants(natural, family, True))
    with tv.use_backend("portable"):
        expected = parts(Cumulants(natural, family))
    rounding = 1e-11 + 1e-14 * sizes
    tolerances = 2e-13 * sizes, 2e-13 * sizes, rounding / 10, rounding * largest(expected[-1])
    for triple in zip(actual, expected, tolerances, strict=True):
        assert_rows_close(*triple)


@CASES
@pytest.mark.interpreted(case=["rotations", "axes 3"])
def test_cumulants(case, backend):
    assert_agrees_with_the_moving_contour(case)


@pytest.fixture
def no_waits(monkeypatch):
    """Plain torch as it runs in a CUDA graph."""
    monkeypatch.setattr(jacobi, "can_read_values", lambda *_: False)
    monkeypatch.setattr(jacobi, "is_capturing", lambda _: True)
    monkeypatch.setattr(bingham_sample, "float64_device", lambda _: torch.device("meta"))
    with tv.use_backend("portable"):
        yield


@CASES
def test_cumulants_with_no_wait(case, no_waits):
    assert_agrees_with_the_moving_contour(case)


def draws(spectrum, count):
    rows, seed = torch.zeros(count, len(spectrum)), torch.tensor(7)
    return bingham_sample.SampleSmallBingham(spectrum, spectrum, rows, seed, None, "axes").forward()


def assert_samples_have_the_scatter(case, count=400):
    """In the eigenbasis, where a tight distribution's small coordinates count as much."""
    family, natural, _ = parameters(case)
    spectrum = small.summarize(natural[::3], family, False)[0].spectrum()
    x = draws(spectrum, count)
    local = (x[..., None, :] @ spectrum[..., :-1, :])[..., 0, :]
    products = local[..., None] * local[..., None, :]

    def error(depths):
        with tv.use_backend("portable"):
            exact = Cumulants(-depths.diag_embed(), "axes").mean()
        return ((products.mean(0) - exact).abs() / products.std(0)).max() * count**0.5

    assert error(spectrum[..., -1, :]) < 5 < error(1.5 * spectrum[..., -1, :])


@CASES
@pytest.mark.interpreted(case=["axes 3"])
def test_samples(case, backend):
    assert_samples_have_the_scatter(case)


@CASES
def test_samples_with_no_wait(case, no_waits):
    assert_samples_have_the_scatter(case)


@CASES
@pytest.mark.interpreted(case=["rotations"])
def test_the_gradient_of_samples_is_that_of_any_dimension(case, backend):
    family, natural, _ = parameters(case)
    with tv.use_backend("portable"):
        spectrum = small.summarize(natural, family, False)[0].spectrum()
        x = draws(spectrum, 2)
        expected = bingham_sample.pull_back(spectrum, x, cotangent := torch.randn_like(x))
    actual = bingham_sample.Pullback.apply(spectrum, x, cotangent)
    assert_rows_close(actual, expected, 1e-9 * largest(expected))


@pytest.mark.parametrize("law", [Rotations, tv.Bingham])
@pytest.mark.interpreted(law=[Rotations])
def test_a_row_past_the_range_is_nan_without_validation(law, backend):
    scales = torch.tensor([2.0, 2e8, 1e308, math.inf], dtype=torch.float64)[:, None, None]
    natural = (scales * torch.ones(3, 3).tril()).requires_grad_()
    one = law(natural, False)
    x = one[0].mode.detach()
    parts = one.log_prob(x), one.entropy(), one.rsample()
    for part in parts:
        assert part[0].isfinite().all() and part[1:].isnan().all()
    (gradient,) = torch.autograd.grad(sum(part[0].sum() for part in parts), natural)
    assert gradient[0].isfinite().all() and not gradient[1:].any()
    with pytest.raises(ValueError, match=r"above the limit of 1e\+08"):
        law(natural[:2]).log_prob(x)


@pytest.mark.parametrize(("law", "size"), [(Rotations, 3), (tv.Bingham, 3), (tv.Bingham, 4)])
@pytest.mark.interpreted(size=[3], shapes=[((7, 1), (5,))])
@pytest.mark.parametrize("shapes", [((7, 1), (5,)), ((7,), (5, 1)), ((2, 7, 1), (2, 1, 5))])
def test_a_table_of_densities_has_the_paired_values(law, size, shapes, backend, monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 1000)
    x = law(torch.zeros(size, size)).sample(shapes[0])
    natural = 1e4 * torch.randn(*shapes[1], size, size)
    x.view(-1, *x.shape[len(shapes[0]) :])[1] = natural.view(-1, size, size)[2][0, 0] = math.nan
    paired = law(natural.clone().requires_grad_(), False).log_prob(x.clone().requires_grad_())
    assert paired.isnan().any() and paired.isfinite().any()
    assert_close(law(natural, False).log_prob(x), paired, equal_nan=True)
