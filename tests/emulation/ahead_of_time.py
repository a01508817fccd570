"""Compiles the Triton kernels for an absent GPU: `python ahead_of_time.py 80`, or `gfx942`.

The back end makes its real launches, on tensors without memory, and Triton is told to stop after
compiling each. Prints a line of JSON for each kernel that it compiled.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dstl_ops._ops.plan import empty_results
from dstl_ops.backends import constants as codes
from dstl_ops.backends.interface import Kernel, Operands, Plan, Problem
from dstl_ops.backends.triton import blocks, gate, losses

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernel(family, weights=(1.0, 1.0), **options):
    return Kernel(family, (1.0, 2.0), weights, options.pop("bandwidth", 0.0), **options)


GAUSSIANS = kernel(codes.GAUSSIAN)


def loss(kernels=(GAUSSIANS,), width=512, pairs=codes.ALL_PAIRS, dtype=torch.float32, **operands):
    weighting = codes.BY_ANY_CLASS if "labels" in operands else codes.BY_DOMAIN
    problem = Problem(weighting, pairs, kernels, 1.0, 0.0)
    features = [empty(600, width, dtype=dtype)] * 2 * len(kernels)
    results = empty_results(features, True)
    losses.mmd(problem, Plan(codes.TILES, codes.FLOAT32), features, Operands(**operands), results)


def two_sample_test():
    problem = Problem(codes.BY_DOMAIN, codes.DISTINCT_PAIRS, (GAUSSIANS,), 1.0, 0.0)
    features, starts = torch.zeros(2, 60, 80), torch.tensor([0, 60, 120])
    blocks.sum_blocks(problem, Plan(codes.TILES, codes.FLOAT32), features, Operands(), starts)


def gate_step(dtype, carries):
    gates, cell = empty(8, 80, 64, dtype=dtype), empty(8, 20, 64, dtype=dtype)
    weight = empty(4, 2, 7, dtype=torch.promote_types(dtype, torch.float32))
    gate.forward(gates, cell, weight)
    gate.backward(gates, cell, weight, cell, cell if carries else None)


CLASSES = {"labels": empty(600, dtype=torch.int64), "probabilities": empty(600, 10)}
ROW_WEIGHTS = empty(1200, 3, dtype=torch.float64)
BANDWIDTHS = empty(2, dtype=torch.float64)
JOINT = (
    kernel(codes.LAPLACE, bandwidth=codes.TENSOR_BANDWIDTH, expects_probabilities=True),
    kernel(codes.POLYNOMIAL, bandwidth=1.0, power=3.0),
)

# Between them, these take both sides of every choice that is made at compile time.
CALLS = {
    "lmmd": lambda: loss(width=256, **CLASSES),
    "narrow": lambda: loss(width=3, **CLASSES),
    "half": lambda: loss((kernel(codes.RATIONAL_QUADRATIC, live=True),), dtype=torch.bfloat16),
    "float64": lambda: loss((kernel(codes.ENERGY),), dtype=torch.float64),
    "test": two_sample_test,
    "jmmd": lambda: loss(
        JOINT, pairs=codes.DISTINCT_PAIRS, weights=ROW_WEIGHTS, bandwidths=BANDWIDTHS
    ),
    "gate": lambda: gate_step(torch.float16, True),
    "gate-float64": lambda: gate_step(torch.float64, False),
}


def compile_calls(gpu, calls):
    """Yields each call with every kernel that it is the first to need."""
    target = GPUTarget("cuda", int(gpu), 32) if gpu.isdigit() else GPUTarget("hip", gpu, 64)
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
    for call in calls:
        known = len(compiled)
        CALLS[call]()
        yield from ((call, kernel) for kernel in list(compiled.values())[known:])


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        stack, has_products = re.search(r"ScratchSize: (\d+)", code)[1], "v_mfma" in code
    else:
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([CUOBJDUMP, "-res-usage", cubin.name], text=True)
        code = kernel.asm["ptx"]
        stack, has_products = re.search(r"STACK:(\d+)", usage)[1], "mma." in code
    return {
        "name": kernel.name,
        "stack_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "uses_tensor_cores": has_products,
        "has_tf32": bool(re.search(r"[._][tx]f32", code)),
        "has_float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d|atomic_\w*f\d", code)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu")
    parser.add_argument("calls", nargs="*", help=f"of {', '.join(CALLS)}; all by default")
    chosen = parser.parse_args()
    for call, compiled in compile_calls(chosen.gpu, chosen.calls or CALLS):
        print(json.dumps({"call": call, **describe(compiled)}), flush=True)
