"""The machine code of the built CUDA extension, for each architecture with tensor cores."""

import importlib.util
import os
import re
import subprocess
from functools import cache
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])

# Parts of mangled names: the formats of csrc/cuda/gemm.
SPLIT, HALF, FMA = "TensorCoresILi2E", "TensorCoresILi1E", "FmaIfE"
# The most that a kernel with dynamic shared memory declares beside it.
STATIC_SHARED_BYTES = 11 << 10


class Kernel(NamedTuple):
    instructions: list[str]  # each takes 16 bytes of the instruction cache
    stack_bytes: int
    shared_bytes: int

    def count(self, pattern):
        return sum(bool(re.search(pattern, x)) for x in self.instructions)

    def loops(self):
        for end, instruction in enumerate(self.instructions):
            if target := re.search(r"\bBRA .*0x([0-9a-f]+)", instruction):
                yield self._replace(
                    instructions=self.instructions[int(target[1], 16) // 16 : end + 1]
                )


@cache
def disassemble(architecture):
    extension = importlib.util.find_spec("dstl_ops.backends._cuda")
    if extension is None:
        pytest.skip("dstl_ops was built without nvcc")
    program = pytest.importorskip("emulation.ahead_of_time").CUOBJDUMP
    env = os.environ | {"NVDISASM_PATH": str(program.parent)}

    def dump(option):
        command = [program, option, "-arch", architecture, extension.origin]
        return subprocess.check_output(command, text=True, env=env)

    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", dump("-res-usage"))
    sizes = {name: (int(stack), int(shared)) for name, stack, shared in usage}
    if not sizes:
        pytest.skip(f"dstl_ops was not built for {architecture}")
    functions = [x.split(maxsplit=1) for x in dump("-sass").split("Function : ")[1:]]
    return {
        name: Kernel(re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?);", code, re.M), *sizes[name])
        for name, code in functions
    }


def kernels(architecture, name, form=""):
    found = [x for key, x in disassemble(architecture).items() if re.search(f"{name}.*{form}", key)]
    assert found
    return found


def test_no_kernel_spills(architecture):
    assert [name for name, x in disassemble(architecture).items() if x.stack_bytes] == []


def test_static_shared_memory_leaves_room_for_the_stages(architecture):
    staged = [x for x in kernels(architecture, "") if x.count("LDGSTS")]
    assert max(x.shared_bytes for x in staged) <= STATIC_SHARED_BYTES


def test_no_kernel_has_a_float_atomic(architecture):
    atomics = [
        x
        for kernel in kernels(architecture, "")
        for x in kernel.instructions
        if re.search(r"\b(ATOM|RED)[GS]?\.", x) and not x.count("BAR.")
    ]
    assert atomics
    assert [x for x in atomics if not re.search(r"\.(INC|OR)\b", x)] == []


# The hot float32 kernels, in every format.
BUDGETS = {
    "pair_forward": 4000,
    "pair_fused": 5000,
    "pair_gradient": 2500,
    "finish_gradient": 1600,
    "multiply_columns": 1700,
    "sum_covariances": 800,
    "covariance_gradient": 3300,
    "4pack": 3200,
    "sum_rows": 6500,
    "step_tiles": 2700,
}


@pytest.mark.parametrize("name", BUDGETS)
def test_hot_kernels_keep_to_their_budget(architecture, name):
    found = kernels(architecture, name + "I", f"({SPLIT}|{HALF}|{FMA}|(?<=I)f)")
    assert 100 < max(len(x.instructions) for x in found) <= BUDGETS[name]


@pytest.mark.parametrize(
    "name",
    [
        "pair_forward",
        "pair_fused",
        "pair_gradient",
        "multiply_columns",
        "sum_covariances",
        "covariance_gradient",
    ],
)
def test_products_use_the_matrix_instructions(architecture, name):
    for kernel in kernels(architecture, name, "TensorCores"):
        assert kernel.count(r"HMMA\.16816\.F32") and kernel.count("LDSM") and kernel.count("LDGSTS")


def test_half_products_take_one_instruction_where_split_ones_take_three(architecture):
    split, half = (
        kernels(architecture, "pair_fused", f"{x}EELi8E")[0].count("HMMA") for x in (SPLIT, HALF)
    )
    assert split - half == 2 * 2 * (16 * 32 * 128) // (16 * 8 * 16)  # both products of one patch


def test_the_fma_kernels_use_no_tensor_cores(architecture):
    assert not any(x.count("[HD]MMA") for x in kernels(architecture, "3FmaI"))


@pytest.mark.parametrize("name", ["pair_forward", "pair_fused"])
def test_a_gaussian_takes_one_exponential_and_three_more_instructions(architecture, name):
    for kernel in kernels(architecture, name, f"({SPLIT}|{HALF}|{FMA})"):
        loops = [x for x in kernel.loops() if x.count("MUFU") == x.count("MUFU.EX2") == 8]
        loop = min(loops, key=lambda x: len(x.instructions))
        assert len(loop.instructions) <= 8 * 4 + 8
        assert loop.count(r"\bLDS") and not loop.count(r"\bLDG?\b")
