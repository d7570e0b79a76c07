"""The kernels compile for sm_75 and sm_90, to code that is fit to be fast. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
KERNELS = (
    "_draw _backward _draw_angles _map _paired _from_cosines _versine_backward _lengths _scale"
)


def named(launches, case):
    return [launch for launch in launches if launch["case"] == case]


def count(launch, *prefixes):
    return sum(instruction.startswith(prefixes) for instruction in launch["instructions"])


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_compiled_launches(capability):
    """One test, so that parallel workers do not each compile everything."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only takes time
    command = [sys.executable, TESTS / "absent_gpu.py", str(capability)]
    output = subprocess.check_output(command, env=environment, text=True)
    launches = [json.loads(line) for line in output.splitlines()]

    for dtype in ("float64", "float32", "bfloat16", "float16"):
        kernels = {launch["kernel"] for launch in named(launches, f"torch.{dtype}")}
        assert kernels == set(KERNELS.split())
    assert max(launch["registers"] for launch in launches) < 255

    # Spilt registers go to the stack, which only the library's float64 sine uses otherwise.
    stacked = {(launch["case"], launch["kernel"]) for launch in launches if launch["stack"]}
    assert stacked <= {("torch.float64", "_draw")}
    step = named(launches, "step")
    assert [(count(launch, "STL"), count(launch, "STG") > 0) for launch in step] == [(0, True)] * 3
    assert len({launch["variant"] for launch in named(launches, "orders")}) == 1
    assert len(named(launches, "families")) == 3
    assert len(named(launches, "small matrices")) == 6
    assert len(named(launches, "kent")) == 11 * (capability != 80)

    # 32 entries a thread, drawn once, stored 16 bytes at a time, and with no float64 arithmetic.
    (usual,) = named(launches, "usual")
    assert count(usual, "MUFU.SIN") == 16
    assert count(usual, "STG.E.128") == count(usual, "STG") > 0
    assert count(usual, "DFMA", "DADD") == 0
    assert usual["registers"] <= 128

    (again,) = named(launches, "on another stream")
    assert (again["variant"], usual["stream"], again["stream"]) == (usual["variant"], 1, 2)
    aligned, misaligned = named(launches, "alignment")
    assert count(aligned, "LDG.E.128") > 0 == count(misaligned, "LDG.E.128")
    (huge,) = named(launches, "huge")
    assert (huge["types"]["total"], huge["programs"]) == ("i64", 2**27 + 1)
    assert not named(launches, "empty")


def test_the_short_run_stays_short_and_needs_no_optional_package():
    """A case compiles two new kernels on average, in a few seconds each."""
    code = (
        "import sys, pytest\n"
        "sys.modules |= dict.fromkeys('pyro mlxtend sklearn matplotlib pandas onnx'.split())\n"
        "sys.exit(pytest.main('-m on_device --device cuda --collect-only -q'.split()))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=TESTS.parent, text=True)
    cases = [line for line in output.splitlines() if "::" in line]
    assert cases[0].startswith("tests/backends/test_gpu.py")
    assert len(cases) <= 220
