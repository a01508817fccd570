"""The launches of an MMD over all pairs, and the kernel that turns its sums into results.

The host never reads device memory: whatever depends on the data is found by one kernel and left for
the next. Sums have a fixed order and use no atomics, so results repeat bit for bit.
"""

import math

import torch
import triton.language as tl
from torch import Tensor, float64

from ... import constants as shared
from ...interface import Features, Operands, Plan, Problem
from ...reference.losses import is_a_norm
from ...torch_compat import concatenate
from ..language import (
    block_range,
    from_bits,
    inline,
    kernel,
    round_up,
    row_at,
    rows_of,
    stacked_rows,
    sum_array,
    to_bits,
)
from . import classes, prepare
from .pairs import pair_forward, pair_gradient
from .prepare import CONSTANTS, INVERSE_BANDWIDTH, KERNEL_UNIT, SCALE, SCATTER, TILE

PANEL_ROWS, SLAB, FINISHED_ROWS = 4096, 32, 8


@inline
def about_mean(
    x: tl.tensor, means: tl.tensor, scale: tl.tensor, k: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """z for these rows of x. The packed z will not do, since its centre was rounded."""
    offsets = tl.load(x + k, is_real).to(tl.float64) - tl.load(means + k, is_real) * scale
    return tl.where(is_real, offsets, 0.0)


@kernel
def measure_radial_part(
    gradient: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    constants: tl.tensor,
    radial_parts: tl.tensor,
    pitch: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Some rows' part of Σ g · z, for a live bandwidth: see csrc/common/calibration.h."""
    position, scale = block_range(tl.program_id(0), rows), tl.load(constants + SCALE)
    sums = tl.full((rows, block), 0, tl.float64)
    for first in range(0, width, block):
        k = first + tl.arange(0, block)[None, :] + 0 * position[:, None]
        is_real = (position[:, None] < count) & (k < width)
        z = about_mean(rows_of(x, position, pitch), means, scale, k, is_real)
        sums += tl.load(rows_of(gradient, position, pitch) + k, is_real, 0.0) * z
    tl.store(radial_parts + tl.program_id(0), tl.sum(sums))


@kernel
def finish(
    sums: tl.tensor,
    counted: tl.tensor,
    constants: tl.tensor,
    gradient: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    radial_parts: tl.tensor,
    loss: tl.tensor,
    of_source: tl.tensor,
    of_target: tl.tensor,
    pitch: tl.tensor,
    tiles: tl.int32,
    parts: tl.int32,
    divisor: tl.int32,
    n: tl.int32,
    count: tl.int32,
    width: tl.int32,
    factor_bits: tl.int64,
    floor_bits: tl.int64,
    layer: tl.int32,
    layers: tl.int32,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The first program writes the loss. Each writes some rows of a layer's gradient, if any.

    A `divisor` of 0 stands for the sum of `counted`. A NaN there spoils the results either way.
    """
    unit, scatter = from_bits(factor_bits), tl.full((), 0, tl.float64)
    for each in range(layers):
        unit *= tl.load(constants + each * CONSTANTS + KERNEL_UNIT)
        scatter += tl.load(constants + each * CONSTANTS + SCATTER)
    total = sum_array(counted, parts)
    # If all rows are equal, the results are exactly 0.
    unit *= (scatter > 0) / (tl.where(divisor > 0, divisor, tl.maximum(total, 1)) + 0 * total)
    if tl.program_id(0) == 0:
        value, floor = sum_array(sums, tiles), from_bits(floor_bits)
        tl.store(loss, unit * tl.where(value < floor, floor, value))  # which keeps a NaN
    if gradient is not None:
        own = constants + layer * CONSTANTS
        unit *= -4 * tl.load(own + SCALE) * tl.minimum(tl.load(own + INVERSE_BANDWIDTH), 1e200)
        position = block_range(tl.program_id(0), rows)
        out = stacked_rows(of_source, of_target, row_at(position, n, count), n, width)
        if radial_parts is not None:
            scatter = tl.load(own + SCATTER)
            along_z = sum_array(radial_parts, tl.num_programs(0))
            radial_factor = tl.where(scatter > 0, along_z / scatter, 0.0)
        for first in range(0, width, block):
            k = first + tl.arange(0, block)[None, :] + 0 * position[:, None]
            is_real = (position[:, None] < count) & (k < width)
            found = tl.load(rows_of(gradient, position, pitch) + k, is_real).to(tl.float64)
            if radial_parts is not None:
                z = about_mean(rows_of(x, position, pitch), means, tl.load(own + SCALE), k, is_real)
                found -= radial_factor * z
            tl.store(out + k, found * unit, is_real)


def mmd(
    problem: Problem, plan: Plan, features: Features, operands: Operands, results: list[Tensor]
) -> None:
    (loss, *outputs), specs = results, problem.kernels
    domains = list(zip(features[::2], features[1::2], strict=True))
    n, count = len(features[0]), len(features[0]) + len(features[1])
    constants = loss.new_empty(len(specs), CONSTANTS.value, dtype=float64)
    given = [None] * len(specs) if operands.bandwidths is None else operands.bandwidths.split(1)
    layers = [
        prepare.prepare_layer(*domains[i], spec, given[i], constants[i], for_loss=True)
        for i, spec in enumerate(specs)
    ]
    weights, counted, divisor = _weights(problem, domains, operands, loss.dtype)

    height = len(layers[0].x)
    spans = -(-height * math.isqrt(4 * len(layers)) // (2 * PANEL_ROWS))
    edge = round_up(-(-height // spans), TILE)
    corners = [(top, left) for top in range(0, height, edge) for left in range(0, height, edge)]
    panel = loss.new_empty(len(layers) + 2 * (len(layers) > 1), edge, edge)
    exact_tiles = loss.new_empty(len(layers), round_up((edge // TILE) ** 2, 16), dtype=torch.bool)
    sums = loss.new_zeros((edge // TILE) ** 2, dtype=float64)
    gradients = [torch.zeros_like(layer.x) if outputs else None for layer in layers]
    pitches = [layer.x.shape[1] for layer in layers]
    columns = 0 if weights is None else weights.shape[1]
    for top, left in corners[plan.rank :: plan.ranks]:
        down, across = (min(edge, height - first) // TILE for first in (top, left))
        for i, spec in enumerate(specs):
            pair_forward[across, down](
                *layers[i][:5], weights, panel, exact_tiles[i], sums, pitches[i], edge,
                len(spec.scales), n, count, columns, top, left, i, len(layers), spec.family,
                problem.pairs == shared.DISTINCT_PAIRS, TILE, SLAB,
            )  # fmt: skip
        for i, layer in enumerate(layers if outputs else ()):
            pair_gradient[pitches[i] // TILE, down](
                layer.x, layer.z, layer.constants, panel[i], exact_tiles[i], gradients[i],
                pitches[i], edge, top, left, across, specs[i].family != shared.POLYNOMIAL, TILE,
                num_stages=2 if loss.dtype is float64 else 3,  # what shared memory holds
            )  # fmt: skip

    factor = problem.mmd_weight * math.prod(sum(spec.weights) for spec in specs)
    floor = 0.0 if is_a_norm(problem) and plan.ranks == 1 else -math.inf
    for i in range(len(layers) if outputs else 1):
        own, width = outputs[2 * i : 2 * i + 2], domains[i][0].shape[1]
        programs, radial_parts = height // FINISHED_ROWS if outputs else 1, None
        if outputs and specs[i].live:
            radial_parts = sums.new_empty(programs)
            measure_radial_part[programs,](
                gradients[i], layers[i].x, layers[i].means, constants[i], radial_parts, pitches[i],
                count, width, FINISHED_ROWS, 4 * TILE,
            )  # fmt: skip
        finish[programs,](
            sums, sums if counted is None else counted, constants, gradients[i], layers[i].x,
            layers[i].means, radial_parts, loss, *(own or (None, None)), pitches[i], len(sums),
            0 if counted is None else len(counted), divisor, n, count, width, to_bits(factor),
            to_bits(floor), i, len(layers), FINISHED_ROWS, 4 * TILE,
        )  # fmt: skip


def _weights(
    problem: Problem, domains: list[tuple[Tensor, Tensor]], operands: Operands, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None, int]:
    """W unless rows are weighted by domain, and the `counted` and `divisor` that `finish` takes."""
    labels, probabilities = operands[:2]
    if labels is not None and probabilities is not None:
        divisor = 0 if problem.weighting == shared.BY_PREDICTED_CLASS else probabilities.shape[1]
        return *classes.class_weights(labels, probabilities, problem.weighting, dtype), divisor
    counted = None
    for pair, spec in zip(domains, problem.kernels, strict=True):
        if spec.expects_probabilities:
            least = classes.find_likeliest(concatenate(pair)).amin(0, keepdim=True)
            counted = torch.where(least == classes.INVALID.value, math.nan, 0.0).double()
    return operands.weights, counted, 1
