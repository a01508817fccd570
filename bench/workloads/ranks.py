"""Processes of one thread each, which compute a loss alone or as the ranks of a gloo group."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import dstl_ops

from . import features
from .cases import Case

RANKS = 2


def _join(rank: int, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # With a timeout, a rank that has failed does not keep the other waiting for half an hour.
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=2), RANKS, rank)


@cache
def _batches(case: Case) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return features.random(case)[:2]


def _step(case: Case, ranks: int) -> float:
    shard = [x.chunk(ranks)[dist.get_rank()].requires_grad_() for x in _batches(case)]
    loss = getattr(dstl_ops, case.op)(*shard, group=dist.group.WORLD if ranks > 1 else None)
    torch.autograd.grad(loss, shard)
    return loss.item()


@contextmanager
def started(case: Case, store: Path) -> Iterator[Callable[[int], list[Tensor]]]:
    """Gives a function that runs forward and backward on so many ranks, and returns the loss."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _join, (rank, store)))
            for rank in range(RANKS)
        ]
        for joined in [worker.submit(dist.barrier) for worker in workers]:
            joined.result()

        def step(ranks: int) -> list[Tensor]:
            calls = [worker.submit(_step, case, ranks) for worker in workers[:ranks]]
            return [torch.tensor([call.result() for call in calls], dtype=torch.float64).mean()]

        yield step
