"""Small simulated recordings, and one trained run that several tests read."""

from dataclasses import replace

import dstl_models
import pytest
import torch
from dstl_models.data.manifest import read_manifest, write_manifest


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """These tensors are small, and several test processes share the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def wheelset(tmp_path_factory):
    """1200 rpm without load, 2100 rpm under load, and the run-up and run-down under load."""
    folder = tmp_path_factory.mktemp("wheelset")
    return dstl_models.simulate("wheelset", out=folder, conditions=["1", "11", "14"], seconds=2.5)


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    return dstl_models.simulate("wheelset", out=folder, conditions=["1", "5", "11"], seconds=0.25)


@pytest.fixture(scope="session")
def trained(wheelset, tmp_path_factory):
    """The folder and the result of a run with every default."""
    out = tmp_path_factory.mktemp("run")
    return out, dstl_models.train(wheelset, source="1", target="11", out=out)


@pytest.fixture
def rewritten(tmp_path):
    """Writes a manifest anew. `change` gives a row's new fields, or None to leave it out."""

    def rewrite(manifest, change):
        changes = ((entry, change(entry)) for entry in read_manifest(manifest))
        entries = [replace(entry, **fields) for entry, fields in changes if fields is not None]
        write_manifest(tmp_path / "rewritten.csv", entries)
        return tmp_path / "rewritten.csv"

    return rewrite


@pytest.fixture(scope="session")
def two_machines(tmp_path_factory):
    """The wheelset bearing at 2100 rpm as condition 11, and a 6205 at 1800 rpm as condition 8."""
    folder, entries = tmp_path_factory.mktemp("machines"), []
    for condition, bearing in ("11", {}), ("8", {"bpfo": 3.585, "bpfi": 5.415, "bsf": 2.357}):
        options = {"out": folder / condition, "conditions": condition, "seconds": 1.5}
        entries += read_manifest(dstl_models.simulate("wheelset", **options, **bearing))
    write_manifest(folder / "manifest.csv", entries)
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def carried_over(two_machines, tmp_path_factory):
    """The folder and the result of a run with every default, from one bearing to the other."""
    out = tmp_path_factory.mktemp("carried")
    return out, dstl_models.train(two_machines, source="11", target="8", out=out, baseline=False)
