// A panel times a matrix, P = G · R, for one block's rows and one strip of R's columns.
//
// The block walks along its row of tiles. Left of the diagonal those are not stored, so it takes their
// mirror images and lets the operand's load transpose them. It also sums each row of G over the
// partners of each group, S, as a product with a matrix of zeros and ones.
#pragma once

#include "cuda/pairs/panel.cuh"

namespace dstl::cuda {

// R has the format `Right`.
template <class F, int Edge, class Right = F>
struct PanelProduct {
  using T = typename F::Scalar;
  using Product = TileProduct<F, Edge>;
  static constexpr int kDepth = Product::kDepth, kSlabsPerTile = Edge / kDepth;
  static_assert(MAX_GROUPS == kStep, "the sums by group are one fragment");

  struct Stage {
    union {
      typename Product::template SlabOf<false> direct;
      typename Product::template SlabOf<true> mirrored;
    };
    typename Product::template SlabOf<true, Right> right;
  };
  struct Results {
    ParkedTile<T, Edge> products;
    alignas(16) T sums[Edge][MAX_GROUPS];
  };
  union Memory {
    Stage stages[Product::kStages];
    Results results;
  };

  // The last fragment is S, of which a warp holds 16 rows.
  Fragment<T> total[Product::kFragments + 1] = {};

  // `row` is the block's first position, and `right` begins at the first of `partners`. Without
  // `group_at`, each column of S is the sum over all partners.
  DSTL_DEVICE void add(Memory& memory, const Panel<F, Edge>& panel, int l, int row, Span partners,
                       const Matrix<Right>& right, const int* group_at) {
    const auto tile_of = [&](int partner) { return panel.tile_at(lesser(row, partner), greater(row, partner)); };
    __shared__ T units[kMostPanelEdge / Edge];
    const int own_partner = partners.begin + threadIdx.x * Edge;
    const T own_unit = own_partner < partners.end ? panel.units[l][tile_of(own_partner)] : 0;

    const auto fetch = [&](unsigned step, int stage) {
      const int partner = partners.begin + step / kSlabsPerTile * Edge, depth = step % kSlabsPerTile * kDepth;
      const Matrix<F> tile = panel.operand(l, tile_of(partner));
      if (partner < row)
        memory.stages[stage].mirrored.template fetch<false>(tile.from(depth, 0));
      else
        memory.stages[stage].direct.template fetch<false>(tile.from(0, depth));
      memory.stages[stage].right.fetch(right.from(step * kDepth, 0));
      if (step == 0 && own_partner < partners.end) units[threadIdx.x] = own_unit;
    };
    pipeline<Product::kStages>(partners.size() / kDepth, fetch, [&](unsigned step, int stage) {
      Stage& own = memory.stages[stage];
      const int partner = partners.begin + step * kDepth;
      const int* const groups = group_at ? group_at + partner : nullptr;
      const T unit = units[step / kSlabsPerTile];
      if (partner < row)
        add_slab<true>(own.mirrored.matrix(), own.right.matrix(), right.columns, groups, unit);
      else
        add_slab<false>(own.direct.matrix(), own.right.matrix(), right.columns, groups, unit);
    });
  }

  // The whole block moves P and S into shared memory.
  DSTL_DEVICE void park(Results& results) const {
    Product::park(total, results.products.view());
    if (warp() < Edge / kStep)
      PlainTile<T>{results.sums[0], MAX_GROUPS}.store(warp() * kStep, 0, total[Product::kFragments]);
    __syncthreads();
  }

 private:
  template <bool IsMirrored>
  DSTL_DEVICE void add_slab(const Matrix<F>& left, const Matrix<Right>& right, int columns, const int* groups, T unit) {
    Product::template add_slab<IsMirrored, true>(total, left, right, kDepth, columns, unit);
    if (warp() >= Edge / kStep) return;
    const auto add_sums = [&](auto is_set) {
      DSTL_UNROLL
      for (int k = 0; k < kDepth; k += kStep) {
        Fragment<T> part{};
        F::accumulate(part, F::template load<kLeft, IsMirrored>(Product::template at<IsMirrored>(left, warp() * kStep, k)),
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
