"""A run's report: one HTML file that needs no network and runs no script."""

from collections import Counter
from importlib.resources import files
from itertools import groupby

import jinja2

from ..diagnosis.diagnoses import Diagnosis
from ..training.run import Run
from . import figures
from .envelopes import envelopes, ticks

_STRIP_CELLS = 120


def render(run: Run) -> str:
    metrics = run.metrics
    colours = figures.palette(len(metrics["labels"]))
    adapted = metrics["method"] != "source-only"
    stages = [("After adaptation" if adapted else "Without adaptation", run.model.network, metrics)]
    if run.source_only:
        stages.insert(0, ("Before adaptation", run.source_only, metrics["source_only"]))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = "{:.1%}".format
    template = environment.from_string((files(__name__) / "report.html").read_text("utf-8"))
    return template.render(
        metrics=metrics,
        diagnoses=[(diagnosis, _strip(diagnosis)) for diagnosis in run.diagnoses],
        envelopes=[
            (diagnosis, envelopes(run.model, recording, diagnosis.prediction))
            for diagnosis, recording in zip(run.diagnoses, run.recordings, strict=True)
        ],
        axis=ticks(run.model),
        tally=Counter("uncertain" if d.uncertain else d.prediction for d in run.diagnoses),
        labelled=any(diagnosis.label for diagnosis in run.diagnoses),
        colours=dict(zip(metrics["labels"], colours, strict=True)),
        curves=figures.curves(metrics),
        stages=[
            (title, scores, figures.scatter(network, run.source_test, run.target_test, colours))
            for title, network, scores in stages
        ],
    )


def _strip(diagnosis: Diagnosis) -> list[tuple[str, int]]:
    """The windows' classes along the recording, as runs of equal class."""
    windows = diagnosis.windows[:: -(-len(diagnosis.windows) // _STRIP_CELLS)]
    return [(name, len(list(run))) for name, run in groupby(w.prediction for w in windows)]
