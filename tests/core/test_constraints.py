"""The transforms to the sphere, and what those to frames and rotations share with them."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import truth
from torch.distributions import biject_to, transform_to
from torch.testing import assert_close

from torch_vmf.constraints import sphere
from torch_vmf.matrix.constraints import frames, rotations

registries = pytest.mark.parametrize("registry", [transform_to, biject_to], ids=["to", "biject"])
supports = pytest.mark.parametrize(
    ("support", "shape"),
    [(sphere, (3,)), (frames, (4, 2)), (rotations, (3, 3))],
    ids=["sphere", "frames", "rotations"],
)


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


@registries
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_lengths_whose_squares_leave_float64_are_normalised(registry, scale):
    y = torch.tensor([0.6, -0.8], dtype=torch.float64)
    assert_close(registry(sphere)(scale * y), y)


def test_zero_is_a_generic_direction_and_can_be_left():
    x, transform = torch.zeros(3, requires_grad=True), biject_to(sphere)
    y = transform(x)
    assert y.norm().item() == pytest.approx(1) and y.abs().min() > 0.1
    total = y[1] + transform.log_abs_det_jacobian(x, y)
    assert total.isfinite()
    across = lambda v: torch.nn.functional.normalize(v - (v @ y) * y, dim=0)
    assert_close(across(torch.autograd.grad(total, x)[0]), across(torch.eye(3)[1]))


@supports
@pytest.mark.parametrize("learnt", [False, True])
def test_each_zero_of_a_batch_is_a_point_of_its_own(support, shape, dtype, learnt):
    y = transform_to(support)(torch.zeros(2, 10, *shape, dtype=dtype, requires_grad=learnt))
    assert support.check(y).all()
    points = y.double().flatten(0, 1).flatten(1)
    assert torch.pdist(points).min() > 0.02
    assert points.mean(0).norm() < 0.5 * points[0].norm()  # They lie on all sides.


@supports
def test_only_the_projection_of_a_constant_zero_is_random(support, shape):
    zero, state = torch.zeros(shape), torch.get_rng_state()
    transform_to(support)(zero.clone().requires_grad_())
    transform_to(support)(torch.stack([zero, torch.ones(shape)]))
    biject_to(support)(zero)
    biject_to(support).inv(zero)
    assert torch.equal(torch.get_rng_state(), state)
    first, second = transform_to(support)(zero), transform_to(support)(zero)
    torch.set_rng_state(state)
    assert torch.equal(transform_to(support)(zero), first) and not torch.allclose(first, second)


@supports
def test_the_gradient_of_the_log_determinant_is_that_of_its_values(support, shape):
    transform, x = biject_to(support), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: transform.log_abs_det_jacobian(x, transform(x)), x)


@supports
@pytest.mark.parametrize("padding", [0.0, math.nan, math.inf])
def test_a_dropped_row_has_no_gradient(support, shape, padding):
    def gradient(x):
        y = biject_to(support)(x.requires_grad_())
        log_det = biject_to(support).log_abs_det_jacobian(x, y)
        assert y[2:].isnan().all() == log_det[2:].isnan().all() == (not x[2:].eq(0).any())
        return torch.autograd.grad(y[:2].sum() + log_det[:2].sum(), x)[0]

    x, row = torch.randn(2, *shape), torch.ones(1, *shape)
    assert_close(gradient(torch.cat([x, padding * row])), torch.cat([gradient(x), 0 * row]))


@supports
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.torchscript
def test_a_trace_serves_zeros_in_a_batch_of_another_size(support, shape):
    def change(x):
        y = biject_to(support)(x)
        return y, biject_to(support).log_abs_det_jacobian(x, y)

    x = torch.cat([torch.randn(2, *shape), torch.zeros(3, *shape)])
    assert_close(torch.jit.trace(change, x[:2], check_trace=False)(x), change(x))
    assert_close(torch.vmap(change)(x[:2]), change(x[:2]))


@pytest.mark.parametrize("dim", [2, 3, 11, 12, 32, 768])
def test_the_radius_integrates_to_one(dim):
    """So a density on the sphere, times the "determinant", is a density in the whole space."""
    radius = torch.linspace(1e-9, math.sqrt(dim) + 30, 20001, dtype=torch.float64)
    y = truth.directions(len(radius), dim)
    log_det = biject_to(sphere).log_abs_det_jacobian(radius[:, None] * y, y)
    mass = torch.trapezoid((log_det + (dim - 1) * radius.log()).exp(), radius)
    assert mass.item() == pytest.approx(1, abs=1e-10)


def test_the_density_behind_a_rotation_integrates_to_one():
    """Write x = U diag(s) V' with rotations U and V, and s1 > s2 > |s3|.

    The volume element is the product of si^2 - sj^2. U and V each range over a volume of 8 pi^2,
    and four pairs of them give the same x.
    """
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(50))
    roots = 3 * (nodes + 1)  # of s1 - s2, s2 - s3 and s2 + s3, in which the integrand is smooth
    gap, difference, total = torch.cartesian_prod(*[roots**2] * 3).T
    weights = torch.cartesian_prod(*[6 * roots * weights] * 3).prod(-1) / 2
    s2, s3 = (total + difference) / 2, (total - difference) / 2
    s1 = s2 + gap
    x = torch.stack([s1, s2, s3], -1).diag_embed()
    log_det = biject_to(rotations).log_abs_det_jacobian(x, torch.eye(3).expand_as(x))
    element = (s1**2 - s2**2) * (s1**2 - s3**2) * (s2**2 - s3**2) * 8 * math.pi**2 / 4
    assert (weights * element * log_det.exp()).sum().item() == pytest.approx(1, abs=1e-10)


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
