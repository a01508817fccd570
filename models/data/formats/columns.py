"""What a reader finds in a file, before any of it is chosen as a channel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError

MAX_CHANNELS = 1024


@dataclass(frozen=True)
class Column:
    name: str
    """Its name in the file, or else its number from 1."""
    values: NDArray[Any]
    variable: str = ""
    """In a file of several variables, the one that it belongs to."""
    sample_rate: float | None = None
    lines: NDArray[np.int64] | None = None
    """In a text file, the line of each value."""


def matrix_columns(
    array: NDArray[Any], variable: str = "", sample_rate: float | None = None
) -> list[Column]:
    """The columns of a vector or a matrix, whose longer axis is time."""
    array = np.atleast_1d(array.squeeze())
    if array.ndim == 1:
        return [Column(variable or "1", array, variable, sample_rate)]
    if array.ndim > 2 or min(array.shape) > MAX_CHANNELS:
        raise InputError(
            f"expected samples × channels, with at most {MAX_CHANNELS} channels, "
            f"but the array has the shape {array.shape}"
        )
    rows = array.T if array.shape[0] >= array.shape[1] else array
    prefix = f"{variable}." if variable else ""
    return [Column(f"{prefix}{i}", row, variable, sample_rate) for i, row in enumerate(rows, 1)]
