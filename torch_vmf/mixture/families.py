"""Mixtures of `Watson`, `Bingham` or `Kent` distributions.

The search finds round components, and EM then gives them their shapes. A component's `fit` needs
only its moments, which can be summed over chunks and ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.distributions import Categorical, MixtureSameFamily
from torch.nn.functional import pad
from tqdm import tqdm

from .._core import validation
from .._symmetric.normalizer import term, terms
from .._tensors.precision import in_float64
from ..bingham import Bingham
from ..estimation.axis import watson_concentration
from ..estimation.data import ArrayLike, chunks, read_shard
from ..estimation.products import combine, project, upcast_rows
from ..estimation.ranks import Group, Ranks
from ..kent import Kent
from ..watson import Watson
from .em import Dataset, Parameters, directions, exponentiate, norms, prepare, with_all_columns
from .run import LEAST_POINTS
from .sampling import Draws, draw_directions, subsample
from .search import Options, progress_bar, search, warn_unless_converged

_WIDEST_SCATTER = 64  # Beyond this d, Watson's components are poles, and need no d x d matrix.
_LEAST_VARIANCE = 1e-12  # With less in some direction, the likelihood may have no maximum.
# Round components are a poor start for girdles. So random girdles are tried too, on a subsample.
_GIRDLE_DIMENSIONS = range(3, 5)
_GIRDLE_STARTS = 12
_GIRDLE_ITERATIONS = 15
_GIRDLE_POOL = 2**10
_GIRDLE_BLUR = 0.1


def fit_mixture(
    family: type[Watson] | type[Bingham] | type[Kent],
    x: ArrayLike,
    components: int,
    *,
    weights: ArrayLike | None = None,
    generator: Generator | None = None,
    restarts: int | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-8,
    progress: bool = True,
    group: Group = None,
) -> MixtureSameFamily:
    """Fit a mixture of axial or oval distributions by EM. The heaviest component comes first.

    The likelihood has no maximum where a component closes in on a few points, or on a great
    circle. Such a component keeps its last shape, but a Watson girdle becomes two poles.

    Args:
        family: `Watson`, `Bingham` or `Kent`. Watson's components may be girdles up to d = 64.
        x: unit vectors of shape (n, d): a tensor, an array, a DataFrame or a sparse matrix. For
            `Watson` and `Bingham` their signs do not matter. No gradient flows back to them.
        components: how many; at most the number of distinct points.
        weights: relative weights of shape (n,).
        generator: the source of the random starts.
        restarts: as in `VonMisesFisherMixture.fit`, like the rest.
        max_iterations: the limit for each start.
        tolerance: EM stops when the mean log-density gains no more than this.
        progress: whether a fit that takes over three seconds shows a progress bar.
        group: a `torch.distributed` process group whose ranks each pass some of the rows.

    Example:
        >>> axes = Watson(torch.eye(3)[:2], 40.0).sample((500,)).flatten(0, 1)[:-1]
        >>> fitted = fit_mixture(Watson, axes, 2)
        >>> fitted.component_distribution.loc.argmax(-1), fitted.log_prob(axes).shape
        (tensor([0, 1]), torch.Size([999]))
    """
    ranks = Ranks(group)
    shard = read_shard(x, weights, ranks)
    with ranks.failing_together():
        _check_family(family, shard.x.shape[-1])
        options = Options(components, False, False, restarts, max_iterations, tolerance)
        validation.check_generator(generator)
    ranks.check_same(family=family.__name__, tolerance=tolerance)
    with torch.no_grad(), torch.autocast(shard.x.device.type, enabled=False):
        data = prepare(shard, is_axial=not issubclass(family, Kent))
        start = search(data, options.rough(), None, generator, progress)[0]
        with progress_bar(data, progress) as bar:
            if issubclass(family, Watson) and data.dim > _WIDEST_SCATTER:
                fitted = _climb(_power_steps(family, data, start), options, bar)
            else:
                start = start._replace(loc=with_all_columns(data, start.loc))
                data = data._replace(x=shard.x.detach(), columns=slice(None))
                fitted = _Shapes(family, options, bar).fit(data, start, Draws(data, generator))
    warn_unless_converged(fitted.gain <= tolerance, max_iterations)
    mass, order = fitted.mass.sort(descending=True, stable=True)
    laws = fitted.laws[order].to(data.dtype)
    return MixtureSameFamily(Categorical(logits=mass.log().to(data.dtype)), laws)


def _check_family(family: Any, dim: int) -> None:
    if not (isinstance(family, type) and issubclass(family, Watson | Bingham | Kent)):
        raise ValueError(
            f"family must be the class Watson, Bingham or Kent, but is {family!r}. For von "
            "Mises-Fisher components, call VonMisesFisherMixture.fit."
        )
    if issubclass(family, Kent) and dim != 3:
        raise ValueError(f"Kent needs x of shape (n, 3), but its rows have {dim} entries")


class _Step(NamedTuple):
    """One iteration's mixture, or a batch of them."""

    mass: Tensor  # (K, ...)
    laws: Any
    log_likelihood: Tensor  # (...)
    moments: Any = None  # that the laws were fitted to
    gain: float = math.inf


def _climb(steps: Iterator[_Step], options: Options, bar: tqdm, most: float = math.inf) -> _Step:
    step = next(steps)
    for _ in range(int(min(most, options.max_iterations))):
        last, step = step, next(steps)
        step = step._replace(gain=float((step.log_likelihood - last.log_likelihood).max()))
        bar.update()
        if step.gain <= options.tolerance:
            break
    return step


def _power_steps(family: Any, data: Dataset, start: Parameters) -> Iterator[_Step]:
    """EM for Watson's poles. One step of the power method raises the likelihood too."""
    mass, loc = start.log_weights.exp(), start.loc
    along = 1 - (data.dim - 1) * term("a_over_k", start.concentration, data.dim)
    while True:
        k = watson_concentration(along, along.isnan(), data.dim).clamp(min=0)
        offsets = (mass.log() + term("log_peak", k, data.dim, family="watson"))[:, None]
        sums, tallies, total = torch.zeros_like(loc), loc.new_zeros(2, len(loc)), loc.new_zeros(())
        for rows, x in chunks(data.x, 2 * len(loc)):
            x, scales = upcast_rows(x), data.scales[rows]
            cosines = project(x, loc).mul_(scales)
            shares = cosines.square().sub_(1).mul_(k[:, None]).add_(offsets)
            _share_out(data, rows, shares, tallies, total)
            sums += combine(x, shares.mul_(cosines).mul_(scales))
        sums, tallies, total = map(data.ranks.sum, (sums, tallies, total))
        yield _Step(mass, family(with_all_columns(data, loc), k), total)
        (mass, points), lengths = tallies, norms(sums)
        found = lengths**2 / ((sums * loc).sum(-1) * mass)
        along = found.where((points >= LEAST_POINTS) & (1 - found > _LEAST_VARIANCE), along)
        loc = directions(sums, lengths)


def _share_out(data: Dataset, rows: slice, scores: Tensor, tallies: Tensor, total: Tensor) -> None:
    """Turn log joint densities (K, ..., rows) into weighted responsibilities, in place.

    Each component's mass and distinct points go to `tallies`, and the log-likelihood to `total`.
    """
    top, density, _ = exponentiate(scores, 0)
    tallies[1] += scores.div_(density) @ data.point_weights[rows].sign()
    tallies[0] += scores.mul_(data.weights[rows]).sum(-1)
    total += density.log_().add_(top) @ data.weights[rows]


@dataclass(frozen=True)
class _Shapes:
    """EM on moments: E[xx'] for axes, and for Kent the same of (1, x), which holds the mean too.

    Components lie along the first axis, and any starts that run together along the second.
    """

    family: Any
    options: Options
    bar: tqdm

    def fit(self, data: Dataset, start: Parameters, draws: Draws) -> _Step:
        mass, moments = start.log_weights.exp(), _round_moments(data, start)
        best = _climb(self._steps(data, mass, moments), self.options, self.bar)
        if not (data.is_axial and data.dim in _GIRDLE_DIMENSIONS and len(mass) > 1):
            return best
        pool = subsample(data, _GIRDLE_POOL, draws)
        moments = _with_girdles(pool, best.moments, draws)
        steps = self._steps(pool, moments.new_full(moments.shape[:2], 1 / len(mass)), moments)
        tried = _climb(steps, self.options, self.bar, _GIRDLE_ITERATIONS)
        index = tried.log_likelihood.argmax()
        rival = next(self._steps(pool, best.mass, best.moments))
        if tried.log_likelihood[index] <= rival.log_likelihood:
            return best
        steps = self._steps(data, tried.mass[:, index], tried.moments[:, index])
        return max(best, _climb(steps, self.options, self.bar), key=lambda s: s.log_likelihood)

    def _steps(self, data: Dataset, mass: Tensor, moments: Tensor) -> Iterator[_Step]:
        is_watson = issubclass(self.family, Watson)
        least_points = LEAST_POINTS + (0 if is_watson else max(0, data.dim - 3))
        while True:
            laws = self.family.fit(*_as_points(moments, data.is_axial))
            sums, tallies = torch.zeros_like(moments), mass.new_zeros(2, *mass.shape)
            total = mass.new_zeros(mass.shape[1:])
            for rows, chunk in chunks(data.x, mass.numel() * data.dim):
                x = upcast_rows(chunk).to_dense() * data.scales[rows, None]
                scores = laws.log_prob_wrt_uniform(x.view(-1, *[1] * mass.dim(), data.dim))
                shares = scores.movedim(0, -1).contiguous().add_(mass.log()[..., None])
                _share_out(data, rows, shares, tallies, total)
                x = x if data.is_axial else pad(x, (1, 0), value=1)
                sums += (shares[..., None, :] * x.T) @ x
            sums, tallies, total = map(data.ranks.sum, (sums, tallies, total))
            yield _Step(mass, laws, total, moments)

            mass, points = tallies
            found = sums / mass[..., None, None]
            variances, axes = in_float64(torch.linalg.eigh, found)
            if is_watson:  # Points that are too few or too flat for a girdle still fit two poles.
                is_flat = (variances[..., 0] < _LEAST_VARIANCE) | (points < data.dim + 1)
                across = variances[..., :-1].mean(-1, keepdim=True)
                variances[..., :-1] = across.where(is_flat[..., None], variances[..., :-1])
                found = axes * variances[..., None, :] @ axes.mT
            # For Kent the least is across the sphere, and about the square of the next.
            is_sound = variances[..., int(not data.is_axial)] >= _LEAST_VARIANCE
            moments = found.where((is_sound & (points >= least_points))[..., None, None], moments)


def _round_moments(data: Dataset, start: Parameters) -> Tensor:
    _, loc, k, _ = start
    length, across = terms(("a", "a_over_k"), k[:, None], data.dim)
    across = across.clamp(min=_LEAST_VARIANCE)[..., None]
    eye = torch.eye(data.dim, dtype=loc.dtype, device=loc.device)
    scatter = across * eye + (1 - data.dim * across) * loc[:, :, None] * loc[:, None]
    if data.is_axial:
        return scatter
    moments = pad(scatter, (1, 0, 1, 0), value=1)
    moments[:, 0, 1:] = moments[:, 1:, 0] = length * loc
    return moments


def _with_girdles(data: Dataset, moments: Tensor, draws: Draws) -> Tensor:
    """Starts (K, starts, d, d) in which ever more components are girdles through random rows."""
    count, dim = len(moments), data.dim
    rows = draw_directions(data, data.point_weights, count * _GIRDLE_STARTS * (dim - 1), draws)
    rows = rows.view(count, _GIRDLE_STARTS, dim - 1, dim)
    normals = in_float64(torch.linalg.eigh, rows.mT @ rows)[1][..., :1]
    eye = torch.eye(dim, dtype=rows.dtype, device=rows.device)
    girdles = (eye - (1 - _GIRDLE_BLUR) * normals * normals.mT) / (dim - 1 + _GIRDLE_BLUR)
    places = torch.stack(
        [torch.randperm(count, generator=draws.common, device="cpu") for _ in girdles[0]], 1
    )
    is_new = places <= torch.arange(_GIRDLE_STARTS, device="cpu") * count // _GIRDLE_STARTS
    return girdles.where(is_new.to(rows.device)[..., None, None], moments[:, None])


def _as_points(moments: Tensor, is_axial: bool) -> tuple[Tensor, Tensor]:
    """A few unit vectors and weights with these moments, as arguments for `fit`."""
    variances, axes = in_float64(torch.linalg.eigh, moments)
    if is_axial:
        return axes.movedim(-1, 0), variances.clamp(min=0).movedim(-1, 0)
    # Any F with F F' = moments has columns (a, v) that serve, if each has |v| = |a|. The form
    # |v|^2 - a^2 has trace 0. So it is 0 at Hadamard's equal combinations of its eigenvectors.
    factor = axes * variances.clamp(min=0).sqrt()[..., None, :]
    form = factor.mT @ (factor.new_tensor([[-1], [1], [1], [1]]) * factor)
    signs = factor.new_tensor([[1, 1], [1, -1]])
    columns = (factor @ in_float64(torch.linalg.eigh, form)[1] @ signs.kron(signs)).movedim(-1, 0)
    points = columns[..., 1:] / norms(columns[..., 1:])[..., None]
    return points.where(columns[..., :1] >= 0, -points), columns[..., 0] ** 2
