"""`torch.jit.trace`, on which Pyro's compiled inference rests."""

import pytest
import torch
from laws import LAWS
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit")

POLE = torch.tensor([0.6, 0.0, 0.8])
USES = {
    "rsample": lambda law: law.rsample((2,)),
    "log_prob": lambda law: law.log_prob(law.sample().unsqueeze(1)),
    "expand": lambda law: law.expand([law.batch_shape[0], *law.batch_shape]).rsample(),
    "entropy": lambda law: law.entropy(),
    "kl": lambda law: kl_divergence(law, tv.VonMisesFisher(POLE, 2.0)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["vmf", "natural", "uniform"])
@pytest.mark.parametrize("traced_rows", [1, 4])
def test_a_trace_follows_new_batch_sizes_seeds_and_gradients(name, use, traced_rows):
    def function(vector, scalar):
        return USES[use](LAWS[name].build(vector, scalar))

    example = torch.randn(traced_rows, 3), torch.randn(traced_rows)
    traced = torch.jit.trace(function, example, check_trace=False)
    for seed, rows in enumerate([7, 7, 7, 1]):  # TorchScript optimises after the first calls.
        inputs = torch.randn(rows, 3).requires_grad_(), torch.randn(rows).requires_grad_()
        results = []
        for run in (traced, function):
            torch.manual_seed(seed)
            value = run(*inputs)
            total = value.sin().sum() + 0 * sum(tensor.sum() for tensor in inputs)
            results.append((value, torch.autograd.grad(total, inputs)))
        assert_close(*results)


def test_shapes_that_do_not_match_are_named_while_tracing():
    with pytest.raises(ValueError, match=r"loc and concentration.*\(4,\) and \(5,\)"):
        torch.jit.trace(
            lambda loc, k: tv.VonMisesFisher(loc, k).mean, (POLE.expand(4, 3), torch.ones(5))
        )
