// A block pairs one row with a list of partners, through the differences of the caller's own rows.
//
// Teams of threads find the distances, a thread evaluates each pair, and then the threads share out
// the gradient. Nothing cancels, nothing is packed, and G never leaves shared memory. But each partner
// is read twice for each row, from L2, so this serves only where the pairs are few.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

constexpr int kMaxPartners = MAX_DIFFERENCE_ROWS, kMostRowThreads = 512;

template <class T>
class RowPairs {
 public:
  // The caller fills in the partners, and needs a barrier after that and after each step below.
  struct Memory {
    int partner[kMaxPartners];
    T weight[kMaxPartners];
    T slot[MAX_LAYERS][kMaxPartners];  // the distance, and then the slope
    T coral[kMaxPartners];             // the product, and then the slope
    Quad<T> partial[kMostRowThreads];
  };

  DSTL_DEVICE RowPairs(const Call<T>& call, Memory& memory, int row, int partners)
      : call_(call), memory_(memory), row_(row), partners_(partners) {}

  DSTL_DEVICE void find_weights() const {
    sum_for_partners(int(call_.weight_columns()), memory_.weight, [&](const Quad<int>& partner) {
      return [&, partner](int c) {
        const T own = call_.weight(row_, c);
        const Quad<T> theirs = of_each(partner, [&](int j) { return call_.weight(j, c); });
        const bool counts = call_.counts(c);
        return of_each(theirs, [&](T weight) { return counts ? own * weight : 0; });
      };
    });
  }

  DSTL_DEVICE void find_distances(int l, T scale, bool is_radial) const {
    with_dtype<T>(call_.batch.layer[l].dtype, [&](auto* type) {
      sum_for_partners(int(call_.batch.layer[l].width), memory_.slot[l], [&](const Quad<int>& partner) {
        const auto* const own = call_.row(type, l, row_);
        const auto rows = of_each(partner, [&](int j) { return call_.row(type, l, j); });
        return [=](int k) {
          const T a = widen(own[k]);
          return of_each(rows, [&](auto* other) {
            const T b = widen(other[k]), difference = (a - b) * scale;
            return is_radial ? difference * difference : -2 * (a * scale) * (b * scale);
          });
        };
      });
    });
  }

  DSTL_DEVICE void find_coral_products(T scale) const {
    with_dtype<T>(call_.batch.layer[0].dtype, [&](auto* type) {
      sum_for_partners(int(call_.batch.layer[0].width), memory_.coral, [&](const Quad<int>& partner) {
        return [&, partner](int k) {
          const T own = about_own_mean(type, row_, k) * scale;
          return of_each(partner, [&](int j) { return own * (about_own_mean(type, j, k) * scale); });
        };
      });
    });
  }

  DSTL_DEVICE void find_slopes(const KernelConstants<T>& constants, SumsPack& sums) const {
    const int p = threadIdx.x;
    if (p >= partners_) return;
    const int partner = memory_.partner[p];
    if (constants.has_mmd) {
      const T weight = call_.pairs == DISTINCT_PAIRS && partner == row_ ? 0 : memory_.weight[p];
      sums[0] += mmd_term<ThreadMath<T>>(
          constants, Pack<T, 1>{weight}, [&](int l) { return Pack<T, 1>{memory_.slot[l][p]}; },
          [&](int l, Pack<T, 1> slope) { memory_.slot[l][p] = slope[0]; });
    }
    if (constants.has_coral) {
      const T weight = call_.coral_weights[call_.batch.domain_of(row_)] * call_.coral_weights[call_.batch.domain_of(partner)];
      CoralSums<T> pair{};
      memory_.coral[p] = coral_pair(constants, memory_.coral[p], weight, pair);
      sums += {0, pair.sum, pair.magnitude};
    }
  }

  // A thread takes four features. If that leaves threads over, teams share out the partners.
  DSTL_DEVICE void write_gradient(const KernelConstants<T>& constants, int l, bool adds) const {
    const int width = int(call_.batch.layer[l].width);
    const Team team = Team::covering(ceil_div(width, 4), blockDim.x);
    const int each = greater((partners_ + team.teams() - 1) / team.teams(), 4), teams = (partners_ + each - 1) / each;
    const int begin = team.index() * each, end = lesser(begin + each, partners_);
    DSTL_NO_UNROLL
    for (int first = 0; first < width; first += 4 * team.size) {
      const Quad<int> k = of_each(Quad<int>{0, 1, 2, 3}, [&](int e) { return first + e * team.size + team.rank(); });
      Quad<T> sum = sum_gradient(constants, l, of_each(k, [&](int x) { return lesser(x, width - 1); }), begin, end);
      if (teams > 1) {
        __syncthreads();  // the last partial sums have been read
        memory_.partial[threadIdx.x] = sum;
        __syncthreads();
#pragma unroll 4
        for (int t = 1; team.index() == 0 && t < teams; ++t) sum += memory_.partial[t * team.size + team.rank()];
      }
      if (team.index() != 0) continue;
      call_.gradient(l, row_, [&](auto* gradient) {
        DSTL_UNROLL
        for (int e = 0; e < 4; ++e)
          if (k[e] < width) gradient[k[e]] = (adds ? gradient[k[e]] : 0) + sum[e] * constants.layer[l].gradient_unit;
      });
    }
  }

 private:
  template <class V, class Function>
  static DSTL_DEVICE auto of_each(const Quad<V>& quad, Function function) {
    return Quad<decltype(function(quad[0]))>{function(quad[0]), function(quad[1]), function(quad[2]), function(quad[3])};
  }

  // Sets sums[p] to a sum of that many terms, for each partner p. A team takes four partners, which
  // share the loads of the row itself. terms_for(their rows) gives the function from k to their terms.
  template <class TermsFor>
  DSTL_DEVICE void sum_for_partners(int length, T* sums, TermsFor terms_for) const {
    const int quads = (partners_ + 3) / 4;
    const int widest = greater(int(kWarp), Team::covering(quads, blockDim.x).teams());
    const Team team = Team::covering(ceil_div(length, 2), widest);
    DSTL_NO_UNROLL
    for (int first = 0; first < quads; first += team.teams()) {
      const int p = 4 * (first + team.index());
      const auto terms = terms_for(of_each(Quad<int>{0, 1, 2, 3}, [&](int e) { return memory_.partner[lesser(p + e, partners_ - 1)]; }));
      Quad<T> sum{};
      each_loaded<32 / sizeof(T)>(team.rank(), p < partners_ ? length : 0, team.size, terms,
                     [&](int, const Quad<T>& term) { sum += term; });
      team.reduce(sum);
      DSTL_UNROLL
      for (int e = 0; e < 4; ++e)
        if (team.rank() == 0 && p + e < partners_) sums[p + e] = sum[e];
    }
  }

  // Over the partners from `begin` to `end`, and without the gradient's unit.
  DSTL_DEVICE Quad<T> sum_gradient(const KernelConstants<T>& constants, int l, const Quad<int>& k, int begin, int end) const {
    const T scale = constants.layer[l].scale;
    Quad<T> sum{};
    with_dtype<T>(call_.batch.layer[l].dtype, [&](auto* type) {
      const auto values_of = [&](int i) {
        return of_each(k, [row = call_.row(type, l, i)](int x) { return T(widen(row[x])); });
      };
      if (constants.has_mmd) {
        const Quad<T> own = constants.layer[l].is_radial ? values_of(row_) : Quad<T>{};
        each_loaded<4>(begin, end, 1, [&](int p) { return values_of(memory_.partner[p]); },
            [&](int p, const Quad<T>& other) {
              DSTL_UNROLL
              for (int e = 0; e < 4; ++e) sum[e] += (own[e] - other[e]) * scale * memory_.slot[l][p];
            });
      }
      DSTL_NO_UNROLL
      for (int p = begin; constants.has_coral && p < end; ++p) {
        DSTL_UNROLL
        for (int e = 0; e < 4; ++e) sum[e] -= about_own_mean(type, memory_.partner[p], k[e]) * scale * memory_.coral[p];
      }
    });
    return sum;
  }

  template <class Input>
  DSTL_DEVICE T about_own_mean(const Input* type, int i, int k) const {
    return call_.about_mean(0, call_.batch.domain_of(i), k, widen(call_.row(type, 0, i)[k]));
  }

  const Call<T>& call_;
  Memory& memory_;
  const int row_, partners_;
};

}  // namespace dstl::cuda
