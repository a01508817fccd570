"""The benchmarks' plain two-sample test does the whole job. A row checks only its statistic."""

from importlib import import_module

import oracle
import pytest
import torch
from cases import make
from test_bench import BENCH

from dstl_ops.two_sample import DEFAULT_KERNEL


def test_every_permutation_of_the_plain_test_is_right(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    rivals = import_module("rivals")
    monkeypatch.setitem(rivals.TILE_ROWS, "cpu", 16)
    source, target = make("mk_mmd", 19, 31, dtype=torch.float64).features
    torch.manual_seed(0)
    statistic, p_value, null = rivals.mmd_test(source, target, 9)

    torch.manual_seed(0)
    orders = [torch.arange(50), *(torch.randperm(50).argsort() for _ in range(9))]
    matrix = oracle.gram(torch.cat([source, target]), DEFAULT_KERNEL)
    true = torch.stack([oracle.estimate(matrix[i][:, i], 19, "unbiased") for i in orders])
    torch.testing.assert_close(torch.cat([statistic[None], null]), true)
    assert p_value == pytest.approx((1 + (true[1:] >= true[0]).sum().item()) / 10)
