"""Everything but distributions that a user may store, and the values that each thing stands for.

Stored guides name `model` in this module, so it stays here.
"""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from torch.distributions import biject_to, transform_to

import torch_vmf as tv
import torch_vmf.pyro as tvp
from torch_vmf.sklearn import VonMisesFisherMixture as Estimator

SUPPORTS = {
    "sphere": (tv.constraints.sphere, (3,)),
    "frames": (tv.MatrixVonMisesFisher.support, (4, 2)),
    "rotations": (tv.MatrixFisherSO3.support, (3, 3)),
}


class Storable(NamedTuple):
    make: Callable[[], Any]
    values: Callable[[Any], Any]  # of what `make` returned, once stored and opened


def serialized(thing):
    torch.save(thing, buffer := io.BytesIO())
    return buffer.getvalue()


def opened(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def numbers(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).square().sin().view(shape)


def points():
    x = numbers(40, 2, 3) * torch.tensor([0.4, 0.1, 0.0]) + torch.tensor([0.0, 0.0, 1.0])
    return torch.nn.functional.normalize(x.double(), dim=-1)


def summary_values(summary):
    """The default cone is an estimate that a release may improve. It stays a little wider."""
    names = "mean_direction", "mean_resultant_length", "standard_error", "uniformity_pvalue"
    textbook = summary.cone(0.9, asymptotic=True)
    is_wider = (textbook < summary.cone(0.9)) & (summary.cone(0.9) < 1.5 * textbook)
    return [getattr(summary, name) for name in names], textbook, is_wider


def estimator_values(estimator):
    x = points()[:, 1].numpy()
    arrays = estimator.weights_, estimator.means_, estimator.concentrations_
    results = estimator.predict_proba(x), estimator.score_samples(x)
    report = estimator.converged_, estimator.n_iter_, estimator.lower_bound_
    return [torch.tensor(part) for part in (*arrays, *results, *report)]


def transform_values(transform, shape):
    """An inverse may choose any point that maps back, so only the round trip is compared."""
    y = transform(numbers(2, *shape))
    return y, transform(transform.inv(y.clone())), transform.codomain.check(y)


def cached(transform, shape):
    transform = transform.with_cache()
    return transform, transform(numbers(2, *shape))


def transformed(transform, shape):
    normal = torch.distributions.Normal(numbers(*shape), 0.5)
    base = torch.distributions.Independent(normal, len(shape))
    return torch.distributions.TransformedDistribution(base, transform)


def model(matrices=False):
    with pyro.plate("groups", 2):
        mu = pyro.sample("mu", tvp.SphericalUniform(3))
        pyro.sample("x", tvp.VonMisesFisher(mu, 5.0), obs=points()[0].float())
    if matrices:
        pyro.sample("frame", tvp.MatrixVonMisesFisher(numbers(4, 2)))
        pyro.sample("rotation", tvp.MatrixFisherSO3(numbers(3, 3)))


def new_guide(kind):
    return kind(partial(model, matrices=kind is not tvp.AutoVonMisesFisher))


def trained(kind):
    guide = new_guide(kind)
    svi = SVI(guide.model, guide, pyro.optim.Adam({"lr": 0.3}), Trace_ELBO())
    for _ in range(5):
        svi.step()
    return guide


def detached(sites):
    return {name: value.detach() for name, value in sites.items()}


def guide_values(guide):
    """A Gaussian guide's draws show that its parameters stand for the same distribution."""
    guide()  # The first call draws from the prior.
    if isinstance(guide, tvp.AutoVonMisesFisher):
        return detached(guide.median()), guide.concentrations.mu.detach()
    torch.manual_seed(0)
    return detached(guide.median()), detached(guide())


def store_after(action):
    action()
    return pyro.get_param_store().get_state()


def values_from_store(kind, state):
    pyro.get_param_store().set_state(state)
    return guide_values(new_guide(kind))


def values_from_state_dict(kind, state):
    guide = new_guide(kind)
    guide()
    guide.load_state_dict(state)
    return guide_values(guide)


def parameter_values(state):
    pyro.get_param_store().set_state(state)
    return pyro.param("z").detach()


def constraint_storables(support, shape):
    member = lambda: transform_to(support)(numbers(*shape))
    yield "constraint", Storable(lambda: support, lambda stored: stored is support)
    parameter = lambda: store_after(lambda: pyro.param("z", member(), constraint=support))
    yield "parameter store", Storable(parameter, parameter_values)
    yield from transform_storables("transform_to", partial(transform_to, support), shape)
    yield from transform_storables("biject_to", partial(biject_to, support), shape)


def transform_storables(name, new, shape):
    values = partial(transform_values, shape=shape)
    yield name, Storable(new, values)
    yield f"{name} inverse", Storable(lambda: new().inv, lambda inverse: values(inverse.inv))
    remembered = lambda pair: pair[0].inv(pair[1])
    yield f"{name} cache", Storable(lambda: cached(new(), shape), remembered)
    draw = lambda law: law.sample((2,))
    yield f"{name} distribution", Storable(lambda: transformed(new(), shape), draw)


def guide_storables(kind):
    train = partial(trained, kind)
    yield "guide", Storable(train, guide_values)
    yield "store", Storable(partial(store_after, train), partial(values_from_store, kind))
    state_dict = lambda: train().state_dict()
    yield "state dict", Storable(state_dict, partial(values_from_state_dict, kind))


def storables():
    found = {
        "Summary": Storable(lambda: tv.summarize(points(), numbers(40, 2).abs()), summary_values),
        "Convergence": Storable(
            lambda: tv.VonMisesFisherMixture.fit(points()[:, 0], 2).convergence,
            lambda report: report._asdict(),
        ),
        "estimator": Storable(
            lambda: Estimator(2, random_state=0).fit(points()[:, 0].numpy()), estimator_values
        ),
        "AxialSummary": Storable(
            lambda: tv.summarize_axes(points()),
            lambda summary: (summary.axis, summary.eigenvalues, summary.uniformity_pvalue),
        ),
        "HypothesisTest": Storable(lambda: tv.uniformity_test(points()), lambda test: [*test]),
        "oval angle": Storable(
            lambda: tv.MatrixFisherSO3(numbers(3, 3)).angle, lambda angle: angle.cdf(1.0)
        ),
        "mixture with a background": Storable(
            lambda: tv.VonMisesFisherMixture.fit(points()[:, 0], 1, background=True),
            lambda law: (law.log_prob(points()), law.bic(points()[:, 0])),
        ),
        "masked and independent": Storable(
            lambda: dist.Independent(tvp.VonMisesFisher(points()[0], 5.0).mask(True), 1),
            lambda law: law.log_prob(points()[1]),
        ),
    }
    for module in (tv, tvp):
        found[f"{module.__name__} DotProductLaws"] = Storable(
            partial(module.dot_product_laws, 5),
            lambda laws: {name: law.cdf(0.3) for name, law in laws._asdict().items()},
        )
    for name, (support, shape) in SUPPORTS.items():
        found |= {f"{name} {key}": case for key, case in constraint_storables(support, shape)}
    for kind in (tvp.AutoVonMisesFisher, autoguide.AutoNormal, autoguide.AutoDelta):
        found |= {f"{kind.__name__} {key}": case for key, case in guide_storables(kind)}
    return found


def values_of(case, data):
    with pyro.get_param_store().scope():
        torch.manual_seed(0)
        return case.values(opened(data))


def record(case):
    """The stored bytes, and the values that this version reads from them."""
    with pyro.get_param_store().scope():
        torch.manual_seed(0)
        data = serialized(case.make())
    return data, values_of(case, data)
