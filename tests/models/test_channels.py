"""A model gets each of its channels by name, or by a position that the user chose."""

import nptdms
import numpy as np
import pytest
from dstl_models import InputError
from dstl_models.data.manifest import Entry
from dstl_models.data.recordings import load_for_model, load_together
from hypothesis import given, settings
from hypothesis import strategies as st

LEFT, RIGHT, OTHER = np.random.default_rng(0).standard_normal((3, 100)).astype("f")
MODEL = "acc_left", "acc_right"


def entry(path, header, *columns, listed=""):
    np.savetxt(path, np.transpose(columns), delimiter=",", header=header, comments="")
    return Entry((path,), channels=tuple(filter(None, listed.split("|"))), name=path.name)


@pytest.mark.parametrize(
    ("header", "listed"),
    [
        ("acc_right,acc_left", ""),
        ("acc_right,acc_left", "acc*"),
        ("acc_right,acc_left", "acc_right|acc_left"),
        ("acc_right,acc_left\nmm,mm", ""),
        ("Acc Right,Acc Left", ""),
        ("ACC-RIGHT [g],AccLeft (mm/s RMS)", ""),
        ("ch1,ch2", "ch2|ch1"),
        ("", "2|1"),
    ],
)
def test_swapped_columns_are_put_right(tmp_path, header, listed):
    swapped = entry(tmp_path / "b.csv", header, RIGHT, LEFT, listed=listed)
    first = entry(tmp_path / "a.csv", ",".join(MODEL), LEFT, RIGHT)
    for recording in load_for_model(swapped, None, MODEL), load_together([first, swapped], None)[1]:
        np.testing.assert_array_equal(recording.signal, [LEFT, RIGHT])


@pytest.mark.parametrize(
    ("header", "listed", "model"),
    [
        ("ch1,ch2", "", MODEL),
        ("ch1,ch2", "ch*", MODEL),
        ("acc_right,acc_links", "", MODEL),
        ("left (y),right (y)", "", ("left (x)", "right (x)")),
    ],
)
def test_other_names_never_count_by_position_unasked(tmp_path, header, listed, model):
    with pytest.raises(InputError, match="List them one by one"):
        load_for_model(entry(tmp_path / "r.csv", header, RIGHT, LEFT, listed=listed), None, model)


def test_one_channel_or_no_names_count_by_position(tmp_path):
    one = load_for_model(entry(tmp_path / "r.csv", "ch1", LEFT), None, ["acc"])
    two = load_for_model(entry(tmp_path / "r.csv", "", LEFT, RIGHT), None, MODEL)
    np.testing.assert_array_equal([*one.signal, *two.signal], [LEFT, LEFT, RIGHT])


def test_named_files_agree_even_after_one_without_names(tmp_path):
    files = [("", LEFT, RIGHT), ("x,y", LEFT, RIGHT), ("y,x", RIGHT, LEFT)]
    entries = [entry(tmp_path / f"{i}.csv", *file) for i, file in enumerate(files)]
    for recording in load_together(entries, None):
        assert recording.channels == ("x", "y")
        np.testing.assert_array_equal(recording.signal, [LEFT, RIGHT])


@settings(max_examples=24)
@given(st.permutations(range(4)))
def test_a_model_takes_its_channels_from_a_wider_file(tmp_path_factory, order):
    columns = [("Acc Left", LEFT), ("acc_right [g]", RIGHT), ("acc", OTHER), ("bad", LEFT * np.nan)]
    names, values = zip(*(columns[i] for i in order), strict=True)
    wide = entry(tmp_path_factory.getbasetemp() / "wide.csv", ",".join(names), *values)
    np.testing.assert_array_equal(load_for_model(wide, None, MODEL).signal, [LEFT, RIGHT])


def test_a_name_that_fits_two_columns_is_refused(tmp_path):
    both = entry(tmp_path / "r.csv", "acc [g],acc [m/s2]", LEFT, RIGHT, listed="acc")
    with pytest.raises(InputError, match="could be any of"):
        load_together([both], None)


def test_tdms_groups_named_after_the_run(tmp_path):
    for run, channels in {"run1": {"x": LEFT, "y": RIGHT}, "run2": {"y": RIGHT, "x": LEFT}}.items():
        with nptdms.TdmsWriter(tmp_path / f"{run}.tdms") as writer:
            writer.write_segment([nptdms.ChannelObject(run, *c) for c in channels.items()])
    entries = [Entry((path,)) for path in sorted(tmp_path.iterdir())]
    np.testing.assert_array_equal(load_together(entries, None)[1].signal, [LEFT, RIGHT])
