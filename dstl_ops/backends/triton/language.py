"""What every Triton kernel here needs, in the part of the language that Triton 3.1 has."""

import inspect
import struct
from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Callable[..., None]) -> Any:
    """A kernel that is never recompiled for the value of a tl.int32 or tl.int64 parameter.

    A size that is declared as tl.tensor is compiled for, which lets aligned rows load as vectors.
    """
    annotations = inspect.get_annotations(function)
    sizes = [name for name, kind in annotations.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def inline(function: Function) -> Function:
    """A function that kernels call."""
    return cast(Function, triton.jit(function))


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def to_bits(value: float) -> int:
    """Triton would round a float argument to float32."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@inline
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@inline
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Half values as float32, and 0 where the mask is false."""
    values = tl.load(pointers, mask, 0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@inline
def block_range(block: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return block * size + tl.arange(0, size)


@inline
def rows_of(matrix: tl.tensor, rows: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """A column of pointers to these rows. Their offsets may need 64 bits."""
    return (matrix + rows.to(tl.int64) * pitch)[:, None]


@inline
def stacked_rows(
    source: tl.tensor, target: tl.tensor, rows: tl.tensor, n: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """A column of pointers to rows of the stack [source; target]."""
    rows = rows.to(tl.int64)
    return tl.where(rows < n, source + rows * width, target + (rows - n) * width)[:, None]


@inline
def row_at(position: tl.tensor, n: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The rows in an order that alternates between the n source rows and the others.

    The domains' terms nearly cancel, so a running sum then stays small, and so does its rounding.
    With n = 0 the order is kept.
    """
    position = position.to(tl.int64)
    before = position * n // rows
    return tl.where((position + 1) * n // rows > before, before, n + position - before)


@inline
def sum_array(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of float64 values that an earlier launch wrote, in a fixed order."""
    sums = tl.full((256,), 0, tl.float64)
    for first in range(0, count, 256):
        i = first + tl.arange(0, 256)
        sums += tl.load(values + i, i < count, 0.0)
    return tl.sum(sums)


@inline
def saturate(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Stays well below infinity, because an infinite factor would turn an exact zero into NaN."""
    limit = tl.full((), 8e307 if dtype == tl.float64 else 1.7e38, tl.float64)
    return tl.minimum(tl.maximum(value, -limit), limit).to(dtype)
