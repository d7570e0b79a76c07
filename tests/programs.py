"""A function that reaches every op of a forward graph, and its stored form."""

import io
import zipfile

import torch
from torch.distributions import kl_divergence

import torch_vmf as tv


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def arguments():
    vector = torch.tensor([[1.0, -2.0, 0.5], [0.3, 0.1, 2.0]], dtype=torch.float64)
    matrix = torch.arange(9.0, dtype=torch.float64).square().sin().view(3, 3)
    return vector, torch.tensor([0.5, 40.0], dtype=torch.float64), matrix


def results(vector, k, matrix):
    """Stored programs are compared with this by name, so add entries at the end and change none."""
    x = torch.nn.functional.normalize(vector.flip(0), dim=-1)
    vmf, natural = tv.VonMisesFisher.from_direction(vector, k), tv.VonMisesFisher.from_natural(x)
    power, saw = tv.PowerSpherical.from_direction(vector, k), tv.Saw(x, k, torch.asinh)
    bingham, rotations = tv.Bingham(matrix), tv.MatrixFisherSO3(matrix)
    frames, kent = tv.MatrixVonMisesFisher(matrix[:, :2]), tv.Kent(rotations.mode, k, k / 4)
    large = tv.Bingham(torch.block_diag(matrix, matrix[1:, 1:]))
    return {
        "density": vmf.log_prob(x),
        "mean": vmf.mean,
        "variance": natural.variance,
        "entropy": vmf.entropy(),
        "divergence": kl_divergence(vmf, natural),
        "power divergence": kl_divergence(power, tv.PowerSpherical(x, 3.0)),
        "overlap": tv.log_expected_likelihood(vmf, natural),
        "angle density": vmf.angle.log_prob(0.4),
        "tail": vmf.angle.cdf(0.4),
        "quantile": vmf.angle.icdf(0.3),
        "angle mean": vmf.angle.mean,
        "bingham entropy": bingham.entropy(),
        "bingham mode": bingham.mode,
        "bingham covariance": bingham.covariance_matrix,
        "frames entropy": frames.entropy(),
        "frames mode": frames.mode,
        "bessel": tv.special.log_bessel_i(1.5, k),
        "inverse ratio": tv.special.inverse_bessel_ratio(3, k / 50),
        "draws": vmf.rsample(),
        "half draws": tv.VonMisesFisher.from_direction(vector.bfloat16(), k).rsample(),
        "angle draws": vmf.angle.rsample(),
        "saw draws": saw.rsample(),
        "bingham draws": bingham.rsample(),
        "kent draws": kent.rsample(),
        "frames draws": frames.sample(),
        "fit": tv.MatrixFisherSO3.fit(rotations.sample((20,))).mean,
        "fit by labels": tv.VonMisesFisher.fit(x, labels=(k < 0).long(), classes=1).natural,
        "power density": power.log_prob(x),
        "oval quantile": rotations.angle.icdf(0.3),
        "large bingham mode": large.mode,
        "large bingham draws": large.rsample(),
        "mixture mode": tv.VonMisesFisherMixture.from_natural(k / 40, vector).mode,
        "kent density": kent.log_prob(x),
        "kent variance": kent.variance,
    }


def with_gradients(results, args):
    """A result that has no gradient gets zeros."""

    def gradient(result):
        loss = result.sin().sum() + 0 * args[0].sum()
        return torch.autograd.grad(loss, args, retain_graph=True, materialize_grads=True)

    return {name: (result, gradient(result)) for name, result in results.items()}


def exported():
    return torch.export.export(Program(results), arguments())


def save(program, path):
    """Compressed, and without the stack traces, which name this machine's files."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer := io.BytesIO())
    with (
        zipfile.ZipFile(buffer) as plain,
        zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
