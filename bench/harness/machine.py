"""The device under test: its name, its measured ceilings and a call's peak memory. Linux only.

This is the only file of the benchmarks that uses private names of dstl_ops.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from dstl_ops.backends import selection

from .results import Machine

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# `gpu.sh --rehearse` sets this variable, to run a GPU's rows and contenders on the CPU.
GPU_PLAN = ON_GPU or os.environ.get("DSTL_BENCH_REHEARSAL") == "1"

# `make bench-avx2` sets this variable, which holds both torch and dstl_ops to those instructions.
HELD_TO_AVX2 = not ON_GPU and os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"

SURVEY_SECONDS = 90

LIBC = ctypes.CDLL(None)
M_ARENA_MAX = -8  # from malloc.h


def use_one_malloc_arena() -> None:
    """malloc_trim empties only the first arena, so peak_bytes would miss what others keep."""
    LIBC.mallopt(M_ARENA_MAX, 1)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets torch's float32 matmul precision. Below "highest", cuDNN may use TF32 too."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = precision != "highest"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def survey() -> Machine:
    """Repeated now and then, since ceilings from one busy moment would flatter every row."""
    return _survey(int(time.monotonic() / SURVEY_SECONDS))


@cache
def _survey(period: int) -> Machine:
    name = selection.select(DEVICE).describe()
    if not ON_GPU:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{model[1] if model else 'CPU'} ({name})"
    ceilings = _gpu_rates() if ON_GPU else _cpu_rates()
    section = "avx2" if HELD_TO_AVX2 else DEVICE.type
    return Machine(section, name, str(torch.__version__), ceilings | {"copy": _copy_rate()})


def _least_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(lambda: (work(), synchronize()), number=1, repeat=5))


def _gpu_rates() -> dict[str, float]:
    """Operations per second of a large matrix product, in each precision."""

    def rate(dtype: torch.dtype, precision: str) -> float:
        a = torch.randn(8192, 8192, dtype=dtype, device=DEVICE)
        with matmul_precision(precision):
            return 2 * len(a) ** 3 / _least_seconds(lambda: a @ a)

    return {
        "float32": rate(torch.float32, "highest"),
        "TF32": rate(torch.float32, "high"),
        "16-bit": rate(torch.bfloat16, "highest"),
    }


@cache
def _peak_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "peak.so")
        march = "-march=haswell" if HELD_TO_AVX2 else "-march=native"
        flags = ["-O3", march, "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_name("peak.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path], check=True)
        return ctypes.CDLL(str(path))


def _cpu_rates() -> dict[str, float]:
    """Operations per second of the fastest float32 and 16-bit instructions, from peak.cpp."""

    def rate(instruction: str) -> float:
        measure = getattr(_peak_loops(), f"{instruction}_rate", None)
        if measure is None:
            return 0
        measure.restype = ctypes.c_double
        # Of many short runs, some fall in a moment when nothing else wants the cores.
        return max(measure(torch.get_num_threads(), ctypes.c_float(0.5)) for _ in range(200))

    fma = rate("fma")
    return {"float32": fma, "16-bit": max(fma, *map(rate, ["vdpbf16ps", "vpdpwssd", "vpmaddwd"]))}


def _copy_rate() -> float:
    """Bytes read and written per second, between tensors far larger than the caches."""
    source, copy = torch.ones(2, 1 << 27, device=DEVICE)
    return 2 * source.nbytes / _least_seconds(lambda: copy.copy_(source))


def peak_bytes(step: Callable[[], object]) -> int:
    """How far memory rises above its present level during `step`."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    def resident(field: str) -> int:
        kilobytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return 1024 * int(kilobytes)

    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = resident("VmRSS")
    # A new thread, so that the working memory which dstl_ops keeps per thread is counted.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
    return max(0, resident("VmHWM") - before)
