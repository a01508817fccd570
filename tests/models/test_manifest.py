import dstl_models
import openpyxl
import pytest
from dstl_models import InputError
from dstl_models.data.manifest import (
    Entry,
    described,
    read_manifest,
    read_manifests,
    write_manifest,
)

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
        CLEAN.replace("sample_rate,channels,rpm", "Sample rate (Hz),Channel,RPM"),
        CLEAN.replace("sample_rate,channels,rpm", "fs,channel,Speed [r/min]"),
        CLEAN.replace("rpm\n", "rpm,speed,sample_date\n"),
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
        (CLEAN.replace("rpm", "speed"), "'speed' mean 'rpm'"),
        (CLEAN.replace("sample_rate", "fs (kHz)"), "mean 'sample_rate'.*'hz'"),
        (CLEAN.replace("channels", "chanels"), "mean 'channels'"),
        (CLEAN.replace("rpm", "bpfo_hz"), "mean 'bpfo'"),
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


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("c.csv,worn,bench.", "'bench' and 'bench.'"),
        ("c.csv,Worn,bench", "labels 'worn' and 'Worn'"),
        ("c.csv,worn,Bench", "'bench' and 'Bench'"),
    ],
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


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1252", "Außenring"), ("gbk", "外圈故障"), ("utf-16", "défaut")]
)
def test_a_manifest_in_another_encoding(tmp_path, encoding, label):
    (tmp_path / "m.csv").write_text(CLEAN.replace("worn", label), encoding)
    assert read_manifest(tmp_path / "m.csv")[0].label == label


def test_a_manifest_in_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    sheet.append(["Recordings, May"])
    sheet.append([None, "Path", "Label", "Condition", "Sample rate", "rpm"])
    sheet.append([None, "a.csv", "worn", 1200.0, 51_200, 599.875])
    sheet.append([None, "b.csv", None, "07"])
    sheet.merge_cells("C3:C4")
    book.save(path := tmp_path / "m.xlsx")
    assert read_manifest(path) == [
        Entry((tmp_path / "a.csv",), "worn", "1200", 51_200, (), 599.875, "a.csv"),
        Entry((tmp_path / "b.csv",), "worn", "07", name="b.csv"),
    ]
    sheet["E4"] = "=E3"
    book.save(path)
    with pytest.raises(InputError, match="E4 has a formula but no value"):
        read_manifest(path)
    path.write_text(CLEAN)
    with pytest.raises(InputError, match="not a readable"):
        read_manifest(path)


def test_several_manifests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rig in "bench", "line":
        (tmp_path / rig).mkdir()
        manifest(tmp_path / rig, f"path,condition\na.csv,{rig}\n{rig}.csv,{rig}")
    entries = read_manifests(["bench/m.csv", "line/m.csv", tmp_path / "line/m.csv"])
    assert [e.name for e in entries[:2]] == ["bench/a.csv", "bench.csv"]
    assert [e.paths[0] for e in entries[2:]] == [
        tmp_path / "line/a.csv",
        tmp_path / "line/line.csv",
    ]


DIMENSIONS = "path,Elements,Element diameter,Pitch diameter,Contact angle\na.npy,{}\n"


@pytest.mark.parametrize(
    ("cells", "orders"),
    [
        ("9,0.3126,1.537,", (3.5848, 5.4152, 4.7135 / 2)),  # as CWRU lists its 6205
        ("16,0.331,2.815,15.17", (7.092, 8.908, 4.197)),  # IMS's ZA-2115
    ],
)
def test_a_bearing_by_its_dimensions(tmp_path, cells, orders):
    (tmp_path / "m.csv").write_text(DIMENSIONS.format(cells))
    assert read_manifest(tmp_path / "m.csv")[0].geometry == pytest.approx(orders, rel=2e-4)
    bearing = [float(cell or 0) for cell in cells.split(",")]
    assert described(bearing=bearing)["geometry"] == pytest.approx(orders, rel=2e-4)


@pytest.mark.parametrize("cells", ["9,39,8,0", "9.5,8,39,0", "9,8,,0", "90,8,39,0", "9,8,39,x"])
def test_dimensions_of_no_bearing(tmp_path, cells):
    (tmp_path / "m.csv").write_text(DIMENSIONS.format(cells))
    with pytest.raises(InputError, match=r"line 2: bearing with elements .* cannot exist"):
        read_manifest(tmp_path / "m.csv")
