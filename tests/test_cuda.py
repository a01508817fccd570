"""What only the CUDA kernels have: their formats and paths, and their plans for a large GPU."""

import math

import numpy as np
import pytest
import torch
from cases import OPS, VARIANTS, Case, assert_accurate, clustered, collapsed, make
from emulation import DryCudaBackend, EmulatedCudaBackend
from test_cuda_sass import STATIC_SHARED_BYTES, disassemble
from test_two_sample import assert_matches_the_oracle
from torch.utils._python_dispatch import TorchDispatchMode

import dstl_ops
from dstl_ops._ops import plan
from dstl_ops.backends.constants import BY_DOMAIN, DISTINCT_PAIRS, FLOAT32, HALF_PRODUCTS, TILES
from dstl_ops.backends.interface import Kernel, Operands, Plan, Problem
from dstl_ops.two_sample import DEFAULT_KERNEL

H100 = 132  # multiprocessors


@pytest.fixture
def dry(choose):
    return choose(DryCudaBackend(H100))


@pytest.mark.parametrize(
    ("multiprocessors", "shape"),
    [(H100, (70, 61, 530)), (H100, (40, 30, 2200)), (H100, (530, 40, 5)), (16, (150, 131, 400))],
    ids=str,
)
@pytest.mark.parametrize("op", ["lmmd", "jmmd", "cor_mmd"])
def test_blocks_share_long_sums(choose, multiprocessors, op, shape):
    choose(EmulatedCudaBackend(multiprocessors))
    case = make(op, *shape)
    assert_accurate(clustered(case, 0.02) if op == "lmmd" else case, "cpu")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_papers_batch_takes_three_launches(dry, variant):
    make(variant, 32, 32, 256).run()
    assert dry.queue.launches == 3


def test_the_gate_step_takes_one_launch_forward_and_two_backward(dry):
    shapes = (64, 80, 128), (64, 20, 128), (4, 2, 7)
    hidden, _ = dstl_ops.sa_convlstm_step(*(torch.empty(x, requires_grad=True) for x in shapes))
    assert dry.queue.launches == 1
    hidden.sum().backward()
    assert dry.queue.launches == 3


def test_a_test_takes_twenty_of_torchs_operators_and_no_value_from_the_device(choose):
    backend, names = choose(EmulatedCudaBackend(H100)), []
    backend.in_both_orders = lambda method, arguments: method(*arguments)
    backend.allocate = lambda size: torch.empty(size, dtype=torch.uint8)

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            # On a CPU, a copy to or from the device leaves only the lifting of its array.
            names.extend([operator.__name__] * (not operator.is_view or "lift" in str(operator)))
            return operator(*args, **(kwargs or {}))

    samples = make("mk_mmd", 70, 61).features
    with Log():
        dstl_ops.mmd_test(*samples, seed=0)
    assert 10 < len(names) <= 20 and not [x for x in names if "scalar" in x or "sort" in x]


def run_layer(batch, steps, inputs, length, channels, taps, stride):
    layer = dstl_ops.nn.SAConvLSTM1d(inputs, channels, taps, stride=stride)
    layer(torch.zeros(batch, steps, inputs, length, requires_grad=True))[0].sum().backward()


@pytest.mark.parametrize("batch", [1, 64, 1024])
@pytest.mark.parametrize("shape", [(1, 512, 20, 32, 8), (20, 64, 20, 3, 1)], ids=str)
def test_dstlns_layers_take_six_launches(dry, batch, shape):
    run_layer(batch, 4, *shape)
    assert dry.queue.launches == 6


@pytest.mark.parametrize(
    "shape", [(1, 512, 64, 3, 1), (64, 48, 48, 65, 1)], ids=["too large", "too slow for one block"]
)
def test_other_samples_go_step_by_step(dry, shape):
    run_layer(1, 3, *shape)
    assert dry.queue.launches == 3 * 3


@pytest.mark.parametrize("op", OPS)
def test_100_000_rows_of_80_features_take_under_300_mb(dry, op):
    _, gradient = make(op, 50_000, 50_000, 80, classes=10).run()
    assert 0 < dry.workspace_bytes < 300e6 - gradient.nbytes


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("coral", (2_200_000, 2, 1)),
        ("mk_mmd-linear", (2_200_000, 2, 1)),
        ("cor_mmd", (2, 2, 4_300_000)),
    ],
    ids=str,
)
def test_grids_stay_within_their_limits(dry, variant, shape):
    """These have over 65,535 tiles on one side, which only a grid's first axis can number."""
    make(variant, *shape, classes=1).run()
    assert dry.queue.launches > 0


def test_a_test_of_100_000_rows_takes_under_200_mb(choose):
    features, starts = torch.empty(2, 50_000, 80), torch.arange(0, 100_001, 800)
    problem = Problem(BY_DOMAIN, DISTINCT_PAIRS, (DEFAULT_KERNEL.describe(80),), 1.0, 0.0)
    for tensor_cores in (True, False):
        dry = choose(DryCudaBackend(H100, tensor_cores))
        dry.sum_blocks(problem, Plan(TILES, FLOAT32), list(features), Operands(), starts)
        assert 0 < dry.workspace_bytes < 200e6 - features.nbytes


@pytest.mark.parametrize(
    ("tensor_cores", "dtype", "kilobytes"),
    [(True, torch.float32, 99), (False, torch.float32, 64), (False, torch.float64, 64)],
    ids=["sm_86", "sm_75", "sm_75-float64"],
)
def test_shared_memory_fits_the_smallest_gpus(choose, tensor_cores, dtype, kilobytes):
    backend = choose(EmulatedCudaBackend(H100, tensor_cores))
    run_every_product(dtype)
    assert 0 < backend.queue.most_shared_bytes <= kilobytes * 1024 - STATIC_SHARED_BYTES


def run_every_product(dtype=torch.float32):
    for variant, width in ("lmmd", 70), ("lmmd", 130), ("coral", 20):
        make(variant, 80, 61, width, dtype=dtype).run()
    dstl_ops.mmd_test(*make("mk_mmd", dtype=dtype).features, permutations=9)


@pytest.fixture
def with_half_products(choose, monkeypatch):
    backend = choose(EmulatedCudaBackend(H100))
    backend.min_half_products = backend.max_difference_rows = 0
    monkeypatch.setattr(plan, "matmul_format", lambda device: "bf16")
    return backend


def test_the_main_loops_have_no_bank_conflicts(with_half_products):
    backend = with_half_products
    run_every_product()
    backend.min_half_products = math.inf
    run_every_product()
    assert backend.queue.shared_accesses > 0
    assert backend.queue.bank_conflicts == 0


@pytest.mark.parametrize(
    ("shape", "launches"),
    [((64, 64, 2048), 4), ((128, 128, 256), 4), ((256, 256, 2048), 6), ((768, 768, 256), 6)],
    ids=str,
)
@pytest.mark.parametrize("op", ["lmmd", "mk_mmd", "jmmd"])
def test_planes_take_four_launches_and_a_panel_six(dry, op, shape, launches):
    """The survey and backward, with the planes' two, or with packing and the panel's three."""
    make(op, *shape).run()
    assert dry.queue.launches == launches


@pytest.mark.parametrize("op", ["lmmd", "mk_mmd"])
def test_narrow_rows_take_five_launches(dry, op):
    make(op, 1400, 1400, 64).run()
    assert dry.queue.launches == 5


@pytest.mark.parametrize(
    ("multiprocessors", "shape"), [(H100, (70, 61, 530)), (20, (270, 241, 9))], ids=str
)
@pytest.mark.parametrize("variant", ["lmmd", "jmmd", "mk_mmd-unbiased"])
def test_planes_need_neither_groups_nor_close_pairs(choose, multiprocessors, variant, shape):
    backend = choose(EmulatedCudaBackend(multiprocessors, planes=True))
    assert_accurate(collapsed(make(variant, *shape), 4), "cpu")
    assert backend.queue.matrix_products == backend.queue.bit_scans == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [3, 80, 113])
def test_narrow_rows_with_groups_and_close_pairs(choose, width, dtype):
    backend = choose(EmulatedCudaBackend(6))
    backend.min_half_products = 0
    case = clustered(make("lmmd", 200, 171, width, kernel=dstl_ops.kernels.Laplace()), 0.02)
    case.features[1][5] = case.features[0][7] + 1e-3
    case.features[1][6] = case.features[0][8]
    assert_accurate(case.map(lambda x: x.to(dtype)), "cpu")
    assert backend.queue.bit_scans > 0


@pytest.mark.parametrize("variant", ["lmmd", "jmmd"])
def test_a_library_multiplies_wide_half_rows(choose, monkeypatch, variant):
    """There are two panels on the diagonal and one off it. No retry may hide a fault."""
    backend, products = choose(EmulatedCudaBackend()), []
    backend.min_half_products = backend.min_library_width = backend.min_library_products = 0
    multiply = backend.multiply
    backend.multiply = lambda *x: products.append(multiply(*x))
    monkeypatch.setattr(plan, "_precisions", lambda *_: (HALF_PRODUCTS, None))
    case = make(variant, 290, 240, 70, dtype=torch.float16)
    case.run()
    assert len(products) == 2 * (3 + 4)  # in both orders of the emulation
    assert_accurate(
        clustered(case, 0.05).map(torch.Tensor.half) if variant == "lmmd" else case, "cpu"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(13, 9, 8), (80, 61, 24)], ids=str)
@pytest.mark.parametrize("variant", ["lmmd", "coral"])
def test_rows_that_are_not_aligned_give_the_same_bits(choose, variant, shape, dtype):
    choose(EmulatedCudaBackend())
    case = make(variant, *shape, dtype=dtype)
    shifted = case.map(lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x))
    torch.testing.assert_close(shifted.run(), case.run(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["mk_mmd-linear", "coral"])
@pytest.mark.slow
def test_a_tall_batch_shares_out_its_moments(choose, variant):
    choose(EmulatedCudaBackend())
    case = make(variant, 1700, 1500, 11).map(lambda x: x + 100)
    assert_accurate(case, "cpu")


@pytest.fixture
def close_pairs(choose):
    """Checks a case's accuracy, and counts the pairs that it redid from differences."""

    def count(case):
        backend = choose(EmulatedCudaBackend())
        assert_accurate(case, "cpu")
        return backend.queue.bit_scans

    return count


@pytest.mark.parametrize(
    ("classes", "spread", "keywords"),
    [
        (2, 0.02, {}),
        (31, 0.02, {}),
        (345, 0.02, {}),
        (3, 1e-3, {}),
        (3, 0, {}),
        (3, 0.2, {"fix_sigma": 1.0}),
        (31, 0.02, {"fix_sigma": 1e-4}),
        (3, 0.02, {"kernel": dstl_ops.kernels.Laplace()}),
    ],
    ids=str,
)
def test_collapsed_classes_stay_on_the_products(close_pairs, classes, spread, keywords):
    assert close_pairs(clustered(make("lmmd", 80, 61, 140, classes, **keywords), spread)) == 0


def test_a_batch_smaller_than_the_sample_has_each_pivot_once(choose):
    """As a ResNet's last batch is, late in training."""
    choose(EmulatedCudaBackend())
    assert_accurate(clustered(make("lmmd", 24, 24, 4096), 0.005), "cpu")


def test_classes_without_a_group_have_close_pairs(close_pairs):
    assert close_pairs(clustered(make("lmmd", 150, 131, 40, classes=31), 1e-3)) > 281**2 / 31 / 2


@pytest.mark.parametrize("place", [(3, 1), 3], ids=["cell", "row"])
def test_an_outlier_makes_no_close_pairs(close_pairs, place):
    """It is not among the sampled rows, and drags the mean far from all others."""
    case = make("mk_mmd", 150, 131, 140, fix_sigma=140.0)
    case.features[0][place] = 3e4 if isinstance(place, tuple) else 3e3
    assert close_pairs(case) == 0


def test_a_row_may_have_more_close_pairs_than_a_block_takes_at_once(close_pairs):
    """The sampled features show nothing of the two clusters."""
    case = make("lmmd", 200, 190, 128, classes=1)
    for x in case.features:
        x[::2, 1] += 1e4
    assert close_pairs(case) > 390**2 / 3


def test_trained_features_of_31_classes_have_no_close_pairs(close_pairs, shared):
    with np.load(shared / "data" / "features" / "trained-31.npz") as saved:
        source, target, probs = (
            torch.from_numpy(saved[x]).float() for x in ("source", "target", "target_probs")
        )
        labels = torch.from_numpy(saved["source_labels"]).long()
    assert close_pairs(Case("lmmd", [source, target], (labels, probs))) == 0


def test_slopes_that_are_all_alike_do_not_err_alike_in_16_bits(with_half_products):
    """Two tight clusters, of which both domains have nearly the same share."""
    case = make("mk_mmd", 400, 250, 8).map(lambda x: x * 1e-4)
    case.features[0][:200] += 1
    case.features[1][:131] += 1
    assert_accurate(case, "cpu", relaxed=True)


@pytest.mark.parametrize("outlier", [1e4, 1e8, 1e12])
@pytest.mark.parametrize("width", [20, 130])
def test_an_outlier_does_not_push_the_other_rows_out_of_float16(choose, width, outlier):
    choose(EmulatedCudaBackend())
    case = make("mk_mmd", 70, 61, width, fix_sigma=float(width))
    case.features[0][3] *= outlier
    assert_accurate(case, "cpu")


@pytest.mark.parametrize("width", [20, 130])
def test_row_weights_may_span_more_than_float16s_range(choose, width):
    choose(EmulatedCudaBackend())
    weights = torch.full((70,), 1e-9, dtype=torch.float64).index_fill(0, torch.tensor(5), 1)
    assert_accurate(make("mk_mmd-unbiased", 70, 61, width, source_weights=weights), "cpu")


@pytest.mark.parametrize("variant", [*OPS, "mk_mmd-unbiased"])
def test_the_fma_product_serves_a_gpu_without_tensor_cores(choose, variant):
    backend = choose(EmulatedCudaBackend(tensor_cores=False))
    for shape in (150, 131, 21), (70, 61, 300):
        assert_accurate(make(variant, *shape), "cpu")
    assert_accurate(collapsed(make(variant, 300, 290, 5), 4), "cpu")
    assert backend.queue.matrix_products == 0


def test_block_sums_without_tensor_cores(choose):
    choose(EmulatedCudaBackend(tensor_cores=False))
    assert_matches_the_oracle(*make("mk_mmd", 70, 91).features, "cpu")


def test_ranks_share_the_panels_of_wide_rows(choose, monkeypatch):
    """Three panels of two strips each, so the fourth rank has none."""
    backend, losses = choose(EmulatedCudaBackend()), []
    whole = backend.discrepancy

    def in_parts(problem, plan, features, operands, results):
        parts = [[torch.zeros_like(x) for x in results] for _ in range(4)]
        for rank, part in enumerate(parts):
            whole(problem, plan._replace(rank=rank, ranks=4), features, operands, part)
            losses.append(part[0])
        for result, *of_ranks in zip(results, *parts, strict=True):
            result.copy_(sum(of_ranks))

    monkeypatch.setattr(backend, "discrepancy", in_parts)
    assert_accurate(collapsed(make("lmmd", 290, 240, 130), 4), "cpu")
    assert [bool(loss) for loss in losses] == [True, True, True, False]


@pytest.mark.parametrize("width", [20, 130])
def test_half_products_are_judged_without_a_gradient(with_half_products, width):
    def losses(case):
        with_half_products.min_half_products = 0
        half = case(*case.features)
        with_half_products.min_half_products = math.inf
        return half, case(*case.features)

    half, full = losses(make("mk_mmd", 70, 61, width))
    assert 0 < abs(half - full) < 1e-3 * full
    assert torch.equal(*losses(make("mk_mmd", 70, 61, width, fix_sigma=width / 10)))


def test_a_family_without_traits_is_refused(dry):
    problem = Problem(BY_DOMAIN, DISTINCT_PAIRS, (Kernel(99, (1.0,), (1.0,), 1.0),), 1.0, 0.0)
    with pytest.raises(ValueError, match="with_family lacks"):
        plan.evaluate(dry, problem, make("mk_mmd").features, Operands(), False)


def test_sound_tensor_cores_pass_their_first_use(choose):
    backend = choose(EmulatedCudaBackend(tensor_cores=None))
    make("lmmd").run()
    assert backend.tensor_cores.verdict is None  # a small batch has no products
    assert_accurate(make("lmmd", 80, 61), "cpu")
    assert backend.tensor_cores.verdict


@pytest.mark.parametrize("multiprocessors", [4, H100])
def test_the_first_use_check_launches_every_kernel_with_tensor_cores(multiprocessors):
    dry = DryCudaBackend(multiprocessors)
    for trial, precision in dry.tensor_cores._trials():
        trial(True, precision)
    launched = set(dry.queue.last_kernels) - {None}
    assert len(launched) == sum(x.count("HMMA") > 0 for x in disassemble("sm_90").values())


def test_faulty_tensor_cores_give_a_warning_and_right_results(with_half_products):
    backend = with_half_products
    backend.tensor_cores.verdict, backend.queue.loses_a_register = None, True
    with pytest.warns(RuntimeWarning, match="tensor-core kernels of its CUDA back end were off"):
        assert_accurate(make("lmmd", 80, 61), "cpu")
    before = backend.queue.matrix_products
    assert_accurate(make("coral", 300, 200), "cpu")
    assert_matches_the_oracle(*make("mk_mmd", 9, 13).features, "cpu")
    assert backend.queue.matrix_products == before
