"""`group=` under torchrun, with two gloo ranks on loopback. The checks are in ranks.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK

from dstl_ops._ops.distributed import exchange_device


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
def test_two_ranks(capfd):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # Port 0 takes a free one.
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *meeting, Path(__file__).with_name("ranks.py")]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True)
    assert sorted(re.findall(r"rank (\d) passed", capfd.readouterr().out)) == ["0", "1"]


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_ranks_exchange_on_a_device_that_the_group_serves(monkeypatch, backend, device):
    """After a bare init_process_group() on a GPU, the group has NCCL alone and no name."""
    monkeypatch.setattr(dist, "get_backend", lambda group: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: str(dist.BackendConfig(backend)))
    assert exchange_device(None) == device
