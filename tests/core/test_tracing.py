"""`torch.jit.trace`, on which Pyro's compiled inference rests."""

import pytest
import torch
from laws import LAWS
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = [
    pytest.mark.torchscript,
    pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning"),
]

POLE = torch.tensor([0.6, 0.0, 0.8])
USES = {
    "rsample": lambda law: law.rsample((2,)),
    "log_prob": lambda law: law.log_prob(law.sample().unsqueeze(1)),
    "expand": lambda law: law.expand([law.batch_shape[0], *law.batch_shape]).rsample(),
    "entropy": lambda law: law.entropy(),
    "kl": lambda law: kl_divergence(law, tv.VonMisesFisher(POLE, 2.0)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["vmf", "natural", "uniform", "power"])
def test_a_trace_follows_new_batch_sizes_seeds_and_gradients(name, use):
    def function(vector, scalar):
        return USES[use](LAWS[name].build(vector, scalar))

    example = torch.randn(1, 3), torch.randn(1)  # A size of 1 tempts code to take a shortcut.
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


def test_tracing_a_vmf_raises_no_warning(recwarn):
    for use in USES.values():
        function = lambda *inputs, use=use: use(LAWS["vmf"].build(*inputs))
        torch.jit.trace(function, (torch.randn(4, 3), torch.randn(4)), check_trace=False)
    assert not [str(w.message) for w in recwarn if w.category is torch.jit.TracerWarning]


@pytest.mark.parametrize("log_g", [torch.clone, lambda u: (u > 0.5).double().log()])
def test_a_traced_quadrature_adapts_to_new_parameters(log_g):
    def peak(k):
        return tv.Saw(POLE, k, log_g).log_prob_wrt_uniform(POLE)

    k = torch.tensor([0.6, 3.0, 1e3, 1e8], dtype=torch.float64)
    # At d = 3 the cosine is uniform, so the mass of exp(k t), or of a cap, is elementary.
    exact = (-2 * k / torch.expm1(-2 * k) if log_g is torch.clone else 2 / (1 - 0.5 / k)).log()
    assert_close(torch.jit.trace(peak, k[1:2], check_trace=False)(k), exact, atol=1e-6, rtol=0)


def test_shapes_that_do_not_match_are_named_while_tracing():
    with pytest.raises(ValueError, match=r"loc and concentration.*\(4,\) and \(5,\)"):
        torch.jit.trace(
            lambda loc, k: tv.VonMisesFisher(loc, k).mean, (POLE.expand(4, 3), torch.ones(5))
        )


def test_traced_quantiles_follow_a_new_batch_size():
    def median(k):
        return tv.VonMisesFisher(POLE, k).angle.icdf(0.5)

    k = torch.tensor([0.1, 30.0, 1e4])
    assert_close(torch.jit.trace(median, torch.ones(1), check_trace=False)(k), median(k))


def test_a_traced_saw_has_the_gradients_of_the_vmf():
    def score(law):
        return lambda k, x: law(POLE, k).log_prob(x)

    saw = score(lambda *args: tv.Saw(*args, torch.clone))
    traced = torch.jit.trace(saw, (torch.ones(1), POLE.expand(2, 1, 3)), check_trace=False)
    for rows in (1, 4):
        k, x = (5 * torch.rand(rows)).requires_grad_(), torch.eye(3)[:, None].repeat(1, 4, 1)
        inputs = k, x.requires_grad_()
        results = [run(*inputs) for run in (traced, score(tv.VonMisesFisher))]
        assert_close(*((value, torch.autograd.grad(value.sum(), inputs)) for value in results))
