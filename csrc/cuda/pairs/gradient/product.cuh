// A panel times a matrix, P = G · R, for one block's rows and one strip of R's columns.
//
// The block walks along its row of tiles. Left of the diagonal those are not stored, so it takes
// their mirror images and lets the operand's load transpose them. It also sums each row of G over
// the partners of each group, S, as a product with a matrix of zeros and ones.
#pragma once

#include "cuda/pairs/gradient/finish.cuh"
#include "cuda/pairs/panel.cuh"

namespace dstl::cuda {

template <class F, int Edge>
struct PanelProduct {
  using T = typename F::Scalar;
  using Product = TileProduct<F, Edge, F::kHasFullPrecision>;  // a slab must fit into a tile
  static constexpr int kDepth = Product::kDepth, kSlabsPerTile = Edge / kDepth;

  using LeftSlab = typename Product::template SlabOf<false>;
  using RightSlab = typename Product::template SlabOf<true>;
  template <int Stages>
  struct Stage {
    typename Product::template SlabOf<false, Stages> left;
    typename Product::template SlabOf<true, Stages> right;
  };
  using Results = GradientSums<T, Edge, Edge>;
  template <int Stages>
  union MemoryOf {
    Stage<Stages> stages[Stages];
    Results results;
  };
  using Memory = MemoryOf<kStages>;

  // The last fragment is S, of which a warp holds 16 rows.
  Fragment<T> total[Product::kFragments + 1] = {};

  // `row` is the block's first position, and `right` begins at the first of `partners`. Without
  // `group_at`, each column of S is the sum over all partners.
  DSTL_DEVICE void add(Memory& memory, const Panel<F, Edge>& panel, int l, int row, Span partners,
                       const Matrix<F>& right, const int* group_at) {
    __shared__ int offsets[kMostPartners / Edge];
    __shared__ T units[kMostPartners / Edge];
    const int own_partner = partners.begin + threadIdx.x * Edge;
    const int own_tile = panel.tile_at(lesser(row, own_partner), greater(row, own_partner));
    const T own_unit = own_partner < partners.end ? panel.units[l][own_tile] : 0;
    if (own_partner < partners.end) offsets[threadIdx.x] = own_tile * panel.tile_bytes;

    // A slab is a stack of squares of kDepth × kDepth. They lie one below the other in a tile, and
    // side by side in its mirror image.
    constexpr int kTilePitch = Edge * F::kBytes, kDown = kDepth * kTilePitch,
                  kAcross = kDepth * F::kBytes;
    const int mirrored_steps = (row - partners.begin) / kDepth;
    const char* const tiles =
        panel.tiles[l] + LeftSlab::own_row() % kDepth * kTilePitch + LeftSlab::own_offset();
    SlabCursor<RightSlab, true> of_right(right);
    const auto fetch = [&](unsigned step, int stage) {
      const bool is_mirrored = int(step) < mirrored_steps;
      const int to_next_square = is_mirrored ? kAcross : kDown,
                to_next_slab = is_mirrored ? kDown : kAcross;
      const char* const first =
          tiles + (offsets[step / kSlabsPerTile] + step % kSlabsPerTile * to_next_slab +
                   LeftSlab::own_row() / kDepth * to_next_square);
      memory.stages[stage].left.fetch(
          [&](int i) { return first + (i / kDepth * to_next_square + i % kDepth * kTilePitch); });
      of_right.fetch_next(memory.stages[stage].right);
      if (step == 0 && own_partner < partners.end) units[threadIdx.x] = own_unit;
    };
    pipeline(partners.size() / kDepth, fetch, [&](unsigned step, int stage) {
      const int* const groups = group_at ? group_at + partners.begin + step * kDepth : nullptr;
      const T unit = units[step / kSlabsPerTile];
      if (int(step) < mirrored_steps)
        add_slab<true>(memory.stages[stage], right.columns, groups, unit);
      else
        add_slab<false>(memory.stages[stage], right.columns, groups, unit);
    });
  }

  // The whole block moves P and S into shared memory.
  DSTL_DEVICE void park(Results& results) const {
    Product::park(total, results.products.view());
    if (warp() < Edge / kStep)
      results.by_group().store(warp() * kStep, 0, total[Product::kFragments]);
    __syncthreads();
  }

 private:
  template <bool IsMirrored>
  DSTL_DEVICE void add_slab(Stage<kStages>& stage, int columns, const int* groups, T unit) {
    const auto left = [&](unsigned row, int depth) {
      const Matrix<F> slab = stage.left.matrix();
      return F::template load<kLeft, IsMirrored>(
          IsMirrored ? slab.from(row / kDepth * kDepth + depth, row % kDepth)
                     : slab.from(row, depth));
    };
    Product::template add_slab<true>(total, left, stage.right.matrix(), kDepth, columns, unit);
    if (warp() >= Edge / kStep) return;
    const auto add_sums = [&](auto is_set) {
      DSTL_UNROLL
      for (int k = 0; k < kDepth; k += kStep) {
        Fragment<T> part{};
        F::accumulate(part, left(warp() * kStep, k),
                      F::indicator([&](int group, int j) { return is_set(group, k + j); }));
        each_entry([&](int e, int, int) { total[Product::kFragments][e] += unit * part[e]; });
      }
    };
    if (groups)
      add_sums([&](int group, int j) { return groups[j] == group; });
    else
      add_sums([](int, int) { return true; });
  }
};

}  // namespace dstl::cuda
