"""Recordings in text, whose first lines tell the format better than their suffix does."""

import re
from pathlib import Path

from ...errors import InputError
from ..columns import Column
from .delimited import read_rows
from .encoding import open_text
from .header import LONGEST_LINE, ONE_ROW_PER_SAMPLE, find_layout
from .instruments import read_lvm, read_uff

HEAD_LINES = 1000
# A line of -1, the number of a dataset, and then anything but a third lone number.
_UFF_START = re.compile(r"\s*    -1 *\n +\d+(b.*| *)\n(?! *-?\d+ *\n)")


def read_text(path: Path) -> list[Column]:
    # Binary UFF has a header in text but is no text, so this comes before decoding.
    with path.open(encoding="latin-1") as file:
        if _UFF_START.match(file.read(512)):
            return read_uff(path)
    with open_text(path) as file:
        head = [line for _ in range(HEAD_LINES) if (line := file.readline(LONGEST_LINE))]
        if head and head[0].startswith("LabVIEW Measurement"):
            return read_lvm(path)
        if any(len(line) == LONGEST_LINE for line in head):
            raise InputError(
                f"a line is over {LONGEST_LINE:,} characters long. {ONE_ROW_PER_SAMPLE}"
            )
        layout = find_layout([line.rstrip("\r\n") for line in head])
        return read_rows("".join(head[layout.start :]), file, layout)
