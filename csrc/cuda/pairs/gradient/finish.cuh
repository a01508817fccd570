// Writes a layer's gradient from the sums of sums.cuh. A warp owns a row.
//
// After 16-bit products it also estimates their error, and asks for a retry if that is too large.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// What that estimate sums over the rows. The gradient is without its unit.
enum Measure { kTerms, kSquaredGradient, kGradientDotZ, kNorms, kMeasures };

template <class T, class Layer>
DSTL_DEVICE void finish_row(const Call<T>& call, int l, const Layer& layer, int i,
                            double (&measures)[kMeasures]) {
  const GradientSums<T>& sums = layer.gradient;
  const LayerConstants<T>& constants = call.constants->layer[l];
  const int group = layer.facts[i].group;
  // The polynomial's gradient has no term in the row itself, and CORAL's slopes sum to zero.
  const int groups = call.constants->has_mmd && constants.is_radial ? call.groups[l].count : 0;

  double of_group = 0;
  for (int split = 0; split < sums.splits; ++split) {
    if (lane() < groups) of_group += sums.slopes_of(split, i)[lane()];
    if (lane() == 0) measures[kTerms] += sums.terms_of(split, i);
  }
  __shared__ T slopes[kWarps][kWarp];
  __syncwarp();  // the last row's have been read
  slopes[warp()][lane()] = T(of_group);
  __syncwarp();
  const T of_row = T(warp_sum(of_group));

  T square = 0, dot = 0;
  for (int k = lane(); k < call.batch.layer[l].width; k += kWarp) {
    const T x = call.feature(l, i, k);
    T gradient = of_row * call.residual(l, group, k, x);
    for (int split = 0; split < sums.splits; ++split) gradient -= sums.products_of(split, i)[k];
    const Centre<T> own = call.centre(l, group, k);
    for (int h = 0; h < groups; ++h) {
      const Centre<T> other = call.centre(l, h, k);
      const T offset = (own.rounded - other.rounded) + (own.rest - other.rest);
      gradient += offset * constants.scale * slopes[warp()][h];
    }
    call.gradient(l, i, k, [&](auto& out) { out = gradient * constants.gradient_unit; });
    square += gradient * gradient;
    dot += gradient * call.residual(l, 0, k, x);
  }
  measures[kSquaredGradient] += square;
  measures[kGradientDotZ] += dot;
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads, 4)
    finish_gradient(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                    int l, double* partials) {
  if (call.is_idle()) return;
  const Index rows = call.batch.total_rows();
  double measures[kMeasures] = {};
  for (int i = blockIdx.x * kWarps + warp(); i < rows; i += gridDim.x * kWarps) {
    if (call.batch.wants_gradient()) finish_row(call, l, packed.layer[l], i, measures);
    if (lane() == 0) measures[kNorms] += packed.layer[l].facts[i].norm;
  }
  if constexpr (!F::kHasFullPrecision) {
    if (!call.plan.cancelled) return;
    const bool is_last =
        grid_sums(measures, partials, &call.control->ticket, blockIdx.x, gridDim.x);
    if (!is_last || threadIdx.x != 0 || call.constants->gives_nan) return;
    // A live bandwidth will take away the gradient's part along z, but not the error.
    const LayerConstants<T>& layer = call.constants->layer[l];
    const double along_z = layer.live ? measures[kGradientDotZ] / std::sqrt(layer.scatter) : 0;
    if (needs_full_products(layer, kHalfRounding, measures[kTerms],
                            measures[kSquaredGradient] - along_z * along_z,
                            measures[kNorms] / rows))
      *call.plan.cancelled = true;
  }
}

}  // namespace dstl::cuda
