"""The programs that each release exported run in this one. `test_stored.py` writes them."""

from pathlib import Path

import programs
import pytest
import torch
from torch.testing import assert_close

import torch_vmf as tv

FOLDER = Path(__file__).parent / "stored"


@pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:The given buffer is not writable")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt2")), ids=lambda path: path.stem)
def test_stored_programs_keep_their_values_and_gradients(path):
    args, found = [arg.requires_grad_() for arg in programs.arguments()], []
    for function in (torch.export.load(path).module(), programs.results):
        torch.manual_seed(0)
        with tv.use_backend("portable"):
            found.append(programs.with_gradients(function(*args), args))
    stored, new = found
    assert_close(stored, {name: new[name] for name in stored})
