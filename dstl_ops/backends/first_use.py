"""Checks a GPU's tensor-core path against its plain products, once, before it is trusted.

Tests without a GPU cannot see a wrong fragment layout or a miscompiled kernel. Either would give
wrong numbers and no error, so each process tries a few small losses on each device first.
"""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from . import constants
from .constants import COVARIANCES, FLOAT32, HALF_PRODUCTS, TILES
from .interface import NO_OPERANDS, Features, Kernel, Operands, Plan, Problem

# `Backend.discrepancy`, with one more argument in front: whether to use tensor cores.
Discrepancy = Callable[[bool, Problem, Plan, Features, Operands, list[Tensor]], None]

_GAUSSIANS = Kernel(constants.GAUSSIAN, (0.5, 1.0), (1.0, 1.0), constants.MEAN_BANDWIDTH)
_MMD = Problem(constants.BY_DOMAIN, constants.ALL_PAIRS, (_GAUSSIANS,), 1.0, 0.0)
_CORAL = Problem(constants.BY_DOMAIN, constants.ALL_PAIRS, (), 0.0, 1.0)

# Each case has a problem, an algorithm, a precision and a width. Narrow rows take the fused pass,
# and wide rows take panels. No size is a multiple of a tile.
ROWS = 75, 62
CASES = (
    (_MMD, TILES, FLOAT32, 50),
    (_MMD, TILES, FLOAT32, 150),
    (_MMD, TILES, HALF_PRODUCTS, 50),
    (_CORAL, COVARIANCES, FLOAT32, 50),
)
# The relative error that docs/behaviour.md allows. Losing the low halves would exceed the first.
TOLERANCES = {FLOAT32: 1e-4, HALF_PRODUCTS: 3e-3}


class TensorCoreCheck:
    """Holds the verdict for one back end on one device."""

    def __init__(self, name: str, device: torch.device, discrepancy: Discrepancy) -> None:
        self.name, self.device, self.discrepancy = name, device, discrepancy
        self.verdict: bool | None = None
        self._lock = threading.Lock()

    def passes(self) -> bool:
        """Whether this call may use tensor cores. The first call waits for the device."""
        if self.verdict is None:
            # A capture allows no waiting, so its graph gets plain products.
            if self._is_capturing():
                return False
            with self._lock:
                if self.verdict is None:
                    self._decide()
        return bool(self.verdict)

    def _is_capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device):
            return bool(torch.cuda.is_current_stream_capturing())

    def _decide(self) -> None:
        fault = next(filter(None, (self._find_fault(*case) for case in CASES)), None)
        self.verdict = fault is None
        if fault:
            warnings.warn(
                f"dstl_ops keeps to its slower plain products on {self.device}, because the "
                f"tensor-core kernels of its {self.name} back end {fault}. Please report this, "
                "with the output of python -m dstl_ops --check",
                RuntimeWarning,
                stacklevel=2,
            )

    def _find_fault(
        self, problem: Problem, algorithm: int, precision: int, width: int
    ) -> str | None:
        generator = torch.Generator().manual_seed(0)
        source, target = (
            torch.randn(rows, width, generator=generator, dtype=torch.float32, device="cpu")
            for rows in ROWS
        )
        # The domains differ enough that the loss does not cancel, so its error can be relative.
        features = source.to(self.device), (1.5 * target + 0.5).to(self.device)

        def run(on_tensor_cores: bool, precision: int) -> list[Tensor]:
            results = [features[0].new_zeros(()), *map(torch.zeros_like, features)]
            plan = Plan(algorithm, precision, results[0].new_zeros((), dtype=torch.int32))
            self.discrepancy(on_tensor_cores, problem, plan, features, NO_OPERANDS, results)
            return results

        expected = run(False, FLOAT32)
        try:
            found = run(True, precision)
        except Exception as error:  # a compiler's or a driver's, which have no common class
            return f"failed to run ({error})"
        errors = [(x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)]
        worst = float(torch.stack(errors).max())
        return None if worst <= TOLERANCES[precision] else f"were off by {worst:.1e} in a test"
