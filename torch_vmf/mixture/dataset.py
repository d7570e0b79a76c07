"""What a fit needs to know of its points, worked out once and without copying them."""

import torch
from torch import Tensor

from .._autodiff import versine
from .._geometry import unit
from .._precision import precise
from ..estimation.data import NO_SCATTER, chunk_rows

# Rows within this angle are one point: two runs of a float32 network differ by about 1e-6.
_RESOLUTION = 2**-18
_FLOAT64_RESOLUTION = 2**-26  # Below it, a cosine is 1.


class Dataset:
    """Checked points (n, d) and their weights (n,).

    Attributes:
        scales: the reciprocal of each row's length.
        distinct: one row index for each distinct point that has weight.
        point_weights: for each row, the total weight of the rows that are the same point.
        fractions: each row's part of that total.
    """

    def __init__(self, x: Tensor, weights: Tensor) -> None:
        if x.dim() != 2 or weights.dim() != 1:
            raise ValueError(
                "a mixture is fitted to one sample, so x and weights must have shapes (n, d) and "
                f"(n,), but have {tuple(x.shape)} and {tuple(weights.shape)}"
            )
        self.x, self.weights = x, weights
        self.scales, heights = weights.new_empty((2, len(x)))
        generator = torch.Generator().manual_seed(0)
        axis = unit(torch.randn(x.shape[1], generator=generator, device="cpu").to(x.device))
        rows = chunk_rows(x.device, x.shape[1])
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            points = precise(x[chunk])
            self.scales[chunk] = 1 / torch.linalg.vector_norm(points, dim=-1)
            heights[chunk] = points @ axis * self.scales[chunk]

        # Float64 rows that were once rounded to less show it in their lengths.
        exact = x.dtype == torch.float64 and bool((self.scales - 1).abs().max() < 1e-12)
        resolution = _FLOAT64_RESOLUTION if exact else _RESOLUTION

        # Sorting by the height along an arbitrary axis puts copies of a point side by side. Only
        # rows in one band of heights are merged, or dense data would chain into a single point.
        order = heights.argsort(stable=True)
        order = order[weights[order] > 0]
        bands = (heights[order] / resolution).floor()
        is_new = torch.ones_like(order, dtype=torch.bool)
        for places in (bands.diff() == 0).nonzero()[:, 0].split(rows):
            is_new[places + 1] = versine(x[order[places]], x[order[places + 1]]) > resolution**2 / 2

        self.distinct, points = order[is_new], is_new.cumsum(0) - 1
        if len(self.distinct) == 1:
            raise ValueError(NO_SCATTER)
        totals = weights.new_zeros(len(self.distinct)).index_add_(0, points, weights[order])
        self.point_weights = weights.new_zeros(len(x)).index_copy_(0, order, totals[points])
        self.fractions = torch.where(weights > 0, weights / self.point_weights, 0)
