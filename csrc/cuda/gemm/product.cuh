// The two shapes of product that the kernels use, in any format.
//
// Neither lets a sum run on for long. Tensor cores truncate, which would bias it, and the gradients
// from the two domains cancel, which magnifies its rounding. So each step or two is summed from
// zero, and then added to the total with an ordinary rounded addition. Only the distances of the
// Half format can do without that.
#pragma once

#include "cuda/gemm/fma.cuh"
#include "cuda/gemm/tensor_cores.cuh"

namespace dstl::cuda {

// Adds left · rightᵀ, one step deep, to the fragment that begins at `total`.
template <class F, class Left, class Right>
DSTL_DEVICE void add_step(typename F::Scalar* total, const Left& left, const Right& right) {
  if constexpr (F::kHasFullPrecision) {
    Fragment<typename F::Scalar> part{};
    F::accumulate(part.item, part.item, left, right);
    each_entry(part, [&](int e, int, int) { total[e] += part[e]; });
  } else {
    F::accumulate(total, total, left, right);
  }
}

// A block multiplies two matrices in global memory into a tile of Edge × Edge. Its warps form a
// grid of 4 × 2, and each holds kSpan × kSpan patches. The depth runs along the matrices' rows, or
// if `IsTransposed` down their columns.
template <class F, int Edge, bool IsTransposed = false>
struct TileProduct {
  using T = typename F::Scalar;
  static constexpr int kSpan = Edge / (4 * kPatchRows), kPatches = kSpan * kSpan;
  static constexpr int kDepth = 128 / F::kBytes;  // of a slab, which so takes whole cache lines
  // Two stages of the large tile leave room for a second block, and fit on every GPU that uses it.
  static constexpr int kStages = 2;

  struct Stages {
    Slab<F, IsTransposed ? kDepth : Edge, IsTransposed ? Edge : kDepth> slab[kStages][2];
  };

  // The corner of one of this warp's patches.
  static DSTL_DEVICE int row(int patch) {
    return (warp() / 2 * kSpan + patch / kSpan) * kPatchRows;
  }
  static DSTL_DEVICE int column(int patch) {
    return (warp() % 2 * kSpan + patch % kSpan) * kPatchColumns;
  }

  // Adds left · rightᵀ to `total`. `depth` is in whole slabs, unless the matrices end there.
  static DSTL_DEVICE void add(Patch<T> (&total)[kPatches], Stages& stages, const Matrix<F>& left,
                              const Matrix<F>& right, int depth) {
    // The columns that this warp has to multiply, which are fewer at a ragged edge.
    const auto extent = [](const Matrix<F>& m) { return IsTransposed ? m.columns : m.rows; };
    const int columns = row(0) < extent(left) ? extent(right) - column(0) : 0;
    const auto fetch = [&](int step, int stage) {
      stages.slab[stage][kLeft].fetch(at(left, 0, step * kDepth));
      stages.slab[stage][kRight].fetch(at(right, 0, step * kDepth));
    };
    pipeline<kStages>(int(ceil_div(depth, kDepth)), fetch, [&](int, int stage) {
      DSTL_NO_UNROLL
      for (int k = 0; k < kDepth && columns > 0; k += kStep)
        add_slice(total, at(stages.slab[stage][kLeft].matrix(), row(0), k),
                  at(stages.slab[stage][kRight].matrix(), column(0), k), columns);
    });
  }

 private:
  static DSTL_DEVICE Matrix<F> at(const Matrix<F>& matrix, int across, int depth) {
    return IsTransposed ? matrix.from(depth, across) : matrix.from(across, depth);
  }

  static DSTL_DEVICE void add_slice(Patch<T> (&total)[kPatches], const Matrix<F>& left,
                                    const Matrix<F>& right, int columns) {
    typename F::Operand a[kSpan];
    DSTL_UNROLL
    for (int i = 0; i < kSpan; ++i)
      a[i] = F::template load<kLeft, IsTransposed>(at(left, i * kStep, 0));
    DSTL_UNROLL
    for (int j = 0; j < 2 * kSpan; ++j) {
      // The branch also keeps the compiler from starting all the loads at once, and spilling.
      if (F::kHasFullPrecision && j > 0 && j * kStep >= columns) break;
      const auto b = F::template load<kRight, IsTransposed>(at(right, j * kStep, 0));
      DSTL_UNROLL
      for (int i = 0; i < kSpan; ++i) add_step<F>(&total[i * kSpan + j / 2][j % 2 * 8], a[i], b);
    }
  }
};

// The largest tile that a format's registers allow.
template <class F>
constexpr int kTileEdge = F::kUsesTensorCores ? 128 : 64;

// The blocks of a product that share a multiprocessor. While one multiplies, the other can be in
// its epilogue or wait for memory.
template <class F>
constexpr int kResidentBlocks = sizeof(typename F::Scalar) == 4 ? 2 : 1;

// Adds patch · right(step)ᵀ, summed over the patch's two steps, to `total`.
//
// If `right` holds only zeros and ones, the sum of each piece alone has so few bits that it escapes
// truncation. `KeepsPiecesApart` buys that for eight registers.
template <class F, bool KeepsPiecesApart = false, class PatchOperand, class RightOf, class T>
DSTL_DEVICE void add_patch_product(Fragment<T>& total, const PatchOperand& patch, RightOf right) {
  Fragment<T> sum{}, small_sum{};
  DSTL_UNROLL
  for (int step = 0; step < 2; ++step)
    F::accumulate(sum.item, (KeepsPiecesApart ? small_sum : sum).item, patch.step[step],
                  right(step));
  each_entry(sum, [&](int e, int, int) {
    total[e] += (KeepsPiecesApart ? sum[e] + small_sum[e] : sum[e]) * patch.unit[row_slot(e)];
  });
}

// The shape of a block's strips, which lie one below the other.
constexpr int kStripBlockRows = kWarps * kPatchRows;
template <class F>
constexpr int kStripColumns = F::kUsesTensorCores ? 128 : 256 / sizeof(typename F::Scalar);

// A warp multiplies patches that it holds in registers by slabs of a matrix, into a strip of 16
// rows and up to that many fragments. The block's warps share each slab.
template <class F, int Fragments = kStripColumns<F> / kStep, int Certain = 1>
struct StripProduct {
  static constexpr int kFragments = Fragments;

  Fragment<typename F::Scalar> total[Fragments] = {};

  // Whether a matrix of that many columns needs a fragment. The first `Certain` are multiplied even
  // if they are zeros. Without branches between them their instructions overlap, which takes more
  // registers.
  static DSTL_DEVICE bool reaches(int fragment, int columns) {
    return fragment < Certain || fragment * kStep < columns;
  }

  template <class PatchOperand, class Stored>
  DSTL_DEVICE void add(const PatchOperand& patch, const Matrix<Stored>& slab, int columns) {
    DSTL_UNROLL
    for (int f = 0; f < Fragments; ++f) {
      if (!reaches(f, columns)) break;
      add_patch_product<F>(total[f], patch, [&](int step) {
        return Stored::template load<kRight, true>(slab.from(step * kStep, f * kStep));
      });
    }
  }
};

// A block's shared memory for strips, whose slabs have the format `Stored`.
template <class F, class Stored = F>
struct StripMemory {
  static constexpr int kStages = F::kUsesTensorCores ? 3 : 2;  // sm_75 has only 64 KB

  Slab<Stored, kPatchColumns, kStripColumns<F>> slab[kStages];
  PatchScratch<typename F::Scalar> scratch[kWarps];

  // Calls use(row, slab) for each 32 of the first `rows` rows of a matrix. The whole block does.
  template <class Use>
  DSTL_DEVICE void stream(const Matrix<Stored>& matrix, int rows, Use use) {
    pipeline<kStages>(
        rows / kPatchColumns,
        [&](int step, int stage) { slab[stage].fetch(matrix.from(step * kPatchColumns, 0)); },
        [&](int step, int stage) { use(step * kPatchColumns, slab[stage].matrix()); });
  }
};

}  // namespace dstl::cuda
