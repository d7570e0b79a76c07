"""Every law in `laws.LAWS` behaves as torch's own distributions do."""

import copy
import pickle

import pytest
import torch
import truth
from laws import LAWS
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.distributions import Categorical, Independent, MixtureSameFamily, kl_divergence
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_vmf as tv

DIM = 4


@pytest.fixture(params=LAWS)
def build(request, backend):
    return LAWS[request.param].build


@pytest.fixture(params=[name for name, entry in LAWS.items() if entry.has_parameters])
def learnable(request, backend):
    return LAWS[request.param].build


def inputs(*batch, dtype=torch.float64, dim=DIM, requires_grad=False):
    """Concentrations on both sides of 1, where formulas change."""
    scalar = torch.linspace(-2.5, 2, torch.Size(batch).numel()).view(batch).to(dtype)
    vector = torch.randn(*batch, dim).to(dtype)
    return vector.requires_grad_(requires_grad), scalar.requires_grad_(requires_grad)


def exact_parts(law, x):
    """Everything about a law that is not random."""
    uniform = tv.SphericalUniform(x.shape[-1], device=x.device)
    other = tv.VonMisesFisher(torch.ones_like(x[0]) / x.shape[-1] ** 0.5, 3.0)
    pairwise = law.log_prob(x.view(-1, *[1] * len(law.batch_shape), x.shape[-1]))
    return (
        *(law.log_prob(x[0]), law.log_prob_wrt_uniform(x[0]), pairwise, law.entropy()),
        *(kl_divergence(law, uniform), kl_divergence(law, other), kl_divergence(uniform, law)),
        *(law.mean, law.variance, law.covariance_matrix),
    )


def step(build, vector, scalar):
    """A training step's loss for each batch member."""
    law = build(vector, scalar)
    x, uniform = law.rsample(), tv.SphericalUniform(vector.shape[-1], device=vector.device)
    return x[..., 0] * x[..., 1] + law.log_prob(x) + 2 * kl_divergence(law, uniform)


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def value_and_gradients(function, *args):
    value = seeded(function, *args)
    return value, *torch.autograd.grad(value.sum(), args)


@pytest.mark.parametrize("sample_shape", [(), (5,), (0,), (2, 1)])
@pytest.mark.parametrize("batch", [(), (3,), (0,), (2, 3)])
def test_shapes_and_dtypes(build, batch, sample_shape, dtype):
    law, wide = build(*inputs(*batch, dtype=dtype)), torch.promote_types(dtype, torch.float32)
    assert (law.batch_shape, law.event_shape) == (batch, (DIM,))
    x = law.sample(sample_shape)
    assert (x.shape, x.dtype) == ((*sample_shape, *batch, DIM), dtype)
    assert law.support.check(x).all()
    assert (law.log_prob(x).shape, law.log_prob(x).dtype) == ((*sample_shape, *batch), wide)
    assert (law.entropy().shape, law.entropy().dtype) == (batch, wide)
    for moment in (law.mean, law.mode, law.variance, law.covariance_matrix[..., 0]):
        assert (moment.shape, moment.dtype) == ((*batch, DIM), dtype)
    assert type(law).__name__ in repr(law)


def test_an_empty_batch_has_empty_gradients(learnable):
    args = inputs(0, requires_grad=True)
    pairwise = learnable(*args).log_prob(truth.directions(3, 1, DIM))
    (step(learnable, *args).sum() + pairwise.sum()).backward()
    assert [arg.grad.shape for arg in args] == [(0, DIM), (0,)]


def test_expand(build):
    vector, scalar = inputs(3)
    law, x = build(vector, scalar).expand((2, 3)), truth.directions(5, DIM)
    full = build(vector.repeat(2, 1, 1), scalar.repeat(2, 1))
    assert_close(exact_parts(law, x), exact_parts(full, x))
    assert_close(seeded(law.sample, (4,)), seeded(full.sample, (4,)))
    with pytest.raises(ValueError, match="batch_shape"):
        law.expand((3,))


def test_generator(build):
    law, state = build(*inputs(3)), torch.get_rng_state()
    first, second = (torch.Generator().manual_seed(7) for _ in range(2))
    x = law.sample((5,), generator=first)
    assert torch.equal(x, law.rsample((5,), generator=second))
    assert not torch.equal(x, law.sample((5,), generator=first))
    assert torch.equal(state, torch.get_rng_state())


def test_sample_is_rsample_without_gradients(learnable, dtype):
    law = learnable(*inputs(3, dtype=dtype, requires_grad=True))
    plain, attached = seeded(law.sample, (5,)), seeded(law.rsample, (5,))
    assert attached.requires_grad and not plain.requires_grad
    assert_close(plain, attached)


def test_independent(build):
    law = build(*inputs(2, 3))
    joint = Independent(law, 1)
    x = joint.rsample((5,))
    assert_close(joint.log_prob(x), law.log_prob(x).sum(-1))
    assert_close(kl_divergence(joint, joint), torch.zeros(2, dtype=torch.float64))


def test_mixture_same_family(build):
    law, weights = build(*inputs(3)), torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    mixture = MixtureSameFamily(Categorical(weights), law)
    x = mixture.sample((20000,))
    assert_close(mixture.log_prob(x).exp(), law.log_prob(x[:, None]).exp() @ weights)
    assert_close(x.mean(0), mixture.mean, rtol=0, atol=0.02)
    assert_close(x.var(0), mixture.variance, rtol=0, atol=0.02)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda law: pickle.loads(pickle.dumps(law))])
def test_copies(build, clone):
    law, x = build(*inputs(3)).expand((2, 3)), truth.directions(5, DIM)
    assert_close(exact_parts(law, x), exact_parts(clone(law), x), rtol=0, atol=0)
    assert torch.equal(seeded(law.sample), seeded(clone(law).sample))


def test_nothing_differentiable_is_cached():
    loc, kappa = truth.directions(3, DIM).requires_grad_(), torch.ones(()).requires_grad_()
    x = truth.directions(5, DIM)
    for law in (tv.VonMisesFisher(loc, kappa), tv.VonMisesFisher.from_natural(loc)):
        with torch.no_grad():
            exact_parts(law, x)
        for _ in range(2):
            for part in exact_parts(law, x):
                part.sum().backward()
        copy.deepcopy(law)


def test_inputs_are_left_alone_and_may_be_non_contiguous(learnable):
    vector, scalar = torch.randn(DIM, 6).double().T[::2], torch.randn(3, 2).double()[:, 1]
    x = truth.directions(5, DIM).T.contiguous().T
    dense = [tensor.contiguous() for tensor in (vector, scalar, x)]
    assert_close(
        learnable(vector, scalar).log_prob(x[:, None]),
        learnable(*dense[:2]).log_prob(dense[2][:, None]),
    )
    assert_close(
        *(
            value_and_gradients(
                lambda *a: step(learnable, *a), *(t.detach().requires_grad_() for t in args)
            )
            for args in ((vector, scalar), dense[:2])
        )
    )
    assert_close([vector, scalar, x], dense, rtol=0, atol=0)


@pytest.mark.parametrize(
    "view", [lambda t: t[::2, 1:-1], lambda t: t[:3, ::3], lambda t: t[:1, :4].expand(3, 4)]
)
def test_parameters_may_be_any_view(view, backend):
    loc, kappa = view(torch.randn(6, 12)), torch.rand(3, 2)[:, 0]
    x = truth.directions(5, 1, loc.shape[-1])
    results = []
    for args in ((loc, kappa), (loc.contiguous(), kappa.contiguous())):
        args = [arg.detach().requires_grad_() for arg in args]
        law = tv.VonMisesFisher(*args, validate_args=False)
        value = seeded(law.rsample, (5,))[..., 0] + law.log_prob(x) + law.log_prob(x[0])
        results.append((value, torch.autograd.grad(value.sum(), args)))
    assert_close(*results)


def test_first_and_second_derivatives_match_differences(learnable):
    def parts(vector, scalar, x):
        return exact_parts(learnable(vector, scalar), x)

    args = (*inputs(3, requires_grad=True), truth.directions(2, DIM).requires_grad_())
    assert gradcheck(parts, args, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    without_variances = lambda *args: parts(*args)[:-2]
    assert gradgradcheck(without_variances, args, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_of_exact_parts(build):
    (vector, scalar), x = inputs(3, 2), truth.directions(3, 5, DIM)
    mapped = vmap(lambda v, s, x: exact_parts(build(v, s), x), (1, 0, 0))
    looped = [exact_parts(build(v, s), y) for v, s, y in zip(vector, scalar, x, strict=True)]
    expected = [torch.stack(parts) for parts in zip(*looped, strict=True)]
    assert_close(mapped(vector.transpose(0, 1), scalar, x), expected)


def test_vmap_of_samples(build):
    vector, scalar = inputs(3)

    def draw(vector, scalar):
        return build(vector, scalar).rsample((20000,))

    x = vmap(draw, randomness="different")(vector, scalar)
    assert_close(x.mean(1), build(vector, scalar).mean, rtol=0, atol=0.02)
    x = vmap(lambda _: draw(vector[0], scalar[0]), randomness="different")(scalar)
    assert not torch.equal(x[0], x[1])
    looped = torch.stack([seeded(draw, *member) for member in zip(vector, scalar, strict=True)])
    assert_close(seeded(vmap(draw, randomness="same"), vector, scalar), looped)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(draw)(vector, scalar)


def test_gradients_for_each_example(learnable):
    args = inputs(3, requires_grad=True)
    function = lambda *args: step(learnable, *args)
    expected = value_and_gradients(function, *args)[1:]
    torch.manual_seed(1)
    mapped = vmap(grad(function, (0, 1)), randomness="same")(*args)
    looped = [seeded(grad(function, (0, 1)), *member) for member in zip(*args, strict=True)]
    assert_close(mapped, [torch.stack(part) for part in zip(*looped, strict=True)])
    assert_close(seeded(grad(lambda *args: function(*args).sum(), (0, 1)), *args), expected)
    through_vmap = value_and_gradients(vmap(function, randomness="same"), *args)[1:]
    assert_close(through_vmap, mapped)


def test_every_mode_gives_the_same_derivative_of_a_step(learnable):
    args, tangents = inputs(3, requires_grad=True), inputs(3)
    function = lambda *args: step(learnable, *args).sum()
    gradients = value_and_gradients(function, *args)[1:]
    along = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    assert_close(seeded(jacrev(function, (0, 1)), *args), gradients)
    assert_close(seeded(jacfwd(function, (0, 1), randomness="same"), *args), gradients)
    assert_close(seeded(jvp, function, args, tangents)[1], along)
    assert_close(seeded(torch.autograd.functional.jvp, function, args, tangents)[1], along)
    assert_close(
        seeded(torch.autograd.functional.jacobian, function, args, vectorize=True), gradients
    )
    with forward_ad.dual_level():
        dual = seeded(function, *map(forward_ad.make_dual, args, tangents))
        assert_close(forward_ad.unpack_dual(dual).tangent, along)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_changes_no_result(learnable, low):
    args = inputs(30, dtype=torch.float32, dim=40, requires_grad=True)
    x = truth.directions(20, 40, dtype=torch.float32)

    def run():
        pairwise = lambda *args: step(learnable, *args) + learnable(*args).log_prob(x[:, None])
        return *exact_parts(learnable(*args), x), *value_and_gradients(pairwise, *args)

    expected = run()
    with torch.autocast("cpu", low):
        assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(learnable, reentrant):
    args, function = inputs(3, requires_grad=True), lambda *args: step(learnable, *args)
    expected = value_and_gradients(function, *args)
    value = seeded(checkpoint, function, *args, use_reentrant=reentrant)
    value.sum().backward()
    assert_close((value, *(arg.grad for arg in args)), expected)


def test_inference_mode(build):
    args = inputs(3)
    with torch.inference_mode():
        value = seeded(step, build, *args)
    assert_close(value, seeded(step, build, *args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_step_equals_eager(learnable, dynamic):
    torch.compiler.reset()
    function = lambda *args: step(learnable, *args)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for batch, dim in [(3, DIM), (5, 7)]:
        args = inputs(batch, dim=dim, requires_grad=True)
        assert_close(value_and_gradients(compiled, *args), value_and_gradients(function, *args))


def test_compiled_transforms_and_checkpoints(learnable):
    torch.compiler.reset()
    args = inputs(3, requires_grad=True)
    function = lambda *args: step(learnable, *args).sum()
    expected = value_and_gradients(function, *args)
    compiled = lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")
    saving = compiled(lambda *args: checkpoint(function, *args, use_reentrant=False))
    assert_close(value_and_gradients(saving, *args), expected)
    args = tuple(arg.detach() for arg in args)
    assert_close(seeded(compiled(grad(function, (0, 1))), *args), expected[1:])
    along = seeded(compiled(lambda *args: jvp(function, args, expected[1:])[1]), *args)
    assert_close(along, sum(gradient.square().sum() for gradient in expected[1:]))


@pytest.mark.parametrize("name", LAWS)
def test_inductor(name):
    torch.compiler.reset()

    def function(vector, scalar, x):
        law = LAWS[name].build(vector, scalar).expand((2, 3))
        return exact_parts(law, x), law.rsample((10000,)), law.rsample((10000,))

    args = (*inputs(3, dtype=torch.float32, requires_grad=True), truth.directions(5, DIM).float())
    compiled = torch.compile(function, fullgraph=True)
    (parts, first, second), (expected, _, _) = compiled(*args), function(*args)
    assert_close(parts, expected)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(*args)[1])
    assert_close(
        first.mean(0), LAWS[name].build(*args[:2]).mean.expand(2, 3, DIM), rtol=0, atol=0.03
    )
    if LAWS[name].has_parameters:
        estimate = sum(part.sum() for part in parts) + first.mean(0).sum()
        exact = sum(part.sum() for part in expected) + 2 * LAWS[name].build(*args[:2]).mean.sum()
        gradients = [torch.autograd.grad(total, args[:2]) for total in (estimate, exact)]
        assert_close(*gradients, rtol=0, atol=0.06)


def test_meta_device(build):
    args = [arg.to("meta").requires_grad_() for arg in inputs(3)]
    x = truth.directions(5, DIM)
    for meta, real in zip(
        exact_parts(build(*args), x.to("meta")), exact_parts(build(*inputs(3)), x), strict=True
    ):
        assert (meta.is_meta, meta.shape, meta.dtype) == (True, real.shape, real.dtype)
    (step(build, *args) + args[1]).sum().backward()
    assert args[1].grad.is_meta


def test_the_default_device_and_dtype_do_not_matter(build):
    args = inputs(3, dtype=torch.float32, dim=11, requires_grad=True)
    function = lambda *args: step(build, *args) + args[0].sum() + args[1]
    with torch.device("meta"):
        actual = value_and_gradients(function, *args)
    assert_close(actual, value_and_gradients(function, *args))
