"""Every public method of every distribution beside its nearest peer, with the widest gap first.

A call constructs the distribution too. The peer of a method is the same method of a Normal with as
many parameters. For the angle it is SciPy's incomplete beta function, and where every call needs a
decomposition it is that decomposition.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from scipy import special
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence
from torch.nn.functional import logsigmoid, normalize

import torch_vmf as tv

from .memory import added_mebibytes
from .result import Result
from .timing import median_seconds

DIM = 16
Method = Callable[[Any], Any]


class Case(NamedTuple):
    build: Callable[..., Distribution]
    parameters: Callable[[int], list[Tensor]]
    large: int = 50_000  # rows of the large batch
    floor: Callable[[Tensor], Any] | None = None  # of the first parameter


def _directed(rows: int) -> list[Tensor]:
    return [normalize(torch.randn(rows, DIM), dim=-1), 1 + 100 * torch.rand(rows)]


def _matrices(*shape: int) -> Callable[[int], list[Tensor]]:
    return lambda rows: [5 * torch.randn(rows, *shape)]


def _mixtures(rows: int) -> list[Tensor]:
    loc, k = _directed(4 * rows)
    return [torch.randn(rows, 4), loc.view(rows, 4, DIM), k.view(rows, 4)]


def _ellipses(rows: int) -> list[Tensor]:
    return [tv.StiefelUniform(3, 3).sample((rows,)), *(20 * torch.rand(2, rows))]


def _uniform(build: Callable[..., Distribution], *sizes: int) -> Callable[..., Distribution]:
    return lambda like, **options: build(*sizes, device=like.device, **options).expand(
        like.shape[:1]
    )


_svd = partial(torch.linalg.svd, full_matrices=False)
CASES = {
    "VonMisesFisher": Case(tv.VonMisesFisher, _directed),
    "from_direction": Case(tv.VonMisesFisher.from_direction, _directed),
    "from_natural": Case(tv.VonMisesFisher.from_natural, _matrices(DIM)),
    "PowerSpherical": Case(tv.PowerSpherical, _directed),
    "SphericalCauchy": Case(tv.SphericalCauchy, _directed),
    "Watson": Case(tv.Watson, _directed),
    "Saw": Case(partial(tv.Saw, log_g=logsigmoid), _directed, 2_000),
    "SphericalUniform": Case(_uniform(tv.SphericalUniform, DIM), _matrices(DIM)),
    "VonMisesFisherMixture": Case(tv.VonMisesFisherMixture, _mixtures),
    "Bingham": Case(tv.Bingham, _matrices(4, 4), 20_000, torch.linalg.eigh),
    "Kent": Case(tv.Kent, _ellipses, 20_000, _svd),
    "MatrixFisherSO3": Case(tv.MatrixFisherSO3, _matrices(3, 3), 20_000, _svd),
    "MatrixVonMisesFisher": Case(tv.MatrixVonMisesFisher, _matrices(5, 2), 2_000, _svd),
    "StiefelUniform": Case(_uniform(tv.StiefelUniform, 5, 2), _matrices(5, 2), 20_000, _svd),
}


def results(quick: bool) -> Iterator[Result]:
    times, peaks = [], []
    for name, case in list(CASES.items())[: 1 if quick else None]:
        for rows, validate in itertools.product(
            (1,) if quick else (1, 256, case.large), (False, True)
        ):
            given = case.parameters(rows)
            for method, (ours, peer) in _calls(case, given, validate).items():
                label = f"{name}.{method}, {rows} rows" + ", validated" * validate
                pair = {"torch-vmf": ours, "peer": peer}
                times.append(Result("wide", label, median_seconds(pair, 0.002 if quick else 0.02)))
                if rows == case.large and validate and sys.platform == "linux":
                    allowed = 3 * sum(t.nbytes for t in (*given, ours())) / 2**20 + 64
                    peak = {"torch-vmf": added_mebibytes(ours), "allowed": allowed}
                    peaks.append(Result("wide, added memory", label, peak, "MiB"))
    for found in (times, peaks):
        yield from sorted(found, key=_gap, reverse=True)


def _gap(result: Result) -> float:
    ours, peer = result.values.values()
    return ours / peer


def _calls(case: Case, given: list[Tensor], validate: bool) -> dict[str, tuple[Callable, Callable]]:
    """For each method that the distribution has, our call and the peer's."""
    build = partial(case.build, *given, validate_args=validate)
    x, other = build().sample(), case.build(*case.parameters(1))
    scale = 1 + torch.rand_like(x)

    def peer(method: Method) -> Any:
        return case.floor(given[0]) if case.floor else method(Normal(x, scale, validate))

    calls = {
        name: (lambda ours=ours: ours(build()), partial(peer, theirs))
        for name, (ours, theirs) in _methods(x, other).items()
    }
    if hasattr(other, "angle"):
        calls |= {
            f"{variable}.{name}": (lambda ours=ours, v=variable: ours(getattr(build(), v)), theirs)
            for variable in ("angle", "radial")
            if hasattr(other, variable)
            for name, (ours, theirs) in _scalar_methods(torch.rand(len(x)), validate).items()
        }
    return {name: pair for name, pair in calls.items() if _is_implemented(pair[0])}


def _methods(x: Tensor, other: Any) -> dict[str, tuple[Method, Method]]:
    """Ours, and a Normal's nearest."""
    uniform = (tv.SphericalUniform if x.dim() == 2 else tv.StiefelUniform)(*x.shape[1:])
    standard, score = Normal(0.0, 1.0), methodcaller("log_prob", x)
    divergence, one_pass = partial(kl_divergence, q=standard), attrgetter("variance")
    methods: dict[str, tuple[Method, Method]] = {
        **{name: (methodcaller(name),) * 2 for name in ("sample", "rsample", "entropy")},
        **{name: (attrgetter(name), one_pass) for name in ("mean", "mode", "variance")},
        "log_prob": (score, score),
        "log_prob_wrt_uniform": (methodcaller("log_prob_wrt_uniform", x), score),
        "KL to the uniform": (lambda p: kl_divergence(p, uniform), divergence),
        "KL to its like": (lambda p: kl_divergence(p, other), divergence),
    }
    if x.dim() == 2:
        diagonal = lambda normal: normal.variance.diag_embed()
        methods["covariance_matrix"] = attrgetter("covariance_matrix"), diagonal
    if isinstance(other, tv.VonMisesFisher):
        methods["natural"] = attrgetter("natural"), one_pass
        methods["log_mgf"] = methodcaller("log_mgf", x), divergence
        for overlap in (tv.log_expected_likelihood, tv.bhattacharyya_distance):
            methods[overlap.__name__] = partial(overlap, q=other), divergence
    if isinstance(other, tv.VonMisesFisherMixture):
        methods["responsibilities"] = methodcaller("responsibilities", x), score
    return methods


def _scalar_methods(u: Tensor, validate: bool) -> dict[str, tuple[Method, Callable]]:
    """The peers are those of a Beta distribution, which the angle of a uniform one follows."""
    a = (DIM - 1) / 2 + u
    beta = partial(torch.distributions.Beta, a, a, validate)
    arrays = a.double().numpy(), a.double().numpy(), u.double().numpy()
    tail, quantile = partial(special.betainc, *arrays), partial(special.betaincinv, *arrays)
    of_beta = {
        "sample": methodcaller("sample"),
        "log_prob": methodcaller("log_prob", u),
        "entropy": methodcaller("entropy"),
        **{name: attrgetter(name) for name in ("mean", "variance")},
    }
    return {
        **{name: (call, lambda call=call: call(beta())) for name, call in of_beta.items()},
        **{name: (methodcaller(name, u), tail) for name in ("cdf", "survival", "log_survival")},
        **{name: (methodcaller(name, u), quantile) for name in ("icdf", "inverse_survival")},
    }


def _is_implemented(call: Callable[[], object]) -> bool:
    try:
        call()
    except NotImplementedError:
        return False
    return True
