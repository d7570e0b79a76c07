"""The docs' code runs and passes mypy, and their reference is complete."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import mpmath as mp
import pytest
import torch
from torch.nn.functional import softplus

import torch_vmf

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("torch_vmf/**/*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


def cases(names):
    return [
        pytest.param(name, marks=[pytest.mark.torchscript] * ("pyro" in name)) for name in names
    ]


@pytest.mark.parametrize("page", cases(BLOCKS))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("module", cases(MODULES))
def test_docstrings(module):
    result = doctest.testmod(importlib.import_module(module), extraglobs={"torch": torch})
    assert result.attempted and not result.failed


def test_pages_pass_mypy(tmp_path):
    files = []
    for page, blocks in BLOCKS.items():
        files.append(tmp_path / f"page_{Path(page).stem}.py")
        files[-1].write_text("\n".join(blocks), encoding="utf-8")
    command = [sys.executable, "-m", "mypy", "--pretty", *files]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "module",
    cases(["", ".special", ".constraints", ".matrix.constraints", ".plot", ".pyro", ".sklearn"]),
)
def test_every_public_name_is_listed(module):
    module = importlib.import_module("torch_vmf" + module)
    names = {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    assert names <= set(
        re.findall(r"`(\w+)`", (ROOT / "docs/choosing.md").read_text(encoding="utf-8"))
    )

    documented = set()
    for page in ROOT.glob("docs/reference/*.rst"):
        current = None
        directives = re.findall(r"\.\. (\w+):: (\S+)\n( +:members:)?", page.read_text("utf-8"))
        for directive, name, has_members in directives:
            current = name if directive.endswith("module") else current
            if current == module.__name__:
                documented |= names if directive == "automodule" and has_members else {name}
    assert names <= documented


def recipe_of(pattern):
    return re.search(pattern, (ROOT / "docs/recipes.md").read_text(encoding="utf-8"))[1]


def test_the_recipe_for_ive_keeps_its_digits(dtype):
    z = torch.tensor([0.5, 1e3, min(1e8, torch.finfo(dtype).max)], dtype=dtype)
    recipe = recipe_of(r"\| `ive\(v, z\)` \| `(.*)` \|")
    found = eval(recipe, {"special": torch_vmf.special, "v": 1.5, "z": z})
    with mp.workdps(30):
        exact = [float(mp.besseli(1.5, x) * mp.exp(-x)) for x in z.tolist()]
    assert found.tolist() == pytest.approx(exact, rel=2e-6, abs=0)


def test_the_recipe_for_a_concentration_does_not_overflow(dtype):
    raw = torch.tensor([-12.0, -6.0, 0.0, 6.0], dtype=dtype)
    found = eval(recipe_of(r"\nconcentration = (.*)"), {"softplus": softplus, "raw": raw})
    assert found.tolist() == pytest.approx((softplus(raw.double()) ** -2).tolist(), rel=2e-6, abs=0)
    posterior = torch_vmf.VonMisesFisher.from_direction(torch.ones(4, 16, dtype=dtype), found)
    assert posterior.entropy().isfinite().all()
