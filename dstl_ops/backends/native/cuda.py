"""The back end on the CUDA extension, csrc/cuda."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..constants import (
    FACTS_BAND,
    HALF_PRODUCTS,
    MAX_DIFFERENCE_ROWS,
    MAX_SET_COMPONENTS,
    MAX_SET_ROWS,
    TILES,
)
from ..convlstm import ConvLstmArgs, ConvLstmResults
from ..facts import empty_facts
from ..first_use import TensorCoreCheck
from ..interface import NO_OPERANDS, Features, Operands, Plan, Problem, UnavailableError
from ..median import block_shape
from ..torch_compat import can_widen_products, current_stream
from .extension import (
    REINSTALL,
    NativeBackend,
    batch_tuple,
    block_sums_arguments,
    import_extension,
    plan_tuple,
)

# One product in place of three must save more time than the launches of a retry that does nothing.
# The cards that are slow in float64 have slower tensor cores too, so there it does so sooner.
MIN_HALF_PRODUCTS, MIN_HALF_PRODUCTS_IF_SLOW = 2**31, 2**28
# Up to this N²d for each multiprocessor, planes take less time than the two more launches of tiles.
PLANE_PRODUCTS = 1_050_000
# Past this N²d for each multiprocessor, a set's own call on tensor cores saves more than it costs.
SET_PRODUCTS = 4_000_000
# cuBLAS takes 16-bit products from this width and this N²d on, on the data centres' GPUs of sm_90
# and sm_100. Elsewhere it has no faster instructions than ours, and would multiply both triangles.
MIN_LIBRARY_WIDTH, MIN_LIBRARY_PRODUCTS, LIBRARY_ARCHITECTURES = 512, 2**32, (9, 10)
# The small chips of sm_75, as in a GTX 1660, take the tensor cores' instructions but have none.
MOST_WITHOUT_TENSOR_CORES = 24  # multiprocessors


View = tuple[int, tuple[int, int], tuple[int, int]]  # an address, a shape and strides


class CudaBackend(NativeBackend):
    queues_work = True
    max_set_rows, max_set_components = MAX_SET_ROWS, MAX_SET_COMPONENTS
    min_library_width, min_library_products = math.inf, MIN_LIBRARY_PRODUCTS

    def __init__(self, device: torch.device) -> None:
        module = import_extension("_cuda")
        require_nvidia_gpu()
        self.index = torch.cuda.current_device() if device.index is None else device.index
        try:
            with self.on_device():
                self.use(module.Device(self.index), torch.device("cuda", self.index))
        except RuntimeError as error:
            raise UnavailableError(
                f"{error}. It was built for another GPU or driver, so on this machine {REINSTALL}"
            ) from None
        if torch.cuda.get_device_capability(self.index)[0] in LIBRARY_ARCHITECTURES:
            self.min_library_width = MIN_LIBRARY_WIDTH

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
            kernels.multiprocessors,
        )
        if kernels.is_sm_75 and kernels.multiprocessors <= MOST_WITHOUT_TENSOR_CORES:
            self.tensor_cores.verdict = False
        else:
            is_slow = kernels.float64_slowdown > 2
            self.min_half_products = MIN_HALF_PRODUCTS_IF_SLOW if is_slow else MIN_HALF_PRODUCTS
        self.max_difference_rows = min(max(128, 2 * kernels.multiprocessors), MAX_DIFFERENCE_ROWS)
        self.max_plane_products = PLANE_PRODUCTS * kernels.multiprocessors
        self.max_set_products = SET_PRODUCTS * kernels.multiprocessors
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
        workspace: list[Tensor] = []
        multiply = None
        if plan[:2] == (TILES, HALF_PRODUCTS) and self._suits_library(features):
            multiply = partial(self._multiply_within, workspace)
        arguments = problem, plan_tuple(plan), batch, on_tensor_cores, multiply
        self._launch(self.kernels.discrepancy, *arguments, workspace=workspace)

    def _suits_library(self, features: Features) -> bool:
        (n, width), m = features[0].shape, features[1].shape[0]
        is_large = (n + m) ** 2 * width >= self.min_library_products
        return width >= self.min_library_width and is_large and can_widen_products()

    def _multiply_within(self, workspace: list[Tensor], result: View, *factors: View) -> None:
        left, right = (_tensor_at(workspace, x, torch.float16) for x in factors)
        self.multiply(_tensor_at(workspace, result, torch.float32), left, right)

    def multiply(self, result: Tensor, left: Tensor, right: Tensor) -> None:
        torch.mm(left, right, out_dtype=torch.float32, out=result)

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

    def _launch(
        self, kernel: Callable[..., None], *arguments: Any, workspace: list[Tensor] | None = None
    ) -> None:
        kept = [] if workspace is None else workspace

        def allocate(size: int) -> int:
            kept.append(self.allocate(size))
            return kept[-1].data_ptr()

        with self.on_device():
            kernel(*arguments, allocate, self.stream())


def _tensor_at(workspace: list[Tensor], view: View, dtype: torch.dtype) -> Tensor:
    address, shape, strides = view
    owner = next(x for x in workspace if 0 <= address - x.data_ptr() < x.shape[0])
    offset = (address - owner.untyped_storage().data_ptr()) // dtype.itemsize
    return owner.view(dtype).as_strided(shape, strides, offset)


def require_nvidia_gpu() -> None:
    if torch.version.cuda is None:
        raise UnavailableError("this build of torch has no CUDA support")
    if not torch.cuda.is_available():
        raise UnavailableError("torch finds no NVIDIA GPU")
