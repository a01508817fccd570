"""The global batch of a process group.

Every rank computes the whole loss, so backward needs no communication. A rank keeps the gradient
of its own rows, times the world size, which DDP's averaging over ranks then undoes.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.constants import MAX_LAYERS
from ..backends.interface import DTYPE_CODES, Classes, Features, Problem

DTYPES = (*DTYPE_CODES, torch.int64)
# A checksum of the loss's settings, then the rows, width and dtype of each tensor.
HEADER_LENGTH = 1 + 3 * 2 * MAX_LAYERS
REJECTED = -1


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, world_size: int) -> Tensor:
        ctx.world_size = world_size
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a loss with group= has no second derivative, since each rank holds only its own "
                "rows' graph. Call backward without create_graph=True"
            )
        return gradient * ctx.world_size, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather(
    problem: Problem, features: Features, classes: Classes, group: dist.ProcessGroup
) -> tuple[Features, Classes]:
    """Every rank's rows, in rank order. If any rank is at fault, all raise."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that has this rank, but got {group!r}")
    tensors = [*features, *classes]
    header = [zlib.crc32(repr(problem).encode())]
    for x in tensors:
        header += len(x), x.shape[1:].numel(), DTYPES.index(x.dtype)
    headers = _exchange(header, group)
    _require_agreement(headers)

    rows = [theirs[1::3][: len(tensors)] for theirs in headers]
    gathered = _gather_rows(tensors, rows, group)
    return gathered[: len(features)], tuple(gathered[len(features) :])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def reject(group: dist.ProcessGroup) -> None:
    """Takes the place of `gather` on a rank with bad arguments, so that no other waits for it."""
    if isinstance(group, dist.ProcessGroup):
        _exchange([REJECTED], group)


def exchange_device(group: dist.ProcessGroup) -> str:
    """A device that the group serves. A rank with bad arguments may have no tensor to go by."""
    # This reads like "cpu:gloo,cuda:nccl", also where get_backend says only "undefined".
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def _exchange(header: list[int], group: dist.ProcessGroup) -> list[list[int]]:
    device = exchange_device(group)
    own = torch.tensor(header + [0] * (HEADER_LENGTH - len(header)), device=device)
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    headers: list[list[int]] = torch.stack(everyone).tolist()
    return headers


def _require_agreement(headers: list[list[int]]) -> None:
    for rank, header in enumerate(headers):
        if header[0] == REJECTED:
            raise ValueError(f"rank {rank} rejected its arguments: its own error says why")

    def describe(header: list[int]) -> str:
        columns = zip(header[2::3], header[3::3], strict=True)
        return ", ".join(f"{width} × {DTYPES[dtype]}" for width, dtype in columns if width)

    for rank, header in enumerate(headers):
        if describe(header) != describe(headers[0]):
            raise ValueError(
                "all ranks must pass the same widths and dtypes, but rank 0 has "
                f"{describe(headers[0])} and rank {rank} has {describe(header)}"
            )
        if header[0] != headers[0][0]:
            raise ValueError(
                f"all ranks must call the same loss with the same keywords, but 0 and {rank} differ"
            )


def _gather_rows(
    tensors: Sequence[Tensor], rows: list[list[int]], group: dist.ProcessGroup
) -> list[Tensor]:
    """One collective for all tensors, as bytes, padded to the largest shard."""
    row_bytes = [x.shape[1:].numel() * x.element_size() for x in tensors]
    sizes = [[count * size for count, size in zip(r, row_bytes, strict=True)] for r in rows]
    # contiguous() would keep the stride of a single element, which a view as bytes refuses.
    flat = [x.detach().flatten().clone(memory_format=torch.contiguous_format) for x in tensors]
    own = torch.cat([x.view(torch.uint8) for x in flat])
    own = torch.nn.functional.pad(own, (0, max(1, *map(sum, sizes)) - len(own)))
    everyone = [torch.empty_like(own) for _ in rows]
    dist.all_gather(everyone, own, group=group)

    shards = [data[: sum(size)].split(size) for data, size in zip(everyone, sizes, strict=True)]
    gathered = []
    for i, x in enumerate(tensors):
        # The copy aligns the bytes for their dtype.
        parts = [shard[i].clone().view(x.dtype).view(-1, *x.shape[1:]) for shard in shards]
        parts[group.rank()] = _OwnRows.apply(x, group.size())
        gathered.append(torch.cat(parts))
    return gathered
