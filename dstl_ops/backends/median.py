"""Which pairs of rows the median bandwidth is taken over."""

import torch
from torch import Tensor

# Up to this many rows, all pairs count.
EXACT_ROWS = 2048
# Past that, the rows are shuffled into blocks that hold about as many pairs as this many rows have.
# Few pairs of each row give a far better estimate than all pairs of a few rows.
DRAWN_ROWS = 1024
MIN_BLOCK_ROWS, MAX_BLOCKS = 64, 1024


def median_blocks(source: Tensor, target: Tensor) -> Tensor:
    """[blocks, rows, width]. The draw is fixed, and ignores the domain of a row."""
    z = torch.cat([source, target]).detach()
    if len(z) <= EXACT_ROWS:
        return z[None]
    blocks = -(-(len(z) ** 2) // DRAWN_ROWS**2)
    rows = max(len(z) // blocks, MIN_BLOCK_ROWS)
    blocks = min(len(z) // rows, MAX_BLOCKS)
    # Sorting by a hash shuffles alike on every device, and can be captured in a CUDA graph.
    keys = torch.arange(len(z), device=z.device)
    for _ in range(3):
        keys = ((keys >> 16) ^ keys) * 0x45D9F3B & 0xFFFFFFFF
    return z[keys.argsort()[: blocks * rows].view(blocks, rows)]
