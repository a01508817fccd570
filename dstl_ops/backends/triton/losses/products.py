"""Matrix products, on tensor cores or in IEEE arithmetic.

An *operand* is a matrix with entries in [−1, 1], and its dtype says how it is multiplied. Float32
and float64 operands take IEEE products. A float16 operand holds each float32 entry as the sum of a
high and a low half, and each of its rows is `pitch` high halves followed by `pitch` low ones. Three
tensor-core products of such halves keep 22 bits. One product, of the high halves, keeps 11.
"""

import triton
import triton.language as tl

from ..language import inline

HAS_FLOAT64_DOT = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 5))
MIN_DOT_SIZE = tl.constexpr(16)
# Halves are stored times this, which keeps small entries' low halves clear of underflow.
HALF_SCALE = tl.constexpr(2.0**14)
# The root mean square of float16's relative rounding error, at its worst.
HALF_ROUNDING = tl.constexpr(2.0**-11 / 3**0.5)


@inline
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left · right in IEEE arithmetic. By default Triton would round float32 to TF32."""
    if HAS_FLOAT64_DOT or total.dtype != tl.float64:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        total += tl.sum(left[:, :, None] * right[None, :, :], 1)
    return total


@inline
def halves(scaled: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@inline
def row_step(operand: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    return pitch * (2 if operand.dtype.element_ty == tl.float16 else 1)


@inline
def operand_rows(operand: tl.tensor, rows: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """A vector of pointers."""
    return operand + rows.to(tl.int64) * row_step(operand, pitch)


@inline
def store_operand(pointers: tl.tensor, values: tl.tensor, pitch: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.float16:
        high, low = halves(values.to(tl.float32) * HALF_SCALE)
        tl.store(pointers, high)
        tl.store(pointers + pitch, low)
    else:
        tl.store(pointers, values)


@inline
def load_operand(pointers: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    values = tl.load(pointers)
    if values.dtype == tl.float16:
        values = (values.to(tl.float32) + tl.load(pointers + pitch)) * (1 / HALF_SCALE)
    return values


@inline
def load_halves(
    pointers: tl.tensor, mask: tl.tensor, pitch: tl.tensor, products: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block for `product`. One product uses no low half, so the high one stands in for it."""
    high = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)
    low = high
    if products == 3:
        low = tl.load(pointers + pitch) if mask is None else tl.load(pointers + pitch, mask, 0.0)
    return high, low


@inline
def split_rows(block: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Makes a block of any range into an operand, and returns the unit of each of its rows too."""
    if dtype == tl.float16:
        peak = tl.maximum(tl.max(tl.abs(block), 1), 2.0**-96)[:, None]
        exponent = peak.to(tl.int32, bitcast=True) & 0x7F800000
        unit = exponent.to(tl.float32, bitcast=True)
        inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
        high, low = halves(block * (inverse * HALF_SCALE))
    else:
        high, low, unit = block, block, tl.full((1, 1), 1, dtype)
    return high, low, unit


@inline
def product(
    left: tl.tensor,
    left_low: tl.tensor,
    right: tl.tensor,
    right_low: tl.tensor,
    products: tl.constexpr,
) -> tl.tensor:
    """Of two blocks of operands, at most 64 deep.

    A tensor core truncates as it accumulates, which biases a long sum. So each product starts from
    zero and takes its small terms first, and the caller adds it up in ordinary float32.
    """
    if left.dtype != tl.float16:
        total = dot(left, right, tl.full((left.shape[0], right.shape[1]), 0, left.dtype))
    elif products == 1:
        total = tl.dot(left, right) * (1 / HALF_SCALE / HALF_SCALE)
    else:
        small = tl.dot(left, right_low, tl.dot(left_low, right))
        total = tl.dot(left, right, small) * (1 / HALF_SCALE / HALF_SCALE)
    return total


@inline
def product_with_marks(left: tl.tensor, left_low: tl.tensor, marks: tl.tensor) -> tl.tensor:
    """As `product`, where the right block is all 0 and 1, and so needs no scale or low half."""
    if left.dtype != tl.float16:
        total = product(left, left, marks, marks, 1)
    else:
        total = tl.dot(left, marks, tl.dot(left_low, marks)) * (1 / HALF_SCALE)
    return total


@inline
def multiply(
    left: tl.tensor,
    right: tl.tensor,
    step: tl.tensor,
    depth: tl.tensor,
    pitch: tl.tensor,
    products: tl.constexpr,
    slab: tl.constexpr,
) -> tl.tensor:
    """Σ_k left_i[k · step] · right_j[k · step], for two vectors of pointers into operands."""
    dtype: tl.constexpr = tl.float64 if left.dtype.element_ty == tl.float64 else tl.float32
    total = tl.full((left.shape[0], right.shape[0]), 0, dtype)
    for first in range(0, depth, slab):
        k = first + tl.arange(0, slab)
        at, is_real = k * step, k < depth
        a, a_low = load_halves(left[:, None] + at[None, :], is_real[None, :], pitch, products)
        b, b_low = load_halves(right[None, :] + at[:, None], is_real[:, None], pitch, products)
        total += product(a, a_low, b, b_low, products)
    return total
