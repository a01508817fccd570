// From the products of 16 × 16 pairs to their distances, weights and slopes. A warp owns them, and
// needs no shared memory or barrier. Kernels loop over their fragments without unrolling, so that
// this code, with every family of kernels in it, fits the instruction cache.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// A value for each pair, and a bit for each close one: see close_limit in common/pair.h.
template <class T, int N = 8>
struct Pairs {
  Pack<T, N> value;
  unsigned close;
};

// A thread's part of the call's Sums.
template <class T>
struct ThreadSums {
  double mmd;
  CoralSums<T> coral;

  DSTL_DEVICE Sums times(double factor) const {
    return {factor * mmd, factor * coral.sum, factor * coral.magnitude};
  }
};

template <class F>
struct Epilogue {
  using T = typename F::Scalar;

  const Call<T>& call;
  const KernelConstants<T>& constants;
  const Packed<F>& packed;
  const int row, column;  // of the corner

  // `products` are those of layer l's stored residuals.
  DSTL_DEVICE Pairs<T> distances(int l, const Fragment<T>& products) const {
    const T* const offsets = packed.layer[l].offsets;
    const T factor = -2 * product_unit(l);
    Pairs<T> pairs{};
    each_pair(l, [&](int e, const RowFacts<T>& i, const RowFacts<T>& j) {
      const T* const of_row = offsets + row + row_of(e);
      const T* const of_column = offsets + column + column_of(e);
      pairs.value[e] =
          of_row[j.group * packed.rows] + of_column[i.group * packed.rows] + factor * products[e];
      if (pairs.value[e] < close_limit(i.norm + j.norm, constants.layer[l])) pairs.close |= 1 << e;
    });
    // Close pairs are redone. Among them are the diagonal, and any that rounding has made negative.
    DSTL_NO_UNROLL
    for (unsigned left = pairs.close; left != 0; left &= left - 1) {
      const int close = __ffs(left) - 1;
      const T exact = exact_distance(l, row + row_of(close), column + column_of(close));
      each_entry(products,
                 [&](int e, int, int) { pairs.value[e] = e == close ? exact : pairs.value[e]; });
      if (exact == 0) pairs.close ^= 1 << close;  // it adds nothing to the gradient
    }
    __syncwarp();  // the matrix instructions that follow need all lanes together
    return pairs;
  }

  // (WWᵀ)_ij. W is thin, so its operands come straight from the cache.
  DSTL_DEVICE Fragment<T> weights() const {
    using Fine = typename F::Fine;
    Fragment<T> weight{};
    DSTL_NO_UNROLL
    for (int c = 0; c < packed.weights.columns; c += kStep) {
      const auto rows_from = [&](int first) {
        return [corner = packed.weights.from(first, c)](int i, int depth) {
          return Fine::pair_at(corner, i, depth);
        };
      };
      add_step<Fine>(weight.item, Fine::template gather<kLeft>(rows_from(row)),
                     Fine::template gather<kRight>(rows_from(column)));
    }
    each_pair(0, [&](int e, const RowFacts<T>& i, const RowFacts<T>& j) {
      weight[e] = weight[e] * i.weight_unit * j.weight_unit;
    });
    if (call.pairs == DISTINCT_PAIRS && row == column)
      each_entry(weight, [&](int e, int r, int c) { weight[e] = r == c ? 0 : weight[e]; });
    return weight;
  }

  // Replaces layer l's distances by slopes, or slopes by further multiples of them. Rows that
  // coincide keep the slope 0: their difference is 0, but the products would leave a rounding
  // error.
  DSTL_DEVICE void set_slopes(int l, Fragment<T>& values, const Fragment<T>& slopes) const {
    const T coincident = constants.layer[l].is_radial ? 0 : NAN;  // which nothing equals
    each_entry(values,
               [&](int e, int, int) { values[e] = values[e] == coincident ? 0 : slopes[e]; });
  }

  // With a CORAL term the groups are the domains, so that the products are CORAL's own.
  DSTL_DEVICE void add_coral(Fragment<T>& slopes, const Fragment<T>& products,
                             CoralSums<T>& sums) const {
    const T unit = product_unit(0);
    CoralSums<T> own{};
    each_pair(0, [&](int e, const RowFacts<T>& i, const RowFacts<T>& j) {
      slopes[e] += coral_pair(constants, products[e] * unit, i.coral_weight * j.coral_weight, own);
    });
    sums.sum += own.sum;
    sums.magnitude += own.magnitude;
  }

  // Calls visit(entry, the facts of its row, those of its column).
  template <class Visit>
  DSTL_DEVICE void each_pair(int l, Visit visit) const {
    const RowFacts<T>* const facts = packed.layer[l].facts;
    each_entry(Fragment<T>{},
               [&](int e, int r, int c) { visit(e, (facts + row)[r], (facts + column)[c]); });
  }

 private:
  DSTL_DEVICE T product_unit(int l) const {
    return call.groups[l].operand_unit * call.groups[l].operand_unit;
  }

  // From the caller's own rows, whose differences are exact. One lane does all of it.
  DSTL_DEVICE T exact_distance(int l, int i, int j) const {
    constexpr int kRun = 4;  // loads in flight, and sums that each stay short
    const int width = i == j ? 0 : int(call.batch.layer[l].width);
    const T scale = constants.layer[l].scale;
    T sum[kRun] = {};
    with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) {
      const auto *const a = call.row(type, l, i), *const b = call.row(type, l, j);
      DSTL_NO_UNROLL
      for (int first = 0; first < width; first += kRun) {
        DSTL_UNROLL
        for (int k = 0; k < kRun; ++k) {
          if (first + k >= width) continue;
          const T difference = (T(widen(a[first + k])) - widen(b[first + k])) * scale;
          sum[k] += difference * difference;
        }
      }
    });
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
};

}  // namespace dstl::cuda
