// Finds centres for clusters so tight that their pairs would be close: see CloseRule.
//
// One block compares a sample of the rows in a sample of the features. A row with enough close
// neighbours becomes a pivot, unless an earlier pivot covers it. Most batches have none, trained
// ones included, and keep only group 0 about the mean. Whichever centre a row is given, the result
// is right: a poor one only leaves more pairs close.
#pragma once

#include "cuda/pairs/prepare/moments.cuh"

namespace dstl::cuda {

struct Pivots {
  int groups;
  int row[MAX_GROUPS];  // of each group but 0. Without such a group, row[1] is any sampled row
  double mean_norm;     // of the sample about its own mean, scaled up to all features
};

template <class T>
class PivotSearch {
  static constexpr int kRows = GROUP_SAMPLE_ROWS, kFeatures = kWarp;
  static constexpr int kSurveyWarps = kSurveyThreads / kWarp, kOwnRows = kRows / kSurveyWarps;
  static_assert(kRows == 2 * kWarp && kOwnRows == 4,
                "a warp compares a quad of rows in two ballots");

 public:
  // The whole block calls this.
  static DSTL_DEVICE void run(const Call<T>& call, const Problem& problem, int l, Pivots& pivots) {
    __shared__ Memory memory;
    PivotSearch search(call, memory, l);
    search.take_sample();
    search.find_neighbours(problem.kernel[l]);
    __syncthreads();
    if (warp() == 0) search.choose_pivots(pivots);
  }

 private:
  struct Memory {
    alignas(16) float sample[kFeatures][kRows + 4];
    alignas(16) float norm[kRows];
    T sum[kSurveyWarps][kFeatures];
    std::uint64_t neighbours[kRows];
  };

  DSTL_DEVICE PivotSearch(const Call<T>& call, Memory& memory, int l)
      : call_(call),
        memory_(memory),
        l_(l),
        rows_(int(lesser<Index>(kRows, call.batch.total_rows()))),
        features_(int(lesser<Index>(kFeatures, call.batch.layer[l].width))) {}

  // A batch with fewer rows than the sample is padded with copies of its last.
  DSTL_DEVICE std::uint64_t real_rows() const { return ~std::uint64_t(0) >> (kRows - rows_); }
  DSTL_DEVICE int row(int s) const {
    return rows_ < kRows ? lesser(s, rows_ - 1) : int(s * call_.batch.total_rows() / kRows);
  }

  // A lane takes a feature. The sample is centred, and scaled so that its squares stay in range.
  DSTL_DEVICE void take_sample() {
    const FeaturePair& layer = call_.batch.layer[l_];
    const int k = int(features_ < kFeatures ? lesser(lane(), features_ - 1)
                                            : lane() * layer.width / kFeatures);
    Quad<T> own;
    with_dtype<T>(layer.dtype, [&](auto* type) {
      const RowFinder rows{call_.batch, layer, sizeof *type};
      const auto value = [&](int i) {
        return T(widen(reinterpret_cast<decltype(type)>(rows.row(i))[k]));
      };
      const T origin = value(0);
      own = of_each(Quad<int>{0, 1, 2, 3},
                    [&](int i) { return value(row(kOwnRows * warp() + i)) - origin; }) *
            T(lane() < features_);
    });
    T largest = FLT_MIN;
    for (const T x : own.item) largest = std::fmax(largest, std::fabs(x));
    memory_.sum[warp()][lane()] = (own[0] + own[1]) + (own[2] + own[3]);
    largest = block_reduce(largest, Max{});
    T sum = 0;
    DSTL_UNROLL
    for (int w = 0; w < kSurveyWarps; ++w) sum += memory_.sum[w][lane()];
    const T inverse = 1 / largest;
    const Quad<float> values =
        of_each(own, [&](T x) { return float((x - sum / kRows) * inverse); });
    reinterpret_cast<Quad<float>*>(memory_.sample[lane()])[warp()] = values;
    const Quad<float> norms = of_each(values * values, [](float x) { return warp_sum(x); });
    if (lane() == 0) reinterpret_cast<Quad<float>*>(memory_.norm)[warp()] = norms;
    __syncthreads();
    mean_norm_ = warp_sum(memory_.norm[lane()] + memory_.norm[kWarp + lane()]) / kRows;
    to_whole_rows_ = double(largest) * largest * greater(float(layer.width) / kFeatures, 1.0f);
  }

  DSTL_DEVICE void find_neighbours(const Kernel& kernel) const {
    Quad<float> products[2] = {};
#pragma unroll 8
    for (int f = 0; f < kFeatures; ++f) {
      const Quad<float> own = quad_at(memory_.sample[f], kOwnRows * warp());
      products[0] += own * memory_.sample[f][lane()];
      products[1] += own * memory_.sample[f][kWarp + lane()];
    }
    const Quad<float> norm = quad_at(memory_.norm, kOwnRows * warp());
    const auto distance = [&](int half, int i) {
      return norm[i] + memory_.norm[half * kWarp + lane()] - 2 * products[half][i];
    };

    // The bandwidth is not yet known, so the sample stands in for the batch.
    const double given =
        kernel.bandwidth == TENSOR_BANDWIDTH ? call_.batch.bandwidths[l_] : kernel.bandwidth;
    const float bandwidth = given > 0 ? float(given / to_whole_rows_) : 2 * mean_norm_;
    const float narrowest =
        kernel.traits.has_width ? float(kernel.least_scale) * bandwidth : HUGE_VALF;
    const float reach =
        sizeof(T) == 4 ? float(kernel.traits.reach * kernel.most_scale) * bandwidth : HUGE_VALF;
    // Groups also keep the digits of far pairs, which cancel if both domains have equal shares of
    // some clusters. Those of a layer of probabilities never do, since the features' kernel weighs
    // them.
    const CloseRule<float> rule{narrowest, reach, kernel.traits.is_smooth,
                                kernel.expects_probabilities, 2 * mean_norm_};
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      // So few features give only a rough distance, hence the margin. 16-bit products need their
      // centres sooner.
      const float limit = rule.limit(2 * norm[i]);
      const float least = call_.plan.precision == HALF_PRODUCTS ? float(GROUP_RADIUS) * norm[i] : 0;
      const float radius =
          greater(least, lesser(1.5f * limit, 2 * norm[i] * float(NARROW_CLOSE_FRACTION)));
      const unsigned low = __ballot_sync(~0u, distance(0, i) < radius);
      const unsigned high = __ballot_sync(~0u, distance(1, i) < radius);
      if (lane() == 0)
        memory_.neighbours[kOwnRows * warp() + i] =
            (std::uint64_t(high) << kWarp | low) & real_rows();
    }
  }

  // One warp. A row is among its own neighbours.
  DSTL_DEVICE void choose_pivots(Pivots& pivots) const {
    const auto crowded_from = [&](int first) {
      const bool is_crowded = __popcll(memory_.neighbours[first + lane()]) > GROUP_MIN_NEIGHBOURS;
      return std::uint64_t(__ballot_sync(~0u, is_crowded)) << first;
    };
    // Packing writes a group's centre from its pivot's row, so no row may be the pivot of two.
    std::uint64_t left = (crowded_from(0) | crowded_from(kWarp)) & real_rows();
    if (lane() != 0) return;
    int groups = 1;
    pivots.row[1] = row(rows_ / 2);
    while (left != 0 && groups < MAX_GROUPS) {
      const int s = __ffsll(left) - 1;
      pivots.row[groups++] = row(s);
      left &= (left - 1) & ~memory_.neighbours[s];
    }
    pivots.groups = groups;
    pivots.mean_norm = mean_norm_ * to_whole_rows_;
  }

  const Call<T>& call_;
  Memory& memory_;
  const int l_, rows_, features_;
  float mean_norm_;       // of the scaled sample
  double to_whole_rows_;  // from its squared distances to those of whole rows
};

// A few far outliers drag the mean away from all the other rows, which the sample does not show.
// Its scatter is then far below the batch's, and any sampled row is a better centre.
DSTL_DEVICE int count_groups(const Pivots& pivots, const Batch& batch, double scatter) {
  constexpr double kOutlierRatio = 256;
  const bool has_outliers = scatter > kOutlierRatio * pivots.mean_norm * batch.total_rows();
  return greater(pivots.groups, has_outliers ? 2 : 1);
}

}  // namespace dstl::cuda
