"""The few calls that bench/gpu.sh runs under compute-sanitizer: the cases of the self-check.

The sanitizer is slow, so inputs are made and results are judged on the CPU. The GPU then runs
almost nothing but our kernels.
"""

import pytest
import torch
from emulation import DryCudaBackend

import dstl_ops
from dstl_ops._ops import selfcheck

CPU = torch.device("cpu")
H100 = 132  # multiprocessors
# The layer adds only cuDNN's convolutions to the gate step.
CASES = [x for x in selfcheck.cases(selfcheck.PANEL_ROWS["cuda"]) if x.op != selfcheck.LAYER]
# Without a GPU, one small case of each kind keeps this file in working order.
REHEARSED = CASES[0], next(x for x in CASES if x.op == selfcheck.STEP and x.shape[0] == 1)


@pytest.mark.parametrize(
    ("backend_name", "case"),
    [(name, case) for name in ("gpu-cuda", "gpu-triton") for case in CASES]
    + [(name, case) for name in ("emulated", "interpreted") for case in REHEARSED],
    ids=lambda value: str(value).replace(" ", "-"),
)
def test_case(device, case):
    found = selfcheck.prepare(dstl_ops, case, device)()
    with dstl_ops.use_backend("cpu"):
        truth = selfcheck.prepare(dstl_ops, case, CPU, torch.float64)()
    for error, bound in zip(selfcheck.errors(found, truth), selfcheck.bounds(case), strict=True):
        assert error <= bound


@pytest.mark.parametrize("op", ["lmmd", "mk_mmd", "jmmd"])
def test_the_largest_cases_take_several_panels(choose, op):
    def launches(shape):
        dry = choose(DryCudaBackend(H100))
        selfcheck.prepare(dstl_ops, selfcheck.Case(op, shape), CPU)()
        return dry.queue.launches

    n, m, width = max(case.shape for case in CASES if case.op == op)
    assert launches((n, m, width)) > launches((n // 2, m // 2, width))
