// The gradient through a live bandwidth: see radial_part in common/calibration.h. A warp owns a
// row.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

// Calls visit(a reference to the gradient, z) for this thread's elements of a layer.
template <class T, class Visit>
DSTL_DEVICE void each_element(const Call<T>& call, int l, Visit visit) {
  for (Index i = blockIdx.x * kWarps + warp(); i < call.batch.total_rows(); i += gridDim.x * kWarps)
    for (Index k = lane(); k < call.batch.layer[l].width; k += kWarp) {
      const T z = call.residual(l, 0, k, call.feature(l, i, k));
      call.gradient(l, i, k, [&](auto& gradient) { visit(gradient, z); });
    }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_radial_part(const __grid_constant__ Call<T> call, int l, double* of_block) {
  if (call.is_idle() || !call.constants->layer[l].live) return;
  double dot = 0;
  each_element(call, l, [&](auto& gradient, T z) { dot += gradient * z; });
  dot = block_sum(dot);
  if (threadIdx.x == 0) of_block[blockIdx.x] = dot;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    remove_radial_part(const __grid_constant__ Call<T> call, int l, const double* of_block) {
  if (call.is_idle() || !call.constants->layer[l].live) return;
  double dot = 0;
  for (unsigned b = threadIdx.x; b < gridDim.x; b += kThreads) dot += of_block[b];
  const T radial = radial_part(*call.constants, l, block_sum(dot), *call.sums);
  each_element(call, l, [&](auto& gradient, T z) { gradient -= radial * z; });
}

}  // namespace dstl::cuda
