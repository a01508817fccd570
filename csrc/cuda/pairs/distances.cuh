// From the products of 16 × 16 pairs to their distances. A warp owns them, and needs no barrier.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"
#include "cuda/pairs/region.cuh"

namespace dstl::cuda {

// The distance of rows that are known to coincide. One that merely cancels comes out as +0.
constexpr float kCoincident = -0.0f;

// Such a pair must get the slope 0. Its own would add nothing to the gradient but rounding, and
// could dwarf the slopes that share its unit.
template <class T>
DSTL_DEVICE bool is_coincident(T distance) {
  using Bits = std::conditional_t<sizeof(T) == 4, int, std::int64_t>;
  return bit_cast<Bits>(distance) == bit_cast<Bits>(T(kCoincident));
}

// Takes the weight from the pairs that are not summed here: the close ones, which it records, and
// the diagonal of an unbiased estimate. `row` and `column` are the fragment's corner.
template <class T>
DSTL_DEVICE void leave_out_pairs(const Call<T>& call, const Region& region, unsigned close, int row,
                                 int column, bool both_ways, Fragment<T>& weight) {
  if (call.pairs == DISTINCT_PAIRS && row == column)
    each_entry([&](int e, int r, int c) { weight[e] = r == c ? 0 : weight[e]; });
  if (close) {
    each_entry([&](int e, int, int) { weight[e] = close >> e & 1 ? 0 : weight[e]; });
    region.mark_close(*call.counters, close, row, column, both_ways);
  }
}

// Those of one layer.
template <class F>
class Distances {
  using T = typename F::Scalar;

 public:
  const typename Packed<F>::Layer& layer;
  const bool has_groups;
  const T product_unit;  // from a product of stored residuals to units of z

  DSTL_DEVICE explicit Distances(const typename Packed<F>::Layer& layer)
      : layer(layer),
        has_groups(layer.groups->count > 1),
        product_unit(layer.groups->operand_unit * layer.groups->operand_unit) {}

  // The distance below which the pairs of the row at this position are close.
  DSTL_DEVICE T close_limit(const Call<T>& call, int l, int position) const {
    const T norm = layer.norms ? greater(layer.error_norms[position], layer.groups->least_norm) : 0;
    // Its partner's norm is about the same wherever that matters.
    return call.constants->layer[l].is_radial ? call.close_rule(*call.constants, l).limit(2 * norm)
                                              : -HUGE_VALF;
  }

  // `offsets` are the sums of each pair's norms, or else those between groups.
  DSTL_DEVICE Fragment<T> of(const Fragment<T>& products, const Fragment<T>& offsets) const {
    Fragment<T> found;
    each_entry(
        [&](int e, int, int) { found[e] = std::fma(products[e], -2 * product_unit, offsets[e]); });
    return found;
  }

  // Returns a bit for each close pair, and marks the coincident ones. `limit` is that of each
  // pair's row, and `row` and `column` are the fragment's corner.
  DSTL_DEVICE unsigned find_close(Fragment<T>& distance, const Fragment<T>& limit, int row,
                                  int column) const {
    // Rows that equal their centres, as repeated ones may, have 0 here and an exact distance.
    const Fragment<T> norms = by_row(layer.error_norms + row) +=
        by_column(layer.error_norms + column);
    unsigned close = 0;
    each_entry([&](int e, int r, int c) {
      if (!(distance[e] < limit[e])) return;
      const bool is_diagonal = row + r == column + c;
      if (is_diagonal || distance[e] <= 0) distance[e] = kCoincident;
      close |= unsigned(!is_diagonal && norms[e] > 0) << e;
    });
    return close;
  }

  // ‖μ_g − μ_h‖² of each pair's groups.
  DSTL_DEVICE Fragment<T> separations(int row, int column) const {
    const Fragment<int> g = by_row(layer.group_at + row), h = by_column(layer.group_at + column);
    Fragment<T> found;
    each_entry([&](int e, int, int) { found[e] = layer.groups->separation[g[e]][h[e]]; });
    return found;
  }

  // See prepare/pack.cuh.
  DSTL_DEVICE Fragment<T> offsets_between_groups(int row, int column) const {
    const T* const of_rows = layer.to_centres + Index(row) * MAX_GROUPS;
    const T* const of_columns = layer.to_centres + Index(column) * MAX_GROUPS;
    const Fragment<int> g = by_row(layer.group_at + row), h = by_column(layer.group_at + column);
    Fragment<T> sums = separations(row, column);
    each_entry([&](int e, int r, int c) {
      sums[e] = of_rows[r * MAX_GROUPS + h[e]] - sums[e] + of_columns[c * MAX_GROUPS + g[e]];
    });
    return sums;
  }
};

}  // namespace dstl::cuda
