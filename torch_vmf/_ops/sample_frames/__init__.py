"""Exact samples of the matrix von Mises-Fisher distribution. They have no pathwise gradient."""

from torch import Tensor

from ..._numerics.float64 import in_float64, seeded_generator
from ..core import Op
from . import portable


class SampleFrames(Op):
    """A frame for each entry of `rows`, which gives only its shape."""

    name = "sample_frames_SampleFrames"
    schema = "(Tensor natural, Tensor rows, Tensor seed) -> Tensor"
    event_ranks = 2, 0, 0
    waits = True
    is_random = True

    @staticmethod
    def forward(natural: Tensor, rows: Tensor, seed: Tensor) -> Tensor:
        return in_float64(lambda f: portable.draw(f, rows.shape, seeded_generator(seed)), natural)

    @staticmethod
    def fake(natural: Tensor, rows: Tensor, seed: Tensor) -> Tensor:
        return natural.new_empty(rows.shape + natural.shape[-2:])
