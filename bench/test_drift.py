"""A batch against a drift monitor's reference, beside the product that it cannot avoid."""

from collections.abc import Callable

import peers
import pytest
import torch
from harness import machine
from harness.race import Contender
from harness.results import OURS
from workloads.cases import REST

import dstl_ops


@pytest.mark.row("DriftMonitor.test", REST)
@pytest.mark.parametrize("rows, width", [(800, 384), (32_000, 384), (1_000_000, 64)])
def test_drift(measure: Callable[..., None], rows: int, width: int) -> None:
    reference, batch = (torch.randn(count, width, device=machine.DEVICE) for count in (rows, 100))
    monitor = dstl_ops.DriftMonitor(reference)
    contenders = {
        OURS: Contender(lambda: monitor.test(batch), "ours", shows_memory=True),
        "batch @ reference.T": Contender(lambda: batch @ reference.T, "other"),
    }
    if peers.has_alibi_detect(rows + len(batch), monitor.permutations):
        peer = peers.alibi_detect(reference, batch, monitor.permutations)
        contenders["alibi-detect"] = Contender(peer, "other")
    measure("random, float32", f"{rows} + 100 × {width}", contenders)
