"""Cluster embeddings or texts with a von Mises-Fisher mixture, and choose how many clusters.

Prints each cluster's nearest texts, and saves a plot of the BIC and of the held-out likelihood. The
held-out likelihood favours the number that predicts best, and the BIC often a smaller one. With no
files it takes docstrings of Python's standard library. Texts are embedded with all-MiniLM-L6-v2,
unless --tfidf is given. The clusters share one concentration, which finds topics far better.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from embeddings import embed, library_texts, tf_idf
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.sparse import csr_array, issparse
from tqdm import tqdm
from user_files import printable, read_texts, read_vectors

import torch_vmf as tv

NEAREST = 3
FIRST_COUNTS = 8  # This many numbers of clusters span the range; more then close in on the best.
FOLDS = 5  # One in this many distinct points is held out.

Rows = np.ndarray | csr_array


class Trial(NamedTuple):
    mixture: tv.VonMisesFisherMixture
    bic: float
    held_out: float  # the mean log-density of held-out rows, under a fit to the others


def load(args: argparse.Namespace) -> tuple[Rows, list[str]]:
    if args.vectors:
        x = read_vectors(args.vectors).numpy()
        numbers = [f"row {row}" for row in range(len(x))]
        labels = read_texts(args.texts, len(x)) if args.texts else numbers
        return x[: args.limit], labels[: args.limit]
    texts = read_texts(args.texts)[: args.limit] if args.texts else library_texts(args.limit)
    if not args.tfidf:
        return embed(texts).numpy(), texts
    x, labels = tf_idf(texts)
    if len(labels) < len(texts):
        print(f"Left out {len(texts) - len(labels)} texts that share no word with the others.")
    return x, labels


def number_points(x: Rows) -> np.ndarray:
    """For each row a number from 0 up, which copies share, in a random order."""
    projections = x @ np.random.default_rng(0).normal(size=x.shape[1])
    return np.unique(projections.round(9), return_inverse=True)[1]


def attempt(x: Rows, count: int, points: np.ndarray, shared: bool) -> Trial:
    def fit(rows: Rows) -> tv.VonMisesFisherMixture:
        generator = torch.Generator().manual_seed(0)
        return tv.VonMisesFisherMixture.fit(
            rows, count, shared_concentration=shared, generator=generator
        )

    mixture, held, score = fit(x), points % FOLDS == FOLDS - 1, np.nan
    if held.any():
        rows = x[held] if issparse(x) else torch.from_numpy(x[held])
        score = fit(x[~held]).log_prob_wrt_uniform(rows).mean().item()
    return Trial(mixture, mixture.bic(x).item(), score)


def choose(x: Rows, most: int, shared: bool) -> tuple[int, dict[int, Trial]]:
    """The number of clusters with the smallest BIC, and every number that was tried."""
    points, trials = number_points(x), {}
    most = max(1, min(most, (points.max() + 1) // 3))  # Fewer points a cluster show no scatter.
    counts = {round(most ** (step / (FIRST_COUNTS - 1))) for step in range(FIRST_COUNTS)}
    with tqdm(desc="Fitting", unit="mixture") as bar:
        while counts:
            for count in sorted(counts):
                trials[count] = attempt(x, count, points, shared)
                bar.update()
            best = min(trials, key=lambda count: trials[count].bic)
            below = max((count for count in trials if count < best), default=best)
            above = min((count for count in trials if count > best), default=best)
            counts = {(below + best) // 2, (best + above) // 2} - trials.keys()
    return best, dict(sorted(trials.items()))


def print_clusters(mixture: tv.VonMisesFisherMixture, x: Rows, labels: list[str]) -> None:
    clusters = mixture.responsibilities(x).argmax(-1).numpy()
    for index, (loc, k) in enumerate(zip(mixture.loc, mixture.concentration, strict=True)):
        rows = np.flatnonzero(clusters == index)
        print(f"\nCluster {index + 1}: size {len(rows)}, concentration {k:.4g}")
        for row in rows[np.argsort(-(x[rows] @ loc.numpy()), kind="stable")[:NEAREST]]:
            print(f"  {printable(labels[row])}")


def save_plot(trials: dict[int, Trial], best: int, path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    titles = {
        "bic": "BIC (smaller is better)",
        "held_out": "held-out log-density (larger is better)",
    }
    for axes, (field, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot(list(trials), [getattr(trial, field) for trial in trials.values()], "o-")
        axes.axvline(best, color="grey", linestyle=":", label=f"chosen by the BIC: {best}")
        axes.set(xlabel="clusters", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", type=Path, nargs="?", help="a .npy file, with one vector a row")
    parser.add_argument(
        "--texts", type=Path, help="UTF-8, one text a line: the rows' labels, or texts to embed"
    )
    parser.add_argument("--tfidf", action="store_true", help="weigh words, with no model")
    parser.add_argument("--own-concentrations", action="store_true", help="one for each cluster")
    parser.add_argument("--clusters", type=int, help="show this many, in place of the BIC's choice")
    parser.add_argument("--max-clusters", type=int, default=45)
    parser.add_argument("--limit", type=int, help="use only this many rows, from the start")
    parser.add_argument("--output", type=Path, default="bic.png")
    args = parser.parse_args(arguments)
    if args.max_clusters < 1 or (args.limit is not None and args.limit < 2):
        parser.error("--max-clusters must be at least 1, and --limit at least 2")
    if args.tfidf and args.vectors:
        parser.error("--tfidf makes the vectors from texts, so it takes no .npy file")

    try:
        (x, labels), shared = load(args), not args.own_concentrations
        best, trials = choose(x, args.max_clusters, shared)
        print(
            f"{x.shape[0]} vectors of {x.shape[1]} dimensions. Clusters chosen by the BIC: {best}"
        )
        predictive = max(trials, key=lambda count: trials[count].held_out)
        if not np.isnan(trials[predictive].held_out):
            print(f"Clusters with the best held-out likelihood: {predictive}")
        if args.max_clusters in (best, predictive):
            print(f"No more than {args.max_clusters} were tried: raise --max-clusters to try more.")
        shown = best if args.clusters is None else args.clusters
        trial = trials.get(shown) or attempt(x, shown, number_points(x), shared)
        print_clusters(trial.mixture, x, labels)
        save_plot(trials, best, args.output)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"\nSaved the plot to {args.output}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # A pipe's default encoding may lack a character.
    main()
