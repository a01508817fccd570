"""The memory of a pass, and the three launches that prepare each layer in it."""

from itertools import pairwise
from math import gcd, log2, prod
from typing import NamedTuple

import torch
from torch import Tensor, float32, float64

from .... import constants as shared
from ....interface import Features, Kernel, Operands, Plan, Problem
from ...language import block_for, ceil_div, round_up, to_bits
from .. import layout
from ..blocks import BLOCKS, FUSED_FEATURES
from ..families import NO_FAMILY
from ..products import MIN_DOT_SIZE
from .calibration import (
    COMPONENTS_PER_LAUNCH,
    SHIFT_BY_ZERO,
    SHIFT_UNLESS_NARROW,
    calibrate,
    write_components,
)
from .moments import find_moments
from .pack import pack
from .weights import TALLY_CLASSES, TALLY_COLUMNS, TALLY_ROWS

NO_KERNEL = Kernel(NO_FAMILY.value, (), (), shared.MEAN_BANDWIDTH)


class Layer(NamedTuple):
    """layout.py describes the buffers."""

    number: int
    kernel: Kernel
    inputs: Features
    width: int
    pitch: int
    features: int  # in a block. It divides the pitch
    moments: Tensor
    centres: Tensor
    constants: Tensor
    residuals: Tensor
    given: Tensor | None
    fields: Tensor | None
    partial: Tensor | None


class Workspace:
    """Settles the sizes of a pass. `prepare` then allocates its buffers, and fills them."""

    def __init__(
        self,
        on_tensor_cores: bool,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        with_gradient: bool = False,
    ) -> None:
        self.problem, self.plan, self.features, self.operands = problem, plan, features, operands
        self.with_gradient = with_gradient
        self.only_if = plan.cancelled if plan.is_retry else None
        self.has_coral = problem.coral_weight != 0 or not problem.kernels
        self.n, self.m = features[0].shape[0], features[1].shape[0]
        self.classes = 0 if operands.probabilities is None else operands.probabilities.shape[1]

        self.dtype = float64 if plan.precision == shared.FLOAT64 else float32
        self.operand_dtype = torch.float16 if on_tensor_cores else self.dtype
        # The error of single products is estimated from the gradient, so they need one.
        self.is_rounded = (
            on_tensor_cores and with_gradient and plan.precision == shared.HALF_PRODUCTS
        )
        self.products = 3 if on_tensor_cores and not self.is_rounded else 1
        self.is_fused = (
            on_tensor_cores
            and plan.algorithm == shared.TILES
            and len(features) == 2
            and features[0].shape[1] <= 2 * FUSED_FEATURES
        )

        self.blocks = BLOCKS[self.operand_dtype]
        self.tiles = ceil_div(self.n + self.m, self.blocks.tile)
        self.height = self.tiles * self.blocks.tile
        self.row_blocks = self.height // self.blocks.rows

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.features[0].new_empty(shape, dtype=dtype or self.dtype)

    def zeros(self, *shape: int) -> Tensor:
        return self.features[0].new_zeros(shape, dtype=float64)

    def operand(self, rows: int, pitch: int) -> Tensor:
        halves = 2 if self.operand_dtype is torch.float16 else 1
        return self.empty(rows, halves, pitch, dtype=self.operand_dtype)

    def pitch_for(self, width: int) -> int:
        if self.is_fused and width > FUSED_FEATURES:
            return FUSED_FEATURES + block_for(width - FUSED_FEATURES, FUSED_FEATURES)
        return round_up(width, block_for(width, self.blocks.features))

    def prepare(self, programs: int) -> list[Layer]:
        """`programs` is how many will each have a row in the table of sums."""
        self.programs = programs
        self.totals = self.zeros(layout.SUMS.value + layout.TABLE_COLUMNS.value * programs)
        self.tally = self.zeros(self.classes, TALLY_COLUMNS.value) if self.classes else None
        self.columns, self.weights = self._allocate_weights()

        layers = [self._allocate(*each) for each in enumerate(self.problem.kernels or [NO_KERNEL])]
        for layer in layers:
            self._find_moments(layer)
            self._calibrate(layer)
            self._pack(layer)
        return layers

    def _allocate_weights(self) -> tuple[int, Tensor | None]:
        if self.classes:
            columns = round_up(self.classes, MIN_DOT_SIZE.value)
            return columns, self.operand(self.height, columns)
        if not self.problem.kernels or self.problem.pairs == shared.RING_PAIRS:
            return 0, None
        columns = 3 if self.problem.pairs == shared.DISTINCT_PAIRS else 1
        if self.operands.weights is not None:
            columns = self.operands.weights.shape[1]
        return columns, self.empty(self.height, columns)

    def _allocate(self, number: int, kernel: Kernel) -> Layer:
        inputs = self.features[2 * number : 2 * number + 2]
        width, height = inputs[0].shape[1], self.height
        pitch, over_pairs = self.pitch_for(width), self.plan.algorithm != shared.COVARIANCES
        return Layer(
            number,
            kernel,
            inputs,
            width,
            pitch,
            gcd(pitch, self.blocks.features),
            moments=self.empty(layout.MOMENTS, pitch, dtype=float64),
            centres=self.empty(shared.MAX_GROUPS, pitch, dtype=float64),
            constants=self.empty(layout.COMPONENT_TABLE.value + 3 * len(kernel.scales)),
            residuals=self.operand(height, pitch),
            given=self.empty(height, pitch) if self.problem.kernels else None,
            fields=self.empty(layout.FIELDS, height) if over_pairs else None,
            partial=self.empty(height, pitch) if over_pairs and self.with_gradient else None,
        )

    def _find_moments(self, layer: Layer) -> None:
        rows = max(self.n, self.m)
        # A program passes over all rows, so tall batches are cut into the narrowest columns.
        features = 8 if rows > self.blocks.moment_entries // 2 else layer.features
        programs = 2 * layer.pitch // features
        if self.classes:
            programs += ceil_div(self.classes, TALLY_CLASSES.value)
            programs += ceil_div(rows, TALLY_ROWS.value)
        find_moments[programs,](
            self.only_if, self.totals, *layer.inputs, layer.moments,
            self.tally, self.operands.labels, self.operands.probabilities,
            self.n, self.m, layer.width, layer.pitch, self.classes,
            self.blocks.moment_entries // features, features,
        )  # fmt: skip

    def _calibrate(self, layer: Layer) -> None:
        problem, kernel = self.problem, layer.kernel
        is_tensor = kernel.bandwidth == shared.TENSOR_BANDWIDTH
        shift_rule = SHIFT_BY_ZERO if problem.pairs == shared.ALL_PAIRS else SHIFT_UNLESS_NARROW
        table, *series = self._components(kernel)
        mmd_factor = problem.mmd_weight * prod(sum(each.weights) for each in problem.kernels)
        factors = mmd_factor if problem.kernels else 0, problem.coral_weight / (4 * layer.width**2)
        calibrate[1,](
            self.only_if, self.totals, *layer.inputs, layer.moments, layer.centres, layer.constants,
            self.tally, self.operands.bandwidths if is_tensor else None, table,
            self.n, self.m, layer.width, layer.pitch, self.classes, problem.weighting, layer.number,
            shift_rule.value,
            int(self.plan.algorithm == shared.COVARIANCES), len(kernel.scales),
            *map(to_bits, (*series, kernel.bandwidth, kernel.power, kernel.offset, *factors)),
            kernel.family, self.has_coral, layer.features, num_warps=8,
        )  # fmt: skip

    def _components(self, kernel: Kernel) -> tuple[Tensor | None, float, float]:
        """A table of scales and weights, or else the first scale and log₂ of a geometric ratio."""
        ratios = {b / a for a, b in pairwise(kernel.scales)}
        if len(ratios) <= 1 and len(set(kernel.weights)) <= 1:
            return None, (*kernel.scales, 1.0)[0], log2(max(ratios, default=1.0))
        step, total = COMPONENTS_PER_LAUNCH.value, sum(kernel.weights)
        table = self.empty(round_up(len(kernel.scales), step), 2, dtype=float64)
        padding = [0] * (len(table) - len(kernel.scales))
        scales = [to_bits(scale) for scale in kernel.scales] + padding
        weights = [to_bits(weight / total) for weight in kernel.weights] + padding
        for u in range(0, len(table), step):
            write_components[1,](table, u, *scales[u : u + step], *weights[u : u + step])
        return table, 1.0, 0.0

    def _pack(self, layer: Layer) -> None:
        operands = self.operands
        pack[self.row_blocks,](
            self.only_if, self.totals, *layer.inputs, layer.centres, layer.constants,
            layer.residuals, layer.given, layer.fields, layer.partial,
            self.weights, operands.weights, self.tally, operands.labels, operands.probabilities,
            self.n, self.m, layer.width, layer.pitch, self.height,
            self.classes, self.problem.weighting,
            self.has_coral, layer.kernel.expects_probabilities, self.is_rounded,
            self.columns, self.blocks.rows, layer.features,
        )  # fmt: skip
