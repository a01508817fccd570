"""A timed row, and the file that holds rows: one line of JSON each, added as the row ends."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_FILE = Path(__file__).resolve().parents[2] / "build" / "bench.jsonl"

OURS, SPREAD_OUT, IN_COMPILE = "dstl_ops", "dstl_ops, spread out", "dstl_ops in compile"
ON_TRITON, ONE_RANK, TWO_RANKS = "dstl_ops on Triton", "one rank", "two ranks"
DETACHED, REDUCE_OVERHEAD = "dstl_ops, detached", "dstl_ops in reduce-overhead"

# The speed-up is over the fastest "rival". Any "other" is only shown.
Role = Literal["ours", "rival", "other"]


@dataclass(frozen=True)
class Machine:
    device: str
    """The section of the page: "cpu", "avx2" or "cuda"."""
    name: str
    torch: str
    ceilings: dict[str, float] = field(compare=False)
    """Operations per second by precision, and bytes per second under "copy"."""


@dataclass
class Timing:
    role: Role
    seconds: float
    error: float | None = None
    peak_bytes: int | None = None
    graph_seconds: float | None = None
    """On a GPU, as a replayed CUDA graph."""


@dataclass
class Row:
    op: str
    kind: str
    shape: str
    machine: Machine
    timings: dict[str, Timing]
    failures: list[str] = field(default_factory=list)
    work: tuple[str, float] | None = None
    """The ceiling that bounds a call, and the operations or bytes that it needs."""

    def fastest_rival(self) -> Timing | None:
        rivals = [timing for timing in self.timings.values() if timing.role == "rival"]
        return min(rivals, key=lambda timing: timing.seconds, default=None)

    def speedup(self) -> float | None:
        rival = self.fastest_rival()
        if rival is None or OURS not in self.timings:
            return None
        return rival.seconds / self.timings[OURS].seconds

    def graph_speedup(self) -> float | None:
        """Over the fastest of the rivals' graphs."""
        rivals = [x.graph_seconds for x in self.timings.values() if x.role == "rival"]
        ours = self.timings[OURS].graph_seconds if OURS in self.timings else None
        return min(filter(None, rivals)) / ours if ours and any(rivals) else None


def _line(row: Row) -> str:
    return json.dumps(asdict(row), ensure_ascii=False) + "\n"


def append(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that was killed may have left half a line, which must not swallow this one.
    is_cut = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * is_cut + _line(row))


def write(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(_line, rows)), encoding="utf-8")


def read(*paths: Path) -> list[Row]:
    """The last result of each row. A missing file has none, and half a line is passed over."""
    rows = {}
    for path in filter(Path.exists, paths):
        for line in path.read_bytes().splitlines():
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            fields["machine"] = Machine(**fields["machine"])
            fields["timings"] = {name: Timing(**x) for name, x in fields["timings"].items()}
            row = Row(**fields)
            rows[row.op, row.kind, row.shape] = row
    return list(rows.values())
