// The second step of a panel: a block of rows adds Σ_j G_ij (z_i − z_j) to its gradient. With the
// groups of groups.h, and S_ih for the sum of G_ij over group h, that is
//
//   r_i Σ_j G_ij  −  Σ_j G_ij r_j  +  Σ_h S_ih (μ_g − μ_h)
#pragma once

#include "cpu/pairs/differences.h"
#include "cpu/pairs/tiling.h"

namespace dstl::DSTL_ISA {

// So many features of a block stay in L2 beside the operands.
template <class T>
constexpr Index kGradientRun = 1536 / sizeof(T);

// One thread's working memory.
template <class T>
struct alignas(kCacheLine) GradientWorkspace {
  Neighbour<T>* neighbours;  // a tile's worth
  PackedMatrix<T> total;     // a block's gradient in a run of features, which lie across
  QuantisedMatrix slopes;    // a block's, against the whole panel
  double terms[MAX_LAYERS];  // Σ G_ij² ‖r_j‖² of all products with 16 bits so far
};

template <class T>
class PairGradient {
 public:
  // `is_first` says that the gradient of these rows is still uninitialised.
  PairGradient(const PairPass<T>& pass, const Panel<T>& panel, int l, int side, Span rows,
               bool is_first, GradientWorkspace<T>& workspace)
      : pass_(pass),
        layer_(pass.layer[l]),
        l_(l),
        rows_(rows),
        partners_(panel.rows[1 - side]),
        slopes_(panel.slopes(l, side, rows.begin, partners_.begin)),
        is_first_(is_first),
        workspace_(workspace) {
    if (layer_.form != Form::kDifferences) sum_slopes();
  }

  // Adds everything but the close pairs, in one run of features. The sums are gathered in packed
  // form, since the caller's rows often lie a power of two apart and would evict each other.
  void add_products(Span columns) const {
    if (layer_.form == Form::kDifferences) return add_differences(columns);
    bool adds = false;
    each_block([&](Span block, Index b) {
      std::exchange(adds, true) ? add_block<true>(block, slope_sum_[b], columns)
                                : add_block<false>(block, slope_sum_[b], columns);
    });
    if (!adds) clear(workspace_.total, columns.size(), rows_.size());
    if (layer_.uses_groups)
      multiply(
          group_factors_.matrix(), layer_.groups.offsets.from(columns.begin, 0), rows_.size(),
          columns.size(), layer_.groups.count,
          [total = workspace_.total](Index i, Index k, V product) { *total.at(k, i) -= product; });
    for (Index i = rows_.begin; i < lesser(rows_.end, pass_.batch.total_rows()); ++i)
      write_row(i, columns);
  }

  // Adds the tile's close pairs that have a row in this block, grouped by that row.
  void add_close_pairs(const Tile<T>& tile, Span columns) const {
    const Features<T>& features = pass_.features[l_];
    const ClosePair<T>* const pairs = tile.close_pairs(l_);
    for (int end = 0; end < 2; ++end) {
      if (tile.rows[end].begin != rows_.begin) continue;
      const Index* const others = pass_.weights.order + tile.rows[1 - end].begin;
      int count[kMaxBlock] = {};
      for (const ClosePair<T>* pair = pairs; pair != pairs + tile.close_count[l_]; ++pair) {
        const int own = pair->row[end];
        workspace_.neighbours[own * kMaxBlock + count[own]++] = {
            features.row(others[pair->row[1 - end]]), pair->slope};
      }
      for (Index i = 0; i < rows_.size(); ++i)
        if (count[i])
          add_exact_gradient(features, pass_.weights.order[rows_.begin + i],
                             workspace_.neighbours + i * kMaxBlock, count[i], columns,
                             pass_.constants.layer[l_]);
    }
  }

 private:
  using V = Vector<T>;

  // Calls visit(block, its number) for the blocks of partners whose tile was computed.
  template <class Visit>
  DSTL_SHARED void each_block(Visit visit) const {
    for (Index b = 0; b < partners_.runs(pass_.tiling.block); ++b) {
      const Span block = partners_.run(b, pass_.tiling.block);
      if (!pass_.weights.has_zero_weight(rows_, block)) visit(block, b);
    }
  }
  DSTL_SHARED PackedMatrix<T> slopes_of(Span block) const {
    return slopes_.from(0, block.begin - partners_.begin);
  }

  // Finds Σ_j G_ij for each block of partners, and the factors of the groups' offsets.
  void sum_slopes() {
    const Groups<T>& groups = layer_.groups;
    const PackedMatrix<T> factors = group_factors_.matrix();
    if (layer_.uses_groups) clear(factors, rows_.size(), groups.count);
    const bool is_radial = pass_.constants.layer[l_].is_radial;
    each_block([&](Span block, Index b) {
      const PackedMatrix<T> slopes = slopes_of(block);
      for (Index i = 0; i < rows_.size(); i += kLanes<T>)
        store(slope_sum_[b] + i, is_radial ? sum_strip<T>(slopes.at(i, 0), block.size()) : V{});
      if constexpr (sizeof(T) == 4)
        if (layer_.form == Form::kHalfProducts)
          workspace_.slopes.from(0, block.begin - partners_.begin)
              .assign(slopes, rows_.size(), block.size());
      if (!layer_.uses_groups) return;
      LocalMatrix<T, kMaxBlock, MAX_GROUPS> local;
      clear(local.matrix(), rows_.size(), groups.count);
      for (Index j = 0; j < block.size(); ++j)
        for (Index i = 0, group = groups.of_row[block.begin + j]; i < rows_.size(); i += kLanes<T>)
          *local.matrix().at(i, group) += *slopes.at(i, j);
      add_into(factors, local.matrix(), rows_.size(), groups.count);
    });

    // Σ_h S_ih (μ_g − μ_h) = −Σ_h factor_ih μ_h, where a row's own group takes minus the others'
    // sum.
    for (Index i = 0; layer_.uses_groups && i < rows_.size(); i += kLanes<T>) {
      const auto own = (Bits<T>)load(groups.of_row + rows_.begin + i);
      V others{};
      for (int h = 0; h < groups.count; ++h) others += own == h ? V{} : *factors.at(i, h);
      for (int h = 0; h < groups.count; ++h)
        *factors.at(i, h) = own == h ? -others : *factors.at(i, h);
    }
  }

  template <bool Add>
  void add_block(Span block, const T* slope_sum, Span columns) const {
    const auto add = [total = workspace_.total](Index i, Index k, V sum)
                         DSTL_INLINE { *total.at(k, i) = Add ? *total.at(k, i) + sum : sum; };
    if constexpr (sizeof(T) == 4)
      if (layer_.form == Form::kHalfProducts) {
        const QuantisedMatrix slopes = workspace_.slopes.from(0, block.begin - partners_.begin);
        const QuantisedMatrix r = layer_.by_feature.half.from(columns.begin, block.begin);
        workspace_.terms[l_] +=
            slopes.square_norm(rows_.size()) * r.square_norm(columns.size()) / block.size();
        return multiply(slopes, r, rows_.size(), columns.size(), block.size(),
                        [=](Index i, Index k, V product) DSTL_INLINE { add(i, k, -product); });
      }
    // r_i Σ_j G_ij and Σ_j G_ij r_j nearly cancel. Subtracting them after each block of partners,
    // while both are small, keeps the rounding error small too.
    const PackedMatrix<T> r = layer_.by_feature.full.from(columns.begin, 0);
    multiply(slopes_of(block), r.from(0, block.begin), rows_.size(), columns.size(), block.size(),
             [=, own = r.from(0, rows_.begin)](Index i, Index k, V product)
                 DSTL_INLINE { add(i, k, slope_sum[i] * *own.at(k, i) - product); });
  }

  void write_row(Index i, Span columns) const {
    const Features<T>& features = pass_.features[l_];
    const auto write = [&](auto own_term) {
      each_vector<T>(columns,
                     [&, total = workspace_.total.from(0, i - rows_.begin), adds = !is_first_,
                      out = features.gradient(pass_.weights.order[i]),
                      unit = pass_.constants.layer[l_].gradient_unit](Index k, auto count) {
                       const V sum = own_term(*total.at(k - columns.begin, 0), k, count) * unit;
                       store(out + k, adds ? load(out + k, count) + sum : sum, count);
                     });
    };
    if (layer_.form == Form::kProducts) return write([](V total, Index, Index) { return total; });

    // Beside 16-bit products, r_i Σ_j G_ij comes from the caller's row. A rounding error in r_i
    // would not average out over j.
    T slope_sum = 0;
    each_block([&](Span, Index b) { slope_sum += slope_sum_[b][i - rows_.begin]; });
    features.with_row(pass_.weights.order[i], [&](auto* row) {
      write([=, centre = layer_.groups.centre[layer_.groups.of_row[i]],
             scale = pass_.constants.layer[l_].scale](V total, Index k, Index count) {
        return total + centre.offset_of(row, k, count) * scale * slope_sum;
      });
    });
  }

  // For narrow rows a vector holds one feature of several rows, and nothing cancels.
  void add_differences(Span columns) const {
    const PackedMatrix<T> x = layer_.by_row.full;
    for (Index i = 0; i < rows_.size(); i += kLanes<T>)
      for (Index k = columns.begin; k < columns.end; ++k) {
        const V own = *x.at(rows_.begin + i, k);
        V total{};
        each_block([&](Span block, Index) {
          const V* slope = slopes_of(block).at(i, 0);
          constexpr int kChains = lesser(8, kLanes<T>);
          V part[kChains] = {};
          for (Index j = block.begin; j < block.end; j += kLanes<T>, slope += kLanes<T>) {
            DSTL_UNROLL
            for (int c = 0; c < kLanes<T>; ++c)
              part[c % kChains] += slope[c] * (own - x.element(j, k, c));
          }
          DSTL_UNROLL
          for (int c = 1; c < kChains; ++c) part[0] += part[c];
          total += part[0];
        });
        total *= pass_.constants.layer[l_].gradient_unit;
        for (Index r = 0, row = rows_.begin + i;
             r < lesser<Index>(kLanes<T>, pass_.batch.total_rows() - row); ++r) {
          T& out = pass_.features[l_].gradient(pass_.weights.order[row + r])[k];
          out = (is_first_ ? 0 : out) + total[r];
        }
      }
  }

  const PairPass<T>& pass_;
  const PackedLayer<T>& layer_;
  const int l_;
  const Span rows_, partners_;
  const PackedMatrix<T> slopes_;
  const bool is_first_;
  GradientWorkspace<T>& workspace_;
  T slope_sum_[kMaxPanelBlocks][kMaxBlock];
  mutable LocalMatrix<T, kMaxBlock, MAX_GROUPS> group_factors_;
};

}  // namespace dstl::DSTL_ISA
