// A block's product of Edge × Edge, in any format.
//
// No sum runs on for long inside the tensor cores, which truncate and would so bias it. Each 64
// bytes of depth are summed from zero, and then added to the total with an ordinary rounded
// addition.
#pragma once

#include "cuda/gemm/fma.cuh"
#include "cuda/gemm/tensor_cores.cuh"

namespace dstl::cuda {

// Large tiles load half as much for each product, and small ones fill the GPU with fewer rows.
constexpr int kSmallTile = 64, kLargeTile = 128;

// The warps form a grid of 4 × 2. The two of a row take turns across the tile, so that they share a
// ragged edge evenly. `IsLong` says that the kernel does little but this product.
template <class F, int Edge, bool IsLong = false>
struct TileProduct {
  using T = typename F::Scalar;
  static constexpr int kDown = Edge / (4 * kStep), kAcross = Edge / (2 * kStep);
  static constexpr int kFragments = kDown * kAcross;  // of a warp
  // Of a slab, which takes whole cache lines. Two halve the barriers of a small tile's long
  // product. But they leave no room for a second block on most GPUs, which an epilogue needs to
  // hide behind, as do the loads of a single stage.
  static constexpr DSTL_SHARED int depth_for(int stages) {
    const bool is_deep = IsLong && F::kUsesTensorCores && Edge == kSmallTile && stages > 1;
    return (is_deep ? 256 : 128) / F::kBytes;
  }
  static constexpr int kDepth = depth_for(kStages);
  // While one block multiplies, another can be in its epilogue or wait for memory.
  static constexpr int kResidentBlocks = sizeof(T) == 8                              ? 1
                                         : F::kUsesTensorCores && Edge == kSmallTile ? 3
                                                                                     : 2;

  // Only a small tile has the registers to load one run's operands while it multiplies another's.
  static constexpr int kUnrolledRuns = F::kUsesTensorCores && Edge == kSmallTile ? 4 : 1;

  // The depth runs along a slab's rows or, if it is transposed, down its columns.
  template <bool IsTransposed, int Count = kStages, int Depth = depth_for(Count)>
  using SlabOf = Slab<F, IsTransposed ? Depth : Edge, IsTransposed ? Edge : Depth>;
  template <bool IsTransposed, int Count = kStages>
  struct Stages {
    SlabOf<IsTransposed, Count> slab[Count][2];
  };

  // The corner of one of this warp's fragments.
  static DSTL_DEVICE int row(unsigned f) { return (warp() % 4 * kDown + f / kAcross) * kStep; }
  static DSTL_DEVICE int column(unsigned f) { return (f % kAcross * 2 + warp() / 4) * kStep; }

  // The window that begins that far across the tile and into the depth.
  template <bool IsTransposed>
  static DSTL_DEVICE Matrix<F> at(const Matrix<F>& matrix, int across, int depth) {
    return IsTransposed ? matrix.from(depth, across) : matrix.from(across, depth);
  }

  // Adds unit · left · rightᵀ to `total`, for two slabs, up to that depth. left(row, depth) loads
  // an operand. Only that many of the product's columns are wanted.
  template <bool RightIsTransposed, class Left>
  static DSTL_DEVICE void add_slab(Fragment<T>* total, Left left, const Matrix<F>& right, int depth,
                                   int columns, T unit) {
    constexpr int kSteps = F::kRunSteps;
#pragma unroll kUnrolledRuns
    for (int k = 0; k < kDepth; k += kSteps * kStep) {
      if (k > 0 && k >= depth) break;
      typename F::Operand a[kDown][kSteps];
      DSTL_UNROLL
      for (int i = 0; i < kDown * kSteps; ++i)
        a[i / kSteps][i % kSteps] = left(row(i / kSteps * kAcross), k + i % kSteps * kStep);
      DSTL_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        // The branch also keeps the compiler from starting all the loads at once, and spilling.
        if (Edge == kLargeTile && j > 0 && column(j) >= columns) break;
        Fragment<T> part[kDown] = {};
        DSTL_UNROLL
        for (int s = 0; s < kSteps; ++s) {
          const auto b = F::template load<kRight, RightIsTransposed>(
              at<RightIsTransposed>(right, column(j), k + s * kStep));
          DSTL_UNROLL
          for (int i = 0; i < kDown; ++i) F::accumulate(part[i], a[i][s], b);
        }
        DSTL_UNROLL
        for (int i = 0; i < kDown; ++i)
          each_entry([&](int e, int, int) { total[i * kAcross + j][e] += unit * part[i][e]; });
      }
    }
  }

  // Adds left · rightᵀ to `total`, for two matrices in global memory. `depth` is in whole slabs,
  // unless the matrices end there.
  template <bool IsTransposed>
  static DSTL_DEVICE void add(Fragment<T>* total, Stages<IsTransposed>& stages,
                              const Matrix<F>& left, const Matrix<F>& right, int depth) {
    SlabCursor<SlabOf<IsTransposed>, IsTransposed> of_left(left), of_right(right);
    const auto fetch = [&](int, int stage) {
      of_left.fetch_next(stages.slab[stage][kLeft]);
      of_right.fetch_next(stages.slab[stage][kRight]);
    };
    pipeline((depth + kDepth - 1) / kDepth, fetch, [&](int step, int stage) {
      const auto load_left = [&](int across, int k) {
        return F::template load<kLeft, IsTransposed>(
            at<IsTransposed>(stages.slab[stage][kLeft].matrix(), across, k));
      };
      add_slab<IsTransposed>(total, load_left, stages.slab[stage][kRight].matrix(),
                             depth - step * kDepth, Edge, 1);
    });
  }

  // The whole block calls this. The tile may take the place of the stages.
  static DSTL_DEVICE void park(const Fragment<T>* total, const PlainTile<T>& tile) {
    __syncthreads();  // all have left the stages
    DSTL_UNROLL
    for (int f = 0; f < kFragments; ++f) tile.store(row(f), column(f), total[f]);
  }
};

}  // namespace dstl::cuda
