"""One rank of test_parallel.py: it trains modules that pass laws, and saves their parameters."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_vmf as tv

HEADS = {
    "vmf": lambda out: tv.VonMisesFisher.from_direction(out[:, :3], out[:, 3].exp()),
    "one concentration": lambda out: tv.PowerSpherical.from_direction(out[:, :3], 2.0),
    "mixture": lambda out: tv.VonMisesFisherMixture.from_direction(
        out[:, :2], out[:, 2:8].unflatten(1, (2, 3)), 3.0
    ),
    "bingham": lambda out: tv.Bingham(out.unflatten(1, (3, 3))),
}
if hasattr(torch.jit, "trace"):  # Pyro needs TorchScript.
    from torch_vmf.pyro import VonMisesFisher

    HEADS["pyro"] = lambda out: VonMisesFisher.from_natural(out[:, :3])
    HEADS["masked event"] = lambda out: (
        VonMisesFisher.from_natural(out[:, None, :3]).mask(out[:, 3:4] > 0).to_event(1)
    )


class Encoder(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.layers, self.head = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 9)), head

    def forward(self, features):
        return self.head(self.layers(features))


class Scorer(nn.Module):
    """It takes laws as arguments."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, law, prior, features):
        x = nn.functional.normalize(self.layer(features), dim=-1)
        return (prior.log_prob(x) - law.log_prob(x.view(-1, *law.event_shape))).mean()


def train(head, wrap=lambda module: module, rows=slice(None)):
    torch.manual_seed(0)
    features = torch.randn(8, 5).double()[rows]
    encoder, scorer = wrap(Encoder(HEADS[head]).double()), wrap(Scorer().double())
    parameters = [*encoder.parameters(), *scorer.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with tv.use_backend("portable"):
            scorer(encoder(features), tv.SphericalUniform(3), features).backward()
        optimizer.step()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in parameters]


def fit_by_labels(rows=slice(None), group=None):
    """The last class is tight, and all its rows are on rank 1."""
    labels, kappa = torch.tensor([0, 1, 1, 2, 0, 2, 1, 0]), torch.tensor([3, 30, 1e12]).double()
    with tv.use_backend("portable"):
        law = tv.VonMisesFisher(torch.eye(3).double(), kappa)[labels]
        x = law.sample(generator=torch.Generator().manual_seed(0))
        law = tv.VonMisesFisher.fit(x[rows], labels=labels[rows], group=group)
    return law.loc, law.concentration


WRAPPERS = {
    "fsdp": lambda module: fully_shard(module, mesh=init_device_mesh("cpu", (2,))),
    "static": lambda module: DistributedDataParallel(module, static_graph=True),
    "unused": lambda module: DistributedDataParallel(module, find_unused_parameters=True),
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    store, limit = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, limit, world_size=2, rank=rank)
    rows = slice(rank, None, 2)
    found = {(h, name): train(h, wrap, rows) for h in HEADS for name, wrap in WRAPPERS.items()}
    found["labels"] = fit_by_labels(rows, dist.group.WORLD)
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()
