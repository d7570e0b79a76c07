"""Properties of every law over random shapes, strides, dtypes and extreme parameters."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from laws import LAWS, PARTS
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = pytest.mark.slow

seeded = settings(
    max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
LAYOUTS = [
    lambda t: t,
    lambda t: torch.stack([t, -t], -1)[..., 0],  # gaps between entries
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@st.composite
def problems(draw, entry):
    """A law's inputs, with scales from 0 to its largest, and a sample shape."""
    batch, dtype = draw(shapes), draw(st.sampled_from(DTYPES))
    event = entry.space.event_shape(draw(st.sampled_from([2, 3, 4, 17, 300])))
    count, top = math.prod(batch), math.log(min(entry.largest, torch.finfo(dtype).max / 8))
    logs = st.sampled_from([-math.inf, -30.0, 0.0, top]) | st.floats(-5, top)
    scalar = torch.tensor(draw(st.lists(logs, min_size=count, max_size=count))).view(batch)
    torch.manual_seed(draw(st.integers(0, 2**16)))
    vector = torch.randn(*batch, *event) / math.prod(event) ** 0.5
    return vector.to(dtype), scalar.to(dtype), draw(shapes)


def check(entry, vector, scalar, sample_shape, layout):
    args = [layout(tensor).detach().requires_grad_() for tensor in (vector, scalar)]
    law, eps = entry.build(*args), torch.finfo(vector.dtype).eps
    x = (law.rsample if law.has_rsample else law.sample)(sample_shape)
    assert (x.shape, x.dtype) == (sample_shape + vector.shape, vector.dtype)
    columns = x.double() if len(law.event_shape) == 2 else x.double().unsqueeze(-1)
    gram = columns.mT @ columns
    assert (gram - torch.eye(gram.shape[-1])).abs().max() < 8 * max(eps, 1e-15)

    log_prob = law.log_prob(layout(x))
    assert log_prob.isfinite().all()
    dense = entry.build(vector, scalar)
    if vector.dtype == torch.float64:  # Other dtypes round `normalize` differently by layout.
        assert_close(log_prob, dense.log_prob(x), rtol=1e-7, atol=1e-7)
    if entry.has_parameters and "mode" not in entry.lacks:
        slack = 1e-5 * (1 + log_prob.abs()) + eps**2 * scalar.double().exp()
        assert (law.log_prob(law.mode) >= log_prob - slack).all()
    if "kl_to_uniform" not in entry.lacks:
        kl = PARTS["kl_to_uniform"](law, entry.space, x.new_zeros(law.event_shape))
        assert (kl >= 0).all() and kl.isfinite().all()
    assert (
        law.mean.double().square().flatten(-len(law.event_shape)).sum(-1)
        <= gram.shape[-1] * (1 + 4 * eps)
    ).all()
    if entry.has_parameters and vector.dtype != torch.float16:  # whose gradients can overflow
        total = log_prob.sum() + x.sum()
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(total, args))
    assert_close(args, [vector, scalar], rtol=0, atol=0)


@pytest.mark.parametrize("name", LAWS)
@seeded
@given(data=st.data())
def test_every_law(name, backend, data):
    entry = LAWS[name]
    check(entry, *data.draw(problems(entry)), data.draw(st.sampled_from(LAYOUTS)))


@pytest.mark.parametrize("name", ["vmf", "natural", "power", "saw"])
@seeded
@given(data=st.data())
def test_a_batch_scores_as_its_members_do_and_ignores_the_basis(name, data):
    entry = LAWS[name]
    vector, scalar, _ = data.draw(problems(entry))
    vector, scalar = vector.double(), scalar.double()
    x = entry.build(vector, scalar).sample()
    order, first = torch.randperm(x.shape[-1]), (0,) * scalar.dim()
    alone = entry.build(-vector[first][order], scalar[first]).log_prob(-x[first][order])
    assert_close(entry.build(vector, scalar).log_prob(x)[first], alone, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "spoil"),
    [("_draw", lambda x: 1.001 * x), ("_log_density", torch.neg), ("_kl_to_uniform", torch.neg)],
)
def test_planted_errors_are_caught(method, spoil, monkeypatch):
    right = getattr(tv.VonMisesFisher, method)
    problem = LAWS["vmf"], torch.randn(3, 4), torch.ones(3), (2,), LAYOUTS[0]
    check(*problem)
    monkeypatch.setattr(tv.VonMisesFisher, method, lambda *args: spoil(right(*args)))
    with pytest.raises(AssertionError):
        check(*problem)
