"""Fits over the ranks of a process group. One set of three processes runs all the cases."""

import json
import re
import socket
import subprocess
import sys

import pytest
import sharding
import torch
from ranks import ENVIRONMENT, ROOT, run_ranks
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(sharding, 3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("layout", ["", ", sparse"])
@pytest.mark.parametrize("cut", sharding.CUTS)
def test_every_rank_gets_the_fit_of_one_process(ranks, cut, layout):
    first, *others = (found[cut + layout] for found in ranks[: len(sharding.CUTS[cut]) + 1])
    expected = sharding.fits(*sharding.sample())
    assert_close(first[:2], expected[:2], rtol=1e-13, atol=1e-15)
    assert_close(first[2:-1], expected[2:-1], rtol=1e-6, atol=1e-6)
    assert_close(first[-1].sort().values, expected[-1].sort().values, rtol=1e-6, atol=0)
    assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("NaN", "row 0 holds NaN"),
        ("text", "real numbers"),
        ("dimension", r"\(16,\) on rank 0 and \(5,\) on rank 2"),
        ("negative", "must not be negative"),
        ("no weight", "all zero"),
        ("no rows", "no rows on any rank"),
        ("identical", "identical points"),
        ("components", "components must be the same on all ranks"),
        ("option", "restarts must be"),
        ("derivative", "no derivative"),
    ],
)
def test_a_fault_raises_on_every_rank(ranks, case, message):
    assert all(re.search(message, error) for found in ranks for error in found[case])


def test_the_other_ranks_are_told_which_one_failed(ranks):
    assert ranks[0]["NaN"][0].startswith("on rank 2: ")


def test_copies_on_several_ranks_make_no_spike(ranks):
    assert ranks[0]["copies"].max() < 400
    assert ranks[0]["rounded copies"].max() < 400


def test_a_tight_cluster_with_few_rows_on_each_rank_is_no_copy(ranks):
    found, alone = ranks[0]["few tight"]
    assert_close(found.max(), alone, rtol=1e-6, atol=0)


def test_small_clusters_on_one_rank_are_found(ranks):
    for found in ranks:
        assert found["unequal"].tolist() == pytest.approx([900, 300, 30, 12], abs=0.1)
        assert found["wide"].tolist() == pytest.approx([900, 200, 100, 30, 12], abs=0.1)


def test_tight_points_keep_their_digits(ranks):
    x, concentration = ranks[0]["tight"]
    assert_close(concentration, tv.VonMisesFisher.fit(x).concentration)


def test_a_bad_group_is_named():
    with pytest.raises(ValueError, match=r"group must be .* process group"):
        tv.VonMisesFisher.fit(torch.eye(3), group=2)


def test_the_example_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address
    command = [*torchrun, ROOT / "examples" / "sharded_fit.py"]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=300)
    assert "sizes [0, 0, 2000, 2000]" in output and "sizes [4000, 4000, 0, 0]" in output
    fitted = json.loads(re.search(r"concentrations: (.*)", output)[1])
    assert fitted == pytest.approx([200, 200, 100, 100], rel=0.02)
