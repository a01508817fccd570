// The three steps of one set: its distances, its slopes and its gradient. Both of the first are
// written to one square of pairs, in shared or in global memory.
//
// A team of threads owns the set. All teams of a block take the same steps, whatever their masks,
// so a team may be a few lanes or all warps.
#pragma once

#include "common/sets.h"
#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

template <class T>
struct SetsCall {
  Call<T> call;  // all sets as one batch, whose rows are numbered by `Set::row`
  Problem problem;
  UnitKernel<T, MAX_SET_COMPONENTS> kernel;
  Index shape[2];  // of one set
  int sets, rows;
  int pitch;  // of a square of pairs
};
static_assert(sizeof(SetsCall<double>) <= 3968, "kernel parameters are limited to 4 KB");

// What the gradient needs beside the slopes. See SetUnits.
template <class T>
struct SetFactors {
  T unit, live_part;
};

template <class T>
class Set {
 public:
  // A team past the last set repeats it, and writes no result.
  DSTL_DEVICE Set(const SetsCall<T>& all, int number, T* square)
      : all_(all),
        exists_(number < all.sets),
        number_(lesser(number, all.sets - 1)),
        square_(square) {}

  DSTL_DEVICE int row(int i) const {
    const int n = int(all_.shape[kSource]), m = int(all_.shape[kTarget]);
    return i < n ? number_ * n + i : all_.sets * n + number_ * m + i - n;
  }

  // For a small set. A larger one has DifferenceTile.
  DSTL_DEVICE void find_distances(Team team) const {
    const bool is_radial = all_.problem.is_radial(0);
    with_rows<T>(batch(), 0, [&](auto rows) {
      each_pair(team, [&](int i, int j) {
        Quad<T> sums{};
        each_loaded<2>(
            0, width(), 4,
            [&, own = rows.row(row(i)), other = rows.row(row(j))](int k) {
              return Pack<Quad<T>, 2>{rows(own, k), rows(other, k)};
            },
            [&](int, const Pack<Quad<T>, 2>& x) {
              sums += is_radial ? (x[0] - x[1]) * (x[0] - x[1]) : x[0] * x[1];
            });
        at(i, j) = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      });
    });
  }

  // The whole block calls this. It writes the loss, and turns the sum of so many `planes` of
  // squared differences or products into slopes. `rank` has room for a set's rows.
  DSTL_DEVICE SetFactors<T> find_slopes(Team team, int planes, short* rank) const {
    const Problem& problem = all_.problem;
    const bool is_radial = problem.is_radial(0);
    const Pack<int, 2> counted = rank_rows(team, rank);
    const int rows = counted[kSource] + counted[kTarget], ordered_pairs = rows * (rows - 1);
    const double mean = find_roots(team, planes, rank) / ordered_pairs;

    double given = problem.kernel[0].bandwidth;
    if (given == TENSOR_BANDWIDTH) {
      given = *batch().bandwidths;
    } else if (given == MEDIAN_BANDWIDTH) {
      const double root = select_root(team, (ordered_pairs - 1) / 2, rank);
      given = root * root;
    }
    const bool is_valid =
        has_rows_enough(problem.pairs, all_.shape, counted[kSource], counted[kTarget]);
    const SetUnits units(problem, given, is_valid ? mean : NAN);
    const T inverse = detail::saturate<T>(units.inverse_root);
    const SetWeights<T> weights(problem.pairs, counted[kSource], counted[kTarget]);
    const T shift = all_.kernel.template shift<ThreadMath<T>>(
        problem, detail::saturate<T>(mean * units.inverse_root * units.inverse_root));

    Pack<double, 2> sums{};  // for the loss, and for a live bandwidth
    each_pair(team, [&](int i, int j) {
      if (rank[i] < 0 || rank[j] < 0) return;
      const T root = at(i, j) * inverse, u = is_radial ? root * root : -2 * root * inverse;
      const auto kernel = all_.kernel.template at<ThreadMath<T>>(Pack<T, 1>{u});
      const T weight = weights.of(domain_of(i), domain_of(j), i == j, rank[i], rank[j]);
      const T slope = weight * kernel.slope[0];
      sums += {weight * (kernel.value[0] - shift), slope * u};
      // Half of the gradient's unit goes in here, so that neither half leaves T's range.
      at(i, j) = is_radial && at(i, j) == 0 ? 0 : slope * inverse;
    });
    team.reduce(sums);
    if (exists_ && team.rank() == 0)
      static_cast<T*>(batch().loss)[number_] = T(units.total(sums[0]));
    return {T(-4 * units.loss * inverse),
            problem.is_live(0) ? T(sums[1] / ordered_pairs * inverse) : 0};
  }

  // One thread, for so many rows from `first` on, in the quad from feature k on.
  template <int Owners>
  DSTL_DEVICE void write_gradient(int first, int k, SetFactors<T> factors) const {
    const bool is_radial = all_.problem.is_radial(0);
    Quad<T> sums[Owners] = {};
    with_rows<T>(batch(), 0, [&](auto rows) {
      const auto read = [&](int i) { return rows(rows.row(row(lesser(i, all_.rows - 1))), k); };
      Quad<T> own[Owners];
      DSTL_UNROLL
      for (int i = 0; i < Owners; ++i) own[i] = is_radial ? read(first + i) : Quad<T>{};
      each_loaded<Owners == 1 ? 4 : 2>(0, all_.rows, 1, read, [&](int j, const Quad<T>& other) {
        if (!counts(j)) return;
        const auto slopes = reinterpret_cast<const Pack<T, Owners>&>(at(j, first));
        DSTL_UNROLL
        for (int i = 0; i < Owners; ++i)
          sums[i] += (own[i] - other) * (slopes[i] - factors.live_part);
      });
    });
    DSTL_UNROLL
    for (int i = 0; i < Owners; ++i)
      if (exists_ && first + i < all_.rows)
        all_.call.store_gradient(0, row(first + i), k,
                                 counts(first + i) ? sums[i] * factors.unit : Quad<T>{}, false);
  }

  DSTL_DEVICE T& at(int i, int j, int plane = 0) const {
    return square_[(plane * all_.rows + i) * all_.pitch + j];
  }
  DSTL_DEVICE int width() const { return int(batch().layer[0].width); }

 private:
  DSTL_DEVICE const Batch& batch() const { return all_.call.batch; }
  DSTL_DEVICE Domain domain_of(int i) const { return i < all_.shape[kSource] ? kSource : kTarget; }
  DSTL_DEVICE bool counts(int i) const {
    return !batch().mask || batch().mask[Index(number_) * all_.rows + i];
  }

  // A thread meets the same pairs each time, and so needs no barrier between two calls.
  template <class Visit>
  DSTL_DEVICE void each_pair(Team team, Visit visit) const {
    DSTL_NO_UNROLL
    for (int pair = team.rank(); pair < all_.rows * all_.rows; pair += team.size)
      visit(pair / all_.rows, pair % all_.rows);
  }

  // Returns the rows that count in each domain.
  DSTL_DEVICE Pack<int, 2> rank_rows(Team team, short* rank) const {
    Pack<int, 2> counted{};
    for (int i = team.rank(); i < all_.rows; i += team.size) {
      const int first = domain_of(i) * int(all_.shape[kSource]);
      int before = i - first;
      // Only a ring asks for more than the sign.
      for (int j = first; batch().mask && all_.problem.pairs == RING_PAIRS && j < i; ++j)
        before -= !counts(j);
      rank[i] = counts(i) ? before : -1;
      counted += {counts(i) && first == 0, counts(i) && first > 0};
    }
    team.reduce(counted);
    __syncthreads();
    return counted;
  }

  // Leaves the root of each distance, which has the range of the features themselves, and returns
  // the sum of the distances. A product stays as it is.
  DSTL_DEVICE double find_roots(Team team, int planes, const short* rank) const {
    Pack<double, 1> total{};
    each_pair(team, [&](int i, int j) {
      if (rank[i] < 0 || rank[j] < 0) return;
      T value = 0;
      for (int plane = 0; plane < planes; ++plane) value += at(i, j, plane);
      if (all_.problem.is_radial(0)) {
        const bool is_in_range = sizeof(T) == 8 || i == j || (value > 1e-25f && value < 1e37f);
        value = is_in_range ? std::sqrt(value) : root_in_float64(i, j);
      }
      at(i, j) = value;
      total[0] += double(value) * value;
    });
    team.reduce(total);
    return total[0];
  }

  DSTL_DEVICE T root_in_float64(int i, int j) const {
    const AnyRows<T> rows{RowFinder::of(batch(), 0)};
    double sum = 0;
    DSTL_NO_UNROLL
    for (int k = 0; k < width(); k += 4) {
      const Quad<T> difference = rows(rows.row(row(i)), k) - rows(rows.row(row(j)), k);
      for (const T x : difference.item)
        if (x != 0) sum += double(x) * x;  // Most such pairs are equal rows, which need no float64.
    }
    return T(std::sqrt(sum));
  }

  // The one that has so many below it, between different rows. Positive floats sort as their bits
  // do, so counting finds it a bit at a time.
  DSTL_DEVICE T select_root(Team team, int place, const short* rank) const {
    using Bits = std::conditional_t<sizeof(T) == 4, int, std::int64_t>;
    Bits found = 0;
    DSTL_NO_UNROLL
    for (Bits bit = Bits(1) << (8 * sizeof(T) - 2); bit > 0; bit /= 2) {
      Pack<int, 1> below{};
      each_pair(team, [&](int i, int j) {
        if (i != j && rank[i] >= 0 && rank[j] >= 0)
          below[0] += bit_cast<Bits>(at(i, j)) < (found | bit);
      });
      team.reduce(below);
      if (below[0] <= place) found |= bit;
    }
    return bit_cast<T>(found);
  }

  const SetsCall<T>& all_;
  const bool exists_;
  const int number_;
  T* const square_;
};

}  // namespace dstl::cuda
