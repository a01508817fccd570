"""The back ends and the cases that the suite runs on, and the outside data that some need."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import cases
from emulation import EmulatedCudaBackend

from dstl_ops.backends import selection
from dstl_ops.backends.native.cpu import CpuBackend
from dstl_ops.backends.reference import REFERENCE

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

NATIVE = ["cpu-avx512", "cpu-avx2", "cpu-baseline", "emulated", "gpu-cuda"]
BACKENDS = ["reference", *NATIVE, "interpreted", "gpu-triton"]
# These stand in for a GPU, slowly. The fuzzer and their own files always run on them in full.
ONE_CASE_IN = {"emulated": 3, "interpreted": 4}
FILES_IN_FULL = "test_fuzz", "test_cuda", "test_triton"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="thin out the slowest tests, as CI does")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --quick")


def pytest_collection_modifyitems(config, items):
    """A test that is not marked slow keeps at least its first case on each back end."""
    if not config.getoption("--quick", False):
        return
    seen, kept, dropped = Counter(), [], []
    for item in items:
        backend = item.callspec.params.get("backend_name") if hasattr(item, "callspec") else None
        step = 1 if item.path.name.startswith(FILES_IN_FULL) else ONE_CASE_IN.get(backend, 1)
        test = item.path, item.originalname, backend
        is_kept = seen[test] % step == 0 and not item.get_closest_marker("slow")
        (kept if is_kept else dropped).append(item)
        seen[test] += 1
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


@cache
def find_backend(name):
    """The back end and the device of its tensors. Skips where this machine cannot run it."""
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    kind, _, detail = name.partition("-")
    if kind == "reference":
        return REFERENCE, cpu
    if kind == "cpu":
        if detail not in CpuBackend().module.kernels:
            pytest.skip(f"this CPU has no {detail}")
        return CpuBackend(detail), cpu
    if kind == "emulated":
        return EmulatedCudaBackend(), cpu
    if detail != "cuda":
        pytest.importorskip("triton")
    if kind == "interpreted":
        if torch.cuda.is_available():
            pytest.skip("Triton runs on the GPU here")
        from emulation.interpreter import CoarseTritonBackend

        return CoarseTritonBackend(cpu), cpu
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    backend = selection.load(detail, gpu)
    assert not isinstance(backend, str), backend
    return backend, gpu


@pytest.fixture(params=BACKENDS)
def backend_name(request):
    return request.param


@pytest.fixture
def choose(monkeypatch):
    """Sends the public calls to a back end, and returns it."""

    def choose(backend):
        monkeypatch.setattr(selection, "_best_for", lambda device: backend)
        return backend

    return choose


@pytest.fixture
def device(backend_name, choose):
    """Chooses each back end in turn, and gives the device for its tensors."""
    backend, device = find_backend(backend_name)
    choose(backend)
    return device


@pytest.fixture(autouse=True)
def _exact_convolutions():
    """Left to itself, cuDNN convolves float32 in TF32, and sums in an order that varies."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _record_widened_bounds(record_property):
    yield
    while cases.WIDENED:
        record_property("widened", cases.WIDENED.pop())


def pytest_terminal_summary(terminalreporter):
    reports = [x for group in terminalreporter.stats.values() for x in group]
    widened = [
        (factor, report.nodeid)
        for report in reports
        for name, factor in getattr(report, "user_properties", ())
        if name == "widened" and report.when == "teardown"
    ]
    terminalreporter.write_line(f"{len(widened)} results needed more than the usual tolerance")
    for factor, test in sorted(widened, reverse=True)[:5]:
        terminalreporter.write_line(f"  {factor:.2f} times as much: {test}")


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the public data and peer values in ../shared")
    return SHARED
