// Reads and writes the caller's arrays in their own dtype. Halves are converted in registers.
#pragma once

#include "common/problem.h"
#include "cpu/runtime/simd.h"

namespace dstl::DSTL_ISA {

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

// Calls visit(`values` as a pointer to the dtype's C++ type). Choosing outside a loop keeps the
// test out of it. Arithmetic in float64 sees only float64, and that in float32 everything else.
template <class T, class Visit>
DSTL_SHARED void with_dtype(DType dtype, const void* values, Visit visit) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == DType::kFloat16) return visit(static_cast<const Float16*>(values));
    if (dtype == DType::kBFloat16) return visit(static_cast<const BFloat16*>(values));
  }
  visit(static_cast<const T*>(values));
}

namespace detail {

template <class Half>
DSTL_SHARED Vector<float> widen(Vector<std::uint16_t, kLanes<float>> bits) {
  constexpr bool kIsBFloat16 = std::is_same_v<Half, BFloat16>;
#if defined(__AVX512F__)
  if (kIsBFloat16)
    return (Vector<float>)((Bits<float>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits) << 16);
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  if (kIsBFloat16)
    return (Vector<float>)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)bits), 16);
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const auto wide = __builtin_convertvector(bits, Vector<std::uint32_t>);
  if (kIsBFloat16) return (Vector<float>)(wide << 16);
  // Multiplying by 2¹¹² corrects the exponent's bias. What then reaches 2¹⁶ was infinite or NaN.
  const Vector<float> size = (Vector<float>)((wide & 0x7fff) << 13) * 0x1p112f;
  const auto is_special = (Vector<std::uint32_t>)(size >= 0x1p16f);
  return (Vector<float>)((Vector<std::uint32_t>)size | (is_special & 0x7f800000) |
                         (wide & 0x8000) << 16);
#endif
}

// To the nearest, and ties to even.
template <class Half>
DSTL_SHARED Vector<std::uint16_t, kLanes<float>> narrow(Vector<float> value) {
  using Narrow = Vector<std::uint16_t, kLanes<float>>;
  using Wide = Vector<std::uint32_t>;
  const Wide bits = (Wide)value;
  if constexpr (std::is_same_v<Half, BFloat16>)
    return __builtin_convertvector(
        value != value ? 0x7fc0 + Wide{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16, Narrow);
#if defined(__AVX512F__)
  return (Narrow)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Narrow)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  // Adding ½ rounds a subnormal half, and leaves its bits at the bottom.
  const Wide size = bits & 0x7fffffff, subnormal = (Wide)((Vector<float>)size + 0.5f) & 0xffff;
  const Wide normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Wide finite = (Vector<float>)size < 0x1p-14f ? subnormal : lesser(normal, 0x7c00 + Wide{});
  return __builtin_convertvector(
      (value != value ? 0x7e00 + Wide{} : finite) | (bits >> 16 & 0x8000), Narrow);
#endif
}

}  // namespace detail

// As `load`, but converted to T.
template <class T, class Input>
DSTL_SHARED Vector<T> load_as(const Input* from, Index count = kLanes<T>) {
  if constexpr (std::is_same_v<Input, T>) {
    return load(from, count);
  } else if constexpr (std::is_same_v<Input, float>) {
    return load_as_double(from, count);
  } else {
    Vector<std::uint16_t, kLanes<float>> bits{};
#if defined(__AVX512F__)
    bits =
        (decltype(bits))_mm256_maskz_loadu_epi16((1u << lesser<Index>(count, kLanes<T>)) - 1, from);
#else
    count >= kLanes<T> ? std::memcpy(&bits, from, 2 * kLanes<T>)
                       : std::memcpy(&bits, from, 2 * count);
#endif
    float wide[kLanes<float>];
    store(wide, detail::widen<Input>(bits));
    return load_as<T>(wide);
  }
}

template <class Half>
void widen_array(const Half* from, Span span, float* to) {
  each_vector<float>(
      span, [=](Index k, auto count) { store(to + k, load_as<float>(from + k, count), count); });
}
template <class Half>
void narrow_array(const float* from, Span span, Half* to) {
  each_vector<float>(span, [=](Index k, auto count) {
    const auto bits = detail::narrow<Half>(load(from + k, count));
    std::memcpy(to + k, &bits, count * sizeof(Half));
  });
}

template <class T, class Input>
DSTL_SHARED T read_as(const Input* from) {
  if constexpr (std::is_floating_point_v<Input>)
    return *from;
  else
    return load_as<float>(from, 1)[0];
}

}  // namespace dstl::DSTL_ISA
