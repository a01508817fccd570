"""One odd recording changes no other's result, and is doubted or refused by name."""

from dataclasses import replace

import dstl_models
import numpy as np
import pytest
from dstl_models import InputError
from dstl_models.data.manifest import read_manifest, write_manifest
from dstl_models.data.manifest.geometry import Geometry
from dstl_models.data.recordings import load

from .helpers import run

# Each gives the fields of a copy of a recording, its new samples among them.
ODDITIES = {
    "short": lambda r, x: {"signal": x[: r.samples // 12]},
    "slow": lambda r, x: {"rpm": 30.0},
    "in Hz": lambda r, x: {"rpm": r.entry.rpm / 60},
    "low rate": lambda r, x: {"signal": x[::4], "sample_rate": r.sample_rate / 4},
    "no speed": lambda r, x: {"rpm": None},
    "no geometry": lambda r, x: {"geometry": None},
}


def odd_copy(entry, oddity, folder):
    recording = load(entry)
    signal = np.roll(recording.signal[0], 999)
    fields = {"signal": signal} | ODDITIES[oddity](recording, signal)
    np.save(path := folder / f"{oddity} {entry.condition}.npy", fields.pop("signal"))
    return replace(entry, paths=(path,), channels=(), **fields)


def run_with(manifest, source, target, oddities, folder):
    entries = read_manifest(manifest)
    outer = {entry.condition: entry for entry in entries if entry.label == "outer"}
    odd = [odd_copy(outer[condition], oddity, folder) for condition, oddity in oddities]
    write_manifest(folder / "m.csv", [*entries, *odd])
    return dstl_models.train(
        folder / "m.csv", source=source, target=target, out=folder / "run", baseline=False
    )


def assert_alike(result, alone, oddities):
    count = len(alone.diagnoses)
    assert result.model.to_bytes() == alone.model.to_bytes()
    for found, expected in zip(result.diagnoses[:count], alone.diagnoses, strict=True):
        assert replace(found, path=expected.path) == expected
    assert all(d.uncertain for d in result.diagnoses[count:])
    assert all(
        f"{oddity} {side}.npy" in result.metrics["warnings"][-1] for side, oddity in oddities
    )


def test_on_the_same_machine(wheelset, trained, tmp_path):
    oddities = [
        ("11", "short"),
        ("11", "slow"),
        ("11", "no speed"),
        ("1", "in Hz"),
        ("1", "low rate"),
    ]
    result = run_with(wheelset, "1", "11", oddities, tmp_path)
    assert_alike(result, trained[1], oddities)
    assert [d.likeliest for d in result.diagnoses[-3:]] == [None] * 3
    counts, alone = (run.metrics["target_recordings"] for run in (result, trained[1]))
    assert (counts["right"], counts["missed_faults"]) == (alone["right"], alone["missed_faults"])


def test_on_another_machine(two_machines, carried_over, tmp_path):
    oddities = [("8", "no geometry"), ("8", "slow"), ("11", "in Hz"), ("11", "no speed")]
    assert_alike(run_with(two_machines, "11", "8", oddities, tmp_path), carried_over[1], oddities)


@pytest.mark.parametrize(
    ("oddity", "cause"),
    [("short", "too short"), ("in Hz", "20 rpm"), ("low rate", "--sample-rate 12800")],
)
def test_the_only_recording_of_a_class_is_refused(wheelset, tmp_path, oddity, cause):
    entries = [
        odd_copy(entry, oddity, tmp_path) if entry.name == "inner_1.mat" else entry
        for entry in read_manifest(wheelset)
    ]
    write_manifest(tmp_path / "m.csv", entries)
    with pytest.raises(InputError, match=f"{oddity} 1.npy is needed for training.*{cause}"):
        run(tmp_path / "m.csv", "1", "11")


def test_a_short_recording_in_a_condition_of_its_own(wheelset, trained, tmp_path):
    entries = read_manifest(wheelset)
    odd = replace(odd_copy(entries[5], "short", tmp_path), condition="alone")
    write_manifest(tmp_path / "m.csv", [*entries, odd])
    result = run(tmp_path / "m.csv", "1", ["11", "alone"], steps=1)
    assert result.model.window == trained[1].model.window
    assert "too short" in result.diagnoses[-1].uncertain


def test_orders_that_are_rounded_differently_are_one_bearing(wheelset, rewritten):
    def rounded(entry):
        is_odd = entry.condition == "11" or entry.label == "inner"
        return {"geometry": Geometry(*(1.0001 * x for x in entry.geometry))} if is_odd else {}

    assert run(rewritten(wheelset, rounded), "1", "11", steps=1).metrics["machine"] == "same"
