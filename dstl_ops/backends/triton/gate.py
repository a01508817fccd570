"""The gate step of csrc/common/gate.h: one kernel forward, and one backward.

A program owns a tile of one sample's positions, in all channels. The convolution reaches past the
tile, so the program repeats its neighbours' work on a margin. It thus passes over its tile two or
three times, and only the first pass has to come from device memory.

Triton cannot shift a block, so between passes a few numbers per position go through a `strip` of
memory that is the program's own: [field, gate, position], with a barrier after each writing.
"""

import torch
import triton.language as tl
from torch import Tensor

from .language import block_for, ceil_div, inline, kernel, load_wide, round_up

# A strip's fields, as their first rows. The ARGMAX is the first channel that has the max.
MEAN, MAX, ARGMAX, MASK, LOGIT_GRADIENT, MEAN_GRADIENT, MAX_GRADIENT, STRIP_ROWS = map(
    tl.constexpr, range(0, 32, 4)
)
MAX_PROGRAMS, MAX_BLOCK = 1024, 128


def forward(gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    cell = cell.contiguous()
    outputs = torch.empty_like(cell), torch.empty_like(cell)
    _launch(gates, cell, weight, *outputs, None, None)
    return outputs


def backward(
    gates: Tensor, cell: Tensor, weight: Tensor, hidden_gradient: Tensor, carried: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    found = gates.new_empty(gates.shape), cell.new_empty(cell.shape)
    carried = None if carried is None else carried.contiguous()
    of_programs = _launch(
        gates, cell.contiguous(), weight, hidden_gradient.contiguous(), carried, *found
    )
    assert of_programs is not None
    return *found, of_programs.sum(0)


def _launch(gates: Tensor, cell: Tensor, weight: Tensor, *others: Tensor | None) -> Tensor | None:
    """Backward returns each program's part of the weight's gradient."""
    (batch, channels, length), taps = cell.shape, weight.shape[2]
    is_backward = others[-1] is not None
    reach = min(taps // 2, length - 1)
    # Backward needs the gradient of its neighbours' masks, and those need their own neighbours.
    margin = 2 * reach if is_backward else reach
    block = block_for(length, MAX_BLOCK)
    # A tile and its margins fill whole blocks, and the margins at most double the work.
    tile = length if length <= block else round_up(4 * margin + 1, block) - 2 * margin
    span = tile + 2 * margin
    programs = min(batch * ceil_div(length, tile), MAX_PROGRAMS)
    strips = weight.new_empty(programs, STRIP_ROWS.value, span)
    of_programs = weight.new_zeros(programs, *weight.shape) if is_backward else None
    tensors = gates.contiguous(), cell, weight.contiguous(), *others, of_programs, strips
    sizes = batch, channels, length, taps, reach, tile, margin
    # A thread takes one cell at a time. In float64 it needs twice the registers, and so takes two.
    warps = max(4, block // (16 if weight.dtype is torch.float64 else 8))
    step[programs,](*tensors, *sizes, 4, block, num_warps=warps)
    return of_programs


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponentials cancel, and a Padé approximant is good to 1e-14."""
    is_small, square, fall = tl.abs(x) < 0.2, x * x, tl.exp(-2 * tl.abs(x))
    above = tl.where(
        is_small, x * (945 + square * (105 + square)), tl.where(x < 0, fall - 1, 1 - fall)
    )
    return above / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + fall)


@inline
def pool(
    gates: tl.tensor,
    strip: tl.tensor,
    span: tl.tensor,
    p: tl.tensor,
    inside: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    depth: tl.constexpr,
) -> None:
    dtype: tl.constexpr = strip.dtype.element_ty
    gate = tl.arange(0, 4)[:, None]
    inverse_count = (1 / channels.to(tl.float64)).to(dtype)  # dividing first avoids overflow
    means = tl.full((4, depth, p.shape[1]), 0, dtype)
    peaks = means - float("inf")
    argmaxes = tl.full((4, depth, p.shape[1]), 0, tl.int32)
    for first in range(0, channels, depth):
        h = first + tl.arange(0, depth)[None, :, None]
        rows = gate[:, :, None].to(tl.int64) * channels + h
        x = load_wide(gates + rows * length + p[:, None, :], (h < channels) & inside[:, None, :])
        means += x * inverse_count
        is_argmax = (h < channels) & (x > peaks)
        peaks, argmaxes = tl.where(is_argmax, x, peaks), tl.where(is_argmax, h, argmaxes)
    peak = tl.max(peaks, 1)
    argmax = tl.min(tl.where(peaks == peak[:, None, :], argmaxes, channels), 1)
    tl.store(strip + (MEAN + gate) * span + p, tl.sum(means, 1), inside)
    tl.store(strip + (MAX + gate) * span + p, peak, inside)
    tl.store(strip + (ARGMAX + gate) * span + p, argmax, inside)


@inline
def load_shifted(
    rows: tl.tensor, p: tl.tensor, shift: tl.tensor, inside: tl.tensor, length: tl.tensor
) -> tl.tensor:
    return tl.load(rows + p + shift, inside & (p + shift >= 0) & (p + shift < length), 0.0)


@inline
def correlate(
    rows: tl.tensor,
    middle_taps: tl.tensor,
    direction: tl.constexpr,
    p: tl.tensor,
    inside: tl.tensor,
    length: tl.tensor,
    reach: tl.tensor,
) -> tl.tensor:
    total = tl.full((4, p.shape[1]), 0, rows.dtype.element_ty)
    for shift in range(-reach, reach + 1):
        tap = tl.load(middle_taps + direction * shift)
        total += tap * load_shifted(rows, p, shift, inside, length)
    return total


@inline
def load_gate(
    gates: tl.tensor,
    size: tl.tensor,
    masks: tl.tensor,
    span: tl.tensor,
    gate: tl.constexpr,
    is_real: tl.tensor,
    inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A gate, and the gate times its mask."""
    x = load_wide(gates + gate * size, is_real)
    return x, x * tl.load(masks + gate * span, inside, 0.0)


@inline
def store_gate_gradient(
    gradient: tl.tensor,
    of_masked: tl.tensor,
    site: tl.tensor,
    span: tl.tensor,
    h: tl.tensor,
    is_real: tl.tensor,
    inside: tl.tensor,
) -> None:
    is_argmax = h == tl.load(site + ARGMAX * span, inside, 0.0).to(tl.int32)
    pooled = tl.load(site + MEAN_GRADIENT * span, inside, 0.0)
    pooled += tl.where(is_argmax, tl.load(site + MAX_GRADIENT * span, inside, 0.0), 0.0)
    tl.store(gradient, of_masked * tl.load(site + MASK * span, inside, 0.0) + pooled, is_real)


# What a pass over the channels is for.
UPDATE, LOGIT_GRADIENTS, GRADIENTS = map(tl.constexpr, range(3))


@inline
def pass_channels(
    purpose: tl.constexpr,
    gates: tl.tensor,
    cell: tl.tensor,
    hidden: tl.tensor,
    next_cell: tl.tensor,
    gates_gradient: tl.tensor,
    cell_gradient: tl.tensor,
    strip: tl.tensor,
    span: tl.tensor,
    sample: tl.tensor,
    p: tl.tensor,
    inside: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    depth: tl.constexpr,
) -> None:
    size = channels.to(tl.int64) * length
    masks = strip + MASK * span + p
    sum_i = tl.full((depth, p.shape[1]), 0, strip.dtype.element_ty)
    sum_f, sum_g, sum_o = sum_i, sum_i, sum_i
    for first in range(0, channels, depth):
        h = first + tl.arange(0, depth)[:, None]
        is_real = (h < channels) & inside
        at = sample * size + h.to(tl.int64) * length + p
        gate_at = at + 3 * sample * size
        raw_i, i = load_gate(gates + gate_at, size, masks, span, 0, is_real, inside)
        raw_f, f = load_gate(gates + gate_at, size, masks, span, 1, is_real, inside)
        raw_g, g = load_gate(gates + gate_at, size, masks, span, 2, is_real, inside)
        raw_o, o = load_gate(gates + gate_at, size, masks, span, 3, is_real, inside)
        previous = load_wide(cell + at, is_real)
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        updated = f * previous + i * g
        squashed = tanh(updated)
        if purpose == UPDATE:
            tl.store(hidden + at, o * squashed, is_real)
            tl.store(next_cell + at, updated, is_real)
        else:
            upstream = load_wide(hidden + at, is_real)
            total = upstream * o * (1 - squashed * squashed)
            if next_cell is not None:
                total += load_wide(next_cell + at, is_real)
            of_i, of_f = total * (g * i * (1 - i)), total * (previous * f * (1 - f))
            of_g, of_o = total * (i * (1 - g * g)), upstream * (squashed * o * (1 - o))
            if purpose == LOGIT_GRADIENTS:
                sum_i, sum_f = sum_i + of_i * raw_i, sum_f + of_f * raw_f
                sum_g, sum_o = sum_g + of_g * raw_g, sum_o + of_o * raw_o
            else:
                tl.store(cell_gradient + at, total * f, is_real)
                out, site = gates_gradient + gate_at, strip + p
                store_gate_gradient(out, of_i, site, span, h, is_real, inside)
                store_gate_gradient(out + size, of_f, site + span, span, h, is_real, inside)
                store_gate_gradient(out + 2 * size, of_g, site + 2 * span, span, h, is_real, inside)
                store_gate_gradient(out + 3 * size, of_o, site + 3 * span, span, h, is_real, inside)

    if purpose == LOGIT_GRADIENTS:
        gate = tl.arange(0, 4)[:, None]
        of_first = tl.where(gate == 0, tl.sum(sum_i, 0)[None, :], tl.sum(sum_f, 0)[None, :])
        of_last = tl.where(gate == 2, tl.sum(sum_g, 0)[None, :], tl.sum(sum_o, 0)[None, :])
        mask = tl.load(masks + gate * span, inside, 0.0)
        of_logit = tl.where(gate < 2, of_first, of_last) * (mask * (1 - mask))
        tl.store(strip + (LOGIT_GRADIENT + gate) * span + p, of_logit, inside)


@kernel
def step(
    gates: tl.tensor,
    cell: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    next_cell: tl.tensor,
    gates_gradient: tl.tensor,
    cell_gradient: tl.tensor,
    weight_gradients: tl.tensor,
    strips: tl.tensor,
    batch: tl.int64,
    channels: tl.int32,
    length: tl.int64,
    taps: tl.int32,
    reach: tl.int32,
    tile: tl.int32,
    margin: tl.int32,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Forward writes `hidden` and `next_cell`. In backward they hold their gradients."""
    program, span = tl.program_id(0).to(tl.int64), tile + 2 * margin
    gate, offsets = tl.arange(0, 4)[:, None], tl.arange(0, block)[None, :]
    mean_taps = 2 * gate * taps + taps // 2
    max_taps = mean_taps + taps
    tiles = (length + tile - 1) // tile
    for item in range(program, batch * tiles, tl.num_programs(0)):
        sample, begin = item // tiles, item % tiles * tile
        end = tl.minimum(begin + tile, length)
        strip = strips + program * STRIP_ROWS * span + margin - begin  # indexed by position
        rows = strip + gate * span

        stop = tl.minimum(end + margin, length)
        for first in range(tl.maximum(begin - margin, 0), stop, block):
            own_gates = gates + sample * 4 * channels * length
            pool(
                own_gates,
                strip,
                span,
                first + offsets,
                first + offsets < stop,
                channels,
                length,
                depth,
            )
        tl.debug_barrier()

        stop = tl.minimum(end + margin - reach, length)
        for first in range(tl.maximum(begin - margin + reach, 0), stop, block):
            p = first + offsets
            inside = p < stop
            logit = correlate(rows + MEAN * span, weight + mean_taps, 1, p, inside, length, reach)
            logit += correlate(rows + MAX * span, weight + max_taps, 1, p, inside, length, reach)
            tl.store(rows + MASK * span + p, sigmoid(logit), inside)
            tl.debug_barrier()
            pass_channels(
                UPDATE if gates_gradient is None else LOGIT_GRADIENTS,
                gates, cell, hidden, next_cell, gates_gradient, cell_gradient,
                strip, span, sample, p, inside, channels, length, depth,
            )  # fmt: skip
        tl.debug_barrier()

        if gates_gradient is not None:
            sums = weight_gradients + program * 8 * taps
            of_logits = rows + LOGIT_GRADIENT * span
            for first in range(begin, end, block):
                p = first + offsets
                inside = p < end
                of_logit = tl.load(of_logits + p, inside, 0.0)
                for shift in range(-reach, reach + 1):
                    means = load_shifted(rows + MEAN * span, p, shift, inside, length)
                    peaks = load_shifted(rows + MAX * span, p, shift, inside, length)
                    add_to_taps(sums + mean_taps + shift, of_logit * means)
                    add_to_taps(sums + max_taps + shift, of_logit * peaks)
                of_mean = correlate(of_logits, weight + mean_taps, -1, p, inside, length, reach)
                of_max = correlate(of_logits, weight + max_taps, -1, p, inside, length, reach)
                tl.store(
                    rows + MEAN_GRADIENT * span + p, of_mean / channels.to(of_mean.dtype), inside
                )
                tl.store(rows + MAX_GRADIENT * span + p, of_max, inside)
                tl.debug_barrier()
                pass_channels(
                    GRADIENTS,
                    gates, cell, hidden, next_cell, gates_gradient, cell_gradient,
                    strip, span, sample, p, inside, channels, length, depth,
                )  # fmt: skip
            tl.debug_barrier()


@inline
def add_to_taps(taps: tl.tensor, products: tl.tensor) -> None:
    total = tl.load(taps) + tl.sum(products, 1)[:, None]
    tl.debug_barrier()  # many threads hold each sum, and all must have read it before one writes
    tl.store(taps, total)
