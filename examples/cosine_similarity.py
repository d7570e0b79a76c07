"""How similar are real embeddings, beside random directions?

Embeds docstrings of Python's standard library with all-MiniLM-L6-v2, and saves the histogram of
their cosines over the density for uniform directions. Prints the cosine at which uniform directions
match at a chosen rate, and how often the real ones do.
"""

import argparse
from pathlib import Path

import torch
from embeddings import embed, library_texts
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Distribution

import torch_vmf as tv


def save_plot(cosines: Tensor, law: Distribution, marks: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.hist(cosines.numpy(), bins=100, density=True, alpha=0.6, label="pairs of real texts")
    grid = torch.linspace(-0.3, 1, 800, dtype=cosines.dtype)
    axes.plot(grid, law.log_prob(grid).exp(), label="pairs of uniform directions")
    for (label, cosine), style in zip(marks.items(), ("--", ":"), strict=False):
        axes.axvline(cosine, color="black", linestyle=style, label=f"{label}: {cosine:.3f}")
    axes.set(xlabel="cosine", ylabel="density")
    axes.legend(framealpha=1)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-3, help="the false-match rate")
    parser.add_argument("--limit", type=int, help="use only this many texts")
    parser.add_argument("--output", type=Path, default="cosines.png")
    args = parser.parse_args(arguments)
    if not 0 < args.rate < 1 or (args.limit is not None and args.limit < 3):
        parser.error("--rate must lie between 0 and 1, and --limit must be at least 3")

    x = embed(library_texts(args.limit)).double()
    first, second = torch.triu_indices(len(x), len(x), offset=1)
    cosines = (x @ x.T)[first, second]
    law = tv.dot_product_laws(x.shape[1], dtype=x.dtype).cosine
    threshold = law.inverse_survival(args.rate).item()
    real_rate = (cosines > threshold).double().mean().item()

    print(f"{len(cosines):,} pairs of {len(x):,} texts in {x.shape[1]} dimensions")
    print(f"Cosines of uniform directions: mean {law.mean:.3f}, deviation {law.stddev:.3f}")
    print(
        f"Cosines of the real texts:     mean {cosines.mean():.3f}, deviation {cosines.std():.3f}"
    )
    print(f"Uniform directions exceed a cosine of {threshold:.3f} at the rate {args.rate:.3g}.")
    print(f"Real pairs do so at the rate {real_rate:.3g}: {real_rate / args.rate:.4g} times that.")
    marks = {"threshold for uniform directions": threshold}
    if args.rate * len(cosines) >= 1:
        marks["threshold for these texts"] = needed = cosines.quantile(1 - args.rate).item()
        print(f"To match at the rate {args.rate:.3g}, these texts need a cosine of {needed:.3f}.")
    else:
        print("These pairs are too few to measure a threshold of their own for that rate.")
    print(
        "Real embeddings are not uniform: texts share a language and topics, and some pairs are\n"
        "true matches. Set a working threshold on pairs that you know to be unrelated."
    )
    save_plot(cosines, law, marks, args.output)
    print(f"Saved the histogram to {args.output}")


if __name__ == "__main__":
    main()
