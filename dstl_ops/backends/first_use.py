"""Checks a GPU's tensor-core path against its plain products, once, before it is trusted.

Tests without a GPU cannot see a wrong fragment layout or a miscompiled kernel. Either would give
wrong numbers and no error, so each process tries a few small calls on each device first.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import constants
from .cases import LAYER, PANEL_SHARE, TEST, Case, cases
from .constants import COVARIANCES, FLOAT32, FLOAT64, HALF_PRODUCTS, TILES
from .convlstm import ConvLstmArgs
from .interface import NO_OPERANDS, Features, Kernel, Operands, Plan, Problem, accumulation_dtype
from .reference import REFERENCE
from .torch_compat import is_capturing

# A back end's methods, with one more argument in front: whether to use tensor cores.
Discrepancy = Callable[[bool, Problem, Plan, Features, Operands, list[Tensor]], None]
SumBlocks = Callable[[bool, Problem, Plan, Features, Operands, Tensor], Tensor]
LayerPass = Callable[..., Any]  # forward or backward, which are always on tensor cores
# Gives one case's results, with or without tensor cores and in some precision.
Trial = Callable[[bool, int], list[Tensor]]

_GAUSSIANS = Kernel(constants.GAUSSIAN, (1.0, 0.5), (1.0, 1.0), constants.MEAN_BANDWIDTH)
_MMD = Problem(constants.BY_DOMAIN, constants.ALL_PAIRS, (_GAUSSIANS,), 1.0, 0.0)
_LOSSES = {
    "mk_mmd": (_MMD, TILES),
    "lmmd": (_MMD._replace(weighting=constants.BY_ANY_CLASS), TILES),
    "coral": (Problem(constants.BY_DOMAIN, constants.ALL_PAIRS, (), 0.0, 1.0), COVARIANCES),
}

# Sound kernels differ by about 1e-6 in float32, and those that lose their low halves by 1e-4.
TOLERANCES = {FLOAT32: 2e-5, HALF_PRODUCTS: 3e-3}


class TensorCoreCheck:
    """Holds the verdict for one back end on one device. Its cases must reach all of its kernels."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        discrepancy: Discrepancy,
        sum_blocks: SumBlocks,
        layer: tuple[LayerPass, LayerPass] | None,
        multiprocessors: int,
    ) -> None:
        self.name, self.device, self.multiprocessors = name, device, multiprocessors
        self.discrepancy, self.sum_blocks, self.layer = discrepancy, sum_blocks, layer
        self.verdict: bool | None = None
        self._lock = threading.Lock()

    def allows(self, plan: Plan) -> bool:
        """Whether this pass runs on tensor cores."""
        has_products = plan.algorithm in (TILES, COVARIANCES) and plan.precision != FLOAT64
        return has_products and self.passes()

    def passes(self) -> bool:
        """Whether tensor cores may be used now. The first call waits for the device."""
        if self.verdict is None:
            # A capture allows no waiting, so its graph gets plain products.
            if is_capturing(self.device):
                return False
            with self._lock:
                if self.verdict is None:
                    self._decide()
        return bool(self.verdict)

    def _decide(self) -> None:
        faults = (
            find_fault(
                partial(trial, True, precision), trial(False, FLOAT32), TOLERANCES[precision]
            )
            for trial, precision in self._trials()
        )
        fault = next(filter(None, faults), None)
        self.verdict = fault is None
        if fault:
            warnings.warn(
                f"dstl_ops keeps to its slower plain products on {self.device}, because the "
                f"tensor-core kernels of its {self.name} back end {fault}. Please report this, "
                "with the output of python -m dstl_ops --check",
                RuntimeWarning,
                stacklevel=2,
            )

    def _trials(self) -> Iterator[tuple[Trial, int]]:
        for case in cases(PANEL_SHARE * self.multiprocessors):
            if case.at_first_use and (self.layer or case.op != LAYER):
                run = {TEST: self._block_sums, LAYER: self._layer}.get(case.op, self._loss)
                yield partial(run, case), FLOAT32 if case.dtype is torch.float32 else HALF_PRODUCTS

    def _loss(self, case: Case, on_tensor_cores: bool, precision: int) -> list[Tensor]:
        problem, algorithm = _LOSSES[case.op]
        features, classes = sample(case, self.device)
        operands = NO_OPERANDS if problem.weighting == constants.BY_DOMAIN else classes
        results = [features[0].new_zeros(()), *map(torch.zeros_like, features)]
        plan = Plan(algorithm, precision, results[0].new_zeros((), dtype=torch.int32))
        self.discrepancy(on_tensor_cores, problem, plan, features, operands, results)
        return results

    def _block_sums(self, case: Case, on_tensor_cores: bool, precision: int) -> list[Tensor]:
        (features, _), rows = sample(case, self.device), sum(case.shape[:2])
        problem, plan = _MMD._replace(pairs=constants.DISTINCT_PAIRS), Plan(TILES, precision)
        starts = torch.tensor([0, rows // 3, rows - 6, rows], device=self.device)
        return [self.sum_blocks(on_tensor_cores, problem, plan, features, NO_OPERANDS, starts)]

    def _layer(self, case: Case, on_tensor_cores: bool, precision: int) -> list[Tensor]:
        """The other way is the reference in float64, since cuDNN may round to TF32."""
        assert self.layer
        batch, channels, length, taps, stride = case.shape
        generator, gates = torch.Generator().manual_seed(0), 4 * channels
        shapes = [(batch, 2, 2, length), (gates, 2, taps), (gates, channels, taps), (gates,)]
        shapes += [(4, 2, 3), (batch, 2, channels, -(-length // stride))]
        drawn = [torch.randn(x, generator=generator, device="cpu").div(3).half() for x in shapes]
        drawn[4][:, 1] = 0  # so that it does not matter which channel rounds to the max
        place = (
            (self.device, case.dtype) if on_tensor_cores else (torch.device("cpu"), torch.float64)
        )
        frames, weight_ih, weight_hh, bias, attention, upstream = (x.to(*place) for x in drawn)
        attention = attention.to(accumulation_dtype(attention.dtype))
        layer = ConvLstmArgs(frames, weight_ih, weight_hh, bias, attention, None, None, stride)
        plain = REFERENCE.layer_forward, REFERENCE.layer_backward
        forward, backward = self.layer if on_tensor_cores else plain
        output, _, *tape = forward(layer, True)
        return [
            x.cpu() for x in (output, *backward(layer, output, *tape, upstream, None, True)[:5])
        ]


def sample(case: Case, device: torch.device) -> tuple[Features, Operands]:
    """Rows of three classes, one of them collapsed, with a pair of rows that nearly coincide."""
    n, m, width = case.shape
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(n + m, width, generator=generator, dtype=torch.float32, device="cpu")
    labels = torch.arange(n + m, device="cpu") % 3
    rows[::3] = rows[0] + 0.1 * rows[::3]
    rows[1] = rows[2] + 0.01 * rows[1]
    # The domains differ enough that the loss does not cancel, so its error can be relative.
    features = rows[:n].to(device), (1.5 * rows[n:] + 0.5).to(device)
    probabilities = 0.1 + 0.7 * torch.nn.functional.one_hot(labels[n:]).float()
    return features, Operands(labels[:n].to(device), probabilities.to(device))


def find_fault(
    run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], tolerance: float
) -> str | None:
    """What is wrong with the results of `run`, beyond their rounding to their own dtype."""
    try:
        found = run()
    except Exception as error:  # a compiler's or a driver's, which have no common class
        return f"failed to run ({error})"
    for x, true in zip(found, expected, strict=True):
        relative = float((x.double() - true).norm() / true.double().norm())
        if not relative <= tolerance + torch.finfo(x.dtype).eps:
            return f"were off by {relative:.1e} in a test"
    return None
