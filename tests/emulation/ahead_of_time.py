"""Compiles the Triton kernels for a GPU that is not there: `python ahead_of_time.py 80`.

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
from dstl_ops.backends.triton import _probe, blocks, gate, losses

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernel(family, weights=(1.0, 1.0), **options):
    return Kernel(family, (1.0, 2.0), weights, options.pop("bandwidth", 0.0), **options)


GAUSSIANS = kernel(codes.GAUSSIAN)
LIVE = kernel(codes.GAUSSIAN, (1.0, 3.0), live=True)


def loss(
    kernels=(GAUSSIANS,),
    width=512,
    *,
    coral=0.0,
    pairs=codes.ALL_PAIRS,
    algorithm=codes.TILES,
    precision=codes.FLOAT32,
    dtype=torch.float32,
    on_tensor_cores=True,
    **operands,
):
    weighting = codes.BY_ANY_CLASS if "labels" in operands else codes.BY_DOMAIN
    problem = Problem(weighting, pairs, kernels, 1.0, coral)
    has_retry = coral or precision == codes.HALF_PRODUCTS
    flag = empty(dtype=torch.int32) if has_retry else None
    plan = Plan(algorithm, precision, flag, is_retry=precision == codes.FLOAT64)
    features = [empty(600, width, dtype=dtype)] * 2 * max(len(kernels), 1)
    results = empty_results(features, True)
    losses.discrepancy(on_tensor_cores, problem, plan, features, Operands(**operands), results)


def two_sample_test():
    problem = Problem(codes.BY_DOMAIN, codes.DISTINCT_PAIRS, (GAUSSIANS,), 1.0, 0.0)
    features, starts = torch.zeros(2, 60, 80), torch.tensor([0, 60, 120])
    blocks.sum_blocks(problem, Plan(codes.TILES, codes.FLOAT32), features, Operands(), starts)


def gate_step(length, dtype, carries):
    gates, cell = empty(8, 80, length, dtype=dtype), empty(8, 20, length, dtype=dtype)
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
RING = {"pairs": codes.RING_PAIRS, "algorithm": codes.DIFFERENCES, "on_tensor_cores": False}
RETRY = {"precision": codes.FLOAT64, "coral": 1.0, "on_tensor_cores": False}

# Between them, these take both sides of every choice that is made at compile time.
CALLS = {
    "probe": lambda: _probe[1,](),
    "lmmd-64": lambda: loss(width=64, **CLASSES),
    "mk_mmd-80": lambda: loss(width=80),
    "mk_mmd-128": lambda: loss(width=128),
    "half-128": lambda: loss(width=128, precision=codes.HALF_PRODUCTS, dtype=torch.bfloat16),
    "cor_mmd-64": lambda: loss((LIVE,), 64, coral=1.0),
    "mk_mmd-512": loss,
    "half-512": lambda: loss(precision=codes.HALF_PRODUCTS),
    "coral-512": lambda: loss((), coral=1.0),
    "covariances": lambda: loss((), coral=1.0, algorithm=codes.COVARIANCES),
    "test": two_sample_test,
    "jmmd": lambda: loss(
        JOINT, pairs=codes.DISTINCT_PAIRS, weights=ROW_WEIGHTS, bandwidths=BANDWIDTHS
    ),
    "ring": lambda: loss((kernel(codes.RATIONAL_QUADRATIC), kernel(codes.ENERGY)), 1, **RING),
    "plain": lambda: loss(on_tensor_cores=False, **CLASSES),
    "cor_mmd-retry": lambda: loss((LIVE,), **RETRY),
    "covariances-retry": lambda: loss((), algorithm=codes.COVARIANCES, **RETRY),
    "gate": lambda: gate_step(2048, torch.float16, True),
    "gate-float64": lambda: gate_step(3, torch.float64, False),
}


def compile_calls(capability, calls, names):
    """Yields each call with every kernel that it is the first to need. `names` may narrow those."""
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
        if not names or self.__name__ in names:
            kernel = run(self, *arguments, warmup=True, **options)
            compiled[id(kernel)] = kernel

    triton.JITFunction.run = compile_only
    for call in calls:
        known = len(compiled)
        CALLS[call]()
        yield from ((call, kernel) for kernel in list(compiled.values())[known:])


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [CUOBJDUMP, "-res-usage", "-sass", cubin.name]
        path = {"PATH": str(CUOBJDUMP.parent)}  # where it finds nvdisasm
        dump = subprocess.check_output(command, text=True, env=path, stderr=subprocess.DEVNULL)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump).groups()
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\w+)", dump)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(registers),
        "stack_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "instructions": len(instructions),
        "HMMA": instructions.count("HMMA"),
        "HGMMA": instructions.count("HGMMA"),
        "has_tf32": ".tf32" in ptx,
        "has_float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d", ptx)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--kernels", nargs="+", help="compile only the kernels of these names")
    chosen = parser.parse_args()
    for call, compiled in compile_calls(chosen.capability, chosen.calls, chosen.kernels):
        print(json.dumps({"call": call, **describe(compiled)}), flush=True)
