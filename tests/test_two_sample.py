"""`mmd_test`: its sums on every back end, and its statistics."""

import pickle
import warnings

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from cases import clustered, make
from conftest import BACKENDS, NATIVE, find_backend
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.spatial.distance import pdist, squareform

import dstl_ops
from dstl_ops import mmd_test
from dstl_ops._ops.resampling import kernel_sums
from dstl_ops._ops.resampling.permutations import cut_into_bins, draw_labellings
from dstl_ops._ops.resampling.samples import Findings
from dstl_ops.backends import selection
from dstl_ops.backends.interface import Plan
from dstl_ops.backends.reference import REFERENCE
from dstl_ops.backends.reference.labellings import Labellings
from dstl_ops.kernels import Energy, Gaussian, Laplace

FIVE = Gaussian("median", (0.25, 0.5, 1, 2, 4))

# The interpreter takes seconds for the default's eleven scales, which need no code of their own.
compiled = pytest.mark.parametrize("backend_name", [x for x in BACKENDS if x != "interpreted"])


def labellings(n, m, permutations, seed, block=1):
    """The orders of the rows that a test with this seed tries, the real one first, and the number
    of source rows in each. They lack the rows of any gaps.
    """
    generator = np.random.default_rng(seed)
    bins = cut_into_bins(n, m, block, generator).without_gaps()
    marks = next(draw_labellings(bins, permutations, generator)).marks().repeat(bins.sizes, 1)
    return [np.r_[bins.order[x], bins.order[~x]] for x in marks], int(marks[0].sum())


def true_statistics(source, target, kernel, orders, n):
    matrix = oracle.gram(torch.cat([source, target]).double(), kernel)
    return torch.stack([oracle.estimate(matrix[i][:, i], n, "unbiased") for i in orders])


def assert_matches_the_oracle(source, target, device, permutations=19, kernel=FIVE, block=1):
    keywords = {"permutations": permutations, "kernel": kernel, "block": block, "seed": 5}
    found = mmd_test(source.to(device), target.to(device), **keywords)
    n, m = len(source), len(target)
    true = true_statistics(source, target, kernel, *labellings(n, m, permutations, 5, block))
    statistic = true_statistics(source, target, kernel, [torch.arange(n + m)], n).item()
    spread = true[1:].std().item()
    precision = 1e-10 if source.dtype == torch.float64 else 1e-4
    assert found.statistic == pytest.approx(statistic, rel=precision, abs=precision * spread)
    if block == 1 and min(n, m) < 64 and n + m <= 128:  # where each bin is one row
        assert (found.null - true[1:]).abs().max() <= precision * spread
    assert found.p_value == (1 + (true[1:] >= true[0] - 1e-12 * spread).sum().item()) / (
        1 + permutations
    )


@pytest.mark.parametrize("shape", [(2, 3, 1), (71, 90, 21), (33, 20, 300), (9, 300, 14)], ids=str)
def test_sizes(device, shape):
    source, target = make("mk_mmd", *shape).features
    assert_matches_the_oracle(source, target + 0.01, device)


def test_several_panels_and_steps(device, monkeypatch):
    monkeypatch.setattr(kernel_sums, "STEP_PRODUCTS", 4e7)
    assert_matches_the_oracle(*make("mk_mmd", 437, 583, 3).features, device, block=50)


def test_collapsed_classes_under_a_narrow_kernel(device):
    case = clustered(make("lmmd", 150, 131, 20, classes=40), 0.01)
    assert_matches_the_oracle(*case.features, device, kernel=Gaussian(0.01, (1, 3)))


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize(
    "kernel", [None, [Energy(), Laplace(), Gaussian(3.0, (1, 2))]], ids=["default", "list"]
)
@compiled
def test_several_kernels_get_the_soft_maximum_of_their_scores(device, kernel, width):
    source, target = make("mk_mmd", 70, 81, width).features
    target = (target - 0.27) / 1.17  # so that the p-value is not the least one
    kernels = kernel or [FIVE, *(Gaussian("median", (4.0**-i,)) for i in range(1, 8))]
    weights = torch.tensor([1.0] * 3 if kernel else [7.0] + [1.0] * 7)
    orders = labellings(70, 81, 99, 1)
    true = torch.stack([true_statistics(source, target, x, *orders) for x in kernels])
    scores = ((true - true.mean(1, True)) / true.std(1, False, True)).nan_to_num()
    if width == 40:  # where float32 holds nothing of the narrowest scales
        source, target = source.double(), target.double()
    scores = weights.double() @ (2 * scores).exp()

    found = mmd_test(source.to(device), target.to(device), kernel=kernel, permutations=99, seed=1)
    assert found.p_value == pytest.approx((scores >= scores[0]).double().mean().item(), abs=0.011)
    assert 0.01 < found.p_value < 1


@pytest.mark.parametrize("kernel", [None, Energy()], ids=["default", "energy"])
@pytest.mark.parametrize("outlier", [1e8, 1e22, 9.96921e36])
@compiled
def test_an_outlier_in_float32_gets_the_float64_answer(device, kernel, outlier):
    source, target = torch.randn(2, 40, 14, generator=torch.Generator().manual_seed(0)).to(device)
    source[17, 3] = outlier
    found, true = (
        mmd_test(source.to(x), target.to(x), kernel=kernel, seed=0)
        for x in (torch.float32, torch.float64)
    )
    assert found[:2] == true[:2]
    assert found.p_value > 0.05
    if kernel is None:
        assert mmd_test(source, target + 1, seed=0).p_value == 0.001


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("kernel", [None, Energy(), FIVE], ids=["default", "energy", "five"])
@compiled
def test_one_flag_among_zeros_proves_nothing(device, kernel, width):
    source, target = torch.zeros(2, 100, width, device=device)
    target[37] = 1
    assert [mmd_test(source, target, kernel=kernel, seed=i).p_value for i in range(2)] == [1, 1]


def test_a_narrow_kernel_keeps_its_power(device):
    generator = torch.Generator().manual_seed(0)
    source, target = (
        draw(100, 500, generator=generator).to(device) for draw in (torch.rand, torch.randn)
    )
    assert mmd_test(source, target, kernel=Gaussian(1.1), permutations=199).p_value == 0.005


@pytest.mark.parametrize(
    "backend_name", ["cpu-avx512", "cpu-avx2", "emulated", "interpreted", "gpu-cuda", "gpu-triton"]
)
def test_the_ranks_parts_of_a_loss_add_up(device, backend_name, monkeypatch):
    backend, parts = find_backend(backend_name)[0], []
    case = make("lmmd", 583, 437, 9, detach_bandwidth=False).to(device)
    whole, expected = backend.discrepancy, case.run()

    def in_parts(problem, plan, features, operands, results):
        for rank in range(3):
            parts.append([torch.zeros_like(x) for x in results])
            whole(problem, Plan(*plan[:2], rank=rank, ranks=3), features, operands, parts[-1])
        for result, *of_ranks in zip(results, *parts, strict=True):
            result.copy_(sum(of_ranks))

    monkeypatch.setattr(backend, "discrepancy", in_parts)
    torch.testing.assert_close(case.run(), expected)
    assert parts[0][0] != expected[0] or device.type == "cuda"  # where one panel holds all these


@given(n=st.integers(2, 900), m=st.integers(2, 9000), block=st.sampled_from([1, 1, 2, 7]))
def test_bins_hold_every_row_once_and_never_mix_the_samples(n, m, block):
    n, m = n * block + block // 2, max(m, 2 * block)
    bins = cut_into_bins(n, m, block, np.random.default_rng(n))
    rows = np.split(bins.order, bins.sizes.cumsum()[:-1])
    assert sorted(bins.order) == list(range(n + m))
    assert all(
        len(x) and ((x < n) == is_source).all()
        for x, is_source in zip(rows, bins.is_source, strict=True)
    )
    assert len({len(x) for x in rows[: bins.moving]}) == 1
    assert 4 <= bins.moving <= 128 and len(rows) <= bins.moving + 4
    assert block == 1 or all((np.diff(x) == 1).all() for x in rows[: len(rows) - bins.gaps])


@pytest.mark.parametrize("backend_name", NATIVE)
@pytest.mark.parametrize("shape", [(2, 3, 1), (40, 1100, 7), (300, 33, 70)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_the_samples_facts(device, dtype, shape):
    features = [x.cumsum(0).div(9).to(device, dtype) for x in make("mk_mmd", *shape).features]
    backends = selection.select(device), REFERENCE
    found, true = (Findings.of(x.inspect_samples(features).cpu()) for x in backends)
    assert found[:2] == true[:2]
    assert found.neighbour_scores == pytest.approx(true.neighbour_scores, rel=1e-4, abs=1e-3)
    features[1][-1, -1] = torch.inf
    with pytest.raises(ValueError, match=f"target.*row {shape[1] - 1}, column {shape[2] - 1}"):
        mmd_test(*features, permutations=1)


@pytest.mark.parametrize("backend_name", ["emulated"])
def test_a_gpu_that_went_ahead_turns_back_for_a_series(device):
    rng = np.random.default_rng(0)
    pair = series(rng, 200, 0.8), series(rng, 150, 0.8)
    with pytest.warns(RuntimeWarning, match="as in a series"):
        found = mmd_test(*pair, kernel=Energy(), seed=0)
    assert found[:2] == mmd_test(*pair, kernel=Energy(), block=found.block, seed=0)[:2]


@pytest.mark.parametrize("backend_name", [x for x in BACKENDS if x.startswith(("cpu", "ref"))])
def test_the_forms_of_labellings_match_their_definition(backend_name):
    backend, rng = find_backend(backend_name)[0], np.random.default_rng(0)
    for moving in [2, 3, 4, 127, 128, *rng.integers(5, 127, 20)]:
        count, kernels = moving + rng.integers(3), rng.integers(1, 20)
        is_source = rng.random(count) < rng.random()
        is_source[:2] = True, False
        # Few different keys, so that the bins' numbers must often break their ties.
        keys = rng.integers(0, 2 ** rng.integers(8, 33), (9, moving)).astype(np.uint32)
        marks = np.tile(is_source, (9, 1))
        ranks = np.argsort(np.argsort(keys // 128, kind="stable"))
        marks[:, :moving] = ranks < is_source[:moving].sum()
        sums, linear = (
            np.triu(rng.normal(size=(kernels, count, count))),
            rng.normal(size=(2, count)),
        )
        true = [np.einsum("pa,kab,pb->kp", marks - 0.3, sums, marks - 0.3), linear @ marks.T]
        found = backend.sum_labellings(Labellings(keys, is_source), sums, 0.3, linear)
        assert found == pytest.approx(np.vstack(true), abs=1e-11)


def test_permutations_are_uniform():
    generator = np.random.default_rng(0)
    drawn = np.concatenate(
        [x.marks() for x in draw_labellings(cut_into_bins(3, 4, 1, generator), 7000, generator)]
    )
    subsets, counts = np.unique(drawn[1:], axis=0, return_counts=True)
    assert subsets.sum(1).tolist() == [3] * 35
    assert ((counts - 200) ** 2 / 200).sum() < 65  # χ² with 34 degrees of freedom, at 0.1%


# Each draws so many rows. The continuous ones have no ties, so they must reach the level too.
CONTINUOUS = {
    "normal": lambda rng, rows: rng.normal(size=(rows, 14)).astype("f4"),
    "heavy tails": lambda rng, rows: (rng.standard_cauchy(rows) ** 3).astype("f4"),
}
DISCRETE = {
    "counts": lambda rng, rows: rng.poisson(2, rows).astype("f4"),
    "rare flags": lambda rng, rows: (rng.random((rows, 14)) < 0.001).astype("f4"),
    "booleans": lambda rng, rows: rng.random(rows) < 0.01,
}


@pytest.mark.parametrize("sizes", [(3, 4), (100, 100), (400, 6)], ids=str)
@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_false_alarms_come_at_the_stated_level(name, sizes):
    rng, draw, trials = np.random.default_rng(0), (CONTINUOUS | DISCRETE)[name], 300
    samples = ([draw(rng, rows) for rows in sizes] for _ in range(trials))
    p = np.array(
        [mmd_test(*x, permutations=39, block=1, seed=i).p_value for i, x in enumerate(samples)]
    )
    for level in (0.05, 0.5):
        excess = ((p <= level).mean() - level) / (level * (1 - level) / trials) ** 0.5
        assert excess < 3
        assert excess > -3 or name in DISCRETE or sizes == (3, 4)


def chance_threshold(source, target, rng):
    """The 95% quantile of the default statistic over permutations of single rows."""
    distances = pdist(np.concatenate([source, target]), "sqeuclidean")
    distances /= np.median(distances)
    gram = squareform(sum(np.exp(-distances / scale) for scale in (0.25, 0.5, 1, 2, 4)))
    n, m = len(source), len(target)
    a = np.array([rng.permutation(n + m) < n for _ in range(999)], float)
    from_a, from_b = a @ gram, (1 - a) @ gram
    within_a, within_b = (from_a * a).sum(1), (from_b * (1 - a)).sum(1)
    between = (from_a * (1 - a)).sum(1)
    return np.quantile(
        within_a / (n * n - n) + within_b / (m * m - m) - 2 * between / (n * m), 0.95
    )


@pytest.mark.parametrize("sizes", [(800, 800), (60, 1500)], ids=str)
@pytest.mark.parametrize("shift", [0, 0.2, 1.0])
def test_the_null_is_that_of_permuting_rows(sizes, shift):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(sizes[0], 20)), rng.normal(shift, size=(sizes[1], 20))
    found = mmd_test(source, target, seed=0).null.quantile(0.95).item()
    assert 1 / 1.5 < found / chance_threshold(source, target, rng) < 1.5


def series(rng, rows, correlation, width=2):
    return lfilter([1], [1, -correlation], rng.normal(size=(rows + 50, width)), axis=0)[50:]


@pytest.mark.filterwarnings("ignore:neighbouring rows")
@pytest.mark.parametrize("correlation, width", [(0.5, 1), (0.9, 2), (0.9, 20)])
def test_a_series_keeps_the_level_and_some_power(correlation, width):
    rng = np.random.default_rng(0)
    pairs = [
        [series(rng, x, correlation, width).astype("f4") for x in (600, 550)] for _ in range(200)
    ]

    def alarms(pairs, **keywords):
        found = [mmd_test(*x, permutations=39, seed=i, **keywords) for i, x in enumerate(pairs)]
        return np.mean([x.p_value <= 0.05 for x in found])

    assert alarms(pairs) <= 0.08
    assert alarms(pairs, block=1) > 0.1  # the true rate is 0.2 at the least correlation
    assert alarms([(x, y + 1.5 * y.std()) for x, y in pairs[:30]]) > 0.7


def test_the_chosen_block_is_announced_and_can_be_given():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(700, 8)), rng.normal(size=(700, 8))
    samples[1][:, 3:4] = series(rng, 700, 0.7, 1)
    with pytest.warns(RuntimeWarning, match="as in a series, so the test chose") as seen:
        found = mmd_test(*samples, seed=0)
    assert [x.filename for x in seen] == [__file__]
    assert found.block > 1 and f"block={found.block}." in str(seen[0].message)
    statistic, p_value, null = mmd_test(*samples, block=found.block, seed=0)
    assert (statistic, p_value) == found[:2] and torch.equal(null, found.null)
    assert pickle.loads(pickle.dumps(found)).block == found.block


def test_independent_rows_get_no_block():
    rng = np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for draw in (CONTINUOUS | DISCRETE).values():
            for _ in range(10):
                assert mmd_test(draw(rng, 200), draw(rng, 50), permutations=1).block == 1
        assert mmd_test(np.full(300, 0.1), np.full(200, 0.1)).block == 1


CENTRES = np.random.default_rng(1).normal(size=(10, 20))
SORTED = {
    "values": lambda rng: np.sort(rng.normal(size=600)),
    "heavy tails": lambda rng: np.sort(rng.lognormal(size=600)),
    "one column": lambda rng: (x := rng.normal(size=(600, 20)))[x[:, 5].argsort()],
    "two classes": lambda rng: rng.normal(CENTRES[np.sort(rng.integers(2, size=600))]),
    "ten classes": lambda rng: rng.normal(CENTRES[np.sort(rng.integers(10, size=600))]),
}


@pytest.mark.parametrize("name", SORTED)
def test_sorted_rows_lose_no_power(name):
    rng = np.random.default_rng(0)
    for seed in range(5):
        with pytest.warns(RuntimeWarning, match="count as sorted"):
            found = mmd_test(SORTED[name](rng), SORTED[name](rng) + 0.3, seed=seed)
        assert found.block == 1 and found.p_value <= 0.05


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_are_matched_by_name(library):
    frame = pytest.importorskip(library).DataFrame
    rng = np.random.default_rng(0)
    source, target = (
        dict(zip("abc", rng.normal([[0], [5], [9]], size=(3, 80)), strict=True)) for _ in range(2)
    )
    expected = mmd_test(frame(source), frame(target), seed=0)
    assert mmd_test(frame(source), frame({x: target[x] for x in "cab"}), seed=0)[:2] == expected[:2]
    assert expected.p_value > 0.05
    with pytest.raises(ValueError, match=r"only source has \['c'\] and only target has \['d'\]"):
        mmd_test(frame(source), frame(dict(zip("abd", target.values(), strict=True))))


def test_the_default_sees_a_local_change_that_its_statistic_misses():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 250, 2))
    target = np.round(2 * target) / 2
    assert (
        mmd_test(source, target, seed=0).p_value
        <= 0.01
        < 0.1
        < mmd_test(source, target, kernel=FIVE, seed=0).p_value
    )


def test_ties_count():
    """With two values, permutations that give both samples as many ones are all equally large."""
    source, target = torch.tensor([0.1] * 20 + [0.7] * 20), torch.tensor([0.1] * 20 + [0.7] * 20)
    assert mmd_test(source, target, block=1, seed=0).p_value == 1
    assert mmd_test(torch.ones(9), torch.ones(5)).p_value == 1


def test_it_has_the_power_of_scipys_permutation_test():
    stats, rng = pytest.importorskip("scipy.stats"), np.random.default_rng(0)
    ours = theirs = 0

    def energy(x, y, axis):
        def mean(a, b):
            return np.abs(a[..., None] - b[..., None, :]).mean((-1, -2))

        return 2 * mean(x, y) - mean(x, x) - mean(y, y)

    for seed in range(150):
        samples = rng.normal(size=20), rng.normal(0.7, size=20)
        ours += mmd_test(*samples, kernel=Energy(), permutations=199, seed=seed).p_value <= 0.05
        options = {"n_resamples": 199, "alternative": "greater", "random_state": seed}
        theirs += stats.permutation_test(samples, energy, **options).pvalue <= 0.05
    assert 50 < theirs < 120
    assert abs(ours - theirs) <= 8


def test_the_statistic_is_the_unbiased_mmd_whichever_sample_is_larger():
    source, target = make("mk_mmd", 50, 7, dtype=torch.float64).features
    expected = dstl_ops.mk_mmd(source, target, estimator="unbiased", kernel=Energy()).item()
    assert mmd_test(source, target, kernel=Energy()).statistic == pytest.approx(expected)


def test_seeds_arrays_and_progress(capsys):
    source, target = np.arange(30)[::-1], np.arange(20, dtype=">f8") + 3
    warnings.simplefilter("ignore")  # since they are sorted
    first = mmd_test(source, target, seed=1)
    assert capsys.readouterr().err == ""
    again = mmd_test(
        torch.tensor(source.copy())[:, None], torch.arange(3.0, 23), seed=1, progress=True
    )
    assert capsys.readouterr().err.endswith("100%\n")
    assert torch.equal(first.null, again.null)
    unmasked = np.ma.masked_array(target, False)
    for pair in (list(source), pd.Series(target.astype(float))), (tuple(source), unmasked):
        assert torch.equal(first.null, mmd_test(*pair, seed=1).null)
    assert not torch.equal(first.null, mmd_test(source, target, seed=2).null)
    nulls = [(torch.manual_seed(seed), mmd_test(source, target).null)[1] for seed in (0, 0, 1)]
    assert torch.equal(nulls[0], nulls[1]) and not torch.equal(nulls[0], nulls[2])


@pytest.mark.parametrize(
    "source, keywords, error, message",
    [
        ({1.0, 2.0}, {}, TypeError, "source must be a tensor, an array or a list.*got set"),
        (np.array(["a", "b"]), {}, TypeError, "but got values of <U1"),
        (np.ones(1), {}, ValueError, "at least 2 rows.*got 1 and 5"),
        (np.ones((4, 2)), {}, ValueError, "same number of features.*got 2 and 1"),
        ([[1], [3], [np.inf]], {}, ValueError, "source has a NaN.*row 2, column 0"),
        (np.ma.masked_equal([1, -9, 3], -9), {}, ValueError, "masked value in row 1, column 0"),
        (np.ones(4), {"block": 3}, ValueError, "two blocks of 3 rows, but they have 4 and 5"),
        (np.ones(4), {"block": 0}, ValueError, "block must be at least 1"),
        (np.ones(4), {"kernel": []}, ValueError, "number of kernels must be from 1"),
        (np.ones(4), {"kernel": Gaussian(torch.tensor(-1.0))}, ValueError, "not above 0"),
        (np.ones(4), {"permutations": 0}, ValueError, "permutations must be from 1 to"),
        (np.ones(4), {"seed": 0.5}, TypeError, "seed must be an integer or None"),
    ],
)
def test_bad_arguments(source, keywords, error, message):
    with pytest.raises(error, match=message):
        mmd_test(source, np.arange(5.0), **keywords)
