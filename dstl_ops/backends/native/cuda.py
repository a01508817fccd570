"""The back end on the CUDA extension, csrc/cuda."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..constants import COVARIANCES, FACTS_BAND, FLOAT32, HALF_PRODUCTS, MAX_DIFFERENCE_ROWS, TILES
from ..convlstm import ConvLstmArgs, ConvLstmResults
from ..facts import empty_facts
from ..first_use import CORAL, LMMD, MMD, Case, TensorCoreCheck
from ..interface import NO_OPERANDS, Features, Operands, Plan, Problem, UnavailableError
from ..median import block_shape
from ..torch_compat import current_stream
from .extension import (
    NativeBackend,
    batch_tuple,
    block_sums_arguments,
    import_extension,
    plan_tuple,
)

# One product in place of three must save more time than the launches of a retry that does nothing.
MIN_HALF_PRODUCTS = 2**31
# The small chips of sm_75, as in a GTX 1660, take the tensor cores' instructions but have none.
MOST_WITHOUT_TENSOR_CORES = 24  # multiprocessors


class CudaBackend(NativeBackend):
    queues_work = True

    def __init__(self, device: torch.device) -> None:
        module = import_extension("_cuda", "reinstall dstl_ops with DSTL_OPS_CUDA=1")
        require_nvidia_gpu()
        self.index = torch.cuda.current_device() if device.index is None else device.index
        try:
            with self.on_device():
                self.use(module.Device(self.index), torch.device("cuda", self.index))
        except RuntimeError as error:
            raise UnavailableError(
                f"{error}: reinstall dstl_ops with a CUDA toolkit that suits this GPU and driver"
            ) from None

    def use(self, kernels: Any, device: torch.device) -> None:
        self.kernels = kernels
        layer = (
            partial(NativeBackend.fused_forward, self),
            partial(NativeBackend.fused_backward, self),
        )
        self.tensor_cores = TensorCoreCheck(
            "CUDA",
            device,
            self._discrepancy,
            self._sum_blocks,
            None if kernels.is_sm_75 else layer,
            first_use_cases(kernels.multiprocessors),
        )
        if not kernels.is_sm_75:
            self.min_half_products = MIN_HALF_PRODUCTS
        elif kernels.multiprocessors <= MOST_WITHOUT_TENSOR_CORES:
            self.tensor_cores.verdict = False
        self.max_difference_rows = min(max(128, 2 * kernels.multiprocessors), MAX_DIFFERENCE_ROWS)
        self.cheap_float64_products = 2**20 * kernels.multiprocessors / kernels.float64_slowdown
        # This setting gives each tensor bounds of its own, for compute-sanitizer to check.
        kernels.separates_arrays = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1"

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.index)

    def tiling_signature(self) -> object:
        return self.describe(), self.tensor_cores.passes()

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def allocate(self, size: int) -> Tensor:
        """Torch's allocator orders reuse by stream, and takes part in graph capture."""
        return torch.empty(size, dtype=torch.uint8, device=self.index)

    def stream(self) -> int:
        return int(current_stream(self.index))

    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        on_tensor_cores = self.tensor_cores.allows(plan)
        self._discrepancy(on_tensor_cores, problem, plan, features, operands, results)

    def scale_gradients(self, gradients: list[Tensor], factor: Tensor) -> None:
        """Torch's foreach kernel would give 65,536 values to each block, and leave the GPU idle."""
        factor = factor.resolve_neg().to(gradients[0])
        arrays = [(x.data_ptr(), x.numel()) for x in gradients]
        is_float64 = factor.dtype is torch.float64
        with self.on_device():
            self.kernels.scale_gradients(arrays, factor.data_ptr(), is_float64, self.stream())

    def write_median(self, source: Tensor, target: Tensor, result: Tensor) -> None:
        batch = batch_tuple((source, target), NO_OPERANDS, [result])
        self._launch(self.kernels.median, batch, *block_shape(batch[0] + batch[1]))

    def inspect_samples(self, samples: Features) -> Tensor:
        facts = empty_facts(samples[0], FACTS_BAND)
        with self.on_device():
            self.kernels.inspect_samples(batch_tuple(samples, NO_OPERANDS, [facts]), self.stream())
        return facts

    def sum_blocks(self, problem: Problem, plan: Plan, *arguments: Any) -> Tensor:
        return self._sum_blocks(self.tensor_cores.allows(plan), problem, plan, *arguments)

    def _discrepancy(
        self,
        on_tensor_cores: bool,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        batch = batch_tuple(features, operands, results)
        self._launch(self.kernels.discrepancy, problem, plan_tuple(plan), batch, on_tensor_cores)

    def _sum_blocks(self, on_tensor_cores: bool, *arguments: Any) -> Tensor:
        sums, native = block_sums_arguments(*arguments)
        self._launch(self.kernels.sum_blocks, *native, on_tensor_cores)
        return sums

    def launch_step(self, step: tuple[Any, ...]) -> None:
        self._launch(self.kernels.step, step)

    def layer_forward(self, layer: ConvLstmArgs, with_tape: bool) -> ConvLstmResults:
        fused = self._fuses(layer) and self.fused_forward(layer, with_tape)
        return fused or super().layer_forward(layer, with_tape)

    def layer_backward(self, layer: ConvLstmArgs, *others: Any) -> list[Tensor]:
        fused = self._fuses(layer) and self.fused_backward(layer, *others)
        return fused or super().layer_backward(layer, *others)

    def _fuses(self, layer: ConvLstmArgs) -> bool:
        is_supported = layer.input.dtype is not torch.float64 and not self.kernels.is_sm_75
        return is_supported and self.tensor_cores.passes()

    def launch_layer(self, layer: tuple[Any, ...]) -> bool:
        is_taken: bool = self.kernels.takes_layer(layer)
        if is_taken:
            self._launch(self.kernels.layer, layer)
        return is_taken

    def _launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        workspace = []

        def allocate(size: int) -> int:
            workspace.append(self.allocate(size))
            return workspace[-1].data_ptr()

        with self.on_device():
            kernel(*arguments, allocate, self.stream())


def first_use_cases(multiprocessors: int) -> list[Case]:
    # Large tiles take over once the upper triangle has two for each multiprocessor.
    in_large_tiles = 128 * math.isqrt(4 * multiprocessors) + 9
    return [
        Case(LMMD, TILES, FLOAT32, 150),
        Case(LMMD, TILES, FLOAT32, 21, in_large_tiles),
        Case(MMD, TILES, HALF_PRODUCTS, 150),
        Case(CORAL, COVARIANCES, FLOAT32, 70),
    ]


def require_nvidia_gpu() -> None:
    if torch.version.cuda is None:
        raise UnavailableError("this build of torch has no CUDA support")
    if not torch.cuda.is_available():
        raise UnavailableError("torch finds no NVIDIA GPU")
