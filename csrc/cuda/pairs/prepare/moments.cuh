// The first launch: means, scatter and classes, and from them the constants of the later kernels.
//
// A block sums a band of 32 features over some of the rows, in float64 and relative to each
// domain's first row. Other blocks count LMMD's classes. Whichever finishes last combines it all.
#pragma once

#include "cuda/gemm/tensor_cores.cuh"
#include "cuda/pairs/prepare/weights.cuh"

namespace dstl::cuda {

struct MomentsPlan {
  struct OfLayer {
    int first_block, bands;
    SplitK<double> split;
    Moments* of_band;
  } layer[MAX_LAYERS];
  int feature_blocks = 0, class_blocks, finishers;

  MomentsPlan(const Problem& problem, const Batch& batch, unsigned* tickets, const Stream& stream,
              Arena& arena) {
    const Index max_splits = greater(batch.rows[kSource], batch.rows[kTarget]) / (8 * kWarps);
    finishers = class_blocks =
        int(batch.classes() + ceil_div(rows_to_inspect(problem, batch), kWarps));
    for (int l = 0; l < batch.layers; ++l) {
      const int bands = int(ceil_div(batch.layer[l].width, kWarp));
      const int count = SplitK<double>::count_for(bands, 2 * stream.multiprocessors, max_splits);
      const SplitK<double> split{
          count, tickets + l * stream.multiprocessors,
          arena.take<Quad<double>>(count > 1 ? bands * count * kThreads : 0)};
      layer[l] = {feature_blocks, bands, split, arena.take<Moments>(bands)};
      feature_blocks += bands * count;
      finishers += bands;
    }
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
DSTL_DEVICE Moments centre_feature(const Call<T>& call, const Problem& problem, int l, Index k,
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
  const double pooled = mean[kSource] - gap * (double(batch.rows[kTarget]) / batch.total_rows());
  moments.mean_square = pooled * pooled;

  const auto set_centre = [&](int group, double centre) {
    call.centre(l, group, k) = {T(centre), T(centre - T(centre))};
  };
  set_centre(0, l >= problem.kernels || problem.kernel[l].is_radial() ? pooled : 0);
  set_centre(group_of(kSource), mean[kSource]);
  set_centre(group_of(kTarget), mean[kTarget]);
  return moments;
}

DSTL_DEVICE Moments block_sum(const Moments& own) {
  double values[] = {own.scatter[kSource], own.scatter[kTarget], own.gap, own.mean_square};
  block_sums(values);
  return {{values[0], values[1]}, values[2], values[3]};
}

// True in the block that finishes its band.
template <class T>
DSTL_DEVICE bool moments_of_band(const Call<T>& call, const Problem& problem, int l,
                                 const MomentsPlan::OfLayer& plan) {
  const int block = blockIdx.x - plan.first_block;
  const int band = block % plan.bands, split_index = block / plan.bands;
  const Index k = Index(band) * kWarp + lane();
  const bool is_real = k < call.batch.layer[l].width;
  OffsetSums own[1] = {};
  if (is_real)
    own[0] = sum_offsets(call, l, k, split_index * kWarps + warp(), plan.split.count * kWarps);
  if (!plan.split.gather(band, split_index, own)) return false;

  __shared__ OffsetSums of_warp[kWarps][kWarp];
  of_warp[warp()][lane()] = own[0];
  __syncthreads();
  if (warp() != 0) return true;
  for (int w = 1; w < kWarps; ++w) {
    DSTL_UNROLL
    for (int i = 0; i < 4; ++i) own[0][i] += of_warp[w][lane()][i];
  }
  const Moments part = is_real ? centre_feature(call, problem, l, k, own[0]) : Moments{};
  const Moments moments{{warp_sum(part.scatter[kSource]), warp_sum(part.scatter[kTarget])},
                        warp_sum(part.gap),
                        warp_sum(part.mean_square)};
  if (lane() == 0) plan.of_band[band] = moments;
  return true;
}

// The groups that need no search.
template <class T>
DSTL_DEVICE void start_groups(const KernelConstants<T>& constants, int l, Groups<T>& groups) {
  groups.count = constants.has_coral ? kDomainGroups : 1;
  // A row's own centre is no farther from it than this.
  groups.operand_scale = operand_scale<T>(std::sqrt(constants.layer[l].scatter));
  groups.operand_unit = 1 / groups.operand_scale;
  for (int g = 0; g < kDomainGroups; ++g)
    for (int h = 0; h < kDomainGroups; ++h)
      groups.separation[g][h] = g != h && g != 0 && h != 0 ? T(constants.layer[l].gap) : 0;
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
    if (!moments_of_band(call, problem, l, plan.layer[l])) return;
  } else if (past_features < batch.classes()) {
    tally_class(call, past_features);
  } else {
    inspect_row(call, problem, (past_features - batch.classes()) * kWarps + warp());
  }
  if (!is_last_block(&call.control->ticket, plan.finishers)) return;

  for (int l = 0; l < batch.layers; ++l) {
    Moments own{};
    for (int band = threadIdx.x; band < plan.layer[l].bands; band += kThreads)
      own.add(plan.layer[l].of_band[band]);
    own = block_sum(own);
    if (threadIdx.x == 0) call.moments[l] = own;
  }
  const ClassSummary classes = batch.labels ? find_class_factors(call) : ClassSummary{1, true};
  if (threadIdx.x != 0) return;
  KernelConstants<T>& constants = *call.constants;
  calibrate(problem, call.plan, call.components, batch, call.moments, classes.divisor, constants);
  // Raising an error would make the host wait. Every gradient is multiplied by its unit, so this
  // makes them all NaN.
  constants.gives_nan |= !classes.has_valid_labels || call.control->bad_probabilities;
  for (int l = 0; l < batch.layers; ++l) {
    if (constants.gives_nan) constants.layer[l].gradient_unit = NAN;
    start_groups(constants, l, call.groups[l]);
  }
  *call.sums = initial_sums(call.plan.algorithm, batch, constants, call.moments[0]);
  write_loss(call);  // which stands if this rank has no panel
}

}  // namespace dstl::cuda
