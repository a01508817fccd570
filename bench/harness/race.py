"""Times the contenders of one row in turns, so that a busy moment slows them all alike."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

from . import machine
from .results import Role, Timing

TURN_SECONDS = 0.02
# A contender takes turns until it has had both minimums, or until it has had the maximum.
LEAST_TURNS, LEAST_SECONDS, MOST_SECONDS = 3, 0.1 if machine.ON_GPU else 0.3, 1.5
# mode="reduce-overhead" records its CUDA graphs in the second call, and replays from the third.
FURTHER_WARM_UPS = 3 if machine.ON_GPU else 0
# In full precision, a rival that is further than this from float64 computes something else.
RIVAL_TOLERANCE = 1e-2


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


@dataclass
class _Entry:
    contender: Contender
    error: float | None = None
    samples: list[float] = field(default_factory=list)
    turns: int = 0
    spent: float = 0.0

    def call(self) -> float:
        start = time.perf_counter()
        self.contender.step()
        machine.synchronize()
        return time.perf_counter() - start

    def take_turn(self) -> None:
        end = self.spent + TURN_SECONDS
        samples = []
        while self.spent < end:
            samples.append(self.call())
            self.spent += samples[-1]
        # The first of several calls finds the caches as the previous contender left them.
        self.samples += samples[1:] or samples
        self.turns += 1

    def is_done(self) -> bool:
        has_enough = self.turns >= LEAST_TURNS and self.spent >= LEAST_SECONDS
        return has_enough or self.spent >= MOST_SECONDS


def compiled(function: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    """`function` under torch.compile, specialised to the shapes of its first call."""
    if "mode" not in keywords:
        # CPU kernels are compiled for a thread count, which torch 2.11 leaves out of its cache key.
        keywords["options"] = {"cpp.threads": torch.get_num_threads()}
    return torch.compile(function, dynamic=False, **keywords)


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
    contenders: dict[str, Contender], truth: Sequence[Tensor] | None
) -> tuple[dict[str, Timing], list[str]]:
    """Each contender's median time and error, and a line for each one that raised."""
    entries = {name: _Entry(contender) for name, contender in contenders.items()}
    timings, failures = {}, []

    @contextmanager
    def dropping_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name} raised {error!r:.200}")
            del entries[name]

    for name, entry in list(entries.items()):
        with dropping_on_error(name):
            if entry.contender.runs_once:
                memory = machine.peak_bytes(entry.take_turn)
                timings[name] = Timing(entry.contender.role, median(entry.samples), None, memory)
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
            timings[name] = Timing(contender.role, median(entry.samples), entry.error, memory)
    return timings, failures
