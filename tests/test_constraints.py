"""The transforms to the sphere."""

import copy
import math
import pickle

import pytest
import torch
import truth
from torch.distributions import biject_to, transform_to
from torch.testing import assert_close

from torch_vmf.constraints import sphere

registries = pytest.mark.parametrize("registry", [transform_to, biject_to], ids=["to", "biject"])


@registries
@pytest.mark.parametrize("dim", [2, 3, 768])
def test_directions_survive_the_round_trip_untouched(registry, dim, dtype):
    transform, y = registry(sphere), truth.directions(4, dim, dtype=dtype)
    x = transform.inv(y)
    assert x.dtype == dtype and x.data_ptr() != y.data_ptr()
    assert_close(transform(x), y, atol=2 * torch.finfo(dtype).eps, rtol=0)


@registries
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_any_length_is_normalised(registry, scale):
    assert_close(registry(sphere)(scale * torch.tensor([3.0, -4.0])), torch.tensor([0.6, -0.8]))


def test_zero_is_a_generic_direction_and_can_be_left():
    x, transform = torch.zeros(3, requires_grad=True), biject_to(sphere)
    y = transform(x)
    assert y.norm().item() == pytest.approx(1) and y.abs().min() > 0.1
    total = y[1] + transform.log_abs_det_jacobian(x, y)
    assert total.isfinite()
    assert_close(torch.autograd.grad(total, x)[0], torch.eye(3)[1])


@pytest.mark.parametrize("dim", [2, 3, 11, 12, 32, 768])
def test_the_radius_integrates_to_one(dim):
    """So a density on the sphere, times the "determinant", is a density in the whole space."""
    radius = torch.linspace(1e-9, math.sqrt(dim) + 12, 2001, dtype=torch.float64)
    y = truth.directions(len(radius), dim)
    log_det = biject_to(sphere).log_abs_det_jacobian(radius[:, None] * y, y)
    mass = torch.trapezoid((log_det + (dim - 1) * radius.log()).exp(), radius)
    assert mass.item() == pytest.approx(1, abs=1e-10)


def test_a_cached_transform_remembers_the_radius():
    transform, x = biject_to(sphere).with_cache(), torch.randn(3)
    assert transform.inv(transform(x)) is x


def test_a_plain_optimiser_finds_the_leading_eigenvector():
    matrix = torch.randn(20, 5).T.cov()
    transform = transform_to(sphere)
    free = transform.inv(torch.eye(5)[0]).requires_grad_()
    optimizer = torch.optim.SGD([free], lr=0.2)
    for _ in range(300):
        optimizer.zero_grad()
        (-transform(free) @ matrix @ transform(free)).backward()
        optimizer.step()
    assert (transform(free) @ torch.linalg.eigh(matrix).eigenvectors[:, -1]).abs() > 0.9999


def test_copies_are_the_same_constraint():
    assert pickle.loads(pickle.dumps(sphere)) is copy.deepcopy(sphere) is sphere


@registries
@pytest.mark.parametrize("bad", [torch.ones(()), torch.ones(3, 1), torch.tensor([1, 0])])
def test_what_is_no_vector_is_refused(registry, bad):
    for transform in (registry(sphere), registry(sphere).inv):
        with pytest.raises(ValueError, match="floating vectors with a last dimension of at least"):
            transform(bad)
