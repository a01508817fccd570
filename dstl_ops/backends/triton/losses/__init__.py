"""The launches of a loss, and the memory that they need.

The host never reads any of that memory: whatever depends on the data is found by one kernel and
left for the next. One layer in one panel takes four kernels: moments, pack, forward and gradient.
"""

from itertools import pairwise
from math import isqrt, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, float64

from ...constants import ALL_PAIRS, COVARIANCES, DIFFERENCES, FLOAT64, GAUSSIAN
from ...interface import Features, Kernel, Operands, Plan, Problem
from ..language import HAS_FLOAT64_DOT, SLAB, block_for, ceil_div, round_up, to_bits
from .bandwidth import MAX_PROGRAMS, radial_part
from .calibration import CANCELLED, COMPONENTS, SUMS, finish_loss
from .covariance import ADDED_ENTRIES, RUN, add_partials, covariance_gradient, sum_covariances
from .differences import sum_ring
from .moments import moments_and_classes
from .pack import ROW_CONSTANTS, pack
from .pairs import pair_forward, pair_gradient
from .weights import TALLY_CLASSES, TALLY_ROWS

TILE = 64
PANEL_ROWS = 3072  # of one layer. Several layers share this area
NO_KERNEL = Kernel(GAUSSIAN, (), (), 0.0, False)  # that of CORAL alone


class Components(NamedTuple):
    """A kernel's scales and weights. Without a table they are geometric, and equally weighted."""

    table: Tensor | None  # [scale, weight], the weights summing to 1
    first_scale: float
    ratio: float

    @staticmethod
    def of(kernel: Kernel, like: Tensor) -> "Components":
        first, ratios = (*kernel.scales, 1.0)[0], {b / a for a, b in pairwise(kernel.scales)}
        if len(ratios) <= 1 and len(set(kernel.weights)) <= 1:
            return Components(None, first, max(ratios, default=1.0))
        # It is filled in one by one, since a copy from the host would sync and cannot be captured.
        table = like.new_empty(len(kernel.scales), 2, dtype=float64)
        for row, scale, weight in zip(table, kernel.scales, kernel.weights, strict=True):
            row[0].fill_(scale)
            row[1].fill_(weight / sum(kernel.weights))
        return Components(table, first, 1.0)


class FeaturePair(NamedTuple):
    inputs: Features
    gradients: list[Tensor] | list[None]
    width: int
    kernel: Kernel
    means: Tensor
    moments: Tensor


class Packed(NamedTuple):
    layer: FeaturePair
    constants: Tensor
    z: Tensor
    given: Tensor | None
    row_constants: Tensor
    pitch: int
    features: int  # in a program's block


class Pass:
    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        self.problem, self.plan, self.value = problem, plan, results[0]
        self.with_gradient, self.is_signed = len(results) > 1, int(problem.pairs != ALL_PAIRS)
        self.only_if = plan.cancelled if plan.is_retry else None
        self.dtype = float64 if plan.precision == FLOAT64 else float32
        self.n, self.m = features[0].shape[0], features[1].shape[0]
        # In float64 the registers hold a smaller tile.
        self.tile = TILE if self.dtype is float32 else TILE // 2 if HAS_FLOAT64_DOT else SLAB.value
        self.tiles = ceil_div(self.n + self.m, self.tile)
        classes = () if operands.labels is None else operands[:2]
        self.class_count = classes[1].shape[1] if classes else 0
        self.classes: tuple[Tensor | None, ...] = (None, None, None)
        if classes:
            self.classes = self.value.new_zeros(1 + 3 * self.class_count, dtype=float64), *classes
        self.layers = [
            self._find_moments(features[2 * i : 2 * i + 2], results[2 * i + 1 : 2 * i + 3], kernel)
            for i, kernel in enumerate(problem.kernels or [NO_KERNEL])
        ]

    def launch(self) -> None:
        algorithms = {DIFFERENCES: self._sum_ring, COVARIANCES: self._sum_covariances}
        for packed in algorithms.get(self.plan.algorithm, self._sum_pairs)():
            if self.with_gradient and packed.layer.kernel.live:
                self._remove_radial_part(packed)
        if self.plan.cancelled is not None and not self.plan.is_retry:
            self.plan.cancelled.copy_(self.totals[CANCELLED.value])

    def _find_moments(
        self, inputs: Features, gradients: list[Tensor], kernel: Kernel
    ) -> FeaturePair:
        width, rows = inputs[0].shape[1], max(self.n, self.m)
        # A program passes over all rows, so tall batches are cut into the narrowest columns.
        features = 8 if rows > 512 else 64
        programs = ceil_div(width, features)
        found = self._empty(2, width, dtype=float64), self._empty(programs, 3, dtype=float64)
        if self.class_count:
            programs += ceil_div(self.class_count, TALLY_CLASSES.value)
            programs += ceil_div(rows, TALLY_ROWS.value)
        sizes = self.n, self.m, width, self.class_count, 2048 // features, features
        moments_and_classes[programs,](self.only_if, *inputs, *found, *self.classes, *sizes)
        return FeaturePair(inputs, gradients or [None, None], width, kernel, *found)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.value.new_empty(shape, dtype=dtype or self.dtype)

    def _blocks(self, packed: Packed) -> dict[str, Any]:
        return {"tile": self.tile, "features": packed.features, "num_warps": 8}

    def _shape(self, packed: Packed) -> tuple[int, ...]:
        return self.n, self.m, packed.layer.width, packed.pitch

    def _start_totals(self, sums: int) -> None:
        self.sums = sums
        self.totals = self.value.new_zeros(SUMS.value + 3 * sums, dtype=float64)
        self.state = self.only_if, self.totals

    def _finish_loss(self) -> None:
        finish_loss[1,](*self.state, self.value, self.sums, self.is_signed)

    def _pack(self, layer: FeaturePair, weights: Tensor | None = None) -> Packed:
        problem, kernel, rows = self.problem, layer.kernel, self.tiles * self.tile
        features = block_for(layer.width, self.tile)
        pitch = round_up(layer.width, features)
        constants = self._empty(COMPONENTS.value + 3 * len(kernel.weights))
        z, given = self._empty(rows, pitch), self._empty(rows, pitch) if problem.kernels else None
        row_constants = self._empty(rows, ROW_CONSTANTS.value)
        packed = Packed(layer, constants, z, given, row_constants, pitch, features)

        mmd_factor = problem.mmd_weight * prod(sum(each.weights) for each in problem.kernels)
        coral_factor = problem.coral_weight / (4 * layer.width**2)
        table, *series = Components.of(kernel, self.value)
        factors = *series, kernel.bandwidth, mmd_factor, coral_factor
        inputs = *layer.inputs, layer.means, layer.moments, *self.classes, table
        outputs = z, given, row_constants, weights, constants
        counts = (
            self.class_count,
            len(layer.moments),
            problem.weighting,
            problem.pairs,
            len(kernel.weights),
        )
        sizes = *self._shape(packed), *counts, *map(to_bits, factors)
        pack[self.tiles,](*self.state, *inputs, *outputs, *sizes, **self._blocks(packed))
        return packed

    def _sum_ring(self) -> list[Packed]:
        (layer,) = self.layers
        self._start_totals(self.tiles)
        packed = self._pack(layer)
        tensors = self.totals, packed.constants, packed.given, *layer.gradients
        sizes = self.n, layer.width, packed.pitch, len(layer.kernel.weights)
        sum_ring[self.tiles,](*tensors, *sizes, **self._blocks(packed))
        self._finish_loss()
        return [packed]

    def _sum_covariances(self) -> list[Packed]:
        (layer,), n, m = self.layers, self.n, self.m
        pitch = round_up(layer.width, block_for(layer.width, self.tile))
        self._start_totals(ceil_div(pitch * pitch, ADDED_ENTRIES.value))
        packed = self._pack(layer)
        edge = pitch // packed.features
        # Enough splits of the rows to fill a GPU, and few enough to add up quickly.
        count = min(ceil_div(max(n, m), RUN.value), ceil_div(512, edge * (edge + 1)), 64)
        partials, matrix = (
            self._empty(count, pitch, pitch, dtype=float64),
            self._empty(pitch, pitch),
        )
        sum_covariances[edge, edge, count](
            self.only_if, packed.z, partials, n, m, pitch, packed.features, num_warps=8
        )
        add_partials[self.sums,](*self.state, partials, matrix, count, pitch)
        self._finish_loss()
        if self.with_gradient:
            tensors = packed.constants, packed.z, packed.row_constants, matrix, *layer.gradients
            covariance_gradient[self.tiles, edge](
                *self.state, *tensors, *self._shape(packed), **self._blocks(packed)
            )
        return [packed]

    def _sum_pairs(self) -> list[Packed]:
        tile, count = self.tile, len(self.layers)
        edge = ceil_div(self.tiles, ceil_div(self.tiles * tile, isqrt(PANEL_ROWS**2 // count)))
        self._start_totals(edge * edge)
        weight_pitch = round_up(self.class_count or 1, SLAB.value)
        weights = close = has_close = None
        if self.problem.kernels:
            weights = self._empty(self.tiles * tile, weight_pitch)
            # Flags in a narrower dtype would reach tl.dot, which then fails to compile in float64.
            close = self._empty(count, edge, edge, tile, tile)
            has_close = self._empty(count, edge, edge)
        slopes = self._empty(count + (count > 1), edge, edge, tile, tile)
        layers = [self._pack(layer, weights) for layer in self.layers]

        def forward(index: int, packed: Packed) -> None:
            tensors = packed.constants, packed.z, packed.given, packed.row_constants, weights
            sizes = packed.layer.width, packed.pitch, weight_pitch, len(packed.layer.kernel.weights)
            panel = index, count, top, left, edge, self.problem.coral_weight != 0
            pair_forward[across, down](
                *self.state,
                *tensors,
                slopes,
                close,
                has_close,
                *sizes,
                *panel,
                **self._blocks(packed),
            )

        def gradient(index: int, packed: Packed) -> None:
            tensors = packed.constants, packed.z, packed.given, slopes, close, has_close
            is_last = int(top + edge >= self.tiles and index == count - 1)
            panel = index, top, left, down, across, edge, self.is_signed, is_last
            pair_gradient[packed.pitch // packed.features, down + (across if left > top else 0)](
                *self.state,
                *tensors,
                *packed.layer.gradients,
                self.value,
                *self._shape(packed),
                *panel,
                **self._blocks(packed),
            )

        for top in range(0, self.tiles, edge):
            for left in range(top, self.tiles, edge):
                down, across = min(edge, self.tiles - top), min(edge, self.tiles - left)
                for launch in (forward, gradient) if self.with_gradient else (forward,):
                    for index, packed in enumerate(layers):
                        launch(index, packed)
        if not self.with_gradient:
            self._finish_loss()
        return layers

    def _remove_radial_part(self, packed: Packed) -> None:
        programs = min(self.tiles, MAX_PROGRAMS.value)
        dots = self._empty(programs, dtype=float64)
        tensors = packed.constants, packed.z, dots, *packed.layer.gradients
        for removes in (False, True):
            radial_part[programs,](
                *self.state, *tensors, *self._shape(packed), removes, **self._blocks(packed)
            )
