"""One rank of test_sharded.py: it runs each case on its shard, and saves what came of it."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed as dist

import torch_vmf as tv

# Where the rows are cut: unequally, between clusters, and so that rank 0 may have none.
CUTS = {"two": [90], "three": [40, 200], "first empty": [0, 150]}


def sample():
    """Three clusters, one after the other, with weights."""
    generator = torch.Generator().manual_seed(0)
    law = tv.VonMisesFisher(torch.eye(16).double()[:3], torch.tensor([40.0, 90, 300]).double())
    x = law.sample((100,), generator=generator).transpose(0, 1).flatten(0, 1)
    return x, torch.rand(300, generator=generator).double() * torch.arange(1, 301)


def fits(x, weights, group=None):
    one = tv.VonMisesFisher.fit(x, weights, bias_corrected=True, group=group)
    law = tv.VonMisesFisherMixture.fit(x, 3, weights=weights, restarts=3, group=group)
    more = tv.VonMisesFisherMixture.fit(x, 3, init=law, group=group)
    sky = tv.VonMisesFisherMixture.fit(
        x, 2, weights=weights, background=True, restarts=1, group=group
    )
    mixtures = law.probs, law.loc, law.concentration, sky.probs, sky.concentration
    axes = tv.fit_mixture(tv.Bingham, x, 3, weights=weights, restarts=1, group=group)
    return (
        one.loc,
        one.concentration,
        *mixtures,
        axes.component_distribution.matrix,
        more.concentration,
    )


def outcome(function):
    try:
        return function()
    except (ValueError, NotImplementedError) as error:
        return str(error)


def cases(rank):
    (x, weights), world = sample(), dist.group.WORLD
    pair, found = dist.new_group([0, 1]), {}
    for name, cuts in CUTS.items():
        if rank <= len(cuts):
            shard = [part.tensor_split(cuts)[rank] for part in (x, weights)]
            group = pair if name == "two" else world
            found[name] = fits(*shard, group)
            found[f"{name}, sparse"] = fits(shard[0].to_sparse(), shard[1], group)

    own, last = x[rank::3], rank == 2
    one = lambda *args: tv.VonMisesFisher.fit(*args, group=world).concentration
    mixture = lambda *args, **options: tv.VonMisesFisherMixture.fit(*args, group=world, **options)
    for name, args in {
        "NaN": (own * torch.nan if last else own,),
        "text": ("x" if last else own,),
        "dimension": (torch.eye(5) if last else own,),
        "negative": (own, torch.full((100,), -1.0 if last else 1.0)),
        "no weight": (own, torch.zeros(100)),
        "no rows": (own[:0],),
        "identical": (x[:1],),
    }.items():
        found[name] = [
            outcome(lambda args=args: one(*args)),
            outcome(lambda args=args: mixture(args[0], 1, weights=[*args, None][1])),
        ]
    found["components"] = [outcome(lambda: mixture(own, 2 + last))]
    found["option"] = [outcome(lambda: mixture(own, 2, restarts=0 if last else 1))]
    found["derivative"] = [outcome(lambda: one(own.clone().requires_grad_()).backward())]
    copies = torch.cat([own, -x[:1].repeat(5, 1)])
    found["copies"] = mixture(copies, 4, restarts=2).concentration
    rounded = (-x[0] * (1 + torch.rand(20, 1))).bfloat16().double()
    rounded = torch.cat([own, torch.nn.functional.normalize(rounded)])
    found["rounded copies"] = mixture(rounded if rank else own, 4, restarts=2).concentration
    few = tv.VonMisesFisher(-x[0], 2e6).sample((3,))
    found["few tight"] = mixture(torch.cat([own, few]), 4, restarts=2).concentration, one(few)
    sizes = torch.tensor([900, 300, 30, 12])  # The small clusters are on the last rank.
    law = tv.VonMisesFisher(torch.eye(32)[:4].repeat_interleave(sizes, 0), 80.0)
    unequal = law.sample(generator=torch.Generator().manual_seed(0)).tensor_split([5, 1000])[rank]
    found["unequal"] = 1242 * mixture(unequal, 4, restarts=1).probs
    wide = torch.nn.functional.pad(unequal, (40 * last, 200 - 40 * last))  # in other columns
    found["wide"] = mixture(wide.to_sparse(), 5).probs * 1242
    tight = tv.VonMisesFisher(x[0], 1e13).sample((20,), torch.Generator().manual_seed(0))
    found["tight"] = tight, one(tight[rank::3], [1.0] * 6 if last else None)
    return found


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store, limit = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, limit, world_size=3, rank=rank)
    torch.save(cases(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()
