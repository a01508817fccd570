"""The median bandwidth: which pairs of rows it is taken over, and how torch finds it."""

import torch
from torch import Tensor

from .constants import MEDIAN_HASH, MEDIAN_SHUFFLE_ROUNDS
from .torch_compat import concatenate

# Up to this many rows, all pairs count.
EXACT_ROWS = 2048
# Past that, the rows are shuffled into blocks that hold about as many pairs as this many rows have.
# Few pairs of each row give a far better estimate than all pairs of a few rows.
DRAWN_ROWS = 1024
MIN_BLOCK_ROWS, MAX_BLOCKS = 64, 1024


def block_shape(count: int) -> tuple[int, int]:
    """For so many rows, the number of blocks and of rows in each."""
    if count <= EXACT_ROWS:
        return 1, count
    rows = max(count // -(-(count**2) // DRAWN_ROWS**2), MIN_BLOCK_ROWS)
    return min(count // rows, MAX_BLOCKS), rows


def drawn_rows(count: int, device: torch.device) -> Tensor:
    """[blocks, rows]. The draw is fixed, and ignores the domain of a row.

    It shuffles that grid along its two axes in turn, as a Feistel cipher does. So a kernel can find
    any one place's row by itself.
    """

    def hashed(x: Tensor) -> Tensor:
        for _ in range(2):
            x = ((x >> 16) ^ x) * MEDIAN_HASH & 0xFFFFFFFF
        return (x >> 16) ^ x

    blocks, rows = block_shape(count)
    block, place = torch.arange(blocks, device=device)[:, None], torch.arange(rows, device=device)
    for turn in range(1, 1 + MEDIAN_SHUFFLE_ROUNDS):
        place = (place + hashed(block + (turn << 20))) % rows
        block = (block + hashed(place + (turn << 24))) % blocks
    return (place * blocks + block) * count // (blocks * rows)


def median_blocks(source: Tensor, target: Tensor) -> Tensor:
    """[blocks, rows, width]."""
    z = concatenate([source, target]).detach()
    return z[None] if len(z) <= EXACT_ROWS else z[drawn_rows(len(z), z.device)]


def median_distance(blocks: Tensor) -> Tensor:
    """The lower median of the squared distance between two rows of one block, in float64."""
    z = blocks.double()
    # The centre is the median of a few rows, since an outlier would drag the mean away.
    few = z[:, :: z.shape[1] // 16 + 1].sort(1).values
    z = z - few[:, few.shape[1] // 2, None]
    norms = z.square().sum(2)
    norms = norms[:, :, None] + norms[:, None]
    distances = torch.baddbmm(norms, z, z.mT, alpha=-2)
    # Rounding must not turn equal rows into a tiny bandwidth.
    distances.masked_fill_(distances < norms.mul_(64 * torch.finfo(z.dtype).eps), 0)
    i, j = torch.triu_indices(z.shape[1], z.shape[1], 1, device=z.device)
    pairs = distances[:, i, j].flatten()
    # ONNX has no median, and on a GPU it is slower than a sort.
    is_quick = pairs.is_cpu and not torch.compiler.is_compiling()
    return pairs.median() if is_quick else pairs.sort().values[(len(pairs) - 1) // 2]
