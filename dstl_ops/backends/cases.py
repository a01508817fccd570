"""The one table of cases that the self-check, CUDA's first use and Triton's trials draw on."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import bfloat16, float16, float32, float64

STEP, LAYER, TEST = "sa_convlstm_step", "SAConvLSTM1d", "mmd_test"
SETS, SCORE, MULTI, PAIRWISE = "sets", "energy_score", "multi_mmd", "pairwise_mmd"
PANEL_SHARE = 32  # a GPU's panel of pairs has up to so many rows for each multiprocessor


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    """A loss's source rows, target rows and features, and before those any number of sets.

    Otherwise B, H, L, and then K and stride.
    """
    dtype: torch.dtype = float32
    collapsed: bool = False
    """Whether the rows of a class nearly coincide, as they do after training."""
    keywords: dict[str, Any] = field(default_factory=dict)
    kernel: tuple[Any, ...] = ()
    """The name of a class in `dstl_ops.kernels`, and its arguments."""
    weighted: bool = False
    """Whether each row has a weight of its own, or in a set a mask."""
    classes: int = 3
    at_first_use: bool = False
    """Whether CUDA runs it on tensor cores before it trusts them. Float16 means 16-bit products."""

    def __str__(self) -> str:
        words = [self.op, "x".join(map(str, self.shape))]
        words += [str(self.dtype).removeprefix("torch.")] * (self.dtype is not float32)
        words += ["collapsed"] * self.collapsed + ["weighted"] * self.weighted
        words += [f"{self.classes} classes"] * (self.classes != Case.classes)
        words += map(str, self.kernel)
        return " ".join([*words, *(f"{name}={value}" for name, value in self.keywords.items())])


_LIVE_BANDWIDTH = {"detach_bandwidth": False}
_TILED = (290, 231, 140)

# No size is a multiple of a tile, so that every kernel meets a ragged edge.
# Triton tries each kind of call on these two, with the caller's kernel and dtypes.
SMALL_SAMPLES = Case(TEST, (75, 62, 70), keywords={"permutations": 19}, at_first_use=True)
SMALL_STEP = Case(STEP, (2, 5, 300))

_EVERYWHERE = [
    # Small batches, which a GPU does row by row.
    Case("lmmd", (33, 30, 250)),
    Case("cor_mmd", (33, 30, 250)),
    Case("mk_mmd", (301, 301, 70), keywords={"estimator": "linear"}),
    # Those that it does in planes.
    Case("lmmd", (150, 131, 70), collapsed=True, keywords=_LIVE_BANDWIDTH),
    Case("jmmd", (70, 61, 90), kernel=("RationalQuadratic", "median")),
    Case("mk_mmd", (70, 61, 2201), bfloat16, keywords={"estimator": "unbiased"}),
    Case("lmmd", (50, 41, 1301), collapsed=True, kernel=("Laplace",)),
    # Tiles, and tiles so few and deep that several blocks or threads share each sum.
    Case("lmmd", _TILED, collapsed=True, keywords=_LIVE_BANDWIDTH),
    Case("jmmd", _TILED),
    Case("mk_mmd", (70, 61, 8301), keywords={"estimator": "unbiased"}),
    Case("lmmd", _TILED, bfloat16),
    Case("mk_mmd", _TILED, float16, collapsed=True),
    Case("cor_mmd", (150, 131, 70), float64),
    # Narrow rows with many bandwidths, many classes with close pairs, and a narrow kernel.
    Case("mk_mmd", (150, 131, 21), keywords={"kernel_num": 41}),
    Case("lmmd", (290, 231, 52), collapsed=True, kernel=("Laplace",), classes=40),
    Case("mk_mmd", (450, 401, 2), keywords={"fix_sigma": 0.02}),
    # The other kernels, the median and row weights, row by row and in tiles.
    Case("mk_mmd", (33, 30, 250), kernel=("Laplace", "median"), weighted=True),
    Case("mk_mmd", (33, 30, 9), float64, kernel=("Gaussian", "median")),
    Case("lmmd", _TILED, collapsed=True, kernel=("Laplace",)),
    Case("mk_mmd", _TILED, collapsed=True, kernel=("Energy",)),
    Case("mk_mmd", (150, 131, 261), kernel=("Polynomial",)),
    Case("mk_mmd", _TILED, keywords={"estimator": "unbiased"}, weighted=True),
    Case(TEST, (150, 131, 261), keywords={"permutations": 299}),
    Case(TEST, (33, 70, 3), float64, keywords={"permutations": 19}, kernel=("Energy",)),
    # Sets that share a vector or a warp, that fill a block, and that take several launches.
    Case(SETS, (37, 3, 4, 5), keywords=_LIVE_BANDWIDTH),
    Case(SETS, (19, 21, 14, 22), kernel=("Laplace", "median"), weighted=True),
    Case(SETS, (3, 70, 51, 601), bfloat16, keywords={"estimator": "unbiased"}, weighted=True),
    Case(SETS, (2, 40, 33, 9), float64, kernel=("Polynomial",)),
    Case(SCORE, (301, 7, 1, 3)),
    # On a CPU, single numbers and few wide rows have passes of their own.
    Case(SCORE, (37, 41, 1, 1)),
    Case(SETS, (5, 6, 7, 2101), bfloat16, weighted=True),
    # Groups row by row, in planes and in tiles, and the sums between them.
    Case(MULTI, (33, 30, 250)),
    Case(MULTI, (150, 131, 70), collapsed=True, classes=9),
    Case(MULTI, _TILED, kernel=("Energy",), classes=40),
    Case(PAIRWISE, (150, 131, 50), classes=40),
    # CORAL through pairs of rows, through covariances, and through very small ones.
    Case("coral", (380, 330, 730)),
    Case("coral", (9001, 8000, 130)),
    Case("coral", (700, 450, 3)),
    Case(STEP, (17, 33, 301)),
    Case(STEP, (1, 3, 1101), bfloat16),
    Case(LAYER, (7, 20, 513, 32, 8)),
    Case(LAYER, (3, 9, 50, 3, 1)),
    # More samples than a GPU has blocks, half products, and a sample too long for a GPU's block.
    Case(LAYER, (301, 2, 9, 4, 1)),
    Case(LAYER, (3, 1, 150, 5, 2), float16),
    Case(LAYER, (2, 9, 2101, 3, 1)),
    SMALL_STEP,
    # With those of `cases`, these reach every kernel that has tensor cores.
    Case("lmmd", (75, 62, 150), at_first_use=True),
    Case("mk_mmd", (75, 62, 150), float16, at_first_use=True),
    Case("coral", (75, 62, 70), at_first_use=True),
    SMALL_SAMPLES,
    Case(LAYER, (2, 5, 131, 5, 2), at_first_use=True),
    Case(LAYER, (2, 5, 131, 5, 2), float16, at_first_use=True),
]


def cases(panel_rows: int) -> list[Case]:
    """For a back end that takes at most `panel_rows` rows in one panel of pairs."""
    rows, multiprocessors = (panel_rows // 2 + 37, panel_rows // 2 - 2), panel_rows // PANEL_SHARE

    def filling(tiles: int) -> tuple[int, int]:
        """Rows whose square has about that many large tiles for each multiprocessor."""
        half = 64 * math.isqrt(tiles * multiprocessors)
        return half + 11, half - 2

    return [
        *_EVERYWHERE,
        # Large tiles, and narrow rows, which have a kernel for each of three widths.
        *(
            Case("lmmd", (*filling(tiles), width), dtype, at_first_use=True)
            for dtype in (float32, float16)
            for tiles, width in ((4, 130), (1, 21), (1, 70), (1, 121))
        ),
        # Several panels, of narrow and of wide rows, and with 16-bit products.
        Case("mk_mmd", (*rows, 121), bfloat16),
        Case("lmmd", (*rows, 261), bfloat16),
        Case("lmmd", (*rows, 530), bfloat16),  # which cuBLAS may multiply
        Case("mk_mmd", (*rows, 21)),
        Case("lmmd", (*rows, 70), collapsed=True, kernel=("Laplace",)),
        Case("jmmd", (*rows, 9)),
        Case("lmmd", (*rows, 261), collapsed=True),
        Case("mk_mmd", (*rows, 261)),
        Case(TEST, (*rows, 9), keywords={"permutations": 99}),
        Case(PAIRWISE, (*rows, 9), keywords={"against": 1}, kernel=("Energy",), classes=9),
        # So many rows that the median comes from a draw.
        Case("mk_mmd", (1050, 1001, 3), kernel=("Gaussian", "median")),
    ]
