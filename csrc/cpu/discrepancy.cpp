// One pass of a loss: the moments of the features, the constants that follow from them, and then
// the algorithm that the plan names.
#include "cpu/covariance/narrow.h"
#include "cpu/covariance/tiled.h"
#include "cpu/entry_points.h"
#include "cpu/pairs/bandwidth.h"
#include "cpu/pairs/panels.h"
#include "cpu/pairs/ring.h"

namespace dstl::DSTL_ISA {
namespace {

template <class T>
void fill_with_nan(const Batch& batch) {
  *static_cast<T*>(batch.loss) = NAN;
  for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l)
    for (const Domain domain : {kSource, kTarget})
      std::fill_n(static_cast<T*>(batch.layer[l].gradient[domain]),
                  batch.rows[domain] * batch.layer[l].width, NAN);
}

template <class T>
bool run(const LossArgs& args, ThreadTeam team) {
  const auto& [problem, plan, batch, components] = args;
  Scratch scratch;
  Features<T> features[MAX_LAYERS];
  Moments moments[MAX_LAYERS];
  const bool in_tiles = plan.algorithm == TILES;
  const Tiling tiling(batch, team);
  if (in_tiles) team = tiling.team;
  for (int l = 0; l < batch.layers; ++l)
    moments[l] =
        find_moments(batch, l, problem.kernels > 0, in_tiles && tiling.splits_features(batch, l),
                     team, scratch, features[l]);
  const Weights<T> weights = in_tiles ? build_weights<T>(problem, batch, scratch) : Weights<T>{};
  KernelConstants<T> constants;
  calibrate(problem, plan, components, batch, moments, weights.divisor, constants);
  if (plan.cancelled) *plan.cancelled = false;
  if (constants.gives_nan || weights.validity == Validity::kNotFinite) {
    fill_with_nan<T>(batch);
    return true;
  }
  if (weights.validity == Validity::kInvalid) return false;

  Sums sums = initial_sums(plan.algorithm, batch, constants, moments[0]);
  if (in_tiles)
    sums.add(sum_pairs<T>({batch, constants, features, weights, tiling}, scratch));
  else if (plan.algorithm == DIFFERENCES)
    sums.add(sum_ring(batch, constants, features[0], team, scratch));
  else if (features[0].width <= kMaxNarrowWidth)
    sums.add(sum_narrow_covariance(batch, constants, features[0], team, scratch));
  else
    sums.add(CovarianceSum<T>(batch, constants, features[0], team, scratch).run());
  if (plan.cancelled) *plan.cancelled = has_cancelled(plan.algorithm, batch, constants, sums);

  for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l)
    if (constants.layer[l].live) remove_radial_part(constants, l, sums, features[l], team, scratch);
  *static_cast<T*>(batch.loss) = T(total_loss(constants, sums));
  return true;
}

}  // namespace

bool discrepancy(const LossArgs& args, ThreadTeam team) {
  return args.batch.is_float64() ? run<double>(args, team) : run<float>(args, team);
}

}  // namespace dstl::DSTL_ISA
