"""The table of methods that the tests of exported graphs run on every law in `laws.LAWS`."""

import pytest
import torch
from laws import LAWS, PARTS
from programs import Program


def _of_angle(method):
    return lambda law, space, x: method(law.angle, x[..., 0].abs())


def _sample_shape(law, x):
    """One draw for each row of `x`."""
    return () if law.batch_shape else x.shape[:1]


ON_MANIFOLD = PARTS | {
    "log_prob": lambda law, space, x: law.log_prob(x),
    "detach": lambda law, space, x: law.detach().log_prob(x),
    "rsample": lambda law, space, x: law.rsample(_sample_shape(law, x)),
    "sample": lambda law, space, x: law.sample(_sample_shape(law, x)),
}
OF_ANGLES = {
    "angle.log_prob": _of_angle(lambda angle, u: angle.log_prob(u)),
    "angle.cdf": _of_angle(lambda angle, u: angle.cdf(u)),
    "angle.icdf": _of_angle(lambda angle, u: angle.icdf(u)),
    "angle.mean": _of_angle(lambda angle, u: angle.mean),
    "angle.variance": _of_angle(lambda angle, u: angle.variance),
    "angle.entropy": _of_angle(lambda angle, u: angle.entropy()),
    "angle.rsample": _of_angle(lambda angle, u: angle.rsample(_sample_shape(angle, u))),
    "angle.sample": _of_angle(lambda angle, u: angle.sample(_sample_shape(angle, u))),
    "radial.log_survival": lambda law, space, x: law.radial.log_survival(x[..., 0]),
}
METHODS = ON_MANIFOLD | OF_ANGLES | {"log_partition": lambda law, space, x: law.log_partition}
EXPONENTIAL = "vmf", "natural", "watson", "bingham", "kent", "frames", "rotations"
SYMMETRIC = "vmf", "natural", "uniform", "power", "cauchy", "saw", "watson"


def methods_of(name):
    """A uniform law's mode is NaN."""
    lacks = LAWS[name].lacks + ("mode",) * (not LAWS[name].has_parameters)
    names = [*ON_MANIFOLD, *(OF_ANGLES if name in SYMMETRIC else ())]
    return [m for m in names if m not in lacks] + ["log_partition"] * (name in EXPONENTIAL)


def program(name, methods):
    entry = LAWS[name]

    def function(vector, scalar, x):
        law = entry.build(vector, scalar)
        return {method: METHODS[method](law, entry.space, x) for method in methods}

    return Program(function).eval()


def inputs(name, rows, is_shared, dim=3):
    """Rows of points, and one law for each or one for all."""
    space, batch = LAWS[name].space, () if is_shared else (rows,)
    shape = space.event_shape(dim)
    parameters = [torch.randn(size, dtype=torch.float64) for size in ((*batch, *shape), batch)]
    return *parameters, space.points(rows, *shape)


def dynamic_shapes(is_shared):
    batch = {0: torch.export.Dim("batch")}
    return ((None, None, batch) if is_shared else (batch,) * 3,)


def case(name, is_shared=False, methods=None, mark="slow"):
    marks = [getattr(pytest.mark, mark)] if mark else []
    label = "-".join([name, *["shared"] * is_shared, *(methods or ())][:5])
    return pytest.param(name, is_shared, methods or methods_of(name), marks=marks, id=label)
