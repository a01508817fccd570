// Finds centres for clusters so tight that their pairs would be close: see close_limit_of_row.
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

// Pairs of a row that are nearer than this are close: their distance from products has lost too many
// digits. `norm` is the row's squared distance from its centre, and its partner's is about the same
// wherever that matters. Past the kernel's reach no digit counts.
template <class T>
DSTL_DEVICE T close_limit_of_row(T norm, bool is_smooth, T narrowest, T reach) {
  const T norms = 2 * norm, limit = norms * T(is_smooth ? SMOOTH_CLOSE_FRACTION : CLOSE_FRACTION);
  const bool is_narrow = norms * T(1 / NARROW_KERNEL_RATIO) > narrowest;
  return is_narrow ? lesser(norms * T(NARROW_CLOSE_FRACTION), limit + reach) : limit;
}

template <class T>
class PivotSearch {
  static constexpr int kRows = GROUP_SAMPLE_ROWS, kFeatures = kWarp;
  static constexpr int kSurveyWarps = kSurveyThreads / kWarp, kOwnRows = kRows / kSurveyWarps;
  static_assert(kRows == 2 * kWarp && kOwnRows == 4, "a warp compares a quad of rows in two ballots");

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
    T sum[kSurveyWarps][kFeatures];
    std::uint64_t neighbours[kRows];
  };

  DSTL_DEVICE PivotSearch(const Call<T>& call, Memory& memory, int l)
      : call_(call),
        memory_(memory),
        l_(l),
        rows_(int(lesser<Index>(kRows, call.batch.total_rows()))),
        features_(int(lesser<Index>(kFeatures, call.batch.layer[l].width))) {}

  DSTL_DEVICE int row(int s) const {
    return rows_ < kRows ? lesser(s, rows_ - 1) : int(s * call_.batch.total_rows() / kRows);
  }

  // A lane takes a feature. The sample is centred, and scaled so that its squares stay in range.
  DSTL_DEVICE void take_sample() {
    const Index width = call_.batch.layer[l_].width;
    const Index k = features_ < kFeatures ? lesser<Index>(lane(), width - 1) : lane() * width / kFeatures;
    Quad<T> own;
    with_dtype<T>(call_.batch.layer[l_].dtype, [&](auto* type) {
      DSTL_UNROLL
      for (int i = 0; i < kOwnRows; ++i) own[i] = widen(call_.row(type, l_, row(kOwnRows * warp() + i))[k]);
    });
    memory_.sum[warp()][lane()] = (own[0] + own[1]) + (own[2] + own[3]);
    __syncthreads();
    T mean = 0, largest = FLT_MIN;
    DSTL_UNROLL
    for (int w = 0; w < kSurveyWarps; ++w) mean += memory_.sum[w][lane()] / kRows;
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      own[i] = lane() < features_ ? own[i] - mean : 0;
      largest = greater(magnitude(own[i]), largest);
    }
    largest = block_reduce(largest, Max{});
    const T inverse = 1 / largest;
    float squares = 0;
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const float value = memory_.sample[lane()][kOwnRows * warp() + i] = float(own[i] * inverse);
      squares += value * value;
    }
    mean_norm_ = block_reduce(squares) / kRows;
    unit_ = double(largest) * largest * (float(width) / features_);
  }

  DSTL_DEVICE void find_neighbours(const Kernel& kernel) const {
    Quad<float> distance[2] = {}, norm{};
#pragma unroll 8
    for (int f = 0; f < kFeatures; ++f) {
      const float* const values = memory_.sample[f];
      const Quad<float> own = reinterpret_cast<const Quad<float>*>(values)[warp()];
      DSTL_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const float low = own[i] - values[lane()], high = own[i] - values[kWarp + lane()];
        distance[0][i] += low * low;
        distance[1][i] += high * high;
        norm[i] += own[i] * own[i];
      }
    }

    // The bandwidth is not yet known, so the sample stands in for the batch.
    const double given = kernel.bandwidth == TENSOR_BANDWIDTH ? call_.batch.bandwidths[l_] : kernel.bandwidth;
    const float bandwidth = given > 0 ? float(given / unit_) : 2 * mean_norm_;
    const float narrowest = kernel.traits.has_width ? float(kernel.least_scale) * bandwidth : HUGE_VALF;
    const float reach = sizeof(T) == 4 ? float(kernel.traits.reach * kernel.most_scale) * bandwidth : HUGE_VALF;
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      // So few features give only a rough distance, hence the margin. 16-bit products need their
      // centres sooner.
      const float limit = close_limit_of_row(norm[i], kernel.traits.is_smooth, narrowest, reach);
      const float least = call_.plan.precision == HALF_PRODUCTS ? float(GROUP_RADIUS) * norm[i] : 0;
      const float radius = greater(least, lesser(1.5f * limit, 2 * norm[i] * float(NARROW_CLOSE_FRACTION)));
      const unsigned low = __ballot_sync(~0u, distance[0][i] < radius);
      const unsigned high = __ballot_sync(~0u, distance[1][i] < radius);
      const std::uint64_t real_rows = ~std::uint64_t(0) >> (kRows - rows_);
      if (lane() == 0)
        memory_.neighbours[kOwnRows * warp() + i] = (std::uint64_t(high) << kWarp | low) & real_rows;
    }
  }

  // One warp. A row is among its own neighbours.
  DSTL_DEVICE void choose_pivots(Pivots& pivots) const {
    const auto crowded_from = [&](int first) {
      const bool is_crowded = __popcll(memory_.neighbours[first + lane()]) > GROUP_MIN_NEIGHBOURS;
      return std::uint64_t(__ballot_sync(~0u, is_crowded)) << first;
    };
    std::uint64_t left = crowded_from(0) | crowded_from(kWarp);
    if (lane() != 0) return;
    int groups = 1;
    pivots.row[1] = row(rows_ / 2);
    while (left != 0 && groups < MAX_GROUPS) {
      const int s = lesser(__ffsll(left) - 1, rows_ - 1);
      pivots.row[groups++] = row(s);
      left &= (left - 1) & ~memory_.neighbours[s];
    }
    pivots.groups = groups;
    pivots.mean_norm = mean_norm_ * unit_;
  }

  const Call<T>& call_;
  Memory& memory_;
  const int l_, rows_, features_;
  float mean_norm_;  // of the scaled sample
  double unit_;      // from its squared distances to those of whole rows
};

// A few far outliers drag the mean away from all the other rows, which the sample does not show. Its
// scatter is then far below the batch's, and any sampled row is a better centre.
DSTL_DEVICE int count_groups(const Pivots& pivots, const Batch& batch, double scatter) {
  constexpr double kOutlierRatio = 256;
  const bool has_outliers = scatter > kOutlierRatio * pivots.mean_norm * batch.total_rows();
  return greater(pivots.groups, has_outliers ? 2 : 1);
}

}  // namespace dstl::cuda
