"""Comparing the names of channels, which people and instruments write in many ways."""

import math
import re
import unicodedata
from collections.abc import Sequence

from ..columns import SIX_DIGITS, rate_from

SECONDS = {"s": 1.0, "sec": 1.0, "secs": 1.0, "second": 1.0, "seconds": 1.0, "min": 60.0}
SECONDS |= {"ms": 1e-3, "msec": 1e-3, "us": 1e-6, "μs": 1e-6, "usec": 1e-6, "ns": 1e-9}
SECONDS |= {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
"""The units of time, as `simplified` spells them."""

_RATE_NAME = re.compile(r"fs|sr|sampl(e|ing)(rate|freq(uency)?)")
_INTERVAL_NAME = re.compile(r"dt|deltat|[tx]?increment|(t|time|sampl(e|ing))interval")
_HERTZ = {"": 1, "hz": 1, "khz": 1e3, "mhz": 1e6, "s/s": 1, "sa/s": 1, "ks/s": 1e3, "ksa/s": 1e3}
# Without a unit, a slower rate more likely is in kHz, or is the shaft's.
SLOWEST_RATE = 100

_BRACKET = re.compile(r"(.*?\S)\s*[\[(]([^\[\]()]*)[\])]")
_UNIT = re.compile(
    r"(-|%|°.?|[mμuk]?(g|V|A|N|Nm|m|Pa|Hz)|G|\w{1,4}/\(?(s|sec|min|h|g|Hz|V|N|m|Pa)\W*\d?\)?|"
    r"(?i:volts?|rpm|deg ?c?|bar|db|ips|mils?|counts?|lsb|eu|raw))(?i:[ _-]?(rms|pk|peak))?"
)


def simplified(name: str) -> str:
    """A name without its letter case and spacing, so that `Acc Right` equals `acc_right`."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def split_unit(name: str) -> tuple[str, str]:
    """`acc [g]` as `acc` and `g`. The second is empty if the name ends in no bracket."""
    match = _BRACKET.fullmatch(unicodedata.normalize("NFKC", name))
    return (match[1], match[2].strip()) if match else (name, "")


def is_unit(text: str) -> bool:
    text = unicodedata.normalize("NFKC", text).strip("[]() ")
    return simplified(text) in SECONDS or bool(_UNIT.fullmatch(text))


def stated_rate(name: str, value: float, unit: str = "") -> float | None:
    """The sample rate in Hz, if a setting of this name states it or the interval."""
    name, unit = simplified(split_unit(name)[0]), simplified(unit or split_unit(name)[1])
    rate = 0.0
    if _RATE_NAME.fullmatch(name):
        rate = value * _HERTZ.get(unit, 0)
    elif _INTERVAL_NAME.fullmatch(name) and value > 0 and (unit or "s") in SECONDS:
        rate = rate_from(value * SECONDS[unit or "s"], SIX_DIGITS)
    return rate if SLOWEST_RATE <= rate < math.inf else None


def are_numbers(names: Sequence[str]) -> bool:
    """Whether the names only count the columns of one matrix, and so say nothing about them."""
    parts = [name.rpartition(".") for name in names]
    return len({part[0] for part in parts}) == 1 and all(part[2].isdigit() for part in parts)


def likeness(first: str, second: str) -> tuple[int, int]:
    """How well two names agree, as a rank and a count of dotted parts. (0, 0) is not at all."""
    if first == second:
        return 4, 0
    if simplified(first) == simplified(second):
        return 3, 0
    (first, one), (second, other) = split_unit(first), split_unit(second)
    # A bracket need not hold a unit: `acc (x)` is not `acc (y)`.
    if (
        one
        and other
        and not (simplified(one) == simplified(other) or all(map(is_unit, (one, other))))
    ):
        return 0, 0
    if simplified(first) == simplified(second):
        return 2, 0
    # A TDMS group or a MATLAB struct is often named after the run, so only the end need agree.
    common = []
    for a, b in zip(*(simplified(name).split(".")[::-1] for name in (first, second)), strict=False):
        if a != b:
            break
        common.append(a)
    return (0, 0) if all(map(str.isdigit, common)) else (1, len(common))


def match_names(present: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """The index in `present` of each wanted name, or None if one is absent or ambiguous."""
    if are_numbers(present) or are_numbers(wanted):
        return None
    order: list[int] = []
    for position, name in enumerate(wanted):
        scores = [likeness(name, other) for other in present]
        top = max(scores, default=(0, 0))
        best = [i for i, score in enumerate(scores) if score == top > (0, 0)]
        # Files side by side may repeat a name. The repeats then pair up in order.
        if len(best) != wanted.count(name):
            return None
        order.append(best[wanted[:position].count(name)])
    return order if len(set(order)) == len(order) else None
