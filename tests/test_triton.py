"""What only the Triton kernels have: a GPU's blocks in the interpreter, and their compilation."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import OPS, VARIANTS, assert_accurate, clustered, collapsed, make
from test_two_sample import assert_matches_the_oracle
from torch.utils._python_dispatch import TorchDispatchMode

from dstl_ops.backends import first_use
from dstl_ops.backends.native.cuda import first_use_cases
from dstl_ops.backends.reference import REFERENCE
from dstl_ops.kernels import Gaussian, Laplace

tl = pytest.importorskip("triton.language")

from emulation import interpreter  # noqa: E402

from dstl_ops.backends import triton as package  # noqa: E402
from dstl_ops.backends.triton.losses import blocks, products  # noqa: E402
from dstl_ops.backends.triton.losses.pairs import tiles  # noqa: E402
from dstl_ops.backends.triton.losses.prepare import groups  # noqa: E402

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU here")
CPU = torch.device("cpu")


@pytest.fixture
def like_a_gpu(choose):
    backend = choose(interpreter.InterpretedTritonBackend(CPU))
    backend.tensor_cores.verdict = True
    return backend


@pytest.fixture
def coarse(choose):
    backend = choose(interpreter.CoarseTritonBackend(CPU))
    backend.tensor_cores.verdict = True
    return backend


@interpreted
@pytest.mark.parametrize("shape", [(7, 5, 200), (70, 61, 70)], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_the_blocks_that_a_gpu_gets(like_a_gpu, op, shape):
    like_a_gpu.cheap_float64_products = 0
    assert_accurate(clustered(make(op, *shape), 0.03), CPU)


@interpreted
@pytest.mark.parametrize("variant", [*OPS, "mk_mmd-linear"])
def test_a_gpu_without_tensor_cores(like_a_gpu, monkeypatch, variant):
    like_a_gpu.tensor_cores.verdict, like_a_gpu.cheap_float64_products = False, 0
    monkeypatch.setitem(
        blocks.BLOCKS, torch.float32, blocks.BLOCKS[torch.float32]._replace(panel_rows=128)
    )
    assert_accurate(collapsed(make(variant, 70, 61, 19), 4), CPU)


@interpreted
@pytest.mark.parametrize(
    "variant, shape, noise",
    [
        ("mk_mmd", (30, 30, 1024), 0.1),
        ("coral", (30, 30, 128), 0.1),
        ("coral", (600, 600, 9), 0.06),
    ],
    ids=["deep", "pairs", "covariances"],
)
def test_truncation_spares_losses_that_nearly_cancel(
    like_a_gpu, monkeypatch, variant, shape, noise
):
    """CORAL comes near the point at which it is redone in float64, but must not need that."""
    like_a_gpu.cheap_float64_products = 0
    monkeypatch.delitem(blocks.BLOCKS, torch.float64)
    case = make(variant, *shape)
    source, other = case.features
    assert_accurate(replace(case, features=[source, source + noise * other]), CPU)


@interpreted
def test_rows_too_small_for_halves_beside_an_outlier(coarse):
    case = make("mk_mmd", 40, 30, 20, fix_sigma=40.0)
    case.features[0][7] = 1e10
    assert_accurate(case, CPU)


@interpreted
def test_the_slopes_of_equal_rows_do_not_crowd_out_tiny_ones(coarse):
    """A row of G has one scale in float16, and each row here equals its pivot."""
    case = make("mk_mmd", 40, 30, 50, kernel_num=1, fix_sigma=2.0)
    assert assert_accurate(case.map(lambda x: x[torch.arange(len(x)) % 3]), CPU)[1].norm() > 1e-25


@interpreted
def test_block_sums_in_several_panels(like_a_gpu, monkeypatch):
    monkeypatch.setattr(package.blocks, "PANEL_ROWS", 64)
    assert_matches_the_oracle(
        *make("mk_mmd", 70, 81).features, CPU, kernel=Laplace(9.0, (1, 3)), block=30
    )


@interpreted
@pytest.mark.parametrize("classes", [2, 10])
def test_collapsed_classes_leave_few_close_pairs(coarse, monkeypatch, classes):
    redo, counts = tiles.redo_close_distances, []

    def count_and_redo(distance, is_close, *others):
        counts.append(is_close.handle.data.sum())
        return redo(distance, is_close, *others)

    def close_fraction():
        counts.clear()
        assert_accurate(collapsed(make("lmmd", 130, 120, 100, classes), classes), CPU)
        return sum(counts) / 250**2

    monkeypatch.setattr(tiles, "redo_close_distances", count_and_redo)
    assert close_fraction() < 0.003  # the repeated rows, and the neighbours between two classes
    if classes == 10:
        monkeypatch.setattr(groups, "MIN_NEIGHBOURS", tl.constexpr(1000))
        assert close_fraction() > 0.07


@interpreted
def test_broken_tensor_cores_are_noticed_once_and_left_alone(coarse, monkeypatch):
    halves = products.halves

    def without_the_low_half(scaled):
        high, low = halves(scaled)
        return high, low - low

    monkeypatch.setattr(products, "halves", without_the_low_half)
    coarse.tensor_cores.verdict, case = None, make("lmmd")
    with pytest.warns(RuntimeWarning, match="plain products.*Triton back end were off by") as seen:
        assert_accurate(case, CPU)
        assert_accurate(case, CPU)
    assert len(seen) == 1


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda results: results[0].fill_(torch.nan), "off by nan"),
        (lambda results: results[2][-1].zero_(), "off by"),
        (lambda results: 1 / 0, r"failed to run \(division by zero\)"),
    ],
    ids=["nan", "one-row", "error"],
)
def test_the_first_use_check_waits_for_the_end_of_a_capture(monkeypatch, spoil, message):
    def discrepancy(on_tensor_cores, *arguments):
        REFERENCE.discrepancy(*arguments)
        if on_tensor_cores:
            spoil(arguments[-1])

    check = first_use.TensorCoreCheck("Mock", CPU, discrepancy, None, first_use_cases(1))
    with monkeypatch.context() as during_capture:
        during_capture.setattr(check, "_is_capturing", lambda: True)
        assert not check.passes()
    with pytest.warns(RuntimeWarning, match=message):
        assert not check.passes()


@interpreted
def test_sound_tensor_cores_pass_the_first_use_check(coarse):
    coarse.tensor_cores.verdict = None
    with coarse._on_device():
        assert coarse.tensor_cores.passes()


class Work(TorchDispatchMode):
    """Adds up what is allocated, and counts the launches of torch and of Triton."""

    def __init__(self):
        super().__init__()
        self.bytes = self.launches = 0

    def count_launch(self, *arguments, **options):
        self.launches += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the host must not wait"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.launches += operator is not torch.ops.aten.new_empty.default
            self.bytes += 0 if operator._schema.is_mutable else result.nbytes
        return result


@pytest.fixture
def work(choose, monkeypatch):
    """Of the last call to the back end that is no retry. No kernel runs."""
    work = Work()

    def counted(method):
        def call(problem, plan, *arguments):
            if not plan.is_retry:
                work.__init__()
                with work:
                    return method(problem, plan, *arguments)

        return call

    backend = choose(package.TritonBackend(CPU))
    backend.tensor_cores.verdict = True
    backend.discrepancy = counted(backend.discrepancy)
    monkeypatch.setattr(type(package._probe), "run", work.count_launch)
    return work


@interpreted
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_papers_batch_takes_six_launches_for_each_layer_and_three_more(work, variant):
    case = make(variant, 32, 32, 256)
    case.run()
    assert 0 < work.launches <= 3 * len(case.features) + 3


@interpreted
def test_eight_arbitrary_scales_take_one_more_launch(work):
    make("mk_mmd").run()
    usual = work.launches
    make("mk_mmd", kernel=Gaussian(scales=range(1, 9))).run()
    assert work.launches == usual + 1


@interpreted
def test_narrow_rows_take_one_launch_for_all_pairs(work):
    make("mk_mmd", 50_000, 50_000, 128).run()
    assert work.launches == 7


@interpreted
@pytest.mark.parametrize("op", ["lmmd", "mk_mmd", "jmmd", "coral"])
def test_100_000_rows_of_80_features_take_under_300_mb(work, op):
    _, gradient = make(op, 50_000, 50_000, 80, classes=10).run()
    assert 0 < work.bytes < 300e6 - gradient.nbytes


# Registers, stack bytes and instructions, a little above the most that Triton 3.6 or 3.8 needs.
# A kernel that takes all 255 registers spills the rest to its stack.
BUDGETS = {
    "sum_pairs_fused": (255, 480, 6900),
    "pair_forward": (255, 128, 4900),
    "pair_gradient": (255, 352, 6600),
    "sum_covariances": (255, 320, 4400),
    "covariance_gradient": (192, 0, 1600),
}
OTHER_BUDGET = 248, 16, 4500
PLAIN_CALLS = "plain", "cor_mmd-retry", "covariances-retry"  # which must not use tensor cores
MAX_SHARED_BYTES = 99 << 10  # what sm_86 and sm_89 give a block
MAX_PLAIN_SHARED_BYTES = 64 << 10  # and sm_75


def compile_for(capability, cache, *options):
    script = Path(__file__).parent / "emulation" / "ahead_of_time.py"
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, script, str(capability), *options]
    output = subprocess.check_output(command, env=env, text=True)
    return [json.loads(line) for line in output.splitlines()]


def assert_within_budget(kernel, instruction):
    assert not kernel["has_tf32"], kernel
    assert not kernel["has_float_atomics"], kernel
    if kernel["name"] in BUDGETS and kernel["call"] not in PLAIN_CALLS:
        registers, stack_bytes, instructions = BUDGETS[kernel["name"]]
        assert kernel[instruction] > 0, kernel
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES, kernel
    else:
        registers, stack_bytes, instructions = OTHER_BUDGET
        assert kernel["HMMA"] == kernel["HGMMA"] == 0, kernel
        assert kernel["shared_bytes"] <= MAX_PLAIN_SHARED_BYTES, kernel
    assert kernel["registers"] <= registers, kernel
    assert kernel["stack_bytes"] <= stack_bytes, kernel
    assert kernel["instructions"] <= instructions, kernel


def test_every_kernel_compiles_for_sm_90(tmp_path):
    kernels = compile_for(90, tmp_path)
    sources = "".join(x.read_text("utf-8") for x in Path(package.__file__).parent.rglob("*.py"))
    assert len({kernel["name"] for kernel in kernels}) == sources.count("@kernel\n")
    for kernel in kernels:
        assert_within_budget(kernel, "HGMMA")


def test_the_products_compile_for_sm_80(tmp_path):
    calls = "mk_mmd-80", "half-128", "mk_mmd-512", "covariances", "cor_mmd-retry"
    kernels = compile_for(80, tmp_path, "--calls", *calls, "--kernels", *BUDGETS)
    assert {kernel["name"] for kernel in kernels} == set(BUDGETS)
    for kernel in kernels:
        assert_within_budget(kernel, "HMMA")
