"""The pictures put things where the textbooks' projections do, and contours hold their shares."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.projections.geo import HammerAxes
from torch.distributions import Categorical, Dirichlet, MixtureSameFamily
from torch.nn.functional import normalize

import torch_vmf as tv
from torch_vmf.plot import sphere

LOC = normalize(torch.tensor([1.0, 0.5, 0.4]), dim=0)
LOCS = normalize(torch.tensor([[1.0, 0.5, 0.4], [-1, 0.05, -0.3]]), dim=-1)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def places(ax):
    return np.ma.filled(ax.collections[-1].get_offsets(), np.nan)


def regions(ax):
    """For each share, the closed curves about its region."""
    fills = [part for part in ax.collections if getattr(part, "filled", False)]
    return [[Path(ring) for ring in fill.allsegs[0] if len(ring)] for fill in fills]


LAWS = {
    "vmf": (lambda: tv.VonMisesFisher(LOC, 20.0), "globe"),
    "tight": (lambda: tv.VonMisesFisher(LOC, 1e12), "globe"),
    "kent": (lambda: tv.Kent(torch.eye(3), 1e8, 4.9e7), "globe"),
    "folded": (lambda: tv.VonMisesFisher(LOC, 3.0), "stereonet"),
    "girdle": (lambda: tv.Watson(LOC, -30.0), "stereonet"),
    "mixture": (lambda: tv.VonMisesFisherMixture(torch.zeros(2), LOCS, 15.0), "sky"),
    "torch's": (lambda: MixtureSameFamily(Categorical(torch.ones(2)), tv.Watson(LOCS, 9.0)), "sky"),
}


@pytest.mark.parametrize("name", LAWS)
def test_contours_hold_their_shares(name, ax):
    law, projection = LAWS[name][0](), LAWS[name][1]
    x, state = law.sample((5000,)), torch.get_rng_state()
    assert sphere(law, points=x, ax=ax, projection=projection, shares=[0.3, 0.9]) is ax
    assert torch.equal(state, torch.get_rng_state())
    inside = [sum(ring.contains_points(places(ax)) for ring in rings) % 2 for rings in regions(ax)]
    assert np.mean(inside, 1) == pytest.approx([0.3, 0.9], abs=0.025)


def test_a_tight_contour_has_its_radius_on_the_scale(ax):
    sphere(tv.VonMisesFisher(LOC, 1e12), ax=ax, shares=[0.9])
    [[ring]], tick = regions(ax), ax.get_xticklabels()[-1]
    degrees = np.hypot(*ring.vertices.T) * float(tick.get_text()) / tick.get_position()[0]
    assert degrees == pytest.approx(math.degrees(math.sqrt(2 * math.log(10) / 1e12)), rel=0.02)


def test_what_is_thinner_than_the_grid_still_shows(ax):
    law = tv.VonMisesFisherMixture(torch.zeros(2), LOCS, torch.tensor([1e12, 10]))
    sphere(law, points=LOC, ax=ax, projection="sky", shares=[0.3])
    [[ring]] = regions(ax)
    assert np.abs(ring.vertices - places(ax)).max() < 0.03


def test_the_projections():
    longitude, latitude = torch.rand(2, 50).double() * torch.tensor([[6], [3]]) - torch.tensor(
        [[3], [1.5]]
    )
    level = latitude.cos()
    x = torch.stack([level * longitude.cos(), level * longitude.sin(), latitude.sin()], -1)
    drawn = lambda **view: places(sphere(points=x, ax=Figure().add_subplot(), **view))
    hammer = HammerAxes.HammerTransform(1).transform(np.stack([longitude, latitude], -1))
    np.testing.assert_allclose(drawn(projection="sky"), hammer)
    np.testing.assert_allclose(drawn(center=[2, 0, 0]), x[:, 1:].where(x[:, :1] > 0, math.nan))
    # A line that plunges east is to the right, at 2 sin(half its angle from the vertical).
    bearing = -x[:, 2:].sign() * normalize(x[:, :2], dim=-1)
    distance = 2 * torch.sin((math.pi / 2 - latitude.abs()) / 2)
    np.testing.assert_allclose(drawn(projection="stereonet"), distance[:, None] * bearing)


def test_later_calls_keep_the_view(ax):
    x = tv.VonMisesFisher(LOC, 100.0).sample((20,))
    first = places(sphere(points=x, ax=ax))
    np.testing.assert_allclose(places(sphere(points=x[:3].numpy(), ax=ax, c=[0, 1, 2])), first[:3])
    with pytest.raises(ValueError, match="another projection"):
        sphere(points=x, ax=ax, projection="sky")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"distribution": torch.eye(3)}, "points="),
        ({"distribution": tv.SphericalUniform(4)}, "three dimensions"),
        ({"distribution": tv.StiefelUniform(3, 2)}, "a column of their samples"),
        ({"distribution": tv.SphericalUniform(3).expand((2,))}, "batch shape"),
        ({"distribution": Dirichlet(torch.ones(3))}, "its samples are not"),
        ({"points": torch.eye(4)}, r"shape \(..., 3\)"),
        ({"points": torch.ones(2, 3)}, "unit vectors"),
        ({"shares": [95]}, "shares"),
        ({"projection": "mercator"}, "projection"),
        ({"center": [0, 0, 0]}, "center"),
        ({"radius": 30}, "radius"),
    ],
)
def test_bad_arguments_are_named(arguments, message, ax):
    with pytest.raises(ValueError, match=message):
        sphere(ax=ax, **arguments)


@pytest.mark.slow
def test_matplotlib_is_optional():
    script = "import sys; sys.modules['matplotlib.axes'] = None; import torch_vmf\n"
    script += "assert 'matplotlib' not in sys.modules; import torch_vmf.plot"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'pip install "torch-vmf[plot]"' in error.splitlines()[-1]
