import math

import pytest
import torch
import truth
from torch.func import grad, jacfwd
from torch.testing import assert_close

from torch_vmf._symmetric.normalizer import solve_concentration
from torch_vmf.special import bessel_ratio, inverse_bessel_ratio

pytestmark = pytest.mark.usefixtures("backend")
EPS = torch.finfo(torch.float64).eps


@pytest.mark.parametrize("dim", [2, 3, 4, 5, 8, 50, 768, 10**6])
def test_the_root_is_right_to_rounding(dim):
    kappa = torch.logspace(-12, 12, 2000, dtype=torch.float64)
    ratio = bessel_ratio(dim, kappa)
    error = (inverse_bessel_ratio(dim, ratio) / kappa - 1).abs()
    assert (error < 32 * EPS / (1 - ratio)).all()  # Rounding the ratio moves the root that far.


@pytest.mark.parametrize("dim", [2, 3, 768])
def test_a_gap_with_digits_of_its_own_gives_them_to_the_root(dim):
    for kappa in [1e-8, 0.3, 5, 1e3, 1e8, 1e12]:
        ratio = truth.ratio_derivatives(dim, kappa)[0]
        given = torch.tensor([float(ratio), float(1 - ratio)], dtype=torch.float64)
        assert solve_concentration(dim, *given).item() == pytest.approx(kappa, rel=1e-12, abs=0)


def test_a_mean_length_of_text_embeddings():
    assert inverse_bessel_ratio(768, 0.6).item() == pytest.approx(719.50, abs=0.005)


def test_a_number_is_not_rounded_first():
    assert inverse_bessel_ratio(3, 1 - 1e-9).item() == pytest.approx(1e9, rel=1e-6)


@pytest.mark.parametrize("differentiate", [grad, jacfwd])
@pytest.mark.parametrize("dim", [2, 3, 768])
def test_two_derivatives_are_right_and_the_third_raises(dim, differentiate):
    first = differentiate(lambda ratio: inverse_bessel_ratio(dim, ratio))
    second = differentiate(first)
    for kappa in [0, 0.3, 5, 2e3]:
        ratio, slope, bend = map(float, truth.ratio_derivatives(dim, kappa))
        ratio = torch.tensor(ratio, dtype=torch.float64)
        assert first(ratio).item() == pytest.approx(1 / slope, rel=1e-10)
        assert second(ratio).item() == pytest.approx(-bend / slope**3, rel=1e-9)
    with pytest.raises(NotImplementedError, match="third derivative"):
        differentiate(second)(ratio)


def test_edges(dtype):
    ratio = torch.tensor([[0, 1, -0.5], [1.5, math.inf, math.nan]], dtype=dtype)
    expected = torch.tensor([[0, math.inf, math.nan], [math.nan] * 3])
    wide = torch.promote_types(dtype, torch.float32)
    assert_close(inverse_bessel_ratio(5, ratio), expected.to(wide), equal_nan=True)
    with pytest.raises(ValueError, match="dim"):
        inverse_bessel_ratio(1, ratio)
