"""Train a small network to read a rotation, and its uncertainty, from a noisy point cloud.

The network outputs the nine numbers of a matrix Fisher distribution, and its loss is their
negative log-likelihood. It is never told the noise. Prints and plots how well it is calibrated.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import torch_vmf as tv

# Three arms of unequal length, so that no rotation maps the object to itself.
ARMS = torch.diag(torch.tensor([2.0, 1.3, 0.7]))
OBJECT = (torch.linspace(0.2, 1, 6)[:, None, None] * ARMS).flatten(0, 1)
LEVELS = torch.linspace(0, 1, 21)


def scenes(count: int) -> tuple[Tensor, Tensor]:
    """Point clouds, each with a noise level of its own, and the rotations that made them."""
    rotations = tv.MatrixFisherSO3(torch.zeros(3, 3)).sample((count,))
    noise = 0.1 * 5 ** torch.rand(count, 1, 1)
    return OBJECT @ rotations.mT + noise * torch.randn(count, *OBJECT.shape), rotations


class PoseNetwork(nn.Module):
    """It averages over the points, so it cannot use their order."""

    def __init__(self) -> None:
        super().__init__()
        self.point = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 96), nn.SiLU())
        self.head = nn.Sequential(
            nn.LayerNorm(96),
            nn.Linear(96, 192),
            nn.SiLU(),
            nn.Linear(192, 192),
            nn.SiLU(),
            nn.Linear(192, 10),
        )

    def forward(self, clouds: Tensor) -> tv.MatrixFisherSO3:
        matrix, log_scale = self.head(self.point(clouds).mean(-2)).split(9, -1)
        # A scale of its own lets the distribution tighten by orders of magnitude.
        return tv.MatrixFisherSO3((matrix * log_scale.exp()).unflatten(-1, (3, 3)))


def train(network: PoseNetwork, steps: int, device: torch.device) -> None:
    optimizer = torch.optim.Adam(network.parameters(), lr=6e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in (progress := trange(steps, desc="Training", unit="step")):
        clouds, rotations = (part.to(device) for part in scenes(128))
        loss = -network(clouds).log_prob(rotations).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def degrees_between(first: Tensor, second: Tensor) -> Tensor:
    half_sine = torch.linalg.matrix_norm(first - second) / 8**0.5
    return 2 * half_sine.clamp(max=1).asin().rad2deg()


def save_picture(coverage: Tensor, expected: Tensor, errors: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 4.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(LEVELS, coverage, "o-", markersize=4, label="network")
    left.set(
        title="Credible regions", xlabel="stated probability", ylabel="share holding the truth"
    )

    right.loglog(expected, errors, ".", color="0.7", markersize=2, label="one cloud")
    groups = expected.argsort().chunk(10)
    means = ([values[group].mean() for group in groups] for values in (expected, errors))
    right.plot(*means, "o-", markersize=4, label="mean of a tenth")
    right.set(title="Error of the mode", xlabel="predicted (degrees)", ylabel="actual (degrees)")
    right.minorticks_off()
    for axis in (right.xaxis, right.yaxis):
        axis.set_ticks([3, 10, 30, 100], ["3", "10", "30", "100"])

    for axes, ends in ((left, [0, 1]), (right, [expected.min(), expected.max()])):
        axes.plot(ends, ends, "k--", linewidth=1, label="perfect calibration")
        axes.legend(loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--clouds", type=int, default=2000, help="held-out clouds, 10 or more")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    parser.add_argument("--device", type=torch.device, default=accelerator or "cpu")
    parser.add_argument("--output", type=Path, default="pose_calibration.png")
    args = parser.parse_args()
    if args.steps < 1 or args.clouds < 10:
        parser.error("--steps must be at least 1, and --clouds at least 10")

    torch.manual_seed(0)
    network = PoseNetwork().to(args.device)
    train(network, args.steps, args.device)

    clouds, rotations = scenes(args.clouds)
    law = network.cpu().requires_grad_(False)(clouds)
    log_prob, errors = law.log_prob(rotations), degrees_between(law.mode, rotations)
    # A credible region holds the rotations within some angle of the mode.
    radii = law.angle.icdf(LEVELS[:, None]).rad2deg()
    coverage = (errors <= radii).float().mean(1)
    expected = law.angle.mean.rad2deg()

    print(f"Held-out log-likelihood: {log_prob.mean():.2f} (a uniform guess has -4.37)")
    print(f"Mean error: {errors.mean():.1f} degrees, and {expected.mean():.1f} predicted")
    for level, share in zip(LEVELS[10::4], coverage[10::4], strict=True):
        print(f"  {level:.0%} regions hold the truth for {share:.1%} of the clouds")
    save_picture(coverage, expected, errors, args.output)
    print(f"Saved the calibration plot to {args.output}")


if __name__ == "__main__":
    main()
