// The verdict on a pass with 16-bit products, from a look at its finished gradient.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// What is summed over a layer: the squares of its gradient, and the norms of its residuals.
enum Measure { kSquares, kNorms, kMeasures };
using Measures = Pack<double, kMeasures>;

// Asks for a retry if the products were too coarse. A team owns a row. `terms` are those of
// needs_full_products, but without the gradient's unit.
template <class T>
__global__ void __launch_bounds__(kThreads)
    measure_gradient(const __grid_constant__ Call<T> call, int l, const double* terms,
                     const T* norms, Measures* of_block) {
  ptx::follow_previous_launch();
  const int rows = int(call.batch.total_rows()), width = int(call.batch.layer[l].width);
  const Team team = Team::covering(ceil_div(width, 4), kThreads);
  const bool has_gradient = call.batch.wants_gradient();
  // In multiples of its unit the gradient's squares fit float32. An underflow asks for the retry.
  const LayerConstants<T>& layer = call.constants->layer[l];
  const T factor = 1 / greater(layer.gradient_unit, T(FLT_MIN));
  Pack<T, kMeasures> own{};
  for (int i = blockIdx.x * team.teams() + team.index(); i < rows; i += gridDim.x * team.teams()) {
    if (team.rank() == 0) own[kNorms] += norms[i];
    for (int k = 4 * team.rank(); has_gradient && k < width; k += 4 * team.size) {
      const Quad<T> gradient = call.load_gradient(l, i, k) * factor;
      own[kSquares] += dot(gradient, gradient);
    }
  }
  Team{kThreads}.reduce(own);
  Measures sums{};
  if (threadIdx.x == 0) sums = {own[kSquares], own[kNorms]};
  if (!grid_sums(sums, of_block, &call.counters->ticket, gridDim.x)) return;
  const double unit = layer.gradient_unit * factor,
               rounded = has_gradient ? terms[l] * unit * unit : 0;
  if (!call.constants->gives_nan &&
      needs_full_products(layer, kHalfRounding, rounded, sums[kSquares], sums[kNorms] / rows))
    *call.plan.cancelled = true;
}

}  // namespace dstl::cuda
