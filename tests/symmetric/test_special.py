import functools
import math

import mpmath as mp
import pytest
import torch
import truth
from torch.func import grad, jacfwd
from torch.testing import assert_close

from torch_vmf.special import (
    bessel_ratio,
    log_bessel_i,
    log_bessel_ive,
    log_normalizing_constant,
    log_partition,
)

pytestmark = [pytest.mark.on_device, pytest.mark.usefixtures("backend")]


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.mark.parametrize("differentiate", [grad, jacfwd])
@pytest.mark.parametrize("dim", [2, 3, 49, 50, 768])
def test_bessel_ratio_and_two_derivatives(dim, differentiate):
    function = lambda k: bessel_ratio(dim, k)
    for order in range(3):
        for kappa in [0, 1e-8, 0.3, 5, 40, 1e3, 1e8]:
            exact = float(truth.ratio_derivatives(dim, kappa)[order])
            tolerance = 1e-12 if order < 2 else 1e-10
            assert function(scalar(kappa)).item() == pytest.approx(exact, rel=tolerance, abs=0)
        function = differentiate(function)
    with pytest.raises(NotImplementedError, match="third derivative"):
        function(scalar(2.0))


@pytest.mark.parametrize("order", [0, 1e-3, 0.5, 1, 7.3, 23.99, 24, 383, 5e4])
@pytest.mark.interpreted(order=[7.3])
def test_log_bessel_i_and_two_derivatives(order):
    for value in [1e-200, 1e-6, 0.9, 30, 2e3, 1e12]:
        x = scalar(value).requires_grad_()
        result = log_bessel_i(order, x)
        below, above = (mp.besseli(mp.mpf(order) + n, value, maxterms=10**6) for n in (0, 1))
        assert result.item() == pytest.approx(float(mp.log(below)), rel=1e-13, abs=1e-14)
        if value > 1e-100:
            (first,) = torch.autograd.grad(result, x, create_graph=True)
            (second,) = torch.autograd.grad(first, x)
            slope = above / below + mp.mpf(order) / value
            bend = 1 + (mp.mpf(order) / value) ** 2 - slope / value - slope**2  # Bessel's equation
            assert first.item() == pytest.approx(float(slope), rel=1e-12, abs=0)
            cancelled = (1 + order) / value**2  # the size of the two terms that make it up
            assert second.item() == pytest.approx(float(bend), rel=1e-12, abs=1e-14 * cancelled)


@pytest.mark.interpreted(dtype=["float16"])
def test_edges(dtype):
    x = torch.tensor([0, math.inf, -1, math.nan], dtype=dtype)
    wide = torch.promote_types(dtype, torch.float32)
    for actual, limits in [
        (bessel_ratio(5, x), [0, 1]),
        (log_bessel_i(0, x), [0, math.inf]),
        (log_bessel_i(2, x), [-math.inf, math.inf]),
        (log_bessel_ive(0, x), [0, -math.inf]),
        (log_partition(5, x), [0, math.inf]),
        (log_normalizing_constant(2, x), [-math.log(2 * math.pi), -math.inf]),
    ]:
        assert_close(
            actual, torch.tensor([*limits, math.nan, math.nan], dtype=wide), equal_nan=True
        )


def test_numbers_and_integers_are_accepted():
    exact = torch.tensor(1 / math.tanh(2) - 1 / 2)
    assert_close(bessel_ratio(3, 2.0), exact)
    assert_close(bessel_ratio(3, torch.tensor(2)), exact)


@pytest.mark.parametrize("dim", [2, 3, 49, 512, 4096])
def test_log_partition_and_normalizing_constant(dim, dtype):
    kappas = [0, 1e-4, 0.3, 5, 300, 3e4, *[1e8] * (dtype != torch.float16)]
    k = torch.tensor(kappas, dtype=dtype, requires_grad=True)
    wide = torch.promote_types(dtype, torch.float32)
    check = functools.partial(assert_close, rtol=max(1e-12, torch.finfo(wide).eps), atol=0)
    exact = [truth.log_partition(dim, kappa) for kappa in k.tolist()]
    check(log_partition(dim, k), torch.tensor(list(map(float, exact)), dtype=wide))
    constants = [float(-value - truth.log_area(dim)) for value in exact]
    check(log_normalizing_constant(dim, k), torch.tensor(constants, dtype=wide))

    for function, sign in [(log_partition, 1), (log_normalizing_constant, -1)]:
        result = function(dim, k)
        for order in range(2):
            (result,) = torch.autograd.grad(result.sum(), k, create_graph=True)
            slopes = [float(sign * truth.ratio_derivatives(dim, x)[order]) for x in k.tolist()]
            check(
                result, torch.tensor(slopes, dtype=dtype), rtol=max(1e-12, torch.finfo(dtype).eps)
            )


@pytest.mark.parametrize("order", [0, 0.5, 7.3, 383])
def test_log_bessel_ive_keeps_its_digits_at_large_arguments(order):
    for value in [1e-6, 0.9, 30, 2e3, 1e8, 1e12]:
        x = scalar(value).requires_grad_()
        result = log_bessel_ive(order, x)
        below, above = (mp.besseli(mp.mpf(order) + n, value, maxterms=10**6) for n in (0, 1))
        cancelled = order * abs(math.log(value))  # and not the argument itself
        exact = float(mp.log(below) - value)
        assert result.item() == pytest.approx(exact, rel=1e-13, abs=1e-15 * cancelled)
        slope = above / below + mp.mpf(order) / value - 1
        assert torch.autograd.grad(result, x)[0].item() == pytest.approx(
            float(slope), rel=1e-11, abs=0
        )
