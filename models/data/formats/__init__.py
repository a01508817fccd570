"""One reader function for each file format. None of them runs code from the file."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, listing
from .columns import Column, matrix_columns

MAX_FILE_BYTES = 8 * 2**30

# Each reader imports its library, so that a run pays only for the formats that it meets.


def _read_text(path: Path) -> list[Column]:
    from .delimited import read_delimited

    return read_delimited(path)


def _read_mat(path: Path) -> list[Column]:
    from pymatreader import read_mat

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about strings and objects, which are not signals
        variables = {k: v for k, v in sorted(read_mat(path).items()) if not k.startswith("__")}
    return [column for k, v in variables.items() for column in _matlab_columns(k, v)]


def _matlab_columns(name: str, value: Any) -> Iterator[Column]:
    if isinstance(value, dict):
        # A struct array comes as a dict of lists. With a field `Name`, as Paderborn's has, its
        # elements go by those names.
        titles = value.get("Name")
        for key, item in value.items():
            if isinstance(titles, list) and isinstance(item, list) and len(item) == len(titles):
                for title, element in zip(titles, item, strict=True):
                    yield from _matlab_columns(f"{name}.{title}.{key}", element)
            else:
                yield from _matlab_columns(f"{name}.{key}", item)
    elif isinstance(value, list):
        for number, element in enumerate(value, 1):
            yield from _matlab_columns(f"{name}.{number}", element)
    elif (array := np.asarray(value)).dtype.kind in "iufc" and array.size and array.ndim <= 2:
        yield from matrix_columns(array, name)


def _read_npy(path: Path) -> list[Column]:
    array = np.load(path, allow_pickle=False)
    if array.dtype.names:
        return [Column(name, array[name].ravel()) for name in array.dtype.names]
    return matrix_columns(array)


def _read_wav(path: Path) -> list[Column]:
    from scipy.io import wavfile

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)
        warnings.filterwarnings("error", "Reached EOF prematurely")
        rate, samples = wavfile.read(path)
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples.astype(np.float32) - (limits.min + half)) / half
    return matrix_columns(samples, sample_rate=float(rate))


def _read_parquet(path: Path) -> list[Column]:
    import pandas as pd

    return [Column(str(name), cells.to_numpy()) for name, cells in pd.read_parquet(path).items()]


def _read_tdms(path: Path) -> list[Column]:
    from nptdms import TdmsFile

    file = TdmsFile.read(path)
    if file.file_status.incomplete_final_segment:
        raise InputError("it is truncated: its last segment is incomplete")
    columns = []
    for group in file.groups():
        for channel in group.channels():
            interval = channel.properties.get("wf_increment")
            rate = round(1 / interval, 6) if interval else None
            columns.append(Column(f"{group.name}.{channel.name}", channel[:], sample_rate=rate))
    return columns


READERS: dict[str, Callable[[Path], list[Column]]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat", ".asc", ""], _read_text),
    ".mat": _read_mat,
    ".npy": _read_npy,
    ".wav": _read_wav,
    ".parquet": _read_parquet,
    ".tdms": _read_tdms,
}


def check_file(path: Path) -> None:
    """What can be known to be wrong without reading the file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: unknown format; known are {listing(filter(None, READERS))}")
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path} is empty")
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it")


def read_columns(path: Path) -> list[Column]:
    check_file(path)
    try:
        return READERS[path.suffix.lower()](path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ImportError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(
            f"{path} cannot be read, and may be truncated or damaged: {str(error).strip()}"
        ) from error
