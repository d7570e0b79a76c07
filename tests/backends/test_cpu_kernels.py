"""The parts of the Numba kernels that stand in for library functions."""

import mpmath as mp
import numba
import numpy as np
import pytest
import torch
from scipy import stats

from torch_vmf._backends import primitives
from torch_vmf._backends.numba import lanes, memory, random
from torch_vmf._backends.numba import memory as half
from torch_vmf._backends.numba.launch import binder

LANES = lanes.LANES


def pointer(array):
    return array.ctypes.data


@numba.njit
def philox(seed, index, stream, address):
    low, high = random.philox(seed, lanes.to(index, np.int64), stream)
    memory.store(memory.pointer_to(np.int64, address), 0, low, 1)
    memory.store(memory.pointer_to(np.int64, address), 1, high, 1)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Known answers published with Random123 (Salmon et al., 2011), last word first.
        (0, 0, 0x9B00DBD8_BC57AC4C_E169C58D_6627E8D5),
        (2**64 - 1, 2**128 - 1, 0x6D5451FD_A20BC7C6_41C83B0E_408F276D),
        (
            0x299F31D0_A4093822,
            0x03707344_13198A2E_85A308D3_243F6A88,
            0x24126EA1_5001E420_94FDCCEB_D16CFE09,
        ),
    ],
)
def test_philox(key, counter, expected):
    words = np.array([key, counter % 2**64, counter >> 64], dtype=np.uint64).view(np.int64)
    out = np.zeros(2, np.uint64)
    philox(*words, pointer(out))
    assert int(out[0]) + (int(out[1]) << 64) == expected


def mapped(name, values):
    """A primitive as kernels run it. Of a pair of results, this gives the sum."""
    function, kind = binder.primitive(name), values.dtype.type
    first = numba.njit(lambda x: function(x)[0] + function(x)[1]) if name == "sin_cos" else function

    @numba.njit
    def run(address, count):
        array = memory.pointer_to(kind, address)
        for i in range(0, count, LANES):
            memory.store(array, i, first(memory.load(array, i, count - i)), count - i)

    run(pointer(out := values.copy()), len(out))
    return out


SMALL, UNIT = np.geomspace(1e-18, 1, 300), np.linspace(0, 1, 300, endpoint=False)
CASES = {
    "log": (mp.log, [SMALL, 1 / SMALL, 0.5 + 1.5 * UNIT, [1e-42]]),
    "log1p": (mp.log1p, [SMALL, -0.9 * SMALL, 1 / SMALL]),
    "log1pmx": (lambda x: mp.log1p(x) - x, [SMALL, -0.9 * SMALL, 50 * UNIT]),
    "exp": (mp.exp, [160 * UNIT - 80]),
    "expm1": (mp.expm1, [SMALL, -SMALL, 160 * UNIT - 80]),
    "atan": (mp.atan, [SMALL, 1 / SMALL, 3 * UNIT]),
    "sin_cos": (lambda x: mp.sin(x) + mp.cos(x), [UNIT * np.pi / 4]),
}


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_elementary_functions(name, kind):
    exact, parts = CASES[name]
    x = np.concatenate(parts).astype(kind)
    with mp.workdps(60):
        expected = [float(exact(mp.mpf(float(value)))) for value in x]
    ulps = 2 if name == "sin_cos" else 3
    np.testing.assert_allclose(mapped(name, x), expected, rtol=ulps * np.finfo(kind).eps)


def test_the_ends_of_elementary_functions_match_torch():
    x = np.array([0, -1, -2, np.inf, -np.inf, np.nan, 1e4, -1e4])
    for name in ("log", "log1p", "exp", "expm1"):
        np.testing.assert_allclose(mapped(name, x), getattr(primitives, name)(torch.tensor(x)))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float16, torch.uint16), (torch.bfloat16, torch.int16)]
)
def test_half_precision_conversions_match_torch(dtype, bits):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[~every.isinf()]
    stored = every.view(bits).numpy()
    loaded = numba.njit(lambda a: [half.widened(entry) for entry in a])(stored)
    np.testing.assert_array_equal(loaded, every.float().numpy())

    ordered = every.float().sort().values
    ties = ordered[1:] / 2 + ordered[:-1] / 2
    values = torch.cat([ordered, ties, ties.nextafter(ordered[1:]), ties.nextafter(ordered[:-1])])
    values = torch.cat([values, torch.tensor([65519.0, 65520.0, -1e9, torch.inf])])
    narrow = numba.njit(lambda values, a: [half.narrowed(value, a) for value in values])
    actual = torch.tensor(narrow(values.numpy(), stored), dtype=bits).view(dtype)
    torch.testing.assert_close(actual, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_normal_values(kind):
    z, fill = np.empty(2**22 + random.SPARE, kind), binder.bind(random.fill_normal)
    numba.njit(lambda address: fill(memory.pointer_to(kind, address), 2**22, 12345, 0))(pointer(z))
    z = z[: 2**22]
    edges = np.concatenate([[-np.inf], np.linspace(-4.25, 4.25, 69), [np.inf]])
    expected = len(z) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(z, edges)[0], expected).pvalue > 1e-6
    assert stats.chisquare(np.histogram(1.005 * z, edges)[0], expected).pvalue < 1e-6
