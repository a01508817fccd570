import h5py
import nptdms
import numpy as np
import pandas as pd
import pytest
from dstl_models import InputError
from dstl_models.data.recordings import conform
from scipy.io import savemat, wavfile

from .helpers import read

SIGNAL = np.random.default_rng(0).standard_normal((2, 300)).round(4).astype("f")
ROWS = [f"{a:.4f},{b:.4f}" for a, b in SIGNAL.T]


def numbered(cell):
    return [f"{cell(i)},{row}" for i, row in enumerate(ROWS)]


def german(lines):
    return [line.replace(",", ";").replace(".", ",") for line in lines]


def tabbed(lines):
    return [line.replace(",", "\t") + "\t" for line in lines]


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
    "Southeast University": tabbed([*(f"Setting {i}:,{i}" for i in range(15)), "Data", *ROWS]),
}


def text(folder, lines, name="r.csv"):
    (folder / name).write_bytes("\n".join(lines).encode())
    return folder / name


@pytest.mark.parametrize("style", AS_SAVED)
def test_text_as_people_save_it(tmp_path, monkeypatch, style):
    monkeypatch.setattr("dstl_models.data.formats.delimited._CHUNK_ROWS", 101)
    np.testing.assert_array_equal(read(text(tmp_path, AS_SAVED[style])).signal, SIGNAL)


@pytest.mark.parametrize("title", [[], ["Messung"]])
def test_one_column(tmp_path, title):
    lines = [row.split(",")[0] for row in ROWS]
    lines = german([*title, *lines]) if title else lines
    np.testing.assert_array_equal(read(text(tmp_path, lines)).signal, SIGNAL[:1])


def test_channels_are_named_in_any_case_and_order(tmp_path):
    recording = read(text(tmp_path, AS_SAVED["time"]), channels=("Y", "x"))
    np.testing.assert_array_equal(recording.signal, SIGNAL[::-1])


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
    ],
)
def test_bad_text_is_named(tmp_path, lines, cause):
    with pytest.raises(InputError, match=f"r.csv.*{cause}"):
        read(text(tmp_path, lines))


def write_mat_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["x"] = SIGNAL
        file["x"].attrs["MATLAB_class"] = np.bytes_("single")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_tdms(path):
    with nptdms.TdmsWriter(path) as writer:
        rows = zip("xy", SIGNAL, strict=True)
        writer.write_segment([nptdms.ChannelObject("g", *r, {"wf_increment": 1e-3}) for r in rows])


WRITERS = {
    "v5.mat": lambda path: savemat(path, {"x": SIGNAL.T, "rate": 1000, "note": "text"}),
    "v73.mat": write_mat_73,
    "rows.npy": lambda path: np.save(path, SIGNAL),
    "columns.npy": lambda path: np.save(path, SIGNAL.T),
    "r.wav": lambda path: wavfile.write(path, 1000, SIGNAL.T),
    "r.parquet": lambda path: pd.DataFrame(SIGNAL.T, columns=["x", "y"]).to_parquet(path),
    "r.tdms": write_tdms,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_whole_and_truncated(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    recording = read(path)
    np.testing.assert_array_equal(recording.signal, SIGNAL)
    assert recording.sample_rate == (1000 if path.suffix in (".wav", ".tdms") else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        read(path)


def test_a_pickle_is_not_loaded(tmp_path):
    np.save(tmp_path / "r.npy", np.array([{}] * 100))
    with pytest.raises(InputError, match="allow_pickle"):
        read(tmp_path / "r.npy")


def test_several_signals_in_a_mat_are_listed(tmp_path):
    savemat(path := tmp_path / "r.mat", {"bearing": {"gs": SIGNAL[0]}, "fan": SIGNAL[1]})
    with pytest.raises(InputError, match=r"several signals: bearing\.gs, fan"):
        read(path)
    np.testing.assert_array_equal(read(path, channels=("bearing.gs",)).signal, SIGNAL[:1])


def test_paderborn(tmp_path):
    channels = np.array(
        [("force", SIGNAL[0, :99]), ("vibration_1", SIGNAL[1])], [("Name", "O"), ("Data", "O")]
    )
    savemat(path := tmp_path / "r.mat", {"N15_M07_F10_K001_1": {"Y": channels}})
    np.testing.assert_array_equal(read(path, channels=("vibration_1",)).signal, SIGNAL[1:])


def test_files_side_by_side_and_a_speed_channel(tmp_path):
    first = text(tmp_path, AS_SAVED["clean"], "a.csv")
    second = text(tmp_path, ["speed,z,w", *numbered(lambda i: 900 + i % 2)], "b.csv")
    recording = read(first, second, rpm="speed", sample_rate=1801)
    assert (recording.channels, recording.revolution) == (tuple("xyzw"), 120)
    with pytest.raises(InputError, match="differ in length"):
        read(first, text(tmp_path, ROWS[:-1], "b.csv"))


def test_resampling_keeps_a_tone_and_drops_what_would_alias(tmp_path):
    def tone(hz, rate):
        return np.sin(2 * np.pi * hz * np.arange(rate) / rate)

    np.save(tmp_path / "r.npy", tone(500, 48_000) + tone(10_000, 48_000))
    recording = conform(read(tmp_path / "r.npy", sample_rate=48_000), 12_000, ["1"])
    np.testing.assert_allclose(recording.signal[0, 50:-50], tone(500, 12_000)[50:-50], atol=5e-3)


def test_columns_in_another_order_are_put_right(tmp_path):
    recording = conform(read(text(tmp_path, AS_SAVED["clean"])), None, ["Y", "X"])
    np.testing.assert_array_equal(recording.signal, SIGNAL[::-1])
