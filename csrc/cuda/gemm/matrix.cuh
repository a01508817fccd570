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
  static constexpr int kMostSlabBytes = 256;  // of a row

  char* data;
  int pitch;  // in bytes
  int columns;

  // A slab is read whole, and so may reach past the end of the last row.
  static Matrix take(Arena& arena, Index rows, Index columns) {
    const Index padded = round_up(columns, F::kRunSteps * kStep), pitch = padded * F::kBytes;
    return {arena.take<char>(rows * pitch + kMostSlabBytes), int(pitch), int(padded)};
  }
  DSTL_DEVICE char* row(int i) const { return data + Index(i) * pitch; }
  // The window from this corner on. `column` is a multiple of kStep.
  DSTL_DEVICE Matrix from(int i, int column) const {
    return {row(i) + column * F::kBytes, pitch, columns - column};
  }
};

// Shared memory for a corner of a matrix. Each thread copies one 16-byte chunk of every few rows.
template <class F, int Rows, int Columns>
struct Slab {
  // A row takes an odd number of chunks. The same chunk of eight rows, which is what ldmatrix reads
  // at a time, then covers all 32 banks.
  static constexpr int kChunks = Columns * F::kBytes / 16, kPitch = (kChunks + 1) * 16;
  static constexpr int kRowStep = kThreads / kChunks;
  static_assert(kChunks % 8 == 0 && kThreads % kChunks == 0 && Rows % kRowStep == 0);

  alignas(16) char bytes[Rows * kPitch];

  DSTL_DEVICE Matrix<F> matrix() { return {bytes, kPitch, Columns}; }

  static DSTL_DEVICE int own_row() { return threadIdx.x / kChunks; }
  static DSTL_DEVICE int own_offset() { return threadIdx.x % kChunks * 16; }

  // The whole block starts the copy, and `pipeline` waits for it. source(i) is the address of this
  // thread's chunk of the row own_row() + i.
  template <bool ThroughL1 = false, class Source>
  DSTL_DEVICE void fetch(Source source, bool is_inside = true) {
    DSTL_UNROLL
    for (int i = 0; i < Rows; i += kRowStep)
      ptx::copy_async<ThroughL1>(bytes + (own_row() + i) * kPitch + own_offset(), source(i),
                                 is_inside);
  }
};

// A thread's place in a matrix that is fetched slab by slab: along its rows, or if `GoesDown`, down
// its columns. Keeping it saves working out each address anew, which took more instructions than
// the products. Going down, the columns past the matrix's last are 0.
template <class SlabType, bool GoesDown>
class SlabCursor {
 public:
  template <class F>
  DSTL_DEVICE explicit SlabCursor(const Matrix<F>& matrix)
      : at_(matrix.row(SlabType::own_row()) + SlabType::own_offset()),
        pitch_(matrix.pitch),
        is_inside_(!GoesDown || SlabType::own_offset() < matrix.columns * F::kBytes) {}

  DSTL_DEVICE void fetch_next(SlabType& slab) {
    slab.fetch([&](int i) { return at_ + Index(i) * pitch_; }, is_inside_);
    at_ += GoesDown ? Index(sizeof slab / SlabType::kPitch) * pitch_ : 16 * SlabType::kChunks;
  }

 private:
  const char* at_;
  const int pitch_;
  const bool is_inside_;
};

// Code for sm_75 has no copies that run ahead. A second stage would only keep other blocks out.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kStages = 1;
#else
constexpr int kStages = 2;
#endif

// For each step, calls fetch(step, stage) to start its copies, and use(step, stage) once they have
// arrived. The copies run kStages − 1 steps ahead. The whole block calls this, and needs a barrier
// before it does anything else with the stages.
template <class Fetch, class Use>
DSTL_DEVICE void pipeline(int steps, Fetch fetch, Use use) {
  __syncthreads();  // all have left what was in the stages' place
  if (steps > 0) fetch(0, 0);
  ptx::commit_copies();
  DSTL_NO_UNROLL
  for (int step = 0, stage = 0; step < steps; ++step, stage ^= kStages - 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // the step's copies are visible, and all have left the other stage
    if constexpr (kStages == 1) {
      use(step, stage);
      __syncthreads();
    }
    if (step + 1 < steps) fetch(step + 1, stage ^ (kStages - 1));
    ptx::commit_copies();
    if constexpr (kStages == 2) use(step, stage);
  }
}

}  // namespace dstl::cuda
