"""The drift monitor: its level, what it finds, and how it reads frames."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from dstl_ops import DriftMonitor
from dstl_ops.kernels import Energy, Laplace


def trips(rng, rows):
    miles = rng.lognormal(0.6, 0.9, rows)
    columns = {
        "miles": miles,
        "fare": (3 + 2.5 * miles + rng.normal(size=rows)).round(1),
        "tip": rng.exponential(2, rows) * (rng.random(rows) < 0.7),
        "passengers": rng.geometric(0.6, rows),
        "toll": np.where(rng.random(rows) < 0.2, np.nan, rng.random(rows)),
        "zone": [f"zone {x}" for x in rng.zipf(1.5, rows) % 200],
        "payment": rng.choice(np.array(["card", "cash", None]), rows, p=[0.7, 0.29, 0.01]),
        "is_shared": rng.random(rows) < 0.03,
    }
    return pd.DataFrame(columns)


def series(rng, rows):
    return np.convolve(rng.normal(size=rows + 7), np.ones(8), "valid")


def assert_holds_its_level(p_values):
    """A sound test fails this once in 1,000."""
    for level in 0.05, 0.2:
        alarms = sum(p <= level for p in p_values)
        assert alarms <= stats.binom.isf(5e-4, len(p_values), level)


SAMPLES = {
    "normal": lambda rng, rows: rng.normal(size=(rows, 30)).astype("f4"),
    "heavy": lambda rng, rows: rng.standard_cauchy((rows, 3)).astype("f4"),
    "repeats": lambda rng, rows: np.sin(np.arange(300, dtype="f4")).reshape(3, 100)[
        rng.integers(3, size=rows)
    ],
    "flags": lambda rng, rows: rng.random((rows, 4)) < 0.02,
    "table": trips,
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_level(kind):
    rng, found = np.random.default_rng(0), []
    for seed in range(120):
        monitor = DriftMonitor(SAMPLES[kind](rng, 160), permutations=99, seed=seed)
        found.append(monitor.test(SAMPLES[kind](rng, (3, 40, 200)[seed % 3]), block=1))
    assert_holds_its_level([x.p_value for x in found])
    assert_holds_its_level([min(x.columns.values(), default=1) for x in found])


def test_a_series_gets_a_block_and_keeps_the_level():
    rng, p_values = np.random.default_rng(0), []
    for seed in range(80):
        monitor, batch = DriftMonitor(series(rng, 1200), None, 99, seed), series(rng, 300)
        with pytest.warns(RuntimeWarning, match="as in a series, so the test chose") as seen:
            result = monitor.test(batch)
        p_values.append(result.p_value)
    assert_holds_its_level(p_values)
    assert [x.filename for x in seen] == [__file__]
    assert f"in blocks of {result.block} rows" in str(result)
    assert outcome(monitor.test(batch, block=result.block)) == outcome(result)


def test_a_sorted_reference_keeps_its_power():
    rng = np.random.default_rng(0)
    monitor = DriftMonitor(np.sort(rng.normal(size=3000)), seed=0)
    with pytest.warns(RuntimeWarning, match="count as sorted"):
        assert monitor.test(rng.normal(0.4, size=200)).p_value <= 0.01


CHANGES = {
    "miles": lambda x: x * 1.609,
    "fare": lambda x: x.mask(x.index % 10 < 3, 0),
    "tip": lambda x: x.mask(x.index % 25 < 2),
    "payment": lambda x: x.mask(x.index % 10 == 0, "phone"),
}


@pytest.mark.parametrize("column", CHANGES)
def test_it_names_the_column_that_changed(column):
    rng, hits = np.random.default_rng(1), 0
    for seed in range(20):
        batch = trips(rng, 200)
        batch[column] = CHANGES[column](batch[column])
        result = DriftMonitor(trips(rng, 1000), seed=seed).test(batch, block=1)
        name, p_value = next(iter(result.columns.items()))
        hits += name == column and max(p_value, result.p_value) <= 0.05
    assert hits >= 18


def test_it_sees_a_change_that_no_single_column_shows():
    rng = np.random.default_rng(0)
    batch = trips(rng, 200)
    batch["fare"] = rng.permutation(batch["fare"])
    result = DriftMonitor(trips(rng, 1000), seed=0).test(batch, block=1)
    assert result.p_value <= 0.01 and min(result.columns.values()) > 0.05


def test_queries_out_of_scope(shared):
    with np.load(shared / "data/features/text.npz") as archive:
        features, is_new = archive["features"], archive["labels"] < 0
    rng, usual, drifted, areas = np.random.default_rng(0), [], [], []
    for seed in range(30):
        known, new = rng.permutation(features[~is_new]), rng.permutation(features[is_new])
        monitor = DriftMonitor(known[:1000], seed=seed)
        usual.append(monitor.test(known[1000:1200], block=1).p_value)
        result = monitor.test(np.concatenate([known[1000:1160], new[:40]]), block=1)
        drifted.append(result.p_value <= 0.05)
        areas.append(roc_auc_score(np.arange(200) >= 160, result.rows))
    assert_holds_its_level(usual)
    assert np.mean(drifted) >= 0.9 and np.mean(areas) >= 0.92


def test_row_scores_are_kernel_sums_over_the_whole_reference(device):
    rng = np.random.default_rng(0)
    reference, batch = rng.normal(500, size=(3000, 5)), rng.normal(500, 2, size=(300, 5))
    monitor = DriftMonitor(torch.tensor(reference, device=device), Energy(), 19, seed=0)
    bandwidth = float(monitor._fit.near_anchors.unit) ** 2
    distances = cdist(reference, reference, "sqeuclidean")
    assert bandwidth == pytest.approx(np.median(distances) / 64, rel=0.15)
    expected = -logsumexp(-cdist(batch[:60], reference, "sqeuclidean") / bandwidth, 1)
    assert monitor.test(batch[:60], block=1).rows.numpy() == pytest.approx(expected, abs=1e-9)


def test_a_huge_value_is_the_least_like_the_reference():
    rng = np.random.default_rng(0)
    reference, batch = rng.normal(size=(2, 100, 4)).astype("f4")
    reference[3, 0], batch[7, 1] = 9.97e36, -1e22
    result = DriftMonitor(reference, seed=0).test(batch, block=1)
    assert result.rows.isfinite().all() and result.rows.argmax() == 7 and result.p_value > 0.05


def outcome(result):
    return result.p_value, result.columns, result.rows.tolist()


def test_frames_are_matched_by_name_whatever_holds_them():
    rng = np.random.default_rng(0)
    reference, batch = trips(rng, 200), trips(rng, 30)
    expected = outcome(DriftMonitor(reference, seed=0).test(batch))
    for convert in (
        pytest.importorskip("polars").from_pandas,
        pd.DataFrame.convert_dtypes,
        lambda x: x.astype({"zone": "category", "passengers": float, "is_shared": object}),
    ):
        monitor = DriftMonitor(convert(reference), seed=0)
        assert outcome(monitor.test(batch[batch.columns[::-1]].assign(more=1))) == expected
        assert outcome(monitor.test(convert(batch))) == expected


def test_timestamps_and_identifiers_are_left_out_and_named():
    def stamped(rows, first):
        numbers = first + rng.permutation(rows)
        times = pd.to_datetime(numbers, unit="h")
        more = {"trip": numbers, "at": times, "day": times.strftime("%Y-%m-%d")}
        more |= {"code": [f"t{x}" for x in numbers], "driverId": 1000 * numbers, "note": None}
        return trips(rng, rows).assign(**more, wait=pd.to_timedelta(rng.random(rows), unit="m"))

    rng = np.random.default_rng(0)
    result = DriftMonitor(stamped(300, 0), seed=0).test(stamped(80, 300), block=1)
    assert list(result.left_out) == ["trip", "at", "day", "code", "driverId", "note"]
    assert result.p_value > 0.05 and "wait" in result.columns
    assert "left out: at (timestamps)" in str(result)


@pytest.mark.parametrize("column", ["miles", "zone"])
def test_a_column_that_went_missing_altogether_is_drift(column):
    rng = np.random.default_rng(0)
    result = DriftMonitor(trips(rng, 300), seed=0).test(
        trips(rng, 20).assign(**{column: None}), block=1
    )
    assert next(iter(result.columns.items())) == (column, 0.001)


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda x: x.drop(columns="tip"), ValueError, "no column 'tip'"),
        (lambda x: x.astype({"fare": str}), TypeError, "'fare' holds numbers.*String"),
        (lambda x: x.assign(zone=3), TypeError, "'zone' holds categories.*Int64"),
        (lambda x: x[:1], ValueError, "needs 2 rows"),
        (lambda x: x[:0], ValueError, "needs 2 rows"),
        (lambda x: x.to_numpy(), TypeError, "reference was a frame"),
    ],
)
def test_bad_frames(spoil, error, message):
    frame = trips(np.random.default_rng(0), 50)
    with pytest.raises(error, match=message):
        DriftMonitor(frame).test(spoil(frame))


def test_bad_arrays():
    with pytest.raises(ValueError, match="at least 8 rows, but has 7"):
        DriftMonitor(torch.ones(7, 3))
    with pytest.raises(TypeError, match="kernel must be"):
        DriftMonitor(torch.ones(9, 3), "rbf")
    monitor = DriftMonitor(torch.ones(9, 3))
    assert monitor.test(torch.ones(2, 3)).p_value == 1
    for batch, message in [
        (torch.ones(5, 4), "4 values in a row, but the reference has 3"),
        (torch.ones(5, 3) * torch.nan, "the batch has a NaN"),
        (np.full((5, 3), 1e300), "torch.float32 lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            monitor.test(batch)


@pytest.mark.parametrize("kind", ["normal", "table"])
def test_copies_and_threads_agree(kind):
    rng = np.random.default_rng(0)
    reference, batch = SAMPLES[kind](rng, 200), SAMPLES[kind](rng, 40)
    monitor, blocks = DriftMonitor(reference, [Laplace(), Energy()]), [1, 2, 1, 5] * 2
    expected = [outcome(monitor.test(batch, block=x)) for x in blocks]
    reference[:] = (
        reference[::-1].copy() if kind == "normal" else reference[::-1].set_index(reference.index)
    )
    for same in monitor, copy.deepcopy(monitor), pickle.loads(pickle.dumps(monitor)):
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda x, same=same: outcome(same.test(batch, block=x)), blocks)
            assert list(found) == expected
