"""A speed channel as rpm. It may hold rpm, a tachometer's pulses, or the times of those pulses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

_LEAST_PULSES, _MOST_SPEEDS = 8, 2**16


def rpm_of(
    values: NDArray[Any], seconds: float | None, pulses_per_turn: int
) -> NDArray[np.float32]:
    """Speeds spread evenly over a recording that lasts so many seconds, if that is known."""
    if not values.any():
        raise InputError("is always 0")
    edges = _rising_edges(values)
    # The last digit of a standing shaft's rpm also switches, but not at a steady pace.
    if len(edges) >= _LEAST_PULSES and np.median(np.abs(np.diff(np.log(np.diff(edges))))) < 0.3:
        if seconds is None:
            raise InputError("holds pulses, which give a speed only with a sample rate")
        times = edges * (seconds / len(values))
    elif seconds and _are_pulse_times(values, seconds):
        times = values.astype(float)
    else:
        return np.asarray(np.abs(values.astype(np.float32)))
    # A whole turn at a time, so that unevenly spaced marks do no harm.
    turns = times[::pulses_per_turn]
    if len(turns) < 2:
        raise InputError(f"has {len(times)} pulses, too few for a turn of {pulses_per_turn}")
    count = min(4 * len(turns), _MOST_SPEEDS)
    at = (np.arange(count) + 0.5) * (seconds / count)
    speeds = np.interp(at, (turns[1:] + turns[:-1]) / 2, 60 / np.diff(turns))
    return np.asarray(speeds, np.float32)


def _rising_edges(values: NDArray[Any]) -> NDArray[np.intp]:
    """None unless the values switch between two levels, as no shaft's speed does."""
    low, high = float(values.min()), float(values.max())
    is_low, is_high = values < low + (high - low) / 4, values > high - (high - low) / 4
    settled = np.flatnonzero(is_low | is_high)
    # A sine spends two thirds of its time there, and noise next to none.
    if len(settled) < 0.6 * len(values) or high - low < max(abs(low), abs(high)) / 4:
        return settled[:0]
    states = is_high[settled]
    return np.asarray(settled[1:][states[1:] & ~states[:-1]])


def _are_pulse_times(values: NDArray[Any], seconds: float) -> bool:
    """A run-up's rpm rises too, but does not end at the length of the recording."""
    if len(values) < _LEAST_PULSES or (values[1:] <= values[:-1]).any():
        return False
    span = float(values[-1]) - float(values[0])
    if span > 1.1 * seconds and values[0] < span / 4 and 0.9 < span / (1000 * seconds) <= 1:
        raise InputError("may hold rpm or pulse times in milliseconds. Give those in seconds")
    return 0.5 * seconds < span <= 1.1 * seconds and values[-1] <= 2 * seconds
