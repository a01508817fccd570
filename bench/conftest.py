"""The options of `pytest bench`, the order of its rows, and the fixture that times one."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest
import torch
from harness import machine, results
from harness.race import Contender, race, race_as_graphs
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bench")
    group.addoption(
        "--results", type=Path, default=results.DEFAULT_FILE, help="the file to add rows to"
    )
    group.addoption("--warm", action="store_true", help="fill the compilers' caches, time nothing")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "row(op, rank): rows of a lower rank run first")
    # torch.compile writes out every graph for any log handler, and pytest would give it one.
    config.pluginmanager.set_blocked("logging-plugin")
    machine.use_one_malloc_arena()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Within a rank the ops take turns, so that a run which is cut short has some rows of each."""
    seen: Counter[tuple[str, int]] = Counter()

    def place(item: pytest.Item) -> tuple[int, int, bool]:
        op, rank = next(item.iter_markers("row")).args
        seen[op, rank] += 1
        return rank, seen[op, rank], item.path.name != "test_ops.py"

    items.sort(key=place)


@pytest.fixture(autouse=True)
def fresh_start() -> None:
    """The same inputs in every run, and no compiled code left over from another row."""
    torch.manual_seed(0)
    torch.compiler.reset()
    gc.collect()


@pytest.fixture
def measure(request: pytest.FixtureRequest, benchmark: BenchmarkFixture) -> Callable[..., None]:
    """Races the contenders and saves the row. The test then fails if any of them did."""
    options = request.config.option
    op = next(request.node.iter_markers("row")).args[0]
    # Before the row changes the thread count or the back end.
    device = None if options.warm else machine.survey()

    def run(
        kind: str,
        shape: str,
        contenders: dict[str, Contender],
        truth: Callable[[], Sequence[Tensor] | None] = lambda: None,
        work: tuple[str, float] | None = None,
        judge: Callable[[dict[str, results.Timing]], list[str]] = lambda timings: [],
    ) -> None:
        if device is None:
            for contender in contenders.values():
                if contender.compiles:
                    contender.step()
            return
        benchmark.group = f"{op}, {kind}, {shape}"
        timings, failures = race(benchmark, contenders, truth())
        if machine.GPU_PLAN:
            failures += race_as_graphs(benchmark, contenders, timings)
        failures += judge(timings)
        results.append(
            options.results, results.Row(op, kind, shape, device, timings, failures, work)
        )
        if failures:
            pytest.fail("; ".join(failures), pytrace=False)

    return run
