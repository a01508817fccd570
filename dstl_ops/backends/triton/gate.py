"""The gate step of csrc/common/convlstm/gate.h.

The positions of all samples are numbered through. A thread owns one of them, and goes down its
channels. The attention's convolution reads what neighbouring positions have found, so each pass
over the channels is a launch of its own, and leaves a few numbers per position in `sites`.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from .language import block_range, ceil_div, inline, kernel, load_wide

BLOCK = 128
# `sites` is [field, gate, position]. These are its fields' first rows. The ARGMAX is the first
# channel that has the max.
MEAN, MAX, ARGMAX, LOGIT_GRADIENT, SITE_ROWS = map(tl.constexpr, range(0, 20, 4))
# What a pass over the channels is for.
UPDATE, LOGIT_GRADIENTS, GRADIENTS = map(tl.constexpr, range(3))


def forward(gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    outputs = cell.new_empty(cell.shape), cell.new_empty(cell.shape)
    _launch([UPDATE], gates, cell, weight, *outputs, None, None, None)
    return outputs


def backward(
    gates: Tensor, cell: Tensor, weight: Tensor, hidden_gradient: Tensor, carried: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    found = gates.new_empty(gates.shape), cell.new_empty(cell.shape)
    of_programs = weight.new_empty(ceil_div(len(cell) * cell.shape[2], BLOCK), *weight.shape)
    purposes = [LOGIT_GRADIENTS, GRADIENTS]
    _launch(purposes, gates, cell, weight, hidden_gradient, carried, *found, of_programs)
    return *found, of_programs.sum(0)


def _launch(purposes: list[tl.constexpr], *given: Tensor | None) -> None:
    tensors: list[Any] = [x if x is None else x.contiguous() for x in given]
    gates, cell, weight = tensors[:3]
    batch, channels, length = cell.shape
    sizes, programs = (batch * length, channels, length), ceil_div(batch * length, BLOCK)
    sites = weight.new_empty(SITE_ROWS.value, batch * length)
    pool[programs, 4](gates, sites, *sizes, BLOCK)
    for purpose in purposes:
        step[programs,](*tensors, sites, *sizes, weight.shape[2], purpose.value, BLOCK)


@kernel
def pool(
    gates: tl.tensor,
    sites: tl.tensor,
    count: tl.int64,
    channels: tl.int32,
    length: tl.int64,
    block: tl.constexpr,
) -> None:
    """The mean and the max over the channels of one gate."""
    p, gate = block_range(tl.program_id(0).to(tl.int64), block), tl.program_id(1)
    gates += (p // length * 4 + gate) * channels * length + p % length
    mean = tl.full((block,), 0, sites.dtype.element_ty)
    peak, argmax = mean - float("inf"), tl.full((block,), 0, tl.int32)
    share = (1 / channels.to(tl.float64)).to(mean.dtype)  # dividing first avoids overflow
    for first in range(0, channels, 8):
        for offset in tl.static_range(8):  # so that eight loads are in flight
            h = first + offset
            x = load_wide(gates + h * length, (p < count) & (h < channels))
            is_argmax = (x > peak) & (h < channels)
            mean += x * share
            peak, argmax = tl.where(is_argmax, x, peak), tl.where(is_argmax, h, argmax)
    tl.store(sites + (MEAN + gate) * count + p, mean, p < count)
    tl.store(sites + (MAX + gate) * count + p, peak, p < count)
    tl.store(sites + (ARGMAX + gate) * count + p, argmax, p < count)


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponentials cancel, and a Padé approximant is good to 1e-14."""
    is_small, square, fall = tl.abs(x) < 0.2, x * x, tl.exp(-2 * tl.abs(x))
    above = tl.where(is_small, x * (945 + square * (105 + square)), 2 * fall)
    ratio = above / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + fall)
    # The slope 1 − tanh² has only the last digits of a value near ±1, so that is rounded once.
    return tl.where(is_small, ratio, tl.where(x < 0, ratio - 1, 1 - ratio))


@inline
def by_gate(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The columns i, f, g and o of a [position, gate] block."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], 2, 2)))
    i, g = tl.split(even)
    f, o = tl.split(odd)
    return i, f, g, o


@inline
def neighbour(
    sites: tl.tensor, position: tl.tensor, shift: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Past the ends of a sample it is 0."""
    return tl.load(sites + shift, (position + shift >= 0) & (position + shift < length), 0.0)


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
    sites: tl.tensor,
    count: tl.int64,
    channels: tl.int32,
    length: tl.int64,
    taps: tl.int32,
    purpose: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Forward writes `hidden` and `next_cell`. In backward they hold their gradients."""
    p, gate = block_range(tl.program_id(0).to(tl.int64), block), tl.arange(0, 4)[None, :]
    inside, reach, size = p < count, taps // 2, channels * length
    position = tl.where(inside, p % length, -taps)[:, None]  # padding has no neighbours
    own = sites + gate * count + p[:, None]
    mean_taps, max_taps = 2 * gate * taps + reach, (2 * gate + 1) * taps + reach

    logit = tl.full((block, 4), 0, sites.dtype.element_ty)
    of_mean, of_max, of_mask = logit, logit, logit
    for shift in range(-reach, reach + 1):
        means = neighbour(own + MEAN * count, position, shift, length)
        peaks = neighbour(own + MAX * count, position, shift, length)
        logit += tl.load(weight + mean_taps + shift) * means
        logit += tl.load(weight + max_taps + shift) * peaks
        if purpose == GRADIENTS:
            of_logit = neighbour(own + LOGIT_GRADIENT * count, position, shift, length)
            of_mean += tl.load(weight + mean_taps - shift) * of_logit
            of_max += tl.load(weight + max_taps - shift) * of_logit
    mask, argmax = sigmoid(logit), neighbour(own + ARGMAX * count, position, 0, length)
    of_mean /= channels

    for h in range(channels):
        at = p // length * size + h * length + p % length
        gates_at = (at + 3 * (p // length) * size)[:, None] + gate * size
        raw, previous = load_wide(gates + gates_at, inside[:, None]), load_wide(cell + at, inside)
        i, f, g, o = by_gate(raw * mask)
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        updated = f * previous + i * g
        squashed = tanh(updated)
        if purpose == UPDATE:
            tl.store(hidden + at, o * squashed, inside)
            tl.store(next_cell + at, updated, inside)
        else:
            upstream = load_wide(hidden + at, inside)
            total = upstream * o * (1 - squashed * squashed)
            if next_cell is not None:
                total += load_wide(next_cell + at, inside)
            of_i, of_f = total * (g * i * (1 - i)), total * (previous * f * (1 - f))
            of_g, of_o = total * (i * (1 - g * g)), upstream * (squashed * o * (1 - o))
            of_masked = tl.reshape(tl.join(tl.join(of_i, of_g), tl.join(of_f, of_o)), (block, 4))
            of_mask += of_masked * raw
            if purpose == GRADIENTS:
                of_raw = of_masked * mask + of_mean + tl.where(h == argmax, of_max, 0.0)
                tl.store(gates_gradient + gates_at, of_raw, inside[:, None])
                tl.store(cell_gradient + at, total * f, inside)

    if purpose == LOGIT_GRADIENTS:
        of_logit = of_mask * (mask * (1 - mask))
        tl.store(own + LOGIT_GRADIENT * count, of_logit, inside[:, None])
        sums = weight_gradients + tl.program_id(0).to(tl.int64) * 8 * taps
        for shift in range(-reach, reach + 1):
            means = neighbour(own + MEAN * count, position, shift, length)
            peaks = neighbour(own + MAX * count, position, shift, length)
            tl.store(sums + mean_taps + shift, tl.sum(of_logit * means, 0)[None, :])
            tl.store(sums + max_taps + shift, tl.sum(of_logit * peaks, 0)[None, :])
