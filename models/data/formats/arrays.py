"""Formats that hold one matrix or one table: NumPy, WAV and Parquet."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ..columns import Column, frame_columns, matrix_columns

# A WAV file that was written as a stream gives this as the size of its data.
_UNKNOWN_SIZE = 0xFFFFFFFF


def read_npy(path: Path) -> list[Column]:
    array = np.load(path, allow_pickle=False)
    if array.dtype.names:
        return [c for name in array.dtype.names for c in _field_columns(name, array[name])]
    return matrix_columns(array)


def _field_columns(name: str, values: NDArray[Any]) -> list[Column]:
    return [replace(column, variable="") for column in matrix_columns(values, name)]


def read_parquet(path: Path) -> list[Column]:
    import pandas as pd

    return frame_columns(pd.read_parquet(path))


def read_wav(path: Path) -> list[Column]:
    from scipy.io import wavfile

    if _wav_data_end(path) > path.stat().st_size:
        raise InputError("it is truncated: it holds fewer samples than its header says")
    rate, samples = wavfile.read(path)
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples.astype(np.float32) - (limits.min + half)) / half
    return matrix_columns(samples, sample_rate=float(rate))


def _wav_data_end(path: Path) -> int:
    """Where the samples should end, or 0 if the file does not say.

    SciPy gives one and the same warning for lost samples and for a wrong total size in the header,
    which some recorders write.
    """
    with path.open("rb") as file:
        order: Literal["big", "little"] = "big" if file.read(12).startswith(b"RIFX") else "little"
        long_size = 0
        while len(chunk := file.read(8)) == 8:
            start, size = file.tell(), int.from_bytes(chunk[4:], order)
            if chunk.startswith(b"data"):
                return start + (long_size if size == _UNKNOWN_SIZE else size)
            if chunk.startswith(b"ds64"):  # RF64 keeps the size of its data here.
                long_size = int.from_bytes(file.read(16)[8:], order)
            file.seek(start + size + size % 2)
    return 0
