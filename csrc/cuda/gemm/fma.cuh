// The format of plain FMA products, for float64 and for GPUs before sm_80.
//
// A format says how a matrix stores its entries, and how a warp multiplies two operands of 16 × 16.
// An operand has rows and depth. Here it is only a function that reads two neighbours in depth.
#pragma once

#include "cuda/gemm/matrix.cuh"

namespace dstl::cuda {

template <class T>
struct Fma {
  using Scalar = T;
  using Coarse = Fma;       // the related format that is just enough for zeros and ones
  using Fine = Fma;         // and the one that has all of Scalar's precision
  using Pair = Pack<T, 2>;  // two neighbouring entries, as stored

  static constexpr int kBytes = sizeof(T);  // of an entry
  static constexpr bool kUsesTensorCores = false, kHasFullPrecision = true;
  static constexpr T kLeastPrecise = 0;  // smaller entries lose precision

  // Returns the value as it was stored.
  static DSTL_DEVICE T store(const Matrix<Fma>& matrix, int row, int column, T value) {
    return reinterpret_cast<T*>(matrix.row(row))[column] = value;
  }
  static DSTL_DEVICE Pair pair_at(const Matrix<Fma>& matrix, int row, int column) {
    return reinterpret_cast<const Pair*>(matrix.row(row))[column / 2];
  }
  static DSTL_DEVICE Pair pair_of(bool first, bool second) { return {T(first), T(second)}; }

  // The operand whose entries are read(row, even depth), which gives a Pair.
  template <Side, class Read>
  static DSTL_DEVICE Read gather(Read read) {
    return read;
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

  // A patch of results as two left operands, whose products must be multiplied by `unit`.
  struct PatchOperand {
    Operand step[2];
    T unit[2];  // by row_slot
  };
  static DSTL_DEVICE PatchOperand as_operand(const Patch<T>& patch, PatchScratch<T>& scratch) {
    scratch.fill(patch);
    constexpr int kPitch = PatchScratch<T>::kPitch;
    return {{{scratch.entry[0], kPitch, 1}, {scratch.entry[0] + kStep, kPitch, 1}}, {1, 1}};
  }

  // Adds left · rightᵀ to the fragment that begins at `sum`. A format that multiplies in pieces
  // adds the small ones to a second fragment, which may be the same.
  template <class Left, class Right>
  static DSTL_DEVICE void accumulate(T* sum, T* /* small_sum */, const Left& left,
                                     const Right& right) {
#pragma unroll 2
    for (int depth = 0; depth < kStep; depth += 2)
      each_entry(Fragment<T>{}, [&](int e, int row, int column) {
        const Pair a = left(row, depth), b = right(column, depth);
        sum[e] += a[0] * b[0];
        sum[e] += a[1] * b[1];
      });
  }
};

}  // namespace dstl::cuda
