"""What each of two ranks checks. test_ranks.py starts this under torchrun."""

import copy
import io
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import oracle
import pytest
import torch
import torch.distributed as dist
from cases import VARIANTS, make
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dstl_ops
from dstl_ops._ops import distributed
from dstl_ops.backends.selection import select
from dstl_ops.kernels import Laplace, Polynomial

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Rank 0's source and target rows, of 12 and 9. Rank 1 has the rest.
SPLITS = {"even": (6, 4), "unequal": (1, 7), "no-source": (0, 3), "empty": (99, 99)}


ROW_WEIGHTS = "source_weights", "target_weights"


def own(x, cut):
    return x[cut:] if dist.get_rank() else x[:cut]


def shard(case, split):
    features = [own(x, split[i % 2]) for i, x in enumerate(case.features)]
    return features, tuple(own(x, cut) for x, cut in zip(case.classes, split, strict=False))


def call(case, features, classes):
    return case.call(dstl_ops, features, classes, group=dist.group.WORLD)


def ddp_equals_one_process(variant, split):
    case = make(variant, 12, 9, dtype=torch.float64)
    torch.manual_seed(0)
    network = torch.nn.Linear(7, 5, dtype=torch.float64)

    def embed(network, features):
        rows = [len(x) for x in features[:2]]
        return [*network(torch.cat(features[:2])).tanh().split(rows), *features[2:]]

    expected = case.call(oracle, embed(network, case.features))
    gradients = torch.autograd.grad(expected, list(network.parameters()))
    features, classes = shard(case, split)
    parallel = DistributedDataParallel(network)
    loss = call(case, embed(parallel, features), classes)
    loss.backward()
    assert_close(loss, expected)
    assert_close([weight.grad for weight in network.parameters()], gradients)


def own_rows_get_twice_their_gradient(variant, dtype):
    """With odd sizes, mixed dtypes leave the gathered bytes unaligned."""
    case = make(variant, 12, 9, dtype=dtype)
    case.features = [x.unflatten(1, (-1, 1)).requires_grad_() for x in case.features]
    features, classes = shard(case, (3, 2))
    loss, expected = call(case, features, classes), case(*case.features)
    assert loss == expected
    case.features = torch.autograd.grad(2 * expected, case.features)
    assert_close(torch.autograd.grad(loss, features), shard(case, (3, 2))[0])


def any_strides():
    """A single row or column counts as contiguous whatever its stride."""
    case = make("lmmd", 12, 9, 1)
    features, classes = shard(case, (1, 1))
    spaced = [torch.stack([x, x], -1)[..., 0] for x in (*features, *classes)]
    assert call(case, spaced[:2], spaced[2:]) == case(*case.features)


def all_raise(spoil, messages):
    """Only rank 1 is at fault."""
    case = make("lmmd", 12, 9)
    features, classes = shard(case, (6, 4))
    tensors, keywords = [*features, *classes], {}
    if dist.get_rank():
        spoil(tensors, keywords)
    with pytest.raises((ValueError, TypeError), match=messages[dist.get_rank() % len(messages)]):
        dstl_ops.lmmd(*tensors, **keywords, group=dist.group.WORLD)


def change(function, *indices):
    def spoil(tensors, keywords):
        for i in indices:
            tensors[i] = function(tensors[i])

    return spoil


FAULTS = {
    "type": (change(lambda x: None, 0), ["rank 1 rejected", "source must be a tensor"]),
    "length": (change(lambda x: x[1:], 2), ["rank 1 rejected", "source_labels must have"]),
    "width": (change(lambda x: x[:, 1:], 0, 1), ["rank 0 has 7 × .* rank 1 has 6 × "]),
    "dtype": (change(torch.Tensor.double, 0, 1), ["rank 1 has 7 × torch.float64"]),
    "label": (change(lambda x: x + 9, 2), [r"source_labels must lie in \[0, 3\]"]),
    "logits": (change(torch.log, 3), ["If these are logits"]),
    "bad-keyword": (lambda _, keywords: keywords.update(fix_sigma=0), ["rank 1", "fix_sigma"]),
    "other-keyword": (lambda _, keywords: keywords.update(kernel_num=3), ["same keywords"]),
}


def too_few_rows_in_all():
    rows = torch.ones(dist.get_rank(), 3)
    with pytest.raises(ValueError, match="at least 2 rows for this loss, but got 1 and 1"):
        dstl_ops.coral(rows, rows, group=dist.group.WORLD)


def nan_reaches_every_rank():
    case = make("mk_mmd", 12, 9)
    case.features[0][0, 0] = torch.nan
    case.features = case.leaves()
    features, _ = shard(case, (6, 4))
    loss = call(case, features, ())
    assert loss.isnan()
    assert torch.autograd.grad(loss, features)[1].isnan().all()


def a_second_derivative_raises(variant):
    case = make(variant, 12, 9)
    case.features = case.leaves()
    features, classes = shard(case, (6, 4))
    with pytest.raises(RuntimeError, match="group= has no second derivative"):
        torch.autograd.grad(call(case, features, classes), features, create_graph=True)


def a_group_of_one():
    groups = [dist.new_group([rank]) for rank in range(2)]
    case = make("lmmd", seed=dist.get_rank())
    expected = case.run()
    case.keywords["group"] = groups[dist.get_rank()]
    assert_close(case.run(), expected)
    case.keywords["group"] = groups[1 - dist.get_rank()]
    with pytest.raises(TypeError, match="process group that has this rank"):
        case.run()


def a_compiled_module():
    case = make("mk_mmd", 12, 9)
    features = [x.requires_grad_() for x in shard(case, (5, 7))[0]]
    module = dstl_ops.nn.MKMMDLoss(group=dist.group.WORLD)
    loss = torch.compile(module, backend="aot_eager")(*features)
    assert loss == case(*case.features)
    assert_close(*(torch.autograd.grad(x, features) for x in (loss, module(*features))))


def a_copied_module_shares_its_group():
    module = torch.nn.Sequential(
        dstl_ops.nn.MKMMDLoss(kernel_weights=[1] * 5, group=dist.group.WORLD)
    )
    (copied,) = copy.deepcopy(module)
    assert copied.group is module[0].group
    assert copied.kernel_weights is not module[0].kernel_weights
    case = make("mk_mmd", 12, 9)
    assert copied(*shard(case, (5, 7))[0]) == case(*case.features)

    def saved_and_loaded(module):
        torch.save(module, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    assert copy.copy(copied).group is copied.group
    twice = saved_and_loaded(saved_and_loaded(module))[0]
    assert twice(*shard(case, (5, 7))[0]) == case(*case.features)
    loaded = saved_and_loaded(dstl_ops.nn.MKMMDLoss(group=dist.new_group([0, 1])))
    with pytest.raises(RuntimeError, match="saved with a process group"):
        loaded(*case.features)
    loaded.group = None
    assert loaded(*case.features) == case(*case.features)


# Several panels of pairs on any CPU.
SHARED_ROWS, SHARED_SPLIT = (583, 437), (401, 90)
ALL_ROWS = sum(SHARED_ROWS)


@contextmanager
def watching(method, threads=(1, 1), least_rows=ALL_ROWS):
    """Gives a list that gets this rank's own part of each pass, before the ranks add theirs up."""
    backend, parts, before = select(torch.device("cpu")), [], torch.get_num_threads()
    compute = getattr(backend, method)

    def watched(*arguments):
        sums = compute(*arguments)
        parts.append((arguments[-1][0] if sums is None else sums).clone())
        return sums

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "MIN_SHARED_ROWS", least_rows)
        patch.setattr(backend, method, watched)
        torch.set_num_threads(threads[dist.get_rank()])
        yield parts
    torch.set_num_threads(before)


def assert_is_a_share(part, whole):
    assert not torch.allclose(part, whole, rtol=1e-3, atol=0)
    dist.all_reduce(part)
    assert_close(part, whole, rtol=1e-5, atol=0)


def assert_near(found, expected):
    for x, wanted in zip(found, expected, strict=True):
        assert (x - wanted).norm() <= 1e-5 * wanted.norm()


def shared_cases():
    weights = torch.rand(ALL_ROWS, generator=torch.Generator().manual_seed(0))
    by_row = dict(zip(ROW_WEIGHTS, weights.split(SHARED_ROWS), strict=True))
    bandwidth = torch.tensor(11.0, requires_grad=True)
    yield make("lmmd", *SHARED_ROWS, detach_bandwidth=False)
    yield make("jmmd", *SHARED_ROWS)
    yield make("mk_mmd", *SHARED_ROWS, kernel=Laplace("median"))
    yield make("mk_mmd", *SHARED_ROWS, fix_sigma=bandwidth)
    yield make("mk_mmd-unbiased", *SHARED_ROWS, kernel=Polynomial(), **by_row)


def a_large_batch_equals_one_process(case, shares, **circumstances):
    """A bandwidth belongs to no rank's rows, so every rank gets its whole gradient once."""
    bandwidths = [case.keywords["fix_sigma"]] if "fix_sigma" in case.keywords else []
    case.features = case.leaves()
    expected = case(*case.features)
    gradients, layers = (
        torch.autograd.grad(expected, case.features + bandwidths),
        len(case.features),
    )
    own_gradients = shard(replace(case, features=gradients[:layers]), SHARED_SPLIT)[0]
    features, classes = shard(case, SHARED_SPLIT)
    weights = {
        name: own(case.keywords[name], cut)
        for name, cut in zip(ROW_WEIGHTS, SHARED_SPLIT, strict=True)
        if name in case.keywords
    }
    with watching("discrepancy", **circumstances) as parts:
        loss = call(replace(case, keywords=case.keywords | weights), features, classes)
    found = torch.autograd.grad(loss, features + bandwidths)
    assert_near([loss, *found], [expected, *(2 * x for x in own_gradients), *gradients[layers:]])
    (part,) = parts
    if shares:
        assert_is_a_share(part, loss.detach())
    else:
        assert part == loss


def ranks_that_differ_compute_alone():
    """If they shared, one would wait for the other's gradients, or they would mix two kernels."""
    rank = dist.get_rank()
    for keywords, with_gradient in ({}, rank == 0), ({"fix_sigma": torch.tensor(3.0 + rank)}, True):
        case = make("mk_mmd", *SHARED_ROWS, **keywords)
        features = [x.requires_grad_(with_gradient) for x in shard(case, SHARED_SPLIT)[0]]
        with watching("discrepancy") as parts:
            loss = call(case, features, ())
        assert parts == [loss]
        assert_near([loss], [case(*case.features)])


def a_test_equals_one_process(seed, shares, **circumstances):
    """The ranks' generators differ, and without a seed the first rank's counts."""
    case = make("mk_mmd", *SHARED_ROWS, seed=3)
    case.features[1] = (case.features[1] - 0.3) / 1.2  # so that the p-value is not the least one
    torch.manual_seed(0)
    with watching("sum_blocks") as wholes:
        expected = dstl_ops.mmd_test(*case.features, permutations=99, seed=seed)
    torch.manual_seed(dist.get_rank())
    with watching("sum_blocks", **circumstances) as parts:
        samples = shard(case, SHARED_SPLIT)[0]
        found = dstl_ops.mmd_test(*samples, permutations=99, seed=seed, group=dist.group.WORLD)
    assert found.p_value == expected.p_value > 0.01
    precision = 1e-4 * expected.null.std().item()
    assert found.statistic == pytest.approx(expected.statistic, abs=precision)
    assert_close(found.null, expected.null, rtol=0, atol=precision)
    if shares:
        assert_is_a_share(*parts, *wholes)
    else:
        assert_near(parts, wholes)


def a_test_raises_on_every_rank():
    samples = shard(make("mk_mmd", 12, 9), (6, 4))[0]
    for counts, message in ((9, 19), "the same permutations"), ((9, 0), "rank 1|must be from 1"):
        with pytest.raises(ValueError, match=message):
            count = counts[dist.get_rank()]
            dstl_ops.mmd_test(*samples, permutations=count, group=dist.group.WORLD)


# When ranks share the tiles, and when each computes them all.
CIRCUMSTANCES = [
    {"shares": True},
    {"shares": True, "threads": (2, 2)},
    {"shares": False, "threads": (1, 2)},
    {"shares": False, "least_rows": ALL_ROWS + 1},
]


def main():
    # With a GPU the default would be NCCL, which these tensors cannot use.
    dist.init_process_group("gloo" if torch.cuda.is_available() else None)
    for variant in VARIANTS:
        for split in SPLITS.values():
            ddp_equals_one_process(variant, split)
        a_second_derivative_raises(variant)
    for variant, dtype in product(["lmmd", "jmmd"], [torch.float32, torch.bfloat16]):
        own_rows_get_twice_their_gradient(variant, dtype)
    for fault in FAULTS.values():
        all_raise(*fault)
    too_few_rows_in_all()
    any_strides()
    nan_reaches_every_rank()
    a_group_of_one()
    a_compiled_module()
    a_copied_module_shares_its_group()
    for circumstances in CIRCUMSTANCES:
        for case in shared_cases():
            a_large_batch_equals_one_process(case, **circumstances)
        for seed in 7, None:
            a_test_equals_one_process(seed, **circumstances)
    ranks_that_differ_compute_alone()
    a_test_raises_on_every_rank()
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
