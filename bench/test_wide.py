"""What nothing was tuned to: shapes drawn at random, extreme ones, and other ways to call."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import pytest
import rivals
import torch
from dstl_ops.backends.cpu import CpuBackend
from machine import DEVICE
from workloads import Shape, choose, loss_arguments, operations, step_arguments, training_step

import dstl_ops
from dstl_ops.backends import selection

pytestmark = pytest.mark.parametrize("contender", ["dstl_ops", "eager", "compiled"])

Case = tuple[str, Shape, int]  # op, shape, classes

EXTREMES: list[Case] = [
    ("lmmd", (2, 2, 1), 2),
    ("lmmd", (3, 4000, 80), 10),
    ("lmmd", (16, 16, 25_000), 10),
    ("lmmd", (1024, 1024, 128), 1000),
    ("mk_mmd", (3000, 3000, 1), 2),
    ("coral", (50_000, 50_000, 80), 2),
]
DTYPES = {"float64": torch.float64, "float16": torch.float16, "bfloat16": torch.bfloat16}
SETTINGS = ["default", *DTYPES, "forward only", "one thread", "AVX2", "inside torch.compile"]


def draw(per_op: int = 4) -> Iterator[Case]:
    generator = random.Random(0)

    def log_uniform(least: int, most: int) -> int:
        return round(least * (most / least) ** generator.random())

    for op in rivals.PLAIN:
        for _ in range(per_op):
            shape = log_uniform(8, 2000), log_uniform(8, 2000), log_uniform(8, 4000)
            yield op, shape, log_uniform(2, 100)


@pytest.mark.parametrize(
    ("table", "case"),
    [*(("drawn shapes", case) for case in draw()), *(("extremes", case) for case in EXTREMES)],
    ids=str,
)
def test_shape(measure: Callable[..., None], table: str, case: Case, contender: str) -> None:
    op, (n, m, width), classes = case
    loss = choose(contender, getattr(dstl_ops, op), rivals.PLAIN[op])
    name = f"{op}, {n} + {m} × {width}" + f", {classes} classes" * (op in ("lmmd", "jmmd"))
    step = training_step(loss, *loss_arguments(*case))
    measure(step, table, name, contender, operations=operations(op, (n, m, width)))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("op", ["lmmd", "sa_convlstm_step"])
def test_setting(
    measure: Callable[..., None],
    monkeypatch: pytest.MonkeyPatch,
    request: pytest.FixtureRequest,
    op: str,
    setting: str,
    contender: str,
) -> None:
    dtype = DTYPES.get(setting, torch.float32)
    if op == "lmmd":
        plain, (arguments, leaves) = rivals.lmmd, loss_arguments(op, (200, 150, 300), dtype=dtype)
        upstream = None
    else:
        plain, (leaves, upstream) = rivals.step, step_arguments((48, 24, 100), dtype)
        arguments = leaves
    ours = getattr(dstl_ops, op)

    if setting == "inside torch.compile":
        ours = torch.compile(ours, fullgraph=True)
    if setting == "one thread":
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
    if setting == "AVX2":  # the rivals keep the widest instructions that the CPU has
        if DEVICE.type != "cpu" or "avx2" not in CpuBackend().module.kernels:
            pytest.skip("needs a CPU with AVX2")
        backend = CpuBackend("avx2")
        monkeypatch.setattr(selection, "_best_for", lambda device: backend)

    call = choose(contender, ours, plain)

    def both_passes() -> object:
        return torch.autograd.grad(call(*arguments), leaves, upstream)

    forward = torch.no_grad()(lambda: call(*arguments))
    step = forward if setting == "forward only" else both_passes
    measure(step, "settings", f"{op}, {setting}", contender)
