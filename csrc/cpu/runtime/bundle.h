// Several vectors that act as one.
//
// A cell's update is a chain of a hundred dependent instructions, longer than a core looks ahead.
// Written on bundles, the same code interleaves several such chains.
#pragma once

#include "cpu/runtime/simd.h"

namespace dstl::DSTL_ISA {

template <class T, int N>
struct Bundle {
  static constexpr Index kSize = N * kLanes<T>;
  Vector<T> part[N];

  Bundle() = default;
  DSTL_SHARED Bundle(T value) : Bundle(of([=](int) { return broadcast(value); })) {}

  template <class Make>
  static DSTL_SHARED Bundle of(Make make) {
    Bundle bundle;
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) bundle.part[i] = make(i);
    return bundle;
  }

  // Only the last vector may be short.
  static DSTL_SHARED Bundle read(const T* from, Index count = kSize) {
    return of([=](int i) { return load(from + i * kLanes<T>, count - i * kLanes<T>); });
  }
  DSTL_SHARED void write(T* to, Index count = kSize) const {
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) store(to + i * kLanes<T>, part[i], count - i * kLanes<T>);
  }

#define DSTL_OPERATOR(op)                                                   \
  friend DSTL_SHARED Bundle operator op(const Bundle& a, const Bundle& b) { \
    return of([&](int i) { return a.part[i] op b.part[i]; });               \
  }
  DSTL_OPERATOR(+)
  DSTL_OPERATOR(-)
  DSTL_OPERATOR(*)
  DSTL_OPERATOR(/)
#undef DSTL_OPERATOR
};

// Calls visit(Bundle{}, k, count) to cover a span: bundles of N while they fit, and then of one.
template <class T, int N, class Visit>
DSTL_SHARED void each_bundle(Span span, Visit visit) {
  constexpr std::integral_constant<Index, Bundle<T, N>::kSize> kWhole{};
  for (; span.size() >= kWhole; span.begin += kWhole) visit(Bundle<T, N>{}, span.begin, kWhole);
  for (; span.size() > 0; span.begin += kLanes<T>) visit(Bundle<T, 1>{}, span.begin, span.size());
}

}  // namespace dstl::DSTL_ISA
