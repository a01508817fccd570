"""The losses on every back end, in the cases that the fuzzer draws seldom or never."""

import math
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from cases import OPS, VARIANTS, Case, assert_accurate, clustered, collapsed, make
from conftest import NATIVE, find_backend
from hypothesis import given
from hypothesis import strategies as st

import dstl_ops
from dstl_ops._ops import plan

# One shape for the kernels' paths for small batches, and one for their tiles.
SMALL, TILED = (13, 9, 7), (150, 131, 21)
both_paths = pytest.mark.parametrize("shape", [SMALL, TILED], ids=["small", "tiled"])


@pytest.mark.parametrize("backend_name", [*NATIVE, "interpreted", "gpu-triton"])
@pytest.mark.parametrize("variant", ["lmmd", "mk_mmd-unbiased", "jmmd", "cor_mmd"])
def test_several_panels(device, variant):
    case = make(variant, 583, 437, 9, classes=7, detach_bandwidth=False)
    assert_accurate(clustered(case, 0.05), device)


@pytest.mark.parametrize("shape", [(700, 450, 70), (600, 560, 401), (380, 330, 730)], ids=str)
def test_large_coral(device, shape):
    assert_accurate(make("coral", *shape), device)


@pytest.mark.parametrize("alpha, beta", [(0, 1), (1, 0), (-2, 1e-3), (1e-6, -3)])
def test_cor_mmd_factors(device, alpha, beta):
    assert_accurate(make("cor_mmd", alpha=alpha, beta=beta), device)


@pytest.mark.parametrize("shape", [SMALL, TILED, (70, 61, 140)], ids=str)
@pytest.mark.parametrize("variant", ["coral", "cor_mmd"])
def test_domains_far_apart(device, variant, shape):
    case = make(variant, *shape)
    assert_accurate(replace(case, features=[case.features[0], case.features[1] + 300]), device)


@pytest.mark.parametrize("shape", [(32, 32, 256), (150, 131, 140)], ids=str)
@pytest.mark.parametrize("gap", [20, 1e4, 1e5])
def test_cor_mmd_of_very_distant_domains(device, gap, shape):
    case = make("cor_mmd", *shape, alpha=1.0, beta=1.0)
    assert_accurate(replace(case, features=[case.features[0], case.features[1] + gap]), device)


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize("estimator", ["unbiased", "linear"])
def test_estimators_without_the_diagonal_keep_a_tiny_value(device, estimator, rows):
    generator = torch.Generator().manual_seed(0)
    features = [draw(rows, 500, generator=generator) for draw in (torch.rand, torch.randn)]
    keywords = {"estimator": estimator, "kernel_num": 1, "fix_sigma": 1.1}
    loss, _ = assert_accurate(Case("mk_mmd", features, (), keywords), device)
    assert 0 < loss < 1e-28


def test_clusters_that_differ_only_in_the_first_features(device):
    """Groups are found from some of the features, and the others must not mislead them."""
    case = clustered(make("mk_mmd", 100, 90, 700), 1e-3)
    for step, x in enumerate(case.features, 2):
        x[:, 16:] *= 1e-4
        x[::step, 20:] += 1e3
    assert_accurate(case, device)


@pytest.fixture
def half_products(monkeypatch, backend_name, device):
    """Lets a back end that has 16-bit products use them at any size."""
    backend = find_backend(backend_name)[0]
    if math.isinf(backend.min_half_products):
        pytest.skip("this back end has no 16-bit products")
    monkeypatch.setattr(backend, "min_half_products", 0)
    monkeypatch.setattr(plan, "matmul_format", lambda device: "bf16")


@pytest.mark.parametrize("shape", [(150, 131, 21), (90, 71, 530)], ids=str)
@pytest.mark.parametrize("variant", ["lmmd", "mk_mmd-unbiased", "jmmd"])
def test_half_products(device, half_products, variant, shape):
    case = make(variant, *shape)
    live = replace(case, keywords=case.keywords | {"detach_bandwidth": False})
    for each in (case, live, collapsed(case, 4)):
        _, gradient = assert_accurate(each, device, relaxed=True)
        true = each.map(torch.Tensor.double).run(oracle)[1]
        first = slice(each.features[0].numel())
        assert (gradient - true)[first].norm() > 1e-5 * true[first].norm(), (
            "float32 did all the work"
        )
    assert_accurate(
        case.map(torch.Tensor.bfloat16 if variant != "jmmd" else torch.Tensor.half), device
    )


@pytest.mark.parametrize("width", [3, 140])
def test_half_products_give_way_where_they_would_miss_their_bound(device, half_products, width):
    case = make("mk_mmd", 140, 140, width)
    source, other = case.features
    lopsided = torch.ones(width).index_fill(0, torch.tensor(0), 1e3)
    for each in (
        replace(case, features=[source, source + 0.01 * other]),
        replace(case, features=[source, source.roll(1, 0) + 0.1 * other]),
        replace(case, keywords={"fix_sigma": width / 50}),
        case.map(lambda x: x * lopsided),
        case.map(lambda x: x * torch.logspace(-3, 3, 140)[:, None]),
        clustered(case, 1e-3),
    ):
        assert_accurate(each, device, relaxed=True)


@both_paths
@pytest.mark.parametrize("spread", [1e-2, 1e-4])
@pytest.mark.parametrize("variant", ["lmmd", "mk_mmd", "jmmd"])
def test_tight_clusters(device, variant, spread, shape):
    case = clustered(make(variant, *shape), spread)
    assert_accurate(case, device)
    assert_accurate(replace(case, keywords={"fix_sigma": shape[2] * spread**2}), device)


@both_paths
@pytest.mark.parametrize("scale", [1e-20, 1e15])
@pytest.mark.parametrize("variant", ["lmmd", "mk_mmd", "mk_mmd-linear"])
def test_extreme_scales(device, variant, scale, shape):
    for keywords in ({}, {"detach_bandwidth": False}, {"fix_sigma": 1.0}):
        assert_accurate(make(variant, *shape, **keywords).map(lambda x: x * scale), device)


@both_paths
@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("variant", ["coral", "cor_mmd"])
def test_coral_at_the_scales_that_its_fourth_power_allows(device, variant, scale, shape):
    assert_accurate(make(variant, *shape).map(lambda x: x * scale), device)


@pytest.mark.parametrize("shape", [(20, 20, 90), (140, 140, 300), (300, 300, 20)], ids=str)
@pytest.mark.parametrize("noise", [3e-2, 1e-3])
@pytest.mark.parametrize("variant", ["mk_mmd", "coral", "cor_mmd"])
def test_nearly_identical_batches(device, variant, noise, shape):
    case = make(variant, *shape)
    source, other = case.features
    assert_accurate(replace(case, features=[source, source + noise * other]), device)


@both_paths
@pytest.mark.parametrize("variant", ["mk_mmd", "jmmd", "coral", "cor_mmd"])
def test_identical_batches(device, variant, shape):
    case = make(variant, *shape)
    twins = [x for source in case.features[::2] for x in (source, source.clone())]
    loss, gradient = replace(case, features=twins).to(device).run()
    assert 0 <= loss <= 1e-6 * case.kernel_size() + 1e-12
    assert gradient.norm() <= 1e-4 * case.to(device).run()[1].norm()


@both_paths
@pytest.mark.parametrize("variant", VARIANTS)
def test_all_rows_equal(device, variant, shape):
    keywords = {} if variant == "coral" else {"detach_bandwidth": False}
    case = make(variant, *shape, **keywords)
    rows = [x[:1] for x in case.features[::2] for _ in range(2)]
    equal = [row.expand_as(x) for row, x in zip(rows, case.features, strict=True)]
    loss, gradient = replace(case, features=equal).to(device).run()
    assert loss == 0
    assert not gradient.any()


@both_paths
@pytest.mark.parametrize("variant", ["lmmd", "lmmd-all"])
def test_no_class_in_both_batches(device, variant, shape):
    probs = torch.tensor([0.0, 0.3, 0.7]).repeat(shape[1], 1)
    case = replace(make(variant, *shape), classes=(torch.zeros(shape[0], dtype=torch.long), probs))
    loss, gradient = case.to(device).run()
    assert loss == 0
    assert not gradient.any()


@both_paths
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_feature_that_is_not_finite_spoils_everything(device, variant, shape):
    for i, bad in enumerate([torch.nan, torch.inf, -torch.inf]):
        case = make(variant, *shape)
        case.features[-1 - i % 2][-i, 2] = bad
        loss, gradient = case.to(device).run()
        assert loss.isnan()
        assert gradient.isnan().all()


@both_paths
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_not_finite_outranks_bad_labels_and_equal_rows(device, bad, shape):
    for spoiled in (lambda case: case.classes[1], lambda case: case.features[0]):
        case = make("lmmd", *shape).map(torch.ones_like)
        case.classes[0][:] = 99
        spoiled(case)[-1, 1] = bad
        loss, gradient = case.to(device).run()
        assert loss.isnan()
        assert gradient.isnan().all()


@both_paths
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda labels, probs: labels[-1].fill_(4), r"\[0, 3\].*got 4"),
        (lambda labels, probs: labels[0].fill_(-100), "got -100"),
        (lambda labels, probs: probs[-1].mul_(1.03), "sums to 1.03"),
        (lambda labels, probs: probs[2].copy_(torch.tensor([2, -1, 0, 0])), "row 2.*softmax"),
    ],
)
def test_bad_classes_never_give_a_number(device, backend_name, spoil, message, shape):
    case = make("lmmd", *shape)
    spoil(*case.classes)
    if backend_name.startswith(("cpu", "reference")):
        with pytest.raises(ValueError, match=message):
            case.run()
    else:
        loss, gradient = case.to(device).run()
        assert loss.isnan()
        assert gradient.isnan().all()


@pytest.mark.parametrize("variant", OPS)
def test_strides_and_extra_dimensions(device, variant):
    case = make(variant, width=12).to(device)
    expected = case.run()

    def spaced(x):
        return torch.stack([x, x], -1)[..., 0]

    views = [spaced, lambda x: x.T.contiguous().T, lambda x: x.unflatten(1, (2, -1))]
    for view in views:
        viewed = replace(case.map(view), classes=tuple(map(spaced, case.classes)))
        torch.testing.assert_close(viewed.run(), expected)


def test_mixed_dtypes(device):
    case = make("lmmd", dtype=torch.bfloat16).to(device)
    source, target = case.features
    labels, probs = case.classes
    expected = dstl_ops.lmmd(source.float(), target.float(), labels, probs.float())
    torch.testing.assert_close(
        dstl_ops.lmmd(source, target.float(), labels.int(), probs.double()), expected
    )
    wide = [x.double() for x in (source, target)]
    for first in ([source, target], wide):
        joint = dstl_ops.jmmd(
            [first[0], source.float()], [first[1], target.float()], fix_sigma=None
        )
        assert joint.dtype == torch.promote_types(first[0].dtype, torch.float32)
        torch.testing.assert_close(
            joint.float(), dstl_ops.jmmd(wide[:1] * 2, wide[1:] * 2, fix_sigma=None).float()
        )


@both_paths
@pytest.mark.parametrize("variant", VARIANTS)
def test_results_repeat_bit_for_bit_with_or_without_gradient(device, variant, shape):
    case = make(variant, *shape).to(device)
    first = case.run()
    torch.testing.assert_close(case.run(), first, rtol=0, atol=0)
    assert case(*case.features).cpu() == first[0]


@pytest.mark.parametrize("backend_name", ["cpu-avx512", "cpu-avx2", "cpu-baseline"])
@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("variant", VARIANTS)
def test_thread_counts(device, threads, variant, count):
    threads(count)
    shape = (150, 150, 400) if variant == "mk_mmd-linear" else (400, 290, 24)
    assert_accurate(make(variant, *shape), device)


@given(variant=st.sampled_from(["mk_mmd", "jmmd", "coral", "cor_mmd"]), seed=st.integers(0, 999))
def test_swapping_domains_and_shuffling_rows_changes_nothing(device, variant, seed):
    case = make(variant, dtype=torch.float64, seed=seed).to(device)
    swapped = [case.features[i ^ 1].roll(seed, 0) for i in range(len(case.features))]
    torch.testing.assert_close(case(*swapped), case(*case.features))


def _tllib_coral(s, t, v):
    return 4 * dstl_ops.coral(s, t) + (s.mean(0) - t.mean(0)).square().mean()


def _lmmd(**keywords):
    return lambda s, t, v: dstl_ops.lmmd(s, t, v["source_labels"], v["target_probs"], **keywords)


PUBLISHED = {
    "dsan_lmmd": _lmmd(),
    "dsan_lmmd_absent_classes": _lmmd(),
    "dsan_lmmd_mul3_num4_sigma9": _lmmd(kernel_mul=3, kernel_num=4, fix_sigma=9),
    "tlfd_lmmd_live_bandwidth": _lmmd(detach_bandwidth=False),
    "udtl_mkmmd": lambda s, t, v: dstl_ops.mk_mmd(s, t),
    "udtl_jmmd": lambda s, t, v: dstl_ops.jmmd([s, v["source_probs"]], [t, v["target_probs"]]),
    "deepda_mkmmd_unequal": lambda s, t, v: dstl_ops.mk_mmd(s, t),
    "deepda_coral_unequal": lambda s, t, v: dstl_ops.coral(s, t),
    "deepda_coral_wide": lambda s, t, v: dstl_ops.coral(s, t),
    "dan_mkmmd_linear": lambda s, t, v: dstl_ops.mk_mmd(s, t, estimator="linear"),
    "tllib_coral": _tllib_coral,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_values(device, shared, name):
    with np.load(shared / "conformance" / "peer_values.npz") as archive:
        own = [key for key in archive if key.startswith(f"{name}.")]
        values = {key.split(".")[1]: torch.from_numpy(archive[key]).to(device) for key in own}
    source, target = values["source"].requires_grad_(), values["target"].requires_grad_()
    loss = PUBLISHED[name](source, target, values)
    loss.backward()
    found = {"loss": loss, "grad_source": source.grad, "grad_target": target.grad}
    for key, value in found.items():
        assert (value - values[key]).norm() <= 1e-6 * values[key].norm(), key
