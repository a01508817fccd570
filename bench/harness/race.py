"""Times the contenders of one row in turns, so that a busy moment slows them all alike."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Metadata
from torch import Tensor

from . import machine
from .results import Role, Timing

# A GPU's small calls take as long as its host does, whose speed drifts within milliseconds.
TURN_SECONDS = 0.002 if machine.ON_GPU else 0.02
# A contender takes turns until it has had both minimums, or until it has had the maximum.
LEAST_TURNS, LEAST_SECONDS = (20, 0.1) if machine.ON_GPU else (3, 0.3)
MOST_SECONDS = 0.5 if machine.ON_GPU else 1.5
# mode="reduce-overhead" records its CUDA graphs in the second call, and replays from the third.
FURTHER_WARM_UPS = 3 if machine.ON_GPU else 0
# In full precision, a rival that is further than this from float64 computes something else.
RIVAL_TOLERANCE = 1e-2
AS_GRAPH = ", as a graph"


@dataclass(frozen=True)
class Contender:
    step: Callable[[], Any]
    role: Role
    compiles: bool = False
    """Whether its first call fills a compiler's cache."""
    is_comparable: bool = True
    """Whether `step` returns the same tensors as the truth, up to rounding."""
    shows_memory: bool = False
    runs_once: bool = False
    """For a very long call: the first one gives both the time and the memory."""
    is_capturable: bool = False
    """Whether a GPU also times it as a replayed CUDA graph, which leaves out the host."""


@dataclass
class _Entry:
    """A contender's line in pytest-benchmark's table. The plugin times each of its turns."""

    contender: Contender
    fixture: BenchmarkFixture
    error: float | None = None
    record: Metadata | None = None
    turns: int = 0

    def call(self) -> None:
        self.contender.step()
        machine.synchronize()

    def take_turn(self) -> None:
        turn, rounds = copy(self.fixture), 1  # a fixture can be used only once
        if self.record:
            rounds = max(1, int(TURN_SECONDS / min(self.record.stats.data)))
            turn._add_stats = lambda record: None  # later turns join the first one's line
        # The first of several calls finds the caches as the previous contender left them.
        turn.pedantic(self.call, rounds=rounds, warmup_rounds=int(rounds > 1))
        if self.record:
            self.record.stats.data += turn.stats.stats.data
        else:
            self.record = turn.stats
        self.turns += 1

    def is_done(self) -> bool:
        calls = self.record.stats.data if self.record else [0]
        # By the real sum, two stalls could use up the time and so become the median.
        spent = len(calls) * min(calls)
        return (self.turns >= LEAST_TURNS and spent >= LEAST_SECONDS) or spent >= MOST_SECONDS

    def timing(self, peak_bytes: int | None) -> Timing:
        found = Timing(self.contender.role, self.record.stats.median, self.error, peak_bytes)
        self.record.extra_info.update(role=found.role, error=self.error, peak_bytes=peak_bytes)
        return found


def _fixture_for(name: str, row: BenchmarkFixture) -> BenchmarkFixture:
    own = copy(row)
    own.name, own.fullname, own.params, own.extra_info = name, f"{row.fullname}::{name}", None, {}
    own.disabled = False  # which xdist sets, though gpu.sh times with a single worker
    return own


def compiled(function: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    """`function` under torch.compile, specialised to the shapes of its first call."""
    if "mode" not in keywords:
        # CPU kernels are compiled for a thread count, which torch 2.11 leaves out of its cache key.
        keywords["options"] = {"cpp.threads": torch.get_num_threads()}
    return torch.compile(function, dynamic=False, **keywords)


def in_a_cuda_graph(step: Callable[[], Any]) -> Callable[[], Any]:
    """Captures the step in its first call, and replays it. A rehearsal has no graphs."""
    if not machine.ON_GPU:
        return step

    @cache
    def captured() -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The outer block also restores the current stream if the capture fails.
        with torch.cuda.stream(stream):
            for _ in range(3):  # Compilers, cuDNN and Adam set themselves up in the first steps.
                step()
            with torch.cuda.graph(graph, stream=stream):
                step()
        return graph

    return lambda: captured().replay()


def relative_error(found: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    """By norm, over all the tensors together."""
    errors = [(x.double() - true).norm() for x, true in zip(found, truth, strict=True)]
    return float(torch.stack(errors).norm() / torch.stack([x.norm() for x in truth]).norm())


def errors_above(bound: Callable[[Timing], float | None], timings: dict[str, Timing]) -> list[str]:
    return [
        f"{name} has an error of {x.error:.1e}, above {most:.1e}"
        for name, x in timings.items()
        if (most := bound(x)) and x.error is not None and not x.error <= most
    ]


def race(
    benchmark: BenchmarkFixture, contenders: dict[str, Contender], truth: Sequence[Tensor] | None
) -> tuple[dict[str, Timing], list[str]]:
    """Each contender's median time and error, and a line for each one that raised."""
    entries = {name: _Entry(x, _fixture_for(name, benchmark)) for name, x in contenders.items()}
    timings, failures = {}, []

    @contextmanager
    def dropping_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name} raised {error!r:.200}")
            if record := entries.pop(name).record:
                record.fixture.has_error = True

    for name, entry in list(entries.items()):
        with dropping_on_error(name):
            if entry.contender.runs_once:
                timings[name] = entry.timing(machine.peak_bytes(entry.take_turn))
                del entries[name]
                continue
            if truth is not None and entry.contender.is_comparable:
                entry.error = relative_error(entry.contender.step(), truth)
            else:
                entry.call()
            for _ in range(FURTHER_WARM_UPS):
                entry.call()

    while waiting := [name for name, entry in entries.items() if not entry.is_done()]:
        for name in waiting:
            with dropping_on_error(name):
                entries[name].take_turn()

    for name, entry in list(entries.items()):
        with dropping_on_error(name):
            contender = entry.contender
            memory = machine.peak_bytes(contender.step) if contender.shows_memory else None
            timings[name] = entry.timing(memory)
    return timings, failures


def race_as_graphs(
    benchmark: BenchmarkFixture, contenders: dict[str, Contender], timings: dict[str, Timing]
) -> list[str]:
    """Adds the graphs' times to `timings`, and returns a line for each that raised."""
    graphs = {
        name + AS_GRAPH: Contender(in_a_cuda_graph(x.step), x.role)
        for name, x in contenders.items()
        if x.is_capturable and name in timings
    }
    found, failures = race(benchmark, graphs, None)
    for name, timing in found.items():
        timings[name.removesuffix(AS_GRAPH)].graph_seconds = timing.seconds
    return failures
