"""Threads, forks, imports, read-only installs and peak memory."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import truth

import torch_vmf as tv

pytestmark = pytest.mark.slow


def run(program, **options):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def step(seed, dim=64, rows=20000):
    generator = torch.Generator().manual_seed(seed)
    loc = torch.full((rows, dim), dim**-0.5, requires_grad=True)
    kappa = torch.linspace(0, 500, rows, requires_grad=True)
    x = tv.VonMisesFisher(loc, kappa).rsample(generator=generator)
    return x, *torch.autograd.grad(x[:, 0].sum(), (loc, kappa))


@pytest.mark.parametrize(("dim", "rows"), [(3, 100001), (64, 20000), (70001, 37)])
def test_a_seed_gives_the_same_draws_for_any_number_of_threads(dim, rows, backend):
    expected = step(1, dim, rows)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        actual = step(1, dim, rows)
        torch.testing.assert_close(actual, expected)
        assert backend == "portable" or torch.equal(actual[0], expected[0])


def test_calls_from_several_threads():
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, range(8)))
    torch.testing.assert_close(results, [step(seed) for seed in range(8)])


def test_the_back_end_is_chosen_for_one_thread_and_one_block():
    law = tv.VonMisesFisher(truth.directions(5), 3.0)

    def draw():
        return law.sample(generator=torch.Generator().manual_seed(1))

    default = draw()
    with tv.use_backend("portable"), ThreadPoolExecutor(1) as pool:
        assert not torch.equal(draw(), default)
        assert torch.equal(pool.submit(draw).result(), default)
    with tv.use_backend("numba"):
        assert torch.equal(draw(), default)
    assert torch.equal(draw(), default)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_after_the_parent_has_sampled():
    run("""
        import torch, torch_vmf as tv
        law = tv.VonMisesFisher(torch.eye(64)[0], 50.0)

        def draw(_):
            torch.set_num_threads(2)
            return law.sample((50000,))[-1].clone()

        parent = draw(None)
        loader = torch.utils.data.DataLoader(
            range(6), num_workers=2, collate_fn=draw, multiprocessing_context="fork", timeout=100
        )
        x = torch.stack([parent, *loader])
        assert len(x.unique(dim=0)) == 7 and tv.constraints.sphere.check(x).all()
    """)


def test_imports_are_light_and_change_nothing():
    run("""
        import sys, torch
        state = torch.get_rng_state()
        import torch_vmf as tv
        assert not {"numba", "pyro", "triton", "scipy", "torch._dynamo"} & set(sys.modules)
        assert torch.equal(state, torch.get_rng_state())
        assert torch.distributions.Distribution._validate_args
        law = tv.VonMisesFisher(torch.eye(3)[0].requires_grad_(), 2.0)
        law.log_prob(law.rsample((2,))).sum().backward()
        assert "torch._dynamo" not in sys.modules
    """)


def test_it_works_with_nowhere_to_cache_kernels(tmp_path):
    package = tmp_path / "torch_vmf"
    shutil.copytree(Path(tv.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Files in the folders' places block even root, whom permissions do not.
    blocked = package / "_backends" / "numba" / "__pycache__"
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    program = "import torch_vmf as tv; print(tv.__file__, tv.special.bessel_ratio(3, 2.0).item())"
    path, ratio = run(program, cwd=tmp_path, env=os.environ | homes).rsplit(maxsplit=1)
    assert Path(path).parent == package
    assert float(ratio) == pytest.approx(0.5373147)


def peak_bytes(function):
    """The most memory that torch held at once during the call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("dim", [2, 3, 128])
def test_a_draw_allocates_nothing_else_of_its_size(dim, shared, dtype, backend):
    rows = 2**23 // dim
    loc = truth.directions(1 if shared else 512, 1, dim, dtype=dtype)
    loc = loc if shared else loc.repeat(1, rows // 512, 1)
    law = tv.VonMisesFisher(loc, 5.0).expand((512, rows // 512))
    size = law.batch_shape.numel() * dim * dtype.itemsize
    assert size <= peak_bytes(law.sample) < 1.3 * size


def test_a_natural_draw_allocates_nothing_else_of_its_size(dtype, backend):
    natural = torch.randn(2**16, 128).to(dtype)
    assert peak_bytes(tv.VonMisesFisher.from_natural(natural).sample) < 1.3 * natural.nbytes


@pytest.mark.parametrize("natural", [False, True])
def test_pairwise_scores_never_hold_n_k_d_values(natural, backend):
    n, k, dim = 2000, 200, 256
    x, loc = (truth.directions(rows, dim, dtype=torch.float32).requires_grad_() for rows in (n, k))
    kappa = torch.rand(k, requires_grad=True)
    law = tv.VonMisesFisher.from_natural(loc) if natural else tv.VonMisesFisher(loc, kappa)
    peak = peak_bytes(lambda: law.log_prob(x[:, None]).logsumexp(-1).sum().backward())
    assert peak < 4 * 12 * (n * k + n * dim)  # N K d is 112 times that sum


RATIO = """
    import torch, torch_vmf as tv
    print(tv.special.bessel_ratio(3, torch.tensor(2.0, dtype=torch.float64)).item())
"""


def test_a_damaged_or_swapped_kernel_is_compiled_anew(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    run(RATIO + "    tv.special.bessel_ratio(4, 2.0)", env=environment)
    first, second = files = sorted(tmp_path.rglob("*.kernel"))
    one, two = first.read_bytes(), second.read_bytes()
    flipped = [data[:-999] + bytes([data[-999] ^ 1]) + data[-998:] for data in (one, two)]
    for contents in ([two, one], [one[:100], b""], flipped):
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        assert float(run(RATIO, env=environment)) == pytest.approx(0.5373147207)


def test_without_the_jit_the_portable_back_end_serves():
    output = run(RATIO, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert float(output) == pytest.approx(0.5373147207)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    program = """
        import os, signal, threading, time, torch_vmf as tv
        thread = threading.Thread(target=tv.special.bessel_ratio, args=(3, 2.0))
        thread.start()
        children = []
        while thread.is_alive() and len(children) < 3:
            time.sleep(0.4)
            if not (child := os.fork()):
                signal.alarm(200)
                os._exit(int(abs(tv.special.bessel_ratio(3, 2.0) - 0.5373) > 1e-3))
            children.append(child)
        assert children and not any(os.waitpid(child, 0)[1] for child in children)
    """
    run(program, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
