"""A bearing's fault orders, as its catalogue gives them or from its dimensions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import InputError
from ..columns import number

MAX_ORDER = 100
DIMENSIONS = ("elements", "element_diameter", "pitch_diameter", "contact_angle")


class Geometry(NamedTuple):
    """A bearing's fault frequencies in orders, that is, per revolution of the shaft."""

    bpfo: float
    """Ball pass frequency of the outer race."""
    bpfi: float
    """Ball pass frequency of the inner race."""
    bsf: float | None = None
    """Ball spin frequency. A fault on a rolling element strikes twice in each of its turns."""


def geometry_of(orders: Sequence[str], dimensions: Sequence[str], prefix: str) -> Geometry | None:
    """From the cells of `Geometry`'s fields, or else of `DIMENSIONS`. `prefix` begins an error."""
    if not any(orders):
        return _of_dimensions(dimensions, prefix) if any(dimensions[1:3]) else None
    found = {}
    for name, cell in zip(Geometry._fields, orders, strict=True):
        if not cell and name != "bsf":
            raise InputError(f"{prefix}{name} is missing: a geometry needs both bpfo and bpfi")
        if cell:
            found[name] = number(cell)
            if not 0 < found[name] <= MAX_ORDER:
                raise InputError(
                    f"{prefix}{name} must be an order above 0 and at most {MAX_ORDER}, but is "
                    f"{cell!r}. Divide a frequency in Hz by the shaft's revolutions per second"
                )
    if found["bpfo"] > found["bpfi"]:
        raise InputError(f"{prefix}bpfo is above bpfi, as in no bearing. Are the two swapped?")
    return Geometry(**found)


def _of_dimensions(cells: Sequence[str], prefix: str) -> Geometry:
    count, diameter, pitch, angle = (number(cell or "0") for cell in cells)
    # The elements must fit side by side on the pitch circle.
    fits = 0 < count * diameter <= math.pi * pitch and diameter < pitch < math.inf
    if not (fits and count.is_integer() and 3 <= count <= MAX_ORDER and 0 <= angle <= 90):
        given = ", ".join(f"{name} {cell!r}" for name, cell in zip(DIMENSIONS, cells, strict=True))
        raise InputError(
            f"{prefix}bearing with {given} cannot exist. Give the elements in one row, both "
            "diameters in one unit, and the angle in degrees"
        )
    ratio = diameter / pitch * math.cos(math.radians(angle))
    spin = pitch / diameter / 2 * (1 - ratio**2)
    return Geometry(count / 2 * (1 - ratio), count / 2 * (1 + ratio), spin)
