"""Binary and instrument formats, against files from their libraries' writers or their specs."""

import io
import pickle
import struct
import warnings

import h5py
import nptdms
import numpy as np
import pandas as pd
import pytest
import pyuff
from dstl_models import InputError
from dstl_models.data.recordings import conform
from scipy.io import savemat, wavfile

from .helpers import read

SIGNAL = np.random.default_rng(0).standard_normal((2, 300)).round(4).astype("f")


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


def uff(name, values, interval=1e-3, function=1, count=None):
    """A dataset 58 in single precision."""
    lines = ["    -1", "    58", name, *["NONE"] * 4]
    lines.append(f"{function:5}{0:10}{0:5}{0:10} {'NONE':10}{7:10}{-3:4} {'NONE':10}{1:10}{3:4}")
    lines.append(f"{2:10}{count or len(values):10}{1:10}{0:13.5E}{interval:13.5E}{0:13.5E}")
    lines += [f"{kind:10}{0:5}{0:5}{0:5} {'NONE':20} {'NONE':20}" for kind in (17, 12, 0, 0)]
    lines += ["".join(f"{x:13.5E}" for x in values[i : i + 6]) for i in range(0, len(values), 6)]
    return "\n".join([*lines, "    -1", ""])


def lvm(segments, x_columns="No", rate=1000, pause=0.0):
    lines = ["LabVIEW Measurement\t", "Separator\tTab", "Decimal_Separator\t."]
    lines += [f"X_Columns\t{x_columns}", "***End_of_Header***\t"]
    start, gap = 0.0, "\t\t" if x_columns == "Multi" else "\t"
    for segment in segments:
        count = segment.shape[1]
        settings = {
            "Samples": count,
            "X_Dimension": "Time",
            "X0": start,
            "Delta_X": f"{1 / rate:f}",
        }
        lines += ["\t", f"Channels\t2{gap}\t"]
        lines += [f"{key}\t{value}{gap}{value}\t" for key, value in settings.items()]
        second = "X_Value\t" * (x_columns == "Multi")
        lines += ["***End_of_Header***\t\t\t", f"X_Value\tx\t{second}y\tComment"]
        for i, (x, y) in enumerate(segment.T):
            time = "" if x_columns == "No" else f"{start + i / rate:f}"
            lines.append(f"{time}\t{x:f}\t" + f"{time}\t" * (x_columns == "Multi") + f"{y:f}")
        start += count / rate + pause
    return "\n".join([*lines, ""])


WRITERS = {
    "v5.mat": lambda path: savemat(path, {"x": SIGNAL.T, "rate": 1000, "note": "text"}),
    "v73.mat": write_mat_73,
    "rows.npy": lambda path: np.save(path, SIGNAL),
    "columns.npy": lambda path: np.save(path, SIGNAL.T),
    "r.wav": lambda path: wavfile.write(path, 1000, SIGNAL.T),
    "r.parquet": lambda path: pd.DataFrame(SIGNAL.T, columns=["x", "y"]).to_parquet(path),
    "r.tdms": write_tdms,
    "r.uff": lambda path: path.write_text(uff("x", SIGNAL[0]) + uff("y", SIGNAL[1])),
    "r.lvm": lambda path: path.write_text(lvm([SIGNAL])),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_whole_and_truncated(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    recording = read(path)
    np.testing.assert_array_equal(recording.signal, SIGNAL)
    assert recording.sample_rate == (
        1000 if path.suffix in (".wav", ".tdms", ".uff", ".lvm") else None
    )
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


def test_resampling_keeps_a_tone_and_drops_what_would_alias(tmp_path):
    def tone(hz, rate):
        return np.sin(2 * np.pi * hz * np.arange(rate) / rate)

    np.save(tmp_path / "r.npy", tone(500, 48_000) + tone(10_000, 48_000))
    recording = conform(read(tmp_path / "r.npy", sample_rate=48_000), 12_000, ["1"])
    np.testing.assert_allclose(recording.signal[0, 50:-50], tone(500, 12_000)[50:-50], atol=5e-3)


def test_resampling_keeps_a_stuck_channel_flat(tmp_path):
    np.save(tmp_path / "r.npy", [SIGNAL[0], np.full(300, 0.7)])
    recording = conform(read(tmp_path / "r.npy", sample_rate=51_200), 12_000, ["1", "2"])
    assert recording.flat.tolist() == [False, True]


def write_mat_with_object(path, **arrays):
    """A string as MATLAB 7.3 stores it: a reference into a store of bytes."""
    write_mat_73(path)
    with h5py.File(path, "r+") as file:
        del file["x"]
        store = file.create_dataset("#refs#/a", data=np.arange(400, dtype="u1")[None] * 37)
        file.create_dataset("#subsystem#/MCOS", data=[[store.ref] * 2], dtype=h5py.ref_dtype)
        file["note"] = np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")
        file.update(arrays)
        classes = {"note": "string", "#subsystem#/MCOS": "FileWrapper__", "#refs#/a": "uint8"}
        for name, kind in (classes | dict.fromkeys(arrays, "single")).items():
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)


def test_matlab_objects_are_no_signal(tmp_path, caplog):
    write_mat_with_object(path := tmp_path / "r.mat")
    with pytest.raises(InputError, match="holds no signal"):
        read(path)
    write_mat_with_object(path, acc=SIGNAL[:1])
    assert read(path).channels == ("acc",)
    assert "r.mat: pymatreader cannot import Matlab string" in caplog.text


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_tables_and_timetables(tmp_path, version):
    matio = pytest.importorskip("matio", reason="mat-io needs Python 3.11")
    table = pd.DataFrame(SIGNAL.T, columns=["x", "y"])
    timetable = table.set_index(np.arange(300) * np.timedelta64(2_000_000, "ns"))
    variables = {"T": table, "run": {"TT": timetable, "acc": SIGNAL[1]}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The writer says that MATLAB shows durations in seconds.
        matio.save_to_mat(path := tmp_path / "r.mat", variables, version=version)
    for name, rate in ("T", None), ("TT", 500):
        recording = read(path, channels=(name,))
        np.testing.assert_array_equal(recording.signal, SIGNAL)
        assert recording.sample_rate == rate
    np.testing.assert_array_equal(read(path, channels=("T.y", "run.acc")).signal, SIGNAL[[1, 1]])


def test_a_time_vector_in_a_mat_is_never_the_signal(tmp_path):
    time = np.arange(300) / 12_000
    savemat(path := tmp_path / "r.mat", {"acc": np.ones((300, 3, 2)), "t": time})
    with pytest.raises(InputError, match=r"acc has the shape \(300, 3, 2\)"):
        read(path)
    savemat(path, {"acc": SIGNAL[0], "t": time})
    assert (read(path).channels, read(path).sample_rate) == (("acc",), 12_000)


def tdms(properties=None, segments=1):
    content = io.BytesIO()
    with nptdms.TdmsWriter(content) as writer:
        for _ in range(segments):
            writer.write_segment([nptdms.ChannelObject("rig", "acc", SIGNAL[0], properties)])
    return content.getvalue()


@pytest.mark.parametrize(
    ("properties", "given", "rate"),
    [
        ({"wf_increment": 1.0}, 12_000, 12_000),
        ({"wf_increment": 1.0}, None, None),
        ({"wf_increment": 1 / 12, "wf_xunit_string": "ms"}, None, 12_000),
        ({"wf_increment": 1.0, "wf_xunit_string": "ms"}, None, 1000),
    ],
)
def test_the_sample_rate_of_a_tdms(tmp_path, properties, given, rate):
    (path := tmp_path / "r.tdms").write_bytes(tdms(properties))
    assert read(path, sample_rate=given).sample_rate == rate


def test_a_stale_tdms_index_is_ignored(tmp_path):
    with nptdms.TdmsWriter(str(path := tmp_path / "r.tdms"), index_file=True) as writer:
        writer.write_segment([nptdms.ChannelObject("rig", "acc", SIGNAL[0])])
    path.write_bytes(tdms(segments=2))
    assert read(path).samples == 600


@pytest.mark.parametrize("kept", [10, 40, 200], ids=["lead-in", "metadata", "data"])
def test_a_tdms_cut_in_its_last_segment(tmp_path, kept):
    (path := tmp_path / "r.tdms").write_bytes(tdms(segments=2)[: len(tdms()) + kept])
    with pytest.raises(InputError, match="it is truncated"):
        read(path)


def test_a_tdms_whose_logger_was_stopped(tmp_path):
    content = tdms()
    (path := tmp_path / "r.tdms").write_bytes(content[:12] + b"\xff" * 8 + content[20:])
    np.testing.assert_array_equal(read(path).signal, SIGNAL[:1])


def test_a_wav_with_a_wrong_total_size(tmp_path):
    samples = (SIGNAL[0] * 1000).astype("i2")
    wavfile.write(path := tmp_path / "r.wav", 12_000, samples)
    content = path.read_bytes()
    path.write_bytes(content[:4] + struct.pack("<I", len(content)) + content[8:])
    np.testing.assert_array_equal(read(path).signal[0] * 2**15, samples)


def test_parquet_with_lists_or_a_time_index(tmp_path):
    pd.DataFrame({"wave": list(SIGNAL)}).to_parquet(path := tmp_path / "r.parquet")
    with pytest.raises(InputError, match="the cells are lists"):
        read(path)
    times = pd.date_range("2024-05-12", periods=300, freq="50us", tz="UTC")
    pd.DataFrame({"x": SIGNAL[0]}, times).to_parquet(path)
    assert (read(path).channels, read(path).sample_rate) == (("x",), 20_000)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_uff_under_the_suffix_of_text(tmp_path, ending):
    content = uff("NONE", [*SIGNAL[0, :298], 0, 0], 1 / 12_000, count=298)
    (path := tmp_path / "r.txt").write_bytes(content.replace("\n", ending).encode())
    recording = read(path)
    np.testing.assert_array_equal(recording.signal, SIGNAL[:1, :298])
    assert (recording.channels, recording.sample_rate) == (("7-Z",), 12_000)


def test_binary_uff(tmp_path):
    header = uff("x", SIGNAL[0]).splitlines()[:13]
    header[1] = f"{58:6}b{1:6}{2:6}{11:12}{1200:12}{0:6}{0:6}{0:12}{0:12}"
    content = "\n".join([*header, ""]).encode() + SIGNAL[0].astype("<f").tobytes() + b"    -1\n"
    (path := tmp_path / "r.dat").write_bytes(content)
    np.testing.assert_array_equal(read(path).signal, SIGNAL[:1])


@pytest.mark.parametrize("binary", [0, 1])
def test_uff_as_pyuff_writes_it(tmp_path, binary):
    point = {"rsp_node": 1, "ref_node": 1, "ref_dir": 1, "rsp_ent_name": "a", "ref_ent_name": "b"}
    kinds = {"abscissa_spec_data_type": 17, "ordinate_spec_data_type": 12, "func_type": 1}
    shared = point | kinds | {"x": np.arange(300) / 51_200, "abscissa_spacing": 1, "id1": "run"}
    records = [
        pyuff.prepare_58(
            binary=binary, rsp_dir=i + 1, data=row, orddenom_spec_data_type=0, **shared
        )
        for i, row in enumerate(SIGNAL.astype(float))
    ]
    pyuff.UFF(str(path := tmp_path / "r.uff")).write_sets(records, "add")
    recording = read(path)
    np.testing.assert_array_equal(recording.signal, SIGNAL)
    assert (recording.channels, recording.sample_rate) == (("1+X", "1+Y"), 51_200)


def test_a_spectrum_in_uff_is_no_recording(tmp_path):
    (path := tmp_path / "r.unv").write_text(uff("x", SIGNAL[0], function=12))
    with pytest.raises(InputError, match="no dataset 58 with a time signal"):
        read(path)


@pytest.mark.parametrize("x_columns", ["No", "One", "Multi"])
def test_lvm_in_segments(tmp_path, x_columns):
    segments = np.split(SIGNAL, 3, axis=1)
    (path := tmp_path / "r.lvm").write_text(lvm(segments, x_columns, 2000).replace(".", ","))
    recording = read(path)
    np.testing.assert_array_equal(recording.signal, SIGNAL)
    assert (recording.channels, recording.sample_rate) == (("x", "y"), 2000)
    path.write_text(lvm(segments, x_columns, pause=1))
    with pytest.raises(InputError, match="a gap"):
        read(path)


def test_an_unused_channel_in_an_lvm(tmp_path):
    content = lvm([np.stack([SIGNAL[0], SIGNAL[1] * np.nan])]).replace("nan", "")
    (path := tmp_path / "r.lvm").write_text(content)
    np.testing.assert_array_equal(read(path).signal, SIGNAL[:1])


def test_a_pickle_beside_an_lvm_is_not_loaded(tmp_path):
    (path := tmp_path / "r.lvm").write_text(lvm([SIGNAL]))
    (cached := tmp_path / "r.lvm.pkl").write_bytes(pickle.dumps({"Segments": 0}))
    while cached.stat().st_ctime <= path.stat().st_ctime:  # lvm_read takes only a newer one.
        cached.touch()
    np.testing.assert_array_equal(read(path).signal, SIGNAL)
