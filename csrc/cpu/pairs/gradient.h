// The second step of a panel: a block of rows adds Σ_j G_ij (z_i − z_j) to its gradient, one run of
// features at a time.
#pragma once

#include "cpu/pairs/differences.h"
#include "cpu/pairs/tiling.h"

namespace dstl::DSTL_ISA {

// One thread's working memory.
template <class T>
struct GradientWorkspace {
  Neighbour<T>* neighbours;  // a tile's worth
  T* spare_row;              // takes the gradient of padding rows
};

template <class T>
class PairGradient {
 public:
  PairGradient(const PairPass<T>& pass, const Panel& panel, int l, int side, Span rows,
               GradientWorkspace<T> workspace)
      : pass_(pass), panel_(panel), l_(l), side_(side), rows_(rows), workspace_(workspace) {
    for (Index i = rows.begin; i < rows.end; ++i)
      out_[i - rows.begin] = i < pass.batch.total_rows()
                                 ? pass.features[l].gradient(pass.weights.order[i])
                                 : workspace.spare_row;
  }

  void add_products(Span columns) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const Span partners = panel_.rows[1 - side_];
    // The gradient starts uninitialised. Each row is first met on side 0 of the top row of panels.
    bool unwritten = side_ == 0 && partners.begin == 0;
    for (Index b = 0; b < partners.runs(pass_.tiling.block); ++b) {
      const Span block = partners.run(b, pass_.tiling.block);
      if (pass_.weights.has_zero_weight(rows_, block)) continue;
      unwritten ? add_block<false>(block, columns) : add_block<true>(block, columns);
      unwritten = false;
    }
    for (Index i = 0; unwritten && i < rows_.size(); ++i)
      std::fill(out_[i] + columns.begin, out_[i] + columns.end, 0);
  }

  // Adds the tile's close pairs that have a row in this block, grouped by that row.
  void add_close_pairs(const Tile<T>& tile, Span columns) const {
    const ClosePair<T>* const pairs = tile.close_pairs(l_);
    const T scale = pass_.constants.layer[l_].scale, unit = pass_.constants.layer[l_].gradient_unit;
    for (int end = 0; end < 2; ++end) {
      if (tile.rows[end].begin != rows_.begin) continue;
      const Span others = tile.rows[1 - end];
      const T* other[kMaxBlock];
      for (Index j = others.begin; j < lesser(others.end, pass_.batch.total_rows()); ++j)
        other[j - others.begin] = pass_.given_row(l_, j) + columns.begin;
      int count[kMaxBlock] = {};
      for (const ClosePair<T>* pair = pairs; pair != pairs + tile.close_count[l_]; ++pair) {
        const int own = pair->row[end];
        workspace_.neighbours[own * kMaxBlock + count[own]++] = {other[pair->row[1 - end]],
                                                                 pair->slope};
      }
      for (Index i = 0; i < rows_.size(); ++i)
        if (count[i])
          exact_gradient(pass_.given_row(l_, rows_.begin + i) + columns.begin,
                         workspace_.neighbours + i * kMaxBlock, count[i], columns.size(), scale,
                         [unit, out = out_[i] + columns.begin](Index k, Index lanes, V product) {
                           store(out + k, load(out + k, lanes) + product * unit, lanes);
                         });
    }
  }

 private:
  using V = Vector<T>;

  // z_i Σ_j G_ij and Σ_j G_ij z_j nearly cancel. Subtracting them after each block of partners,
  // while both are small, keeps the rounding error small too.
  template <bool Add>
  void add_block(Span block, Span columns) const {
    const PackedMatrix<T> slopes = pass_.slopes(panel_, l_, side_, rows_.begin, block.begin);
    T slope_sum[kMaxBlock];
    for (Index i = 0; i < rows_.size(); i += kLanes<T>)
      store(slope_sum + i, sum_strip<T>(slopes.at(i, 0), block.size()));

    const PackedMatrix<T> z = pass_.layer[l_].by_feature;
    const T unit = pass_.constants.layer[l_].gradient_unit;
    const auto sweep = [&](Index first, Index length, auto lanes) {
      multiply(slopes, z.from(first, block.begin), rows_.size(), length, block.size(),
               [=, &slope_sum, own = z.from(first, rows_.begin), out = out_](Index i, Index k,
                                                                             V product) {
                 T* const to = out[i] + first + k;
                 const V sum = (slope_sum[i] * *own.at(k, i) - product) * unit;
                 store(to, Add ? load(to, lanes(k)) + sum : sum, lanes(k));
               });
    };
    // The last few vectors go apart, so that the others' stores need no mask.
    const Index tail = columns.size() % kLanes<T> ? (columns.size() - 1) % (3 * kLanes<T>)+1 : 0;
    sweep(columns.begin, columns.size() - tail, [](Index) { return kLanes<T>; });
    if (tail) sweep(columns.end - tail, tail, [tail](Index k) { return tail - k; });
  }

  const PairPass<T>& pass_;
  const Panel& panel_;
  const int l_, side_;
  const Span rows_;
  const GradientWorkspace<T> workspace_;
  T* out_[kMaxBlock];
};

}  // namespace dstl::DSTL_ISA
