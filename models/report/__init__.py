"""The report: one HTML file that needs no network and runs no script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from ..diagnosis.diagnoses import reliability
from ..diagnosis.model import Model
from ..diagnosis.other_machine import OtherMachine
from .charts import WIDTH, Sheet

if TYPE_CHECKING:
    from ..training.run import Run

REPORT_FILE = "report.html"
_OPEN_SHEETS = 8


def render(
    model: Model, sheets: Sequence[Sheet], origin: str, training: dict[str, Any] | None = None
) -> str:
    """`origin` is a sentence on where the model comes from, and `training` is `render_run`'s."""
    from .figures import FAULT_COLOURS, palette  # matplotlib is slow to import.

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__name__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["figure"] = lambda number: f"{float(f'{number:.3g}'):g}"
    sheets = sorted(sheets, key=lambda sheet: _urgency(sheet, model.healthy))
    diagnoses = [sheet.diagnosis for sheet in sheets]
    labels = training["metrics"]["labels"] if training else model.classes
    return environment.get_template("report.html").render(
        model=model,
        other_machine=isinstance(model.checks, OtherMachine),
        origin=origin,
        sheets=sheets,
        open_sheets=_OPEN_SHEETS,
        width=WIDTH,
        reliability=reliability(diagnoses),
        tally=Counter(d.prediction for d in diagnoses if not d.uncertain),
        uncertain=sum(bool(d.uncertain) for d in diagnoses),
        conditions=[name for name in dict.fromkeys(d.condition for d in diagnoses) if name],
        labelled=any(d.label for d in diagnoses),
        with_evidence=any(d.evidence for d in diagnoses),
        colours=palette(labels, model.healthy),
        fault_colours=FAULT_COLOURS,
        training=training,
    )


def render_run(run: Run) -> str:
    """The target's diagnosis, followed by how the training went."""
    from . import figures

    metrics, model = run.metrics, run.model
    colours = list(figures.palette(metrics["labels"], model.healthy).values())
    adapted = metrics["method"] != "source-only"
    stages = [("After adaptation" if adapted else "Without adaptation", model.network, metrics)]
    if run.source_only:
        stages.insert(0, ("Before adaptation", run.source_only, metrics["source_only"]))
    training = {
        "metrics": metrics,
        "curves": figures.curves(metrics),
        "stages": [
            (title, scores, figures.scatter(network, run.source_test, run.target_test, colours))
            for title, network, scores in stages
        ],
    }
    rows = zip(run.recordings, run.evidence, run.diagnoses, strict=True)
    sources = ", ".join(metrics["source"])
    origin = f"Learnt from condition {sources} with the method {metrics['method']}."
    return render(model, [Sheet.of(model, *row) for row in rows], origin, training)


def _urgency(sheet: Sheet, healthy: str | None) -> tuple[bool, bool, float, float]:
    """Sure faults, likely faults, other uncertain ones, healthy ones. The strongest lead each."""
    d = sheet.diagnosis
    is_healthy, evidence = d.prediction == healthy, max(d.evidence.values(), default=0)
    return is_healthy, bool(d.uncertain) != is_healthy, -evidence, -d.rms
