"""The sizes of the kernels' blocks. They follow from the registers, and none has been timed."""

from typing import NamedTuple

import torch

from .products import HAS_FLOAT64_DOT


class Blocks(NamedTuple):
    tile: int  # rows on each side of a tile of pairs
    slab: int  # the depth of one step of a product
    features: int  # a wide row is padded to a multiple of this
    gradient_features: int  # the most that a program of `pair_gradient` owns
    warps: int  # of the kernels that multiply tiles
    moment_entries: int = 1024  # in a block of `find_moments`
    rows: int = 16  # that a program owns in the kernels that pass over each row once
    chunk: int = 16  # features that a close pair takes at a time
    panel_rows: int = 3072  # of one layer. Several layers share this area


# By the dtype of the operands.
BLOCKS = {
    torch.float16: Blocks(64, 64, 64, 128, warps=4),
    torch.float32: Blocks(64, 16, 64, 64, warps=8),
    torch.float64: Blocks(32 if HAS_FLOAT64_DOT else 16, 16, 32, 32, warps=8),
}

# The fused pass holds a row as two blocks of at most this many features.
FUSED_FEATURES = 64
