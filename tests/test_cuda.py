"""What only the CUDA kernels have: their plans for a large GPU, and their machine code."""

import importlib.util
import os
import re
import subprocess
from functools import cache

import pytest
import torch
from cases import OPS, VARIANTS, assert_accurate, clustered, make
from emulation import DryCudaBackend, EmulatedCudaBackend

import dstl_ops

H100 = 132  # multiprocessors


@pytest.fixture
def dry(choose):
    return choose(DryCudaBackend(H100))


@pytest.mark.parametrize(
    ("multiprocessors", "shape"),
    [(H100, (70, 61, 530)), (H100, (40, 30, 2200)), (H100, (530, 40, 5)), (16, (150, 131, 400))],
    ids=str,
)
@pytest.mark.parametrize("op", ["lmmd", "jmmd", "cor_mmd"])
def test_blocks_share_long_sums(choose, multiprocessors, op, shape):
    choose(EmulatedCudaBackend(multiprocessors))
    case = make(op, *shape)
    assert_accurate(clustered(case, 0.02) if op == "lmmd" else case, "cpu")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_papers_batch_takes_three_launches(dry, variant):
    make(variant, 32, 32, 256).run()
    assert dry.queue.launches == 3


def test_the_gate_step_takes_one_launch_forward_and_two_backward(dry):
    shapes = (64, 80, 128), (64, 20, 128), (4, 2, 7)
    hidden, _ = dstl_ops.sa_convlstm_step(*(torch.empty(x, requires_grad=True) for x in shapes))
    assert dry.queue.launches == 1
    hidden.sum().backward()
    assert dry.queue.launches == 3


@pytest.mark.parametrize("op", OPS)
def test_100_000_rows_of_80_features_take_under_300_mb(dry, op):
    _, gradient = make(op, 50_000, 50_000, 80, classes=10).run()
    assert 0 < dry.workspace_bytes < 300e6 - gradient.nbytes


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("coral", (2_200_000, 2, 1)),
        ("mk_mmd-linear", (2_200_000, 2, 1)),
        ("cor_mmd", (2, 2, 4_300_000)),
    ],
    ids=str,
)
def test_grids_stay_within_their_limits(dry, variant, shape):
    """These have over 65,535 tiles on one side, which only a grid's first axis can number."""
    make(variant, *shape, classes=1).run()
    assert dry.queue.launches > 0


@cache
def cuobjdump(option):
    extension = importlib.util.find_spec("dstl_ops.backends._cuda")
    if extension is None:
        pytest.skip("dstl_ops was built without nvcc")
    program = pytest.importorskip("emulation.ahead_of_time").CUOBJDUMP
    env = os.environ | {"NVDISASM_PATH": str(program.parent)}
    return subprocess.check_output([program, option, extension.origin], text=True, env=env)


def test_the_built_kernels_spill_no_registers():
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", cuobjdump("-res-usage"))
    assert stacks
    assert [name for name, size in stacks if int(size)] == []


# Instructions of the hot float32 kernels. Each takes 16 bytes of the instruction cache.
BUDGETS = {
    "pair_forwardIf": 5000,
    "pair_gradientIf": 5000,
    "sum_rowsIf": 7000,
    "sum_covariancesIf": 1000,
    "covariance_gradientIf": 2500,
    "step_tilesIf": 4000,
}


@pytest.mark.parametrize("kernel", BUDGETS)
def test_hot_kernels_keep_to_their_budget(kernel):
    functions = [x for x in cuobjdump("-sass").split("Function : ") if kernel in x.split()[0]]
    counts = [len(re.findall(r"^\s+/\*[0-9a-f]{4,}\*/", x, re.M)) for x in functions]
    assert 100 < max(counts) <= BUDGETS[kernel]
