// The squared distances of a rectangle of pairs, which every reduction starts from.
#pragma once

#include "common/pair.h"
#include "cpu/pairs/differences.h"
#include "cpu/pairs/tiling.h"

namespace dstl::DSTL_ISA {

// A few rows against one vector of columns, which are worked on in step to hide their latencies.
template <class T>
using Pairs = Pack<Vector<T>, kBlockRows>;

// Which pairs of a strip are close: for each of its rows, a bit for each column.
struct CloseMask {
  std::uint16_t of_row[kMaxBlock];
  bool any = false;

  // Calls visit(row, lane) for each of them.
  template <class Visit>
  void each(Index rows, Visit visit) {
    for (Index i = 0; any && i < rows; ++i)
      for (unsigned lanes = of_row[i]; lanes; lanes &= lanes - 1) visit(i, __builtin_ctz(lanes));
  }
};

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

  // The second step turns one strip of those into distances, and finds the close pairs.
  void finish(Index column, Span down, Vector<T>* strip, CloseMask& close) const {
    close.any = false;
    if (layer_.form == Form::kDifferences) return;
    if (!pass_.constants.layer[l_].is_radial) {
      for (Index i = 0; i < down.size(); ++i) strip[i] *= -2;
      return;
    }
    layer_.uses_groups ? add_terms<true>(column, down, strip, close)
                       : add_terms<false>(column, down, strip, close);

    const Features<T>& features = pass_.features[l_];
    const Index* const order = pass_.weights.order;
    close.each(down.size(), [&](Index i, int lane) {
      const Index row = down.begin + i, partner = column + lane;
      const bool is_padding = greater(row, partner) >= pass_.batch.total_rows();
      if (is_padding) close.of_row[i] &= ~(1 << lane);
      strip[i][lane] = is_padding || row == partner
                           ? 0
                           : exact_distance(features, order[row], order[partner],
                                            pass_.constants.layer[l_].scale);
    });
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

  // A distance that rounds below 0 needs no clamp, since its pair is close.
  template <bool UsesGroups>
  DSTL_SHARED void add_terms(Index column, Span down, Vector<T>* strip, CloseMask& close) const {
    // No kernel counts as smooth here, since source and target rows do not alternate.
    const CloseRule<T> rule{pass_.constants.layer[l_].narrowest, pass_.constants.layer[l_].reach};
    const T *const norm = layer_.norm, *const terms_by_row = layer_.terms_by_row;
    const LaneIndex<T>* const group = layer_.groups.of_row;
    const Vector<T> column_norms = load(norm + column);
    const auto column_groups = (Bits<T>)load(group + column);
    const Vector<T>* const column_terms =
        UsesGroups ? layer_.terms_by_group.at(column, 0) : nullptr;
    unsigned any = 0;
    for (Index i = 0, row = down.begin; row < down.end; ++i, ++row) {
      const Vector<T> norms = column_norms + norm[row];
      Vector<T> terms = norms;
      if (UsesGroups)
        terms = column_terms[group[row]] +
                look_up<MAX_GROUPS>(terms_by_row + row * MAX_GROUPS, column_groups);
      const Vector<T> distance = strip[i] = terms - 2 * strip[i];
      any |= close.of_row[i] = lanes_below<T>(distance, rule.limit(norms));
    }
    close.any = any;
  }

  const PairPass<T>& pass_;
  const int l_;
  const PackedLayer<T>& layer_;
};

// Calls visit(the distances of a tile of the upper triangle), in a pass of one layer that keeps no
// panel. On the diagonal only the upper bands are filled in.
template <class T, class Visit>
void with_tile_of_distances(const PairPass<T>& pass, Span columns, Span rows, Visit visit) {
  [[maybe_unused]] const FlushSubnormals flush;
  LocalMatrix<T, kMaxBlock, kMaxBlock> tile;
  const Distances<T> distances(pass, 0);
  each_band(columns, rows, [&](Span across, Span down) {
    const PackedMatrix<T> band =
        tile.matrix().from(across.begin - columns.begin, down.begin - rows.begin);
    distances.multiply(across, down, band);
    CloseMask close;
    for (Index j = 0; j < across.size(); j += kLanes<T>)
      distances.finish(across.begin + j, down, band.at(j, 0), close);
  });
  visit(tile.matrix());
}

// Calls visit(across, down, distances, thread) for each such tile that `is_wanted`.
template <class T, class Filter, class Visit>
void each_tile_of_distances(const PairPass<T>& pass, Filter is_wanted, Visit visit) {
  const Span all{0, pass.tiling.rows};
  const Index block = pass.tiling.block;
  std::vector<std::pair<Span, Span>> tiles;
  const auto flush = [&] {
    pass.tiling.team.each(tiles.size(), [&](Index t, int thread) {
      const Span columns = tiles[t].first, rows = tiles[t].second;
      with_tile_of_distances(pass, columns, rows,
                             [&](PackedMatrix<T> tile) { visit(columns, rows, tile, thread); });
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
