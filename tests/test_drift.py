"""The drift monitor: its level, what it finds, and how it reads frames."""

import copy
import json
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from dstl_ops import DriftMonitor
from dstl_ops.drift import counts, joint, novelty
from dstl_ops.kernels import Energy, Laplace

WORKLOAD = runpy.run_path(str(Path(__file__).parents[1] / "bench/workloads/trips.py"))
trips, CHANGES = WORKLOAD["trips"], WORKLOAD["CHANGES"]


def run(reference, batch, **keywords):
    """With few permutations, so that the least p-value is 0.01."""
    return DriftMonitor(reference, None, 99, 0, **keywords).test(batch, block=1)


def first(result):
    return next(iter(result.columns.items()))


def highest_rows(result, count):
    return sorted(result.rows.argsort(descending=True)[:count].tolist())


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
    for seed in range(60):
        monitor = DriftMonitor(SAMPLES[kind](rng, 160), permutations=19, seed=seed)
        found.append(monitor.test(SAMPLES[kind](rng, (3, 40, 200)[seed % 3]), block=1))
    assert_holds_its_level([x.p_value for x in found])
    assert_holds_its_level([min(x.columns.values(), default=1) for x in found])


def test_each_monitor_keeps_the_level(monkeypatch):
    """With so few held-out rows, one split for all batches would often be unlucky."""
    monkeypatch.setattr(joint, "HELD_OUT_ROWS", (32, 32))
    rng = np.random.default_rng(0)
    for seed in range(6):
        monitor = DriftMonitor(rng.normal(size=600), None, 19, seed)
        assert_holds_its_level(
            [monitor.test(rng.normal(size=120), block=1).p_value for _ in range(25)]
        )


def test_the_columns_of_a_series_keep_the_level():
    def readings(rows):
        x = series(rng, rows)
        return pd.DataFrame({"x": np.where(x > 5, np.nan, x), "is_high": series(rng, rows) > 2})

    rng = np.random.default_rng(0)
    monitors = [DriftMonitor(readings(600), None, 19, seed) for seed in range(30)]
    assert_holds_its_level([first(x.test(readings(200), block=24))[1] for x in monitors])
    assert first(monitors[0].test(readings(200).add([9, 0]), block=24)) == ("x", 0.05)


def test_a_series_gets_a_block_and_keeps_the_level():
    rng, p_values = np.random.default_rng(0), []
    for seed in range(40):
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


@pytest.mark.parametrize("column, change", CHANGES.values(), ids=CHANGES)
def test_it_names_the_column_that_changed(column, change):
    rng = np.random.default_rng(1)
    for _ in range(3):
        batch = trips(rng, 200)
        result = run(trips(rng, 1000), batch.assign(**{column: change(batch[column])}))
        assert first(result)[0] == column and max(first(result)[1], result.p_value) <= 0.05


@pytest.mark.parametrize(
    "column, value, rows, change",
    [
        ("miles", np.nan, 5, "missing from 0% to 1%"),
        ("payment", "phone", 5, "share of 'phone' from 0% to 1%"),
        ("zone", "airport", 8, "share of 'airport' from 0% to 1.6%"),
        ("zone", "zone 150", 30, "share of 'zone 150' from 0."),
        ("miles", [1e9, 2e9, 3e9, np.inf], 4, "share of 1e+09 or more from 0% to 0.8%"),
        ("fare", -999, 4, "share of -999 from 0% to 0.8%"),
        ("tip", "N/A", 5, "share of 'N/A' from 0% to 1%"),
        ("tip", list("abcde"), 5, "text such as 'a' from 0% to 1%"),
    ],
)
def test_a_few_broken_values_are_found_and_come_first(column, value, rows, change):
    rng = np.random.default_rng(2)
    batch = trips(rng, 500).astype({column: object})
    batch.loc[: rows - 1, column] = value
    result = run(trips(rng, 4000), batch)
    assert result.p_value <= 0.05 and result.changes[column].startswith(change)
    assert [name for name, p_value in result.columns.items() if p_value <= 0.05] == [column]
    assert highest_rows(result, rows) == list(range(rows))


def test_a_batch_from_the_reference_itself_is_no_drift():
    reference = trips(np.random.default_rng(0), 1000)
    assert run(reference, reference[:300]).p_value > 0.05


@given(st.integers(2, 3000), st.integers(2, 300), st.floats(0, 1), st.floats(0, 1))
def test_a_count_is_never_surer_than_fishers_test(n, m, before, after):
    hits = np.array([[round(before**4 * n)], [round(after * m)]])
    exact = stats.hypergeom.sf(hits[1, 0] - 1, n + m, hits.sum(), m)
    (found,) = counts._upper_tail(hits, np.array([[n], [m]]))
    assert exact * (1 - 1e-9) <= found <= (1.1 * exact + 1e-300 if exact < 1e-3 else 1)


SMALL_NUMBERS = st.lists(st.integers(0, 9).map(lambda x: x / 3), min_size=8, max_size=30)


@given(SMALL_NUMBERS, SMALL_NUMBERS)
def test_effects_are_the_largest_gap_and_the_total_variation(before, after):
    frames = [pd.DataFrame({"x": np.add(x, 0.1), "kind": x}) for x in (before, after)]
    effects = DriftMonitor(frames[0], None, 1, categories="kind").test(frames[1], block=1).effects
    shares = [x["kind"].value_counts(normalize=True) for x in frames]
    assert effects["x"] == pytest.approx(stats.ks_2samp(before, after, method="asymp").statistic)
    assert effects["kind"] == pytest.approx(shares[0].sub(shares[1], fill_value=0).abs().sum() / 2)


def test_a_result_says_how_much_and_names_its_rows():
    rng = np.random.default_rng(0)
    reference, batch = trips(rng, 500), trips(rng, 201).set_axis(pd.date_range("2024", periods=201))
    batch = batch.assign(miles=batch["miles"] * 2, fare=batch["fare"] * 10)
    batch.loc["2024-02-01", "tip"] = 1e9
    result = run(reference.assign(id=range(500)), batch)
    assert list(result.columns.items())[:2] == [("fare", 0.01), ("miles", 0.01)]
    medians = [x["miles"].quantile(0.5, "lower") for x in (reference, batch)]
    assert "median from {:.5g} to {:.5g}".format(*medians) in str(result)
    plain = result.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert plain["effects"] == result.effects and plain["left_out"] == {"id": "counts the rows"}
    top = str(batch.index[int(result.rows.argmax())])
    assert plain["rows"][0] == {"row": top, "score": result.rows.max().item()}
    assert f"like the reference: {top}, " in str(result)


def test_it_sees_a_change_that_no_single_column_shows():
    rng = np.random.default_rng(0)
    batch = trips(rng, 200)
    batch["fare"] = rng.permutation(batch["fare"])
    result = run(trips(rng, 1000), batch)
    assert result.p_value <= 0.01 and min(result.columns.values()) > 0.05


def test_queries_out_of_scope(shared):
    with np.load(shared / "data/features/text.npz") as archive:
        features, is_new = archive["features"], archive["labels"] < 0
    rng, usual, drifted, areas = np.random.default_rng(0), [], [], []
    for seed in range(10):
        known, new = rng.permutation(features[~is_new]), rng.permutation(features[is_new])
        monitor = DriftMonitor(known[:1000], None, 99, seed)
        usual.append(monitor.test(known[1000:1200], block=1).p_value)
        result = monitor.test(np.concatenate([known[1000:1160], new[:40]]), block=1)
        drifted.append(result.p_value <= 0.05)
        areas.append(roc_auc_score(np.arange(200) >= 160, result.rows))
    assert_holds_its_level(usual)
    assert np.mean(drifted) >= 0.9 and np.mean(areas) >= 0.92


def test_row_scores_are_kernel_sums_over_the_whole_reference(device):
    rng = np.random.default_rng(0)
    reference, batch = rng.normal(500, size=(3000, 5)), rng.normal(500, 2, size=(60, 5))
    monitor = DriftMonitor(torch.tensor(reference, device=device), Energy(), 19, seed=0)
    bandwidth = monitor._near.unit**2
    distances = cdist(reference[::4], reference[::4], "sqeuclidean")
    assert bandwidth == pytest.approx(np.median(distances) / 64, rel=0.15)
    expected = -logsumexp(-cdist(batch, reference, "sqeuclidean") / bandwidth, 1)
    assert monitor.test(batch, block=1).rows.numpy() == pytest.approx(expected, abs=1e-9)


def test_a_large_batch_is_scored_against_a_random_part_of_the_reference(monkeypatch):
    rng = np.random.default_rng(0)
    monitor, batch = DriftMonitor(np.sort(rng.random(9000)), None, 1, 0), rng.random(300)
    expected = monitor.test(batch, block=1).rows
    monkeypatch.setattr(novelty, "MOST_PRODUCTS", 1)
    assert 0 < (monitor.test(batch, block=1).rows - expected).abs().max() < 0.15


def test_a_huge_value_is_the_least_like_the_reference():
    rng = np.random.default_rng(0)
    reference, batch = rng.normal(size=(2, 100, 4)).astype("f4")
    reference[3, 0], batch[7, 1] = 9.97e36, -1e22
    result = DriftMonitor(reference, seed=0).test(batch, block=1)
    assert result.rows.isfinite().all() and result.rows.argmax() == 7 and result.p_value > 0.05


def in_polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


def outcome(result):
    return result.p_value, result.columns, result.rows.tolist()


def test_frames_are_matched_by_name_whatever_holds_them():
    rng = np.random.default_rng(0)
    reference, batch = trips(rng, 200), trips(rng, 30)
    expected = outcome(run(reference, batch))
    for convert in (
        in_polars,
        pd.DataFrame.convert_dtypes,
        lambda x: x.astype({"zone": "category", "passengers": float, "is_shared": object}),
    ):
        shuffled = batch[batch.columns[::-1]].assign(more=1)
        assert outcome(run(convert(reference), shuffled)) == expected
        assert outcome(run(convert(reference), convert(batch))) == expected


HOLDERS = [
    lambda x: x,
    lambda x: x.astype("f2"),
    lambda x: x.astype("f4"),
    lambda x: x.astype("f4").astype("f8"),
    lambda x: x.astype("Float32"),
    lambda x: x.astype("f4").astype("category"),
    lambda x: x.astype(object),
    lambda x: x.astype("string"),
    lambda x: x * 3 / 3,
    lambda x: x.map(lambda y: Decimal(str(y)), na_action="ignore"),
    lambda x: x.convert_dtypes(),
]


@given(
    st.lists(st.integers(-999, 999), min_size=4, max_size=4),
    st.sampled_from([1, 100]),
    st.sampled_from(HOLDERS),
    st.sampled_from(HOLDERS),
)
def test_equal_values_are_equal(numbers, unit, before, after):
    values = pd.Series([*numbers, np.nan] * 4) / unit
    frames = [pd.DataFrame({"x": x(values), "kind": x(values)}) for x in (before, after)]
    result = DriftMonitor(frames[0], None, 1, categories="kind").test(frames[1], block=1)
    assert result.effects == {"x": 0, "kind": 0}


@pytest.mark.parametrize("dtype", [int, float, object, str, "boolean"])
def test_booleans_are_zeros_and_ones(dtype):
    flags = pd.DataFrame({"x": [True, False, False] * 4})
    assert run(flags, flags.astype(dtype)).effects == {"x": 0}


def test_a_column_of_vectors_is_tested_as_numbers():
    def texts(rows, shift=0, dtype="f4"):
        x = rng.normal(shift, size=(rows, 24))
        vectors = (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(dtype)
        return pd.DataFrame({"x": rng.random(rows), "vector": list(vectors)})

    rng = np.random.default_rng(0)
    monitor, broken = DriftMonitor(texts(400), None, 99, 0), texts(50)
    assert monitor.test(in_polars(texts(100, dtype="f8"))).p_value > 0.05
    moved = monitor.test(texts(100, 0.3))
    assert first(moved) == ("vector", 0.01) and 0.2 < moved.effects["vector"] < 0.4
    for row, value in enumerate([None, [1, 2], "N/A", np.full(24, np.nan), np.ones(24)]):
        broken.at[row, "vector"] = value
    result = monitor.test(broken, block=1)
    assert result.columns["vector"] <= 0.05 and highest_rows(result, 5) == [0, 1, 2, 3, 4]


SPELLINGS = ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d/%m/%y", "%Y%m%d", "%Y-%m", "%H:%M:%S"]
SPELLINGS += ["%Y-%m-%dT%H:%M:%S.%fZ", "%B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT", "%d-%b-%y", "%c"]
SPELLINGS += ["%m/%d/%Y %I:%M %p", "%d/%b/%Y:%H:%M:%S +0000", "%Y%m%dT%H%M%SZ", "%G-W%V"]


def test_types_and_values_decide_what_is_left_out():
    rng = np.random.default_rng(0)
    seconds, order = rng.integers(1.7e9, 1.71e9, 300), rng.permutation(300)
    times = pd.Series(pd.to_datetime(seconds, unit="s"))
    stamps = [times, times.dt.tz_localize("UTC"), times.dt.date, times.dt.to_period("D")]
    stamps += [seconds, seconds + 0.5, seconds * 1000, seconds * 10**9, seconds.astype(str)]
    stamps += [times.dt.strftime(x) for x in SPELLINGS]
    stamps += [times.dt.strftime(x).astype(int) for x in ("%Y%m%d", "%Y%m%d%H%M%S")]
    counters = [order, np.where(order, order, np.nan), np.arange(300) // 2]
    counters += [rng.choice(10**6, 300, replace=False), rng.integers(1, 99, 300).cumsum()]
    tested = [rng.lognormal(12, 1, 300).astype(int), rng.lognormal(21, 1, 300), rng.random(300)]
    tested += [np.sort(rng.integers(18, 90, 300)), times - times.min(), times.dt.month_name()]
    tested += [[f"{x}{y % 5}" for y in order] for x in ("1.2.", "marker0", "10.12.20.", "0213")]
    kinds = {"timestamps": stamps, "counts the rows": counters, "no values": [None], "": tested}
    kinds["nearly all values differ"] = [[f"t{x}" for x in order]]
    columns = {f"{k} {i} id": (k, x) for k, some in kinds.items() for i, x in enumerate(some)}
    frame = pd.DataFrame({name: x for name, (_, x) in columns.items()})
    assert run(frame, frame).left_out == {name: k for name, (k, _) in columns.items() if k}


def stamped(rng, rows, start):
    times = pd.to_datetime(start + rng.random(rows) * rows / 100, unit="D", origin="2024")
    return trips(rng, rows).assign(trip=range(100 * start, 100 * start + rows), at=times)


def test_a_column_that_is_left_out_may_not_go_missing_or_constant():
    rng = np.random.default_rng(0)
    reference, batch = (
        x.assign(day=x["at"].dt.date) for x in (stamped(rng, 400, 0), stamped(rng, 80, 4))
    )
    monitor = DriftMonitor(reference, None, 99, 0)
    for same in batch, batch.drop(columns=["trip", "at"]):
        result = monitor.test(same, block=1)
        assert result.p_value > 0.05 and not result.columns.keys() & result.left_out.keys()
    assert "left out: at (timestamps)" in str(result)
    for name, value in ("day", None), ("trip", 0), ("at", batch["at"][0]), ("zone", None):
        result = monitor.test(batch.assign(**{name: value}), block=1)
        assert first(result) == (name, 0.01) and result.effects[name] == 1
    log = pd.DataFrame({"x": rng.random(3300), "at": 1.7e9 + np.arange(3300) // 3})
    assert first(run(log, log[:20].assign(at=1.8e9))) == ("at", 0.01)


def test_ignore_and_categories_overrule_a_role():
    rng = np.random.default_rng(0)
    reference, batch = stamped(rng, 300, 0), stamped(rng, 80, 3).assign(miles=None)
    result = run(reference, batch.drop(columns="zone"), ignore=["miles", "zone"])
    assert result.p_value > 0.05 and result.left_out["miles"] == "ignored"
    result = run(reference, batch, ignore="miles", categories=["trip", "passengers"])
    assert result.effects["trip"] == 1 and result.changes["passengers"].startswith("share of")


def test_a_batch_is_ranked_among_the_periods():
    def day(number, rows=100):
        usual = trips(rng, rows)[["miles", "tip", "payment"]]
        return usual.assign(tip=usual["tip"] + rng.normal(0, 0.5), day=number)

    rng = np.random.default_rng(0)
    reference = pd.concat([day(x) for x in range(19)])
    monitor = DriftMonitor(reference, seed=0, period="day")
    assert run(reference, day(19), ignore="day").p_value <= 0.05
    assert_holds_its_level([monitor.test(day(19, x)).p_value for x in [100, 100, 10] * 4])
    for name, change in (
        ("miles", lambda x: x * 5),
        ("payment", lambda x: x.mask(x.index < 15, "new")),
    ):
        batch = day(19).drop(columns="day")
        result = monitor.test(batch.assign(**{name: change(batch[name])}))
        assert first(result) == (name, 0.05) and result.p_value == 0.05
    assert "ranked among 19 periods" in str(result) and highest_rows(result, 15) == list(range(15))


def test_an_arrays_periods_are_given_as_values():
    def day(shift=0, spread=1):
        return rng.normal(shift + rng.normal(0, 0.2, 8), spread, (50, 8))

    rng, days = np.random.default_rng(0), torch.arange(24).repeat_interleave(50)
    monitor = DriftMonitor(np.vstack([day() for _ in range(24)]), seed=0, period=days)
    assert_holds_its_level([monitor.test(day()).p_value for _ in range(12)])
    assert [monitor.test(x).p_value for x in (day(shift=0.8), day(spread=1.5))] == [0.04, 0.04]
    with pytest.raises(ValueError, match="takes no block"):
        monitor.test(day(), block=5)


def test_kilometres_among_real_days(shared):
    """8 February had a blizzard, and lost half of its flights' times."""
    pytest.importorskip("pyarrow")
    flights = pd.read_parquet(shared / "data/features/flights.parquet")[::3]
    monitor = DriftMonitor(flights[flights["day"] < "2013-02-08"], seed=0, period="day")
    usual, blizzard = (flights[flights["day"] == x] for x in ("2013-02-14", "2013-02-08"))
    assert monitor.test(usual).p_value > 0.05
    for batch in usual, blizzard:
        result = monitor.test(batch.assign(distance=batch["distance"] * 1.609))
        assert first(result) == ("distance", 1 / 39)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"period": "passengers"}, r"takes 19 periods, but the reference has \d$"),
        ({"period": "miles"}, "needs several rows"),
        ({"period": "toll"}, "missing in"),
        ({"period": [1, 2]}, "has 2 values, but the reference has 50 rows"),
        ({"period": np.ones((50, 2))}, "one value for each row"),
        ({"period": "zone", "kernel": Energy()}, "without a kernel"),
        ({"ignore": "mile"}, "no column 'mile', but"),
        ({"ignore": "tip", "categories": ["tip"]}, "'tip' is in both"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(ValueError, match=message):
        DriftMonitor(trips(np.random.default_rng(0), 50), **keywords)


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda x: x.drop(columns="tip"), ValueError, "no column 'tip'"),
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
    with pytest.raises(TypeError, match="no frame, so it has no column 'day'"):
        DriftMonitor(torch.ones(9, 3), period="day")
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
    monitor, blocks = DriftMonitor(reference, [Laplace(), Energy()], 99), [1, 2, 1, 5]
    expected = [outcome(monitor.test(batch, block=x)) for x in blocks]
    reference[:] = (
        reference[::-1].copy() if kind == "normal" else reference[::-1].set_index(reference.index)
    )
    for same in monitor, copy.deepcopy(monitor), pickle.loads(pickle.dumps(monitor)):
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda x, same=same: outcome(same.test(batch, block=x)), blocks)
            assert list(found) == expected
