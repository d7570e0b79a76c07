"""Every law in `laws.LAWS` behaves as torch's own distributions do."""

import copy
import pickle

import pytest
import torch
import truth
from laws import LAWS, PARTS, VARIANCES
from torch._functorch import config as compiler_config
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.distributions import Categorical, Independent, MixtureSameFamily, kl_divergence
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_vmf as tv

pytestmark = pytest.mark.on_device
DIM = 4
FIRST_MOMENTS = "entropy", "kl_to_uniform", "kl_to_other", "kl_from_uniform", "mean"


def fixture_of(names, exhaustive=()):
    cases = [
        pytest.param((name, backend), marks=[pytest.mark.exhaustive] * (name in exhaustive))
        for name in names
        for backend in LAWS[name].backends
    ]

    @pytest.fixture(params=cases, ids="-".join)
    def fixture(request):
        name, backend = request.param
        with tv.use_backend(backend):
            yield LAWS[name]

    return fixture


LEARNABLE = [name for name in LAWS if LAWS[name].has_parameters]
# Inductor takes from half a minute to several minutes over each of these.
LONG_GRAPHS = "power", "cauchy", "saw", "mixture", "watson", "bingham", "kent", "rotations"
entry, learnable = fixture_of(LAWS), fixture_of(LEARNABLE)
compilable = fixture_of(LEARNABLE, exhaustive=["saw"])


def inputs(entry, *batch, dtype=torch.float64, dim=DIM, requires_grad=False):
    """Concentrations on both sides of 1, where formulas change."""
    scalar = torch.linspace(-2.5, 2, torch.Size(batch).numel()).view(batch).to(dtype)
    vector = torch.randn(*batch, *entry.space.event_shape(dim)).to(dtype)
    return vector.requires_grad_(requires_grad), scalar.requires_grad_(requires_grad)


def points(entry, *batch, dim=DIM):
    return entry.space.points(*batch, *entry.space.event_shape(dim))


def exact_parts(entry, law, x, names=FIRST_MOMENTS + VARIANCES):
    """Everything about a law that is not random."""
    pairwise = law.log_prob(x[(slice(None), *[None] * len(law.batch_shape))])
    parts = [PARTS[name](law, entry.space, x[0]) for name in names if name not in entry.lacks]
    return law.log_prob(x[0]), law.log_prob_wrt_uniform(x[0]), pairwise, *parts


def draw(law, *args, **kwargs):
    """Samples, with gradients if the law has them."""
    return (law.rsample if law.has_rsample else law.sample)(*args, **kwargs)


def step(entry, vector, scalar):
    """A training step's loss for each batch member."""
    law = entry.build(vector, scalar)
    x = draw(law)
    entries = x.flatten(-len(law.event_shape))
    loss = entries[..., 0] * entries[..., 1] + law.log_prob(x)
    if "kl_to_uniform" in entry.lacks:
        return loss
    return loss + 2 * PARTS["kl_to_uniform"](law, entry.space, x.new_zeros(law.event_shape))


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def value_and_gradients(function, *args):
    value = seeded(function, *args)
    return value, *torch.autograd.grad(value.sum(), args)


@pytest.mark.parametrize(
    ("batch", "sample_shape"), [((), ()), ((), (0,)), ((3,), ()), ((0,), (5,)), ((2, 3), (2, 1))]
)
def test_shapes(entry, batch, sample_shape):
    assert_shapes_and_dtypes(entry, batch, sample_shape, torch.float64)


def test_dtypes(entry, dtype):
    assert_shapes_and_dtypes(entry, (3,), (5,), dtype)


def assert_shapes_and_dtypes(entry, batch, sample_shape, dtype):
    law = entry.build(*inputs(entry, *batch, dtype=dtype))
    event, wide = entry.space.event_shape(DIM), torch.promote_types(dtype, torch.float32)
    assert (law.batch_shape, law.event_shape) == (batch, event)
    x = law.sample(sample_shape)
    assert (x.shape, x.dtype) == ((*sample_shape, *batch, *event), dtype)
    assert law.support.check(x).all()
    assert (law.log_prob(x).shape, law.log_prob(x).dtype) == ((*sample_shape, *batch), wide)
    expected = dict.fromkeys(("mean", "mode", "variance"), ((*batch, *event), dtype))
    expected |= {"entropy": (batch, wide), "covariance_matrix": ((*batch, *event, *event), dtype)}
    for name in expected.keys() - entry.lacks:
        part = PARTS[name](law, entry.space, x)
        assert (part.shape, part.dtype) == expected[name], name
    assert type(law).__name__ in repr(law)


def test_what_a_law_lacks_raises(entry):
    law = entry.build(*inputs(entry, 3))
    assert law.has_rsample == ("rsample" not in entry.lacks)
    for name in entry.lacks:
        if name == "covariance_matrix" and not hasattr(type(law), name):
            continue  # Torch's base class does not declare this one.
        with pytest.raises(NotImplementedError):
            PARTS[name](law, entry.space, points(entry))


def test_an_empty_batch_has_empty_gradients(learnable):
    args = inputs(learnable, 0, requires_grad=True)
    pairwise = learnable.build(*args).log_prob(points(learnable, 3, 1))
    (step(learnable, *args).sum() + pairwise.sum()).backward()
    assert [arg.grad.shape for arg in args] == [(0, *learnable.space.event_shape(DIM)), (0,)]


def test_expand(entry):
    vector, scalar = inputs(entry, 3)
    law, x = entry.build(vector, scalar).expand((2, 3)), points(entry, 5)
    full = entry.build(torch.stack([vector, vector]), torch.stack([scalar, scalar]))
    assert_close(exact_parts(entry, law, x), exact_parts(entry, full, x))
    assert_close(seeded(law.sample, (4,)), seeded(full.sample, (4,)))
    with pytest.raises(ValueError, match="batch_shape"):
        law.expand((3,))


def test_generator(entry):
    law, untouched = entry.build(*inputs(entry, 3)), seeded(torch.rand, 5)
    first, second = (torch.Generator(untouched.device).manual_seed(7) for _ in range(2))
    x = seeded(law.sample, (5,), generator=first)
    assert torch.equal(x, draw(law, (5,), generator=second))
    assert not torch.equal(x, law.sample((5,), generator=first))
    assert torch.equal(untouched, torch.rand(5))


def test_sample_is_rsample_without_gradients(learnable, dtype):
    law = learnable.build(*inputs(learnable, 3, dtype=dtype, requires_grad=True))
    plain, attached = seeded(law.sample, (5,)), seeded(draw, law, (5,))
    assert attached.requires_grad == law.has_rsample and not plain.requires_grad
    assert_close(plain, attached)


def test_independent(entry):
    law = entry.build(*inputs(entry, 2, 3))
    joint = Independent(law, 1)
    x = draw(joint, (5,))
    assert_close(joint.log_prob(x), law.log_prob(x).sum(-1))
    if "kl_to_itself" not in entry.lacks:
        assert_close(kl_divergence(joint, joint), torch.zeros(2, dtype=torch.float64))


def test_mixture_same_family(entry):
    law, weights = (
        entry.build(*inputs(entry, 3)),
        torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64),
    )
    mixture = MixtureSameFamily(Categorical(weights), law)
    x = mixture.sample((20000,))
    assert_close(mixture.log_prob(x).exp(), law.log_prob(x[:, None]).exp() @ weights)
    assert_close(x.mean(0), mixture.mean, rtol=0, atol=0.02)
    if "variance" not in entry.lacks:
        assert_close(x.var(0), mixture.variance, rtol=0, atol=0.02)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda law: pickle.loads(pickle.dumps(law))])
def test_copies(entry, clone):
    law, x = entry.build(*inputs(entry, 3)).expand((2, 3)), points(entry, 5)
    assert_close(exact_parts(entry, law, x), exact_parts(entry, clone(law), x), rtol=0, atol=0)
    assert torch.equal(seeded(law.sample), seeded(clone(law).sample))


def test_nothing_differentiable_is_cached():
    loc, kappa = truth.directions(3, DIM).requires_grad_(), torch.ones(()).requires_grad_()
    x = truth.directions(5, DIM)
    for law in (tv.VonMisesFisher(loc, kappa), tv.VonMisesFisher.from_natural(loc)):
        with torch.no_grad():
            exact_parts(LAWS["vmf"], law, x)
        for _ in range(2):
            for part in exact_parts(LAWS["vmf"], law, x):
                part.sum().backward()
        copy.deepcopy(law)


def test_a_law_may_be_used_again(learnable):
    args, x = inputs(learnable, 3, requires_grad=True), points(learnable, 5)
    law = learnable.build(*args)
    with torch.no_grad():
        exact_parts(learnable, law, x)
    gradients = [
        [
            torch.autograd.grad(part.sum(), args, retain_graph=True, materialize_grads=True)
            for part in exact_parts(learnable, one, x)
        ]
        for one in (law, learnable.build(*args))
    ]
    assert_close(*gradients)


def test_inputs_are_left_alone_and_may_be_non_contiguous(learnable):
    vector, scalar = (
        t.transpose(0, -1).contiguous().transpose(0, -1)[::2] for t in inputs(learnable, 6)
    )
    x = points(learnable, 5).mT.contiguous().mT
    dense = [tensor.contiguous() for tensor in (vector, scalar, x)]
    assert_close(
        learnable.build(vector, scalar).log_prob(x[:, None]),
        learnable.build(*dense[:2]).log_prob(dense[2][:, None]),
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
@pytest.mark.slow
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


@pytest.mark.slow
def test_first_and_second_derivatives_match_differences(learnable):
    def parts(vector, scalar, x, **names):
        return exact_parts(learnable, learnable.build(vector, scalar), x, **names)

    args = (*inputs(learnable, 3, requires_grad=True), points(learnable, 2).requires_grad_())
    assert gradcheck(parts, args, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    without_variances = lambda *args: parts(*args, names=FIRST_MOMENTS)
    assert gradgradcheck(without_variances, args, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_of_exact_parts(entry):
    (vector, scalar), x = inputs(entry, 3, 2), points(entry, 3, 5)
    mapped = vmap(lambda v, s, x: exact_parts(entry, entry.build(v, s), x), (1, 0, 0))
    looped = [
        exact_parts(entry, entry.build(v, s), y) for v, s, y in zip(vector, scalar, x, strict=True)
    ]
    expected = [torch.stack(parts) for parts in zip(*looped, strict=True)]
    assert_close(mapped(vector.transpose(0, 1), scalar, x), expected)


def test_vmap_of_samples(entry):
    vector, scalar = inputs(entry, 3)

    def many(vector, scalar):
        return draw(entry.build(vector, scalar), (20000,))

    x = vmap(many, randomness="different")(vector, scalar)
    assert_close(x.mean(1), entry.build(vector, scalar).mean, rtol=0, atol=0.02)
    x = vmap(lambda _: many(vector[0], scalar[0]), randomness="different")(scalar)
    assert not torch.equal(x[0], x[1])
    looped = torch.stack([seeded(many, *member) for member in zip(vector, scalar, strict=True)])
    assert_close(seeded(vmap(many, randomness="same"), vector, scalar), looped)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(many)(vector, scalar)


def test_gradients_for_each_example(learnable):
    args = inputs(learnable, 3, requires_grad=True)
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
    args, tangents = inputs(learnable, 3, requires_grad=True), inputs(learnable, 3)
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
@pytest.mark.slow
def test_autocast_changes_no_result(learnable, low):
    args = inputs(learnable, 30, dtype=torch.float32, dim=40, requires_grad=True)
    x = points(learnable, 20, dim=40).float()

    def run():
        pairwise = lambda *args: (
            step(learnable, *args) + learnable.build(*args).log_prob(x[:, None])
        )
        return *exact_parts(learnable, learnable.build(*args), x), *value_and_gradients(
            pairwise, *args
        )

    expected = run()
    with torch.autocast(x.device.type, low):
        assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAWS)
def test_autocast_draws_in_float32(name, dtype, device):
    with tv.use_backend("portable"):
        law = LAWS[name].build(*inputs(LAWS[name], 3, dtype=dtype))
        for each in (law, *(getattr(law, n) for n in ("angle", "radial") if hasattr(law, n))):
            expected = seeded(draw, each.to(torch.promote_types(dtype, torch.float32)))
            with torch.autocast(device.type, torch.bfloat16):
                assert_close(seeded(draw, each), expected, rtol=0, atol=0)
                assert each.sample().dtype == expected.dtype
                assert each.mean.dtype == each.to("meta").sample().dtype == dtype


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_leaves_the_gradient_of_tight_samples_unbiased(compiled, device):
    def score(direction, k):
        law = tv.VonMisesFisher.from_direction(direction, k)
        return law.log_prob(x := law.rsample()), x

    if compiled:
        score = torch.compile(score, fullgraph=True, backend="aot_eager")
    direction, k = torch.randn(500, 3).bfloat16(), torch.tensor(1e6, requires_grad=True)
    with tv.use_backend("portable"):
        assert score(direction, k)[1].dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16):
            log_prob, x = score(direction, k)
        log_prob.mean().backward()
    # At d = 3 the entropy is 1 + log(2 pi / k).
    assert (x.dtype, k.grad.item()) == (torch.float32, pytest.approx(1e-6, rel=1e-3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(learnable, reentrant):
    args, function = inputs(learnable, 3, requires_grad=True), lambda *args: step(learnable, *args)
    expected = value_and_gradients(function, *args)
    value = seeded(checkpoint, function, *args, use_reentrant=reentrant)
    value.sum().backward()
    assert_close((value, *(arg.grad for arg in args)), expected)


def test_inference_mode(entry):
    args = inputs(entry, 3)
    with torch.inference_mode():
        value = seeded(step, entry, *args)
    assert_close(value, seeded(step, entry, *args))


def assert_compiled_step_equals_eager(entry, sizes, dynamic):
    torch.compiler.reset()
    function = lambda *args: step(entry, *args)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for batch, dim in sizes:
        args = inputs(entry, batch, dim=dim, requires_grad=True)
        assert_close(value_and_gradients(compiled, *args), value_and_gradients(function, *args))


@pytest.mark.slow
def test_compiled_step(learnable):
    assert_compiled_step_equals_eager(learnable, [(3, DIM)], dynamic=False)


@pytest.mark.parametrize(("name", "budget"), [("vmf", 0.3), ("kent", 0.0)])
@pytest.mark.slow
def test_a_memory_budget_does_not_draw_anew_in_the_backward_pass(name, budget):
    def function(*args):
        law = LAWS[name].build(*args)
        loss = law.rsample((4,))[..., 0] ** 2 + law.log_prob(law.sample((4,)))
        if hasattr(law, "angle"):
            loss = loss + law.angle.rsample((4,)) * getattr(law, "radial", law.angle).sample((4,))
        return loss

    torch.compiler.reset()
    args = inputs(LAWS[name], 30, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with tv.use_backend("portable"), compiler_config.patch(activation_memory_budget=budget):
        assert_close(value_and_gradients(compiled, *args), value_and_gradients(function, *args))


@pytest.mark.slow
def test_a_compiled_function_draws_from_a_generator(device):
    def function(vector, scalar, generator):
        law = LAWS["vmf"].build(vector, scalar)
        x = law.rsample((4,), generator) * tv.SphericalUniform(DIM).sample((3,), generator)
        return x.sum(-1) * law.angle.rsample((), generator)

    torch.compiler.reset()
    args = inputs(LAWS["vmf"], 3, requires_grad=True)
    run = lambda f: value_and_gradients(lambda *a: f(*a, torch.Generator(device)), *args)
    with tv.use_backend("portable"):
        assert_close(run(torch.compile(function, backend="aot_eager")), run(function))


@pytest.mark.slow
def test_compiled_step_with_dynamic_shapes(compilable):
    assert_compiled_step_equals_eager(compilable, [(3, DIM), (5, 7)], dynamic=True)


@pytest.mark.slow
def test_compiled_transforms_and_checkpoints(compilable):
    torch.compiler.reset()
    args = inputs(compilable, 3, requires_grad=True)
    function = lambda *args: step(compilable, *args).sum()
    expected = value_and_gradients(function, *args)
    compiled = lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")
    saving = compiled(lambda *args: checkpoint(function, *args, use_reentrant=False))
    assert_close(value_and_gradients(saving, *args), expected)
    args = tuple(arg.detach() for arg in args)
    assert_close(seeded(compiled(grad(function, (0, 1))), *args), expected[1:])
    along = seeded(compiled(lambda *args: jvp(function, args, expected[1:])[1]), *args)
    assert_close(along, sum(gradient.square().sum() for gradient in expected[1:]))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in LONG_GRAPHS)) for name in LAWS],
)
@pytest.mark.slow
def test_inductor(name):
    torch.compiler.reset()
    entry = LAWS[name]

    def function(vector, scalar, x):
        law = entry.build(vector, scalar).expand((2, 3))
        return exact_parts(entry, law, x), draw(law, (10000,)), draw(law, (10000,))

    args = (*inputs(entry, 3, dtype=torch.float32, requires_grad=True), points(entry, 5).float())
    compiled, mean = torch.compile(function, fullgraph=True), entry.build(*args[:2]).mean
    (parts, first, second), (expected, _, _) = compiled(*args), function(*args)
    assert_close(parts, expected)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(*args)[1])
    assert_close(first.mean(0), mean.expand(2, *mean.shape), rtol=0, atol=0.03)
    if entry.has_parameters:
        estimate, exact = (sum(part.sum() for part in some) for some in (parts, expected))
        if "rsample" not in entry.lacks:
            estimate, exact = estimate + first.mean(0).sum(), exact + 2 * mean.sum()
        gradients = [torch.autograd.grad(total, args[:2]) for total in (estimate, exact)]
        assert_close(*gradients, rtol=0, atol=0.06)


def test_meta_device(entry):
    args = [arg.to("meta").requires_grad_() for arg in inputs(entry, 3)]
    x = points(entry, 5)
    for meta, real in zip(
        exact_parts(entry, entry.build(*args), x.to("meta")),
        exact_parts(entry, entry.build(*inputs(entry, 3)), x),
        strict=True,
    ):
        assert (meta.is_meta, meta.shape, meta.dtype) == (True, real.shape, real.dtype)
    (step(entry, *args) + args[1]).sum().backward()
    assert args[1].grad.is_meta


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "default"), [(torch.float32, torch.float64), (torch.float64, torch.bfloat16)], ids=str
)
def test_the_default_device_and_dtype_do_not_matter(entry, dtype, default, request):
    args = inputs(entry, 3, dtype=dtype, dim=11, requires_grad=True)
    x = points(entry, 5, dim=11).to(dtype)
    function = lambda *args: step(entry, *args) + args[0].sum() + args[1]
    run = lambda: (exact_parts(entry, entry.build(*args), x), value_and_gradients(function, *args))
    expected = run()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default)
    with torch.device("meta"):
        actual = run()
    assert_close(actual, expected, rtol=0, atol=0)


def test_gradients_that_have_no_memory(learnable):
    """The derivative of `sgn` is a tensor of zeros with a null pointer."""
    args = inputs(learnable, 3, requires_grad=True)
    law = learnable.build(*args)
    x = draw(law)
    for gradient in torch.autograd.grad(x.sgn().sum() + law.log_prob(x).sgn().sum(), args):
        assert not gradient.any()
