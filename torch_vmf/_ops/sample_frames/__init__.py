"""Exact samples of the matrix von Mises-Fisher distribution. They have no pathwise gradient."""

from torch import Tensor

from ..._numerics.float64 import in_float64, seeded_generator
from ..core import Matrices, Op, Scalars
from . import portable


class SampleFrames(Op, name="sample_frames_SampleFrames"):
    """A frame for each entry of `rows`, which gives only its shape."""

    natural: Matrices
    rows: Scalars
    seed: Scalars
    waits = True

    def forward(self) -> Tensor:
        generator = seeded_generator(self.seed)
        return in_float64(lambda f: portable.draw(f, self.rows.shape, generator), self.natural)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])
