"""Compiles the Triton kernels for a GPU that is not there: `python ahead_of_time.py 80`.

The back end makes its real launches, on tensors without memory, and Triton is told to stop after
compiling each. Prints a line of JSON for each kernel that it compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dstl_ops._ops.plan import empty_results
from dstl_ops.backends import constants as codes
from dstl_ops.backends.interface import Kernel, Operands, Plan, Problem
from dstl_ops.backends.triton import _probe, gate, losses

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_everything():
    """Between them, these take both sides of every choice that is made at compile time."""

    def loss(plan, kernels, coral, count, width, dtype, classes=()):
        pairs = codes.RING_PAIRS if plan.algorithm == codes.DIFFERENCES else codes.ALL_PAIRS
        problem = Problem(
            codes.BY_ANY_CLASS if classes else codes.BY_DOMAIN, pairs, kernels, 1, coral
        )
        features = [empty(count, width, dtype=dtype)] * 2
        losses.Pass(
            problem, plan, features, Operands(*classes), empty_results(features, True)
        ).launch()

    _probe[1,]()
    plain = Kernel(codes.GAUSSIAN, (1.0, 2.0), (1.0, 1.0), 0.0, False)
    live = Kernel(codes.GAUSSIAN, (1.0, 2.0), (1.0, 3.0), 0.0, True)
    classes = empty(32, dtype=torch.int64), empty(32, 10, dtype=torch.bfloat16)
    retry = codes.FLOAT64, empty(dtype=torch.int32), True
    loss(Plan(codes.TILES, codes.FLOAT32), (plain,), 0, 32, 1, torch.bfloat16, classes)
    loss(Plan(codes.TILES, codes.FLOAT32), (live,), 1, 600, 512, torch.float32)
    loss(Plan(codes.TILES, *retry), (live,), 1, 600, 512, torch.float32)
    loss(Plan(codes.COVARIANCES, codes.FLOAT32), (), 1, 600, 512, torch.float32)
    loss(Plan(codes.COVARIANCES, *retry), (), 1, 600, 512, torch.float32)
    loss(Plan(codes.DIFFERENCES, codes.FLOAT32), (plain,), 0, 600, 512, torch.float32)

    for length, dtype, carries in (2048, torch.float16, True), (3, torch.float64, False):
        gates, cell = empty(8, 80, length, dtype=dtype), empty(8, 20, length, dtype=dtype)
        weight = empty(4, 2, 7, dtype=torch.promote_types(dtype, torch.float32))
        gate.forward(gates, cell, weight)
        gate.backward(gates, cell, weight, cell, cell if carries else None)


def compile_launches(capability, launch):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[id(kernel)] = kernel

    triton.JITFunction.run = compile_only
    launch()
    return compiled.values()


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(registers),
        "stack_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "has_tf32": ".tf32" in ptx,
        "has_float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d", ptx)),
    }


if __name__ == "__main__":
    for kernel in compile_launches(int(sys.argv[1]), launch_everything):
        print(json.dumps(describe(kernel)))
