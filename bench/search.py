"""A mixture's default fit beside k-means, for separate clusters and for overlapping ones."""

from collections.abc import Iterator

import torch

import torch_vmf as tv

from .em import fits
from .result import Result

# rows, dimension, clusters and their concentration
SEPARATE = (10_000, 48, 100, 100.0), (10_000, 384, 20, 300.0)
OVERLAPPING = (10_000, 3, 6, 15.0), (100_000, 3, 6, 15.0)


def results(quick: bool) -> Iterator[Result]:
    for rows, dim, count, k in [(600, 48, 10, 100.0)] if quick else SEPARATE + OVERLAPPING:
        torch.manual_seed(0)
        labels, loc = torch.randint(count, (rows,)), tv.SphericalUniform(dim).sample((count,))
        yield from fits(tv.VonMisesFisher(loc[labels], k).sample().numpy(), labels.numpy(), count)
