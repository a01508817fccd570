"""The formats of measuring instruments: TDMS, Universal File Format and LabVIEW's .lvm."""

import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...errors import InputError
from ..channels.names import SECONDS, simplified, split_unit
from ..columns import Column, rate_from
from .encoding import open_text

# pyuff and lvm_read hold each sample as a Python object, which needs several times the file's size.
MAX_PARSED_IN_PYTHON = 2**30
_TDMS_LEAD_IN, _TDMS_BIG_ENDIAN, _TDMS_OPEN_ENDED = 28, 1 << 6, 2**64 - 1
_UFF_DIRECTIONS = ["", "X", "Y", "Z", "RX", "RY", "RZ"]
# The half of a unit in the sixth digit, which is the last that these formats are sure to write.
_SIX_DIGITS = 5e-6


def _sampled(name: str, values: Any, interval: float | None, unit: str) -> Column:
    """A column with the sample rate that an interval in this unit gives, if it gives one."""
    unit = simplified(split_unit(unit)[1] or unit)
    if unit in ("hz", "khz", "frequency"):
        return Column(name, values, fault=f"channel {name}: it is a spectrum, not a time signal")
    scale = 1.0 if unit in ("", "none", "time") else SECONDS.get(unit)
    # LabVIEW writes an interval of 1 s where none was set.
    if not (interval and scale and 0 < interval < math.inf) or interval * scale == 1:
        return Column(name, values)
    return Column(name, values, sample_rate=rate_from(interval * scale, _SIX_DIGITS))


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_PARSED_IN_PYTHON:
        raise InputError(f"the limit for this format is {MAX_PARSED_IN_PYTHON >> 30} GiB. Split it")


def read_tdms(path: Path) -> list[Column]:
    from nptdms import TdmsFile

    # Given a path, npTDMS would trust a .tdms_index beside it, which may be out of date.
    with path.open("rb") as file:
        if _is_truncated_tdms(file, path.stat().st_size):
            raise InputError("it is truncated: its last segment is incomplete")
        file.seek(0)
        groups = TdmsFile.read(file).groups()
    return [
        _sampled(
            f"{group.name}.{channel.name}",
            channel[:],
            channel.properties.get("wf_increment"),
            channel.properties.get("wf_xunit_string", ""),
        )
        for group in groups
        for channel in group.channels()
    ]


def _is_truncated_tdms(file: BinaryIO, size: int) -> bool:
    """Follows the segments' lengths. npTDMS's own flag misses a cut within a segment's metadata.

    A logger that was stopped leaves the last length open, and what it wrote until then is sound.
    """
    while len(lead_in := file.read(_TDMS_LEAD_IN)) == _TDMS_LEAD_IN:
        order = ">" if lead_in[4] & _TDMS_BIG_ENDIAN else "<"
        (length,) = struct.unpack_from(order + "Q", lead_in, 12)
        if length == _TDMS_OPEN_ENDED or not lead_in.startswith(b"TDSm"):
            return False
        if file.tell() + length > size:
            return True
        file.seek(length, 1)
    return bool(lead_in)


def read_uff(path: Path) -> list[Column]:
    """Dataset 58, as text or binary. Each record is one channel."""
    import pyuff

    _check_size(path)
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 256, 0))
        # pyuff would leave out an unfinished last record without a word.
        if not file.read().rstrip().endswith(b"    -1"):
            raise InputError("it is truncated: its last dataset has no closing line")
    uff = pyuff.UFF(str(path))
    records = [uff.read_sets(int(i)) for i in np.flatnonzero(uff.get_set_types() == 58)]
    # Function type 1 is a time response, and 0 is unknown. An abscissa of type 18 is frequency.
    records = [
        r for r in records if r["func_type"] in (0, 1) and r["abscissa_spec_data_type"] != 18
    ]
    if not records:
        raise InputError("it has no dataset 58 with a time signal")
    names = [record["id1"] for record in records]
    if len(set(names)) < len(names) or {"", "NONE"} & set(names):
        names = [_uff_point(record) for record in records]
    columns = []
    for name, record in zip(names, records, strict=True):
        count, unit = record["num_pts"], record["abscissa_axis_units_lab"]
        if len(record["data"]) < count:
            raise InputError(
                f"it is truncated: {name} has {len(record['data'])} of {count} samples"
            )
        # Some writers pad the last line with zeros.
        values, is_even = record["data"][:count], record["abscissa_spacing"] == 1
        if not is_even:
            columns.append(Column("time", record["x"][:count], unit=unit))
        columns.append(_sampled(name, values, record["abscissa_inc"] if is_even else None, unit))
    return columns


def _uff_point(record: dict[str, Any]) -> str:
    """The node and the direction of a record's response, such as `12+Z`."""
    direction = record["rsp_dir"]
    sign = "+" if direction > 0 else "-" if direction < 0 else ""
    return f"{record['rsp_node']}{sign}{_UFF_DIRECTIONS[abs(direction)]}"


def read_lvm(path: Path) -> list[Column]:
    import lvm_read

    _check_size(path)
    # `lvm_read.read` would unpickle a file beside this one, which runs code.
    with open_text(path) as file:
        content = lvm_read.read_str("\n".join(file.read().rstrip("\r\n").splitlines()) + "\n")
    segments = [content[i] for i in range(content["Segments"])]
    first, names = segments[0], segments[0]["Channel names"]
    if any(segment["Channel names"] != names for segment in segments):
        raise InputError("its segments hold different channels. Split it")
    if len(segments[-1]["data"]) < segments[-1]["Samples"][0]:
        raise InputError("it is truncated: its last segment has fewer samples than its header says")
    has_time = "X_Value" in names
    if not has_time:
        _check_consecutive(segments)
    columns = []
    for i, name in enumerate(names[:-1] if names[-1] == "Comment" else names):
        values = np.concatenate([segment["data"][:, i] for segment in segments])
        # A slower channel ends in empty cells, and an unused one has nothing else.
        values = values[: len(np.trim_zeros(~np.isnan(values), "b"))]
        if not len(values):
            continue
        if name == "X_Value":
            columns.append(Column(name, values, unit="s" if first["Delta_X"][0] != 1 else ""))
            continue
        # The header has one cell for each column but the first time column.
        cell = i - has_time
        # The first time column gives the rate more exactly than Delta_X, which may have two digits.
        interval = first["Delta_X"][cell]
        if has_time and interval == first["Delta_X"][0]:
            interval = None
        dimension = first["X_Dimension"][cell] if "X_Dimension" in first else ""
        columns.append(_sampled(name, values, interval, dimension))
    return columns


def _check_consecutive(segments: list[dict[str, Any]]) -> None:
    for number, (earlier, later) in enumerate(pairwise(segments), 2):
        elapsed = later["X0"][0] - earlier["X0"][0]
        # X0 stays 0 where each segment counts from its own start.
        if elapsed > 1.05 * len(earlier["data"]) * earlier["Delta_X"][0]:
            raise InputError(f"there is a gap before segment {number}. Split the file there")
