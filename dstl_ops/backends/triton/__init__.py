"""The Triton back end, for AMD GPUs and for those on which the CUDA extension cannot run.

Triton compiles a kernel when it is first needed, on machines that no test has seen. So each kind
of call is first tried on a small input. If that fails or is wrong, the reference serves such calls.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from ..constants import BY_GROUP, FLOAT32, RING_PAIRS, SETS
from ..first_use import TOLERANCES, find_fault
from ..interface import (
    Backend,
    Features,
    Groups,
    Operands,
    Plan,
    Problem,
    UnavailableError,
    accumulation_dtype,
)
from ..reference import REFERENCE
from ..torch_compat import is_capturing
from . import blocks, gate, losses, trials

IS_INTERPRETED = not isinstance(losses.finish, triton.JITFunction)
# Runs a small case, with our kernels or else with the reference.
Trial = Callable[[bool], Sequence[Tensor]]


class TritonBackend(Backend):
    cheap_float64_products = float("inf")  # CORAL is the reference's, and so needs no retry
    queues_work = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.verdicts: dict[Hashable, bool] = {}
        self._lock = threading.Lock()
        if not (IS_INTERPRETED and device.type == "cpu"):
            self._require_gpu()

    def _require_gpu(self) -> None:
        if self.device.type != "cuda":
            raise UnavailableError(
                f"it takes cuda tensors, but got {self.device}. Set TRITON_INTERPRET=1 before "
                "Python starts to interpret its kernels, slowly, on the CPU"
            )
        if not torch.cuda.is_available():
            raise UnavailableError("torch finds no GPU")

    def describe(self) -> str:
        where = "interpreted" if IS_INTERPRETED else torch.cuda.get_device_name(self.device)
        return f"Triton {triton.__version__}, {where}"

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current stream of the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def passes(self, key: Hashable, trial: Trial) -> bool:
        """Whether the kernels of this key may run. A key's first call waits for the device."""
        if key not in self.verdicts:
            if is_capturing(self.device):  # which allows no waiting
                return False
            with self._lock:
                if key not in self.verdicts:
                    self._decide(key, trial)
        return self.verdicts[key]

    def _decide(self, key: Hashable, trial: Trial) -> None:
        if not self.verdicts and not IS_INTERPRETED:
            print(
                "dstl_ops: Triton compiles each kind of call once, in a few seconds",
                file=sys.stderr,
            )
        with torch.autocast(self.device.type, enabled=False):
            fault = find_fault(lambda: trial(True), trial(False), TOLERANCES[FLOAT32])
        self.verdicts[key] = fault is None
        if fault:
            warnings.warn(
                f"dstl_ops serves this kind of call with its slow reference code on {self.device}, "
                f"because its Triton kernels {fault}. Triton needs a C compiler, Python's "
                "headers, and a GPU and driver that it supports",
                RuntimeWarning,
                stacklevel=2,
            )

    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        def trial(is_ours: bool) -> list[Tensor]:
            small, rows, own = trials.like_loss(problem, features, operands)
            dtype = accumulation_dtype(rows[0].dtype)
            found = [torch.empty_like(x, dtype=dtype) for x in (results[0], *rows)][: len(results)]
            (losses.mmd if is_ours else REFERENCE.discrepancy)(
                small, Plan(*plan[:2]), rows, own, found
            )
            return found

        if plan.algorithm == SETS or problem.weighting == BY_GROUP:
            return REFERENCE.discrepancy(problem, plan, features, operands, results)
        # CORAL is plain matrix products, and the linear estimator has few pairs.
        is_ours = not problem.coral_weight and bool(problem.kernels) and problem.pairs != RING_PAIRS
        with self._on_device():
            key = trials.loss_key(problem, features, operands), len(results)
            if is_ours and self.passes(key, trial):
                losses.mmd(problem, plan, features, operands, results)
            elif plan.rank == 0:
                REFERENCE.discrepancy(problem, plan, features, operands, results)

    def sum_blocks(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        starts: Tensor,
        groups: Groups | None = None,
    ) -> Tensor:
        if groups:
            return REFERENCE.sum_blocks(problem, plan, features, operands, starts, groups)

        def trial(is_ours: bool) -> list[Tensor]:
            small, rows, own = trials.like_loss(problem, features, operands)
            run = blocks.sum_blocks if is_ours else REFERENCE.sum_blocks
            count = len(rows[0]) + len(rows[1])
            bins = starts.new_tensor([*range(0, count, (count - 1) // 3), count])
            sums = run(small, Plan(*plan[:2]), rows, own, bins)
            # These blocks have as many pairs, so whatever was taken from K drops out.
            return [sums[:, 0, 1] - sums[:, 1, 2], sums[:, 0, 0] - sums[:, 2, 2]]

        with self._on_device():
            is_ours = self.passes(("blocks", trials.loss_key(problem, features, operands)), trial)
            return (blocks.sum_blocks if is_ours else REFERENCE.sum_blocks)(
                problem, plan, features, operands, starts
            )

    def step_forward(self, *tensors: Tensor) -> Any:
        return self._step(gate.forward, REFERENCE.step_forward, tensors)

    def step_backward(self, *tensors: Any) -> Any:
        return self._step(gate.backward, REFERENCE.step_backward, tensors)

    def _step(
        self, ours: Callable[..., Any], reference: Callable[..., Any], tensors: Sequence[Any]
    ) -> Any:
        def trial(is_ours: bool) -> Any:
            return (ours if is_ours else reference)(*trials.like_step(*tensors))

        key = tuple([x if x is None else x.dtype for x in tensors])
        with self._on_device():
            return (ours if self.passes(key, trial) else reference)(*tensors)
