"""Recordings in memory: read, checked, and brought to one sample rate and one channel order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, listing
from . import channels
from .formats import check_file, read_columns
from .formats.columns import Column
from .manifest import Entry
from .sample_rates import common_rate, resample

MAX_RATE_RATIO = 100
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Recording:
    entry: Entry
    signal: NDArray[np.float32]
    """[channels, samples]"""
    channels: tuple[str, ...]
    sample_rate: float | None
    rpm: NDArray[np.float32] | None = None
    """One speed, or several spread evenly over the recording."""
    original: "Recording | None" = None
    """The recording as it was read, if it has been resampled since."""

    @property
    def as_recorded(self) -> "Recording":
        return self.original or self

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def samples(self) -> int:
        return int(self.signal.shape[1])

    @cached_property
    def revolution(self) -> float | None:
        """The samples in a revolution at the mean speed, where that can be known."""
        if self.rpm is None or self.sample_rate is None:
            return None
        return 60 * self.sample_rate / float(self.rpm.mean())

    @cached_property
    def flat(self) -> NDArray[np.bool_]:
        """Which channels never change their value."""
        return np.asarray(np.ptp(self.signal, axis=1) == 0)


def each(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Maps over the items, and names all the faulty ones at once."""
    results, faults = [], []
    for item in items:
        try:
            results.append(work(item))
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(listing(dict.fromkeys(faults), 10, "\n"))
    return results


def check_files(entries: Sequence[Entry]) -> None:
    each(check_file, [path for entry in entries for path in entry.paths])


def load_together(
    entries: Sequence[Entry], sample_rate: float | None, sources: int | None = None
) -> list[Recording]:
    """With the first one's channels, at one rate. The first `sources` entries are the source's."""
    check_files(entries)
    recordings = each(load, entries)
    rates = [recording.sample_rate for recording in recordings]
    count = sources or len(rates)
    rate = sample_rate or common_rate(rates[:count], rates[count:])
    return each(lambda recording: conform(recording, rate, recordings[0].channels), recordings)


def load(entry: Entry) -> Recording:
    files = {path: read_columns(path) for path in entry.paths}
    rpm = None
    if isinstance(entry.rpm, str):
        path, tachometer = _find(files, entry.rpm)[0]
        rpm = np.abs(channels.numbers(tachometer, path))
        if not rpm.any():
            raise InputError(f"{path}: the speed channel {tachometer.name} is always 0")
        files[path] = [column for column in files[path] if column is not tachometer]
    elif entry.rpm is not None:
        rpm = np.array([entry.rpm], np.float32)

    if entry.channels:
        chosen = [found for name in dict.fromkeys(entry.channels) for found in _find(files, name)]
    else:
        chosen = [(path, c) for path in files for c in channels.signals(files[path], path)]
    if len({len(column.values) for _, column in chosen}) > 1:
        lengths = (f"{len(c.values):,} in {c.name} of {path.name}" for path, c in chosen)
        raise InputError(
            f"{entry.name}: its channels differ in length, so one may be truncated: "
            + listing(lengths)
        )
    signal = np.empty((len(chosen), len(chosen[0][1].values)), np.float32)
    for row, (path, column) in zip(signal, chosen, strict=True):
        row[:] = channels.numbers(column, path)
    names = tuple(column.name for _, column in chosen)
    return Recording(entry, signal, names, _sample_rate(entry, [c for _, c in chosen]), rpm)


def _find(files: dict[Path, list[Column]], name: str) -> list[tuple[Path, Column]]:
    found = [(path, c) for path in files for c in channels.named(files[path], name, path)]
    if not found:
        present = dict.fromkeys(c.variable or c.name for path in files for c in files[path])
        raise InputError(f"{listing(files)} has no channel {name!r}, only {listing(present)}")
    return found


def _sample_rate(entry: Entry, columns: list[Column]) -> float | None:
    stored = sorted({column.sample_rate for column in columns if column.sample_rate})
    rate = entry.sample_rate or (stored[0] if stored else None)
    if rate and not all(math.isclose(rate, other, rel_tol=1e-3) for other in stored):
        given = f", but {rate:g} Hz is given" if entry.sample_rate else ""
        rates = " and ".join(f"{other:g} Hz" for other in stored)
        raise InputError(f"{entry.name} is stored at {rates}{given}")
    return rate


def load_for_model(entry: Entry, rate: float | None, names: Sequence[str]) -> Recording:
    """Reads a recording as a model takes it: these channels in this order, at this rate."""
    return conform(load(entry), rate, names)


def conform(recording: Recording, rate: float | None, names: Sequence[str]) -> Recording:
    """The recording at this sample rate, with these channels in this order."""
    return _resampled(_reordered(recording, names), rate)


def _reordered(recording: Recording, names: Sequence[str]) -> Recording:
    if len(recording.channels) != len(names):
        raise InputError(
            f"{recording.name} has {len(recording.channels)} channels "
            f"({listing(recording.channels)}), but the model takes {len(names)} "
            f"({listing(names)}). Choose with the manifest's column 'channels', or --channels"
        )
    own, wanted = ([name.casefold() for name in side] for side in (recording.channels, names))
    numbered = any(all(name.isdigit() for name in side) for side in (own, wanted))
    # Channels that the user listed, or whose names say nothing, count by their position.
    if own == wanted or recording.entry.channels or numbered or not set(own) & set(wanted):
        return recording
    if sorted(own) != sorted(set(wanted)):
        raise InputError(
            f"{recording.name} has the channels {listing(recording.channels)}, but the model "
            f"takes {listing(names)}. List them in that order in the manifest's column "
            "'channels', or with --channels"
        )
    order = [own.index(name) for name in wanted]
    return replace(recording, signal=recording.signal[order], channels=tuple(names))


def _resampled(recording: Recording, rate: float | None) -> Recording:
    if rate is None or rate == recording.sample_rate:
        return recording
    if recording.sample_rate is None:
        raise InputError(
            f"{recording.name} has no sample rate, so it cannot be brought to the model's "
            f"{rate:g} Hz. Give it in the manifest's column 'sample_rate', or to `dstl predict` "
            "with --sample-rate"
        )
    if not 1 / MAX_RATE_RATIO <= rate / recording.sample_rate <= MAX_RATE_RATIO:
        raise InputError(
            f"{recording.name} is at {recording.sample_rate:g} Hz and the model at {rate:g} Hz, "
            f"over {MAX_RATE_RATIO} times apart. Are both in Hz?"
        )
    signal = resample(recording.signal, rate / recording.sample_rate)
    return replace(recording, signal=signal, sample_rate=rate, original=recording)
