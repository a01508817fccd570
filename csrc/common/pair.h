// What one pair of rows adds to the loss, and its slope G: the gradient of row i is
// gradient_unit · Σ_j G_ij (z_i − z_j).
//
// `Math` is that of kernels.h. Its kPrefersSquaring says whether a multiplication is enough cheaper
// than an exponential to be worth its rounding error.
#pragma once

#include <type_traits>

#include "common/close.h"
#include "common/weights.h"

namespace dstl {

// One layer's kernel K at N distances, and its slope.
template <class Math, class Constants, class V, int N>
DSTL_SHARED ValueAndSlope<Pack<V, N>> evaluate_kernel(const Constants& constants, int l,
                                                      const Pack<V, N>& distance) {
  const auto& layer = constants.layer[l];
  ValueAndSlope<Pack<V, N>> sum;
  DSTL_UNROLL  // a loop keeps these in registers, where GCC would clear `{}` in memory
  for (int i = 0; i < N; ++i) sum.value[i] = sum.slope[i] = V{};
  with_family(layer.family, [&](auto family) DSTL_INLINE {
    // Half the bandwidth gives a Gaussian's square.
    constexpr bool kSquares = Math::kPrefersSquaring && std::is_same_v<decltype(family), Gaussian>;
    ValueAndSlope<V> term[N] = {};
    DSTL_NO_UNROLL
    for (int u = layer.first; u < layer.first + layer.count; ++u) {
      const auto component = constants.component[u];
      if (kSquares && component.is_halved) {
        DSTL_UNROLL
        for (int i = 0; i < N; ++i) term[i].slope = term[i].value *= term[i].value;
      } else {
        DSTL_UNROLL
        for (int i = 0; i < N; ++i)
          term[i] = family.template at<Math>(distance[i], component.rate, layer.shape);
      }
      DSTL_UNROLL
      for (int i = 0; i < N; ++i) {
        sum.value[i] += component.value * term[i].value;
        sum.slope[i] += component.slope * (kSquares ? term[i].value : term[i].slope);
      }
    }
  });
  return sum;
}

// The same without a branch, for a layer that has_usual_scales.
template <class Math, class T, class V, int N>
DSTL_SHARED ValueAndSlope<Pack<V, N>> evaluate_usual_scales(const ComponentConstants<T>* component,
                                                            const Pack<V, N>& distance) {
  Pack<V, N> term;
  DSTL_UNROLL
  for (int i = 0; i < N; ++i)
    term[i] = Gaussian::at<Math>(distance[i], component[0].rate, {}).value;
  ValueAndSlope<Pack<V, N>> sum{term * component[0].value, term * component[0].slope};
  DSTL_UNROLL
  for (int u = 1; u < kUsualScales; ++u) {
    term = term * term;
    sum.value += term * component[u].value;
    sum.slope += term * component[u].slope;
  }
  return sum;
}

template <class Math, class T, class V, int N>
DSTL_SHARED ValueAndSlope<Pack<V, N>> evaluate_quickly(const KernelConstants<T>& constants, int l,
                                                       const Pack<V, N>& distance) {
  const LayerConstants<T>& layer = constants.layer[l];
  return layer.has_usual_scales
             ? evaluate_usual_scales<Math>(constants.component + layer.first, distance)
             : evaluate_kernel<Math>(constants, l, distance);
}

// The MMD term of N pairs. load(l) gives their distances in layer l, and store(l, slopes) replaces
// those. Returns Σ weight · (K − shift). With DISTINCT_PAIRS the caller gives the diagonal no
// weight.
// `Layers` may give their number at compile time.
template <class Math, int Layers = 0, class T, class V, int N, class Load, class Store>
DSTL_SHARED V mmd_term(const KernelConstants<T>& constants, const Pack<V, N>& weight, Load load,
                       Store store) {
  // JMMD multiplies the layers' kernels, so each slope takes the kernels of all the others.
  Pack<V, N> kernel{};
  DSTL_NO_UNROLL
  for (int l = 0; l < (Layers ? Layers : constants.layers); ++l) {
    const auto own = evaluate_kernel<Math>(constants, l, load(l));
    store(l, own.slope * (l == 0 ? weight : weight * kernel));
    kernel = l == 0 ? own.value : kernel * own.value;
    DSTL_NO_UNROLL
    for (int earlier = 0; earlier < l; ++earlier) store(earlier, load(earlier) * own.value);
  }

  V sum{};
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) sum += weight[i] * (kernel[i] - constants.shift);
  return sum;
}

template <class V>
struct CoralSums {
  V sum, magnitude;
};

// CORAL as a sum over pairs: ‖AᵀA − BᵀB‖² = Σ_ij w_i w_j (a_i · a_j)², for rows a that are centred
// on their own domain's mean. Adds a pair of weight w_i w_j to `sums`, and returns its slope. Row
// i's slopes sum to zero over each domain, so its gradient too is Σ_j G_ij (z_i − z_j).
template <class T, class V>
DSTL_SHARED V coral_pair(const KernelConstants<T>& constants, V product, V weight,
                         CoralSums<V>& sums) {
  sums.sum += weight * product * product;
  sums.magnitude += magnitude(weight) * product * product;
  return weight * product * constants.coral_slope;
}

// In the covariance form the gradient of row i is gradient_unit · this · (a_i · M). The unit is
// that of the sum over z_i − z_j, in which a_j is subtracted: hence the sign.
template <class T>
DSTL_SHARED T covariance_factor(const Batch& batch, const KernelConstants<T>& constants,
                                Domain domain) {
  return T(-constants.coral_slope * covariance_weight(batch, domain));
}

}  // namespace dstl
