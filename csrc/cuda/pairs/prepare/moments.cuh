// The means and the scatter of a layer.
//
// A block sums a band of 8 features at a time, in float64 and relative to each domain's first row.
// Bands are narrow so that a block can take all rows, and needs no other block's sums. Only a tall
// batch has its rows shared out, by a launch of its own.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

constexpr int kSurveyThreads = 512, kBand = 8, kBandRows = kSurveyThreads / kBand;

// A feature's offsets from the first row: their sum in each domain, and then that of their squares.
using OffsetSums = Quad<double>;

struct MomentsPlan {
  int blocks, splits;
  OffsetSums* of_split;  // [split][feature], if there are several
  Moments* of_block;

  static MomentsPlan take(const Batch& batch, int l, const Stream& stream, Arena& arena) {
    constexpr Index kMostUnsplitRows = 48 * kBandRows, kLeastSplitRows = 8 * kBandRows;
    const Index width = batch.layer[l].width, rows = batch.total_rows();
    MomentsPlan plan{int(lesser<Index>(ceil_div(width, kBand), 2 * stream.multiprocessors)), 1, {}, {}};
    if (rows > kMostUnsplitRows)
      plan.splits = int(lesser<Index>(4 * stream.multiprocessors / plan.blocks, rows / kLeastSplitRows));
    plan.of_split = arena.take<OffsetSums>(plan.splits > 1 ? plan.splits * width : 0);
    plan.of_block = arena.take<Moments>(plan.blocks);
    return plan;
  }
};

// This thread's part of the sums of feature k.
template <class T>
DSTL_DEVICE OffsetSums sum_offsets(const Call<T>& call, int l, Index k, int split, int splits) {
  const Index width = call.batch.layer[l].width;
  const int rows[] = {int(call.batch.rows[kSource]), int(call.batch.rows[kTarget])};
  OffsetSums sums{};
  with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) {
    const decltype(type) column[] = {call.row(type, l, 0) + k, call.row(type, l, rows[kSource]) + k};
    const Pack<T, 2> origin{T(widen(*column[kSource])), T(widen(*column[kTarget]))};
    // Past its end, the shorter domain reads its first row again, which adds nothing.
    const auto value = [&](int domain, int i) {
      return T(widen(column[domain][i < rows[domain] ? i * width : 0]));
    };
    each_loaded<32 / sizeof(T)>(
        split * kBandRows + threadIdx.x / kBand, greater(rows[kSource], rows[kTarget]), splits * kBandRows,
        [&](int i) { return Pack<T, 2>{value(kSource, i), value(kTarget, i)}; },
        [&](int, const Pack<T, 2>& x) {
          DSTL_UNROLL
          for (int domain = kSource; domain <= kTarget; ++domain) {
            const double offset = double(x[domain]) - origin[domain];
            sums[domain] += offset;
            sums[2 + domain] += offset * offset;
          }
        });
  });
  return sums;
}

// The whole block brings its parts, and the first 8 threads get the sums of the band's features.
DSTL_DEVICE OffsetSums sum_over_rows(OffsetSums own) {
  constexpr int kSurveyWarps = kSurveyThreads / kWarp;
  __shared__ double of_warp[kSurveyWarps][4][kBand];
  __syncthreads();  // the last band's have been read
  DSTL_UNROLL
  for (int i = 0; i < 4; ++i) {
    own[i] += __shfl_xor_sync(~0u, own[i], kBand);
    own[i] += __shfl_xor_sync(~0u, own[i], 2 * kBand);
    if (lane() < kBand) of_warp[warp()][i][lane()] = own[i];
  }
  __syncthreads();
  if (warp() != 0) return own;
  double sum = 0;
  DSTL_UNROLL
  for (int w = 0; w < kSurveyWarps; ++w) sum += of_warp[w][lane() / kBand][lane() % kBand];
  DSTL_UNROLL
  for (int i = 0; i < 4; ++i) own[i] = __shfl_sync(~0u, sum, i * kBand + lane() % kBand);
  return own;
}

// The grid's axes are the plan's blocks and its splits.
template <class T>
__global__ void __launch_bounds__(kSurveyThreads, 2)
    sum_tall_layer(const __grid_constant__ Call<T> call, int l, const MomentsPlan plan) {
  if (call.is_idle()) return;
  const Index width = call.batch.layer[l].width;
  for (Index band = blockIdx.x * kBand; band < width; band += plan.blocks * kBand) {
    const Index k = band + threadIdx.x % kBand;
    const OffsetSums sums =
        sum_over_rows(sum_offsets(call, l, lesser(k, width - 1), blockIdx.y, plan.splits));
    if (threadIdx.x < kBand && k < width) plan.of_split[blockIdx.y * width + k] = sums;
  }
}

// Writes the means of one feature, and returns its part of the moments.
template <class T>
DSTL_DEVICE Moments finish_feature(const Call<T>& call, const Problem& problem, int l, Index k,
                                   const OffsetSums& offsets) {
  const Batch& batch = call.batch;
  Moments moments{};
  double mean[kMeans];
  DSTL_UNROLL
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double shift = offsets[domain] / batch.rows[domain];
    moments.scatter[domain] = offsets[2 + domain] - offsets[domain] * shift;
    mean[domain] = call.feature(l, domain * batch.rows[kSource], k) + shift;
  }
  const double gap = mean[kSource] - mean[kTarget];
  const double pooled = mean[kSource] - gap * (double(batch.rows[kTarget]) / batch.total_rows());
  moments.gap = gap * gap;
  moments.mean_square = pooled * pooled;
  mean[kPooled] = problem.is_radial(l) ? pooled : 0;
  DSTL_UNROLL
  for (int which = 0; which < kMeans; ++which)
    call.mean(l, which, k) = {T(mean[which]), T(mean[which] - T(mean[which]))};
  return moments;
}

DSTL_DEVICE Moments warp_sum(const Moments& own) {
  return {{warp_sum(own.scatter[kSource]), warp_sum(own.scatter[kTarget])}, warp_sum(own.gap), warp_sum(own.mean_square)};
}

// The job of one of the plan's blocks.
template <class T>
DSTL_DEVICE void find_moments(const Call<T>& call, const Problem& problem, int l,
                              const MomentsPlan& plan, int block) {
  const Index width = call.batch.layer[l].width;
  Moments moments{};
  DSTL_NO_UNROLL
  for (Index band = block * kBand; band < width; band += plan.blocks * kBand) {
    const Index k = band + threadIdx.x % kBand, clamped = lesser(k, width - 1);
    OffsetSums sums = plan.splits == 1 ? sum_offsets(call, l, clamped, 0, 1) : OffsetSums{};
    DSTL_NO_UNROLL
    for (int split = threadIdx.x / kBand; plan.splits > 1 && split < plan.splits; split += kBandRows)
      sums += plan.of_split[split * width + clamped];
    sums = sum_over_rows(sums);
    if (threadIdx.x < kBand && k < width) moments.add(finish_feature(call, problem, l, k, sums));
  }
  if (warp() != 0) return;
  moments = warp_sum(moments);
  if (lane() == 0) plan.of_block[block] = moments;
}

// The whole layer's, for a warp of a later launch.
DSTL_DEVICE Moments total_moments(const MomentsPlan& plan) {
  Moments moments{};
  each_loaded<4>(lane(), plan.blocks, kWarp, [&](int block) { return plan.of_block[block]; },
      [&](int, const Moments& part) { moments.add(part); });
  return warp_sum(moments);
}

}  // namespace dstl::cuda
