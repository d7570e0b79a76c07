"""The angles of the oval distributions are Pyro's too."""

import pyro
import pytest
import torch

import torch_vmf.pyro as tvp

MATRIX = torch.tensor([5.0, 2.0, 1.0]).diag()


@pytest.mark.parametrize(
    "law", [tvp.Bingham(MATRIX), tvp.MatrixFisherSO3(MATRIX), tvp.Kent(torch.eye(3), 5.0, 2.0)]
)
def test_an_angle_is_a_site(law):
    def model():
        with pyro.plate("rows", 4):
            pyro.sample("angle", law.angle)

    trace = pyro.poutine.trace(model).get_trace()
    theta = trace.nodes["angle"]["value"]
    assert theta.shape == (4,) and trace.log_prob_sum() == law.angle.log_prob(theta).sum()
