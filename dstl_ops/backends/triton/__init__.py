"""The Triton back end, for GPUs on which the CUDA extension is missing or cannot run."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from ..constants import COVARIANCES, FLOAT32, HALF_PRODUCTS, TILES
from ..first_use import CORAL, LMMD, MMD, Case, TensorCoreCheck
from ..interface import Backend, Features, Operands, Plan, Problem, UnavailableError
from ..native.cuda import require_nvidia_gpu
from . import blocks, gate, losses
from .language import kernel


@kernel
def _probe() -> None:
    pass


IS_INTERPRETED = not isinstance(_probe, triton.JITFunction)
# Narrow rows take the fused pass, and wide rows take panels.
FIRST_USE_CASES = [
    Case(LMMD, TILES, FLOAT32, 70),
    Case(MMD, TILES, FLOAT32, 150),
    Case(MMD, TILES, HALF_PRODUCTS, 70),
    Case(MMD, TILES, HALF_PRODUCTS, 150),
    Case(CORAL, COVARIANCES, FLOAT32, 70),
]


class TritonBackend(Backend):
    cheap_float64_products = 2.0**26

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if not (IS_INTERPRETED and device.type == "cpu"):
            self._require_gpu()
        self.tensor_cores = TensorCoreCheck(
            "Triton", device, losses.discrepancy, None, FIRST_USE_CASES
        )
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            self.tensor_cores.verdict = False
        else:
            # An estimate of where single products save more than their idle retry's launches cost.
            self.min_half_products = 2.0**33

    def _require_gpu(self) -> None:
        device = self.device
        if device.type != "cuda":
            raise UnavailableError(
                f"it takes cuda tensors, but got {device}. Set TRITON_INTERPRET=1 before Python "
                "starts to interpret its kernels, slowly, on the CPU"
            )
        require_nvidia_gpu()
        try:
            with self._on_device():
                _probe[1,]()
        except Exception as error:  # Triton's failures have no common class
            raise UnavailableError(
                f"Triton {triton.__version__} cannot launch a kernel ({error}): it needs a C "
                "compiler, Python's headers, and a GPU and driver that it supports"
            ) from None

    def describe(self) -> str:
        where = "interpreted" if IS_INTERPRETED else torch.cuda.get_device_name(self.device)
        return f"Triton {triton.__version__}, {where}"

    def tiling_signature(self) -> object:
        with self._on_device():
            return self.describe(), self.tensor_cores.passes()

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current stream of the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        with self._on_device():
            on_tensor_cores = self.tensor_cores.allows(plan)
            losses.discrepancy(on_tensor_cores, problem, plan, features, operands, results)

    def sum_blocks(self, *arguments: Any) -> Tensor:
        with self._on_device():
            return blocks.sum_blocks(*arguments)

    def step_forward(self, gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        with self._on_device():
            return gate.forward(gates, cell, weight)

    def step_backward(
        self,
        gates: Tensor,
        cell: Tensor,
        weight: Tensor,
        hidden_gradient: Tensor,
        cell_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._on_device():
            return gate.backward(gates, cell, weight, hidden_gradient, cell_gradient)
