"""Merges the rows that `pytest bench` saved into docs/benchmarks.md, and prints the headline.

The page is made from bench/results/DEVICE.jsonl, which holds the last result of every row. It gets
the summary, and DEVICE.md beside that file gets the rows.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import results, tables
from harness.results import OURS, Row
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]


def plot(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for op, some in tables.grouped(rows, lambda row: row.op).items():
        times = [1e3 * row.timings[OURS].seconds for row in some]
        axes.plot(times, [row.speedup() for row in some], "o", label=op, alpha=0.8)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xscale="log", yscale="log", title=rows[0].machine.name)
    axes.set(xlabel="dstl_ops, forward and backward (ms)", ylabel="speed-up over the fastest rival")
    axes.set_yticks(ticks := [1, 2, 3, 5, 10, 30, 100], [f"{tick}×" for tick in ticks])
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120, metadata={"Software": None})


def summary(rows: Sequence[Row]) -> list[str]:
    machine, ceilings = rows[0].machine, tables.best_ceilings(rows)
    copy = ceilings.pop("copy")
    rates = ", ".join(f"{rate / 1e9:,.0f} Gop/s in {name}" for name, rate in ceilings.items())
    title = (
        f"{machine.name}, torch {machine.torch}. Measured peaks: {rates}, and a copy at "
        f"{copy / 1e9:,.0f} GB/s."
    )
    parts = [title, tables.failures(rows), tables.own_ratios(rows), tables.headline(rows)]
    return [part for part in parts if part]


def every_row(rows: Sequence[Row], folder: Path) -> str:
    """A page of its own. Its picture goes into `folder`."""
    parts = [f"# {rows[0].machine.name}"]
    if raced := [row for row in rows if row.speedup()]:
        plot(raced, folder / (picture := f"{rows[0].machine.device}.png"))
        parts.append(f"![Speed-up against the time of a call]({picture})")
    legend = "Times are in milliseconds, with the gradient's error in brackets."
    if any(row.graph_speedup() for row in rows):
        legend += " Of two times, the first is from Python and the second as a replayed CUDA graph."
    return "\n\n".join([*parts, legend, *tables.details(rows)]) + "\n"


def publish(rows: Sequence[Row], record: Path) -> None:
    page, device = ROOT / "docs" / "benchmarks.md", rows[0].machine.device
    start, end = f"<!-- {device} -->", f"<!-- end {device} -->"
    before, after = re.split(f"(?s){start}.*{end}", page.read_text(encoding="utf-8"))
    link = f"[Every row](../bench/results/{device}.md)"
    text = "\n\n".join([start, *summary(rows), link, end])
    page.write_text(before + text + after, encoding="utf-8")
    results.write(record, rows)
    record.with_suffix(".md").write_text(every_row(rows, record.parent), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=results.DEFAULT_FILE)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--replace", action="store_true", help="drop the page's other rows")
    mode.add_argument("--preview", type=Path, metavar="DIR", help="write here, not to the page")
    options = parser.parse_args()

    rows = results.read(options.file)
    if not rows:
        sys.exit(f"{options.file} holds no finished row")
    record = ROOT / "bench" / "results" / f"{rows[0].machine.device}.jsonl"
    if not (options.replace or options.preview):
        rows = results.read(record, options.file)
    if len(machines := {f"{x.machine.name} with torch {x.machine.torch}" for x in rows}) > 1:
        sys.exit(
            f"Rows from {' and from '.join(sorted(machines))} cannot share a table. Give a file "
            "from one machine, and --replace to drop the page's rows"
        )

    if options.preview:
        options.preview.mkdir(parents=True, exist_ok=True)
        text = "\n\n".join([*summary(rows), every_row(rows, options.preview)])
        (options.preview / "benchmarks.md").write_text(text, encoding="utf-8")
    else:
        publish(rows, record)
    print(*summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()
