// The block sums of K: see Backend.sum_blocks in dstl_ops/backends/interface.py.
//
// A thread takes a tile of distances, and goes down each strip of it one bin of rows at a time.
// Each scale keeps a vector of column sums, which float64 takes over at the end of the bin or the
// tile.
#pragma once

#include "cpu/pairs/distances.h"

namespace dstl::DSTL_ISA {

template <class T>
class BlockSums {
 public:
  BlockSums(const PairPass<T>& pass, const Bins& bins, Scratch& scratch)
      : pass_(pass),
        layer_(pass.constants.layer[0]),
        bins_(bins),
        size_(layer_.count * bins.count * bins.count),
        of_thread_(scratch.zeros<double>(pass.tiling.team.threads * size_)),
        shift_(scratch.take<T>(layer_.count)) {
    for (int u = 0; u < layer_.count; ++u) shift_[u] = typical_term(pass.constants, u);
  }

  void run() const {
    each_tile_of_distances(
        pass_, [&](Span, Span down) { return pass_.plan.covers(down.begin / pass_.tiling.block); },
        [&](Span across, Span down, PackedMatrix<T> tile, int thread) {
          with_family(layer_.family, [&](auto family) {
            add_tile(family, across, down, tile, of_thread_ + thread * size_);
          });
        });
    const double unit = pass_.constants.mmd_unit / pass_.problem.kernel[0].total_weight;
    for (Index i = 0; i < size_; ++i) {
      double sum = 0;
      for (int thread = 0; thread < pass_.tiling.team.threads; ++thread)
        sum += of_thread_[thread * size_ + i];
      bins_.sums[i] = sum * unit;
    }
  }

 private:
  using V = Vector<T>;

  template <class Family>
  void add_tile(Family family, Span across, Span down, PackedMatrix<T> tile, double* sums) const {
    const Index rows = pass_.batch.total_rows(), scale_stride = bins_.count * bins_.count;
    V of_columns[MAX_COMPONENTS];
    for (Index column = across.begin; column < lesser(across.end, rows); column += kLanes<T>) {
      const Index last_column = lesser(column + kLanes<T>, rows) - 1,
                  end = lesser(down.end, last_column);
      const int first_q = bins_.of_row(column);
      for (int p = bins_.of_row(down.begin); bins_.starts[p] < end; ++p) {
        const Span own{greater(down.begin, bins_.starts[p]), lesser(end, bins_.starts[p + 1])};
        if (own.size() <= 0) break;
        sum_rows(family, own, column, tile.at(column - across.begin, own.begin - down.begin),
                 of_columns);
        for (int q = first_q; bins_.starts[q] <= last_column; ++q) {
          const auto is_in_bin = (lanes() >= T(bins_.starts[q] - column)) &
                                 (lanes() < T(bins_.starts[q + 1] - column));
          for (int u = 0; u < layer_.count; ++u) {
            WideSum<T> sum;
            sum.add(is_in_bin ? of_columns[u] : V{});
            sums[u * scale_stride + p * bins_.count + q] += sum.total();
          }
        }
      }
    }
  }

  // Sums each scale's terms down some rows of a strip, without the pairs on or below the diagonal.
  template <class Family>
  DSTL_SHARED void sum_rows(Family family, Span own, Index column, const V* distances,
                            V* sums) const {
    std::fill_n(sums, layer_.count, V{});
    Index i = own.begin;
    for (; i + kBlockRows <= lesser(own.end, column); i += kBlockRows)
      add_rows(
          family, [&](int r) { return distances[i - own.begin + r]; },
          [](int, V term) { return term; }, sums);
    for (; i < own.end; i += kBlockRows) {
      const auto counts = [&](int r) {
        return lanes() > T(i + r < own.end ? i + r - column : kLanes<T>);
      };
      add_rows(
          family,
          [&](int r) {
            return counts(r) ? distances[lesser(i + r, own.end - 1) - own.begin]
                             : broadcast(layer_.mean_distance);
          },
          [&](int r, V term) { return counts(r) ? term : V{}; }, sums);
    }
  }

  template <class Family, class Load, class Mask>
  DSTL_SHARED void add_rows(Family, Load load, Mask mask, V* sums) const {
    Pairs<T> distance, term{};
    V least = load(0);
    DSTL_UNROLL
    for (int r = 0; r < kBlockRows; ++r) least = lesser(least, distance[r] = load(r));
    DSTL_NO_UNROLL
    for (int u = 0; u < layer_.count; ++u) {
      const ComponentConstants<T> component = pass_.constants.component[u];
      // With many features the narrow scales are 0 for nearly all pairs, and so are all after them.
      const bool fades_out = Family::kTraits.has_width && sizeof(T) == 4 && shift_[u] == 0;
      if (fades_out && !lanes_below<T>(least * component.rate, broadcast(T(Family::kTraits.reach))))
        return;
      if (std::is_same_v<Family, Gaussian> && component.is_halved) {
        term = term * term;
      } else {
        DSTL_UNROLL
        for (int r = 0; r < kBlockRows; ++r)
          term[r] =
              Family::template at<SimdMath<T>>(distance[r], component.rate, layer_.shape).value;
      }
      V sum[2] = {};
      DSTL_UNROLL
      for (int r = 0; r < kBlockRows; ++r) sum[r % 2] += mask(r, term[r] - shift_[u]);
      sums[u] += sum[0] + sum[1];
    }
  }

  static DSTL_SHARED V lanes() {
    V numbers;
    DSTL_UNROLL
    for (int c = 0; c < kLanes<T>; ++c) numbers[c] = c;
    return numbers;
  }

  const PairPass<T>& pass_;
  const LayerConstants<T>& layer_;
  const Bins& bins_;
  const Index size_;
  double* const of_thread_;
  T* const shift_;  // for each scale
};

}  // namespace dstl::DSTL_ISA
