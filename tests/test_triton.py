"""What only the Triton kernels have: a GPU's blocks in the interpreter, and their compilation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import OPS, VARIANTS, assert_accurate, clustered, make
from torch.utils._python_dispatch import TorchDispatchMode

import dstl_ops

pytest.importorskip("triton")

from dstl_ops.backends import triton as package

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU here")


@interpreted
@pytest.mark.parametrize("shape", [(7, 5, 300), (70, 61, 70)], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_the_blocks_that_a_gpu_gets(op, shape):
    with dstl_ops.use_backend("triton"):
        assert_accurate(clustered(make(op, *shape), 0.03), "cpu")


class Work(TorchDispatchMode):
    """Adds up what is allocated, and counts the launches of torch and of Triton."""

    def __init__(self):
        super().__init__()
        self.bytes = self.launches = 0

    def count_launch(self, *arguments, **options):
        self.launches += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.launches += operator is not torch.ops.aten.new_empty.default
        self.bytes += result.nbytes
        return result


@pytest.fixture
def work(choose, monkeypatch):
    """Of the calls to the back end. No kernel runs."""
    work = Work()

    class Counted(package.TritonBackend):
        def discrepancy(self, *arguments):
            with work:
                return super().discrepancy(*arguments)

    choose(Counted(torch.device("cpu")))
    monkeypatch.setattr(type(package._probe), "run", work.count_launch)
    return work


@interpreted
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "mk_mmd-linear"])
def test_the_papers_batch_takes_four_launches_for_each_layer_and_two_fills(work, variant):
    case = make(variant, 32, 32, 256)
    case.run()
    assert 0 < work.launches <= 2 * len(case.features) + 2


@interpreted
@pytest.mark.parametrize("op", ["lmmd", "mk_mmd", "jmmd", "coral"])
def test_100_000_rows_of_80_features_take_under_300_mb(work, op):
    _, gradient = make(op, 50_000, 50_000, 80, classes=10).run()
    assert 0 < work.bytes < 300e6 - gradient.nbytes


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    script = Path(__file__).parent / "emulation" / "ahead_of_time.py"
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, script, str(capability)], env=env, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]

    sources = "".join(x.read_text("utf-8") for x in Path(package.__file__).parent.rglob("*.py"))
    assert len({kernel["name"] for kernel in kernels}) == sources.count("@kernel\n")
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 64 << 10, kernel  # the most that sm_75 gives a block
        assert not kernel["has_tf32"], kernel
        assert not kernel["has_float_atomics"], kernel
