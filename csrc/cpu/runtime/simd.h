// One vector type and the few operations that the compiler's operators do not give it.
// Every file that includes this is compiled once per instruction set, into the namespace DSTL_ISA.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/runtime/threads.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace dstl::DSTL_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;
// An integer as wide as T, and a vector of them.
template <class T>
using LaneIndex = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Bits = Vector<LaneIndex<T>>;

template <class T>
DSTL_SHARED Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

#if defined(__AVX2__)
template <class T>
DSTL_SHARED __m256i first_lanes(Index count) {
  return (__m256i)(Vector<std::int32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4));
}
#endif

// Loads min(count, Lanes) values from any address. The other lanes are 0.
template <class T, int Lanes = kLanes<T>>
DSTL_SHARED Vector<T, Lanes> load(const T* from, Index count = Lanes) {
  Vector<T, Lanes> value{};
  if (__builtin_expect(count >= Lanes, 1)) {
    std::memcpy(&value, from, sizeof value);
  } else {
#if defined(__AVX512F__)
    const __m512 first = _mm512_maskz_loadu_ps((1u << count * sizeof(T) / 4) - 1, from);
    std::memcpy(&value, &first, sizeof value);
#elif defined(__AVX2__)
    const __m256 first = _mm256_maskload_ps((const float*)from, first_lanes<T>(count));
    std::memcpy(&value, &first, sizeof value);
#else
    Vector<T, Lanes> first{};
    DSTL_UNROLL
    for (int i = 0; i < Lanes - 1; ++i) first[i] = i < count ? from[i] : 0;
    value = first;
#endif
  }
  return value;
}

template <class T>
DSTL_SHARED void store(T* to, Vector<T> value, Index count = kLanes<T>) {
  if (__builtin_expect(count >= kLanes<T>, 1)) {
    std::memcpy(to, &value, sizeof value);
  } else {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1u << count * sizeof(T) / 4) - 1, (__m512)value);
#elif defined(__AVX2__)
    _mm256_maskstore_ps((float*)to, first_lanes<T>(count), (__m256)value);
#else
    DSTL_UNROLL
    for (int i = 0; i < kLanes<T> - 1; ++i)
      if (i < count) to[i] = value[i];
#endif
  }
}

// Calls visit(k, count) for each vector of a span. Only the last can be short, and the others'
// count is a constant, which takes the tests out of their loads and stores.
template <class T, class Visit>
DSTL_SHARED void each_vector(Span span, Visit visit) {
  Index k = span.begin;
  for (; k + kLanes<T> <= span.end; k += kLanes<T>)
    visit(k, std::integral_constant<Index, kLanes<T>>{});
  if (k < span.end) visit(k, span.end - k);
}

template <class T>
DSTL_SHARED Vector<double> load_as_double(const T* from, Index count = kLanes<double>) {
  const auto narrow = load<T, kLanes<double>>(from, count);
  // GCC 12 converts in halves unless it is given the instruction.
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_cvtps_pd(0xff, narrow);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_cvtps_pd(narrow);
#endif
  return __builtin_convertvector(narrow, Vector<double>);
}

template <class T, int Lanes = kLanes<T>>
DSTL_SHARED T sum_lanes(Vector<T, Lanes> value) {
  if constexpr (Lanes == 2) {
    return value[0] + value[1];
  } else {
    Vector<T, Lanes / 2> half[2];
    std::memcpy(half, &value, sizeof value);
    return sum_lanes<T, Lanes / 2>(half[0] + half[1]);
  }
}

// A running sum of vectors in float64.
template <class T>
class WideSum {
 public:
  DSTL_SHARED void add(Vector<T> value) {
    T lanes[kLanes<T>];
    store(lanes, value);
    DSTL_UNROLL
    for (int i = 0; i < kParts; ++i) part_[i] += load_as_double(lanes + i * kLanes<double>);
  }
  DSTL_SHARED void add_lanes_to(double* sums) const {
    DSTL_UNROLL
    for (int i = 0; i < kParts; ++i, sums += kLanes<double>) store(sums, load(sums) + part_[i]);
  }
  DSTL_SHARED double total() const {
    return sum_lanes<double>(kParts == 1 ? part_[0] : part_[0] + part_[kParts - 1]);
  }

 private:
  static constexpr int kParts = kLanes<T> / kLanes<double>;
  Vector<double> part_[kParts] = {};
};

// These keep NaN. Against a constant, GCC 12 compares and blends where one instruction would do,
// so the bound is hidden from it.
template <class T>
DSTL_SHARED Vector<T> opaque(T constant) {
  Vector<T> value = broadcast(constant);
#if defined(__SSE2__)
  asm("" : "+v"(value));
#endif
  return value;
}
template <class T>
DSTL_SHARED Vector<T> at_least(T bound, Vector<T> x) {
  return greater(opaque(bound), x);
}
template <class T>
DSTL_SHARED Vector<T> at_most(T bound, Vector<T> x) {
  return lesser(opaque(bound), x);
}

// Bit i says whether a[i] < b[i].
template <class T>
DSTL_SHARED unsigned lanes_below(Vector<T> a, Vector<T> b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps((__m256)(a < b));
#elif defined(__SSE2__)
  if constexpr (sizeof(T) == 4) return _mm_movemask_ps((__m128)(a < b));
#endif
  unsigned bits = 0;
  DSTL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) bits |= unsigned(a[i] < b[i]) << i;
  return bits;
}

// The tail of a Gaussian is full of subnormal numbers, each of which costs some x86 cores a
// hundred cycles. This rounds them to 0 for its lifetime, on this thread.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace dstl::DSTL_ISA
