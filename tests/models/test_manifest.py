import dstl_models
import numpy as np
import pytest
from dstl_models import InputError
from dstl_models.data.manifest import Entry, read_manifest, write_manifest
from dstl_models.data.recordings import load
from scipy.io import savemat

CLEAN = "path,label,condition,sample_rate,channels,rpm\na.csv|b.csv,worn,07,12000.5,x|y,speed\n"


def manifest(folder, text):
    (folder / "m.csv").write_bytes(text.encode())
    return folder / "m.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".5", ",5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("path,label,condition,sample_rate", "Path,LABEL,Condition,Sample Rate"),
        "Recordings, May\n\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
        "," + CLEAN.replace("\na.csv", "\n0,a.csv"),
    ],
)
def test_a_manifest_as_people_save_it(tmp_path, text):
    paths = tmp_path / "a.csv", tmp_path / "b.csv"
    expected = Entry(paths, "worn", "07", 12000.5, ("x", "y"), "speed", "a.csv|b.csv")
    assert read_manifest(manifest(tmp_path, text)) == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("path", "file"), "no header row with a column 'path'"),
        (CLEAN.replace("12000.5", "12 kHz"), "line 2: sample_rate must be a positive number"),
        (CLEAN.replace("12000.5", "12.000"), "thousands separator"),
        (CLEAN.replace("speed", "-5"), "line 2: rpm"),
        (CLEAN.replace("worn", "worn, badly"), "7 cells under 6"),
        (CLEAN.splitlines()[0], "lists no recordings"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_manifest(manifest(tmp_path, text))


def test_a_label_like_a_formula_stays_text(tmp_path):
    write_manifest(tmp_path / "m.csv", [Entry((tmp_path / "a",), "=1+1", "-10")])
    assert ",'=1+1,-10," in (tmp_path / "m.csv").read_text()
    assert read_manifest(tmp_path / "m.csv")[0].label == "=1+1"


def test_scan_by_pattern(tmp_path):
    for name in "ok_600_x", "ok_600_y", "worn_900_x", "worn_900_y", "notes":
        (tmp_path / f"{name}.csv").write_text("1\n")
    path = dstl_models.scan(tmp_path, pattern="{label}_{rpm}_{channel}.csv", sample_rate=1000)
    assert [(e.name, e.label, e.condition, e.rpm, e.sample_rate) for e in read_manifest(path)] == [
        ("ok_600_x.csv|ok_600_y.csv", "ok", "600", 600, 1000),
        ("worn_900_x.csv|worn_900_y.csv", "worn", "900", 900, 1000),
    ]
    with pytest.raises(InputError, match="--overwrite"):
        dstl_models.scan(tmp_path, pattern="{label}_{rpm}_{channel}.csv")


def test_scan_cwru_as_downloaded(tmp_path):
    for file, numbers in {"105": [105], "99": [98, 99]}.items():
        names = (f"X{n:03}_{end}_time" for n in numbers for end in ("DE", "FE"))
        savemat(tmp_path / f"{file}.mat", {name: np.arange(100.0) % 7 for name in names})
    entries = read_manifest(dstl_models.scan(tmp_path))
    assert [(e.label, e.condition, e.sample_rate, load(e).channels) for e in entries] == [
        ("normal", "2", 48_000, ("X099_DE_time",)),
        ("IR007", "0", 12_000, ("X105_DE_time",)),
    ]


def test_scan_phm_with_a_doubled_folder(tmp_path):
    conditions = ["20Hz_-10kN", "40Hz_0kN"]
    own = dstl_models.simulate("subway", out=tmp_path / "a", seconds=0.01, conditions=conditions)
    scanned = dstl_models.scan(tmp_path, labels=tmp_path / "a" / "test_labels.csv")
    expected = {
        e.paths: (e.label, "test" if "_0" in e.condition else "train") for e in read_manifest(own)
    }
    assert {e.paths: (e.label, e.condition) for e in read_manifest(scanned)} == expected
    assert load(read_manifest(scanned)[0]).channels == tuple(f"CH{n}" for n in range(1, 22))


@pytest.mark.parametrize(
    ("row", "named"),
    [("c.csv,Worn,bench", "labels 'worn' and 'Worn'"), ("c.csv,worn,Bench", "'bench' and 'Bench'")],
)
def test_two_spellings_of_a_name_are_refused(tmp_path, row, named):
    rows = ["path,label,condition", "a.csv,ok,bench", "b.csv,worn,bench", row, "d.csv,,line"]
    path = manifest(tmp_path, "\n".join(rows))
    with pytest.raises(InputError, match=f"{named} differ only in letter case"):
        dstl_models.train(path, source="bench", target="line", out=tmp_path / "run")


def test_geometry_is_read_written_and_scanned(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("path;BPFO;bpfi;bsf\na.csv;3,585;5.415;2.357\nb.csv;8.6;11.4;\nc.csv;;;\n")
    entries = read_manifest(path)
    assert [e.geometry for e in entries] == [(3.585, 5.415, 2.357), (8.6, 11.4, None), None]
    write_manifest(path, entries)
    assert read_manifest(path) == entries
    (tmp_path / "ok_600.npy").touch()
    scanned = dstl_models.scan(tmp_path, pattern="{label}_{rpm}.npy", bpfo=3.585, bpfi=5.415)
    assert read_manifest(scanned)[0].geometry == (3.585, 5.415, None)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("3.6,,", "bpfi is missing"),
        (",,2.4", "bpfo is missing"),
        ("5.4,3.6,", "swapped"),
        ("107.4,162.2,", "frequency in Hz"),
        ("3.6,5.4,nan", "bsf must be an order"),
    ],
)
def test_an_impossible_geometry_is_refused(tmp_path, cells, message):
    (tmp_path / "m.csv").write_text(f"path,bpfo,bpfi,bsf\na.csv,{cells}\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_manifest(tmp_path / "m.csv")
