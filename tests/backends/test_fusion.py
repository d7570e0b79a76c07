"""The shortcuts of plain torch, recorded steps and piecewise polynomials, change no result."""

import math

import mpmath as mp
import pytest
import torch
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._backends.binding import in_torch
from torch_vmf._backends.fusion import evaluate
from torch_vmf._backends.pieces import fit
from torch_vmf._backends.tables import Table
from torch_vmf._symmetric.families.registry import family_for, rule_for, specialize
from torch_vmf._symmetric.normalizer import all_terms


def arithmetic(x, y, z):
    """Each form that is fused, with both signs, and results that are repeated or are no steps."""
    shared = x * y
    return (
        *(z + x * z, z - y * z, y * y - z, 3 - x * x, z * z - 3, 0.25 * (z / x) + y, 2 / y - x),
        *(y - 3 * x, -x - y, 3 * x * z, -(z / y), 0.5 * y * 6 * y, 2 - 0.125 * (8 * z * y)),
        *(y + 0 * x, shared + z, shared, (x > 0) * y + z, x, x),
        *(x * z + True, False + y * y, True * x + y),
    )


def test_fused_arithmetic_keeps_values_and_nan():
    values = torch.tensor([-2.5, 0.0, 0.75, 7.0, math.inf, math.nan], dtype=torch.float64)
    entries = torch.cartesian_prod(values, values, values).unbind(1)
    expected = arithmetic(*entries)
    assert_close(evaluate(entries, arithmetic), expected, equal_nan=True, rtol=1e-15, atol=0)
    picked = evaluate(entries, arithmetic, picks=(4, 0))
    assert_close(picked, [expected[4], expected[0]], equal_nan=True)


def test_a_number_does_not_move_where_it_would_overflow():
    x, y = torch.tensor([3e38]), torch.tensor([1e-38])
    assert_close(evaluate((x, y), lambda x, y: (1 + 4 * (x * y),))[0], torch.tensor([13.0]))


@pytest.mark.parametrize("dim", [2, 13, 10**6])
@pytest.mark.parametrize("family", ["vmf", "power", "watson"])
def test_pieces_agree_with_their_formula(family, dim):
    rule, choices = rule_for(family, dim, torch.float64), specialize(family, dim)
    names = family_for(family, dim).Terms._fields
    picks = tuple(names.index(name) for name in ("log_peak", "kl", "mean", "variance"))
    k = torch.cat([2.0 ** torch.arange(-140, 140, 0.25), dim * torch.rand(500)]).double()
    k = torch.cat([k, -k, torch.tensor([0, math.inf, -math.inf, math.nan])])
    found, exact = fit(all_terms, choices, rule, picks)(k), in_torch(all_terms, choices)(k, rule)
    for pick in picks:
        assert_close(found[pick], exact[pick], rtol=5e-12, atol=0, equal_nan=True)


def test_pieces_hold_to_both_ends_of_float64():
    exact = lambda x: (x.abs().log1p(), 1 / (1 + x.abs()))
    x = torch.tensor([0, 1e-300, 1e-30, 3, -1e30, 1e300], dtype=torch.float64)
    found = fit(lambda x, table: exact(x), (), Table([]), (0, 1))(x)
    assert_close((found[0], found[1]), exact(x), rtol=1e-13, atol=0)


@pytest.mark.parametrize("rough", [torch.sin, lambda x: (x - 3).abs(), lambda x: (3 - x).sqrt()])
def test_what_no_pieces_fit_is_refused(rough):
    assert fit(lambda x, table: (rough(x),), (), Table([]), (0,)) is None


def test_a_divergence_across_the_edge_of_a_piece():
    """Its terms cancel to a millionth."""
    loc, p, q = torch.eye(8)[0], 4 - 2**-9, 4 + 2**-9
    partition = lambda k: mp.log(mp.besseli(3, k) / mp.mpf(k) ** 3)
    with mp.workdps(40):
        exact = partition(q) - partition(p) - (q - p) * mp.besseli(4, p) / mp.besseli(3, p)
    with tv.use_backend("portable"):
        kl = torch.distributions.kl_divergence(tv.VonMisesFisher(loc, p), tv.VonMisesFisher(loc, q))
    assert kl.item() == pytest.approx(float(exact), rel=2e-7)
