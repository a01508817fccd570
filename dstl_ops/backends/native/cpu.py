"""The back end on the C++ extension, csrc/cpu."""

import os
from typing import Any

import torch
from torch import Tensor, float32, float64

from .. import constants
from ..convlstm import ConvLstmArgs, ConvLstmResults
from ..facts import empty_facts
from ..interface import NO_OPERANDS, Features, Kernel, Operands, Plan, Problem, reject_values
from ..median import EXACT_ROWS, block_shape, median_blocks
from ..reference.labellings import Floats, Labellings
from ..torch_compat import thread_functions
from .extension import (
    NativeBackend,
    batch_tuple,
    block_sums_arguments,
    import_extension,
    plan_tuple,
)

# Below this N²d, rounding to 16 bits takes longer than the products save.
MIN_HALF_PRODUCTS = 2.0**22

# The kernel of this problem plays no part in a median.
_DISTANCES = Problem(
    constants.BY_DOMAIN,
    constants.DISTINCT_PAIRS,
    (Kernel(constants.GAUSSIAN, (1.0,), (1.0,), 0.0),),
    1.0,
    0.0,
)
_ONE_THREAD = "one thread, since this torch does not share its own: upgrade it to 2.10 or later"
_WIDER = {2: float32, 4: float64}  # by the bytes of a dtype
_TILES = plan_tuple(Plan(constants.TILES, constants.FLOAT32))


def _widened(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    return [x.to(dtype) if isinstance(x, Tensor) else x for x in tensors]


class CpuBackend(NativeBackend):
    """The layer's kernel takes neither halves nor float32 spikes, so those are widened here."""

    reduced_formats = ("bf16",)  # TF32 is set for a GPU, and torch ignores it on nearly all CPUs
    max_set_rows = EXACT_ROWS

    def __init__(self, instruction_set: str | None = None) -> None:
        self.module = import_extension("_cpu")
        self.has_threads = self.module.use_threads(*thread_functions())
        # Whoever holds torch to an instruction set means these kernels too.
        held = os.environ.get("ATEN_CPU_CAPABILITY", "").replace("default", "baseline")
        best = held if held in self.module.kernels else next(iter(self.module.kernels))
        self.instruction_set = instruction_set or best
        self.kernels = self.module.kernels[self.instruction_set]
        if self.kernels.has_half_products:
            self.min_half_products = MIN_HALF_PRODUCTS

    def describe(self) -> str:
        threads = f"{torch.get_num_threads()} threads"
        return f"{self.instruction_set}, {threads if self.has_threads else _ONE_THREAD}"

    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        found = results
        if plan.is_retry and plan.precision == constants.FLOAT64:  # the features' dtype decides it
            features, found = [x.double() for x in features], [x.double() for x in results]
        batch = batch_tuple(features, operands, found)
        if not self.kernels.discrepancy(problem, plan_tuple(plan), batch, torch.get_num_threads()):
            reject_values(problem, features, operands)
        if found is not results:
            for result, wide in zip(results, found, strict=True):
                result.copy_(wide)

    def write_median(self, source: Tensor, target: Tensor, result: Tensor) -> None:
        blocks, rows = block_shape(source.shape[0] + target.shape[0])
        if blocks > 1:
            source, target = median_blocks(source, target).flatten(0, 1).tensor_split(2)
        batch = batch_tuple((source, target), NO_OPERANDS, [result])
        result.fill_(self.kernels.median(_DISTANCES, _TILES, batch, rows, torch.get_num_threads()))

    def inspect_samples(self, samples: Features) -> Tensor:
        facts = empty_facts(samples[0], samples[0].shape[1])
        batch = batch_tuple(samples, NO_OPERANDS, [facts])
        self.kernels.inspect_samples(batch, torch.get_num_threads())
        return facts

    def sum_blocks(self, *arguments: Any) -> Tensor:
        sums, native = block_sums_arguments(*arguments)
        self.kernels.sum_blocks(*native, torch.get_num_threads())
        return sums

    def sum_labellings(self, labellings: Labellings, *arguments: Any) -> Floats:
        forms: Floats = self.kernels.sum_labellings(
            *labellings, *arguments, torch.get_num_threads()
        )
        return forms

    def launch_step(self, step: tuple[Any, ...]) -> None:
        self.kernels.step(step, torch.get_num_threads())

    def layer_forward(self, layer: ConvLstmArgs, with_tape: bool) -> ConvLstmResults:
        dtype = layer.input.dtype
        if dtype.itemsize > 2:
            if _leaves_threads_idle(layer):
                return super().layer_forward(layer, with_tape)
            if results := self.fused_forward(layer, with_tape):
                return results
        wide = self.layer_forward(
            ConvLstmArgs(*_widened(_WIDER[dtype.itemsize], *layer)), with_tape
        )
        return ConvLstmResults(*(x.to(dtype) for x in wide))

    def layer_backward(self, layer: ConvLstmArgs, *others: Any) -> list[Tensor]:
        if layer.input.dtype.itemsize > 2:
            if _leaves_threads_idle(layer):
                return super().layer_backward(layer, *others)
            if gradients := self.fused_backward(layer, *others):
                return gradients
        wider = _WIDER[layer.input.dtype.itemsize]
        wide = self.layer_backward(
            ConvLstmArgs(*_widened(wider, *layer)), *_widened(wider, *others)
        )
        dtypes = [(layer.input if x is None else x).dtype for x in layer[:7]]
        return [x.to(dtype) for x, dtype in zip(wide, dtypes, strict=True)]

    def launch_layer(self, layer: tuple[Any, ...]) -> bool:
        return bool(self.kernels.layer(layer, torch.get_num_threads()))


def _leaves_threads_idle(layer: ConvLstmArgs) -> bool:
    """The fused layer gives each sample to one thread, and is about twice as fast per thread as
    torch's convolutions. So those win once more than half of the threads would have no sample.
    """
    batch, channels, length = layer.state_shape()
    return torch.get_num_threads() > 2 * batch and channels * length >= 1 << 14
