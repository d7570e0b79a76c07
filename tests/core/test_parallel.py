"""Modules that return and take laws train on two ranks as in one process."""

import parallel
import pytest
from ranks import run_ranks
from torch.testing import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(parallel, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("head", parallel.HEADS)
def test_every_wrapper_trains_as_one_process_does(ranks, head):
    expected = dict.fromkeys(parallel.WRAPPERS, parallel.train(head))
    for found in ranks:
        assert_close({name: found[head, name] for name in expected}, expected, rtol=0, atol=1e-12)


def test_every_rank_gets_the_fit_by_labels_of_one_process(ranks):
    assert_close([found["labels"] for found in ranks], [parallel.fit_by_labels()] * 2)
