// Distances and gradients from the differences of the caller's own rows. They do not cancel, but
// they reuse nothing, so they serve only close pairs and the linear estimator.
#pragma once

#include "common/calibration.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

// ‖scale · (x_i − x_j)‖²
template <class T>
T exact_distance(const Features<T>& features, Index i, Index j, T scale) {
  constexpr int kChains = 4;
  Vector<T> sum[kChains] = {};
  features.with_row(i, [&](auto* a) {
    const auto* const b = static_cast<decltype(a)>(features.row(j));
    const auto add = [&](int chain, Index k, Index count) {
      const Vector<T> difference = (load_as<T>(a + k, count) - load_as<T>(b + k, count)) * scale;
      sum[chain] += difference * difference;
    };
    Index k = 0;
    for (; k + kChains * kLanes<T> <= features.width; k += kChains * kLanes<T>) {
      DSTL_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain * kLanes<T>, kLanes<T>);
    }
    for (; k < features.width; k += kLanes<T>) add(0, k, features.width - k);
  });
  return sum_lanes<T>((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

template <class T>
struct Neighbour {
  const void* row;
  T slope;
};

// Adds Σ slope · (z_i − z_neighbour) to the gradient of row i, in a run of features.
template <class T>
void add_exact_gradient(const Features<T>& features, Index i, const Neighbour<T>* neighbours,
                        Index count, Span columns, const LayerConstants<T>& layer) {
  features.with_row(i, [&, out = features.gradient(i), scale = layer.scale,
                        unit = layer.gradient_unit](auto* row) {
    const auto add = [&](auto vectors, Index k, Index lanes) DSTL_INLINE {
      constexpr int kCount = decltype(vectors)::value;
      Vector<T> own[kCount], sum[kCount] = {};
      DSTL_UNROLL
      for (int v = 0; v < kCount; ++v) own[v] = load_as<T>(row + k + v * kLanes<T>, lanes);
      for (const Neighbour<T>* other = neighbours; other != neighbours + count; ++other) {
        const auto* const theirs = static_cast<decltype(row)>(other->row) + k;
        DSTL_UNROLL
        for (int v = 0; v < kCount; ++v)
          sum[v] += (own[v] - load_as<T>(theirs + v * kLanes<T>, lanes)) * scale * other->slope;
      }
      DSTL_UNROLL
      for (int v = 0; v < kCount; ++v, k += kLanes<T>)
        store(out + k, load(out + k, lanes) + sum[v] * unit, lanes);
    };
    constexpr std::integral_constant<int, 4> kVectors{};
    Index k = columns.begin;
    for (; k + kVectors * kLanes<T> <= columns.end; k += kVectors * kLanes<T>)
      add(kVectors, k, kLanes<T>);
    for (; k < columns.end; k += kLanes<T>)
      add(std::integral_constant<int, 1>{}, k, columns.end - k);
  });
}

}  // namespace dstl::DSTL_ISA
