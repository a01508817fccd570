"""What each released version saved still opens, and gives the same numbers. See saved/make.py."""

import csv
import tarfile
from pathlib import Path

import dstl_models
import pytest
from dstl_models import InputError

OPTIONS = {"steps": 12, "pretrain_steps": 12, "window": 1024, "stride": 512, "batch_size": 8}
# The tables hold four decimals.
ROUNDING = 1e-4


VERSIONS = ["v0.1.0", "875bd09", "a629d25"]
SWEPT = "sweep/1_to_11/orders_on_spectra/seed_0"


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def saved(tmp_path, version):
    with tarfile.open(Path(__file__).parent / "saved" / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    "version, run",
    [
        *(("v0.1.0", f"runs/{method}") for method in ("orders", "lmmd", "dstln", "commda")),
        *((version, SWEPT) for version in VERSIONS),
    ],
)
def test_a_model_gives_the_same_probabilities(saved, run):
    diagnoses = dstl_models.predict(saved / run, saved / "recordings/manifest.csv", condition="11")
    for diagnosis, row in zip(diagnoses, rows(saved / run / "predictions.csv"), strict=True):
        expected = {name[2:]: float(p) for name, p in row.items() if name.startswith("p_")}
        assert diagnosis.probabilities == pytest.approx(expected, abs=ROUNDING)
    confidences = [window.confidence for d in diagnoses for window in d.windows]
    expected = [float(row["confidence"]) for row in rows(saved / run / "windows.csv")]
    assert confidences == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_model_for_another_machine_gives_the_same_diagnosis(saved):
    known = {"sample_rate": 51_200, "rpm": 2100, "bpfo": 7.30093, "bpfi": 9.69907, "bsf": 3.421104}
    (found,) = dstl_models.predict(saved / "runs/geometry", saved / "runs/inner.mat", **known)
    (row,) = [x for x in rows(saved / "runs/geometry/predictions.csv") if x["label"] == "inner"]
    expected = {name[2:]: float(p) for name, p in row.items() if name.startswith("p_")}
    assert found.probabilities == pytest.approx(expected, abs=ROUNDING)
    assert found.verdict == row["verdict"] == "inner"


def resume(saved, runs=1):
    manifest = saved / "recordings/manifest.csv"
    return dstl_models.sweep(
        manifest, out=saved / "sweep", pairs=["1:11"], runs=runs, workers=0, **OPTIONS
    )


def test_a_sweep_resumes_without_training(saved):
    for path in (saved / "recordings").iterdir():
        path.touch()  # As copying does.
    before = {path: path.stat().st_mtime_ns for path in saved.glob("sweep/*/*/*/*")}
    accuracies = [float(row["target_test_accuracy"]) for row in rows(saved / "sweep/results.csv")]
    assert [result.target_test_accuracy for result in resume(saved).results] == accuracies
    assert len(before) >= 8 and before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize("version", VERSIONS[:2])
def test_no_run_is_added_to_another_versions_sweep(saved):
    before = sorted(saved.glob("sweep/**/*"))
    with pytest.raises(InputError, match="another version of dstl made"):
        resume(saved, runs=2)
    assert sorted(saved.glob("sweep/**/*")) == before


@pytest.mark.parametrize("name", ["summary.md", "results.csv"])
def test_a_sweep_keeps_a_table_that_someone_added_to(saved, name):
    path = saved / "sweep" / name
    path.write_text(edited := path.read_text("utf-8") + "My notes\n", "utf-8")
    with pytest.raises(InputError, match="not as a sweep wrote it"):
        resume(saved)
    assert path.read_text("utf-8") == edited
