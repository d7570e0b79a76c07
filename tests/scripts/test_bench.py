"""The benchmarks' own parts: a baseline that drew from another law would prove nothing."""

import csv

import mpmath as mp
import numpy as np
import pytest
import torch
import truth
from checks import assert_law

import torch_vmf as tv
from bench import accuracy, baselines, normals, report, step, sweep, wide
from bench.result import Result

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", baselines.SAMPLERS)
@pytest.mark.parametrize("dim", [2, 3, 4, 33])
def test_baselines_draw_from_the_law(name, dim):
    rng = np.random.default_rng(0)
    for sign, kappa in [(1, 50.0), (-1, 2.0)]:
        loc = truth.directions(dim)
        loc *= sign * loc[0].sign()
        x = baselines.SAMPLERS[name](loc.numpy(), kappa, 10000, rng)
        assert_law(torch.as_tensor(x)[:, None], loc, [kappa])


def test_the_accuracy_chart_s_truth_matches_the_reference_table():
    with mp.workdps(30):
        for row in truth.VMF[::17]:
            peak = accuracy.exact_log_peak(int(row["dim"]), row["kappa"])
            assert float(peak) == pytest.approx(row["log_density_at_mode"], rel=1e-14)


def test_the_normal_generator_s_check_passes_and_catches_planted_errors():
    def worst(spoil):
        found = normals.scores(lambda: spoil(normals.tangents(torch.float32)), 10**6)
        return max(map(abs, found.values()))

    def repeat_a_row(z):
        z[4::64] = z[::64]
        return z

    assert worst(lambda z: z) < normals.LIMIT
    assert worst(repeat_a_row) > normals.LIMIT
    assert worst(lambda z: z.clamp(-3.9, 3.9)) > normals.LIMIT


def test_results_become_text_rows_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "BATCHES", (2**9, 2**10))
    results = [*sweep.results(quick=True), *step.results(quick=True)]
    results.append(Result("memory", "none added", {"torch-vmf": 0.0, "allowed": 64.0}, "MiB"))
    assert "geometric mean" in report.as_text(results)
    report.save_csv(results, tmp_path / "speed.csv")
    rows = list(csv.DictReader((tmp_path / "speed.csv").read_text().splitlines()))
    assert len(rows) == sum(len(result.values) for result in results)
    report.save_plot(results, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_wide_benchmark_has_every_distribution_and_puts_the_widest_gap_first():
    classes = {name for name in tv.__all__ if isinstance(getattr(tv, name), type)}
    assert classes <= wide.CASES.keys()
    gaps = [r.values["torch-vmf"] / r.values["peer"] for r in wide.results(quick=True)]
    assert len(gaps) > 60 and gaps == sorted(gaps, reverse=True)
