// Lets one header compile for the CPU, for the GPU and under the CUDA emulation. DSTL_SHARED marks
// a function that all three use.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define DSTL_SHARED __host__ __device__ __forceinline__
#define DSTL_UNROLL _Pragma("unroll")
#define DSTL_NO_UNROLL _Pragma("unroll 1")
#define DSTL_INLINE
#else
#define DSTL_SHARED inline __attribute__((always_inline))
#define DSTL_UNROLL _Pragma("GCC unroll 32")
#define DSTL_NO_UNROLL
#define DSTL_INLINE __attribute__((always_inline))  // for lambdas
#endif

namespace dstl {

using Index = std::int64_t;

DSTL_SHARED constexpr Index ceil_div(Index value, Index step) { return (value + step - 1) / step; }
DSTL_SHARED constexpr Index round_up(Index value, Index step) {
  return ceil_div(value, step) * step;
}

// These take scalars and SIMD vectors alike, on either side.
template <class V>
DSTL_SHARED constexpr V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
DSTL_SHARED constexpr V greater(V a, V b) {
  return a > b ? a : b;
}
template <class V>
DSTL_SHARED constexpr V magnitude(V a) {
  return greater(a, -a);
}

// A few values that are loaded together and worked on in step, which hides their latencies.
// They are aligned for the widest load that divides them.
template <class V, int N>
struct alignas(greater<int>(alignof(V), lesser<int>(16, sizeof(V) * N & -(sizeof(V) * N)))) Pack {
  V item[N];
  DSTL_SHARED V& operator[](int i) { return item[i]; }
  DSTL_SHARED const V& operator[](int i) const { return item[i]; }

  DSTL_SHARED Pack& operator+=(const Pack& other) {
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) item[i] += other[i];
    return *this;
  }
  DSTL_SHARED Pack operator-(const Pack& other) const {
    Pack difference;
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) difference[i] = item[i] - other[i];
    return difference;
  }
  DSTL_SHARED Pack operator*(const Pack& other) const {
    Pack product;
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) product[i] = item[i] * other[i];
    return product;
  }
  DSTL_SHARED Pack operator*(V factor) const {
    Pack product;
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) product[i] = item[i] * factor;
    return product;
  }
};

}  // namespace dstl
