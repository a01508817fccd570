import csv
import json

import dstl_models
import numpy as np
import pytest
import safetensors.torch
from dstl_models import InputError
from scipy.signal import resample_poly

from .helpers import TINY, recording_of

KNOWN = {"sample_rate": 51_200, "rpm": 2100}


@pytest.fixture
def predict(trained, tmp_path):
    def of(signal, **options):
        np.save(tmp_path / "r.npy", signal)
        return dstl_models.predict(trained[0], tmp_path / "r.npy", **options)[0]

    return of


@pytest.fixture
def outer(wheelset):
    return recording_of(wheelset, "outer", "11").signal[0]


def test_the_saved_model_repeats_the_runs_diagnosis(trained, wheelset, tmp_path):
    folder, run = trained
    assert dstl_models.predict(folder, wheelset, condition="11", out=tmp_path) == run.diagnoses
    with (tmp_path / "predictions.csv").open() as file:
        assert all(row["prediction"] == row["label"] for row in csv.DictReader(file))
    assert json.loads((folder / "metrics.json").read_text())["target_test_accuracy"] == 1


def test_another_sample_rate_is_converted(predict, outer):
    diagnosis = predict(resample_poly(outer, 2, 1), sample_rate=102_400, rpm=2100)
    assert (diagnosis.prediction, diagnosis.uncertain) == ("outer", None)


@pytest.mark.parametrize("lacking", KNOWN)
def test_nothing_is_assumed(predict, outer, lacking):
    with pytest.raises(InputError, match="--" + lacking.replace("_", "-")):
        predict(outer, **KNOWN | {lacking: None})


def test_a_dead_sensor_is_uncertain(predict, outer):
    diagnosis = predict(0 * outer, **KNOWN)
    assert "dead sensor" in diagnosis.uncertain and diagnosis.confidence == 0.25


def test_an_earlier_run_is_kept(trained, wheelset):
    with pytest.raises(InputError, match="--overwrite"):
        dstl_models.train(wheelset, source="11", target="1", out=trained[0])


def test_another_format_version_is_refused(wheelset, tmp_path):
    metadata = {"dstl": '{"format_version": 99}'}
    safetensors.torch.save_file({}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(InputError, match="version 99"):
        dstl_models.predict(tmp_path, wheelset)


def test_labels_stay_text_and_a_target_needs_none(short, rewritten, tmp_path):
    manifest = rewritten(
        short, lambda e: {"label": (e.condition == "1" and f"=<u>{e.label}") or None}
    )
    dstl_models.train(manifest, source="1", target="11", out=tmp_path, **TINY)
    assert "<u>" not in (tmp_path / "report.html").read_text()
    assert ",=<u>" not in (tmp_path / "predictions.csv").read_text()
    assert json.loads((tmp_path / "metrics.json").read_text())["target_test_accuracy"] is None
