"""The mixture of von Mises-Fisher distributions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, independent, nonnegative, real_vector
from torch.nn.functional import pad

from .. import constraints
from .._core import validation
from .._core.distribution import SphericalDistribution
from .._core.gradients import multiply, nan_unless
from .._core.op import draw_uniform, is_differentiated
from .._core.rows import Length, Scale
from .._symmetric.normalizer import term
from .._symmetric.parameters import Polar
from .._symmetric.sample import draw
from .._tensors.chunks import chunks as batch_chunks
from .._tensors.geometry import expanded, first_axis, unit, with_rank
from .._tensors.precision import cast, result_dtype, to_widest, widest_dtype
from .._tensors.torch_internals import can_read_values, has_values, is_plain
from ..estimation.data import (
    ArrayLike,
    Points,
    as_rows,
    check_lengths,
    check_shape,
    chunks,
    read_shard,
    read_weights,
    refuse,
)
from ..estimation.products import Chunk, lengths, project, upcast_rows
from ..estimation.ranks import Group, Ranks
from ..estimation.sparse import SparseRows, is_sparse
from ..von_mises_fisher import VonMisesFisher
from .em import Dataset, Parameters, prepare, with_all_columns
from .mode import Mode
from .moments import MixtureMoments
from .search import Convergence, Options, search, warn_unless_converged

torch.serialization.add_safe_globals([Convergence])  # A fitted mixture holds one.

# Torch's CPU kernels are slow along a short last axis, so many rows of few components are turned.
_FEW, _MANY = 16, 512


class VonMisesFisherMixture(SphericalDistribution):
    r"""A mixture of K von Mises-Fisher distributions.

    .. math::
        p(x) = \sum_{j=1}^K \pi_j \, C_d(\kappa_j) \exp(\kappa_j \, \mu_j^\top x), \qquad
        C_d(\kappa) = \frac{\kappa^{d/2 - 1}}{(2 \pi)^{d/2} I_{d/2 - 1}(\kappa)}

    See `Banerjee, Dhillon, Ghosh and Sra (2005) <https://jmlr.org/papers/v6/banerjee05a.html>`_.

    Args:
        logits: of shape (..., K). The weights :math:`\pi` are their softmax.
        loc: the mean directions :math:`\mu`, as unit vectors of shape (..., K, d).
        concentration: :math:`\kappa`, of shape (..., K). A number, or shape (..., 1), is shared by
            all components.
        validate_args: whether to check the values of parameters and points.

    Example:
        >>> true = VonMisesFisherMixture(torch.tensor([0.6, 0.3, 0.1]).log(), torch.eye(3), 50.0)
        >>> fitted = VonMisesFisherMixture.fit(true.sample((10_000,)), 3)
        >>> fitted.probs.round(decimals=1), fitted.convergence.converged
        (tensor([0.6000, 0.3000, 0.1000]), True)
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "logits": real_vector,
        "loc": independent(constraints.sphere, 1),
        "concentration": independent(nonnegative, 1),
    }
    has_rsample = False
    _event_ranks: ClassVar[dict[str, int]] = {"_laws": 1, "_logits": 1}
    _stored = ("_shared", "_background")
    _background = False  # whether `fit` held the last component uniform
    _component_law: ClassVar[type[VonMisesFisher]] = VonMisesFisher
    convergence: Convergence | None = None  # set by `fit`

    def __init__(
        self,
        logits: Tensor,
        loc: Tensor,
        concentration: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        laws = self._component_law(loc, concentration, validate_args)
        self._initialize(logits, "loc", laws, validate_args)

    @classmethod
    def from_direction(
        cls,
        logits: Tensor,
        direction: Tensor,
        concentration: Tensor | float,
        validate_args: bool | None = None,
    ) -> Self:
        """The mixture around directions that may have any finite length but zero.

        Args:
            logits: of shape (..., K).
            direction: vectors of shape (..., K, d), such as a layer's output.
            concentration: a number, or a tensor of shape (..., K) or (..., 1).
            validate_args: whether to check the values.
        """
        laws = cls._component_law.from_direction(direction, concentration, validate_args)
        return cls.__new__(cls)._initialize(logits, "direction", laws, validate_args)

    @classmethod
    def from_natural(
        cls, logits: Tensor, natural: Tensor, validate_args: bool | None = None
    ) -> Self:
        """The mixture whose components have `concentration * loc = natural`.

        Zero is a uniform component, and gradients are right there.

        Args:
            logits: of shape (..., K).
            natural: vectors of shape (..., K, d), of any finite length.
            validate_args: whether to check the values.

        Example:
            >>> natural = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
            >>> VonMisesFisherMixture.from_natural(torch.zeros(2), natural).mode
            tensor([0.6000, 0.8000])
        """
        laws = cls._component_law.from_natural(natural, validate_args)
        return cls.__new__(cls)._initialize(logits, "natural", laws, validate_args)

    def _initialize(
        self, logits: Tensor, name: str, laws: VonMisesFisher, validate_args: bool | None
    ) -> Self:
        vector, k = laws._vector, laws._concentration
        if not isinstance(logits, Tensor):
            raise ValueError(f"logits must be a torch.Tensor, not {type(logits).__name__}")
        if vector.dim() < 2 or logits.shape[-1:] != vector.shape[-2:-1] or vector.shape[-2] == 0:
            raise ValueError(
                f"logits and {name} must have shapes (..., K) and (..., K, d) for K >= 1 "
                f"components, but have {tuple(logits.shape)} and {tuple(vector.shape)}"
            )
        if (count := laws.batch_shape[-1]) != vector.shape[-2]:
            raise ValueError(f"concentration has {count} components, but {name} has 1")
        validation.check_same_device("logits", logits, name, vector)
        batches = logits.shape[:-1], laws.batch_shape[:-1]
        shape = validation.joint_shape(f"logits and {name}", *batches)
        SphericalDistribution.__init__(self, shape, laws.dim, validate_args)
        self._logits, self._laws = validation.as_scalars("logits", logits, vector.dtype, None), laws
        self._shared = k is not None and k.shape[-1:] in ((), (1,))
        if self._validate_args and not _is_known_finite(self._logits):  # -inf is a weight of 0.
            validation.check_finite("the largest of the logits", self._logits.amax(-1))
        return self

    @classmethod
    def fit(
        cls,
        x: ArrayLike,
        components: int,
        *,
        weights: ArrayLike | None = None,
        generator: Generator | None = None,
        shared_concentration: bool = False,
        background: bool = False,
        restarts: int | None = None,
        max_iterations: int = 1000,
        tolerance: float = 1e-9,
        progress: bool = True,
        init: "VonMisesFisherMixture | None" = None,
        group: Group = None,
    ) -> Self:
        """Fit by EM. The heaviest component comes first, and `convergence` says how EM went.

        After one random start, it moves components to where they explain more, while that helps.

        EM maximises the likelihood subject to one bound, without which there is no maximum: a
        component that rests on fewer than five distinct points may not be tighter than the pooled
        concentration of all components. With three points or more, it may be 1.7 times as tight.

        Args:
            x: unit vectors of shape (n, d): a tensor, an array, a DataFrame or a sparse matrix.
                No gradient flows back to them.
            components: how many; at most the number of distinct points.
            weights: relative weights of shape (n,).
            generator: the source of the random starts.
            shared_concentration: whether all components have one concentration. Use it for text,
                where groups of nearly equal rows would otherwise take the components.
            background: whether to add a uniform component, for outliers. It comes last, beside
                the `components` others, and has a concentration of 0.
            restarts: how many starts to search from. By default there is one, which for a small
                problem is the best of several.
            max_iterations: the limit for each start.
            tolerance: EM stops when the mean log-density gains no more than this.
            progress: whether a fit that takes over three seconds shows a progress bar.
            init: a mixture to continue from, by EM alone. Its components keep their order.
            group: a `torch.distributed` process group whose ranks each pass some of the rows. All
                get the same mixture. The `generator` and `init` that count are those of rank 0.
        """
        ranks = Ranks(group)
        shard = read_shard(x, weights, ranks)
        with ranks.failing_together():
            options = Options(
                components, shared_concentration, background, restarts, max_iterations, tolerance
            )
            validation.check_generator(generator)
            if init is not None:
                _check_init(init, options, shard.x.shape[-1])
        with torch.no_grad(), torch.autocast(shard.x.device.type, enabled=False):
            data = prepare(shard)
            start = None if init is None else _as_start(init, components, data)
            parameters, convergence = search(data, options, start, generator, progress)
        warn_unless_converged(convergence.converged, max_iterations)
        law = cls(*_as_arguments(parameters, data))
        law._shared, law._background = shared_concentration or components == 1, background
        law.convergence = convergence
        return law

    def __repr__(self) -> str:
        count = self._logits.shape[-1]
        return self._printed(probs=(count,), loc=(count, self.dim), concentration=(count,))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        new = self._map(lambda part, rank: part.to(*args, **kwargs))
        # Like concentrations, logits go no lower than float32.
        if new._logits.dtype.itemsize == 2 and new._logits.dtype != self._logits.dtype:
            new._logits = self._logits.to(new._logits.device, torch.float32)
        return new

    @property
    def logits(self) -> Tensor:
        """The logs of the components' weights."""
        return expanded(self._log_weights().to(self._dtype).contiguous(), self._component_shape)

    @property
    def probs(self) -> Tensor:
        """The components' weights."""
        return self.logits.exp()

    @property
    def components(self) -> VonMisesFisher:
        """The components, as a batch of shape (..., K)."""
        return self._laws.expand(self._component_shape)

    @property
    def loc(self) -> Tensor:
        """The components' mean directions, of shape (..., K, d)."""
        return self.components.loc

    @property
    def concentration(self) -> Tensor:
        """The components' concentrations, of shape (..., K)."""
        return self.components.concentration

    @property
    def mean(self) -> Tensor:
        """E[x], which lies inside the sphere."""
        if self._laws._vector.shape[:-2] != self._batch_shape:  # Members share their directions.
            return self._moment(MixtureMoments.mean, self.dim)
        law, dtype = self._laws._parameters, self._dtype
        weights = _over_components(cast(self._logits, dtype), Tensor.softmax)
        is_polar = isinstance(law, Polar)
        factors = multiply(weights, law.term("a" if is_polar else "a_over_k", dtype))
        return cast(Scale.apply(cast(law.vector, dtype), factors, is_polar).sum(-2), self.dtype)

    @property
    def mode(self) -> Tensor:
        """The highest point of the density, by ascent from every component.

        Where components overlap it is none of their directions. Finding it waits for the device.
        """
        law = self._laws._upcast()._parameters
        natural, offsets = law.natural(), self._log_weights() - law.term("log_partition")
        is_valid = (natural.sum(-1).isfinite() & (offsets < math.inf)).all(-1)
        natural, offsets = natural.nan_to_num(0, 0, 0), offsets.where(is_valid[..., None], 0)
        mode = nan_unless(Mode.apply(offsets, natural), is_valid, event_rank=1)
        return expanded(cast(mode, self.dtype), self._batch_shape + self._event_shape)

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        return self._moment(MixtureMoments.variance, self.dim)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the coordinates, of shape (..., d, d)."""
        return self._moment(MixtureMoments.covariance_matrix, self.dim, self.dim)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density with respect to surface area. `value` may be a sparse matrix (n, d)."""
        if not is_sparse(value):
            return super().log_prob(value)
        return self._per_point(value, Tensor.logsumexp) - self._log_volume()

    def log_prob_wrt_uniform(self, value: Tensor) -> Tensor:
        """The log-density with respect to the uniform distribution."""
        if not is_sparse(value):
            return super().log_prob_wrt_uniform(value)
        return self._per_point(value, Tensor.logsumexp)

    def responsibilities(self, x: ArrayLike) -> Tensor:
        """The probability that each point came from each component, of shape (..., K).

        Args:
            x: unit vectors (..., d): a tensor, an array, a DataFrame or a sparse matrix.
        """
        return self._per_point(x, Tensor.softmax).contiguous()

    def bic(self, x: ArrayLike, weights: ArrayLike | None = None) -> Tensor:
        """The Bayesian information criterion: smaller is better.

        It is -2 log-likelihood + parameters * log(n), with the density taken with respect to the
        uniform distribution, as in R's movMF. Every member of a batch scores all n rows.

        Args:
            x: unit vectors (n, ..., d): a tensor, an array, a DataFrame or a sparse matrix.
            weights: of shape (n,). They count observations, so their scale matters: a weight of 2
                is the same as giving that row twice.
        """
        points = as_rows(x, self._logits.device)
        check_shape(points)
        counts = read_weights(weights, points)
        if counts.dim() != 1:
            raise ValueError(f"weights must have shape (n,), but has {tuple(counts.shape)}")
        refuse(counts.sum() == 0, "weights are all zero")
        total = sum(
            to_widest(_over_components(joint, Tensor.logsumexp)).movedim(0, -1) @ counts[rows]
            for rows, joint in self._log_joints(points, always_check=True)
        )
        bic = self._parameter_count * counts.sum().log() - 2 * total
        return bic.to(result_dtype(self._dtype, points.dtype))

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in super()._settings().items() if name != "convergence"}

    @classmethod
    def _in_one_form(cls, laws: Sequence[Self]) -> Sequence[Self]:
        if len(counts := {law._logits.shape[-1] for law in laws}) > 1:
            raise ValueError(f"mixtures of {sorted(counts)} components cannot be joined")
        return cls._true_of_all("_background", cls._true_of_all("_shared", laws))

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        loc, k = self._laws._parameters.polar().vector, self.concentration
        members, count = math.prod(self._batch_shape), k.shape[-1]
        draws = math.prod(shape[: len(shape) - len(self._batch_shape)])
        weights = expanded(self._log_weights().exp(), k.shape).reshape(members, count)
        cumulative = weights.cumsum(-1)
        levels = 1 - draw_uniform((members, draws), weights, generator)
        chosen = torch.searchsorted(cumulative, levels * cumulative[:, -1:]).clamp(max=count - 1).T
        member = torch.arange(members, device=k.device)
        k = k.reshape(members, count)[member, chosen]
        k = k.masked_fill(cumulative[:, -1].isnan(), math.nan)
        rows = torch.arange(math.prod(loc.shape[:-1]), device=k.device).view(loc.shape[:-1])
        rows = rows.expand(self._component_shape).reshape(members, count)[member, chosen]
        loc = loc.flatten(0, -2)[rows]
        return draw(Polar(loc.reshape(*shape, self.dim), k.reshape(shape)), shape, generator)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        return _over_components(self._log_joint(value, offset), Tensor.logsumexp)

    def _kl_to_uniform(self) -> Tensor:
        raise NotImplementedError(
            "a mixture's entropy and divergences have no closed form: average log_prob over samples"
        )

    def _log_joint(self, value: Tensor, offset: float) -> Tensor:
        densities = self._laws._log_density(value.unsqueeze(-2), offset)
        return self._log_weights(result_dtype(self._dtype, value.dtype)) + densities

    def _sparse_log_joint(self, x: SparseRows) -> Tensor:
        """Of shape (n, ..., K), where `x` has length 1 on the batch's axes."""
        vector, k = self._laws._parameters.polar()
        loc, k = vector, to_widest(k)
        if vector.numel() > 16 * len(x.values):  # Most columns go unread, and are not copied.
            columns, places = x.columns.unique(return_inverse=True)
            x, loc = replace(x, columns=places, width=len(columns)), vector[..., columns]
        loc = to_widest(loc) / Length.apply(vector)[..., None]
        cosines = project(upcast_rows(x), loc.flatten(0, -2)) / lengths(x)
        cosines = with_rank(cosines.T.unflatten(1, loc.shape[:-1]), len(self._batch_shape) + 2)
        densities = term("log_peak", k, self.dim) - k * (1 - cosines).clamp(min=0)
        return (densities + self._log_weights()).to(result_dtype(self._dtype, x.dtype))

    def _log_joints(self, x: Points, always_check: bool) -> Iterator[tuple[slice, Tensor]]:
        """Chunks of the rows of `x` (n, ..., d), and their log joint densities (rows, ..., K)."""
        if x.shape[-1] != self.dim:
            raise ValueError(f"x has dimension {x.shape[-1]}, but the distribution has {self.dim}")
        self._check_device("x", x)
        shape = self._joint_batch(x.shape[1:-1]) + self._logits.shape[-1:]
        law = self._widened()  # once, or each chunk's gradient would be rounded on its own
        for rows, chunk in chunks(x, shape.numel()):
            if (always_check or self._validate_args) and has_values(self._logits):
                check_lengths(chunk, _rough_lengths(chunk.detach()), rows.start)
            if isinstance(chunk, SparseRows):
                joint = law._sparse_log_joint(chunk)
            else:
                joint = law._log_joint(with_rank(chunk, len(shape) + 1), 0.0)
            yield rows, expanded(joint, (len(chunk), *shape))

    def _per_point(self, data: ArrayLike, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """`reduce` over the components, for points (..., d) that broadcast against the batch."""
        x = as_rows(data, self._logits.device)
        has_own_axis = len(x.shape) > len(self._batch_shape) + 1
        if isinstance(x, SparseRows) and not has_own_axis:
            raise ValueError("a sparse x can be scored under one mixture, not under a batch")
        is_traced = isinstance(x, Tensor) and not is_plain(x)
        if has_own_axis and x.shape[0] and not is_traced:
            joints = self._log_joints(x, always_check=False)
            return torch.cat([_over_components(joint, reduce) for _, joint in joints])
        value = x if isinstance(x, Tensor) else x[:].to_dense()
        self._check_value(value)
        shape = self._joint_batch(value.shape[:-1]) + self._logits.shape[-1:]
        return _over_components(expanded(self._log_joint(value, 0.0), shape), reduce)

    def _joint_batch(self, shape: torch.Size) -> torch.Size:
        return validation.joint_shape("x and the distribution", shape, self._batch_shape)

    @property
    def _dtype(self) -> torch.dtype:
        return result_dtype(self._logits.dtype, self._laws._dtype)

    @property
    def _component_shape(self) -> torch.Size:
        return self._batch_shape + self._logits.shape[-1:]

    @property
    def _parameter_count(self) -> int:
        count = self._logits.shape[-1] - self._background
        return count * self.dim - 1 + (1 if self._shared else count) + self._background

    def _log_weights(self, dtype: torch.dtype | None = None) -> Tensor:
        """In the widest dtype by default."""
        logits = cast(self._logits, dtype or widest_dtype(self._logits.device))
        return _over_components(logits, Tensor.log_softmax)

    def _moment(self, method: Callable[[MixtureMoments], Tensor], *event_shape: int) -> Tensor:
        """A large batch of mixtures that have their own directions goes in chunks."""
        weights = _over_components(to_widest(self._logits), Tensor.softmax)
        loc, k, shape = self._laws._vector, self._laws._concentration, self._batch_shape
        if loc.shape[:-2] != shape or is_differentiated(weights, loc, k):
            moment = method(MixtureMoments(weights, loc, k)).to(loc.dtype)
            return expanded(moment, (*shape, *event_shape))
        moment, rows = loc.new_empty((*shape, *event_shape)), self._component_shape
        scratch = 64 * (loc.shape[-2] * self.dim + math.prod(event_shape))
        for chunk in batch_chunks(shape, scratch, loc):
            given = loc[chunk], None if k is None else k.expand(rows)[chunk]
            moment[chunk] = method(MixtureMoments(weights.expand(rows)[chunk], *given))
        return moment


def _over_components(logs: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """A softmax or one of its relatives, which passes no gradient through a row that is NaN.

    Torch's own turn a cotangent of zero into NaN there, which would reach all shared parameters.
    """
    if not is_differentiated(logs) or _is_known_finite(logs):
        if can_read_values(logs) and logs.shape[-1] <= _FEW and logs.numel() >= _MANY:
            result = reduce(logs.movedim(-1, 0).contiguous(), 0)
            return result.movedim(0, -1) if result.dim() == logs.dim() else result
        return reduce(logs, -1)
    bad = ~logs.detach().amax(-1, keepdim=True).isfinite()
    result = reduce(logs.masked_fill(bad, 0), -1)
    return result.masked_fill(bad if result.dim() == logs.dim() else bad.squeeze(-1), math.nan)


def _is_known_finite(tensor: Tensor) -> bool:
    return can_read_values(tensor) and math.isfinite(tensor.detach().sum())


def _rough_lengths(x: Chunk) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1) if isinstance(x, Tensor) else lengths(x)


def _check_init(init: VonMisesFisherMixture, options: Options, dim: int) -> None:
    if not isinstance(init, VonMisesFisherMixture):
        raise ValueError(f"init must be a VonMisesFisherMixture, not {type(init).__name__}")
    if init.loc.shape != (count := options.components + options.background, dim):
        raise ValueError(
            f"init must be one mixture of {count} components in {dim} dimensions, "
            f"but its loc has shape {tuple(init.loc.shape)}"
        )
    if options.restarts not in (None, 1):
        raise ValueError(f"init is the only start, so restarts cannot be {options.restarts}")
    validation.check_parameters("loc", init.loc, init.concentration, is_unit=True)
    validation.check_finite("the weights of init", init.probs)


def _as_start(init: VonMisesFisherMixture, count: int, data: Dataset) -> Parameters:
    """A component beyond `count` is the background."""
    logits = init._log_weights().clamp(min=math.log(torch.finfo(torch.float32).tiny))
    loc = unit(init.loc[:count]).to(data.x.device)[:, data.columns]
    background = float(logits[count:].exp().sum())
    return Parameters(logits[:count], loc, init.concentration[:count], background)


def _as_arguments(parameters: Parameters, data: Dataset) -> tuple[Tensor, Tensor, Tensor]:
    """The constructor's, with all d columns and with the background as the last component."""
    logits, loc, k, background = parameters
    if background:
        logits = pad(logits, (0, 1), value=math.log(background))
        k = pad(k.expand(len(loc)), (0, 1))
        loc = torch.cat([loc, first_axis(loc.shape[1], loc.dtype, loc.device)[None]])
    return logits.to(data.dtype), with_all_columns(data, loc.to(data.dtype)), k.to(data.dtype)
