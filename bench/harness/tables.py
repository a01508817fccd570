"""Rows as Markdown tables. Any contender may be missing from any row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import geometric_mean
from typing import TypeVar

from .results import DETACHED, IN_COMPILE, ONE_RANK, OURS, SPREAD_OUT, TWO_RANKS, Row, Timing

Key = TypeVar("Key", bound=Hashable)
Cells = dict[str, str]  # by heading
Ceilings = dict[str, float]


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def by_op_and_kind(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """As `grouped`, with each op's kinds next to each other."""
    together = [row for some in grouped(rows, lambda row: row.op).values() for row in some]
    return grouped(together, lambda row: (row.op, row.kind))


def best_ceilings(rows: Sequence[Row]) -> Ceilings:
    """Each run measures them anew, and other work on the machine can only lower them."""
    names = rows[0].machine.ceilings
    return {name: max(row.machine.ceilings[name] for row in rows) for name in names}


def share_of_peak(row: Row, ceilings: Ceilings) -> float | None:
    if row.work is None or OURS not in row.timings or row.work[0] not in ceilings:
        return None
    ours = row.timings[OURS]
    return row.work[1] / (ours.graph_seconds or ours.seconds) / ceilings[row.work[0]]


def markdown(lines: Sequence[Cells], labels: int, last: Sequence[str] = ()) -> str:
    """The first `labels` columns are text. Those in `last` go to the right, in that order."""
    present = dict.fromkeys(heading for line in lines for heading in line)
    headings = [x for x in present if x not in last] + [x for x in last if x in present]
    rule = ["---"] * labels + ["--:"] * (len(headings) - labels)
    body = ([line.get(heading, "") for heading in headings] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *body))


def _spread(values: Sequence[float], style: str) -> Cells:
    picks = {"least": min, "geometric mean": geometric_mean, "most": max}
    return {heading: style.format(pick(values)) for heading, pick in picks.items()}


def _errors(timings: Iterable[Timing | None]) -> list[float]:
    return [x.error for x in timings if x and x.error is not None]


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def headline(rows: Sequence[Row]) -> str:
    """The speed-ups of each op on each kind of input."""
    ceilings, lines = best_ceilings(rows), []
    for (op, kind), some in by_op_and_kind(row for row in rows if row.speedup()).items():
        line = {"op": op, "input": kind, "rows": str(len(some))}
        line |= _spread([row.speedup() for row in some], "{:.1f}×")
        if of_graphs := [x for row in some if (x := row.graph_speedup())]:
            line["as graphs"] = " / ".join(_spread(of_graphs, "{:.1f}×").values())
        if shares := [share for row in some if (share := share_of_peak(row, ceilings))]:
            line["of peak"] = " / ".join(_spread(shares, "{:.0%}").values())
        for heading, errors in [
            ("error", _errors(row.timings[OURS] for row in some)),
            ("rival's error", _errors(row.fastest_rival() for row in some)),
        ]:
            if errors:
                line[heading] = f"{max(errors):.0e}"
        lines.append(line)
    last = ["as graphs", "of peak", "error", "rival's error"]
    return markdown(lines, 2, last) if lines else "No row has both our time and a rival's."


def own_ratios(rows: Sequence[Row]) -> str:
    """Our time over our own time, on another input or with another way to call."""
    comparisons = {
        "collapsed or an outlier, over spread out": (OURS, SPREAD_OUT),
        "a live bandwidth over a detached one": (OURS, DETACHED),
        "one call over its terms apart": (OURS, "terms apart"),
        "inside torch.compile over eager": (IN_COMPILE, OURS),
        "one rank over two ranks": (ONE_RANK, TWO_RANKS),
    }
    lines = []
    for title, names in comparisons.items():
        complete = [row for row in rows if all(name in row.timings for name in names)]
        for op, some in grouped(complete, lambda row: row.op).items():
            pairs = [[row.timings[name].seconds for name in names] for row in some]
            line = {"our time": title, "op": op} | _spread([a / b for a, b in pairs], "{:.2f}")
            a, b = max(pairs, key=lambda pair: pair[0] / pair[1])
            lines.append(line | {"µs more, in the worst row": f"{1e6 * (a - b):,.0f}"})
    return markdown(lines, 2) if lines else ""


def failures(rows: Sequence[Row]) -> str:
    lines = [f"- {row.op}, {row.kind}, {row.shape}: {x}" for row in rows for x in row.failures]
    return "\n".join(["Failures:", "", *lines]) if lines else ""


def _cells(row: Row, ceilings: Ceilings) -> Cells:
    cells = {}
    if speedup := row.speedup():
        cells["speed-up"] = f"**{speedup:.1f}×**"
    if speedup := row.graph_speedup():
        cells["as graphs"] = f"**{speedup:.1f}×**"
    if share := share_of_peak(row, ceilings):
        cells["of peak"] = f"{share:.0%}"
    for name, timing in row.timings.items():
        error = "" if timing.error is None else f" ({timing.error:.0e})"
        times = filter(None, (timing.seconds, timing.graph_seconds))
        cells[name] = " / ".join(_digits(1e3 * x) for x in times) + error
        if timing.peak_bytes is not None:
            cells["MB" if name == OURS else f"MB, {name}"] = f"{timing.peak_bytes / 1e6:,.1f}"
    return cells


def details(rows: Sequence[Row]) -> list[str]:
    """A section for each op, with a table for each kind of input."""
    ceilings, parts = best_ceilings(rows), []
    for op, of_op in grouped(rows, lambda row: row.op).items():
        parts.append(f"### {op}")
        for kind, some in grouped(of_op, lambda row: row.kind).items():
            lines = [{kind: row.shape} | _cells(row, ceilings) for row in some]
            parts.append(markdown(lines, 1, ["MB", "MB, eager"]))
    return parts
