"""Draw each distribution on the sphere, for choosing.md and the README.

The contours hold 50%, 90% and 99% of the mass, and dots are samples. A frame or a rotation has one
colour of dot for each column.
"""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import normalize

import torch_vmf as tv
from torch_vmf.plot import sphere

IMAGES = Path(__file__).parent / "images"
COLUMN_COLOURS = "#08306b", "#d95f02", "#1b9e77"
BANNER = {
    "von_mises_fisher": "VonMisesFisher",
    "mixture": "VonMisesFisherMixture",
    "watson_girdle": "Watson",
    "kent": "Kent",
    "matrix_fisher": "MatrixFisherSO3",
}


def turn(x: float, y: float, z: float) -> Tensor:
    """The rotation with this rotation vector."""
    return torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]]).matrix_exp()


# Its columns point to the viewer's right, up, and at the viewer, who is a little above the equator.
VIEW = turn(torch.pi / 2 - 0.4, 0, 0)


def seen_at(right: float, up: float, near: float) -> Tensor:
    return VIEW @ normalize(torch.tensor([right, up, near]), dim=-1)


def distributions() -> dict[str, Distribution]:
    loc, axis = seen_at(0.25, 0.35, 1), seen_at(0.45, 1, 0.05)
    facing = VIEW @ turn(-0.3, 0.2, 0.6).roll(1, -1)  # Its first column is near the viewer.
    corner = VIEW @ turn(0.62, 0, 0) @ turn(0, -0.78, 0)  # All its columns are in view.
    centres = torch.stack([seen_at(-0.6, 0.5, 1), seen_at(0.8, 0.4, 1), seen_at(0, -0.7, 1)])
    return {
        "uniform": tv.SphericalUniform(3),
        "von_mises_fisher": tv.VonMisesFisher(loc, 10.0),
        "power_spherical": tv.PowerSpherical(loc, 10.0),
        "spherical_cauchy": tv.SphericalCauchy(loc, 30.0),
        "saw": tv.Saw(loc, 1.0, lambda u: torch.where(u > 0.8, 0.0, -torch.inf)),
        "mixture": tv.VonMisesFisherMixture(
            torch.tensor([0.45, 0.2, 0.35]).log(), centres, torch.tensor([20.0, 60.0, 30.0])
        ),
        "watson_poles": tv.Watson(axis, 4.0),
        "watson_girdle": tv.Watson(axis, -20.0),
        "bingham": tv.Bingham(facing @ torch.tensor([0.0, -2.5, -30.0]).diag() @ facing.T),
        "kent": tv.Kent(facing, 30.0, 12.0),
        "stiefel_uniform": tv.StiefelUniform(3, 2),
        "matrix_von_mises_fisher": tv.MatrixVonMisesFisher(corner[:, :2] * torch.tensor([80, 20])),
        "matrix_fisher": tv.MatrixFisherSO3(corner * torch.tensor([15, 100, 15])),
    }


def draw(axes: Axes, distribution: Distribution) -> None:
    has_columns = len(distribution.event_shape) == 2
    sphere(
        None if has_columns else distribution,
        ax=axes,
        center=VIEW[:, 2],
        radius=torch.pi / 2,
        labels=False,
    )
    columns = distribution.sample((250,)).reshape(250, 3, -1).unbind(-1)
    for column, colour in zip(columns, COLUMN_COLOURS, strict=False):
        sphere(points=column, ax=axes, color=colour, s=3)


def save(figure: Figure, name: str) -> None:
    path = IMAGES / f"{name}.png"
    figure.savefig(path, dpi=120)
    Image.open(path).convert("RGB").quantize(96).save(path, optimize=True)


def main() -> None:
    torch.manual_seed(0)
    shown = distributions()
    for name, distribution in shown.items():
        figure = Figure(figsize=(1.5, 1.5))
        draw(figure.add_axes((0, 0, 1, 1)), distribution)
        save(figure, name)

    figure = Figure(figsize=(8.5, 1.9), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(BANNER)), BANNER.items(), strict=True):
        draw(axes, shown[name])
        axes.set_title(title, fontsize=9)
    save(figure, "banner")


if __name__ == "__main__":
    main()
