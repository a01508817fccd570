// The kernels that go over a finished gradient: that of a live bandwidth, and the verdict on 16-bit
// products.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// Calls visit(row, k, the quad of z from feature k on) for this thread's quads of a layer. A team
// owns a row. z is read only under a live bandwidth, and is otherwise 0.
template <class T, class Visit>
DSTL_DEVICE void each_quad(const Call<T>& call, int l, Visit visit) {
  const bool is_live = call.constants->layer[l].live;
  const T scale = call.constants->layer[l].scale;
  const int width = int(call.batch.layer[l].width);
  const Team team = Team::covering(ceil_div(width, 4), kThreads);
  with_rows<T>(call.batch, l, [&](auto rows) {
    for (int i = blockIdx.x * team.teams() + team.index(); i < call.batch.total_rows();
         i += gridDim.x * team.teams())
      for (int k = 4 * team.rank(); k < width; k += 4 * team.size)
        visit(i, k,
              is_live ? call.about_mean(l, kPooled, k, rows(rows.row(i), k)) * scale : Quad<T>{});
  });
}

// What is summed over a layer's gradient g.
enum Measure { kDotZ, kSquares, kNorms, kMeasures };
using Measures = Pack<double, kMeasures>;

// What judging 16-bit products takes. Both are null if there are none.
template <class T>
struct RoundingEstimate {
  const double* terms;  // see needs_full_products, but without the gradient's unit
  const T* norms;       // of the residuals
};

// Leaves the measures in `total`, and asks for a retry if 16-bit products were too coarse.
template <class T>
__global__ void __launch_bounds__(kThreads)
    measure_gradient(const __grid_constant__ Call<T> call, int l,
                     const RoundingEstimate<T> rounding, Measures* of_block, Measures* total) {
  if (call.is_idle()) return;
  const Index rows = call.batch.total_rows();
  Measures sums{};
  if (call.batch.wants_gradient())
    each_quad(call, l, [&](int i, int k, const Quad<T>& z) {
      const Quad<T> gradient = call.load_gradient(l, i, k);
      const Quad<double> wide =
          of_each(gradient, [](T x) { return double(x); });  // for its square's range
      sums[kDotZ] += dot(gradient, z);
      sums[kSquares] += dot(wide, wide);
    });
  for (Index i = blockIdx.x * kThreads + threadIdx.x; rounding.norms && i < rows;
       i += gridDim.x * kThreads)
    sums[kNorms] += rounding.norms[i];
  if (!grid_sums(sums, of_block, &call.counters->ticket, gridDim.x)) return;
  *total = sums;

  if (!rounding.norms || call.constants->gives_nan) return;
  const LayerConstants<T>& layer = call.constants->layer[l];
  // A live bandwidth will take away the gradient's part along z, but not the error.
  const double along_z = layer.live ? sums[kDotZ] / std::sqrt(layer.scatter) : 0;
  const double unit = layer.gradient_unit,
               terms = call.batch.wants_gradient() ? rounding.terms[l] * unit * unit : 0;
  if (needs_full_products(layer, kHalfRounding, terms, sums[kSquares] - along_z * along_z,
                          sums[kNorms] / rows))
    *call.plan.cancelled = true;
}

// See radial_part in common/calibration.h.
template <class T>
__global__ void __launch_bounds__(kThreads)
    remove_radial_part(const __grid_constant__ Call<T> call, int l, const Measures* total) {
  if (call.is_idle() || !call.constants->layer[l].live) return;
  const T radial = radial_part(*call.constants, l, (*total)[kDotZ], *call.sums);
  each_quad(call, l, [&](int i, int k, const Quad<T>& z) {
    call.store_gradient(l, i, k, z * -radial, true);
  });
}

template <class T>
class WholeGradient {
 public:
  WholeGradient(const Batch& batch, const Stream& stream, Arena& arena)
      : blocks_(stream.resident_blocks(
            ceil_div(batch.total_rows() * batch.layer[0].width, 8 * kThreads))),
        of_block_(arena.take<Measures>(blocks_)),
        total_(arena.take<Measures>(1)) {}

  void launch(const Call<T>& call, const Problem& problem, int l, RoundingEstimate<T> rounding,
              const Stream& stream) const {
    const bool is_live =
        call.batch.wants_gradient() && l < problem.kernels && problem.kernel[l].live;
    if (is_live || rounding.norms)
      stream.launch(measure_gradient<T>, blocks_, kThreads, call, l, rounding, of_block_, total_);
    if (is_live) stream.launch(remove_radial_part<T>, blocks_, kThreads, call, l, total_);
  }

 private:
  int blocks_;
  Measures *of_block_, *total_;
};

}  // namespace dstl::cuda
