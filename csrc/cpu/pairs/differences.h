// Distances and gradients from the differences of the caller's own rows. They do not cancel, but
// they reuse nothing, so they serve only close pairs and the linear estimator.
#pragma once

#include "cpu/runtime/simd.h"

namespace dstl::DSTL_ISA {

// ‖scale · (a − b)‖²
template <class T>
DSTL_SHARED T exact_distance(const T* a, const T* b, Index width, T scale) {
  constexpr int kChains = 4;
  Vector<T> sum[kChains] = {};
  const auto add = [&](int chain, Index k, Index count) {
    const Vector<T> difference = (load(a + k, count) - load(b + k, count)) * scale;
    sum[chain] += difference * difference;
  };
  Index k = 0;
  for (; k + kChains * kLanes<T> <= width; k += kChains * kLanes<T>) {
    DSTL_UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain * kLanes<T>, kLanes<T>);
  }
  for (; k < width; k += kLanes<T>) add(0, k, width - k);
  return sum_lanes<T>((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

template <class T>
struct Neighbour {
  const T* row;
  T slope;
};

namespace detail {

template <int Count, class T, class Emit>
DSTL_SHARED void gradient_vectors(const T* row, const Neighbour<T>* neighbours, Index count,
                                  Index k, Index lanes, T scale, Emit emit) {
  Vector<T> own[Count], sum[Count] = {};
  DSTL_UNROLL
  for (int v = 0; v < Count; ++v) own[v] = load(row + k + v * kLanes<T>, lanes);
  for (Index n = 0; n < count; ++n) {
    DSTL_UNROLL
    for (int v = 0; v < Count; ++v)
      sum[v] += (own[v] - load(neighbours[n].row + k + v * kLanes<T>, lanes)) * scale *
                neighbours[n].slope;
  }
  DSTL_UNROLL
  for (int v = 0; v < Count; ++v) emit(k + v * kLanes<T>, lanes, sum[v]);
}

}  // namespace detail

// Calls emit(k, count, Σ slope · scale · (row − neighbour)) for each vector of features k …
template <class T, class Emit>
DSTL_SHARED void exact_gradient(const T* row, const Neighbour<T>* neighbours, Index count,
                                Index width, T scale, Emit emit) {
  constexpr int kVectors = 4;
  Index k = 0;
  for (; k + kVectors * kLanes<T> <= width; k += kVectors * kLanes<T>)
    detail::gradient_vectors<kVectors>(row, neighbours, count, k, kLanes<T>, scale, emit);
  for (; k < width; k += kLanes<T>)
    detail::gradient_vectors<1>(row, neighbours, count, k, width - k, scale, emit);
}

}  // namespace dstl::DSTL_ISA
