"""The small sampler's formula, with Numba's random numbers."""

from functools import partial

from .._backends.elementwise_numba import run
from .._backends.numba.random import four_uniforms
from .small_sample import draw_with

draw_small = partial(draw_with, run, four_uniforms)
