"""Whatever a release stored opens, whole, in this one.

`python tests/test_stored.py` writes the files that this version lacks. No file ever changes.
"""

from importlib.metadata import version
from pathlib import Path

import programs
import pytest
import torch
from storable import record, storables, values_of
from torch.testing import assert_close

import torch_vmf as tv
import torch_vmf.pyro as tvp

FOLDER = Path(__file__).parent / "stored"
OTHERS = FOLDER / "others"


def laws():
    loc, k = torch.tensor([[0.6, 0.0, 0.8], [0.0, -1.0, 0.0]]), torch.tensor([0.5, 40.0])
    natural, found = torch.arange(9.0).view(3, 3) - 3, {}
    for module in (tv, tvp):
        vmf, mixture = module.VonMisesFisher(loc, k), module.VonMisesFisherMixture(k / 20, loc, k)
        mixture.convergence = tv.mixture.Convergence(True, 2, (0.5, 0.75))
        some = [
            vmf.expand((4, 2)),
            module.VonMisesFisher.from_natural(k[:, None] * loc, validate_args=False),
            module.SphericalUniform(3, dtype=torch.float64),
            module.PowerSpherical(loc.half(), k),
            module.Saw(loc, k, torch.asinh),
            mixture,
            module.MatrixVonMisesFisher(natural[:, :2].clone()),
            module.MatrixFisherSO3(natural),
            vmf.angle,
            *module.dot_product_laws(5),
            module.VonMisesFisher.from_direction(3 * loc, k),
            module.Watson(loc, 20 - k),
            module.Bingham(natural),
            module.Kent(torch.eye(3), k, k / 4),
            module.StiefelUniform(4, 2),
            module.SphericalCauchy(loc, k),
        ]
        found |= {f"{module.__name__} {index}": law for index, law in enumerate(some)}
    return found


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_stored_laws_equal_new_ones(path):
    new = laws()
    for name, stored in torch.load(path, weights_only=False).items():
        assert (type(stored), repr(stored)) == (type(new[name]), repr(new[name]))
        facts = []
        for law in (stored, new[name]):
            x = law.sample((3,), generator=torch.Generator().manual_seed(0))
            report = getattr(law, "convergence", None)
            facts.append([x, law.log_prob(x), law.mean, law._validate_args, report])
        assert_close(*facts, rtol=0, atol=0, msg=name)


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        pytest.param(name, *stored, id=f"{path.stem} {name}")
        for path in sorted(OTHERS.glob("*.pt"))
        for name, stored in torch.load(path).items()
    ],
)
def test_other_stored_things_keep_their_values(name, data, expected):
    assert_close(values_of(storables()[name], data), expected)


@pytest.mark.parametrize("pattern", ["{}.pt", "others/{}.pt", "{}.pt2"])
def test_this_version_has_its_file(pattern):
    assert (FOLDER / pattern.format(version("torch-vmf"))).exists()


if __name__ == "__main__":
    others = {name: record(case) for name, case in storables().items()}
    for folder, content in ((FOLDER, laws()), (OTHERS, others)):
        if not (path := folder / f"{version('torch-vmf')}.pt").exists():
            torch.save(content, path)
    if not (path := FOLDER / f"{version('torch-vmf')}.pt2").exists():
        programs.save(programs.exported(), path)
