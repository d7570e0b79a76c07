"""The von Mises-Fisher mixture as a scikit-learn estimator."""

import math
import numbers
import warnings
from typing import Any, Self

import numpy as np
import torch

try:
    from sklearn.base import BaseEstimator, DensityMixin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'torch_vmf.sklearn needs scikit-learn. Install it with: pip install "torch-vmf[sklearn]"',
        name="sklearn",
    ) from error
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.utils import Tags, check_array, check_random_state, check_scalar
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted, validate_data

from . import mixture
from ._tensors.geometry import log_area
from ._tensors.precision import UNIT_LENGTH_TOLERANCE

__all__ = ["VonMisesFisherMixture"]

Matrix = Any  # whatever scikit-learn takes: an array, a DataFrame or a sparse matrix


class VonMisesFisherMixture(DensityMixin, BaseEstimator):
    """Clusters rows by their directions, with the interface of `GaussianMixture`.

    Rows may have any length, and may be sparse. A row of zeros, such as an empty document, has no
    direction: `fit`, `bic` and `aic` leave it out, its probabilities are `weights_`, and its
    log-density is that of the uniform distribution.

    The model and its density are those of `torch_vmf.VonMisesFisherMixture`. Every method reads
    it from `weights_`, `means_` and `concentrations_`, which may be assigned.

    Args:
        n_components: the number of clusters.
        shared_concentration: whether all clusters have one concentration. Use it for text.
        tol: EM stops when the mean log-density gains no more than this.
        max_iter: the limit on iterations, for each start.
        n_init: how many starts to search from; by default one.
        means_init: directions (n_components, n_features) to start from, in place of random ones.
        random_state: the seed or `RandomState` of the starts, and of `sample`.
        warm_start: whether `fit` continues from the present clusters, and keeps their order.
        verbose: whether a fit that takes over three seconds shows a progress bar.

    Attributes:
        weights_: the clusters' weights, of shape (n_components,). After random starts, the
            heaviest comes first.
        means_: their mean directions, of shape (n_components, n_features).
        concentrations_: their concentrations, of shape (n_components,).
        converged_: whether EM reached `tol`.
        n_iter_: how many iterations the best start took.
        lower_bound_: the mean log-density that it reached.

    Example:
        >>> X = [[9, 1, 0], [8, 0, 1], [7, 1, 1], [9, 0, 0], [0, 1, 9], [1, 0, 8], [1, 1, 7]]
        >>> VonMisesFisherMixture(2, random_state=0).fit_predict(X)
        array([0, 0, 0, 0, 1, 1, 1])
    """

    _convergence: mixture.Convergence | None = None

    def __init__(
        self,
        n_components: int = 1,
        *,
        shared_concentration: bool = False,
        tol: float = 1e-9,
        max_iter: int = 1000,
        n_init: int | None = None,
        means_init: Matrix = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.shared_concentration = shared_concentration
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.means_init = means_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"means_init": None} | state
        if "distribution_" in state:  # Version 0.2.0 stored it beside the arrays.
            state["_convergence"] = state.pop("distribution_").convergence
        super().__setstate__(state)

    @property
    def distribution_(self) -> mixture.VonMisesFisherMixture:
        """The `torch_vmf.VonMisesFisherMixture` of `weights_`, `means_` and `concentrations_`."""
        check_is_fitted(self, ["weights_", "means_", "concentrations_"])
        means = _as_directions(self.means_, "means_")
        weights = _as_tensor(self.weights_, "weights_").to(means.dtype)
        k = _as_tensor(self.concentrations_, "concentrations_").to(means.dtype)
        if (weights < 0).any() or not weights.any():
            raise ValueError("weights_ must not be negative, or all zero")
        k = k[:1] if self.shared_concentration and (k == k[0]).all() else k
        law = mixture.VonMisesFisherMixture(weights.log(), means, k, True)
        law.convergence = self._convergence
        return law

    @distribution_.setter
    def distribution_(self, law: mixture.VonMisesFisherMixture) -> None:
        self.weights_, self.means_, self.concentrations_ = (
            part.contiguous().numpy(force=True) for part in (law.probs, law.loc, law.concentration)
        )
        self._convergence = law.convergence

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Matrix, y: object = None, sample_weight: Matrix = None) -> Self:
        """Fit by EM to rows (n_samples, n_features), with relative weights (n_samples,)."""
        for name in ("n_components", "max_iter", *["n_init"] * (self.n_init is not None)):
            check_scalar(getattr(self, name), name, numbers.Integral, min_val=1)
        check_scalar(self.tol, "tol", numbers.Real, min_val=0)
        init = self.distribution_ if self.warm_start and hasattr(self, "means_") else None
        x, kept = self._directions(
            X, reset=init is None, ensure_min_samples=2, ensure_min_features=2
        )
        if not kept.any():
            raise ValueError("X has only rows of zeros, which have no direction")
        if init is None and self.means_init is not None:
            init = self._from_means((self.n_components, x.shape[1]))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EM has not converged")
            self.distribution_ = law = mixture.VonMisesFisherMixture.fit(
                x,
                self.n_components,
                weights=_weights(sample_weight, kept),
                generator=self._generator(),
                shared_concentration=self.shared_concentration,
                restarts=self.n_init if init is None else None,
                max_iterations=self.max_iter,
                tolerance=self.tol,
                progress=bool(self.verbose),
                init=init,
            )
        assert law.convergence is not None
        self.converged_, self.n_iter_, history = law.convergence
        self.lower_bound_ = history[-1] - log_area(law.dim)
        if not self.converged_:
            message = f"EM has not converged in {self.max_iter} iterations: raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Matrix, y: object = None, sample_weight: Matrix = None) -> np.ndarray:
        """Fit, and give each row's cluster."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Matrix) -> np.ndarray:
        """Each row's most probable cluster."""
        law, (x, kept) = self.distribution_, self._directions(X)
        return _fill(law._per_point(x, torch.Tensor.argmax), kept, int(law.probs.argmax()))

    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Each row's probability of each cluster, of shape (n_samples, n_components)."""
        law, (x, kept) = self.distribution_, self._directions(X)
        return _fill(law.responsibilities(x), kept, law.probs.numpy())

    def score_samples(self, X: Matrix) -> np.ndarray:
        """The log-density of each row's direction, with respect to surface area."""
        law, (x, kept) = self.distribution_, self._directions(X)
        scores = law.log_prob(x if sparse.issparse(x) else torch.from_numpy(x))
        return _fill(scores, kept, -log_area(law.dim))

    def score(self, X: Matrix, y: object = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean(dtype=np.float64))

    def bic(self, X: Matrix, sample_weight: Matrix = None) -> float:
        """The Bayesian information criterion, as `torch_vmf.VonMisesFisherMixture.bic` gives it."""
        law, (x, kept) = self.distribution_, self._directions(X)
        return law.bic(x, _weights(sample_weight, kept)).item()

    def aic(self, X: Matrix) -> float:
        """Akaike's criterion: the BIC with 2 in place of log(n)."""
        bic, count = self.bic(X), self._directions(X)[1].sum()
        return bic + self.distribution_._parameter_count * (2 - math.log(count))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors (n_samples, n_features) and their clusters, in the clusters' order."""
        if n_samples < 1:
            raise ValueError(f"n_samples must be at least 1, but is {n_samples}")
        law, generator = self.distribution_, self._generator()
        labels = torch.multinomial(law.probs, n_samples, True, generator=generator).sort().values
        chosen = type(law.components)(law.loc[labels], law.concentration[labels])
        return chosen.sample(generator=generator).numpy(), labels.numpy()

    def _from_means(self, shape: tuple[int, int]) -> mixture.VonMisesFisherMixture:
        """A start so tight that each row first goes to its nearest direction alone."""
        means = _as_directions(self.means_init, "means_init")
        if means.shape != shape:
            raise ValueError(f"means_init must have shape {shape}, but has {tuple(means.shape)}")
        return mixture.VonMisesFisherMixture(means.new_zeros(len(means)), means, 1e9)

    def _directions(self, X: Matrix, reset: bool = False, **checks: int) -> tuple[Any, np.ndarray]:
        """The rows that are not zero, as unit vectors, and which rows those are."""
        dtypes = [np.float64, np.float32]
        X = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=dtypes, copy=True, **checks
        )
        if sparse.issparse(X):
            X.sum_duplicates()
            largest = abs(X).max(axis=1).toarray().ravel()
        else:
            largest = np.maximum(X.max(1), -X.min(1))
        kept = largest > 0
        # Unit vectors stay as they are, since their lengths show how they were rounded.
        if (abs(row_norms(X)[kept] - 1) > UNIT_LENGTH_TOLERANCE / 2).any():
            # Scaling by a power of 2 is exact, and keeps the squares from overflow and underflow.
            shifts = -np.frexp(largest)[1]
            if sparse.issparse(X):
                np.ldexp(X.data, shifts.repeat(np.diff(X.indptr)), out=X.data)
            else:
                np.ldexp(X, shifts[:, None], out=X)
            X = normalize(X, copy=False)
        return X if kept.all() else X[kept], kept

    def _generator(self) -> torch.Generator:
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        return torch.Generator().manual_seed(seed)


def _as_tensor(values: Matrix, name: str) -> torch.Tensor:
    options = {"dtype": [np.float64, np.float32], "order": "C", "force_writeable": True}
    return torch.from_numpy(check_array(values, ensure_2d=False, input_name=name, **options))


def _as_directions(values: Matrix, name: str) -> torch.Tensor:
    """Rows that are unit vectors already are not copied."""
    vectors = _as_tensor(values, name)
    lengths = vectors.norm(dim=-1, keepdim=True)
    if not lengths.all():
        raise ValueError(f"{name} has a row of zeros, which has no direction")
    return vectors if (lengths - 1).abs().max() < UNIT_LENGTH_TOLERANCE / 2 else vectors / lengths


def _weights(sample_weight: Matrix, kept: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    if weights.shape != kept.shape:
        raise ValueError(f"sample_weight must have shape {kept.shape}, but has {weights.shape}")
    return weights[kept]


def _fill(values: torch.Tensor, kept: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    """The values in the rows that were kept, and the default in the others."""
    filled = np.full((len(kept), *values.shape[1:]), default, values.numpy().dtype)
    filled[kept] = values.numpy()
    return filled
