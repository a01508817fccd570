// The means and the scatter of a layer.
//
// A block sums a band of 8 to 32 features at a time, in float64 and relative to each domain's first
// row. Bands are narrow so that a block can take all rows, and needs no other block's sums. Only a
// tall batch has its rows shared out, by a launch of its own.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

constexpr int kSurveyThreads = 512, kLeastBand = 8, kMostBand = kWarp;

// A feature's offsets from the first row: their sum in each domain, and then that of their squares.
using OffsetSums = Quad<double>;

struct MomentsPlan {
  int band, blocks, splits;
  OffsetSums* of_split;  // [split][feature], if there are several
  Moments* of_block;

  // A thread owns a feature of the band, and every so many rows.
  DSTL_DEVICE int own_feature() const { return threadIdx.x & (band - 1); }
  DSTL_DEVICE int own_row() const { return threadIdx.x >> highest_bit(band); }
  DSTL_SHARED int row_step() const { return kSurveyThreads >> highest_bit(band); }

  static MomentsPlan take(const Batch& batch, int l, const Stream& stream, Arena& arena) {
    constexpr Index kMostUnsplitRows = 48, kLeastSplitRows = 8;  // of a thread
    const Index width = batch.layer[l].width;
    MomentsPlan plan{};
    plan.band = greater(kLeastBand,
                        Team::covering(ceil_div(width, stream.multiprocessors), kMostBand).size);
    plan.blocks = int(lesser<Index>(ceil_div(width, plan.band), stream.multiprocessors));
    const Index rows = batch.total_rows() / plan.row_step();
    plan.splits =
        rows > kMostUnsplitRows
            ? int(lesser<Index>(4 * stream.multiprocessors / plan.blocks, rows / kLeastSplitRows))
            : 1;
    plan.of_split = arena.take<OffsetSums>(plan.splits > 1 ? plan.splits * width : 0);
    plan.of_block = arena.take<Moments>(plan.blocks);
    return plan;
  }
};

// Feature k of each domain's first row. A feature past the last is 0 in all rows.
template <class T>
DSTL_DEVICE Pack<T, 2> first_rows(const Call<T>& call, int l, Index k) {
  const FeaturePair& layer = call.batch.layer[l];
  Pack<T, 2> values{};
  with_dtype<T>(layer.dtype, [&](auto* type) {
    DSTL_UNROLL
    for (int domain = kSource; domain <= kTarget; ++domain)
      if (k < layer.width) values[domain] = widen(decltype(type)(layer.features[domain])[k]);
  });
  return values;
}

// The sum of some values' offsets from `origin`, and that of their squares.
template <class T, int Run>
DSTL_DEVICE Pack<double, 2> sum_in_float64(const Pack<T, Run>& x, T origin) {
  Pack<double, 2> sums{};
  DSTL_UNROLL
  for (int r = 0; r < Run; ++r) {
    const double offset = double(x[r]) - origin;
    sums += {offset, offset * offset};
  }
  return sums;
}

// The same for the first `count`, since most GPUs are 32 or 64 times as slow in float64. The run is
// summed in float32 about its first value, where little cancels, and its totals are then moved.
template <int Run>
DSTL_DEVICE Pack<double, 2> sum_in_float32(Pack<float, Run> x, int count, float origin) {
  float sum = 0, squares = 0;
  bool is_constant = true;
  DSTL_UNROLL
  for (int r = 1; r < Run; ++r) {
    if (r >= count) x[r] = x[0];
    const float offset = x[r] - x[0];
    sum += offset, squares += offset * offset, is_constant &= offset == 0;
  }
  Pack<double, 2> own{sum, squares};
  const bool is_in_range = is_constant || (squares > 0x1p-80f && squares < HUGE_VALF);
  if (!is_in_range) own = sum_in_float64(x, x[0]);
  const double first = double(x[0]) - origin, total = own[0] + count * first;
  return {total, own[1] + first * (own[0] + total)};
}

// A thread has so many loads in flight from each domain. Only long runs are summed in float32.
constexpr int kShortRun = 4, kLongRun = 8;

// This thread's part of the sums of feature k.
template <int Run, class T>
DSTL_DEVICE OffsetSums sum_runs(const Call<T>& call, int l, Index k, const Pack<T, 2>& origin,
                                int first, int step) {
  const FeaturePair& layer = call.batch.layer[l];
  const int rows[] = {int(call.batch.rows[kSource]), int(call.batch.rows[kTarget])};
  const int end = k < layer.width ? greater(rows[kSource], rows[kTarget]) : 0;
  OffsetSums sums{};
  with_dtype<T>(layer.dtype, [&](auto* type) {
    const Index start = first * layer.width + k, stride = step * layer.width;
    decltype(type) at[] = {decltype(type)(layer.features[kSource]) + start,
                           decltype(type)(layer.features[kTarget]) + start};
    DSTL_NO_UNROLL
    for (int i = first; i < end; i += Run * step) {
      Pack<T, Run> x[2];
      int count[2] = {};
      DSTL_UNROLL
      for (int r = 0; r < 2 * Run; ++r) {
        const bool is_row = i + r / 2 * step < rows[r % 2];
        x[r % 2][r / 2] = is_row ? T(widen(*at[r % 2])) : origin[r % 2];
        at[r % 2] += stride, count[r % 2] += is_row;
      }
      DSTL_UNROLL
      for (int domain = kSource; domain <= kTarget; ++domain) {
        Pack<double, 2> run;
        if constexpr (Run == kLongRun)
          run = sum_in_float32(x[domain], count[domain], origin[domain]);
        else
          run = sum_in_float64(x[domain], origin[domain]);
        sums[domain] += run[0], sums[2 + domain] += run[1];
      }
    }
  });
  return sums;
}

template <class T>
DSTL_DEVICE OffsetSums sum_offsets(const Call<T>& call, int l, Index k, const Pack<T, 2>& origin,
                                   const MomentsPlan& plan, int split) {
  const int first = split * plan.row_step() + plan.own_row(), step = plan.splits * plan.row_step();
  if constexpr (sizeof(T) == 4)
    if (call.batch.total_rows() > 2 * kShortRun * step)
      return sum_runs<kLongRun>(call, l, k, origin, first, step);
  return sum_runs<kShortRun * 4 / sizeof(T)>(call, l, k, origin, first, step);
}

// The whole block brings its parts, and its first threads get the sums of the band's features.
DSTL_DEVICE OffsetSums sum_over_rows(OffsetSums own, int band) {
  constexpr int kSurveyWarps = kSurveyThreads / kWarp;
  __shared__ double of_warp[kSurveyWarps][4][kMostBand], total[4][kMostBand];
  DSTL_UNROLL
  for (int i = 0; i < 4; ++i) {
    DSTL_UNROLL
    for (int step = kLeastBand; step < kWarp; step *= 2)
      if (step >= band) own[i] += __shfl_xor_sync(~0u, own[i], step);
    if (lane() < band) of_warp[warp()][i][lane()] = own[i];
  }
  __syncthreads();
  if (warp() < 4 && lane() < band) {
    double sum = 0;
    DSTL_UNROLL
    for (int w = 0; w < kSurveyWarps; ++w) sum += of_warp[w][warp()][lane()];
    total[warp()][lane()] = sum;
  }
  __syncthreads();
  if (int(threadIdx.x) >= band) return {};
  return {total[0][lane()], total[1][lane()], total[2][lane()], total[3][lane()]};
}

// The grid's axes are the plan's blocks and its splits.
template <class T>
__global__ void __launch_bounds__(kSurveyThreads, 2)
    sum_tall_layer(const __grid_constant__ Call<T> call, int l, const MomentsPlan plan) {
  ptx::follow_previous_launch();
  if (call.is_idle()) return;
  const Index width = call.batch.layer[l].width;
  for (Index first = blockIdx.x * plan.band; first < width; first += plan.blocks * plan.band) {
    const Index k = first + plan.own_feature();
    const OffsetSums sums =
        sum_over_rows(sum_offsets(call, l, k, first_rows(call, l, k), plan, blockIdx.y), plan.band);
    if (int(threadIdx.x) < plan.band && k < width) plan.of_split[blockIdx.y * width + k] = sums;
  }
}

// Writes the means of one feature, and returns its part of the moments.
template <class T>
DSTL_DEVICE Moments finish_feature(const Call<T>& call, const Problem& problem, int l, Index k,
                                   const Pack<T, 2>& origin, const OffsetSums& offsets) {
  const Batch& batch = call.batch;
  Moments moments{};
  double mean[kMeans];
  DSTL_UNROLL
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double shift = offsets[domain] * batch.per_row[domain];
    moments.scatter[domain] = offsets[2 + domain] - offsets[domain] * shift;
    mean[domain] = origin[domain] + shift;
  }
  const double gap = mean[kSource] - mean[kTarget];
  const double pooled = mean[kSource] - gap * (batch.rows[kTarget] * batch.per_total_row);
  moments.gap = gap * gap;
  moments.mean_square = pooled * pooled;
  mean[kPooled] = problem.is_radial(l) ? pooled : 0;
  DSTL_UNROLL
  for (int which = 0; which < kMeans; ++which) {
    call.mean(l, which, kRounded)[k] = T(mean[which]);
    call.mean(l, which, kRest)[k] = T(mean[which] - T(mean[which]));
  }
  return moments;
}

DSTL_DEVICE Moments warp_sum(const Moments& own) {
  return {{warp_sum(own.scatter[kSource]), warp_sum(own.scatter[kTarget])},
          warp_sum(own.gap),
          warp_sum(own.mean_square)};
}

// The job of one of the plan's blocks.
template <class T>
DSTL_DEVICE void find_moments(const Call<T>& call, const Problem& problem, int l,
                              const MomentsPlan& plan, int block) {
  const Index width = call.batch.layer[l].width;
  Moments moments{};
  DSTL_NO_UNROLL
  for (Index first = block * plan.band; first < width; first += plan.blocks * plan.band) {
    const Index k = first + plan.own_feature();
    const Pack<T, 2> origin = first_rows(call, l, k);
    OffsetSums sums = plan.splits == 1 ? sum_offsets(call, l, k, origin, plan, 0) : OffsetSums{};
    DSTL_NO_UNROLL
    for (int split = plan.own_row(); plan.splits > 1 && k < width && split < plan.splits;
         split += plan.row_step())
      sums += plan.of_split[split * width + k];
    sums = sum_over_rows(sums, plan.band);
    if (int(threadIdx.x) < plan.band && k < round_up(width, 4))
      moments.add(finish_feature(call, problem, l, k, origin, sums));
  }
  if (warp() != 0) return;
  moments = warp_sum(moments);
  if (lane() == 0) plan.of_block[block] = moments;
}

// The whole layer's, for a warp of a later launch.
DSTL_DEVICE Moments total_moments(const MomentsPlan& plan) {
  Moments moments{};
  each_loaded<4>(
      lane(), plan.blocks, kWarp, [&](int block) { return plan.of_block[block]; },
      [&](int, const Moments& part) { moments.add(part); });
  return warp_sum(moments);
}

}  // namespace dstl::cuda
