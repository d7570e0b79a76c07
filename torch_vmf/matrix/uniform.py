"""The uniform distribution on orthonormal frames."""

import numbers
import operator
from typing import Any

import torch
from torch import Generator, Tensor

from .._core.distribution import UniformDistribution, kl_to_uniform, register_divergence
from .._frames.nearest import nearest
from .._tensors.precision import cast, widest_dtype
from . import constraints
from ._base import FrameDistribution


class StiefelUniform(UniformDistribution, FrameDistribution):
    r"""The uniform distribution of n x p matrices with orthonormal columns, for any p up to n.

    .. math::
        p(X) = \frac{1}{\omega_n \cdots \omega_{n-p+1}}, \quad
        \omega_d = \frac{2 \pi^{d/2}}{\Gamma(d/2)}

    Square frames include reflections. See
    `Chikuse (2003) <https://doi.org/10.1007/978-0-387-21540-2>`_.

    Args:
        rows: n, at least 2.
        columns: p, from 1 to n.
        dtype: the dtype of its samples.
        device: the device of its samples. It scores values on whichever device they are.
        validate_args: whether to check the values that it scores.

    Example:
        >>> x = StiefelUniform(100, 30).sample()
        >>> torch.allclose(x.mT @ x, torch.eye(30), atol=1e-6)
        True
    """

    support = constraints.frames
    has_rsample = True

    def __init__(
        self,
        rows: int,
        columns: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._place_on(dtype, device)
        sizes = [operator.index(n) if isinstance(n, Tensor) else n for n in (rows, columns)]
        are_whole = all(isinstance(n, (numbers.Integral, torch.SymInt)) for n in sizes)
        if not are_whole or sizes[0] < 2 or not 1 <= sizes[1] <= sizes[0]:
            raise ValueError(
                "rows and columns must be integers with rows >= 2 and 1 <= columns <= rows, "
                f"but are {rows!r} and {columns!r}"
            )
        super().__init__(
            torch.Size(), torch.Size([operator.index(n) for n in sizes]), validate_args
        )

    def __repr__(self) -> str:
        rows, columns = self._event_shape
        return f"{type(self).__name__}(rows: {rows}, columns: {columns})"

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        # Dynamo cannot trace `generator=None` beside symbolic sizes.
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        shape, wide = shape + self._event_shape, widest_dtype(self.device)
        normal = torch.randn(shape, dtype=wide, device=self.device, **source)
        return cast(nearest(normal, "frames"), self.dtype)


register_divergence(StiefelUniform, StiefelUniform)(kl_to_uniform)
