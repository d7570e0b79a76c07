"""Pyro's classes are handled as tensors are, and torch sees into `to_event` and `mask`."""

import pyro
import pytest
import torch
import truth
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from walks import by_assigning, by_replacing, reopened

import torch_vmf.pyro as tvp

MASK = torch.tensor([True, False, True])
WRAPPERS = {
    "event": lambda law: law.to_event(1),
    "mask": lambda law: law.mask(MASK),
    "constant mask": lambda law: law.mask(True),
    "both": lambda law: law.mask(MASK).to_event(2),
}


def test_a_part_of_a_batch_is_still_pyro_s():
    law = tvp.VonMisesFisher(truth.directions(2, 3), 5.0)
    with pyro.plate("rows", 2):
        assert pyro.sample("x", law.detach()[[1, 0]].to(torch.float32)).shape == (2, 3)
    assert type(law.angle[0]) is type(law.angle)


def test_a_fitted_mixture_loads_with_weights_only():
    fitted = tvp.VonMisesFisherMixture.fit(truth.directions(30, 3), 1)
    found = reopened(fitted)
    assert (type(found), found.convergence) == (tvp.VonMisesFisherMixture, fitted.convergence)


@pytest.mark.parametrize("walk", [tree_map, by_replacing, by_assigning])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_walk_reaches_the_wrapped_tensors(wrap, walk):
    natural, x = torch.randn(2, 3, 4).double(), truth.directions(2, 3, 4)
    law = wrap(tvp.VonMisesFisher.from_natural(natural))
    doubled = walk(lambda tensor: 2 * tensor if tensor.is_floating_point() else tensor, law)
    assert (type(doubled), doubled.batch_shape) == (type(law), law.batch_shape)
    assert_close(
        doubled.log_prob(x), wrap(tvp.VonMisesFisher.from_natural(2 * natural)).log_prob(x)
    )


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_pass_through_vmap_and_expand(wrap):
    build = lambda natural: wrap(tvp.VonMisesFisher.from_natural(natural))
    naturals, x = torch.randn(5, 2, 3, 4).double(), truth.directions(2, 3, 4)
    law = torch.vmap(build)(naturals)
    assert_close(law.log_prob(x), torch.stack([build(one).log_prob(x) for one in naturals]))
    larger = law.expand((7, *law.batch_shape))
    assert (type(larger), larger.batch_shape) == (type(law), (7, *law.batch_shape))


def test_a_wrapper_keeps_the_settings_of_what_it_wraps():
    angle = tvp.VonMisesFisher(truth.directions(2, 3), 5.0, False).angle.has_rsample_(False)
    for law in angle.expand((4, 2)), tree_map(torch.clone, angle.to_event(1)):
        assert not law.has_rsample and not law._validate_args
    is_angle = lambda node: isinstance(node, type(angle))
    assert tree_map(lambda _: None, angle.to_event(1), is_leaf=is_angle).base_dist is None
