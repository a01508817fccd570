// The squared distances of a rectangle of pairs, which every reduction starts from.
#pragma once

#include "common/pair.h"
#include "cpu/pairs/differences.h"
#include "cpu/pairs/tiling.h"

namespace dstl::DSTL_ISA {

// Four rows against one vector of columns, which are worked on in step to hide their latencies.
constexpr int kPairRows = 4;
template <class T>
using Pairs = Pack<Vector<T>, kPairRows>;
using PairMask = std::uint64_t;  // a bit for each of Pairs

// Calls visit(row, column, a reference to its entry) for each pair of a mask.
template <class T, class Visit>
DSTL_SHARED void each_pair(Index row, Index column, PairMask mask, Pairs<T>& pairs, Visit visit) {
  for (; mask; mask &= mask - 1) {
    const unsigned bit = __builtin_ctzll(mask);
    visit(row + bit / kLanes<T>, column + bit % kLanes<T>, reinterpret_cast<T*>(&pairs)[bit]);
  }
}

template <class T>
class Distances {
 public:
  Distances(const PairPass<T>& pass, int l) : pass_(pass), l_(l), layer_(pass.layer[l]) {}

  // The first step, on a whole rectangle: r_i · r_j, or for narrow rows the distances themselves.
  void multiply(Span across, Span down, PackedMatrix<T> out) const {
    if (layer_.form == Form::kDifferences) return subtract(across, down, out);
    if (layer_.splits == 0)
      layer_.by_row.gram_into(out, across, down, pass_.features[l_].width, false);
    for (int s = 1; s < layer_.splits; ++s)
      add_into(out, layer_.partial[s].from(across.begin, down.begin), across.size(), down.size());
  }

  // The second step turns those into distances, and returns which pairs are close.
  DSTL_SHARED PairMask finish(Index row, Index column, Pairs<T>& pairs) const {
    if (layer_.form == Form::kDifferences) return 0;
    const LayerConstants<T>& constants = pass_.constants.layer[l_];
    if (!constants.is_radial) {
      for (Vector<T>& product : pairs.item) product *= -2;
      return 0;
    }
    const Vector<T> column_norms = load(layer_.norm + column);
    const LaneIndex<T>* const group = layer_.groups.of_row;
    PairMask close = 0;
    DSTL_UNROLL
    for (int r = 0; r < kPairRows; ++r) {
      const Vector<T> norms = column_norms + layer_.norm[row + r];
      Vector<T> terms = norms;
      if (layer_.uses_groups)
        terms = *layer_.terms_by_group.at(column, group[row + r]) +
                look_up<MAX_GROUPS>(layer_.terms_by_row + (row + r) * MAX_GROUPS,
                                    (Bits<T>)load(group + column));
      pairs[r] = greater(terms - 2 * pairs[r], Vector<T>{});
      close |= PairMask(lanes_below<T>(pairs[r], close_limit(norms, constants))) << r * kLanes<T>;
    }
    if (close) correct(row, column, close, pairs);
    return close;
  }

 private:
  void subtract(Span across, Span down, PackedMatrix<T> out) const {
    const PackedMatrix<T> x = layer_.by_row.full;
    for (Index j = 0; j < across.size(); j += kLanes<T>)
      for (Index i = 0; i < down.size(); i += kBlockRows) {
        Vector<T> sum[kBlockRows] = {};
        for (Index k = 0; k < pass_.features[l_].width; ++k) {
          DSTL_UNROLL
          for (int r = 0; r < kBlockRows; ++r) {
            const Vector<T> difference =
                *x.at(across.begin + j, k) -
                x.element(down.begin + i + r / kLanes<T> * kLanes<T>, k, r % kLanes<T>);
            sum[r] += difference * difference;
          }
        }
        std::copy_n(sum, kBlockRows, out.at(j, i));
      }
  }

  // A row is close to itself. A padding row is close to none, as it has no row to take.
  __attribute__((noinline)) void correct(Index row, Index column, PairMask& close,
                                         Pairs<T>& pairs) const {
    const Features<T>& features = pass_.features[l_];
    const T scale = pass_.constants.layer[l_].scale;
    each_pair<T>(row, column, close, pairs, [&](Index i, Index j, T& distance) {
      if (greater(i, j) >= pass_.batch.total_rows())
        close &= ~(PairMask(1) << ((i - row) * kLanes<T> + j - column));
      else
        distance = i == j ? 0
                          : exact_distance(features, pass_.weights.order[i], pass_.weights.order[j],
                                           scale);
    });
  }

  const PairPass<T>& pass_;
  const int l_;
  const PackedLayer<T>& layer_;
};

// Calls visit(across, down, distances, thread) for each tile of the upper triangle that
// `is_wanted`, in a pass of one layer that keeps no panel. On the diagonal only the upper bands are
// filled in.
template <class T, class Filter, class Visit>
void each_tile_of_distances(const PairPass<T>& pass, Filter is_wanted, Visit visit) {
  const Span all{0, pass.tiling.rows};
  const Index block = pass.tiling.block;
  std::vector<std::pair<Span, Span>> tiles;
  const auto flush = [&] {
    pass.tiling.team.each(tiles.size(), [&](Index t, int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      const auto [columns, rows] = tiles[t];
      LocalMatrix<T, kMaxBlock, kMaxBlock> tile;
      const Distances<T> distances(pass, 0);
      each_band(columns, rows, [&, columns = columns, rows = rows](Span across, Span down) {
        const PackedMatrix<T> band =
            tile.matrix().from(across.begin - columns.begin, down.begin - rows.begin);
        distances.multiply(across, down, band);
        for (Index j = 0; j < across.size(); j += kLanes<T>)
          for (Index i = 0; i < down.size(); i += kPairRows)
            distances.finish(down.begin + i, across.begin + j,
                             *reinterpret_cast<Pairs<T>*>(band.at(j, i)));
      });
      visit(columns, rows, tile.matrix(), thread);
    });
    tiles.clear();
  };
  for (Index i = 0; i < all.runs(block); ++i) {
    for (Index j = i; j < all.runs(block); ++j)
      if (is_wanted(all.run(j, block), all.run(i, block)))
        tiles.emplace_back(all.run(j, block), all.run(i, block));
    if (tiles.size() >= 4096) flush();  // so that the list stays short
  }
  flush();
}

}  // namespace dstl::DSTL_ISA
