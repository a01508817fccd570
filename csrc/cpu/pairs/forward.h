// The first step of a tile: from z zᵀ to distances, kernels and slopes, in place and in cache.
#pragma once

#include "common/pair.h"
#include "cpu/pairs/differences.h"
#include "cpu/pairs/tiling.h"
#include "cpu/runtime/exponential.h"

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
      for (int l = 0; l < constants_.layers; ++l) multiply_rows(l, across, down);

      V storage[kMaxBlock * kMaxBlock / kLanes<T>];
      const PackedMatrix<T> weight{storage, down.size()}, matrix = pass_.weights.matrix;
      if (constants_.has_mmd)
        multiply_into(weight, matrix.from(down.begin, columns.begin),
                      matrix.from(across.begin, columns.begin), down.size(), across.size(),
                      columns.size());

      // A square on the diagonal holds both (i, j) and (j, i). The rest stands for its mirror too.
      const Index square = tile_.on_diagonal() ? kRowStep : 0;
      const Span rest{across.begin + square, across.end};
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
  static constexpr int kRows = 4;  // vectors of pairs whose kernels are evaluated in step
  using Pairs = Pack<V, kRows>;
  using Mask = std::uint64_t;  // a bit for each of Pairs

  void multiply_rows(int l, Span across, Span down) const {
    const LayerMemory<T>& layer = pass_.layer[l];
    const PackedMatrix<T> products = pass_.slopes(panel_, l, 0, across.begin, down.begin);
    if (layer.splits == 0)
      multiply_into(products, layer.by_row.from(down.begin, 0), layer.by_row.from(across.begin, 0),
                    down.size(), across.size(), pass_.features[l].width);
    for (int s = 1; s < layer.splits; ++s)
      add_into(products, layer.partial[s].from(across.begin, down.begin), across.size(),
               down.size());
  }

  Sums evaluate(Span across, Span down, PackedMatrix<T> weight) {
    const int layers = constants_.layers;
    const bool has_mmd = constants_.has_mmd, has_coral = constants_.has_coral;
    PackedMatrix<T> slopes[MAX_LAYERS];
    for (int l = 0; l < layers; ++l)
      slopes[l] = pass_.slopes(panel_, l, 0, across.begin, down.begin);

    WideSum<T> mmd, coral, coral_magnitude;
    for (Index j = 0; j < across.size(); j += kLanes<T>)
      for (Index i = 0; i < down.size(); i += kRows) {
        const Index row = down.begin + i, column = across.begin + j;
        const auto slot = [&](int l) -> Pairs& {
          return *reinterpret_cast<Pairs*>(slopes[l].at(j, i));
        };
        Pairs coral_slope{};
        if (has_coral) {
          CoralSums<V> sums{};
          coral_slope = coral_slopes(row, column, slot(0), sums);
          coral.add(sums.sum);
          coral_magnitude.add(sums.magnitude);
        }
        if (!has_mmd) {
          slot(0) = coral_slope;
          continue;
        }
        Mask close[MAX_LAYERS];
        for (int l = 0; l < layers; ++l) close[l] = find_distances(l, row, column, slot(l));
        mmd.add(mmd_term<SimdMath<T>>(constants_, *reinterpret_cast<Pairs*>(weight.at(j, i)), slot,
                                      [&](int l, const Pairs& value) { slot(l) = value; }));
        if (has_coral) {
          DSTL_UNROLL
          for (int r = 0; r < kRows; ++r) slot(0)[r] += coral_slope[r];
        }
        for (int l = 0; l < layers; ++l)
          if (close[l]) extract_close_pairs(l, row, column, close[l], slot(l));
      }
    return {mmd.total(), coral.total(), coral_magnitude.total()};
  }

  DSTL_SHARED Pairs coral_slopes(Index row, Index column, const Pairs& products,
                                 CoralSums<V>& sums) const {
    const CoralRow<T*>& all = pass_.coral;
    const CoralRow<V> partners{load(all.weight + column), load(all.fraction + column),
                               load(all.gap_projection + column)};
    Pairs slope;
    DSTL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const CoralRow<T> own{all.weight[row + r], all.fraction[row + r],
                            all.gap_projection[row + r]};
      slope[r] = coral_term(constants_, products[r], own, partners, sums);
    }
    return slope;
  }

  // Turns products into distances, and returns which pairs are close. A row is close to itself. A
  // padding row is close to nothing, since its distance to any row is the sum of their norms.
  DSTL_SHARED Mask find_distances(int l, Index row, Index column, Pairs& slot) const {
    const T* const norm = pass_.layer[l].norm;
    const V column_norms = load(norm + column);
    Mask close = 0;
    DSTL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const V norms = column_norms + norm[row + r];
      const V distance = greater(norms - 2 * slot[r], V{});
      close |= Mask(lanes_below<T>(distance, close_limit(norms, constants_.layer[l])))
               << r * kLanes<T>;
      slot[r] = distance;
    }
    if (close) correct_distances(l, row, column, close, slot);
    return close;
  }

  template <class Visit>
  DSTL_SHARED static void each_pair(Index row, Index column, Mask mask, Pairs& slot, Visit visit) {
    for (; mask; mask &= mask - 1) {
      const unsigned bit = __builtin_ctzll(mask);
      visit(row + bit / kLanes<T>, column + bit % kLanes<T>, reinterpret_cast<T*>(&slot)[bit]);
    }
  }

  __attribute__((noinline)) void correct_distances(int l, Index row, Index column, Mask close,
                                                   Pairs& slot) const {
    const Index width = pass_.features[l].width;
    const T scale = constants_.layer[l].scale;
    each_pair(row, column, close, slot, [&](Index i, Index j, T& distance) {
      distance =
          i == j ? 0 : exact_distance(pass_.given_row(l, i), pass_.given_row(l, j), width, scale);
    });
  }

  // Takes close pairs out of G. That includes the diagonal: z_i − z_i is 0, but the product would
  // leave the rounding error of its large slope.
  __attribute__((noinline)) void extract_close_pairs(int l, Index row, Index column, Mask close,
                                                     Pairs& slot) {
    ClosePair<T>* const list = tile_.close_pairs(l);
    const Index first_column = tile_.rows[0].begin, first_row = tile_.rows[1].begin;
    int count = tile_.close_count[l];
    each_pair(row, column, close, slot, [&](Index i, Index j, T& slope) {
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
