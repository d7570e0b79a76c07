"""The choice of back end, and the way back to `portable` when kernels fail."""

import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_vmf as tv
from torch_vmf._backends import choice as backends
from torch_vmf._backends import replay
from torch_vmf._backends.numba import compiler, launch
from torch_vmf._symmetric import sample
from torch_vmf._symmetric.first_step import compare_with_portable
from torch_vmf._symmetric.normalizer import Term
from torch_vmf._tensors import precision

RATIO = 1 / math.tanh(2) - 1 / 2  # the Bessel ratio at d = 3 and k = 2
SLOWER = "torch_vmf is using its slower portable back end"


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(backends, "_usable", {})
    monkeypatch.setattr(replay, "_calls", {})


def ratio(*shape):
    """A shape that no other test has used needs a new plan, and so a look at its kernel."""
    return tv.special.bessel_ratio(3, torch.full(shape, 2.0)).mean().item()


def fail(*args, **kwargs):
    raise OSError("no such instruction")


@pytest.mark.parametrize("stage", ["import", "compile"])
def test_a_broken_numba_warns_once_or_raises_if_named(stage, monkeypatch, recwarn):
    if stage == "import":
        monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
        monkeypatch.setitem(sys.modules, "numba", None)
    else:
        monkeypatch.setattr(launch, "_kinds", lambda constants: object())  # so nothing is cached
        monkeypatch.setattr(launch, "_unpacker", fail)
    cause = "import of numba halted" if stage == "import" else "no such instruction"
    with tv.use_backend("numba"), pytest.raises(RuntimeError, match=cause):
        ratio(7, 1, 1, 11)
    assert [ratio(7, 1, 1, 11), ratio(7, 1, 1, 13)] == pytest.approx([RATIO] * 2)
    (warning,) = [str(each.message) for each in recwarn if SLOWER in str(each.message)]
    assert cause in warning


def test_a_device_that_fails_its_first_step_gets_portable(monkeypatch):
    """No kernel can run on the meta device."""
    monkeypatch.setattr(backends, "_obstacle_to_triton", lambda device: None)
    tensor, state = torch.empty(1, device="meta"), torch.get_rng_state()
    with tv.use_backend("triton"), pytest.raises(RuntimeError, match="the triton back end"):
        backends.backend_for(tensor)
    with pytest.warns(UserWarning, match=SLOWER) as caught:
        assert [backends.backend_for(tensor) for _ in range(2)] == ["portable"] * 2
    assert len(caught) == 1 and torch.equal(state, torch.get_rng_state())


def test_the_first_step_waits_until_a_capture_is_over(monkeypatch):
    monkeypatch.setattr(backends, "_obstacle_to_triton", lambda device: None)
    monkeypatch.setattr(backends, "is_capturing", lambda device: True)
    monkeypatch.setattr(backends, "_check_triton", fail)
    assert backends.backend_for(torch.empty(1, device="meta")) == "triton"
    assert not backends._usable


@pytest.mark.parametrize("planted", [None, "points", "angles", "gradients", "normaliser"])
def test_the_first_step_notices_a_wrong_result(planted, monkeypatch):
    def spoil(op, change):
        forward = op.forward
        spoilt = lambda *args: (forward if backends.chosen.get() == "portable" else change)(*args)
        monkeypatch.setattr(op, "forward", spoilt)
        return forward

    if planted == "angles":
        right = spoil(sample.Rsample, lambda op: right(replace(op, k=2 * op.k)))
    elif planted:
        op = {"points": sample.Rsample, "gradients": sample.SampleBackward}.get(planted, Term)
        right = spoil(op, lambda *args: [1.01 * part for part in right(*args)])
    with pytest.raises(AssertionError) if planted else nullcontext():
        compare_with_portable(torch.device("cpu"))


@pytest.mark.parametrize(("value", "expected"), [("portable", "portable numba"), ("cuda", None)])
def test_the_variable_chooses_for_every_thread(value, expected):
    program = """if True:
        import torch, torch_vmf as tv
        from concurrent.futures import ThreadPoolExecutor
        find = lambda: sys.modules[tv.use_backend.__module__].backend_for(torch.empty(1))
        print(ThreadPoolExecutor().submit(find).result(), tv.use_backend("auto")(find)())
    """
    command = [sys.executable, "-c", "import sys\n" + program]
    environment = os.environ | {"TORCH_VMF_BACKEND": value}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    if expected:
        assert result.stdout.strip() == expected
    else:
        assert "TORCH_VMF_BACKEND must be one of" in result.stderr


@pytest.mark.parametrize(("inside", "outside"), [("portable", "numba"), ("numba", "portable")])
def test_a_backward_pass_keeps_the_back_end_of_its_forward_pass(inside, outside, monkeypatch):
    vector, k = torch.randn(5, 3, requires_grad=True), torch.rand(5, requires_grad=True)
    with tv.use_backend(inside):
        law = tv.VonMisesFisher.from_direction(vector, k)
        loss = law.log_prob(law.rsample()).sum()
    used, load = set(), backends._load
    monkeypatch.setattr(backends, "_load", lambda *args: used.add(args[1]) or load(*args))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tv.use_backend(outside)(loss.backward)).result()
    assert used == {inside} - {"portable"}  # which loads no kernel


def test_lasting_tensors_are_not_allocated_by_the_calling_thread(monkeypatch):
    """What that thread allocates while a graph is recorded comes from the graph's pool."""
    threads, make = [], torch.tensor
    watched = lambda *args, **kw: threads.append(threading.get_ident()) or make(*args, **kw)
    monkeypatch.setattr(torch, "tensor", watched)
    monkeypatch.setattr(precision, "_constants", {})
    with tv.use_backend("portable"), torch.inference_mode():
        tv.VonMisesFisher(torch.eye(5), 2.0).entropy()
    assert threads and threading.get_ident() not in threads
    assert not any(tensor.is_inference() for tensor in precision._constants.values())


def test_the_kernel_cache_depends_on_every_module(monkeypatch):
    read, package = [], Path(tv.__file__).parent
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or b"")
    compiler._environment.__wrapped__()
    assert set(read) == set(package.rglob("*.py"))


@pytest.mark.parametrize("hooks", ["checkpoint", "save_on_cpu"])
@pytest.mark.parametrize("score", ["log_prob", "kl", "overlap"])
def test_second_derivatives_under_hooks_on_saved_tensors(score, hooks):
    """At d = 3 the log-partition is log(sinh(k) / k)."""
    k = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    axis, partition = torch.eye(3, dtype=k.dtype)[0], lambda k: (k.sinh() / k).log()
    ours, exact = {
        "log_prob": (lambda p: p.log_prob(axis), -partition(k)),
        "kl": (lambda p: kl_divergence(tv.VonMisesFisher(axis, 1.0), p), partition(k)),
        "overlap": (
            lambda p: tv.log_expected_likelihood(p, p),
            partition(2 * k) - 2 * partition(k),
        ),
    }[score]
    slope = lambda value: torch.autograd.grad(value, k, create_graph=True)[0]
    first = lambda k: slope(ours(tv.VonMisesFisher(axis, k)))
    if hooks == "checkpoint":
        second = slope(checkpoint(first, k, use_reentrant=False))
    else:
        with torch.autograd.graph.save_on_cpu():
            second = slope(first(k))
    assert_close(second, slope(slope(exact)))
