// The formats of tensor-core products. fma.cuh says what each member is for.
//
// Split keeps a float32 as two float16 pieces: its rounded value, and what the rounding lost. Three
// products of pieces then have float32's accuracy, since the fourth is below 2⁻²² of the result.
// Half keeps the first piece alone. Callers scale their values by powers of two, so that the
// largest lie near the top of float16's range.
#pragma once

#include "cuda/gemm/matrix.cuh"

namespace dstl::cuda {

constexpr int kTopExponent = 14;  // values below 2 · 2¹⁴ fit float16, with room for rounding

// The relative error of rounding to float16, as a root mean square.
constexpr double kHalfRounding = 0x1p-12;

template <int Pieces>
struct TensorCores {
  using Scalar = float;
  using Coarse = TensorCores<1>;
  using Fine = TensorCores<2>;
  using Pair = Pack<unsigned, Pieces>;

  static constexpr int kBytes = 2 * Pieces;
  static constexpr bool kUsesTensorCores = true, kHasFullPrecision = Pieces == 2;
  static constexpr float kLeastPrecise =
      kHasFullPrecision ? 0x1p-3f : 0x1p-14f;  // the last piece is normal

  // Eight entries' first pieces are followed by their second ones: ldmatrix reads eight at a time.
  static DSTL_DEVICE char* address(const Matrix<TensorCores>& matrix, int row, unsigned column,
                                   int piece) {
    return matrix.row(row) + int(column / 8 * 8 * kBytes + column % 8 * 2) + 16 * piece;
  }

  static DSTL_DEVICE float store(const Matrix<TensorCores>& matrix, int row, int column,
                                 float value) {
    const Pair pieces = split(value, 0);
    float stored = 0;
    DSTL_UNROLL
    for (int p = 0; p < Pieces; ++p) {
      *reinterpret_cast<std::uint16_t*>(address(matrix, row, column, p)) = pieces[p];
      stored += ptx::from_halves(pieces[p])[0];
    }
    return stored;
  }
  static DSTL_DEVICE Pair pair_at(const Matrix<TensorCores>& matrix, int row, int column) {
    Pair pair;
    DSTL_UNROLL
    for (int p = 0; p < Pieces; ++p)
      pair[p] = *reinterpret_cast<const unsigned*>(address(matrix, row, column, p));
    return pair;
  }
  static DSTL_DEVICE Pair pair_of(bool first, bool second) {
    constexpr unsigned kOne = 0x3c00;
    return {(first ? kOne : 0) | (second ? kOne << 16 : 0)};
  }
  static DSTL_DEVICE Pair split(float first, float second) {
    const unsigned rounded = ptx::to_halves(first, second);
    if constexpr (Pieces == 1) {
      return {rounded};
    } else {
      const Pack<float, 2> kept = ptx::from_halves(rounded);
      return {rounded, ptx::to_halves(first - kept[0], second - kept[1])};
    }
  }

  struct Operand {
    static constexpr int kPieces = Pieces;
    ptx::Matrices piece[Pieces];
  };

  // Where each of an operand's four 8 × 8 matrices begins.
  static DSTL_DEVICE int first_row(Side side, int m) {
    return side == kLeft ? m % 2 * 8 : m / 2 * 8;
  }
  static DSTL_DEVICE int first_depth(Side side, int m) {
    return side == kLeft ? m / 2 * 8 : m % 2 * 8;
  }

  template <Side S, class Read>
  static DSTL_DEVICE Operand gather(Read read) {
    return from_pairs(
        [&](int m) { return read(first_row(S, m) + row_of(0), first_depth(S, m) + column_of(0)); });
  }

  template <Side S, bool IsTransposed>
  static DSTL_DEVICE Operand load(const Matrix<TensorCores>& corner) {
    const int row = first_row(S, lane() / 8), depth = first_depth(S, lane() / 8);
    Operand operand;
    DSTL_UNROLL
    for (int p = 0; p < Pieces; ++p)
      operand.piece[p] = ptx::load_matrices<IsTransposed>(address(
          corner, (IsTransposed ? depth : row) + lane() % 8, IsTransposed ? row : depth, p));
    return operand;
  }

  // An accumulator's layout is that of a left operand too, so a patch never leaves its registers.
  // Slopes have no bound that is known in advance, so each row of a patch gets a scale of its own.
  struct PatchOperand {
    Operand step[2];
    float unit[2];
  };
  static DSTL_DEVICE PatchOperand as_operand(const Patch<float>& patch, PatchScratch<float>&) {
    PatchOperand operand;
    float largest[2] = {}, scale[2];
    each_entry(patch, [&](int e, int, int) {
      largest[row_slot(e)] = fmaxf(largest[row_slot(e)], fabsf(patch[e]));
    });
    DSTL_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      constexpr int kMantissa = 23, kBias = 127;
      int bits = bit_cast<int>(largest[slot]);
      bits = greater(bits, __shfl_xor_sync(~0u, bits, 1));
      bits = greater(bits, __shfl_xor_sync(~0u, bits, 2));
      const int exponent = greater((bits >> kMantissa) - kTopExponent, 1);
      operand.unit[slot] = bit_cast<float>(exponent << kMantissa);
      scale[slot] = bit_cast<float>((2 * kBias - exponent) << kMantissa);
    }
    DSTL_UNROLL
    for (int s = 0; s < 2; ++s)
      operand.step[s] = from_pairs([&](int m) {
        const int e = 8 * s + 2 * m;
        return split(patch[e] * scale[row_slot(e)], patch[e + 1] * scale[row_slot(e)]);
      });
    return operand;
  }

  // Either operand may have more or fewer pieces than this format. The small products come first,
  // so that a sum which takes both is truncated only once at its full size.
  template <class Left, class Right>
  static DSTL_DEVICE void accumulate(float* sum, float* small_sum, const Left& left,
                                     const Right& right) {
    if constexpr (Pieces == 2 && Left::kPieces == 2)
      multiply(small_sum, left.piece[1], right.piece[0]);
    if constexpr (Pieces == 2 && Right::kPieces == 2)
      multiply(small_sum, left.piece[0], right.piece[1]);
    multiply(sum, left.piece[0], right.piece[0]);
  }

 private:
  template <class PairOf>
  static DSTL_DEVICE Operand from_pairs(PairOf pair_of_matrix) {
    Operand operand;
    DSTL_UNROLL
    for (int m = 0; m < 4; ++m) {
      const Pair pair = pair_of_matrix(m);
      DSTL_UNROLL
      for (int p = 0; p < Pieces; ++p) operand.piece[p][m] = pair[p];
    }
    return operand;
  }

  static DSTL_DEVICE void multiply(float* sum, const ptx::Matrices& a, const ptx::Matrices& b) {
    ptx::mma(sum, a, b[0], b[1]);
    ptx::mma(sum + 4, a, b[2], b[3]);
  }
};

using Half = TensorCores<1>;
using Split = TensorCores<2>;

// The power of two that brings values of up to this size to the top of float16's range.
template <class T>
DSTL_DEVICE T operand_scale(double bound) {
  int exponent = 0;
  if (std::isfinite(bound)) std::frexp(bound, &exponent);
  return T(std::ldexp(1.0, kTopExponent + 1 - greater(exponent, -40)));
}

}  // namespace dstl::cuda
