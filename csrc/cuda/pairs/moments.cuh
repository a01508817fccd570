// The first launch: means, scatter and classes, and from them the constants of the later kernels.
//
// A block sums a group of 32 features over some of the rows, in float64 and relative to each
// domain's first row. Other blocks count LMMD's classes. Whichever finishes last combines it all.
#pragma once

#include "cuda/pairs/weights.cuh"

namespace dstl::cuda {

struct MomentsPlan {
  struct OfLayer {
    int first_block, groups;
    SplitK<double> split;
    Moments* of_group;
  } layer[MAX_LAYERS];
  int feature_blocks = 0, class_blocks, finishers;
  Moments* moments;

  MomentsPlan(const Batch& batch, unsigned* tickets, const Stream& stream, Arena& arena) {
    const Index max_splits = greater(batch.rows[kSource], batch.rows[kTarget]) / (8 * kWarps);
    finishers = class_blocks =
        int(batch.labels ? batch.classes() + ceil_div(batch.rows[kTarget], kWarps) : 0);
    for (int l = 0; l < batch.layers; ++l) {
      const int groups = int(ceil_div(batch.layer[l].width, kWarp));
      const int count = SplitK<double>::count_for(groups, 2 * stream.multiprocessors, max_splits);
      const SplitK<double> split{
          count, tickets + l * stream.multiprocessors,
          arena.take<Quad<double>>(count > 1 ? groups * count * kThreads : 0)};
      layer[l] = {feature_blocks, groups, split, arena.take<Moments>(groups)};
      feature_blocks += groups * count;
      finishers += groups;
    }
    moments = arena.take<Moments>(batch.layers);
  }
};

// A feature's offsets from the first row: their sum in each domain, and then that of their squares.
using OffsetSums = Quad<double>;

template <class T>
DSTL_DEVICE OffsetSums sum_offsets(const Call<T>& call, int l, Index k, int first_row, int step) {
  const Index width = call.batch.layer[l].width;
  OffsetSums offsets{};
  with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) {
    DSTL_UNROLL
    for (int domain = kSource; domain <= kTarget; ++domain) {
      const auto* column = call.row(type, l, domain * call.batch.rows[kSource]) + k;
      const double origin = widen(column[0]);
#pragma unroll 4
      for (Index i = first_row; i < call.batch.rows[domain]; i += step) {
        const double offset = widen(column[i * width]) - origin;
        offsets[domain] += offset;
        offsets[2 + domain] += offset * offset;
      }
    }
  });
  return offsets;
}

// Writes the centres of one feature, and returns its part of the moments.
template <class T>
DSTL_DEVICE Moments centre_feature(const Call<T>& call, bool has_mmd, int l, Index k,
                                   const OffsetSums& offsets) {
  const Batch& batch = call.batch;
  Moments moments{};
  double mean[2];
  DSTL_UNROLL
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double shift = offsets[domain] / batch.rows[domain];
    moments.scatter[domain] = offsets[2 + domain] - offsets[domain] * shift;
    mean[domain] = call.feature(l, domain * batch.rows[kSource], k) + shift;
  }
  const double gap = mean[kSource] - mean[kTarget];
  moments.gap = gap * gap;
  if (l == 0) call.gap[k] = T(gap);
  DSTL_UNROLL
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double centre = blend(mean[kSource], mean[kTarget],
                                fraction_of_target_mean(batch, has_mmd, Domain(domain)));
    call.centre[l][domain][k] = {T(centre), T(centre - T(centre))};
  }
  return moments;
}

DSTL_DEVICE Moments block_sum(const Moments& own) {
  double values[] = {own.scatter[kSource], own.scatter[kTarget], own.gap};
  block_sums(values);
  return {{values[0], values[1]}, values[2]};
}

// True in the block that finishes its group.
template <class T>
DSTL_DEVICE bool moments_of_group(const Call<T>& call, bool has_mmd, int l,
                                  const MomentsPlan::OfLayer& plan) {
  const int block = blockIdx.x - plan.first_block;
  const int group = block % plan.groups, split_index = block / plan.groups;
  const Index k = Index(group) * kWarp + lane();
  const bool is_real = k < call.batch.layer[l].width;
  OffsetSums own[1] = {};
  if (is_real)
    own[0] = sum_offsets(call, l, k, split_index * kWarps + warp(), plan.split.count * kWarps);
  if (!plan.split.gather(group, split_index, own)) return false;

  __shared__ OffsetSums of_warp[kWarps][kWarp];
  of_warp[warp()][lane()] = own[0];
  __syncthreads();
  if (warp() != 0) return true;
  for (int w = 1; w < kWarps; ++w) {
    DSTL_UNROLL
    for (int i = 0; i < 4; ++i) own[0][i] += of_warp[w][lane()][i];
  }
  const Moments part = is_real ? centre_feature(call, has_mmd, l, k, own[0]) : Moments{};
  const Moments moments{{warp_sum(part.scatter[kSource]), warp_sum(part.scatter[kTarget])},
                        warp_sum(part.gap)};
  if (lane() == 0) plan.of_group[group] = moments;
  return true;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    find_moments(const __grid_constant__ Call<T> call, const __grid_constant__ Problem problem,
                 const __grid_constant__ MomentsPlan plan) {
  if (call.is_idle()) return;
  const Batch& batch = call.batch;
  const Index past_features = Index(blockIdx.x) - plan.feature_blocks;
  if (past_features < 0) {
    int l = batch.layers - 1;
    while (plan.layer[l].first_block > int(blockIdx.x)) --l;
    if (!moments_of_group(call, problem.kernels > 0, l, plan.layer[l])) return;
  } else if (past_features < batch.classes()) {
    tally_class(call, past_features);
  } else {
    inspect_probabilities(call, (past_features - batch.classes()) * kWarps + warp());
  }
  if (!is_last_block(&call.control->ticket, plan.finishers)) return;

  for (int l = 0; l < batch.layers; ++l) {
    Moments own{};
    for (int group = threadIdx.x; group < plan.layer[l].groups; group += kThreads)
      own.add(plan.layer[l].of_group[group]);
    own = block_sum(own);
    if (threadIdx.x == 0) plan.moments[l] = own;
  }
  const ClassSummary classes = batch.labels ? find_class_factors(call) : ClassSummary{1, true};
  if (threadIdx.x != 0) return;
  KernelConstants<T>& constants = *call.constants;
  calibrate(problem, call.plan, call.components, batch, plan.moments, classes.divisor, constants);
  // Raising an error would make the host wait. Every gradient is multiplied by its unit, so this
  // makes them all NaN.
  constants.gives_nan |= !classes.valid;
  for (int l = 0; constants.gives_nan && l < batch.layers; ++l)
    constants.layer[l].gradient_unit = NAN;
  *call.sums = initial_sums(call.plan.algorithm, batch, constants, plan.moments[0]);
}

}  // namespace dstl::cuda
