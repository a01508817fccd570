// Products of 16-bit integers, of which x86 multiplies twice as many per cycle as of float32.
//
// The depth is cut into blocks. Within one, each row is scaled to a norm just below 2¹⁵ and
// rounded. By Cauchy-Schwarz no sum of products can then overflow 32 bits, and an entry keeps about
// 12 bits where bfloat16 has 8.
#pragma once

#include <cmath>

#include "cpu/gemm/product.h"
#include "cpu/runtime/exponential.h"

namespace dstl::DSTL_ISA {

// Two int16 that are neighbours in depth, the first in the low half.
using Int16Pair = std::uint32_t;

template <>
struct Accumulator<Int16Pair> {
  using Type = std::int32_t;

  static DSTL_SHARED Bits<float> add_product(Bits<float> sum, Int16Pair a, Vector<Int16Pair> b) {
    const Vector<Int16Pair> left = a + Vector<Int16Pair>{};
#if defined(__AVX512F__)
    // Spelled out so that the rest of this build also runs on CPUs without VNNI.
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(b));
    return sum;
#elif defined(__AVX2__)
    return sum + (Bits<float>)_mm256_madd_epi16((__m256i)left, (__m256i)b);
#elif defined(__SSE2__)
    return sum + (Bits<float>)_mm_madd_epi16((__m128i)left, (__m128i)b);
#else
    const auto high = [](Vector<Int16Pair> x) { return (Bits<float>)x >> 16; };
    return sum + high(left) * high(b) + high(left << 16) * high(b << 16);
#endif
  }
};

struct QuantisedMatrix {
  static constexpr float kNorm = 32700;  // leaves room for the rounding

  PackedMatrix<Int16Pair> pairs;
  float* steps;  // [block][across]: the value of an integer's 1
  Index pitch;   // of the steps
  Index block;   // in depth, and even

  static QuantisedMatrix take(Scratch& scratch, Index width, Index depth, Index block) {
    const Index pitch = round_up(width, kLanes<float>);
    return {PackedMatrix<Int16Pair>::take(scratch, width, ceil_div(depth, 2)),
            scratch.take<float>(pitch * ceil_div(depth, block)), pitch, block};
  }

  // `depth` is a multiple of the block.
  DSTL_SHARED QuantisedMatrix from(Index across, Index depth) const {
    return {pairs.from(across, depth / 2), steps + depth / block * pitch + across, pitch, block};
  }

  // Fills the first block. If `depth` is odd, `values` has a zero after it.
  void assign(PackedMatrix<float> values, Index width, Index depth) const {
    for (Index across = 0; across < width; across += kLanes<float>) {
      const Vector<float>* const from = values.at(across, 0);
      // The start exceeds all that the squares can lose by underflow.
      Vector<float> squares[4] = {broadcast(1e-34f)};
      Index k = 0;
      for (; k + 4 <= depth; k += 4)
        for (int i = 0; i < 4; ++i) squares[i] += from[k + i] * from[k + i];
      for (; k < depth; ++k) squares[1] += from[k] * from[k];
      const Vector<float> square = (squares[0] + squares[1]) + (squares[2] + squares[3]);
      const Vector<float> factor = kNorm * SimdMath<float>::rsqrt(square);
      store(steps + across, 1 / factor);
      // Adding 1.5 · 2²³ rounds to an integer, and leaves its two's complement in the low bits.
      const auto rounded = [=](Index k) {
        return (Vector<Int16Pair>)(from[k] * factor + 0x1.8p23f);
      };
      Vector<Int16Pair>* const to = pairs.at(across, 0);
      for (k = 0; k < depth; k += 2) to[k / 2] = (rounded(k) & 0xffff) | rounded(k + 1) << 16;
    }
  }

  // Of the first block, which each step gives for its row.
  double square_norm(Index width) const {
    Vector<float> sum{};
    for (Index i = 0; i < width; i += kLanes<float>)
      sum += (load(steps + i) * kNorm) * (load(steps + i) * kNorm);
    return sum_lanes<float>(sum);
  }

  // The RMS error of an entry over the RMS entry. Rounding errs by 1 / √12 of a step.
  static double relative_error(Index block) { return std::sqrt(block / 12.0) / kNorm; }
};

// As `multiply`, over the first block.
template <class Emit>
void multiply(QuantisedMatrix a, QuantisedMatrix b, Index rows, Index columns, Index depth,
              Emit emit) {
  multiply(a.pairs, b.pairs, rows, columns, ceil_div(depth, 2),
           [=](Index row, Index column, Bits<float> sum) DSTL_INLINE {
             const auto value =
                 __builtin_convertvector(sum, Vector<float>) * load(b.steps + column);
             emit(row, column, value * a.steps[row]);
           });
}

// As `multiply_into`.
inline void multiply_into(PackedMatrix<float> out, QuantisedMatrix a, QuantisedMatrix b, Index rows,
                          Index columns, Index depth, bool add = false) {
  if (!add)
    multiply(a, b, rows, columns, lesser(a.block, depth),
             [out](Index row, Index column, Vector<float> sum) { *out.at(column, row) = sum; });
  for (Index k = add ? 0 : a.block; k < depth; k += a.block)
    multiply(a.from(0, k), b.from(0, k), rows, columns, lesser(a.block, depth - k),
             [out](Index row, Index column, Vector<float> sum) { *out.at(column, row) += sum; });
}

}  // namespace dstl::DSTL_ISA
