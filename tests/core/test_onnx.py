"""A model is right in onnxruntime at any batch size, or its export raises."""

import io
import math

import methods
import mpmath
import onnxruntime
import pytest
import torch
import truth
from checks import assert_law, assert_unit
from methods import case
from programs import Program
from scipy.stats import ks_2samp
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torch_vmf as tv

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]

KAPPAS = [0.0, 1e-6, 0.7, 30.0, 1e4, 1e8]
CONSTRUCTORS = {
    "loc": lambda loc, k: tv.VonMisesFisher(loc, k),
    "direction": lambda loc, k: tv.VonMisesFisher.from_direction(3 * loc, k),
    "natural": lambda loc, k: tv.VonMisesFisher.from_natural(k[:, None] * loc),
}


class Model(torch.nn.Module):
    def __init__(self, constructor, dim):
        super().__init__()
        self.constructor = constructor
        self.classes = torch.nn.Parameter(torch.randn(4, 1, dim))

    def forward(self, loc, k, x):
        law = CONSTRUCTORS[self.constructor](loc, k)
        values = [
            law.log_prob(x),
            law.mean,
            kl_divergence(law, tv.SphericalUniform(law.dim)),
            kl_divergence(law, tv.VonMisesFisher.from_direction(self.classes, 5.0)),
        ]
        return *values, law.rsample((2,))


def inputs(loc, k):
    return loc, k, tv.VonMisesFisher(loc, k).sample()


def exported(model, example, dynamic_shapes):
    program = torch.onnx.export(model, example, dynamic_shapes=dynamic_shapes, verbose=False)
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*tensors):
        feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


@pytest.mark.parametrize(
    ("constructor", "dim"),
    [
        ("natural", 3),
        ("loc", 64),
        ("direction", 2),
        ("direction", 768),
    ],
)
def test_values_match_eager_and_samples_follow_the_law(constructor, dim):
    model, k = Model(constructor, dim).eval(), torch.tensor(KAPPAS)
    loc = truth.directions(len(k), dim, dtype=torch.float32)
    run = exported(model, inputs(loc[:5], k[:5]), methods.dynamic_shapes(False)[0])
    for rows in (slice(None), slice(3, 4), slice(2, 4)):
        given = inputs(loc[rows], k[rows])
        *values, samples = run(*given)
        with tv.use_backend("portable"):
            assert_close(values, model(*given)[:-1], rtol=2e-6, atol=1e-12)
        assert samples.shape == (2, *given[0].shape)

    count = 1000
    samples = run(*inputs(loc.repeat(count, 1), k.repeat(count)))[-1].view(-1, len(k), dim)
    assert_law(samples, loc, KAPPAS)
    with pytest.raises(AssertionError):
        assert_law(samples, loc, [1.3 * kappa for kappa in KAPPAS])
    assert not torch.equal(run(*given)[-1], run(*given)[-1])


def is_supported(name, method):
    if method == "mode" and name in ("mixture", "saw"):
        return name == "saw"
    if name in ("mixture", "stiefel"):
        return method not in ("sample", "rsample", "kl_to_other")
    if name in ("bingham", "rotations"):
        return "sample" not in method
    return name in ("vmf", "natural", "uniform", "power", "cauchy", "watson", "kent")


def table(supported):
    for name in methods.LAWS:
        yield name, [m for m in methods.methods_of(name) if is_supported(name, m) == supported]


@pytest.mark.parametrize(
    ("name", "is_shared", "names"),
    [
        case("vmf", methods=["angle.log_prob", "angle.mean", "radial.log_survival"]),
        case("uniform", True, ["sample", "entropy", "angle.sample"]),
        case("power", methods=["log_prob", "entropy", "variance", "rsample"]),
        case("watson", methods=["log_prob", "mode", "kl_to_other", "rsample"]),
        case("kent", methods=["log_prob", "mode"]),
        case("mixture", True, ["log_prob", "mean"]),
        case("rotations", methods=["log_prob", "mode"]),
        *(
            case(name, is_shared, names, "exhaustive")
            for name, names in table(supported=True)
            for is_shared in (False, True)
            if names
        ),
    ],
)
def test_a_graph_is_right_at_another_batch_size(name, is_shared, names):
    model, example = methods.program(name, names), methods.inputs(name, 5, is_shared)
    run = exported(model, example, methods.dynamic_shapes(is_shared))
    vector, scalar, x = methods.inputs(name, 3000, is_shared)
    scalar = 1 + 4 * scalar  # The concentrations run from about 1e-5 to 1e6.
    with tv.use_backend("portable"):
        expected = model(vector, scalar, x)
    for method, found in zip(names, run(vector, scalar, x), strict=True):
        right = expected[method]
        if "sample" not in method:
            named = {method: found}, {method: right}
            assert_close(*named, rtol=1e-8, atol=1e-13)
            continue
        assert found.shape == right.shape
        if found.dim() > 1:
            assert_unit(found)
            found, right = (torch.cosine_similarity(y, vector, -1) for y in (found, right))
        assert ks_2samp(found, right).pvalue > 1e-4, method


@pytest.mark.parametrize(
    ("name", "is_shared", "names"),
    [
        case(
            name,
            methods=[m],
            mark="slow" if name in ("frames", "saw") and m == "log_prob" else "exhaustive",
        )
        for name, names in table(supported=False)
        for m in names
    ],
)
def test_any_other_export_raises(name, is_shared, names):
    with pytest.raises(torch.onnx.OnnxExporterError, match="Saw cannot" if name == "saw" else None):
        torch.onnx.export(methods.program(name, names), methods.inputs(name, 5, is_shared))


def test_densities_in_float32_have_their_closed_forms():
    def densities(loc, k, x):
        return tv.PowerSpherical(loc, 1e9).log_prob(x), tv.Watson(loc[:, :3], k).log_prob(x[:, :3])

    k, loc, angle = torch.tensor([-50.0, -1.0, 0.0, 1.0]), torch.eye(16)[[0] * 4], 1e-4
    x = loc + angle * loc.roll(1, -1)
    power, watson = exported(Program(densities).eval(), (loc, k, x), None)(loc, k, x)
    peak = mpmath.log(mpmath.rf(1e9 + 7.5, 7.5)) - 7.5 * math.log(4 * math.pi)
    assert power.tolist() == pytest.approx([float(peak) - 1e9 * angle**2 / 4] * 4, rel=1e-6)
    right = [c - math.log(4 * math.pi * mpmath.hyp1f1(0.5, 1.5, c)) for c in k.tolist()]
    assert watson.tolist() == pytest.approx(right, rel=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_the_deprecated_exporter_is_refused():
    example = inputs(truth.directions(2, 3, dtype=torch.float32), torch.ones(2))
    with pytest.raises(ValueError, match="dynamo=True"):
        torch.onnx.export(Model("loc", 3), example, io.BytesIO(), dynamo=False)
