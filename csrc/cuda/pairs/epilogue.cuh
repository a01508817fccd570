// From the products of 16 × 16 pairs to their distances and weights. A warp owns them, and needs no
// barrier.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// A value for each pair, and a bit for each close one.
template <class T>
struct Pairs {
  Fragment<T> value;
  unsigned close;
};

// It holds what the fragments of 16 rows share.
template <class F>
class Epilogue {
  using T = typename F::Scalar;

 public:
  DSTL_DEVICE Epilogue(const Packed<F>& packed, const KernelConstants<T>& constants, int l, int row)
      : packed_(packed),
        layer_(packed.layer[l]),
        row_(row),
        has_groups_(layer_.groups->count > 1),
        product_unit_(layer_.groups->operand_unit * layer_.groups->operand_unit) {
    const LayerConstants<T>& own = constants.layer[l];
    DSTL_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const int i = row + row_of(2 * slot);
      if (packed.weight_units) weight_unit_[slot] = packed.weight_units[i];
      if (!constants.has_mmd) continue;
      norm_[slot] = layer_.norms[i];
      const T limit = close_limit_of_row(layer_.error_norms[i], own.is_smooth, own.narrowest, own.reach);
      limit_[slot] = own.is_radial ? limit : -HUGE_VALF;
    }
  }

  DSTL_DEVICE int row() const { return row_; }
  // From a product of stored residuals to units of z.
  DSTL_DEVICE T product_unit() const { return product_unit_; }

  // A close pair gets a lower bound in place of its distance.
  DSTL_DEVICE Pairs<T> distances(int column, const Fragment<T>& products) const {
    Pairs<T> pairs{has_groups_ ? offsets_between_groups(column) : sums_of_norms(column), 0};
    bool has_close = false;
    each_entry([&](int e, int, int) {
      pairs.value[e] -= 2 * product_unit_ * products[e];
      has_close |= pairs.value[e] < limit_[row_slot(e)];
    });
    if (has_close)
      each_entry([&](int e, int r, int c) {
        if (!(pairs.value[e] < limit_[row_slot(e)])) return;
        const bool is_diagonal = row_ + r == column + c;
        const T most_error = layer_.error_norms[row_ + r] * T(SMOOTH_CLOSE_FRACTION / 4);
        pairs.value[e] = is_diagonal ? 0 : greater<T>(pairs.value[e] - most_error, 0);
        pairs.close |= unsigned(!is_diagonal) << e;
      });
    __syncwarp();  // the matrix instructions that follow need all lanes together
    return pairs;
  }

  // (WWᵀ)_ij. W is thin, so its operands come straight from the cache.
  DSTL_DEVICE Fragment<T> weights(int column) const {
    using Fine = typename F::Fine;
    using Operands = Pack<typename Fine::Operand, 2>;
    const Matrix<Fine>& matrix = packed_.weights;
    Fragment<T> weight;
    each_entry([&](int e, int, int) { weight[e] = matrix.data ? 0 : 1; });
    DSTL_NO_UNROLL
    for (int c = 0; c < matrix.columns; c += kStep) {
      const Operands operands{Fine::template load_global<kLeft>(matrix.from(row_, c)),
                              Fine::template load_global<kRight>(matrix.from(column, c))};
      Fragment<T> part{};
      Fine::accumulate(part, operands[kLeft], operands[kRight]);
      weight += part;
    }
    each_entry([&](int e, int, int) {
      weight[e] = weight[e] * weight_unit_[row_slot(e)] * of_column(packed_.weight_units + column, e);
    });
    return weight;
  }

 private:
  DSTL_DEVICE Fragment<T> sums_of_norms(int column) const {
    Fragment<T> sums;
    each_entry([&](int e, int, int) { sums[e] = norm_[row_slot(e)] + of_column(layer_.norms + column, e); });
    return sums;
  }

  // See prepare/pack.cuh.
  DSTL_DEVICE Fragment<T> offsets_between_groups(int column) const {
    const T* const of_rows = layer_.to_centres + Index(row_) * MAX_GROUPS;
    const T* const of_columns = layer_.to_centres + Index(column) * MAX_GROUPS;
    Fragment<T> sums;
    each_entry([&](int e, int r, int c) {
      const int g = layer_.group_at[row_ + r], h = of_column(layer_.group_at + column, e);
      sums[e] = of_rows[r * MAX_GROUPS + h] - layer_.groups->separation[g][h] + of_columns[c * MAX_GROUPS + g];
    });
    return sums;
  }

  const Packed<F>& packed_;
  const typename Packed<F>::Layer& layer_;
  const int row_;
  const bool has_groups_;
  const T product_unit_;
  T norm_[2], limit_[2], weight_unit_[2];  // by row_slot
};

}  // namespace dstl::cuda
