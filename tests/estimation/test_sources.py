"""Every form of data gives the results of a dense tensor, and none is copied whole."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
import truth
from scipy import sparse
from torch.testing import assert_close

import torch_vmf as tv
from torch_vmf import VonMisesFisherMixture as Mixture
from torch_vmf.mixture import search, seeding

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def documents(count=90, dim=40):
    """Three topics, each of which favours its own words."""
    favoured = torch.arange(dim) % 3 == torch.arange(count)[:, None] % 3
    used = torch.rand(count, dim) < 0.02 + 0.6 * favoured
    return truth.normalized(used * (1 + torch.rand(count, dim).double()))


def split_entries(x):
    """A CSR matrix that holds each entry as two halves, in descending columns."""
    x = sparse.csr_array(x.numpy()[:, ::-1])
    parts = x.data.repeat(2) / 2, x.shape[1] - 1 - x.indices.repeat(2), 2 * x.indptr
    return sparse.csr_array(parts, x.shape)


FORMS = {
    "SciPy CSR": lambda x: sparse.csr_matrix(x.numpy()),
    "SciPy CSC": lambda x: sparse.csc_array(x.numpy()),
    "split entries": split_entries,
    "torch COO": torch.Tensor.to_sparse,
    "torch CSR": torch.Tensor.to_sparse_csr,
    "torch CSC": torch.Tensor.to_sparse_csc,
    "big-endian": lambda x: x.numpy().astype(">f8"),
    "DataFrame": lambda x: pd.DataFrame(x.numpy(), index=range(len(x), 0, -1)),
    "nullable": lambda x: pd.DataFrame(x.numpy()).convert_dtypes(),
}


def results(x, weights):
    one, summary = tv.VonMisesFisher.fit(x, weights), tv.summarize(x, weights)
    generator = torch.Generator().manual_seed(0)
    law = Mixture.fit(x, 3, weights=weights, generator=generator, restarts=2)
    return [
        *(one.loc, one.concentration, summary.standard_error, summary.cone()),
        *(law.probs, law.loc, law.concentration, law.responsibilities(x), law.bic(x, weights)),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dense_results(form, backend, monkeypatch):
    x, weights = documents(), torch.rand(90).double()
    monkeypatch.setattr(seeding, "_LEAST_POOL", 40)
    monkeypatch.setattr(seeding, "_POOL_PER_SEED", 1)
    expected = results(x, weights)
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4 * 3000)
    assert_close(results(FORMS[form](x), pd.Series(weights.numpy(), dtype="Float64")), expected)


def test_sparse_rows_of_any_dtype_take_batches_of_weights_and_mixtures(dtype):
    x, weights = documents().to(dtype), torch.rand(90, 2)
    law = Mixture(torch.randn(2, 3), truth.directions(3, 40).float(), 9 * torch.rand(2, 3))
    both = [(tv.summarize(y, weights).cone(), law.bic(y)) for y in (x, x.to_sparse())]
    assert_close(*both)
    with pytest.raises(ValueError, match="not under a batch"):
        law.responsibilities(x.to_sparse())


def test_tight_sparse_rows_keep_their_digits():
    x = tv.VonMisesFisher(truth.directions(3), 1e14).sample((50,))
    x = torch.nn.functional.pad(x, (0, 20))
    assert_close(*(tv.VonMisesFisher.fit(y).concentration for y in (x, x.to_sparse())))
    assert tv.summarize(x[:1].repeat(5, 1).to_sparse()).cone() == 0


def test_sparse_rows_pass_gradients_to_a_mixture():
    x = documents()
    args = torch.randn(3).double(), truth.directions(3, 40), 9 * torch.rand(3).double()
    law = Mixture(*(arg.requires_grad_() for arg in args))
    scores = [law.log_prob(y) for y in (x, x.to_sparse())]
    assert_close(*([score, *torch.autograd.grad(score.sum(), args)] for score in scores))


@pytest.mark.parametrize("form", ["float16 map", "DataFrame", "nullable", "SciPy CSR"])
@pytest.mark.slow
def test_no_form_is_copied_whole_or_made_dense(form, tmp_path, monkeypatch):
    x = documents(30_000, 40)  # A copy must outweigh the three chunks that pandas may hold.
    np.save(tmp_path / "x.npy", x.half().numpy())
    given = FORMS[form](x) if form in FORMS else np.load(tmp_path / "x.npy", mmap_mode="r")
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4 * 2**16)
    monkeypatch.setattr(seeding, "_LEAST_POOL", 100)
    monkeypatch.setattr(search, "_LEAST_POOL", 100)

    def use():
        law = Mixture.fit(given, 2, restarts=1, tolerance=10)
        return law.responsibilities(given), law.bic(given), tv.summarize(given)

    with torch.profiler.profile(profile_memory=True) as profile:
        use()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    tracemalloc.start()  # It sees NumPy's memory, and not torch's.
    use()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(largest, peak) < 2 * x.numel()  # the smallest copy: one in float16


def damaged(part, index, value):
    x = sparse.csr_array(np.eye(3))
    getattr(x, part)[index] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (sparse.csr_array(np.diag([1.0, 0, 1])), r"length of 0 at index \(1,\). Drop empty rows"),
        (sparse.csr_array(np.diag([1, 1, np.nan])), "row 2 holds NaN"),
        (sparse.csr_array((0, 3)), "no rows"),
        (sparse.csr_array(np.eye(3) * 1j), "real numbers"),
        (torch.eye(3)[None].to_sparse(), r"must be a matrix \(n, d\)"),
        (damaged("indices", 1, 3), "column index"),
        (damaged("indptr", 1, 9), "row offsets"),
        (pd.DataFrame([[1, 0], [0, 1], [None, 1]], dtype="Int64"), "row 2 holds NaN"),
        (pd.DataFrame({"a": [1.0, 0], "b": ["0", "1"]}), "real numbers"),
    ],
)
def test_bad_data_is_named(x, message):
    for estimate in (
        tv.VonMisesFisher.fit,
        tv.summarize,
        lambda x: Mixture.fit(x, 1),
    ):
        with pytest.raises(ValueError, match=message):
            estimate(x)


def test_a_bad_row_of_a_later_chunk_is_named(monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 4 * 500)
    x, law = documents(), Mixture(torch.zeros(2), torch.eye(40)[:2], 1.0)
    x[70] *= 2
    for use in (
        tv.VonMisesFisher.fit,
        lambda x: Mixture.fit(x, 2),
        law.bic,
        law.responsibilities,
    ):
        with pytest.raises(ValueError, match=r"length of 2 at index \(70,\)"):
            use(x)


def test_scipy_pandas_and_scikit_learn_are_optional():
    script = """
import sys
sys.modules.update(scipy=None, pandas=None, sklearn=None)
import torch, torch_vmf as tv
with tv.use_backend("portable"):
    tv.VonMisesFisher.fit(torch.eye(3).to_sparse()), tv.VonMisesFisher.fit([[1, 0], [0, 1]])
import torch_vmf.sklearn
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'pip install "torch-vmf[sklearn]"' in error.splitlines()[-1]
