"""Pictures of points and distributions on the sphere in three dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily
from torch.nn.functional import max_pool2d

try:
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'torch_vmf.plot needs Matplotlib. Install it with: pip install "torch-vmf[plot]"',
        name="matplotlib",
    ) from error
from matplotlib import pyplot
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import PathCollection
from matplotlib.patches import Ellipse, Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from . import constraints
from ._core.distribution import BaseDistribution
from ._tensors.geometry import signed, unit
from .estimation.data import ArrayLike, as_points, as_tensor

__all__ = ["sphere"]

Projection: TypeAlias = Literal["globe", "stereonet", "sky"]

_WHOLE = math.pi / 2  # the radius of a view that is not zoomed
_WIDEST_ZOOM = math.radians(45)  # that is chosen automatically
_CENTERS = {"globe": (1.0, 0.0, 0.0), "stereonet": (0.0, 0.0, -1.0), "sky": (1.0, 0.0, 0.0)}
_DRAWS = 50_000  # They fix a contour's share with a standard error of at most 0.0023.
_NODES = 401  # of the grid, along each side
_TINT = 0.16  # the opacity of each region
_GREY = "#667788"


def sphere(
    distribution: Distribution | None = None,
    *,
    points: ArrayLike | None = None,
    ax: Axes | None = None,
    projection: Projection | None = None,
    shares: Sequence[float] = (0.5, 0.9, 0.99),
    center: ArrayLike | None = None,
    radius: float | None = None,
    color: ColorType = "C0",
    labels: bool = True,
    **scatter: Any,
) -> Axes:
    """Draw points, and the smallest regions that hold given shares of a distribution.

    The z axis is up, or y in a view near the z axis. Later calls on the same `ax` add to its
    picture, and keep its projection, center and radius. The random state is left as it was.

    Args:
        distribution: one distribution of unit vectors in three dimensions, with no batch.
        points: unit vectors of shape (..., 3).
        ax: ordinary Matplotlib axes; by default those of a new figure.
        projection: "globe", the default, shows the near side from outside. "stereonet" shows a
            hemisphere from inside, and takes x and -x for the same. "sky" is Hammer's map of the
            whole sphere. The last two keep areas.
        shares: the probabilities inside the contours.
        center: the direction in the middle. By default a globe faces what it shows, a stereonet
            looks down the z axis, and a map faces +x.
        radius: zooms in to this many radians on each side of the center. At pi / 2 the view is
            whole. By default only a globe zooms, and only if all that it shows is close together.
        color: of the contours and the points.
        labels: whether to add a legend of the shares, and to name the coordinate axes.
        **scatter: passed to `Axes.scatter` for the points, such as `s`, `c` and `cmap`.

    Returns:
        The axes.

    Example:
        >>> from torch_vmf import Kent
        >>> oval = Kent(torch.eye(3), 30.0, 12.0)
        >>> ax = sphere(oval, points=oval.sample((100,)), projection="sky")
    """
    if ax is not None and ax.name != "rectilinear":
        raise ValueError(f"ax must be ordinary axes, but has the projection {ax.name!r}")
    if not isinstance(shares, Sequence) or not shares or not all(0 < s < 1 for s in shares):
        raise ValueError(f"shares must be a list of numbers between 0 and 1, but is {shares!r}")
    with torch.no_grad(), torch.device("cpu"):
        shown = x = _read_points(points)
        if distribution is not None:
            distribution = _precise(distribution)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                draws = distribution.sample((_DRAWS,))
            if not constraints.sphere.check(draws).all():
                raise ValueError("distribution must be of unit vectors, but its samples are not")
            heights = distribution.log_prob(draws).double()
            inside = heights >= heights.quantile(1 - max(shares))
            shown = torch.cat([x, draws[inside].to(x)])

        outline = next((p for p in ax.patches if isinstance(p, _Outline)), None) if ax else None
        view = _choose_view(outline, projection, center, radius, shown)
        ax = ax or pyplot.figure(layout="constrained").add_subplot()
        outline = outline or _draw_frame(ax, view, labels)
        if distribution is not None:
            _draw_contours(ax, outline, distribution, draws, shares, color, labels)
        if points is not None:
            style: dict[str, Any] = {} if "c" in scatter else {"color": color}
            style |= {"s": 6, "linewidth": 0, "zorder": 3}
            ax.scatter(*view.project(x).T, **style | normalize_kwargs(scatter, PathCollection))
    return ax


@dataclass(frozen=True)
class _View:
    """A map from the sphere to a plane, in which a unit is a radian at the center."""

    projection: str
    center: tuple[float, ...]
    radius: float

    @property
    def is_folded(self) -> bool:
        return self.projection == "stereonet"

    @property
    def frame(self) -> Tensor:
        """Rows that point right, up, and at the center."""
        center = unit(_tensor(self.center))
        upward = _tensor([0, 0, 1] if center[2].abs() < 0.95 else [0, 1, 0])
        right = unit(torch.linalg.cross(upward, center))
        up = torch.linalg.cross(center, right)
        return torch.stack([-right if self.is_folded else right, up, center])

    def offsets(self, angles: Tensor) -> Tensor:
        """Where angles (..., 2) from the center fall, along the horizontal and the vertical."""
        if self.projection == "globe":
            return angles.sin()
        stretch = _tensor([2 if self.projection == "sky" else 1, 1])
        return 2 * stretch * (angles / (2 * stretch)).sin()

    @property
    def rim(self) -> Tensor:
        """Half the width and height of the whole view."""
        return self.offsets(_tensor([math.pi if self.projection == "sky" else _WHOLE, _WHOLE]))

    @property
    def reach(self) -> Tensor:
        """Half the width and height of what is shown."""
        return self.rim if self.radius == _WHOLE else self.offsets(_tensor([self.radius] * 2))

    def project(self, x: Tensor) -> Tensor:
        """Places (..., 2) in the plane, which are NaN for the far side of a globe."""
        local = x @ self.frame.T
        is_behind = local[..., 2:] < -1e-12
        if self.projection == "globe":
            return local[..., :2].masked_fill(is_behind, math.nan)
        if self.is_folded:
            return _lambert(local.where(~is_behind, -local))
        # Hammer's map is Lambert's of half the longitudes, at twice the width.
        right, up, forward = local.unbind(-1)
        half, level = right.atan2(forward) / 2, right.hypot(forward)
        halved = torch.stack([level * half.sin(), up, level * half.cos()], -1)
        return _lambert(halved) * _tensor([2, 1])

    def unproject(self, places: Tensor) -> Tensor:
        """The inverse of `project`, continued a little beyond the rim."""
        if self.projection == "sky":
            places = places / _tensor([2, 1])
        square = places.square().sum(-1, keepdim=True)
        if self.projection == "globe":
            local = torch.cat([places, (1 - square).clamp(min=0).sqrt()], -1)
        else:
            local = torch.cat([places * (1 - square / 4).sqrt(), 1 - square / 2], -1)
        if self.projection == "sky":
            right, up, forward = local.unbind(-1)
            whole, level = 2 * right.atan2(forward), right.hypot(forward)
            local = torch.stack([level * whole.sin(), up, level * whole.cos()], -1)
        return unit(local @ self.frame)


def _lambert(local: Tensor) -> Tensor:
    """The azimuthal equal-area projection."""
    return local[..., :2] * (2 / (1 + local[..., 2:])).sqrt()


class _Outline(Ellipse):
    """The rim of a picture, which keeps the view for later calls."""

    def __init__(self, view: _View) -> None:
        width, height = (2 * view.rim).tolist()
        is_whole = view.radius == _WHOLE
        super().__init__((0, 0), width, height, fill=False, color=_GREY, lw=0.8, visible=is_whole)
        self.view = view


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _read_points(points: ArrayLike | None) -> Tensor:
    x = _tensor([]).view(0, 3) if points is None else as_tensor("points", points)
    if x.shape[-1:] != (3,):
        raise ValueError(f"points must have shape (..., 3), but has {tuple(x.shape)}")
    x = x.cpu().reshape(-1, 3)
    if not len(x):
        return x.double()
    as_points(x)
    return unit(x)


def _precise(distribution: Any) -> Distribution:
    """The distribution in float64 on the CPU: float32 cannot place the points of a tight one."""
    if not isinstance(distribution, Distribution):
        name = type(distribution).__name__
        raise ValueError(f"distribution must be a Distribution, not {name}. Pass data as points=.")
    if distribution.event_shape != (3,):
        raise ValueError(
            "distribution must be of unit vectors in three dimensions, but has the event shape "
            f"{tuple(distribution.event_shape)}. For rotations and frames, pass a column of their "
            "samples as points."
        )
    if distribution.batch_shape:
        raise ValueError(
            f"distribution has the batch shape {tuple(distribution.batch_shape)}: draw each member "
            "with a call of its own, on the same ax"
        )

    def convert(law: Distribution) -> Distribution:
        if isinstance(law, MixtureSameFamily):
            weights = Categorical(logits=law.mixture_distribution.logits.cpu().double())
            return MixtureSameFamily(weights, convert(law.component_distribution))
        return law.to("cpu").to(torch.float64) if isinstance(law, BaseDistribution) else law

    return convert(distribution)


def _choose_view(
    outline: _Outline | None,
    projection: str | None,
    center: ArrayLike | None,
    radius: float | None,
    shown: Tensor,
) -> _View:
    given: dict[str, Any] = {}
    if projection is not None:
        if projection not in _CENTERS:
            raise ValueError(f"projection must be one of {list(_CENTERS)}, but is {projection!r}")
        given["projection"] = projection
    if center is not None:
        vector = as_tensor("center", center).cpu()
        if vector.shape != (3,) or not unit(vector).isfinite().all():
            raise ValueError(f"center must be three finite numbers, not all 0, but is {center!r}")
        given["center"] = tuple(vector.tolist())
    if radius is not None:
        if not 0 < radius <= _WHOLE:
            raise ValueError(f"radius must be above 0 and at most pi / 2, but is {radius!r}")
        given["radius"] = float(radius)
    if outline is not None:
        if replace(outline.view, **given) != outline.view:
            raise ValueError("ax already has a picture with another projection, center or radius")
        return outline.view

    projection = projection or "globe"
    view = _View(projection, _CENTERS[projection], _WHOLE)
    if projection == "globe" and len(shown):
        mean = shown.mean(0)
        if mean.norm() < 0.25:  # Axes, and girdles, have no mean direction.
            mean = signed(torch.linalg.eigh(shown.T @ shown).eigenvectors[:, -1])
        view = replace(view, center=given.get("center", tuple(unit(mean).tolist())))
        local = shown @ view.frame.T
        sine = 1.15 * local[:, :2].abs().max().item()  # The far end of an axis does not count.
        if 1e-12 < sine < math.sin(_WIDEST_ZOOM) and (local[:, 2] > 0).any():
            view = replace(view, radius=math.asin(sine))
    return replace(view, **given)


def _draw_frame(ax: Axes, view: _View, labels: bool) -> _Outline:
    """A whole view gets a graticule, and a zoomed one gets scales."""
    ax.add_artist(outline := _Outline(view))
    right, up = (view.reach * (1.03 if view.radius == _WHOLE else 1)).tolist()
    ax.set(xlim=(-right, right), ylim=(-up, up), aspect="equal")
    if view.radius < _WHOLE:
        most = math.degrees(view.radius)
        ticks = [t for t in MaxNLocator(6).tick_values(-most, most) if abs(t) <= most]
        places = view.offsets(_tensor(ticks).deg2rad()[:, None].expand(-1, 2))
        for axis, along in zip((ax.xaxis, ax.yaxis), places.T, strict=True):
            axis.set_ticks(along.tolist(), [f"{tick:g}" for tick in ticks])
        if labels:
            center = ", ".join(f"{value:z.3f}" for value in view.frame[2].tolist())
            ax.set_xlabel(f"degrees from ({center})")
        return outline

    ax.set_axis_off()
    steps, circles = torch.linspace(-math.pi, math.pi, 721).double(), torch.arange(-2, 4) / 6
    for angle in math.pi * circles.double():
        for longitude, latitude in (steps, angle.expand_as(steps)), (angle, steps):
            level = latitude.cos()
            line = torch.stack(
                [level * longitude.cos(), level * longitude.sin(), latitude.sin()], -1
            )
            places = view.project(line)
            breaks = places.diff(dim=0, prepend=places[:1]).norm(dim=-1) > 0.1  # at the rim
            if view.is_folded:
                breaks |= line @ view.frame[2] < 0
            places[breaks] = math.nan
            ax.plot(*places.T, color=_GREY, linewidth=0.4, alpha=0.5, zorder=1)
    if labels:
        for name, end in zip("xyz", torch.eye(3, dtype=torch.float64), strict=True):
            for sign, pole in ("+", end), ("\N{MINUS SIGN}", -end):
                if view.projection == "sky" or pole @ view.frame[2] > -1e-12:
                    x, y = (0.95 * view.project(pole)).tolist()
                    ax.text(x, y, sign + name, color=_GREY, size=8, ha="center", va="center")
    return outline


def _draw_contours(
    ax: Axes,
    outline: _Outline,
    distribution: Distribution,
    draws: Tensor,
    shares: Sequence[float],
    color: ColorType,
    labels: bool,
) -> None:
    """A contour is at the log-density that its share of the draws exceed."""
    view = outline.view

    def log_density(x: Tensor) -> Tensor:
        ends = [x, -x] if view.is_folded else [x]
        parts = [distribution.log_prob(part.to(draws)) for part in torch.cat(ends).split(4096)]
        return torch.cat(parts).cpu().double().view(len(ends), -1).logsumexp(0)

    steps = torch.linspace(-1, 1, _NODES, dtype=torch.float64)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).view(-1, 2) * view.reach
    is_shown = (grid / view.rim).norm(dim=-1) < 1 + 4 / _NODES  # The outline clips the rest.
    heights = torch.full_like(grid[:, 0], math.nan)
    heights[is_shown] = log_density(view.unproject(grid[is_shown]))

    # A peak or a ridge may pass between the nodes. Its draws then raise the nodes nearest to them.
    drawn = log_density(draws)
    places = view.project(draws.to(grid)) / view.reach
    in_view = (places.abs() <= 1).all(-1)
    column, row = ((places[in_view] + 1) * (_NODES // 2)).round().long().T
    highest = torch.full_like(heights, -math.inf)
    highest.scatter_reduce_(0, row * _NODES + column, drawn[in_view], "amax")
    around = max_pool2d(heights.nan_to_num(-math.inf).view(1, _NODES, _NODES), 3, 1, 1).flatten()
    is_missed = (highest > around + 0.5) | (highest > heights + 4)
    heights = highest.where(is_missed, heights)

    # Where the density is flat, the region takes all of it, whatever the rounding.
    levels = drawn.quantile(1 - _tensor(shares)) - 1e-6
    x, y = (steps * reach for reach in view.reach)
    for level in levels.tolist():
        above = (heights - level).clamp(-20, 20).view(_NODES, _NODES)
        fill = ax.contourf(x, y, above, [0, 21], colors=[color], alpha=_TINT)
        line = ax.contour(x, y, above, [0], colors=[color], linewidths=0.9)
        if outline.get_visible():
            fill.set_clip_path(outline)
            line.set_clip_path(outline)
    if labels:
        keys = [
            Patch(color=color, alpha=1 - (1 - _TINT) ** layers, label=f"{100 * share:g}%", lw=0)
            for layers, share in enumerate(sorted(shares, reverse=True), 1)
        ]
        ax.legend(
            handles=keys[::-1],
            loc="upper left",
            fontsize=8,
            frameon=False,
            handlelength=1,
            borderpad=0,
            borderaxespad=0.3,
            labelspacing=0.2,
        )
