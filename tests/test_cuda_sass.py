"""The machine code of the built CUDA extension, for each architecture with tensor cores."""

import importlib.util
import os
import re
import subprocess
from functools import cache
from itertools import takewhile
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
    start: int = 0

    def count(self, pattern):
        return sum(bool(re.search(pattern, x)) for x in self.instructions)

    def loops(self):
        for end, instruction in enumerate(self.instructions):
            if target := re.search(r"\bBRA .*0x([0-9a-f]+)", instruction):
                begin = int(target[1], 16) // 16 - self.start
                if 0 <= begin <= end:
                    body = self.instructions[begin : end + 1]
                    yield self._replace(instructions=body, start=self.start + begin)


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


def test_spills_are_few_and_stay_out_of_the_products(architecture):
    """Small tiles spill in their epilogue, which buys a third block for each multiprocessor."""
    for name, kernel in disassemble(architecture).items():
        assert kernel.stack_bytes <= 112, name
        for loop in kernel.loops():
            is_product = loop.count("LDSM") and not any(
                x.count("LDSM") for x in loop.loops() if x != loop
            )
            assert not (is_product and loop.count(r"\bSTL\b")), name


def test_static_shared_memory_leaves_room_for_the_stages(architecture):
    staged = [x for x in kernels(architecture, "") if x.count("LDGSTS")]
    assert max(x.shared_bytes for x in staged) <= STATIC_SHARED_BYTES


def test_a_kernel_that_may_start_early_touches_no_memory_before_it_waits(architecture):
    for name, kernel in disassemble(architecture).items():
        head = takewhile(lambda x: "ACQBULK" not in x, kernel.instructions)
        early = kernel._replace(instructions=list(head))
        waits_first = not early.count(r"\b(LDG|LDGSTS|LD|STG|ST|ATOMG?|REDG?|BRA|EXIT)\b")
        assert waits_first == (architecture == "sm_90"), name


def test_no_kernel_has_a_float_atomic(architecture):
    atomics = [
        x
        for kernel in kernels(architecture, "")
        for x in kernel.instructions
        if re.search(r"\b(ATOM|RED)[GS]?\.", x) and not x.count("BAR.")
    ]
    assert atomics
    assert [x for x in atomics if re.search(r"\.(B?F\d|CAS)", x)] == []


@pytest.mark.parametrize("name", ["pair_forward", "pair_gradient"])
def test_a_large_tile_spends_its_instructions_on_products(architecture, name):
    """A run of a warp's product: 48 matrix instructions, 64 additions and 12 loads."""
    for kernel in kernels(architecture, name, f"{SPLIT}.*Li128E"):
        runs = [x for x in kernel.loops() if x.count("HMMA") == 48 and not x.count("LDGSTS")]
        assert min(len(x.instructions) - x.count("NOP") for x in runs) <= 48 + 64 + 12 + 40


@pytest.mark.parametrize(
    "name", ["4pack", "sum_rows", "finish_region", "pair_gradient", "sum_planes"]
)
def test_rows_are_moved_16_bytes_at_a_time(architecture, name):
    for kernel in kernels(architecture, name):
        assert kernel.count(r"LDG\.E\.128") and kernel.count(r"STG\.E\.128")


@pytest.mark.parametrize(
    "name",
    [
        "pair_forward",
        "pair_gradient",
        "sum_narrow_rows",
        "sum_covariances",
        "covariance_gradient",
    ],
)
def test_products_use_the_matrix_instructions(architecture, name):
    for kernel in kernels(architecture, name, "TensorCores"):
        assert kernel.count(r"HMMA\.16816\.F32") and kernel.count("LDSM") and kernel.count("LDGSTS")


def test_half_products_go_twice_as_deep_in_two_thirds_of_the_instructions(architecture):
    (kernel,) = kernels(architecture, "pair_gradient", f"{HALF}.*Li128E")
    assert any(x.count("HMMA") == 32 and x.count("LDSM") == 12 for x in kernel.loops())


def test_the_fma_kernels_use_no_tensor_cores(architecture):
    assert not any(x.count("[HD]MMA") for x in kernels(architecture, "3FmaI"))


def test_a_gaussian_takes_one_exponential_and_three_more_instructions(architecture):
    for kernel in kernels(architecture, "pair_forward", f"({SPLIT}|{HALF}|{FMA}).*LossReduction"):
        loops = [x for x in kernel.loops() if x.count("MUFU") == x.count("MUFU.EX2") == 8]
        loop = min(loops, key=lambda x: len(x.instructions))
        assert len(loop.instructions) <= 8 * 4 + 8
        assert loop.count(r"\bLDS") and not loop.count(r"\bLDG?\b")
