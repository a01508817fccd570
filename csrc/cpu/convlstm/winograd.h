// Winograd's minimal filtering F(4, Taps): four neighbouring outputs of a short filter from
// Taps + 3 multiplications, in place of 4 · Taps.
//
//   outputs = kOutputsᵀ [(kFilter · filter) ⊙ (kWindow · window)]
//
// This is polynomial multiplication by evaluation and interpolation, transposed. The transforms
// are linear, so a layer sums over its channels between them: one matrix product per point.
#pragma once

#include "common/portable.h"

namespace dstl {

constexpr int kTile = 4;

template <int Taps>
struct Winograd {
  static constexpr int kPoints = Taps + kTile - 1;  // and as many values in a window
  static constexpr int kSumPoint = 1;               // whose row of kOutputs is all ones

  struct Matrix {
    double at[kPoints][kPoints];
  };

 private:
  // Small, and closed under negation and reciprocal, which keeps rounding errors low. The last
  // point is always ∞.
  static constexpr double kFinite[7] = {0, 1, -1, 0.5, -2, -0.5, 2};
  static constexpr int kInfinity = kPoints - 1;

  // Row p evaluates a polynomial of this many coefficients at point p.
  static constexpr Matrix powers(int count) {
    Matrix matrix{};
    for (int p = 0; p < kInfinity; ++p)
      for (int i = 0; i < count; ++i) matrix.at[p][i] = i ? matrix.at[p][i - 1] * kFinite[p] : 1;
    matrix.at[kInfinity][count - 1] = 1;
    return matrix;
  }

  // Row p is the monic polynomial that is 0 at all other finite points: Lagrange's, unscaled.
  static constexpr Matrix basis() {
    Matrix matrix{};
    for (int p = 0; p < kPoints; ++p) {
      double* row = matrix.at[p];
      row[0] = 1;
      for (int q = 0; q < kInfinity; ++q)
        for (int i = kPoints - 1; q != p && i >= 0; --i)
          row[i] = (i ? row[i - 1] : 0) - kFinite[q] * row[i];
    }
    return matrix;
  }

  // Lagrange's scale goes to the filter, which is transformed once per call.
  static constexpr Matrix scaled(Matrix matrix) {
    for (int p = 0; p < kInfinity; ++p)
      for (int q = 0; q < kInfinity; ++q)
        for (int i = 0; q != p && i < Taps; ++i) matrix.at[p][i] /= kFinite[p] - kFinite[q];
    return matrix;
  }

 public:
  static constexpr Matrix kOutputs = powers(kTile), kWindow = basis();
  static constexpr Matrix kFilter = scaled(powers(Taps));
};

// matrix · x, or matrixᵀ · x. Unrolled over a constant matrix, its zeros and ones cost nothing.
template <class T, int Rows, bool kTransposed, class Matrix, class V, int Columns>
DSTL_SHARED Pack<V, Rows> transform(const Matrix& matrix, const Pack<V, Columns>& x) {
  Pack<V, Rows> y;
  DSTL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    y[row] = -V{};  // −0 + a is a for every a, so the compiler drops the first addition
    DSTL_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const T factor = T(kTransposed ? matrix.at[column][row] : matrix.at[row][column]);
      if (factor != 0) y[row] += factor * x[column];
    }
  }
  return y;
}

}  // namespace dstl
