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
from torch._subclasses import FakeTensorMode

import dstl_ops
from dstl_ops._ops.resampling import samples
from dstl_ops.backends.reference import REFERENCE


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
def test_two_ranks(capfd):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # Port 0 takes a free one.
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *meeting, Path(__file__).with_name("ranks.py")]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True)
    assert sorted(re.findall(r"rank (\d) passed", capfd.readouterr().out)) == ["0", "1"]


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda:3"), ("gloo", "cpu"), ("cpu:gloo,cuda:nccl", "cpu")]
)
@pytest.mark.parametrize("call", ["mk_mmd", "bad keyword", "bad layers", "mmd_test"])
def test_ranks_exchange_on_the_features_device_if_not_the_cpu(
    monkeypatch, choose, backend, device, call
):
    """After a bare init_process_group() on a GPU, the group has NCCL alone and no name."""
    monkeypatch.setattr(dist, "get_backend", lambda group: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: str(dist.BackendConfig(backend)))

    def make_header(values, device):
        raise ConnectionError(str(device))

    choose(REFERENCE)
    monkeypatch.setattr(samples, "as_rows", lambda name, rows: rows)  # fake tensors have no values
    group = dist.ProcessGroup(0, 2)
    with FakeTensorMode():
        x = torch.empty(5, 3, device="cuda:3")
        monkeypatch.setattr(torch, "tensor", make_header)
        calls = {
            "mk_mmd": lambda: dstl_ops.mk_mmd(x, x, group=group),
            "bad keyword": lambda: dstl_ops.mk_mmd(x, x, kernel_num=0, group=group),
            "bad layers": lambda: dstl_ops.jmmd([None], [x], group=group),
            "mmd_test": lambda: dstl_ops.mmd_test(x, x, seed=0, group=group),
        }
        with pytest.raises(ConnectionError, match=f"^{device}$"):
            calls[call]()
