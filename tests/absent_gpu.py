"""Launch the kernels on a GPU that is not there: `python tests/absent_gpu.py 90` for sm_90.

Only Triton's driver is replaced. So its own dispatch specialises the arguments and compiles as far
as machine code, exactly as for a real device. Each launch is printed as a line of JSON.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_vmf._backends import choice
from torch_vmf._core import rows as direction
from torch_vmf._frames import nearest
from torch_vmf._quadratic import bingham_sample, kent, kent_fit, kent_frame, kent_sample, small
from torch_vmf._quadratic.spectrum import FORMS
from torch_vmf._symmetric import angle, normalizer, sample, versine
from torch_vmf._tensors.precision import FLOAT_DTYPES, result_dtype


class Driver:
    def __init__(self, capability):
        self.capability, self.utils, self.stream, self.case = capability, self, 1, ""

    def get_current_device(self):
        return -1  # the index of tensors that are on no GPU

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 48 * 1024}

    def load_binary(self, name, cubin, shared, device):
        """Returns the machine code's resources and listing in place of a function's handle."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            command += ["-sass"] * (self.case in ("usual", "alignment", "step"))  # which is slow
            return (
                name,
                subprocess.check_output(command, text=True, stderr=subprocess.STDOUT),
                0,
                0,
                1024,
            )

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(programs, y, z, stream, code, *args):
            record = {
                "case": self.case,
                "kernel": metadata.name,
                "variant": metadata.hash,
                "stream": stream,
                "programs": programs,
                "types": source.signature,
                "stack": int(re.search(r"STACK:(\d+)", code)[1]),
                "registers": int(re.search(r"REG:(\d+)", code)[1]),
                "instructions": re.findall(r"/\*\w+\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code),
            }
            print(json.dumps(record))

        return launch


def draw(loc, rows, family="vmf"):
    k = torch.empty((), dtype=result_dtype(loc.dtype)).expand(rows)
    return sample.Sample(loc, k, torch.empty((), dtype=torch.int64), None, family, False).forward()


def launch_every_kernel(dtype, dim, family, natural):
    loc, wide = torch.empty(5, dim, dtype=dtype), result_dtype(dtype)
    k, seed = torch.empty(3, 1, dtype=dtype).expand(3, 5), torch.empty((), dtype=torch.int64)
    op = sample.Rsample if dtype == wide else sample.RsampleInHalf
    x, t, *chord = op(loc, k, seed, None, family, natural).forward()
    sample.SampleBackward(x, x, loc, k, t, family, True, bool(chord), natural).forward()
    angle.DrawAngle(k, seed, None, family, dim, wide).forward()
    normalizer.Term(k, "vmf", dim, "kl", wide).forward()
    versine.Versine(x[:, :1], loc, wide).forward()
    versine.VersineBackward(
        versine.Versine(x, loc, wide).forward(), None, loc, x, None, natural
    ).forward()
    direction.Scale(loc, direction.Length(loc).forward(), True).forward()


def launch_step(dtype, dim):
    """The kernels of a training step, with aligned tensors."""
    loc, k = torch.empty(256, dim, dtype=dtype), torch.empty(256)
    op = sample.Rsample if dtype == torch.float32 else sample.RsampleInHalf
    x, t, *chord = op(loc, k, torch.empty((), dtype=torch.int64), None, "vmf", False).forward()
    sample.SampleBackward(x, x, loc, k, t, "vmf", True, bool(chord), False).forward()


def launch_small_matrices(form, size, dim):
    natural = torch.empty(5, size, size, dtype=torch.float64)
    spectrum, x = natural.new_empty(5, dim + 1, dim), natural.new_empty(5, dim)
    small.Summarize(natural, form, True, False).forward()
    small.covariance(FORMS[form], spectrum, natural)
    seed = torch.empty((), dtype=torch.int64)
    bingham_sample.SampleSmallBingham(natural, spectrum, x[:, 0], seed, None, form).forward()
    bingham_sample.Pullback(spectrum, x, x).forward()
    nearest._ORTHONORMALIZE(torch.empty(5, 9))
    small._products_job(dim)(x)


def launch_kent():
    frame, x, k = torch.empty(5, 3, 3), torch.empty(5, 3).double(), torch.empty(5)
    for order in range(3):
        kent.KentTerms(k, k, "kl", order).forward()
    kent_sample.SampleKent(k, k, k, torch.empty((), dtype=torch.int64), None).forward()
    kent_sample.Velocity(k, k, x).forward()
    kent_frame.Turn(frame, x).forward()
    kent_frame.TurnBackward(frame, x, x).forward()
    kent_frame.Exponent(frame, x, k, k).forward()
    kent_frame.ExponentBackward(frame, x, k, k, k).forward()
    kent_fit.newton_step(x.new_empty(5, 11), x.new_empty(5, 12), k)


def main(capability):
    driver = Driver(capability)
    triton.runtime.driver.set_active(driver)
    torch.set_default_device("meta")
    choice.backend_for = small.backend_for = lambda tensor: "triton"

    # Between them, the two architectures see rows below a warp, odd ones, and some beyond a block.
    dims = [3, 2, 1001, 9000] if capability < 90 else [9001, 8, 33, 2]
    sources = [("vmf", False), ("vmf", True), ("given", False), ("power", False)]
    for dtype, dim, source in zip(FLOAT_DTYPES, dims, sources, strict=True):
        driver.case = str(dtype)
        launch_every_kernel(dtype, dim, *source)

    driver.case = "kent"
    if capability != 80:
        launch_kent()
    driver.case = "step"
    launch_step(*((torch.float32, 64) if capability == 90 else (torch.bfloat16, 768)))
    driver.case = "small matrices"
    launch_small_matrices(
        *{75: ("axes", 4, 4), 80: ("axes", 2, 2), 90: ("rotations", 3, 4)}[capability]
    )
    driver.case = "families"
    for family in ("power", "cauchy", "watson"):
        normalizer.Term(torch.empty(5), family, 8, "kl", torch.float32).forward()
    driver.case = "orders"
    for order in range(12):
        normalizer.Term(torch.empty(5), "vmf", 2 * order + 2, "log_peak", torch.float64).forward()

    driver.case = "usual"
    loc = torch.empty(65, dtype=torch.float32 if capability == 90 else torch.bfloat16)
    draw(loc[:-1], 2**20)
    driver.case, driver.stream = "on another stream", 2
    draw(loc[:-1], 2**20)
    driver.case = "alignment"
    draw(torch.empty(4), 1, "given")
    draw(torch.empty(5)[1:], 1, "given")
    driver.case = "huge"
    draw(torch.empty(4), 2**32 + 1, "given")
    driver.case = "empty"
    draw(loc, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
