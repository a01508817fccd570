"""Choosing a recording's channels among the columns of its files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from ...errors import InputError, listing
from ..columns import Column
from .names import are_numbers, likeness, match_names
from .timing import is_axis, is_counter

# Shorter variables are settings, such as a sample rate or a load.
_SHORTEST_SIGNAL = 64


@dataclass(frozen=True, eq=False)
class File:
    path: Path
    columns: list[Column]

    @cached_property
    def axes(self) -> list[Column]:
        return [column for column in self.columns if is_axis(column)]

    def without(self, column: Column) -> "File":
        return replace(self, columns=[other for other in self.columns if other is not column])

    def signals_among(self, columns: list[Column]) -> list[Column]:
        """The columns that are neither settings, times nor remarks."""
        long = [column for column in columns if len(column.values) >= _SHORTEST_SIGNAL] or columns
        return [column for column in long if not column.is_text and column not in self.axes]

    def named(self, name: str) -> list[Column]:
        """The columns that a name stands for: whole, as part of a dotted name, or with `*`."""
        scores = [max(likeness(name, c.name), likeness(name, c.variable)) for c in self.columns]
        if (best := max(scores, default=(0, 0))) >= (2, 0):
            found = [c for c, score in zip(self.columns, scores, strict=True) if score == best]
            meanings = dict.fromkeys(c.variable or c.name for c in found)
        else:
            pattern = "*." + name.casefold().replace("[", "[[]") + ".*"
            found = [c for c in self.columns if fnmatchcase(f".{c.name.casefold()}.", pattern)]
            found = found or [
                c for c, s in zip(self.columns, scores, strict=True) if s[0] and "." not in name
            ]
            meanings = dict.fromkeys(c.variable for c in self.signals_among(found))
        if len(meanings) > 1:
            raise InputError(
                f"{self.path}: the channel {name!r} could be any of {listing(meanings)}"
            )
        return self.signals_among(found) or found

    def default_channels(self) -> list[Column]:
        """The channels when none is named: all of a table, or the only signal among variables."""
        found = self.columns if len(self.columns) == 1 else self.signals_among(self.columns)
        if not found:
            raise InputError(f"{self.path} holds no signal")
        advice = "Name the ones to use in the manifest's column 'channels', or with --channels"
        if len(variables := dict.fromkeys(column.variable for column in found)) > 1:
            raise InputError(f"{self.path} holds several signals: {listing(variables)}. {advice}")
        if len(self.columns) > 1 and (clock := [c.name for c in found if self._may_be_clock(c)]):
            raise InputError(
                f"{self.path}: the columns {listing(clock)} look like parts of a clock or "
                f"counters, not channels. {advice}"
            )
        return found

    def _may_be_clock(self, column: Column) -> bool:
        """The hour and the minute stay constant in a short recording, and stand before the rest."""
        leads = any(axis in self.columns[self.columns.index(column) :] for axis in self.axes)
        values = column.values
        if leads and column.lines and values.dtype.kind == "f" and (values == values[0]).all():
            return bool(values[0] % 1 == 0)
        return is_counter(column)


Channel = tuple[File, Column]


def find(files: Sequence[File], name: str) -> list[Channel]:
    found = [(file, column) for file in files for column in file.named(name)]
    if not found:
        present = dict.fromkeys(c.variable or c.name for file in files for c in file.columns)
        paths = listing(file.path for file in files)
        raise InputError(f"{paths} has no channel {name!r}, only {listing(present)}")
    return found


def choose(
    files: Sequence[File], listed: Sequence[str], wanted: Sequence[str] = ()
) -> tuple[list[Channel], bool]:
    """A recording's channels, and whether their order is the user's choice and not a file's.

    Args:
        listed: the names that the user gave, if any.
        wanted: a model's channels, which are taken by name where all of them are present.
    """
    groups = [find(files, name) for name in dict.fromkeys(listed)]
    candidates = [channel for group in groups for channel in group] or [
        (file, column) for file in files for column in file.signals_among(file.columns)
    ]
    if wanted and (order := match_names(_names(candidates), wanted)):
        return [candidates[i] for i in order], True
    groups = groups or [[(file, column) for column in file.default_channels()] for file in files]
    is_listed = all(len(group) == 1 or are_numbers(_names(group)) for group in groups)
    return [channel for group in groups for channel in group], is_listed


def _names(channels: Sequence[Channel]) -> list[str]:
    return [column.name for _, column in channels]
