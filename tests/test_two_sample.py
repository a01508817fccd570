"""`mmd_test`: its sums on every back end, and its statistics."""

import numpy as np
import oracle
import pytest
import torch
from cases import make
from conftest import find_backend
from test_kernels import KERNELS

import dstl_ops
from dstl_ops import mmd_test, two_sample
from dstl_ops.backends.interface import Plan
from dstl_ops.backends.subsets import reference_subsets, select_subsets
from dstl_ops.kernels import Energy, Gaussian


def assert_matches_the_oracle(source, target, device, permutations=19, **keywords):
    """The source must be the smaller sample."""
    found = mmd_test(
        source.to(device), target.to(device), permutations=permutations, seed=5, **keywords
    )
    z, n = torch.cat([source, target]).double(), len(source)
    matrix = oracle.gram(z, keywords.get("kernel", Gaussian("median", (0.25, 0.5, 1, 2, 4))))
    marks = torch.from_numpy(reference_subsets(len(z), permutations, n, 5, 0))
    orders = [torch.arange(len(z)), *(~marks).T.byte().argsort(dim=1, stable=True)]
    true = torch.stack([oracle.estimate(matrix[i][:, i], n, "unbiased") for i in orders])
    spread = true[1:].std().item()
    precision = 1e-10 if source.dtype == torch.float64 else 1e-4
    assert found.statistic == pytest.approx(true[0].item(), rel=precision, abs=precision * spread)
    assert (found.null - true[1:]).abs().max() <= precision * spread
    assert found.p_value == (1 + (true[1:] >= true[0]).sum().item()) / (1 + permutations)


@pytest.mark.parametrize("shape", [(2, 3, 1), (61, 90, 21), (20, 33, 300)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_sizes_and_dtypes(device, dtype, shape):
    source, target = make("mk_mmd", *shape, dtype=dtype).features
    assert_matches_the_oracle(source, target + 0.01, device)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_kernels(device, kernel):
    assert_matches_the_oracle(*make("mk_mmd", 30, 41).features, device, kernel=kernel)


def test_several_panels_steps_and_passes(device, monkeypatch):
    monkeypatch.setattr(two_sample, "STEP_PRODUCTS", 3e7)
    monkeypatch.setattr(two_sample, "MIN_PERMUTATIONS_PER_PASS", 70)
    monkeypatch.setattr(two_sample, "MEMBER_BYTES", 0)
    assert_matches_the_oracle(*make("mk_mmd", 437, 583, 3).features, device, permutations=75)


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


def test_subsets_follow_their_specification_and_are_uniform():
    members = torch.empty(7, 7000, dtype=torch.bool)
    select_subsets(members, 3, 2**63 - 1, -2)
    assert np.array_equal(members.numpy(), reference_subsets(7, 7000, 3, 2**63 - 1, -2))
    subsets, counts = members.unique(dim=1, return_counts=True)
    assert subsets.sum(0).tolist() == [3] * 35
    assert ((counts - 200) ** 2 / 200).sum() < 65  # χ² with 34 degrees of freedom, at 0.1%


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: (rng.normal(size=(30, 4)), rng.normal(size=(30, 4))),
        lambda rng: (rng.exponential(size=70), rng.exponential(size=6)),
        lambda rng: (rng.poisson(2, 25).astype("f4"), rng.poisson(2, 40).astype("f4")),
    ],
    ids=["normal", "unequal", "ties"],
)
def test_false_alarms_come_at_the_stated_level(draw):
    rng = np.random.default_rng(0)
    p = np.array([mmd_test(*draw(rng), permutations=99, seed=i).p_value for i in range(600)])
    for level in (0.05, 0.5):
        assert abs((p <= level).mean() - level) < 3 * (level * (1 - level) / 600) ** 0.5


def test_ties_count():
    """With two values, permutations that give both samples as many ones are all equally large."""
    source, target = torch.tensor([0.1] * 20 + [0.7] * 20), torch.tensor([0.1] * 20 + [0.7] * 20)
    assert mmd_test(source, target, seed=0).p_value == 1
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
    first = mmd_test(source, target, seed=1)
    assert capsys.readouterr().err == ""
    again = mmd_test(
        torch.tensor(source.copy())[:, None], torch.arange(3.0, 23), seed=1, progress=True
    )
    assert capsys.readouterr().err.endswith("100%\n")
    assert torch.equal(first.null, again.null)
    assert not torch.equal(first.null, mmd_test(source, target, seed=2).null)
    nulls = [(torch.manual_seed(seed), mmd_test(source, target).null)[1] for seed in (0, 0, 1)]
    assert torch.equal(nulls[0], nulls[1]) and not torch.equal(nulls[0], nulls[2])


@pytest.mark.parametrize(
    "source, keywords, error, message",
    [
        ([1.0, 2.0], {}, TypeError, "source must be a tensor or a NumPy array.*got list"),
        (np.array(["a", "b"]), {}, TypeError, "but got an array of <U1"),
        (np.ones(1), {}, ValueError, "at least 2 rows.*got 1 and 5"),
        (np.ones((4, 2)), {}, ValueError, "same number of features.*got 2 and 1"),
        (np.array([1, np.nan]), {}, ValueError, "hold a NaN or an infinity"),
        (np.ones(4), {"permutations": 0}, ValueError, "permutations must be from 1 to"),
        (np.ones(4), {"seed": 0.5}, TypeError, "seed must be an integer or None"),
    ],
)
def test_bad_arguments(source, keywords, error, message):
    with pytest.raises(error, match=message):
        mmd_test(source, np.arange(5.0), **keywords)
