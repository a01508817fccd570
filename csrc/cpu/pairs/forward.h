// The first step of a panel: from a tile's distances to its kernels and slopes, in place.
#pragma once

#include "cpu/pairs/distances.h"

namespace dstl::DSTL_ISA {

template <class T>
class PairForward {
 public:
  PairForward(const PairPass<T>& pass, const Panel& panel, Tile<T>& tile)
      : pass_(pass), constants_(pass.constants), panel_(panel), tile_(tile) {}

  void run() {
    [[maybe_unused]] const FlushSubnormals flush;
    const Span columns = pass_.weights.common_columns(tile_.rows[0], tile_.rows[1]);
    each_band(tile_.rows[0], tile_.rows[1], [&](Span across, Span down) {
      for (int l = 0; l < constants_.layers; ++l)
        Distances<T>(pass_, l).multiply(across, down,
                                        pass_.slopes(panel_, l, 0, across.begin, down.begin));

      Vector<T> storage[kMaxBlock * kMaxBlock / kLanes<T>];
      const PackedMatrix<T> weight{storage, down.size()}, w = pass_.weights.matrix;
      if (constants_.has_mmd)
        multiply_into(weight, w.from(down.begin, columns.begin),
                      w.from(across.begin, columns.begin), down.size(), across.size(),
                      columns.size());

      // A square on the diagonal holds both (i, j) and (j, i). The rest stands for its mirror too.
      const Index square = tile_.on_diagonal() ? kRowStep : 0;
      const Span rest{across.begin + square, across.end};
      for (Index i = 0; pass_.problem.pairs == DISTINCT_PAIRS && i < square; ++i)
        weight.element(i, i) = 0;
      if (square) tile_.sums.add(evaluate({across.begin, rest.begin}, down, weight));
      if (rest.size() == 0) return;
      tile_.sums.add(evaluate(rest, down, weight.from(square, 0)), 2);
      for (int l = 0; pass_.batch.wants_gradient() && l < constants_.layers; ++l)
        transpose_into(pass_.slopes(panel_, l, 1, down.begin, rest.begin),
                       pass_.slopes(panel_, l, 0, rest.begin, down.begin), rest.size(),
                       down.size());
    });
  }

 private:
  using V = Vector<T>;

  Sums evaluate(Span across, Span down, PackedMatrix<T> weight) {
    const int layers = constants_.layers;
    const bool has_mmd = constants_.has_mmd, has_coral = constants_.has_coral;
    PackedMatrix<T> slopes[MAX_LAYERS];
    for (int l = 0; l < layers; ++l)
      slopes[l] = pass_.slopes(panel_, l, 0, across.begin, down.begin);

    WideSum<T> mmd, coral, coral_magnitude;
    for (Index j = 0; j < across.size(); j += kLanes<T>)
      for (Index i = 0; i < down.size(); i += kPairRows) {
        const Index row = down.begin + i, column = across.begin + j;
        const auto slot = [&](int l) -> Pairs<T>& {
          return *reinterpret_cast<Pairs<T>*>(slopes[l].at(j, i));
        };
        Pairs<T> coral_slope{};
        if (has_coral) {
          CoralSums<V> sums{};
          DSTL_UNROLL
          for (int r = 0; r < kPairRows; ++r) {
            const V both = load(pass_.coral_weight + column) * pass_.coral_weight[row + r];
            coral_slope[r] = coral_pair(constants_, slot(0)[r], both, sums);
          }
          coral.add(sums.sum);
          coral_magnitude.add(sums.magnitude);
        }
        if (!has_mmd) {
          slot(0) = coral_slope;
          continue;
        }
        PairMask close[MAX_LAYERS];
        for (int l = 0; l < layers; ++l)
          close[l] = Distances<T>(pass_, l).finish(row, column, slot(l));
        mmd.add(mmd_term<SimdMath<T>>(constants_, *reinterpret_cast<Pairs<T>*>(weight.at(j, i)),
                                      slot,
                                      [&](int l, const Pairs<T>& value) { slot(l) = value; }));
        if (has_coral) {
          DSTL_UNROLL
          for (int r = 0; r < kPairRows; ++r) slot(0)[r] += coral_slope[r];
        }
        for (int l = 0; l < layers; ++l)
          if (close[l]) extract_close_pairs(l, row, column, close[l], slot(l));
      }
    return {mmd.total(), coral.total(), coral_magnitude.total()};
  }

  // Moves close pairs from G to the tile's list. The diagonal is dropped: z_i − z_i is 0, but the
  // product would leave the rounding error of its large slope.
  __attribute__((noinline)) void extract_close_pairs(int l, Index row, Index column, PairMask close,
                                                     Pairs<T>& slopes) {
    ClosePair<T>* const list = tile_.close_pairs(l);
    const Index first_column = tile_.rows[0].begin, first_row = tile_.rows[1].begin;
    int count = tile_.close_count[l];
    each_pair<T>(row, column, close, slopes, [&](Index i, Index j, T& slope) {
      if (i < j)
        list[count++] = {{std::uint16_t(j - first_column), std::uint16_t(i - first_row)}, slope};
      slope = 0;
    });
    tile_.close_count[l] = count;
  }

  const PairPass<T>& pass_;
  const KernelConstants<T>& constants_;
  const Panel& panel_;
  Tile<T>& tile_;
};

}  // namespace dstl::DSTL_ISA
