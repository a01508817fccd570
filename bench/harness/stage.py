"""A pytest plugin for the stages of gpu.sh, which may be stopped at any moment.

It saves each outcome as the test ends, runs one case of every test before the second of any, and
keeps a test that hangs or breaks the GPU's context from taking later tests with it.
"""

import faulthandler
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stage")
    group.addoption("--outcomes", type=Path, required=True, help="gets a line for each test")
    group.addoption(
        "--breadth-first", action="store_true", help="let the test functions take turns"
    )
    group.addoption("--first", type=int, metavar="N", help="run only the first N tests")
    group.addoption(
        "--test-seconds", type=float, help="end an xdist worker whose test takes longer"
    )


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Recorder(config.option.outcomes))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases_seen: Counter[str] = Counter()
    functions_seen: Counter[tuple[Path, int]] = Counter()

    def turn(item: pytest.Item) -> tuple[int, int]:
        """The test functions take turns, and within such a round the files do."""
        function = item.nodeid.partition("[")[0]
        cases_seen[function] += 1
        functions_seen[item.path, cases_seen[function]] += 1
        return cases_seen[function], functions_seen[item.path, cases_seen[function]]

    if config.option.breadth_first:
        items.sort(key=turn)
    items[:] = items[: config.option.first]


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.save(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.save(report)

    def save(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        # When a worker ends after a failed test, xdist reports that test a second time.
        if report.nodeid in self.failed:
            return
        reason = ""
        if report.failed:
            self.failed.add(report.nodeid)
            # pytest prints tracebacks at its end, which a stopped run never reaches.
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            text = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
            reason = " ".join(text.split())[:200]
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{report.outcome} {report.nodeid} {reason}\n")


class Worker:
    """xdist replaces a worker that ends, and carries on with the next test."""

    has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        if seconds := item.config.option.test_seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
        self.has_failed = False
        result = yield
        if self.has_failed and not gpu_works():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result


def gpu_works() -> bool:
    """After a kernel's fault every CUDA call fails, and after a failed capture every random one."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.rand(1, device="cuda").item()
        except RuntimeError:
            return False
    return True
