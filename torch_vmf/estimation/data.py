"""Users' data as rows that are read in chunks, and the checks of those rows and their weights.

Without `checks`, no value is read. A bad weight then becomes NaN, as does that of a bad row unless
it is zero, and the members of the batch that have such a weight get no estimate.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .._core import validation
from .._tensors.chunks import rows_per_chunk
from .._tensors.precision import UNIT_LENGTH_TOLERANCE, result_dtype, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import all_true, has_values, is_plain
from .products import Chunk, lengths
from .ranks import Ranks
from .sparse import SparseRows, is_sparse

ArrayLike: TypeAlias = Tensor | npt.ArrayLike

NO_SCATTER = (
    "x has only one point, or identical points, among its rows with weight, so there is no finite "
    "estimate of the concentration"
)


@dataclass(frozen=True)
class ArrayRows:
    """An array or a DataFrame whose memory torch cannot share. Indexing converts those rows."""

    data: Any
    dtype: torch.dtype
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (A device is immutable.)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        indexed = self.data.iloc if _is_pandas(self.data) else self.data
        part = indexed[rows if isinstance(rows, slice) else rows.cpu().numpy()]
        return as_tensor("x", part).to(self.device)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.data.shape)

    def detach(self) -> Self:
        return self

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)


Points: TypeAlias = Tensor | SparseRows | ArrayRows


def as_tensor(name: str, data: ArrayLike) -> Tensor:
    """Real numbers as a dense floating tensor, which shares their memory where torch can."""
    if is_sparse(data):
        raise ValueError(f"{name} must be dense, not a sparse matrix")
    if isinstance(data, Tensor):
        return validation.as_scalars(name, data, torch.get_default_dtype(), None)
    array = _as_array(name, data)
    if not _is_shareable(array):
        array = array.astype(_float_type(name, array.dtype), order="C")
    return _share(array)


def as_rows(data: ArrayLike, device: torch.device | None = None) -> Points:
    """Vectors of shape (..., d), uncopied and unchecked. All but tensors are read onto `device`."""
    x: Points
    if is_sparse(data):
        x = _as_sparse_rows(data)
    elif isinstance(data, Tensor):
        x = as_tensor("x", data)
    else:
        array = data if _is_pandas(data) and not _is_one_array(data) else _as_array("x", data)
        x = ArrayRows(array, as_tensor("x", _first_rows(array)).dtype)
        if len(x.shape) < 2 or x.shape.numel() <= rows_per_chunk(4, x.device):
            x = as_tensor("x", array)
        elif isinstance(array, np.ndarray) and _is_shareable(array) and device in (None, x.device):
            x = _share(array)
    return x if device is None or isinstance(data, Tensor) else x.to(device)


def as_points(data: ArrayLike, device: torch.device | None = None, checks: bool = True) -> Points:
    """Unit vectors of shape (n, ..., d), with n >= 1."""
    x = as_rows(data, device)
    check_shape(x, may_be_empty=not checks)
    if checks:
        check_rows(x)
    return x


def check_rows(x: Points) -> None:
    for rows, chunk in chunks(x):
        check_lengths(chunk, lengths(chunk.detach()), rows.start)


def read_weights(data: ArrayLike | None, x: Points, checks: bool = True) -> Tensor:
    """Precise weights of shape (n, ...) on the points' device, at their own scale."""
    dtype = widest_dtype(x.device)
    if data is None:
        return torch.ones((), dtype=dtype, device=x.device).expand(x.shape[0])
    weights = as_tensor("weights", data).to(x.device, dtype)
    if weights.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"weights must have a row for each of the {len(x)} rows of x, "
            f"but has shape {tuple(weights.shape)}"
        )
    if checks and is_plain(weights):
        _check_finite("weights", weights)
        if (weights < 0).any():
            raise ValueError(f"weights must not be negative, but one is {weights.min().item():.6g}")
        return weights
    is_good = (weights >= 0) & (weights < math.inf)
    refuse(~is_good.all(0), "weights must be finite and not negative", checks)
    return weights.where(is_good, math.nan)


def spoil(weights: Tensor, is_good: Tensor) -> Tensor:
    """NaN for each weight of a bad row, unless it is zero."""
    return weights.where(is_good | (weights == 0), math.nan)


def joint_batch(x: Points, weights: Tensor, event_rank: int = 1) -> torch.Size:
    """The batch shape of a fit: those of `x` and `weights`, after their first axes, broadcast."""
    batch = x.shape[1:-event_rank]
    if weights.shape[1:] == (*batch, 1) and batch.numel() > 1:
        raise ValueError(
            f"weights is a column of shape {tuple(weights.shape)} beside x of shape "
            f"{tuple(x.shape)}, which would pair the weights of each sample with the points of "
            "others. Pass weights.squeeze(-1) for one a point, or x[:, None] for every pairing."
        )
    return validation.joint_shape("x and weights", batch, weights.shape[1:])


def largest_weight(weights: Tensor, ranks: Ranks, checks: bool = True) -> Tensor:
    """Over the rows of all ranks. It is not differentiated, and neither zero nor NaN."""
    weights = stop_gradient(weights).nan_to_num(0)
    on_this_rank = weights.amax(0) if weights.shape[0] else weights.new_zeros(weights.shape[1:])
    largest = on_this_rank if ranks.size == 1 else ranks.stack(on_this_rank).amax(0)
    refuse(largest == 0, "weights are all zero", checks)
    return largest.masked_fill(largest == 0, 1)


def check_shape(x: Points, may_be_empty: bool = False) -> None:
    if x.shape[:1] == (0,) and not may_be_empty:
        raise ValueError("x has no rows")
    if len(x.shape) < 2 or x.shape[-1] < 2:
        raise ValueError(
            "x must have shape (n, ..., d), with one point a row and d at least 2 (the circle), "
            f"but has shape {tuple(x.shape)}"
        )


def check_lengths(chunk: Chunk, lengths: Tensor, start: int) -> None:
    """Raise unless these rows, the first of which is row `start`, hold unit vectors."""
    if isinstance(chunk, Tensor) and not is_plain(chunk):
        return validation.check_directions("x", chunk)
    if not lengths.numel():
        return
    shortest, longest = map(float, lengths.detach().aminmax())
    if 1 - UNIT_LENGTH_TOLERANCE <= shortest <= longest <= 1 + UNIT_LENGTH_TOLERANCE:
        return
    row, *member = (~((lengths - 1).abs() <= UNIT_LENGTH_TOLERANCE)).nonzero()[0].tolist()
    _check_finite("x", chunk[row : row + 1].to_dense(), start + row)
    length = lengths[(row, *member)].item()
    raise ValueError(
        f"x must hold unit vectors in its last dimension, but has a length of {length:.6g} at "
        f"index {(start + row, *member)}. "
        + (
            "Normalise finite, non-zero vectors with torch.nn.functional.normalize(x, dim=-1)."
            if isinstance(chunk, Tensor)
            else "Drop empty rows, and normalise the others with sklearn.preprocessing.normalize."
        )
    )


def refuse(bad: Tensor, message: str, checks: bool = True) -> None:
    """Raise if any member of a batch is bad, and say which."""
    if checks and has_values(bad) and not all_true(~bad):
        index = tuple(bad.nonzero()[0].tolist()) if is_plain(bad) else ()
        raise ValueError(message + (f" (at batch index {index})" if index else ""))


def chunk_rows(device: torch.device, *row_shape: int) -> int:
    """How many rows of this shape make a chunk."""
    return rows_per_chunk(4 * (math.prod(row_shape) + 32), device)  # Each has some scalars too.


def row_size(x: Points) -> int:
    """How many numbers a row stores, on average."""
    return len(x.values) // max(len(x), 1) if isinstance(x, SparseRows) else x.shape[1:].numel()


def chunks(x: Points, scratch: int = 0, rows: int | None = None) -> Iterator[tuple[slice, Chunk]]:
    """Slices and their rows, for work that takes `scratch` more numbers for each row."""
    if isinstance(x, Tensor) and not has_values(x):  # A graph would hold a copy of each step.
        yield slice(0, None), x
        return
    rows = rows or chunk_rows(x.device, row_size(x) + scratch)
    # The backward pass of each slice of a tensor would make a gradient for all its rows.
    parts = iter(x.split(rows)) if isinstance(x, Tensor) else None
    for start in range(0, len(x), rows):
        where = slice(start, start + rows)
        yield where, x[where] if parts is None else next(parts)


def _is_pandas(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def _is_one_array(frame: Any) -> bool:
    """Whether a DataFrame's `to_numpy` gives a view of floats, and not a copy."""
    first, again = (frame.iloc[:1].to_numpy() for _ in range(2))
    return first.dtype.kind == "f" and np.may_share_memory(first, again)


def _first_rows(array: Any) -> Any:
    return array.iloc[:1] if _is_pandas(array) else np.atleast_1d(array)[:1]


def _as_array(name: str, data: Any) -> np.ndarray:
    if _is_pandas(data):  # NumPy would make objects of nullable columns.
        kinds = set(data.dtypes) if data.ndim == 2 else {data.dtype}
        kinds = {_float_type(name, getattr(kind, "numpy_dtype", kind)) for kind in kinds}
        missing = {} if _is_one_array(data) else {"na_value": np.nan}  # which forces a copy
        return data.to_numpy(np.result_type(np.float16, *kinds), **missing)
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries. Drop their rows first.")
    return np.asarray(data)


def _float_type(name: str, dtype: Any) -> np.dtype:
    """The type that numbers of this one are read in."""
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, not of {dtype}")
    return np.dtype(f"=f{min(getattr(dtype, 'itemsize', 8), 8) if dtype.kind == 'f' else 8}")


def _is_shareable(array: np.ndarray) -> bool:
    forward = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array.dtype in (np.float16, np.float32, np.float64) and forward and array.flags.aligned


def _share(array: np.ndarray) -> Tensor:
    # Torch warns of read-only arrays, such as memory maps, but nothing here writes to them.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def _as_sparse_rows(data: Any) -> SparseRows:
    """CSR matrices are shared. The other formats cannot be read by rows, and are converted."""
    if data.ndim != 2 or (isinstance(data, Tensor) and data.dense_dim()):
        raise ValueError(f"a sparse x must be a matrix (n, d), but has shape {tuple(data.shape)}")
    if not isinstance(data, Tensor):
        data = data.tocsr()
        offsets, columns, values = _share(data.indptr), _share(data.indices), data.data
    elif data.layout == torch.sparse_csr:
        offsets, columns, values = data.crow_indices(), data.col_indices(), data.values()
    else:
        data = (data if data.is_sparse else data.to_sparse_coo()).coalesce()
        (rows, columns), values = data.indices(), data.values()
        offsets = torch.searchsorted(rows, torch.arange(len(data) + 1, device=data.device))
    x = SparseRows(offsets, columns, as_tensor("x", values), data.shape[1])
    x.check_indices()
    return x


def _check_finite(name: str, tensor: Tensor, start: int = 0) -> None:
    if not (finite := tensor.isfinite()).all():
        row = start + int(finite.reshape(len(tensor), -1).all(-1).byte().argmin())
        raise ValueError(f"{name} must be finite, but row {row} holds NaN or infinity")


class Shard(NamedTuple):
    """The rows' lengths are not yet checked: the first pass over them does that on its way."""

    x: Points  # (n, ..., d)
    weights: Tensor  # (n, ...), precise; the largest on any rank is 1
    dtype: torch.dtype  # of results
    ranks: Ranks


def read_shard(x: ArrayLike, weights: ArrayLike | None, ranks: Ranks, checks: bool = True) -> Shard:
    """A rank may have no rows, as long as another has some."""
    with ranks.failing_together():
        points = as_rows(x)
        check_shape(points, may_be_empty=ranks.size > 1 or not checks)
        given = read_weights(weights, points, checks)
    shapes = {"x": points.shape, "weights": given.shape}
    ranks.check_same(**{f"the shape of a row of {k}": tuple(v[1:]) for k, v in shapes.items()})
    held = ranks.gather((points.shape[0], points.dtype))
    dtypes = [dtype for rows, dtype in held if rows]
    if checks and not dtypes:
        raise ValueError("x has no rows on any rank")
    if any(ranks.gather(weights is not None)):
        given = given / largest_weight(given, ranks, checks)
    return Shard(points, given, result_dtype(*dtypes or [held[0][1]]), ranks)
