"""The emulator's twins of the tensor-core instructions.

A kernel and an emulator by the same author can share a misreading of the fragments' layouts. So the
twins are held to CuTe's tables, which NVIDIA's own kernels are built on.
"""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from emulation import ONE_AT_A_TIME, Stream, build_emulation


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """For each layout, the index of each value of each lane."""
    cutlass, nvcc = importlib.util.find_spec("cutlass_library"), shutil.which("nvcc")
    if cutlass is None or nvcc is None:
        pytest.skip("needs nvcc and the headers of nvidia-cutlass")
    headers = Path(cutlass.origin).parent / "source" / "include"
    source = Path(__file__).parent / "emulation" / "cute_tables.cu"
    program = tmp_path_factory.mktemp("cute") / "tables"
    # As C++, because no device code is needed. nvcc only adds the toolkit's headers.
    command = [nvcc, "-x", "c++", "-std=c++17", f"-I{headers}", source, "-o", program]
    subprocess.run(command, check=True)
    lines = [line.split() for line in subprocess.check_output(program, text=True).splitlines()]
    return {name: torch.tensor([*map(int, values)]).view(32, -1) for name, *values in lines}


def probe(name, *arguments):
    """Runs a function of probe.cpp, and returns what it counted."""
    stream = Stream()
    values = [ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments]
    with ONE_AT_A_TIME:
        getattr(ctypes.CDLL(build_emulation().__file__), name)(ctypes.byref(stream), *values)
    return stream


def addresses(rows):
    return torch.tensor([row.data_ptr() for row in rows])


def test_mma_has_cutes_layouts(tables):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (
        torch.randint(-99, 99, shape, generator=generator).float()
        for shape in ((16, 16), (8, 16), (16, 8))
    )

    def registers(matrix, name):
        return matrix.T.flatten()[tables[name]]  # CuTe counts down the columns

    found = registers(c, "c")
    probe("probe_mma", found, registers(a, "a").half(), registers(b, "b").half())
    assert torch.equal(found, registers(c + a @ b.T, "c"))


@pytest.mark.parametrize("kind", ["plain", "transposed"])
def test_ldmatrix_has_cutes_layouts(tables, kind):
    """These tables number bits. Each entry holds its own number, in a row of its lane's own."""
    source, target = (tables[f"{kind}_{end}"][:, ::16].short() for end in ("source", "target"))
    rows, found = source.flip(0), torch.empty_like(target)
    probe("probe_ldmatrix", found, addresses(rows).flip(0), kind == "transposed")
    assert torch.equal(found, target)


@pytest.mark.parametrize("sign", [1, -1])
def test_mma_truncates(sign):
    """Each entry is 1 + 1.75 of float32's last bit, which would round to 2 of them."""
    a, b = torch.zeros(32, 8), torch.full((32, 4), 2**-12)
    a[::4, 0:4:2] = sign * 1.75 * 2**-11
    found = torch.full((32, 4), float(sign))
    probe("probe_mma", found, a.half(), b.half())
    assert found.unique().item() == sign * (1 + 2**-23)


@pytest.mark.parametrize(("pitch", "conflicts"), [(128, 28), (160, 16), (144, 0), (16, 0)])
def test_bank_conflicts_are_counted(pitch, conflicts):
    rows = addresses(memory := torch.zeros(32, pitch, dtype=torch.uint8))
    loaded = probe("probe_ldmatrix", torch.empty(32, 4), rows, False)
    copied = probe("probe_copy", rows, torch.ones(16, dtype=torch.uint8), 0)
    assert loaded.bank_conflicts == copied.bank_conflicts == conflicts
    assert memory[:, :16].all()


def test_a_copy_is_garbage_until_it_is_waited_for():
    source, target = torch.ones(4), torch.zeros(32, 4)
    probe("probe_copy", addresses(target), source, 1)
    assert target.isnan().all()
    probe("probe_wait")
    assert (target == 1).all()
