"""Opening a text file in whichever of the usual encodings it has."""

from pathlib import Path
from typing import TextIO

from ...errors import InputError

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "gb18030"]


def open_text(path: Path, examined: int = 2**16) -> TextIO:
    """Opens the file in the encoding of its first `examined` bytes, where its names stand.

    Line endings stay as they are, because translating them is slow.
    """
    import chardet  # Here, so that training on tensors needs no library for files.

    with path.open("rb") as file:
        head = file.read(examined)
    encoding = chardet.detect(head, max_bytes=examined, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError("it is binary, not text")
    return path.open(encoding=encoding, errors="replace", newline="")
