// The operands of the products: row-major matrices in global memory, and slabs of them that are on
// their way through shared memory. `F` is a format, which fma.cuh and tensor_cores.cuh define.
#pragma once

#include "cuda/gemm/fragment.cuh"

namespace dstl::cuda {

// A product is left · rightᵀ. Tensor cores order the registers of the two sides differently.
enum Side { kLeft, kRight };

// A matrix, or a window on one. Zeros pad its rows to whole steps.
template <class F>
struct Matrix {
  char* data;
  int pitch;  // in bytes
  int rows, columns;

  static Matrix take(Arena& arena, Index rows, Index columns) {
    const Index padded = round_up(columns, kStep), pitch = padded * F::kBytes;
    return {arena.take<char>(rows * pitch), int(pitch), int(rows), int(padded)};
  }
  DSTL_DEVICE char* row(int i) const { return data + Index(i) * pitch; }
  // The window from this corner on. `column` is a multiple of kStep.
  DSTL_DEVICE Matrix from(int i, int column) const {
    return {row(i) + column * F::kBytes, pitch, rows - i, columns - column};
  }
};

// Shared memory for the corner of a matrix. Whatever lies outside the matrix is 0.
template <class F, int Rows, int Columns>
struct Slab {
  // A row takes an odd number of 16-byte chunks. The same chunk of eight rows, which is what
  // ldmatrix reads at a time, then covers all 32 banks.
  static constexpr int kChunks = Columns * F::kBytes / 16, kPitch = (kChunks + 1) * 16;
  static_assert(kChunks % 8 == 0 && kThreads % kChunks == 0 && Rows * kChunks % kThreads == 0);

  alignas(16) char bytes[Rows * kPitch];

  DSTL_DEVICE Matrix<F> matrix() { return {bytes, kPitch, Rows, Columns}; }

  // The whole block starts the copy, and `pipeline` waits for it.
  template <bool MayEndInside = true>
  DSTL_DEVICE void fetch(const Matrix<F>& from) {
    constexpr int kRowStep = kThreads / kChunks;
    const int first = threadIdx.x / kChunks, offset = threadIdx.x % kChunks * 16;
    const int rows = offset < from.columns * F::kBytes ? from.rows - first : 0;
    const char* source = from.row(first) + offset;
    DSTL_UNROLL
    for (int i = 0; i < Rows; i += kRowStep, source += Index(kRowStep) * from.pitch)
      ptx::copy_async(bytes + (first + i) * kPitch + offset, source, !MayEndInside || i < rows);
  }
};

// For each step, calls fetch(step, stage) to start its copies, and use(step, stage) once they have
// arrived. The copies run Stages − 1 steps ahead. The whole block calls this, and needs a barrier
// before it does anything else with the stages.
template <int Stages, class Fetch, class Use>
DSTL_DEVICE void pipeline(int steps, Fetch fetch, Use use) {
  DSTL_NO_UNROLL
  for (int step = 1 - Stages; step < steps; ++step) {
    ptx::wait_for_copies<Stages - 2>();
    // Past this barrier the step's copies are visible, and all have left the stage that is
    // refilled.
    __syncthreads();
    const unsigned ahead = step + Stages - 1;
    if (int(ahead) < steps) fetch(ahead, ahead % Stages);
    ptx::commit_copies();
    if (step >= 0) use(step, unsigned(step) % Stages);
  }
}

}  // namespace dstl::cuda
