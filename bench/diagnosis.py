"""Runs the experiments behind docs/results.md, and prints their tables.

python bench/diagnosis.py DATA OUT [EXPERIMENT ...]

DATA holds the folders cwru, hit-mfs, uestc, gearbox and mfpt, each with a manifest.csv. Every
experiment is a `dstl sweep` into OUT, and so resumes where it was stopped.
"""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from csv import DictReader
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import dstl_models
import numpy as np
from dstl_models.commands.sweep import Sweep
from dstl_models.data.manifest import Entry, conditions_of, read_manifest, write_manifest
from dstl_models.data.recordings import load
from dstl_models.settings import METHODS
from scipy.io import savemat
from scipy.stats import pearsonr, spearmanr

PUBLIC = ["cwru", "hit-mfs", "uestc", "gearbox", "mfpt"]
HARDEST = {
    "cwru": ["3:0", "0:3"],
    "hit-mfs": ["1200:600", "600:1200"],
    "uestc": ["1400:800", "800:1400"],
    "wheelset": ["1:11", "11:1"],
    "rigs": ["cwru:uestc"],
}
PAPERS = [name for name in METHODS if name != "orders"]
HEALTHY = ("normal", "Normal", "healthy")


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path

    def manifest(self, name: str) -> Path:
        if name in PUBLIC:
            return self.data / name / "manifest.csv"
        path = self.out / "data" / name / "manifest.csv"
        if name == "wheelset" and not path.exists():
            dstl_models.simulate(name, out=path.parent, conditions=["1", "6", "11", "14"])
        if name == "rigs":
            races = {"IR": "inner", "OR": "outer", "in": "inner", "ou": "outer"}
            chosen = {"cwru": [e for e in self.entries("cwru") if e.condition == "0"]}
            chosen["uestc"] = self.entries("uestc")
            entries = [
                replace(e, label=races.get(str(e.label)[:2]), condition=rig)
                for rig, some in chosen.items()
                for e in some
            ]
            write_manifest(path, [e for e in entries if e.label])
        return path

    def entries(self, name: str) -> list[Entry]:
        return read_manifest(self.manifest(name))

    def derive(self, name: str, entries: Iterable[Entry]) -> str:
        write_manifest(self.manifest(name), entries)
        return name

    def sweep(self, name: str, folder: str = "", **options: Any) -> Sweep:
        out = self.out / (folder or name)
        return dstl_models.sweep(self.manifest(name), out=out, workers=0, **options)

    def show(self, name: str, folder: str = "", **options: Any) -> None:
        print(f"# {folder or name}\n\n{self.sweep(name, folder, **options).summary}", flush=True)


def papers(study: Study) -> None:
    """Every method of the two papers."""
    for name in "cwru", "hit-mfs", "rigs":
        study.show(name, pairs=HARDEST[name], methods=PAPERS)
    study.show("gearbox", pairs=["0:90"], methods="commda")


def networks(study: Study) -> None:
    """Each paper's comparison on its own network."""
    rivals = {"commda": ["lmmd", "daan", "bnm", "commda"], "dstln": ["jmmd"]}
    for network, own in rivals.items():
        methods = ["mk-mmd", "coral", "dann", *own]
        study.show("cwru", f"cwru-{network}", pairs=["3:0"], network=network, methods=methods)


def default(study: Study) -> None:
    """The default method on every task, with the shaft's speed and without."""
    for name in *PUBLIC, "wheelset":
        study.show(name)
    study.show("rigs", pairs=HARDEST["rigs"])
    # The manifest of mfpt has no speed, but its files state 25 Hz.
    study.show(study.derive("mfpt-with-rpm", (replace(e, rpm=1500) for e in study.entries("mfpt"))))
    for name in "hit-mfs", "uestc", "wheelset":
        blind = (replace(entry, rpm=None) for entry in study.entries(name))
        study.show(study.derive(f"{name}-without-rpm", blind), pairs=HARDEST[name])


def windows(study: Study) -> None:
    """The default method and the papers' best on hit-mfs, at equal lengths of window."""
    study.show("hit-mfs", methods=["lmmd", "jmmd"])
    for window in 2048, 8192:
        folder = f"hit-mfs-{window}"
        study.show("hit-mfs", folder, pairs=HARDEST["hit-mfs"], window=window)
    study.show("hit-mfs", "hit-mfs-8192", pairs=HARDEST["hit-mfs"], window=8192, methods="lmmd")


def _pieces(study: Study, name: str, entry: Entry, count: int) -> list[Entry]:
    """A recording cut into several, which stand for as many machines."""
    recording, pieces = load(entry), []
    columns = {"signal": recording.signal.T}
    if isinstance(entry.rpm, str):
        columns[entry.rpm] = recording.rpm[:, None]
    for i, rows in enumerate(np.array_split(np.arange(recording.samples), count)):
        path = study.out / "data" / f"{name}-pieces" / f"{entry.paths[0].stem}_{i}.mat"
        path.parent.mkdir(parents=True, exist_ok=True)
        savemat(path, {key: values[rows] for key, values in columns.items()})
        pieces.append(replace(entry, paths=(path,), channels=("signal",)))
    return pieces


def fleets(study: Study) -> None:
    """Targets of nine healthy recordings from the other conditions, alone and with one fault."""
    print("| set | target | method | false alarms | missed faults | right | uncertain |")
    for name in "uestc", "gearbox", "hit-mfs", "wheelset":
        entries = study.entries(name)
        conditions, totals = conditions_of(entries), defaultdict(Counter)
        for source in conditions[0], conditions[-1]:
            others = [e for e in entries if e.condition != source]
            count = math.ceil(9 / (len(conditions) - 1))
            cut = [p for e in others if e.label in HEALTHY for p in _pieces(study, name, e, count)]
            faults = {e.label: e for e in others if e.label not in HEALTHY}
            targets = {"healthy": cut[:9]} | {
                f"with {label}": [*cut[:9], _pieces(study, name, entry, count)[0]]
                for label, entry in faults.items()
            }
            rows = [e for e in entries if e.condition == source]
            rows += [replace(e, condition=c) for c, some in targets.items() for e in some]
            fleet = study.derive(f"{name}-fleet-{source}", rows)
            pairs = [(source, target) for target in targets]
            results = study.sweep(fleet, pairs=pairs, seeds=[0]).results
            if name == "uestc":
                results += study.sweep(fleet, pairs=pairs[:2], seeds=[0], methods="mk-mmd").results
            for result in results:
                metrics = json.loads(
                    (study.out / fleet / result.folder / "metrics.json").read_text()
                )
                kind = "all healthy" if result.target == "healthy" else "90% healthy"
                method = f"{result.method} on {result.network}"
                totals[kind, method].update(metrics["target_recordings"])
        for (kind, method), n in sorted(totals.items()):
            print(
                f"| {name} | {kind} | {method} | {n['false_alarms']} of {n['healthy']} | "
                f"{n['missed_faults']} of {n['faulty']} | {n['right']} of {n['labelled']} | "
                f"{n['uncertain']} |",
                flush=True,
            )


def unknown(study: Study) -> None:
    """Leaves each kind of fault out of the source, in all its sizes."""
    print("| set | new faults called uncertain | known classes called uncertain |")
    for name in "cwru", "hit-mfs", "uestc", "wheelset":
        entries, flags = study.entries(name), defaultdict(list)
        kinds = {e.label.rstrip("0123456789") for e in entries if e.label not in HEALTHY}
        for source, target in (pair.split(":") for pair in HARDEST[name]):
            for kind in sorted(kinds):
                rows = [e for e in entries if e.condition != source or not e.label.startswith(kind)]
                lacking = study.derive(f"{name}-{source}-without-{kind}", rows)
                result = study.sweep(lacking, pairs=[(source, target)], seeds=[0]).results[-1]
                with (study.out / lacking / result.folder / "predictions.csv").open() as file:
                    for row in DictReader(file):
                        flags[row["label"].startswith(kind)].append(bool(row["uncertain"]))
        new, known = (f"{sum(flags[key])} of {len(flags[key])}" for key in (True, False))
        print(f"| {name} | {new} | {known} |", flush=True)


def _correlation(name: str, pairs: Iterable[Sequence[float]]) -> None:
    x, y = zip(*pairs, strict=True)
    print(f"| {name} | {len(x)} | {pearsonr(x, y)[0]:.2f} | {spearmanr(x, y)[0]:.2f} |", flush=True)


def trust(study: Study) -> None:
    """How the two label-free measures track accuracy, over all public runs that OUT holds."""
    print("| measure | points | Pearson | Spearman |")
    pooled, centred, nearest_is_best = [], [], []
    for name in PUBLIC[:-1]:
        shift, seeds = dstl_models.shift(study.manifest(name)), defaultdict(list)
        for r in study.sweep(name, methods="source-only", network="cnn").results:
            seeds[r.source, r.target].append(r.target_test_accuracy)
        own = np.array([(shift.distances[s][t], mean(seeds[s, t])) for s, t in seeds])
        if np.ptp(own[:, 1]):
            _correlation(f"distance, {name}", own)
        pooled += list(own)
        centred += list(own - own.mean(0))
        for target, sources in shift.rankings.items():
            accuracies = [mean(seeds[source, target]) for source in sources]
            nearest_is_best.append(accuracies[0] >= max(accuracies) - 0.01)
    _correlation("distance, within each set", centred)
    _correlation("distance, across sets", pooled)
    print(f"Nearest source within a point of the best: {sum(nearest_is_best)}", end=" ")
    print(f"of {len(nearest_is_best)} targets")

    runs = defaultdict(list)
    for name in *PUBLIC, "rigs":
        for path in (study.out / name).glob("*/*/*/metrics.json"):
            metrics = json.loads(path.read_text())
            pair = metrics["estimated_reliability"], metrics["target_test_accuracy"]
            runs["all"].append(pair)
            runs[metrics["settings"]["network"]].append(pair)
    for network, pairs in runs.items():
        error = mean(abs(estimate - accuracy) for estimate, accuracy in pairs)
        _correlation(f"reliability against accuracy, {network} (mean error {error:.3f})", pairs)


EXPERIMENTS: list[Callable[[Study], None]] = [
    papers,
    networks,
    default,
    windows,
    fleets,
    unknown,
    trust,
]

if __name__ == "__main__":
    data, out, *names = sys.argv[1:]
    for experiment in EXPERIMENTS:
        if experiment.__name__ in names or not names:
            experiment(Study(Path(data).resolve(), Path(out).resolve()))
