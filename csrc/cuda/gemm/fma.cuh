// The format of plain FMA products, for float64 and for GPUs without tensor cores.
//
// A format says how a matrix stores its entries, and how a warp multiplies two operands of 16 × 16.
// An operand has rows and depth. Here it is only a function that reads two neighbours in depth.
#pragma once

#include "cuda/gemm/matrix.cuh"

namespace dstl::cuda {

template <class T>
struct Fma {
  using Scalar = T;
  using Fine = Fma;  // the related format that has all of Scalar's precision
  using Pair = Pack<T, 2>;

  static constexpr int kBytes = sizeof(T);  // of an entry
  static constexpr int kRunSteps = 1;       // that are summed before they join the total
  static constexpr bool kUsesTensorCores = false, kHasFullPrecision = true;
  static constexpr T kLeastPrecise = 0;  // smaller entries lose precision

  static DSTL_DEVICE void store(const Matrix<Fma>& matrix, int row, int column, T value) {
    reinterpret_cast<T*>(matrix.row(row))[column] = value;
  }
  // Returns the values as they were stored.
  static DSTL_DEVICE Quad<T> store_quad(const Matrix<Fma>& matrix, int row, int column,
                                        Quad<T> quad) {
    return reinterpret_cast<Quad<T>*>(matrix.row(row))[column / 4] = quad;
  }
  static DSTL_DEVICE Quad<T> load_quad(const Matrix<Fma>& matrix, int row, int column) {
    return reinterpret_cast<const Quad<T>*>(matrix.row(row))[column / 4];
  }

  struct Operand {
    const T* data;
    int row_stride, depth_stride;

    DSTL_DEVICE Pair operator()(int row, int depth) const {
      const T* const at = data + row * row_stride + depth * depth_stride;
      return depth_stride == 1 ? *reinterpret_cast<const Pair*>(at) : Pair{at[0], at[depth_stride]};
    }
  };

  // The operand at a corner in shared memory. If `IsTransposed`, the matrix's rows are its depth.
  template <Side, bool IsTransposed>
  static DSTL_DEVICE Operand load(const Matrix<Fma>& corner) {
    const int pitch = corner.pitch / kBytes;
    return {reinterpret_cast<T*>(corner.data), IsTransposed ? 1 : pitch, IsTransposed ? pitch : 1};
  }
  // The operand at a corner in global memory. It is only for a product with another of its kind.
  template <Side S>
  static DSTL_DEVICE Operand load_global(const Matrix<Fma>& corner) {
    return load<S, false>(corner);
  }
  // The right operand of zeros and ones that is_set(row, depth) describes.
  template <class IsSet>
  static DSTL_DEVICE auto indicator(IsSet is_set) {
    return
        [=](int row, int depth) { return Pair{T(is_set(row, depth)), T(is_set(row, depth + 1))}; };
  }

  // Adds left · rightᵀ to `sum`.
  template <class Left, class Right>
  static DSTL_DEVICE void accumulate(Fragment<T>& sum, const Left& left, const Right& right) {
#pragma unroll 2
    for (int depth = 0; depth < kStep; depth += 2)
      each_entry([&](int e, int row, int column) {
        const Pair a = left(row, depth), b = right(column, depth);
        sum[e] += a[0] * b[0];
        sum[e] += a[1] * b[1];
      });
  }
};

}  // namespace dstl::cuda
