"""Cluster embeddings with a von Mises-Fisher mixture, and let the BIC choose how many clusters.

Prints each cluster's nearest texts and saves a plot of the BIC. With no files it embeds docstrings
of Python's standard library with all-MiniLM-L6-v2.
"""

import argparse
import sys
from pathlib import Path

import torch
from embeddings import embed, library_texts
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from tqdm import tqdm
from user_files import printable, read_texts, read_vectors

import torch_vmf as tv

NEAREST = 3
FIRST_COUNTS = 8  # This many numbers of clusters span the range; more then close in on the best.


def load(vectors: Path | None, texts: Path | None, limit: int | None) -> tuple[Tensor, list[str]]:
    if vectors is None:
        labels = read_texts(texts)[:limit] if texts else library_texts(limit)
        return embed(labels), labels
    x = read_vectors(vectors)
    labels = read_texts(texts, len(x)) if texts else [f"row {row}" for row in range(len(x))]
    return x[:limit], labels[:limit]


def choose(x: Tensor, most: int) -> tuple[tv.VonMisesFisherMixture, dict[int, float]]:
    """The mixture of the smallest BIC, and the BIC of every number of clusters that was tried."""
    mixtures, bics = {}, {}
    counts = {round(most ** (step / (FIRST_COUNTS - 1))) for step in range(FIRST_COUNTS)}
    with tqdm(desc="Fitting", unit="mixture") as bar:
        while counts:
            for count in sorted(counts):
                generator = torch.Generator().manual_seed(0)
                mixtures[count] = tv.VonMisesFisherMixture.fit(x, count, generator=generator)
                bics[count] = mixtures[count].bic(x).item()
                bar.update()
            best = min(bics, key=bics.get)
            below = max((count for count in bics if count < best), default=best)
            above = min((count for count in bics if count > best), default=best)
            counts = {(below + best) // 2, (best + above) // 2} - bics.keys()
    return mixtures[best], dict(sorted(bics.items()))


def print_clusters(mixture: tv.VonMisesFisherMixture, x: Tensor, labels: list[str]) -> None:
    clusters = mixture.responsibilities(x).argmax(-1)
    for index, (loc, k) in enumerate(zip(mixture.loc, mixture.concentration, strict=True)):
        rows = (clusters == index).nonzero()[:, 0]
        print(f"\nCluster {index + 1}: size {len(rows)}, concentration {k:.4g}")
        for row in rows[(x[rows] @ loc).argsort(descending=True, stable=True)[:NEAREST]]:
            print(f"  {printable(labels[row])}")


def save_plot(bics: dict[int, float], best: int, path: Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(list(bics), list(bics.values()), "o-")
    axes.axvline(best, color="grey", linestyle=":", label=f"chosen: {best}")
    axes.set(xlabel="clusters", ylabel="BIC (smaller is better)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", type=Path, nargs="?", help="a .npy file, with one vector a row")
    parser.add_argument(
        "--texts", type=Path, help="UTF-8, one text a line: the rows' labels, or texts to embed"
    )
    parser.add_argument("--max-clusters", type=int, default=40)
    parser.add_argument("--limit", type=int, help="use only this many rows, from the start")
    parser.add_argument("--output", type=Path, default="bic.png")
    args = parser.parse_args(arguments)
    if args.max_clusters < 1 or (args.limit is not None and args.limit < 2):
        parser.error("--max-clusters must be at least 1, and --limit at least 2")

    try:
        x, labels = load(args.vectors, args.texts, args.limit)
        # A component needs three distinct points to have a concentration of its own.
        most = max(1, min(args.max_clusters, len(x.unique(dim=0)) // 3))
        mixture, bics = choose(x, most)
        best = len(mixture.probs)
        print(f"{len(x)} vectors of {x.shape[1]} dimensions. Clusters chosen by the BIC: {best}")
        if best == args.max_clusters:
            print("That is the most that were tried: raise --max-clusters to try more.")
        print_clusters(mixture, x, labels)
        save_plot(bics, best, args.output)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"\nSaved the plot of the BIC to {args.output}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # A pipe's default encoding may lack a character.
    main()
