"""Torch's private names, the ops' registry, and the order of imports."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_vmf
from torch_vmf._core.op import Op, Scalars
from torch_vmf._tensors import torch_internals

PACKAGE = Path(torch_vmf.__file__).parent
SOURCES = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
PRIVATE_NAMES = re.findall(
    r'_find\(\s*"([\w.]+)"', SOURCES[PACKAGE / "_tensors" / "torch_internals.py"]
)

# The named attributes are hidden only while the package looks for them: torch itself needs them.
WITHOUT_NAMES = """
import functools, math, sys, torch
reduce = functools.reduce
def hiding(function, path, *start):
    if function is getattr and ".".join(path) in sys.argv[1:]:
        raise AttributeError
    return reduce(function, path, *start)
functools.reduce = hiding
import torch_vmf as tv
functools.reduce = reduce
assert sorted(tv._tensors.torch_internals.MISSING) == sorted(sys.argv[1:])
loc, k = torch.eye(3)[2].requires_grad_(), torch.tensor(5.0, requires_grad=True)
with tv.use_backend("portable"):
    law = tv.VonMisesFisher(loc, k)
    (law.log_prob(torch.tensor([0.0, 0.6, 0.8])) + 0 * law.rsample().sum()).backward()
assert abs(k.grad - (1 - 1 / math.tanh(5))) < 1e-6 and abs(loc.grad[1] - 3) < 1e-5
"""


def test_this_torch_has_every_private_name():
    assert len(PRIVATE_NAMES) >= 10 and not torch_internals.MISSING


def test_no_other_module_uses_one():
    pattern = r"torch(\.\w+)*\._[A-Za-z]|from torch\S* import _"
    users = [path.name for path, source in SOURCES.items() if re.search(pattern, source)]
    assert set(users) <= {"torch_internals.py"}


def test_the_general_route_serves_without_them():
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES, *PRIVATE_NAMES], check=True, timeout=240)


def test_ops_of_one_name_do_not_replace_each_other():
    def declare(name):
        return type("Mean", (Op,), {"__annotations__": {"x": Scalars}}, name=name)

    assert declare("first").registered != declare("second").registered
    with pytest.raises(RuntimeError, match="same name"):
        declare("first")


# From the ground up. The names that are not here are the distributions, which come at "*".
LAYERS = "_tensors _backends constraints _core _symmetric _saw _quadratic _frames _exponential"
LAYERS = f"{LAYERS} estimation * mixture __init__ plot pyro sklearn".split()


def layer(path):
    name = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    name = "_symmetric" if name == "radial" else name  # It is public, and pickles name it.
    return LAYERS.index(name if name in LAYERS else "*")


def test_imports_run_down_the_layers_and_form_no_cycle():
    def modules(base, names):
        for name in ["", *names]:
            for path in (base / name).with_suffix(".py"), base / name / "__init__.py":
                if path in SOURCES:
                    yield path

    graph = {path: set() for path in SOURCES}
    for path, source in SOURCES.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                names = [alias.name for alias in node.names]
                found = set(modules(base, names))
                if all(set(modules(base / name, [])) for name in names):
                    found.discard(base / "__init__.py")  # Only submodules were asked for.
                graph[path] |= found
    assert sum(map(len, graph.values())) > 300
    graphlib.TopologicalSorter(graph).prepare()
    assert not [(path, used) for path in graph for used in graph[path] if layer(used) > layer(path)]


def test_packages_hold_exports_alone():
    for path in PACKAGE.rglob("__init__.py"):
        kinds = {type(node) for node in ast.walk(ast.parse(SOURCES[path]))}
        assert not kinds & {ast.FunctionDef, ast.ClassDef}, path
