"""From a layer's features to the operands of its products, in two launches.

The kernels work on z = scale · (x − mean), whose rows have a norm near 1. That keeps them inside
float32's range whatever the input. The real magnitudes stay in a few float64 constants.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor, float64

from ... import constants as shared
from ...interface import Kernel, accumulation_dtype
from ..language import (
    block_range,
    ceil_div,
    from_bits,
    inline,
    kernel,
    load_wide,
    round_up,
    row_at,
    rows_of,
    stacked_rows,
    sum_array,
    to_bits,
)
from .families import ENERGY, POLYNOMIAL, component_table
from .products import split, unit_for

TILE = 64  # pairs are taken in squares of this edge, and rows and features are padded to it
BAND, BAND_ROWS, PACKED_ROWS = 8, 256, 8  # a program's features and rows

# A layer's constants. KERNEL_UNIT is NaN if the layer's input allows no result.
SCALE, SCATTER, INVERSE_BANDWIDTH, MEAN_DISTANCE, OPERAND_UNIT, KERNEL_UNIT, CONSTANTS = map(
    tl.constexpr, (0, 1, 2, 3, 4, 5, 8)
)
CLOSE_FRACTION = tl.constexpr(shared.CLOSE_FRACTION)
WIDE_KERNEL_RATIO = tl.constexpr(shared.WIDE_KERNEL_RATIO)
NARROW_KERNEL_RATIO = tl.constexpr(shared.NARROW_KERNEL_RATIO)
NARROW_CLOSE_FRACTION = tl.constexpr(shared.NARROW_CLOSE_FRACTION)


class Layer(NamedTuple):
    """Its rows are in the order of `row_at`."""

    x: Tensor  # times the scale, which rounds nothing, so that their differences are exact
    z: Tensor  # as `load_split` reads it, in multiples of OPERAND_UNIT
    facts: Tensor  # each row's squared norm, and the distance below which its pairs are close
    constants: Tensor
    table: Tensor
    means: Tensor


@kernel
def find_moments(
    source: tl.tensor,
    target: tl.tensor,
    means: tl.tensor,
    scatters: tl.tensor,
    n: tl.int32,
    count: tl.int32,
    width: tl.int32,
    family: tl.constexpr,
    band: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """A program owns a band of features. It sums their offsets from the first row, in float64."""
    k = block_range(tl.program_id(0), band)[None, :]
    origin = load_wide(source + k, k < width).to(tl.float64)
    sums = tl.full((rows, band), 0, tl.float64)
    squares = sums
    for first in range(0, count, rows):
        i = first + tl.arange(0, rows)
        is_real = (i[:, None] < count) & (k < width)
        offset = tl.where(
            is_real, load_wide(stacked_rows(source, target, i, n, width) + k, is_real) - origin, 0.0
        )
        sums, squares = sums + offset, squares + offset * offset
    shift = tl.sum(sums, 0)[None, :] / count
    mean, scatter = origin + shift, tl.sum(squares, 0)[None, :] - count * shift * shift
    if family == POLYNOMIAL:  # which is not radial, so its rows are not centred
        mean, scatter = 0 * mean, scatter + count * mean * mean
    tl.store(means + k, mean, k < width)
    tl.store(scatters + tl.program_id(0), tl.sum(scatter))


@inline
def calibrate(
    constants: tl.tensor,
    scatter: tl.tensor,
    given: tl.tensor,
    count: tl.tensor,
    dtype: tl.constexpr,
    family: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the scale, and in units of z the scatter, the bandwidth and the operands' unit."""
    is_usable = (scatter < float("inf")) & (given >= 0) & (given < float("inf"))
    exponent = ((scatter / count).to(tl.int64, bitcast=True) >> 52 & 0x7FF) - 1023
    most: tl.constexpr = 500 if dtype == tl.float64 else 120
    halved = tl.where(
        is_usable & (scatter > 0), tl.minimum(tl.maximum(exponent >> 1, -most), most), 0
    )
    scale = (1023 - halved << 52).to(tl.float64, bitcast=True)
    scatter *= scale * scale
    mean_distance = 2 * scatter / (count - 1)
    bandwidth = tl.where(given > 0, given * scale * scale, mean_distance)
    # No row is farther from the mean than the root of the scatter.
    unit = unit_for(tl.sqrt(tl.maximum(scatter, 1.0)).to(dtype))
    if tl.program_id(0) == 0:
        # −√D has no bandwidth. It is taken as √b · −√(D / b), which keeps it in range.
        kernel_unit = tl.sqrt(bandwidth) / scale if family == ENERGY else 1.0
        tl.store(constants + SCALE, scale)
        tl.store(constants + SCATTER, scatter)
        tl.store(constants + INVERSE_BANDWIDTH, tl.where(scatter > 0, 1 / bandwidth, 0.0))
        tl.store(constants + MEAN_DISTANCE, 0.0 if family == POLYNOMIAL else mean_distance)
        tl.store(constants + OPERAND_UNIT, unit)
        tl.store(constants + KERNEL_UNIT, tl.where(is_usable, kernel_unit, float("nan")))
    return scale.to(dtype), scatter, bandwidth, unit


@kernel
def pack_rows(
    source: tl.tensor,
    target: tl.tensor,
    means: tl.tensor,
    scatters: tl.tensor,
    bandwidth_tensor: tl.tensor,
    x: tl.tensor,
    z: tl.tensor,
    facts: tl.tensor,
    constants: tl.tensor,
    pitch: tl.tensor,
    n: tl.int32,
    interleaved: tl.int32,
    count: tl.int32,
    width: tl.int32,
    bands: tl.int32,
    bandwidth_bits: tl.int64,
    least_scale_bits: tl.int64,
    close_fraction_bits: tl.int64,
    family: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program owns some rows. Each finds the constants for itself, which saves a launch."""
    dtype: tl.constexpr = x.dtype.element_ty
    given = from_bits(bandwidth_bits) if bandwidth_tensor is None else tl.load(bandwidth_tensor)
    scale, scatter, bandwidth, unit = calibrate(
        constants, sum_array(scatters, bands), given, count, dtype, family
    )
    position = block_range(tl.program_id(0), rows)
    own = stacked_rows(source, target, row_at(position, interleaved, count), n, width)
    squares = tl.full((rows, block), 0, dtype)
    for first in range(0, pitch, block):
        k = first + tl.arange(0, block)[None, :]
        is_real = (position[:, None] < count) & (k < width)
        values = load_wide(own + k, is_real).to(dtype)
        # Any point serves as the centre, so the rounding of the mean does no harm.
        centred = tl.where(is_real, values - tl.load(means + k, k < width).to(dtype), 0.0) * scale
        high, low = split(centred * (1 / unit))
        squares += centred * centred
        tl.store(rows_of(x, position, pitch) + k, values * scale, k < pitch)
        tl.store(rows_of(z, position, 2 * pitch) + k, high, k < pitch)
        if dtype != tl.float64:
            tl.store(rows_of(z, position, 2 * pitch) + pitch + k, low, k < pitch)

    norm = tl.sum(squares, 1)
    # A row that is too small for float16 has the error of a larger one.
    norms = 2 * (norm if dtype == tl.float64 else tl.maximum(norm, unit * unit * pitch / 64))
    # CloseRule of csrc/common/close.h, less its exemptions for pairs that need no digits.
    ratio = norms / (bandwidth * from_bits(least_scale_bits))
    usual = tl.where(ratio > WIDE_KERNEL_RATIO, CLOSE_FRACTION, from_bits(close_fraction_bits))
    limit = norms * tl.where(ratio > NARROW_KERNEL_RATIO, NARROW_CLOSE_FRACTION, usual)
    # The padding lies so far from all rows that none of its pairs is close.
    tl.store(facts + 2 * position, tl.where(position < count, norm, 8 * scatter))
    tl.store(
        facts + 2 * position + 1, tl.where(position < tl.where(scatter > 0, count, 0), limit, -1.0)
    )


def prepare_layer(
    source: Tensor,
    target: Tensor,
    spec: Kernel,
    bandwidth: Tensor | None,
    constants: Tensor,
    for_loss: bool,
) -> Layer:
    """Rows for a loss are interleaved. `bandwidth` is read if the kernel asks for a tensor."""
    (n, width), count = source.shape, len(source) + len(target)
    dtype = accumulation_dtype(source.dtype)
    means = source.new_empty(width, dtype=float64)
    scatters = means.new_empty(ceil_div(width, BAND))
    find_moments[len(scatters),](
        source, target, means, scatters, n, count, width, spec.family, BAND, BAND_ROWS, num_warps=8
    )

    height, pitch = round_up(count, TILE), round_up(width, TILE)
    layer = Layer(
        source.new_empty(height, pitch, dtype=dtype),
        source.new_empty(height, 2 * pitch, dtype=float64 if dtype is float64 else torch.float16),
        source.new_empty(height, 2, dtype=dtype),
        constants,
        component_table(spec, source.device),
        means,
    )
    scales = [x for x, weight in zip(spec.scales, spec.weights, strict=True) if weight > 0]
    least_scale = math.inf if spec.family == shared.ENERGY else min(scales)
    # Block sums keep each scale apart, however narrow, so they need near pairs' distances right.
    is_smooth = for_loss and spec.family in (shared.GAUSSIAN, shared.RATIONAL_QUADRATIC)
    close_fraction = shared.SMOOTH_CLOSE_FRACTION if is_smooth else shared.CLOSE_FRACTION
    given = bandwidth if spec.bandwidth == shared.TENSOR_BANDWIDTH else None
    pack_rows[height // PACKED_ROWS,](
        source, target, means, scatters, given, *layer[:4], pitch, n, n * for_loss, count, width,
        len(scatters), *map(to_bits, (spec.bandwidth, least_scale, close_fraction)),
        spec.family, PACKED_ROWS, 4 * TILE,
    )  # fmt: skip
    return layer
