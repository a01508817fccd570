// The passes over pairs of rows. Each finds the moments of the features, the constants that follow
// from them, and then one reduction: the loss, the sums between bins, or the median.
#include "cpu/covariance/narrow.h"
#include "cpu/covariance/tiled.h"
#include "cpu/entry_points.h"
#include "cpu/pairs/blocks.h"
#include "cpu/pairs/group_sums.h"
#include "cpu/pairs/live_bandwidth.h"
#include "cpu/pairs/panels.h"
#include "cpu/pairs/prepare/moments.h"
#include "cpu/pairs/ring.h"
#include "cpu/samples/facts.h"
#include "cpu/samples/labellings.h"
#include "cpu/samples/median.h"
#include "cpu/sets/each.h"

namespace dstl::DSTL_ISA {
namespace {

// What comes before any reduction.
template <class T>
struct Prelude {
  Scratch scratch;
  Features<T> features[MAX_LAYERS];
  Moments moments[MAX_LAYERS];
  Weights<T> weights{};
  KernelConstants<T> constants;
  PackedLayer<T> layers[MAX_LAYERS];

  Prelude(const LossArgs& args, const Tiling& tiling, ThreadTeam team) {
    const auto& [problem, plan, batch, components] = args;
    const bool in_tiles = plan.algorithm == TILES;
    for (int l = 0; l < batch.layers; ++l)
      moments[l] = find_moments(problem, batch, l, in_tiles && tiling.splits_features(batch, l),
                                team, scratch, features[l]);
    const Index* const place = batch.labels ? tiling.deal_blocks(batch, scratch) : nullptr;
    if (in_tiles) weights = build_weights<T>(problem, batch, place, scratch);
    for (int l = 0; l < problem.kernels; ++l)
      if (problem.kernel[l].expects_probabilities)
        weights.validity = greater(weights.validity, check_rows(features[l]));
    calibrate(problem, plan, components, batch, moments, weights.divisor, constants);
    constants.gives_nan |= weights.validity == Validity::kNotFinite;
  }

  PairPass<T> pair_pass(const LossArgs& args, const Tiling& tiling) {
    return {args.problem, args.plan, args.batch, constants, features, weights, tiling, layers};
  }
};

template <class T>
void fill_with_nan(const Batch& batch) {
  *static_cast<T*>(batch.loss) = NAN;
  for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l)
    for (const Domain domain : {kSource, kTarget})
      std::fill_n(static_cast<T*>(batch.layer[l].gradient[domain]),
                  batch.rows[domain] * batch.layer[l].width, NAN);
}

template <class T>
bool find_loss(const LossArgs& args, ThreadTeam team) {
  const auto& [problem, plan, batch, components] = args;
  const Tiling tiling = Tiling::of_panels(batch, team);
  if (plan.algorithm == TILES) team = tiling.team;
  Prelude<T> prelude(args, tiling, team);
  auto& [scratch, features, moments, weights, constants, layers] = prelude;
  if (plan.cancelled) *plan.cancelled = false;
  if (constants.gives_nan) return fill_with_nan<T>(batch), true;
  if (weights.validity == Validity::kInvalid) return false;

  Sums sums = initial_sums(plan.algorithm, batch, constants, moments[0]);
  RoundingEstimate rounding[MAX_LAYERS] = {};
  if (plan.algorithm == TILES) {
    PairPass<T> pass = prelude.pair_pass(args, tiling);
    sums.add(sum_pairs(pass, scratch, rounding));
  } else if (plan.algorithm == DIFFERENCES) {
    sums.add(sum_ring(batch, constants, features, team, scratch));
  } else if (features[0].width <= kMaxNarrowWidth) {
    sums.add(sum_narrow_covariance(batch, constants, features[0], team, scratch));
  } else {
    sums.add(CovarianceSum<T>(batch, constants, features[0], team, scratch).run());
  }
  *static_cast<T*>(batch.loss) = T(total_loss(constants, sums));
  for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l)
    if (problem.is_live(l))
      remove_radial_part(constants.layer[l], features[l],
                         plan.algorithm == TILES && tiling.splits_features(batch, l), team,
                         scratch);

  if (!plan.cancelled) return true;
  *plan.cancelled = has_cancelled(plan.algorithm, sums);
  for (int l = 0; l < batch.layers; ++l)
    if (rounding[l].relative_error > 0)
      *plan.cancelled |= needs_full_products(
          constants.layer[l], rounding[l].relative_error, rounding[l].terms,
          square_norm_of_gradient(features[l], constants.layer[l].gradient_unit, team, scratch),
          rounding[l].mean_norm);
  return true;
}

// Calls reduce(pass, scratch) on a packed layer, and returns false if the input gives NaN.
template <class T, class Reduce>
bool reduce_tiles(const LossArgs& args, double work_per_pair, ThreadTeam team, Reduce reduce) {
  const Tiling tiling = Tiling::of_lone_tiles(args.batch, work_per_pair, team);
  Prelude<T> prelude(args, tiling, tiling.team);
  if (prelude.constants.gives_nan) return false;
  PairPass<T> pass = prelude.pair_pass(args, tiling);
  LayerPacker<T>(pass, 0, prelude.scratch).run();
  reduce(pass, prelude.scratch);
  return true;
}

template <class Reduce>
bool reduce_tiles(const LossArgs& args, double work_per_pair, ThreadTeam team, Reduce reduce) {
  return args.batch.is_float64() ? reduce_tiles<double, Reduce>(args, work_per_pair, team, reduce)
                                 : reduce_tiles<float, Reduce>(args, work_per_pair, team, reduce);
}

}  // namespace

bool discrepancy(const LossArgs& args, ThreadTeam team) {
  if (args.plan.algorithm == SETS)
    return args.batch.is_float64() ? sum_sets<double>(args, team) : sum_sets<float>(args, team);
  return args.batch.is_float64() ? find_loss<double>(args, team) : find_loss<float>(args, team);
}

void sum_blocks(const LossArgs& args, const Bins& bins, ThreadTeam team) {
  const int scales = args.problem.components;
  const auto reduce = [&](const auto& pass, Scratch& scratch) {
    bins.are_groups ? GroupSums(pass, bins, scratch).run() : BlockSums(pass, bins, scratch).run();
  };
  if (!reduce_tiles(args, 4 * scales, team, reduce))
    std::fill_n(bins.sums, (bins.are_groups ? 1 : scales) * bins.sums_per_scale(), NAN);
}

double median(const LossArgs& args, Index block_rows, ThreadTeam team) {
  double result = NAN;
  reduce_tiles(args, 0, team, [&](const auto& pass, Scratch& scratch) {
    const double scale = pass.constants.layer[0].scale;
    result = median_distance(pass, block_rows, scratch) / scale / scale;
  });
  return result;
}

void inspect_samples(const Batch& batch, ThreadTeam team) {
  batch.is_float64() ? find_facts<double>(batch, team) : find_facts<float>(batch, team);
}

void sum_labellings(const LabellingArgs& args, ThreadTeam team) {
  Scratch scratch;
  LabellingSums(args, scratch).run(team);
}

}  // namespace dstl::DSTL_ISA
