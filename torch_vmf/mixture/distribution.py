"""The mixture of von Mises-Fisher distributions."""

import math
import warnings
from typing import ClassVar, Self

import torch
from torch import Generator, Tensor
from torch.distributions.constraints import Constraint, independent, nonnegative, real_vector

from .. import _validation, constraints
from .._autodiff import draw, draw_uniform
from .._base import SphericalDistribution
from .._geometry import expanded, with_rank
from .._precision import precise, result_dtype
from ..estimation.data import ArrayLike, as_points, as_tensor, chunk_rows
from ..von_mises_fisher import VonMisesFisher
from .search import Convergence, Options, search


class VonMisesFisherMixture(SphericalDistribution):
    """A mixture of K von Mises-Fisher laws, with weights softmax(logits).

    Args:
        logits: of shape (..., K).
        loc: mean directions, as unit vectors of shape (..., K, d).
        concentration: of shape (..., K); a number, or shape (..., 1), is shared by all.

    >>> law = VonMisesFisherMixture(torch.tensor([0.6, 0.3, 0.1]).log(), torch.eye(3), 50.0)
    >>> fitted = VonMisesFisherMixture.fit(law.sample((10_000,)), 3)
    >>> fitted.probs.round(decimals=1), fitted.convergence.converged
    (tensor([0.6000, 0.3000, 0.1000]), True)
    """

    arg_constraints: ClassVar[dict[str, Constraint]] = {  # type: ignore[misc]
        "logits": real_vector,
        "loc": independent(constraints.sphere, 1),
        "concentration": independent(nonnegative, 1),
    }
    has_rsample = False
    _stored = "_logits", "_laws", "_shared"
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
        if not isinstance(logits, Tensor):
            raise ValueError(f"logits must be a torch.Tensor, not {type(logits).__name__}")
        if loc.dim() < 2 or logits.shape[-1:] != loc.shape[-2:-1] or loc.shape[-2] == 0:
            raise ValueError(
                "logits and loc must have shapes (..., K) and (..., K, d) for K >= 1 components, "
                f"but have {tuple(logits.shape)} and {tuple(loc.shape)}"
            )
        if laws.batch_shape[-1] != loc.shape[-2]:
            raise ValueError(f"concentration has {laws.batch_shape[-1]} components, but loc has 1")
        _validation.check_same_device("logits", logits, "loc", loc)
        shape = _validation.joint_shape("logits and loc", logits.shape[:-1], laws.batch_shape[:-1])
        super().__init__(shape, laws.dim, validate_args)
        self._logits, self._laws = _validation.as_scalars("logits", logits, loc.dtype, None), laws
        self._shared = laws._concentration.shape[-1:] in ((), (1,))
        if self._validate_args:  # A logit of -inf is a weight of 0.
            _validation.check_finite("the largest of the logits", self._logits.amax(-1))

    @classmethod
    def fit(
        cls,
        x: ArrayLike,
        components: int,
        *,
        weights: ArrayLike | None = None,
        generator: Generator | None = None,
        shared_concentration: bool = False,
        restarts: int | None = None,
        max_iterations: int = 1000,
        tolerance: float = 1e-9,
        progress: bool = True,
    ) -> Self:
        """Fit by EM. The heaviest component comes first, and `convergence` says how EM went.

        Args:
            x: unit vectors of shape (n, d). No gradient flows back to them.
            components: how many; at most the number of distinct points.
            weights: relative weights of shape (n,).
            generator: the source of the random starts.
            shared_concentration: whether all components have one concentration.
            restarts: how many starts to try; by default 10, or 50 for a small problem.
            max_iterations: the limit for each start.
            tolerance: EM stops when the mean log-density gains no more than this.
            progress: whether a fit that takes over three seconds shows a progress bar.
        """
        options = Options(shared_concentration, restarts, max_iterations, tolerance, progress)
        parameters, convergence = search(x, weights, components, options, generator)
        if not convergence.converged:
            message = f"EM has not converged in {max_iterations} iterations: raise max_iterations"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        law = cls(*parameters)
        law.convergence = convergence
        return law

    def __repr__(self) -> str:
        return f"{type(self).__name__}(loc: {self._component_shape + self._event_shape})"

    @property
    def logits(self) -> Tensor:
        """The logs of the components' weights."""
        return expanded(self._log_weights().to(self._dtype), self._component_shape)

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
        return self.components.loc

    @property
    def concentration(self) -> Tensor:
        return self.components.concentration

    @property
    def mean(self) -> Tensor:
        return self._moment(self._average(self._laws._precise_mean()))

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate."""
        return self._moment(self._average(self._laws.variance + self._deviations().square()))

    @property
    def covariance_matrix(self) -> Tensor:
        # Each component adds a multiple of the identity, which `variance` has, and outer products.
        weights = self._log_weights().exp().unsqueeze(-1)
        natural, deviations = self._laws._precise_natural(), self._deviations()
        stretched = self._laws._normalizer().elongation().unsqueeze(-1) * natural
        outer = (weights * stretched).mT @ natural + (weights * deviations).mT @ deviations
        outer = ((outer + outer.mT) / 2).to(self.loc.dtype)
        diagonal = torch.eye(self.dim, dtype=torch.bool, device=outer.device)
        return torch.where(diagonal, self.variance.unsqueeze(-1), outer)

    def responsibilities(self, x: ArrayLike) -> Tensor:
        """The probability that each point (..., d) came from each component: shape (..., K)."""
        x = self._on_device(x)
        self._check_value(x)
        shape = self._score_shape(x)
        return expanded(self._log_joint(x, 0.0).softmax(-1), (*shape, self._logits.shape[-1]))

    def bic(self, x: ArrayLike) -> Tensor:
        """The Bayesian information criterion for points (n, ..., d): smaller is better.

        It is -2 log-likelihood + parameters * log(n), with the density taken with respect to the
        uniform law, as in R's movMF. Every member of a batch scores all n rows.
        """
        x = as_points(self._on_device(x))
        x = with_rank(x, len(self._batch_shape) + 2)
        self._check_value(x[0])
        shape, count = self._score_shape(x[0]), self._logits.shape[-1]
        total = precise(x.new_zeros(shape))
        for chunk in x.split(chunk_rows(x.device, *shape, self.dim + count)):
            total = total + precise(self._log_density(chunk, 0.0)).sum(0)
        parameters = count * self.dim - 1 + (1 if self._shared else count)
        bic = parameters * math.log(len(x)) - 2 * total
        return bic.to(result_dtype(self._dtype, x.dtype))

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        _validation.check_generator(generator, self._logits.device)
        loc, k = self.loc.detach(), self.concentration.detach()
        members, count = self._batch_shape.numel(), k.shape[-1]
        draws = shape[: len(shape) - len(self._batch_shape)].numel()
        weights = expanded(self._log_weights().detach().exp(), k.shape).reshape(members, count)
        cumulative = weights.cumsum(-1)
        levels = 1 - draw_uniform((members, draws), weights, generator)
        chosen = torch.searchsorted(cumulative, levels * cumulative[:, -1:]).clamp(max=count - 1).T
        member = torch.arange(members, device=k.device)
        k = k.reshape(members, count)[member, chosen]
        k = k.masked_fill(cumulative[:, -1].isnan(), math.nan)
        loc = loc.reshape(members, count, self.dim)[member, chosen]
        return draw(loc.reshape(*shape, self.dim), k.reshape(shape), shape, generator)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        return self._log_joint(value, offset).logsumexp(-1)

    def _kl_to_uniform(self) -> Tensor:
        raise NotImplementedError(
            "a mixture's entropy and divergences have no closed form: average log_prob over samples"
        )

    def _log_joint(self, value: Tensor, offset: float) -> Tensor:
        densities = self._laws._log_density(value.unsqueeze(-2), offset)
        return densities + self._log_weights().to(result_dtype(self._dtype, value.dtype))

    def _score_shape(self, x: Tensor) -> torch.Size:
        return _validation.joint_shape("x and the distribution", x.shape[:-1], self._batch_shape)

    def _on_device(self, x: ArrayLike) -> Tensor:
        """Arrays go to the parameters' device; tensors must be there already."""
        tensor = as_tensor("x", x)
        return tensor if isinstance(x, Tensor) else tensor.to(self._logits.device)

    @property
    def _dtype(self) -> torch.dtype:
        return result_dtype(self._logits.dtype, self._laws._dtype)

    @property
    def _component_shape(self) -> torch.Size:
        return self._batch_shape + self._logits.shape[-1:]

    def _log_weights(self) -> Tensor:
        return precise(self._logits).log_softmax(-1)

    def _average(self, vectors: Tensor) -> Tensor:
        return (self._log_weights().exp().unsqueeze(-1) * vectors).sum(-2)

    def _deviations(self) -> Tensor:
        """The components' means, less the mixture's."""
        means = self._laws._precise_mean()
        return means - self._average(means).unsqueeze(-2)

    def _moment(self, vectors: Tensor) -> Tensor:
        return expanded(vectors.to(self.loc.dtype), self._batch_shape + self._event_shape)
