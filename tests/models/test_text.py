"""Recordings in delimited text: as people save them, and what their time columns say."""

import numpy as np
import pandas as pd
import pytest
from dstl_models import InputError
from hypothesis import given, settings
from hypothesis import strategies as st

from .helpers import read

SIGNAL = np.random.default_rng(0).standard_normal((2, 300)).round(4).astype("f")
ROWS = [f"{a:.4f},{b:.4f}" for a, b in SIGNAL.T]


def numbered(cell):
    return [f"{cell(i)},{row}" for i, row in enumerate(ROWS)]


def german(lines):
    return [line.replace(",", ";").replace(".", ",") for line in lines]


def tabbed(lines):
    return [line.replace(",", "\t") + "\t" for line in lines]


def spaced(lines):
    return [line.replace(",", "  ") for line in lines]


AS_SAVED = {
    "clean": ["x,y", *ROWS],
    "no header": ROWS,
    "semicolons and decimal commas": german(["x,y", *ROWS]),
    "byte-order mark": ["\ufeffx,y", *ROWS],
    "empty rows": ["", "x,y", "", *ROWS[:100], ",", "", *ROWS[100:], ",", ""],
    "title": ["Bench 3, run of 12 May", "", "x,y", *ROWS],
    "units": ["x,y", "g,m/s2", *ROWS],
    "time": ["Time (s),x,y", *numbered(lambda i: i / 1000)],
    "unnamed time": numbered(lambda i: i / 1000),
    "clock": ["when,x,y", *numbered(lambda i: f"2024-05-12 10:00:00.{i:03}")],
    "index": [",x,y", *numbered(str)],
    "quotes": ['"x","y"', *('"' + row.replace(",", '","') + '"' for row in ROWS)],
    "spaces": ["x  y", *(" " + row.replace(",", "   ") for row in ROWS)],
    "carriage returns": [f"{row}\r" for row in ["x,y", *ROWS]],
    "all at once": ["\ufeffMessung", *german(["Zeit,X,Y", "", *numbered(lambda i: i / 1000)])],
    "savetxt": ["# x y", *spaced(ROWS)],
    "savetxt with commas in its header": ["# x, y", *spaced(ROWS)],
    "savetxt with spaces in its header": ["# x y", *ROWS],
    "LabVIEW": ["X_Value\tx\ty\tComment", *(f"\t{row}".replace(",", "\t") for row in ROWS)],
    "units in the header": ["t [s]  x [g]  y (m/s^2)", *spaced(numbered(lambda i: i / 1000))],
    "millimetres": ["time,x,y", "s,mm,mm", *numbered(lambda i: i / 1000)],
    "unknown units": ["time,x,y", "s,ticks,ticks", *numbered(lambda i: i / 1000)],
    "units in brackets": ["x;y", "[ticks];[tocks]", *german(ROWS)],
    "a title as wide as the table": ["Bench 3, run of 12 May", "x,y", *ROWS],
    "R": ['"x" "y"', *spaced(numbered(lambda i: f'"{i + 1}"'))],
    "quoted decimal commas": ["x,y", *('"' + r.replace(";", '","') + '"' for r in german(ROWS))],
    "a summary after the first row": [ROWS[0] + ",0.1,0.2", *ROWS[1:]],
    "double spacing": [line for row in ["x,y", "g,g", *ROWS] for line in (row, "")],
    "date and time": [
        "d;t;x;y",
        *(f"12.05.2024;10:00:00,{i:03};{r}" for i, r in enumerate(german(ROWS))),
    ],
    "empty rows that lose no time": [
        "t,x,y",
        *(rows := numbered(str))[:99],
        *[",,"] * 9,
        *rows[99:],
    ],
    "remarks on some rows": [
        "x,y,Seen by",
        *(r + ",Ann" * (i % 9 == 0) for i, r in enumerate(ROWS)),
    ],
    "a column of labels": ["state,x,y", *numbered(lambda i: "IR007")],
    "a rule under the names": ["x    y", "---- ----", *spaced(ROWS)],
    "a comment under the names": ["x,y", "# warmed up", *ROWS],
    "units and types": ["t,x,y", "s,g,g", ",Smp,Smp", *numbered(lambda i: i / 1000)],
    "months by name": ["when,x,y", *numbered(lambda i: f"12 May 2024 10:00:00.{i:03}")],
    "a time that stands still": ["timestamp,x,y", *numbered(lambda i: 1_715_500_000)],
    "a footer": ["# x y", *spaced(ROWS), "# end of data", "\x1a"],
    "Southeast University": tabbed([*(f"Setting {i}:,{i}" for i in range(15)), "Data", *ROWS]),
}
NAMELESS = {"no header", "unnamed time", "a summary after the first row", "Southeast University"}


def text(folder, lines, name="r.csv"):
    (folder / name).write_bytes("\n".join(lines).encode())
    return folder / name


@pytest.mark.parametrize("style", AS_SAVED)
def test_text_as_people_save_it(tmp_path, monkeypatch, style):
    monkeypatch.setattr("dstl_models.data.formats.delimited._BLOCK_CHARACTERS", 101)
    monkeypatch.setattr("dstl_models.data.formats.text.HEAD_LINES", 90)
    path = text(tmp_path, AS_SAVED[style])
    np.testing.assert_array_equal(read(path).signal, SIGNAL)
    if style not in NAMELESS:
        np.testing.assert_array_equal(read(path, channels=("y", "x")).signal, SIGNAL[::-1])


@pytest.mark.parametrize("title", [[], ["Messung"]])
def test_one_column(tmp_path, title):
    lines = [row.split(",")[0] for row in ROWS]
    lines = german([*title, *lines]) if title else lines
    np.testing.assert_array_equal(read(text(tmp_path, lines)).signal, SIGNAL[:1])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["x,y", *ROWS[:9], "1.0,NaN", *ROWS[9:]], "line 11, channel y"),
        (["x,y", *ROWS[:9], "1.0,", *ROWS[9:]], "line 11, channel y: the value is missing"),
        (["x,y", *ROWS[:9], "oops,1.0", *ROWS[9:]], "line 11, channel x: 'oops' is not a number"),
        (["x,y", *ROWS[:9], "1e38,1.0", *ROWS[9:]], "beyond the limit"),
        (["x,y", *ROWS, "0.3"], "may be truncated"),
        (["x,y", "a,b"], "no row of numbers"),
        (["1,25"] * 100, "decimal comma"),
        ([], "is empty"),
        (["Legend,x,y", *ROWS], "3 names .* for 2 columns"),
        (["x,y", *["0.5,"] * 9, *ROWS], "line 2, channel y: the value is missing"),
        (["x,y", *(f"{row} g" for row in ROWS)], "line 2, channel y: .* g' is not a number"),
        (["x,y", *ROWS[:200], *[","] * 100, *ROWS[200:]], "line 202: the row is empty"),
        (
            ["x,y", *("," if i % 20 == 5 else r for i, r in enumerate(ROWS))],
            "line 7: the row is empty",
        ),
        (["x", *["0.5"] * 9, *['""'] * 5, "0.7"], "line 11: the row is empty"),
        (["x,y", "", *ROWS[:9], "", "", "1.0,?", *ROWS[9:]], "line 14, channel y: '\\?'"),
        (["x,y", "oops,1.0", *ROWS], "line 2, channel x"),
        (["x,y", *ROWS[:9], "0,5,1.0", *ROWS[9:]], "line 11 has more than the 2 cells"),
        (["x,y", *(row.replace(".", ",") for row in ROWS)], "both the separator and the decimal"),
        ([row.replace(".", ",") for row in ROWS], "both the separator and the decimal"),
        (["x;y", *(f"{900 + i * 73 % 200:,};{i % 7}" for i in range(200))], "thousands separators"),
        (["x,y", *ROWS, "x,y", *ROWS], "line 302, channel x: 'x' is not a number"),
        ([",".join(["0.5"] * 20_000)], "one moment"),
    ],
)
def test_bad_text_is_named(tmp_path, lines, cause):
    with pytest.raises(InputError, match=f"r.csv.*{cause}"):
        read(text(tmp_path, lines))


def test_files_side_by_side_and_a_speed_channel(tmp_path):
    first = text(tmp_path, AS_SAVED["clean"], "a.csv")
    second = text(tmp_path, ["speed,z,w", *numbered(lambda i: 900 + i % 2)], "b.csv")
    recording = read(first, second, rpm="speed", sample_rate=1801)
    assert (recording.channels, recording.revolution) == (tuple("xyzw"), 120)
    with pytest.raises(InputError, match="differ in length"):
        read(first, text(tmp_path, ROWS[:-1], "b.csv"))


@settings(max_examples=40)
@given(
    width=st.integers(1, 4),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " .", "|."]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    form=st.sampled_from(["%.4f", "%.6e", "%+.5f", None]),
    index=st.booleans(),
)
def test_whatever_pandas_writes(tmp_path_factory, width, marks, ending, encoding, form, index):
    values = np.random.default_rng(width).standard_normal((80, width)).round(4)
    frame = pd.DataFrame(values, columns=["ä", "T", "v", "acc_x"][:width]).rename_axis("n")
    path = tmp_path_factory.getbasetemp() / "pandas.csv"
    dialect = {"sep": marks[0], "decimal": marks[1], "lineterminator": ending}
    frame.to_csv(path, index=index, encoding=encoding, float_format=form, **dialect)
    recording = read(path)
    assert recording.channels == tuple(frame.columns)
    np.testing.assert_array_equal(recording.signal, values.T.astype("f"))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1252", ("a [m/s²]", "d [µm]")), ("gbk", ("振动X", "振动Y")), ("utf-16", ("振动", "µ"))],
)
def test_names_in_other_encodings(tmp_path, encoding, names):
    (path := tmp_path / "r.csv").write_text("\n".join([",".join(names), *ROWS]), encoding)
    assert read(path).channels == names
    np.testing.assert_array_equal(read(path, channels=names[1:]).signal, SIGNAL[1:])


def test_a_name_that_is_a_date_holds_text(tmp_path):
    path = text(tmp_path, tabbed(ROWS), "2020.01.02.10.20.30")
    np.testing.assert_array_equal(read(path).signal, SIGNAL)


@pytest.mark.parametrize("quiet", [400, 2000])
def test_decimals_after_a_quiet_start(tmp_path, quiet):
    lines = ["acc", *["0"] * quiet, *(row.split(";")[0] for row in german(ROWS))]
    np.testing.assert_array_equal(read(text(tmp_path, lines)).signal[0, quiet:], SIGNAL[0])


def test_names_with_a_slash_are_no_units(tmp_path):
    lines = ["Bench A,Run B", "cDAQ1/ai0,cDAQ1/ai1", *ROWS]
    assert read(text(tmp_path, lines)).channels == ("cDAQ1/ai0", "cDAQ1/ai1")


def test_whole_numbers_padded_with_zeros(tmp_path):
    counts = (np.abs(SIGNAL[[0, 1, 0]]) * 300).astype(int)
    np.savetxt(path := tmp_path / "r.csv", counts.T, "%04d", ",")
    np.testing.assert_array_equal(read(path).signal, counts)


def test_a_row_of_units_is_not_the_names(tmp_path):
    lines = ["x,y,temp", "g,g,°C", *(f"{row},{38 + i % 7 / 10}" for i, row in enumerate(ROWS))]
    assert read(text(tmp_path, lines)).channels == ("x", "y", "temp")


def test_only_what_rises_steadily_is_time(tmp_path):
    assert read(text(tmp_path, ["R,T", *ROWS])).channels == ("R", "T")
    stuck = ["stuck,x,y", *numbered(lambda i: 0.5 + (i > 280))]
    assert read(text(tmp_path, stuck)).channels == ("stuck", "x", "y")
    warming = text(tmp_path, ["T,x,y", *numbered(lambda i: 38 + i // 60 / 10)])
    assert read(warming, channels=("x",), sample_rate=25_600).sample_rate == 25_600


@pytest.mark.parametrize("start", [0, 995_000], ids=["within a second", "across a second"])
def test_a_clock_in_several_columns(tmp_path, start):
    path = text(tmp_path, numbered(lambda i: "8,15,{},{}".format(*divmod(start + 39 * i, 10**6))))
    with pytest.raises(InputError, match=r"parts of a clock.*'channels'"):
        read(path)
    np.testing.assert_array_equal(read(path, channels=("5", "6")).signal, SIGNAL)


@pytest.mark.parametrize(
    ("header", "cell", "rate"),
    [
        (["time"], lambda i: f"{i / 25_600:.8f}", 25_600),
        (["Time (ms)"], lambda i: f"{i / 25.6:.4f}", 25_600),
        (["时间（ms）"], lambda i: i / 20, 20_000),
        (["t_us"], lambda i: 10**9 + 50 * i, 20_000),
        (["Zeit", "ms"], lambda i: i, 1000),
        ([], lambda i: f"{i / 12_000:.7f}", 12_000),
        (["when"], lambda i: f"23:59:59.{900 + i}" if i < 100 else f"00:00:00.{i - 100:03}", 1000),
    ],
)
def test_a_time_column_gives_the_rate_and_checks_a_given_one(tmp_path, header, cell, rate):
    lines = [f"{a},{b}" for a, b in zip(header, ["x,y", "g,g"], strict=False)]
    path = text(tmp_path, [*lines, *numbered(cell)])
    assert read(path).sample_rate == read(path, sample_rate=rate).sample_rate == rate
    with pytest.raises(InputError, match=f"time column says {rate:,} Hz, but {2 * rate:,} Hz"):
        read(path, sample_rate=2 * rate)


@pytest.mark.parametrize(
    ("name", "cell"),
    [("time", lambda i: i / 25.6), ("time", str), ("index", str), ("rpm", lambda i: 600 + i / 999)],
)
def test_a_rising_column_of_unknown_unit_gives_no_rate(tmp_path, name, cell):
    path = text(tmp_path, [f"{name},x,y", *numbered(cell)])
    assert (read(path).sample_rate, read(path, sample_rate=25_600).sample_rate) == (None, 25_600)


@settings(max_examples=40)
@given(
    rate=st.sampled_from([1024, 9600, 12_000, 25_600, 48_828, 96_000]),
    decimals=st.integers(4, 9),
    at=st.integers(1, 299),
    lost=st.integers(40, 10**6),
)
def test_rounded_times_pass_and_lost_samples_do_not(tmp_path_factory, rate, decimals, at, lost):
    def write(time):
        lines = ["time,x,y", *numbered(lambda i: f"{time(i) / rate:.{decimals}f}")]
        return text(tmp_path_factory.getbasetemp(), lines)

    np.testing.assert_array_equal(read(write(lambda i: i), sample_rate=rate).signal, SIGNAL)
    with pytest.raises(InputError, match=f"line {at + 2}: column time has a gap"):
        read(write(lambda i: i + lost * (i >= at)))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (lambda i: (i + (i > 99)) / 1000, "line 102: column time has a gap"),
        (lambda i: i % 200 / 1000, "line 202: the time in column time goes back"),
        (lambda i: "" if i == 50 else i / 1000, "line 52: the time in column time is missing"),
    ],
)
def test_a_broken_time_column_is_named_even_beside_listed_channels(tmp_path, cell, cause):
    with pytest.raises(InputError, match=cause):
        read(text(tmp_path, ["time,x,y", *numbered(cell)]), channels=("x",))


def test_late_time_stamps_that_catch_up_are_no_gap(tmp_path):
    times = np.maximum.accumulate([i + 4 * (i % 50 == 20) for i in range(300)]) / 1000
    assert read(text(tmp_path, ["time,x,y", *numbered(times.__getitem__)])).sample_rate == 1000
