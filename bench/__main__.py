"""Run the CPU benchmarks on one thread, print them, and save the raw rows and a plot."""

import argparse
import importlib
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from . import report

MODULES = (
    "sweep sample step cauchy saw log_prob moments angles overlaps process svi fit heads em "
    "search matrix kent wide"
).split()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--quick", action="store_true", help="small sizes and short windows")
    parser.add_argument("--output", type=Path, default="bench_output", help="a folder")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    results = []
    with threadpool_limits(1), tqdm(args.only, unit="benchmark") as progress:
        for name in progress:
            for result in importlib.import_module(f"bench.{name}").results(args.quick):
                results.append(result)
                progress.set_postfix_str(f"{result.work}, {result.case}")

    report.save_csv(results, args.output / "speed.csv")
    print(report.as_text(results))
    if {"sweep", "step"} <= set(args.only):
        report.save_plot(results, args.output / "speed.png")
    print(f"\nSaved to {args.output}")


if __name__ == "__main__":
    main()
