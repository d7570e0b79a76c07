"""The Pyro classes keep Pyro's conventions."""

import inspect
import math
import pickle
import subprocess
import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
import truth
from pyro import poutine
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.infer.reparam import ConjugateReparam
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch.distributions import Distribution, kl_divergence
from torch.testing import assert_close

import torch_vmf as tv
import torch_vmf.pyro as tvp

NAMES = [
    name
    for name in tv.__all__
    if inspect.isclass(law := getattr(tv, name)) and issubclass(law, Distribution)
]
DERIVED = [
    *"VonMisesFisher.angle Saw.radial PowerSpherical.angle SphericalUniform.radial".split(),
    "Watson.angle",
    *(f"dot_product_laws.{field}" for field in ("cosine", "unit", "logit")),
]
each_class = pytest.mark.parametrize("name", NAMES)
each_law = pytest.mark.parametrize("name", NAMES + DERIVED)


def arguments(name):
    """What a law is built from, by the names of its parameters. Tensors have a batch of 4."""
    components = (5,) if "Mixture" in name else ()
    known = {
        "dim": 3,
        "loc": truth.directions(4, *components, 3, dtype=torch.float32),
        "concentration": 1 + torch.rand(4, *components),
        "logits": torch.randn(4, *components),
        "natural": torch.randn(4, 3, 3),
        "matrix": torch.randn(4, 3, 3),
        "frame": tv.StiefelUniform(3, 3).sample((4,)),
        "ovalness": torch.randn(4),
        "rows": 3,
        "columns": 3,
        "log_g": torch.tanh,
    }
    return {
        key: known[key] for key in inspect.signature(getattr(tv, name)).parameters & known.keys()
    }


def twins(name):
    """A Pyro law and the plain one, with the same parameters."""
    maker, _, part = name.partition(".")
    given = arguments(maker)
    laws = (getattr(package, maker)(**given) for package in (tvp, tv))
    return [(getattr(law, part) if part else law).expand([4]) for law in laws]


@each_class
def test_every_distribution_has_a_twin(name):
    twin = getattr(tvp, name)
    assert name in tvp.__all__ and twin.__name__ == name
    assert issubclass(twin, getattr(tv, name)) and issubclass(twin, TorchDistributionMixin)
    assert twin.__doc__ == getattr(tv, name).__doc__


@each_law
@pytest.mark.slow
def test_plates_events_and_masks(name):
    law, plain = twins(name)
    with poutine.trace() as tracer, pyro.plate("rows", 2, dim=-2):
        x = pyro.sample("x", law)
    expanded = tracer.trace.nodes["x"]["fn"]
    assert type(expanded) is type(law) and x.shape == expanded.shape() == law.shape((2,))
    expected, mask = plain.log_prob(x), torch.tensor([True, False, True, False])
    assert_close(expanded.log_prob(x), expected)
    assert_close(law.expand_by([2]).to_event(1).log_prob(x), expected.sum(-1))
    assert_close(law.mask(mask).log_prob(x), expected * mask)


@pytest.mark.parametrize("name", [name for name in NAMES if "Uniform" not in name])
def test_gradients_survive_the_tracking_of_dependencies(name):
    """`TraceGraph_ELBO` wraps all that follows from a sample that is not reparameterised."""
    given, x = arguments(name), twins(name)[1].sample()
    leaves = {key: value.requires_grad_() for key, value in given.items() if torch.is_tensor(value)}

    def gradients(sites):
        torch.manual_seed(0)
        law = getattr(tvp, name)(**given | track_provenance(leaves, sites))
        total = law.log_prob(track_provenance(x, sites)).sum() + law().sum()
        assert get_provenance(total) == sites
        return torch.autograd.grad(detach_provenance(total), list(leaves.values()))

    assert_close(gradients(frozenset("z")), gradients(frozenset()))


def test_a_mixture_has_pyro_components_and_takes_as_many_particles():
    law = tvp.VonMisesFisherMixture(torch.zeros(3), torch.eye(3), torch.ones(3, 1))
    assert pyro.sample("x", law.components).shape == (3, 3, 3)


@each_law
def test_pickling(name):
    law, plain = twins(name)
    loaded, x = pickle.loads(pickle.dumps(law)), plain.sample()
    assert type(loaded) is type(law)
    assert_close(loaded.log_prob(x), plain.log_prob(x))
    wrapped = pickle.loads(pickle.dumps(law.mask(True).to_event(1)))
    assert_close(wrapped.log_prob(x), plain.log_prob(x).sum())


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "PowerSpherical Saw VonMisesFisherMixture Watson Bingham Kent StiefelUniform"),
        ("", "MatrixVonMisesFisher MatrixFisherSO3"),
        ("._angular", "Angle Radial UnitRadial LogitRadial dot_product_laws"),
        ("._conjugate", "VonMisesFisher SphericalUniform"),
        ("._guide", "AutoVonMisesFisher"),
        ("._rotations", "MatrixFisherSO3 AutoMatrixFisher"),
        ("._square_frames", "square_frames"),
    ],
)
def test_what_a_released_pickle_can_name_is_found(module, names):
    for name in names.split():
        found = pickle.loads(f"ctorch_vmf.pyro{module}\n{name}\n.".encode())
        assert (getattr(found, "__name__", None) or found.__reduce__()) == name


@each_class
def test_inferred_shapes_are_the_real_ones(name):
    twin, given = getattr(tvp, name), arguments(name)
    tensors = [key for key, value in given.items() if torch.is_tensor(value)]
    if not tensors:
        with pytest.raises(NotImplementedError, match="no tensor"):
            twin.infer_shapes(dim=())
    for key in tensors:
        wider = given | {key: torch.stack([given[key]] * 2)}
        law = twin(**wider)
        shapes = twin.infer_shapes(**{key: tuple(wider[key].shape) for key in tensors})
        assert shapes == (law.batch_shape, law.event_shape)


def test_a_mixture_infers_its_shapes_with_a_shared_concentration():
    assert tvp.VonMisesFisherMixture.infer_shapes((2, 1, 5), (4, 5, 3), ()) == ((2, 4), (3,))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"loc": (4, 3), "concentration": (5,)}, "loc and concentration do not match"),
        ({"loc": (), "concentration": ()}, "loc needs a shape"),
        ({"loc": (3,)}, "concentration needs a shape"),
    ],
)
def test_bad_shapes_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        tvp.VonMisesFisher.infer_shapes(**shapes)


@pytest.mark.parametrize("name", [name for name in NAMES if "concentration" in arguments(name)])
def test_a_column_of_concentrations_broadcasts(name):
    given = arguments(name)
    given["concentration"] = given["concentration"].unsqueeze(1)
    assert getattr(tvp, name)(**given).batch_shape == (4, 4)
    spoil = torch.nan if name == "Watson" else -1  # which may be negative
    with pytest.raises(ValueError, match="concentration"):
        getattr(tvp, name)(**given | {"concentration": spoil * given["concentration"]})


@each_law
def test_reparameterisation_can_be_turned_off_for_one_law(name, monkeypatch):
    (law, plain), calls = twins(name), []
    monkeypatch.setattr(type(law), "rsample", lambda self, *_: calls.append(self) or plain.sample())
    monkeypatch.setattr(type(law), "sample", lambda self, *_: plain.sample())
    with pyro.plate("rows", 4):
        pyro.sample("x", law.expand([4]).has_rsample_(False))
        assert not calls
        pyro.sample("y", law)
    assert len(calls) == plain.has_rsample


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(getattr(tv, name), "fit")])
def test_a_fit_is_a_pyro_law(name):
    x, twin = twins(name)[1].sample((30,))[:, 0], getattr(tvp, name)
    assert type(twin.fit(x, 1) if "Mixture" in name else twin.fit(x)) is twin


def test_a_law_from_natural_parameters_is_a_pyro_law_with_gradients():
    law = tvp.VonMisesFisher.from_natural(torch.ones(3, requires_grad=True))
    assert type(law) is tvp.VonMisesFisher and pyro.sample("x", law).requires_grad
    assert not pyro.sample("x", law.has_rsample_(False)).requires_grad


@each_class
@pytest.mark.filterwarnings("error:Ambiguous")
def test_every_divergence_of_the_plain_laws_is_dispatched(name):
    p, plain_p = twins(name)
    for q, plain_q in map(twins, NAMES):
        try:
            expected = kl_divergence(plain_p, plain_q)
        except NotImplementedError:  # which tells Pyro to estimate it from samples
            with pytest.raises(NotImplementedError):
                kl_divergence(p, q)
        else:
            assert_close(kl_divergence(p, q), expected)


def test_divergences_pass_through_events_and_masks():
    (p, plain_p), (q, plain_q) = twins("VonMisesFisher"), twins("VonMisesFisher")
    expected, mask = kl_divergence(plain_p, plain_q), torch.tensor([True, False, True, False])
    assert_close(kl_divergence(p, plain_q), expected)
    assert_close(kl_divergence(p.to_event(1), q.to_event(1)), expected.sum())
    assert_close(kl_divergence(p.mask(mask), q.mask(mask)), expected * mask)


@pytest.mark.parametrize("name", [*NAMES, *DERIVED, "Normal"])
@pytest.mark.filterwarnings("error:Ambiguous")
def test_a_delta_keeps_its_jacobian_against_our_laws_alone(name):
    law, kept = (dist.Normal(torch.zeros(4), 1.0), 0) if name == "Normal" else (twins(name)[0], 0.5)
    x = law.sample()
    masked, joint = law.mask(torch.ones(4, dtype=torch.bool)), law.to_event(1)
    wrapped = [masked, joint, masked.to_event(1), joint.mask(True), joint.to_event(-1)]
    for q in (law, *wrapped, *(q.expand_by([1]) for q in wrapped)):
        delta = dist.Delta(x, log_density=0.5, event_dim=q.event_dim)
        assert_close(kl_divergence(delta, q), kept - q.log_prob(x))


def test_every_divergence_that_we_register_is_of_a_law_of_ours():
    is_ours = lambda thing: thing.__module__.startswith("torch_vmf")
    for types, rule in torch.distributions.kl._KL_REGISTRY.items():
        assert not is_ours(rule) or any(map(is_ours, types)), types


@pytest.mark.parametrize("dim", [2, 3, 32])
@pytest.mark.parametrize(("first", "second"), [(2, 3), (0, 0), (0, 5), (1e-3, 0.1), (1e5, 30)])
def test_conjugate_update(dim, first, second):
    a, b = truth.directions(2, dim)
    law = tvp.VonMisesFisher(a, first).expand([2])
    updated, log_normalizer = law.conjugate_update(tv.VonMisesFisher(b, second))
    natural = first * a + second * b
    exact = truth.log_partition(dim, natural.norm().item()) - truth.log_area(dim)
    exact -= truth.log_partition(dim, first) + truth.log_partition(dim, second)
    assert type(updated) is tvp.VonMisesFisher
    assert_close(updated.concentration[:, None] * updated.loc, natural.expand(2, dim))
    assert log_normalizer.tolist() == pytest.approx([float(exact)] * 2, abs=1e-9)


@pytest.mark.parametrize("opposed", [False, True])
def test_the_gradient_of_the_conjugate_normaliser(opposed):
    def log_normalizer(*naturals):
        first, second = map(tvp.VonMisesFisher.from_natural, naturals)
        return first.conjugate_update(second)[1]

    a, b = 3 * truth.directions(2, 3)
    b = -a if opposed else b
    assert torch.autograd.gradcheck(log_normalizer, (a.requires_grad_(), b.requires_grad_()))


def test_the_uniform_law_changes_nothing_in_a_product():
    uniform, vmf = twins("SphericalUniform")[0], twins("VonMisesFisher")[0]
    for first, second, product in [(uniform, vmf, vmf), (vmf, uniform, vmf), (uniform,) * 3]:
        updated, log_normalizer = first.conjugate_update(second)
        assert_close(updated.mean, product.mean)
        assert_close(log_normalizer, torch.full((4,), -float(truth.log_area(3))))


def test_a_conjugate_update_in_half_precision_keeps_its_concentration():
    law = tvp.VonMisesFisher(torch.tensor([0.0, 1.0]).half(), 1e5)
    assert law.conjugate_update(law)[0].concentration == 2e5


def test_what_is_not_conjugate_is_refused():
    law = twins("VonMisesFisher")[0]
    with pytest.raises(NotImplementedError, match="not conjugate to ProjectedNormal"):
        law.conjugate_update(dist.ProjectedNormal(torch.ones(3)))
    with pytest.raises(ValueError, match=r"dimension 3, but .* 4"):
        law.conjugate_update(tvp.SphericalUniform(4))


def test_conjugate_reparam_collapses_a_direction():
    loc, x = truth.directions(2, 3)

    @poutine.reparam(config={"mu": ConjugateReparam(tvp.VonMisesFisher(x, 4.0))})
    def model():
        pyro.sample(
            "x", tvp.VonMisesFisher(pyro.sample("mu", tvp.VonMisesFisher(loc, 2)), 4), obs=x
        )

    exact = truth.log_partition(3, (2 * loc + 4 * x).norm().item()) - truth.log_area(3)
    exact -= truth.log_partition(3, 2) + truth.log_partition(3, 4)
    assert poutine.trace(model).get_trace().log_prob_sum().item() == pytest.approx(float(exact))


def test_without_pyro_the_import_says_how_to_install_it():
    code = "import sys; sys.modules['pyro'] = None; import torch_vmf.pyro"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install "torch-vmf[pyro]"' in error.splitlines()[-1]


def test_a_masked_row_stays_out_of_the_score_function():
    """Pyro weighs each row's score by the terms that all rows share, even if the row is masked."""
    k = torch.tensor([2.0, 5.0, math.nan], requires_grad=True)

    def rows(concentration):
        law = tvp.VonMisesFisher(torch.eye(3)[0], concentration, validate_args=False)
        with pyro.plate("rows", 3), poutine.mask(mask=k.isfinite()):
            return pyro.sample("z", law.has_rsample_(False))

    def model():
        pyro.factor("shared", torch.tensor(-1.0))
        rows(1.0)

    with pyro.validation_enabled(False):
        loss = pyro.infer.Trace_ELBO().differentiable_loss(model, lambda: rows(k))
    (gradient,) = torch.autograd.grad(loss, k)
    assert loss.isfinite() and gradient[:2].isfinite().all() and gradient[:2].ne(0).all()
    assert gradient[2] == 0
