"""The mixture's fit."""

import functools
import math

import pytest
import torch
import truth
from torch.testing import assert_close
from tqdm import tqdm

import torch_vmf as tv
from torch_vmf import VonMisesFisherMixture as Mixture
from torch_vmf.estimation import data
from torch_vmf.estimation.data import read_shard
from torch_vmf.estimation.ranks import Ranks
from torch_vmf.mixture import candidates, em, merging, search
from torch_vmf.mixture.em import prepare
from torch_vmf.mixture.run import Run


def clusters(dim, kappas, sizes):
    """Points, and the directions of their clusters, which are orthogonal or on a circle even."""
    turns = torch.arange(len(sizes), dtype=torch.float64) * 2 * math.pi / len(sizes)
    loc = torch.stack([turns.cos(), turns.sin()], -1)
    if dim > 2:
        loc = torch.linalg.qr(truth.directions(dim, len(sizes))).Q.T
    parts = zip(loc, kappas, sizes, strict=True)
    return torch.cat([tv.VonMisesFisher(mu, k).sample((n,)) for mu, k, n in parts]), loc


def parameters(law):
    return law.probs, law.loc, law.concentration


@pytest.mark.parametrize("points", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("dim", "kappas"),
    [(2, [10, 30, 1e7]), (3, [1e7, 20, 1e3]), (16, [30, 50, 1e5]), (768, [300, 700, 2000])],
)
def test_simulated_parameters_are_recovered(dim, kappas, points):
    x, loc = clusters(dim, kappas, [1500, 900, 600])
    law = Mixture.fit(x.to(points), 3, restarts=3)
    assert law.convergence.converged and law.loc.dtype == points
    assert law.probs.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    assert law.concentration.tolist() == pytest.approx(kappas, rel=0.3 / dim**0.5)
    assert truth.angle_between(law.loc, loc).max() < 0.1


def test_many_clusters_of_unequal_sizes_are_all_found():
    x, loc = clusters(128, [150] * 20, [400] * 2 + [100] * 8 + [25] * 10)
    assert (loc @ Mixture.fit(x, 20).loc.T).amax(-1).min() > 0.9


@pytest.mark.parametrize("shared", [False, True])
def test_the_fit_is_a_stationary_point_of_the_weighted_likelihood(shared):
    x, weights = clusters(3, [5, 15], [200, 100])[0], torch.rand(300).double()
    law = Mixture.fit(x, 2, weights=weights, shared_concentration=shared, restarts=2, tolerance=0)
    kappa = law.concentration[:1] if shared else law.concentration
    args = [arg.clone().requires_grad_() for arg in (law.logits, law.loc, kappa)]
    likelihood = Mixture(*args).log_prob_wrt_uniform(x) @ weights / weights.sum()
    assert likelihood.item() == pytest.approx(law.convergence.log_likelihoods[-1], rel=1e-12)
    assert max(g.abs().max() for g in torch.autograd.grad(likelihood, args)) < 1e-6
    assert_close(law.bic(x), Mixture(*args).bic(x))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("dim", "size", "count", "points"),
    [
        (2, 6, 8, "float64"),
        (3, 100, 7, "float64"),
        (64, 4, 5, "float16"),
        (384, 1000, 6, "float32"),
    ],
)
def test_no_step_lowers_the_likelihood(dim, size, count, points, shared):
    """The steps alone, since a fit would discard one that did."""
    x = clusters(dim, [dim, 2 * dim, 9 * dim], [size] * 3)[0].to(getattr(torch, points))
    weights, x64 = torch.rand(len(x)).double(), x.double()
    dataset = prepare(read_shard(x, weights, Ranks()))
    bounds = dataset.gap / 100.0 ** (torch.arange(1, 2 if shared else count + 1) % 2).double()
    state = em.maximize(dataset, em.assign(dataset, truth.directions(count, dim)), bounds)
    history = []
    for _ in range(25):
        history.append(Mixture(*state[:3]).log_prob_wrt_uniform(x64) @ weights / weights.sum())
        expectation = em.expect(dataset, state)
        assert expectation.log_likelihood == pytest.approx(history[-1].item(), rel=1e-7)
        state = em.maximize(dataset, expectation, bounds)
    history = torch.stack(history)
    assert history.diff().min() > -1e-11 * history.abs().max() and history[-1] > history[0]


def test_one_component_is_one_law():
    for size in (2, 50):
        x, weights = clusters(5, [20], [size])[0], torch.rand(size)
        law, one = Mixture.fit(x, 1, weights=weights), tv.VonMisesFisher.fit(x, weights)
        assert_close((law.loc[0], law.concentration[0]), (one.loc, one.concentration))


def test_weights_count_as_repeats_and_chunks_change_nothing(monkeypatch):
    x, counts = clusters(3, [20, 50], [60, 30])[0], torch.randint(4, (90,))
    repeated = Mixture.fit(x.repeat_interleave(counts, 0), 2, restarts=3)
    monkeypatch.setattr(data, "chunk_rows", lambda *_: 17)
    assert_close(parameters(Mixture.fit(x, 2, weights=counts, restarts=3)), parameters(repeated))


@pytest.mark.parametrize(("dim", "kappa"), [(3, 20), (16, 50), (384, 400)])
def test_the_bic_chooses_the_true_number(dim, kappa):
    x = clusters(dim, [kappa] * 3, [100, 70, 50])[0]
    bics = [Mixture.fit(x, count, restarts=6).bic(x) for count in range(1, 6)]
    assert torch.stack(bics).argmin() + 1 == 3


@pytest.mark.parametrize(("copies", "noise"), [(1, 0), (5, 0), (5, 1e-7)])
@pytest.mark.parametrize(("dim", "kappa"), [(3, 20), (384, 400)])
def test_a_stray_point_makes_no_spike(dim, kappa, copies, noise):
    x, loc = clusters(dim, [kappa] * 2, [50, 50])
    strays = -truth.normalized(loc.sum(0)) + noise * truth.directions(copies, dim)
    law = Mixture.fit(torch.cat([x, strays]).float(), 3, restarts=6)
    assert law.concentration.max() < 2 * kappa


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("dim", [2, 3, 384])
def test_a_component_for_every_point_does_not_win_the_bic(dim, shared):
    x = clusters(dim, [5 * dim], [6])[0]
    one, six = (Mixture.fit(x, n, shared_concentration=shared, restarts=2) for n in (1, 6))
    assert one.bic(x) < six.bic(x) < math.inf


def test_an_empty_component_makes_no_nan():
    x, loc = clusters(3, [1e6], [50])
    dataset = prepare(read_shard(x, None, Ranks()))
    run = Run(dataset, em.assign(dataset, torch.cat([loc, -loc])), shared=False)
    run.iterate()
    assert all(part.isfinite().all() for part in run.parameters[:3])
    assert_close(Mixture(*run.parameters[:3]).log_prob(x), tv.VonMisesFisher.fit(x).log_prob(x))


def test_a_mean_of_zero_gives_the_uniform_law():
    assert Mixture.fit(torch.cat([torch.eye(3), -torch.eye(3)]), 1).concentration == 0


def test_a_generator_is_the_only_source_of_chance():
    x, state = truth.directions(40, 16), torch.get_rng_state()
    fit = lambda seed: Mixture.fit(x, 4, restarts=1, generator=torch.Generator().manual_seed(seed))
    assert_close(parameters(fit(1)), parameters(fit(1)), rtol=0, atol=0)
    assert not torch.allclose(fit(1).loc, fit(2).loc)
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_and_fast_products_change_no_result(request):
    x = clusters(64, [40, 60], [12_000, 8_000])[0].float().requires_grad_()  # Seeding thins these.
    expected = parameters(Mixture.fit(x.double(), 2, restarts=1))
    check = lambda: assert_close(
        parameters(Mixture.fit(x, 2, restarts=1)), expected, check_dtype=False, rtol=1e-5, atol=1e-5
    )
    with torch.autocast("cpu", torch.bfloat16):
        check()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    check()


def test_an_unfinished_fit_says_so():
    with pytest.warns(RuntimeWarning, match="max_iterations"):
        law = Mixture.fit(truth.directions(200, 3), 3, restarts=1, max_iterations=4)
    assert law.convergence[:2] == (False, 4) and len(law.convergence.log_likelihoods) == 4


def test_only_a_long_fit_shows_its_progress(capsys, monkeypatch):
    fit = functools.partial(Mixture.fit, clusters(3, [50, 50], [9, 9])[0], 2, restarts=1)
    fit()
    assert not capsys.readouterr().err
    monkeypatch.setattr(search, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    fit(progress=False)
    assert not capsys.readouterr().err
    fit()
    assert "log-likelihood" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": 4}, r"more components \(4\) than distinct points with weight \(3\)"),
        ({"components": 3, "weights": [1, 1, 0] * 2}, r"distinct points with weight \(2\)"),
        ({"components": 0}, "components"),
        ({"components": 2.0}, "components"),
        ({"generator": 0}, "generator must be a torch.Generator"),
        ({"restarts": 0}, "restarts"),
        ({"max_iterations": 0}, "max_iterations"),
        ({"tolerance": math.nan}, "tolerance"),
        ({"init": "k-means"}, "init must be a VonMisesFisherMixture"),
        ({"init": Mixture(torch.zeros(3), torch.eye(3), 1.0)}, r"2 components.*\(3, 3\)"),
        ({"init": Mixture(torch.zeros(2), torch.eye(3)[:2], -1.0, False)}, "negative"),
        ({"init": Mixture(torch.zeros(2), torch.eye(3)[:2], 1.0), "restarts": 2}, "only start"),
        ({"x": torch.eye(3).expand(2, 3, 3)}, "one sample"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Mixture.fit(**{"x": torch.eye(3).repeat(2, 1), "components": 2} | options)


def test_a_heavy_point_leaves_its_cluster_sound():
    x = clusters(3, [20, 500], [200, 50])[0]
    x = torch.cat([x, x[-1:].repeat(100, 1)])
    expected = [tv.VonMisesFisher.fit(part).concentration.item() for part in (x[:200], x[200:])]
    assert Mixture.fit(x, 2, restarts=3).concentration.tolist() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("weight", [300, 1e4])
@pytest.mark.parametrize(("dim", "kappa"), [(3, 20), (384, 400)])
def test_a_heavy_point_within_a_cluster_makes_no_spike(dim, kappa, weight):
    x, weights = clusters(dim, [kappa], [200])[0], torch.tensor([weight] + [1.0] * 199)
    law = Mixture.fit(x, 2, weights=weights, restarts=3, tolerance=1e-5)
    assert law.concentration.max() < 10 * tv.VonMisesFisher.fit(x, weights).concentration
    assert torch.tensor(law.convergence.log_likelihoods).diff().ge(0).all()


def test_float64_resolves_a_cluster_that_float32_cannot():
    x = clusters(3, [50, 1e12], [200, 100])[0]
    assert Mixture.fit(x, 2, restarts=2).concentration[1].item() == pytest.approx(1e12, rel=0.3)


@pytest.mark.parametrize("sizes", [[100], [100, 200]])
def test_a_cluster_too_tight_to_resolve_is_refused(sizes):
    x = clusters(3, [1e20, 50][: len(sizes)], sizes)[0]
    with pytest.raises(ValueError, match="so tight"):
        Mixture.fit(x, len(sizes), restarts=2)


def test_a_tight_cluster_within_a_loose_one_is_recovered():
    x = tv.VonMisesFisher(torch.eye(3)[0], torch.tensor([40, 2e5])).sample((150,)).flatten(0, 1)
    found = Mixture.fit(x, 2, restarts=6).concentration.sort().values
    assert found.tolist() == pytest.approx([40, 2e5], rel=0.25)


def test_small_clusters_that_lie_apart_keep_their_concentration():
    x = clusters(3, [1000] * 3, [4] * 3)[0]
    found = Mixture.fit(x, 3, restarts=3).concentration
    assert found.min() > 300 and found.max() < 3000


@pytest.mark.parametrize("rounded", [False, True])
def test_copies_get_the_pooled_concentration_from_any_start(rounded):
    x = clusters(384, [200], [300])[0].float()
    copies = x[0].repeat(20, 1)
    if rounded:  # each in its own way
        copies = truth.normalized((copies * (1 + torch.rand(20, 1))).bfloat16()).float()
    expected = tv.VonMisesFisher.fit(x[1:]).concentration.item()
    for _ in range(6):
        law = Mixture.fit(torch.cat([x, copies]), 2, restarts=3)
        assert law.probs[1].item() == pytest.approx(21 / 320)
        assert law.concentration.tolist() == pytest.approx([expected] * 2, rel=0.01)


@pytest.mark.parametrize("size", [6, 32, 33])
@pytest.mark.parametrize(
    ("points", "kappa"),
    [("float64", 2e6), ("float64", 1e12), ("float32", 2e6), ("float32", 1e10), ("float16", 2e6)],
)
def test_a_tight_cluster_of_any_size_keeps_its_concentration(points, kappa, size):
    x = clusters(16, [50, kappa], [100, size])[0].to(getattr(torch, points))
    gap = 1 - truth.normalized(x[100:]).mean(0).norm().item()
    found = Mixture.fit(x, 2, restarts=2).concentration[1].item()
    assert found == pytest.approx(15 / (2 * gap), rel=1e-3)


def test_bfloat16_resolves_a_tight_cluster_about_an_axis():
    law = tv.VonMisesFisher(torch.eye(16)[:2], torch.tensor([50, 1e8]))
    found = Mixture.fit(law.sample((30,)).flatten(0, 1).bfloat16(), 2, restarts=2).concentration
    assert found.max().item() == pytest.approx(1e8, rel=0.2)


@pytest.mark.parametrize("size", [20, 200])
@pytest.mark.parametrize(
    ("rounded", "passed"),
    [
        ("bfloat16", "float32"),
        ("float16", "float32"),
        ("float16", "float64"),
        ("float32", "float64"),
    ],
)
def test_any_number_of_rounded_and_normalised_copies_is_one_point(rounded, passed, size):
    x, loc = clusters(64, [100], [300])
    copies = (-loc * (1 + torch.rand(size, 1))).to(getattr(torch, rounded))
    x = torch.cat([x, truth.normalized(copies)]).to(getattr(torch, passed))
    expected = tv.VonMisesFisher.fit(x[:300]).concentration.item()
    found = Mixture.fit(x, 2, restarts=2).concentration
    assert found.tolist() == pytest.approx([expected] * 2, rel=0.01)


@pytest.mark.parametrize(("kappa", "expected"), [(1e11, 1e11), (4e14, 200)])
def test_float32_products_do_not_decide_what_is_a_copy(kappa, expected):
    x = clusters(384, [200, kappa], [700, 100])[0].float()
    found = Mixture.fit(x, 2, restarts=2).concentration
    assert found.tolist() == pytest.approx([200, expected], rel=0.03)


@pytest.mark.parametrize(("dim", "kappa"), [(3, 20), (384, 400)])
def test_one_row_in_three_dtypes_makes_no_spike(dim, kappa):
    x, loc = clusters(dim, [kappa], [100])
    forms = [(-loc).to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    assert (
        Mixture.fit(torch.cat([x.float(), *forms]), 2, restarts=3).concentration.max() < 2 * kappa
    )


def test_three_close_points_do_not_split_a_small_sample():
    """Ten points on a sunflower's spiral, at the quantiles of a concentration of 20."""
    order = torch.arange(10, dtype=torch.float64)
    cosines, turns = 1 + ((order + 0.5) / 10).log() / 20, order * math.pi * (3 - 5**0.5)
    sines = (1 - cosines**2).sqrt()
    x = torch.stack([cosines, sines * turns.cos(), sines * turns.sin()], -1)
    x = torch.cat([x, tv.VonMisesFisher(x[2], 1e5).sample((2,))])
    assert Mixture.fit(x, 1).bic(x) < Mixture.fit(x, 2, restarts=12).bic(x)


def test_init_is_the_only_start():
    x, state = clusters(3, [4, 9], [150, 100])[0], torch.get_rng_state()
    rough = Mixture(torch.tensor([0, 1.0]), x[[0, -1]].float().requires_grad_(), 1.0)
    law = Mixture.fit(x, 2, init=rough, tolerance=0)
    assert torch.equal(state, torch.get_rng_state()) and not law.loc.requires_grad
    expected = parameters(Mixture.fit(x, 2, restarts=2, tolerance=0))
    assert_close(parameters(law), expected, rtol=1e-5, atol=1e-6)
    assert Mixture.fit(x, 2, init=law).convergence.iterations <= 2


def test_extrapolation_reaches_the_same_maximum_sooner(monkeypatch):
    x, loc = clusters(3, [2, 3], [300, 200])
    fit = lambda: Mixture.fit(
        x, 2, init=Mixture(torch.zeros(2), loc, 5.0), tolerance=1e-13, max_iterations=5000
    )
    quick = fit()
    monkeypatch.setattr(Run, "_jump", lambda *_: None)
    plain = fit()
    assert_close(parameters(quick), parameters(plain), rtol=1e-3, atol=1e-3)
    assert 4 * quick.convergence.iterations < plain.convergence.iterations


def test_init_keeps_its_order_and_shows_convergence_in_one_iteration():
    x = clusters(3, [20, 40], [150, 50])[0].float()
    law = Mixture.fit(x, 2)
    turned = Mixture(*(part.flip(0) for part in (law.logits, law.loc, law.concentration)))
    again = Mixture.fit(x, 2, init=turned, max_iterations=1)
    assert again.convergence.converged
    assert_close(parameters(again), parameters(turned), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse], ids=["dense", "sparse"])
def test_small_clusters_beside_large_ones_are_found(form, shared):
    sizes = [3000, 1000, 100, 50, 30, 20]
    law = Mixture.fit(form(clusters(64, [80] * 6, sizes)[0]), 6, shared_concentration=shared)
    assert (4200 * law.probs).tolist() == pytest.approx(sizes, abs=0.5)


def test_a_cluster_that_the_first_subsample_lacks_is_found(monkeypatch):
    monkeypatch.setattr(search, "_LEAST_POOL", 100)
    law = Mixture.fit(clusters(16, [60] * 3, [3000, 2000, 10])[0], 3)
    assert (5010 * law.probs).tolist() == pytest.approx([3000, 2000, 10], abs=0.5)


@pytest.mark.parametrize("shared", [False, True])
def test_swaps_mend_a_start_with_every_seed_at_one_point(shared, monkeypatch):
    x = clusters(16, [60] * 5, [400, 200, 100, 50, 25])[0]
    monkeypatch.setattr(search, "choose_seeds", lambda *_: x[:1].repeat(5, 1))
    fit = lambda: (775 * Mixture.fit(x, 5, shared_concentration=shared, restarts=1).probs).tolist()
    assert fit() == pytest.approx([400, 200, 100, 50, 25], abs=0.5)
    monkeypatch.setattr(search, "_MOST_ROUNDS", 0)
    assert fit() != pytest.approx([400, 200, 100, 50, 25], abs=5)


@pytest.mark.parametrize(("dim", "kappas"), [(3, [5, 9, 20]), (384, [300, 400, 1e4])])
def test_merge_costs_are_what_the_merged_mixtures_lose(dim, kappas, monkeypatch):
    x, loc = clusters(dim, kappas, [90, 60, 30])
    dataset = prepare(read_shard(x, None, Ranks()))
    run = Run(dataset, em.assign(dataset, loc), shared=False)
    monkeypatch.setattr(merging, "chunk_rows", lambda *_: 2)
    law, (costs, partners) = Mixture(*run.parameters[:3]), merging.merge_costs(run)
    for one, other in enumerate(partners.tolist()):
        pair = tv.VonMisesFisher.fit(x, law.responsibilities(x)[:, [one, other]].sum(-1))
        weight, third = law.probs[3 - one - other], law.components[3 - one - other]
        merged = (weight.log() + third.log_prob(x)).logaddexp((-weight).log1p() + pair.log_prob(x))
        assert_close(costs[one], (law.log_prob(x) - merged).mean())


@pytest.mark.parametrize("count", [7, 191, 192, 1000])
def test_neighbours_are_the_nearest_rows(count, monkeypatch):
    x, centres = truth.directions(count, 4), truth.directions(5, 4)
    monkeypatch.setattr(candidates, "chunk_rows", lambda *_: 200)
    monkeypatch.setattr(em, "chunk_rows", lambda *_: 150)
    found = candidates._neighbours(prepare(read_shard(x, None, Ranks())), centres)
    assert_close(found, tuple((centres @ x.T).topk(min(48, count))))


@pytest.mark.parametrize("shared", [False, True])
def test_a_background_is_the_last_component_and_the_fit_is_stationary(shared):
    sources, loc = clusters(3, [300, 900, 500], [90, 60, 30])
    x = torch.cat([sources, truth.directions(1820, 3)])
    law = Mixture.fit(x, 3, background=True, shared_concentration=shared, tolerance=0)
    assert law.concentration[-1] == 0 and law.probs[-1].item() == pytest.approx(0.91, abs=0.015)
    assert truth.angle_between(law.loc[:3], loc).max() < 0.04

    logits, loc = law.logits.clone().requires_grad_(), law.loc.clone().requires_grad_()
    kappa = law.concentration[: 1 if shared else 3].clone().requires_grad_()
    rebuilt = Mixture(logits, loc, torch.cat([kappa.expand(3), kappa.new_zeros(1)]))
    likelihood = rebuilt.log_prob_wrt_uniform(x).mean()
    assert likelihood.item() == pytest.approx(law.convergence.log_likelihoods[-1], rel=1e-12)
    assert max(g.abs().max() for g in torch.autograd.grad(likelihood, (logits, loc, kappa))) < 1e-6
    free = 3 + 6 + len(kappa)
    assert law.bic(x).item() == pytest.approx(free * math.log(2000) - 4000 * likelihood.item())
    again = Mixture.fit(x, 3, background=True, shared_concentration=shared, init=law)
    assert_close(parameters(again), parameters(law), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outliers", [0, 30])
def test_a_background_takes_the_outliers_and_nothing_else(outliers):
    x = clusters(64, [200], [100])[0]
    law = Mixture.fit(torch.cat([x, truth.directions(outliers, 64)]), 1, background=True)
    assert law.probs[1].item() == pytest.approx(outliers / (100 + outliers), abs=1e-9)
    assert_close(law.concentration[0], tv.VonMisesFisher.fit(x).concentration)


def allocations(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    return result, sorted(event.self_cpu_memory_usage for event in profile.events())[::-1]


def test_unused_columns_count_in_the_dimension_and_take_no_memory():
    x, columns = clusters(8, [60, 90], [60, 40])[0], torch.randperm(500_000)[:8].sort().values
    places = torch.cartesian_prod(torch.arange(100), columns).T
    wide = torch.sparse_coo_tensor(places, x.flatten(), (100, 500_000), check_invariants=True)
    law, sizes = allocations(lambda: Mixture.fit(wide, 2, restarts=1))
    assert sizes[0] <= law.loc.nbytes and sum(size >= law.loc.nbytes for size in sizes) < 4
    expected = tv.VonMisesFisher.fit(
        wide, (torch.arange(100)[:, None] < 60) ^ torch.eye(2)[1].bool()
    )
    assert_close((law.loc, law.concentration), (expected.loc, expected.concentration))
    assert_close(parameters(Mixture.fit(wide, 2, init=law)), parameters(law))


@pytest.mark.slow
def test_no_table_of_all_pairs_of_components_is_made(monkeypatch):
    monkeypatch.setattr("torch_vmf._tensors.chunks._CPU_SCRATCH_BYTES", 2**17)
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)
    x = truth.directions(1000, 4)
    _, sizes = allocations(lambda: Mixture.fit(x, 300, tolerance=10))
    assert sizes[0] < 8 * 300**2
