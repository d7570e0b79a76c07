"""Torch sees the tensors in every law, and joins and reshapes laws as it does tensors."""

import copy
import importlib
import inspect
import io

import pytest
import torch
import truth
from test_tensor_like import NAMES, build, gradients
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate
from walks import by_assigning, by_replacing

import torch_vmf as tv


@pytest.fixture(autouse=True)
def _portable():
    with tv.use_backend("portable"):  # Nothing here depends on the kernels.
        yield


@pytest.mark.parametrize("name", NAMES)
def test_laws_join_and_reshape_as_their_densities_do(name):
    (p, leaves), (q, others) = build(name), build(name)
    x, leaves = p.sample()[0, 0], leaves + others
    one, two = p.log_prob(x), q.log_prob(x)
    for rearrange in [
        lambda p, q: torch.cat([p, q[:1], q[:0]]),
        lambda p, q: torch.concatenate((p[0, 1:], q[1]), axis=-1),
        lambda p, q: torch.stack([p, q], -1),
        lambda p, q: default_collate([{"law": p[0, 0]}, {"law": q[1, 2]}])["law"],
        lambda p, q: p.reshape((3, 1, 2))[:1, :, 1].reshape(()),
        lambda p, q: torch.cat([p, q], dim=-1).reshape(-1, 4),
    ]:
        law, expected = rearrange(p, q), rearrange(one, two)
        assert (type(law), law.batch_shape) == (type(p), expected.shape)
        assert_close(found := law.log_prob(x), expected)
    assert_close(gradients(found, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("name", NAMES)
def test_a_walk_reaches_every_tensor(name):
    law, _ = build(name)
    x = law.sample()
    assert (law.device, law.dtype) == (x.device, torch.float64)
    assert all(leaf.shape[:2] == (2, 3) for leaf in tree_leaves(law))
    for walk in tree_map, by_replacing, by_assigning:
        moved = walk(lambda tensor: tensor.to("meta", torch.float32), law)
        assert (moved.device.type, moved.dtype) == ("meta", torch.float32)
        assert (type(moved), moved.batch_shape, law.dtype) == (type(law), (2, 3), torch.float64)
        detached = walk(torch.Tensor.detach, law).log_prob(x)
        assert not detached.requires_grad
        assert_close(detached, law.log_prob(x))


@pytest.mark.parametrize("name", NAMES)
def test_laws_pass_into_and_out_of_vmap(name):
    law, _ = build(name)
    x = law.sample()
    returned = torch.vmap(lambda member: member, in_dims=1)(law)
    assert returned.batch_shape == (3, 2)
    assert_close(returned.log_prob(x.transpose(0, 1)), law.log_prob(x).T)
    assert_close(torch.vmap(lambda member, x: member.log_prob(x))(law, x), law.log_prob(x))


class Fuse(torch.nn.Module):
    def forward(self, prior, evidence):
        return tv.VonMisesFisher.from_natural(prior.natural + evidence).angle, prior[:, None]


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_laws_pass_into_and_out_of_a_saved_program(strict):
    def inputs(count, validate_args):
        prior = tv.VonMisesFisher.from_direction(torch.randn(count, 3), 7.0, validate_args)
        return prior, torch.randn(count, 3)

    batch = {0: torch.export.Dim("batch")}
    shapes = [[batch, batch], batch]
    program = torch.export.export(Fuse(), inputs(4, False), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, buffer := io.BytesIO())
    given = inputs(6, None)
    found, expected = torch.export.load(buffer).module()(*given), Fuse()(*given)
    assert [law.batch_shape for law in found] == [(6,), (6, 1)]
    assert_close([law.mean for law in found], [law.mean for law in expected])


def test_the_compiler_traces_joins():
    def gallery(p, loc):
        joined = torch.cat([p, tv.VonMisesFisher(loc, 2.0)]).reshape(2, -1)
        return joined, joined.log_prob(loc[0].to(joined.device, joined.dtype))

    given = tv.VonMisesFisher.from_direction(torch.randn(3, 4), 5.0), truth.directions(3, 4).float()
    found = torch.compile(gallery, fullgraph=True, backend="eager")(*given)
    assert_close(tree_leaves(found), tree_leaves(gallery(*given)))


def test_each_way_to_build_a_law_joins_with_the_others():
    direction, zero = 3 * truth.directions(1, 3), torch.zeros(1, 3).double().requires_grad_()
    laws = [
        tv.VonMisesFisher(direction / 3, 2.0),
        tv.VonMisesFisher.from_direction(direction, 5.0),
        tv.VonMisesFisher.from_natural(zero),
    ]
    assert_close(torch.cat(laws[:2]).loc, (direction / 3).expand(2, 3))
    joined = torch.cat(laws)
    assert_close(joined.concentration, torch.tensor([2.0, 5, 0]).double())
    assert_close(gradients(joined.log_prob(direction / 3), zero)[0], direction / 3)
    assert_close(laws[1].concentration, torch.tensor([5.0]).double())


def test_joined_mixtures_count_the_parameters_of_the_freest():
    x, logits = truth.directions(9, 3), torch.zeros(3).double()
    shared, free = (tv.VonMisesFisherMixture(logits, x[:3], k) for k in (2.0, logits + 2))
    assert_close(torch.stack([shared, shared]).bic(x), shared.bic(x).expand(2))
    assert_close(torch.stack([shared, free]).bic(x), free.bic(x).expand(2))


def test_what_cannot_be_joined_is_named():
    loc = truth.directions(2, 3)
    p, slope = tv.VonMisesFisher(loc, 1.0), torch.tensor([1.0, 2.0])
    mixtures = [tv.VonMisesFisherMixture(torch.zeros(n), loc[:n], 1.0) for n in (1, 2)]
    for laws, message in [
        ([p, tv.PowerSpherical(loc, 1.0)], "one class"),
        ([p, loc], "one class"),
        ([p, p[:1]], r"batch shapes \(2,\) and \(1,\)"),
        ([p, tv.VonMisesFisher(truth.directions(2, 4), 1.0)], "same event_shape"),
        ([tv.Saw(loc, 1.0, log_g) for log_g in (torch.asinh, torch.tanh)], "same log_g"),
        ([tv.Saw(loc, 1.0, lambda u: slope * u)] * 2, "batch of its own"),
        (mixtures, r"\[1, 2\] components"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch.stack(laws)
    with pytest.raises(IndexError, match="no axis 1"):
        torch.cat([p, p], 1)
    with pytest.raises(TypeError):
        torch.add(loc, p)
    assert torch.cat([tv.Saw(loc, 1.0, torch.asinh).detach() for _ in "ab"]).batch_shape == (4,)


@pytest.mark.parametrize(
    "module", ["torch_vmf", pytest.param("torch_vmf.pyro", marks=pytest.mark.torchscript)]
)
def test_a_subclass_names_its_own_tensors(module):
    base = importlib.import_module(module).VonMisesFisher

    class Labelled(base, event_ranks={"label": 0}):
        def __init__(self, loc, label):
            super().__init__(loc, 5.0)
            self.label = label

    class Listed(base):
        _event_ranks = {**base._event_ranks, "label": 0}  # noqa: RUF012

    listed = Listed(loc := truth.directions(2, 3), 5.0)
    listed.label = torch.arange(2)
    for law in Labelled(loc, torch.arange(2)), listed:
        joined = torch.cat([law, law[1:]]).to(torch.float32)
        assert_close(by_replacing(torch.neg, joined).label, torch.tensor([0, -1, -1]))
    assert list(inspect.signature(Labelled).parameters) == ["loc", "label"]
    assert len({listed, copy.copy(listed)}) == 2  # Equality is still identity.


def test_few_parameters_print_their_values():
    law = tv.VonMisesFisher.from_natural(torch.tensor([3.0, 4.0]))
    assert repr(law) == "VonMisesFisher(loc: [0.6, 0.8], concentration: 5)"
    shapes = "VonMisesFisher(loc: torch.Size([9, 2]), concentration: torch.Size([9]))"
    assert repr(law.expand((9,))) == shapes
    assert repr(law.to("meta")) == shapes.replace("9, ", "").replace("9", "")
    assert repr(tv.Bingham(torch.eye(2))) == "Bingham(matrix: [[1, 0], [0, 1]])"
