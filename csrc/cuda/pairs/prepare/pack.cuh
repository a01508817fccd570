// Turns the caller's rows into the operands of the products. A warp owns a row.
//
// The row joins the group g with the nearest centre μ, and is stored as its residual r = z − μ_g.
// With δ = μ_g − μ_h, its offset towards group h is A[h] = ‖r + δ‖² − ‖δ‖² / 2. The distance
// between rows i and j is then A_i[g(j)] + A_j[g(i)] − 2 r_i · r_j, in which only residuals can
// cancel.
#pragma once

#include "cuda/gemm/product.cuh"
#include "cuda/pairs/call.cuh"
#include "cuda/pairs/gradient/sums.cuh"

namespace dstl::cuda {

template <class T>
struct alignas(4 * sizeof(T)) RowFacts {
  T norm;  // what closeness is judged against: about ‖r‖², or −∞ for a row that is never close
  int group;
  T weight_unit;  // what the row's stored weights must be multiplied by
  T coral_weight;
};

// Rows are padded to whole patches, with rows that weigh nothing. Whatever is null is left out.
template <class F>
struct Packed {
  using T = typename F::Scalar;

  struct Layer {
    Matrix<F> residuals;  // times the layer's operand_scale
    RowFacts<T>* facts;
    T* offsets;                // [group][row]
    GradientSums<T> gradient;  // which packing clears
  } layer[MAX_LAYERS];
  Matrix<typename F::Fine> weights;  // W, whose units are among the facts of layer 0
  int rows;

  Packed(const Call<T>& call, bool with_facts, bool with_weights, Arena& arena)
      : layer{}, weights{}, rows(int(round_up(call.batch.total_rows(), kPatchColumns))) {
    for (int l = 0; l < call.batch.layers; ++l) {
      layer[l].residuals = Matrix<F>::take(arena, rows, call.batch.layer[l].width);
      if (!with_facts) continue;
      layer[l].facts = arena.take<RowFacts<T>>(rows);
      layer[l].offsets = arena.take<T>(Index(MAX_GROUPS) * rows);
    }
    if (with_weights) weights = weights.take(arena, rows, call.weight_columns());
  }

  void launch(const Call<T>& call, const Stream& stream) const;
};

// Calls visit(k, the residual of feature k about a group's centre) for this lane's part of row i.
template <class T, class Visit>
DSTL_DEVICE void each_residual(const Call<T>& call, int l, int i, int group, Visit visit) {
  with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) {
    const auto* const row = call.row(type, l, i);
    const int width = int(call.batch.layer[l].width);
#pragma unroll 4
    for (int k = lane(); k < width; k += kWarp) visit(k, call.residual(l, group, k, widen(row[k])));
  });
}

// Lane h returns the squared distance from row i to the centre of group h.
template <class T>
DSTL_DEVICE T distance_to_centres(const Call<T>& call, int l, int i) {
  T own = HUGE_VALF;
  DSTL_NO_UNROLL
  for (int h = 0; h < call.groups[l].count; ++h) {
    T sum = 0;
    each_residual(call, l, i, h, [&](int, T residual) { sum += residual * residual; });
    sum = warp_sum(sum);
    if (lane() == h) own = sum;
  }
  return own;
}

template <class T>
DSTL_DEVICE int nearest_lane(T distance) {
  const T least = warp_reduce(distance, [](T a, T b) { return lesser(a, b); });
  return warp_reduce(distance == least ? lane() : kWarp, [](int a, int b) { return lesser(a, b); });
}

// Stores a row's residual, and returns this lane's part of its squared norm as stored. That is
// summed in float64, since an error in a norm would enter every distance of the row alike.
template <class F, class T>
DSTL_DEVICE double store_residual(const Call<T>& call, int l, const Matrix<F>& residuals, int i,
                                  int group) {
  const T scale = call.groups[l].operand_scale;
  const int width = i < call.batch.total_rows() ? int(call.batch.layer[l].width) : 0;
  double norm = 0;
  if (width > 0)
    each_residual(call, l, i, group, [&](int k, T residual) {
      const T stored = F::store(residuals, i, k, residual * scale);
      norm += stored * stored;
    });
  DSTL_NO_UNROLL
  for (int k = width + lane(); k < residuals.columns; k += kWarp) F::store(residuals, i, k, 0);
  return norm * call.groups[l].operand_unit * call.groups[l].operand_unit;
}

// Stores row i of W as fractions of its largest entry, and returns their unit. A row with a single
// weight, as most estimators have, thus loses nothing to the format.
template <class F, class T>
DSTL_DEVICE T store_weights(const Call<T>& call, const Matrix<F>& weights, int i) {
  constexpr T kTop = 1 << kTopExponent;
  const Index columns = i < call.batch.total_rows() ? call.weight_columns() : 0;
  T largest = 0;
  DSTL_NO_UNROLL
  for (int c = lane(); c < columns; c += kWarp)
    largest = greater(magnitude(call.weight(i, c)), largest);
  largest = warp_reduce(largest, [](T a, T b) { return greater(a, b); });
  if (largest == 0) largest = 1;
  DSTL_NO_UNROLL
  for (int c = lane(); c < weights.columns; c += kWarp)
    F::store(weights, i, c, c < columns ? call.weight(i, c) / largest * kTop : 0);
  return largest / kTop;
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads, 3)
    pack(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed) {
  if (call.is_idle()) return;
  const int l = blockIdx.y, i = blockIdx.x * kWarps + warp();
  const bool is_real = i < call.batch.total_rows();
  const auto& layer = packed.layer[l];
  const Groups<T>& groups = call.groups[l];
  const LayerConstants<T>& constants = call.constants->layer[l];
  const Domain domain = call.batch.domain_of(i);

  const T distance = is_real && layer.facts ? distance_to_centres(call, l, i) : 0;
  const int group = call.constants->has_coral ? group_of(domain)
                                              : lesser(nearest_lane(distance), groups.count - 1);
  const double part_of_norm = store_residual(call, l, layer.residuals, i, group);
  if (!layer.facts) return;
  layer.gradient.clear(i);

  // Distances are those between the rows as stored. Rounding then only moves each row a little.
  const T norm = T(warp_sum(part_of_norm)), true_norm = __shfl_sync(~0u, distance, group);
  if (lane() < groups.count) {
    const T offset = (distance - true_norm) + norm - groups.separation[group][lane()] / 2;
    // The padding lies far enough from all rows that no rounding makes a distance negative.
    layer.offsets[Index(lane()) * packed.rows + i] = !constants.is_radial ? 0
                                                     : is_real ? offset
                                                               : T(4 * constants.scatter);
  }

  RowFacts<T> facts{-HUGE_VALF, group, 0, 0};
  if (is_real && constants.is_radial) {
    // A residual that is too small for the format has the error of a larger one.
    const T least = F::kLeastPrecise * groups.operand_unit;
    facts.norm = true_norm > 0 ? greater(norm, least * least * layer.residuals.columns) : 0;
  }
  if (l == 0 && packed.weights.data) facts.weight_unit = store_weights(call, packed.weights, i);
  if (is_real && call.constants->has_coral)
    facts.coral_weight = T(covariance_weight(call.batch, domain));
  if (lane() == 0) layer.facts[i] = facts;
}

template <class F>
void Packed<F>::launch(const Call<T>& call, const Stream& stream) const {
  stream.launch(pack<F, T>, dim3(rows / kWarps, call.batch.layers), kThreads, call, *this);
}

}  // namespace dstl::cuda
