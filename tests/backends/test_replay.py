"""A call that repeats another's launches gives what the general route gives."""

import math
import weakref

import pytest
import torch
import truth
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf._backends import replay
from torch_vmf._backends.numba import rows


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(replay, "_calls", {})


def step(vector, k, other):
    torch.manual_seed(1)
    leaves = [tensor.requires_grad_() for tensor in (vector, k, other)]
    law = tv.VonMisesFisher.from_direction(vector, k, validate_args=False)
    prior = tv.VonMisesFisher.from_natural(other, validate_args=False)
    values = law.rsample()[..., 0], kl_divergence(law, prior), prior.log_prob(vector)
    return *values, *torch.autograd.grad(sum(values).nansum(), leaves)


def arguments(count=6, dim=3):
    return [torch.randn(count, dim), 9 * torch.rand(count), torch.randn(count, dim)]


def warm(function):
    for _ in range(3):
        function(*arguments())
    assert any(call.replay for calls in replay._calls.values() for call in calls)


CHANGES = {
    "values": lambda v, k, o: (v, k, o),
    "rows that need rescaling": lambda v, k, o: (1e25 * v, k, o),
    "a bad row": lambda v, k, o: (v.index_fill(0, torch.tensor(2), math.nan), k, o),
    "strides": lambda v, k, o: (v.T.contiguous().T, k.repeat_interleave(2)[::2], o),
    "offsets": lambda v, k, o: (v.repeat(2, 1)[6:], k.repeat(2)[6:], o),
    "the negative bit": lambda v, k, o: (torch._neg_view(v), k, o),
    "dtype": lambda v, k, o: (v, k.double(), o),
    "one tensor twice": lambda v, k, o: (v, k, v),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_tensors_get_their_own_results(change):
    args = CHANGES[change](*arguments())
    expected = step(*args)
    replay._calls.clear()
    warm(step)
    assert_close(step(*args), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.on_device
@pytest.mark.interpreted
def test_every_back_end_repeats_its_first_result(backend):
    args = arguments()
    first, *later = [step(*args) for _ in range(3)]
    assert_close(later, [first] * 2, rtol=0, atol=0)
    repeated = any(call.replay for calls in replay._calls.values() for call in calls)
    assert repeated == (backend != "portable")


def test_a_tensor_that_was_given_twice_does_not_stand_for_both():
    for _ in range(3):
        vector, k, _ = arguments()
        step(vector, k, vector)
    actual = step(*(args := arguments()))
    replay._calls.clear()
    assert_close(actual, step(*args), rtol=0, atol=0)


def test_results_are_new_tensors():
    law = tv.VonMisesFisher(torch.eye(3), 5.0)
    assert len(torch.stack([law.sample() for _ in range(5)]).unique(dim=0)) == 5


def test_memory_that_was_cut_is_refused():
    warm(step)
    vector, k, other = arguments()
    other.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="freed or resized"):
        step(vector, k, other)


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 5])
def test_validation_sees_every_value(bad, place):
    warm(build := lambda v, k, _: tv.VonMisesFisher.from_direction(v, k))
    vector, k, _ = arguments()
    with pytest.raises(ValueError, match="concentration must be"):
        build(vector, k.index_fill(0, torch.tensor(place), bad), None)
    with pytest.raises(ValueError, match="direction must hold"):
        build(vector.index_fill(0, torch.tensor(place), max(bad, 0)), k, None)


def test_a_watched_call_frees_its_scratch_memory():
    def in_chunks(tensors, constants):
        for chunk in tensors[0].split(1):
            scratch = weakref.ref(chunk.new_empty(5))
            assert scratch() is None
        return tensors[0]

    x = torch.zeros(3)
    for _ in range(3):
        replay.find_call(in_chunks, [x], ()).run([x])


@pytest.mark.slow
@pytest.mark.parametrize("dim", [4, 7])
def test_the_kernels_of_large_batches_agree_with_those_of_small_ones(dim):
    args = arguments(rows._MANY_ROWS, dim)
    small = step(*[tensor[:50].clone() for tensor in args])
    assert_close([result[:50] for result in step(*args)], small, rtol=1e-4, atol=1e-5)


@pytest.mark.on_device
@pytest.mark.interpreted
def test_all_pairs_beside_half_precision_keep_their_digits(backend):
    x = truth.directions(5, 32, dtype=torch.bfloat16).requires_grad_()
    loc = x.detach().float() + torch.logspace(-3, 0, 5)[:, None] * truth.directions(5, 32).float()
    law = tv.VonMisesFisher.from_direction(loc.requires_grad_(), 1e4)
    scores = law.log_prob(x[:, None])
    cosines = torch.cosine_similarity(x[:, None].double(), loc.double(), dim=-1)
    exact = 1e4 * cosines + tv.special.log_normalizing_constant(32, cosines.new_tensor(1e4))
    assert_close(scores.double(), exact, rtol=2e-6, atol=2e-3)
    actual, expected = (torch.autograd.grad(s.diagonal().sum(), loc)[0] for s in (scores, exact))
    assert ((actual - expected).norm(dim=-1) < 1e-3 * expected.norm(dim=-1)).all()
