"""The median bandwidth: which pairs of rows it is taken over, and how torch finds it."""

import torch
from torch import Tensor

from .torch_compat import concatenate

# Up to this many rows, all pairs count.
EXACT_ROWS = 2048
# Past that, the rows are shuffled into blocks that hold about as many pairs as this many rows have.
# Few pairs of each row give a far better estimate than all pairs of a few rows.
DRAWN_ROWS = 1024
MIN_BLOCK_ROWS, MAX_BLOCKS = 64, 1024


def median_blocks(source: Tensor, target: Tensor) -> Tensor:
    """[blocks, rows, width]. The draw is fixed, and ignores the domain of a row."""
    z = concatenate([source, target]).detach()
    if len(z) <= EXACT_ROWS:
        return z[None]
    blocks = -(-(len(z) ** 2) // DRAWN_ROWS**2)
    rows = max(len(z) // blocks, MIN_BLOCK_ROWS)
    blocks = min(len(z) // rows, MAX_BLOCKS)
    # Sorting by a hash shuffles alike on every device, and can be captured in a CUDA graph.
    keys = torch.arange(len(z), device=z.device)
    for _ in range(3):
        keys = ((keys >> 16) ^ keys) * 0x45D9F3B & 0xFFFFFFFF
    return z.index_select(0, keys.argsort()[: blocks * rows]).view(blocks, rows, -1)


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
