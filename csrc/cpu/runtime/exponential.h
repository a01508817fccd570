// The exponential on vectors, and the activations that follow from it.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/runtime/bundle.h"

namespace dstl::DSTL_ISA {

// The `Math` of common/kernels.h and common/convlstm/gate.h.
template <class T>
struct SimdMath {
  static constexpr bool kPrefersSquaring = true;

  // Results below the least normal number may be 0.
  static DSTL_SHARED Vector<T> exp2(Vector<T> x) {
    return power_of_two<kDegree + 1>(Bundle<T, 1>::of([=](int) { return x; })).part[0];
  }

  // For normal x > 0.
  static DSTL_SHARED Vector<T> log2(Vector<T> x) {
    // x = 2^exponent · mantissa, where the mantissa lies within a factor of √2 of 1.
    const Bits<T> exponent =
        ((Bits<T>)x - (Bits<T>)broadcast(T(0.7071067811865476))) >> kMantissaBits;
    const Vector<T> mantissa = (Vector<T>)((Bits<T>)x - (exponent << kMantissaBits));
    // ln(mantissa) = 2 atanh(t) = 2 (t + t³/3 + t⁵/5 + …)
    const Vector<T> t = (mantissa - 1) / (mantissa + 1);
    Vector<T> series{};
    DSTL_UNROLL
    for (int power = sizeof(T) == 4 ? 9 : 21; power > 0; power -= 2)
      series = series * (t * t) + 2 * kLog2E / power;
    return series * t + __builtin_convertvector(exponent, Vector<T>);
  }

  // For normal x > 0.
  static DSTL_SHARED Vector<T> rsqrt(Vector<T> x) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {  // one Newton step takes 14 bits to all 24
      const Vector<T> guess = _mm512_maskz_rsqrt14_ps(0xffff, x);
      return guess + guess * (T(0.5) - x * guess * (guess * T(0.5)));
    }
#endif
    DSTL_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) x[i] = 1 / std::sqrt(x[i]);  // the compiler vectorises this
    return x;
  }

  // These two keep NaN, and saturate to exactly 0, 1 or −1.
  template <int N>
  static DSTL_SHARED Bundle<T, N> sigmoid(const Bundle<T, N>& x) {
    return 1 / (power_of_two<kDegree>(x * -kLog2E) + 1);
  }
  template <int N>
  static DSTL_SHARED Bundle<T, N> tanh(const Bundle<T, N>& x) {
    // The slope 1 − tanh² has only the last digits of a value near ±1. The quotient below keeps
    // those for x > 0 alone, so the sign is taken off and put back.
    using V = Bundle<T, N>;
    const Bits<T> sign = Bits<T>{} + std::numeric_limits<LaneIndex<T>>::min();
    const Power<N> power(V::of([&](int i) {
      return at_most(T(64), (Vector<T>)((Bits<T>)x.part[i] & ~sign) * (2 * kLog2E));
    }));
    // e²ˣ − 1, without the cancellation that would cost small results their digits.
    const V excess =
        Power<N>::template series<1, kDegree>(power.fraction) * (power.fraction * power.whole) +
        (power.whole - 1);
    const V magnitude = excess / (excess + 2);
    return V::of([&](int i) {
      return (Vector<T>)((Bits<T>)magnitude.part[i] | ((Bits<T>)x.part[i] & sign));
    });
  }

 private:
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr int kDegree = sizeof(T) == 4 ? 6 : 12;  // leaves an error of one last place
  static constexpr T kLog2E = 1.4426950408889634;

  static constexpr Pack<T, 16> kTaylor = [] {
    Pack<T, 16> coefficients{};
    double next = 1;
    for (int power = 0; power < 16; next *= 0.6931471805599453 / ++power)
      coefficients.item[power] = T(next);
    return coefficients;
  }();

  // 2ˣ = whole · 2^fraction, where |fraction| ≤ ½. `whole` is 0 at −kBias, and ∞ at kBias + 1.
  template <int N>
  struct Power {
    using V = Bundle<T, N>;
    V whole, fraction;

    DSTL_SHARED explicit Power(const V& x) {
      // Adding this rounds to an integer, and leaves that integer's biased form in the low bits.
      constexpr T kRounder = T(3ll << (kMantissaBits - 1)) + kBias;
      using Unsigned = Vector<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
      const V rounded = x + kRounder;
      whole = V::of([&](int i) { return (Vector<T>)((Unsigned)rounded.part[i] << kMantissaBits); });
      fraction = x - (rounded - kRounder);
    }

    // The terms First to Last of 2^fraction, over fraction^First.
    template <int First, int Last>
    static DSTL_SHARED V series(const V& fraction) {
      V sum = kTaylor.item[Last];
      DSTL_UNROLL
      for (int term = Last - 1; term >= First; --term) sum = sum * fraction + kTaylor.item[term];
      return sum;
    }
  };

  template <int Degree, int N>
  static DSTL_SHARED Bundle<T, N> power_of_two(const Bundle<T, N>& x) {
#if defined(__AVX512F__)
    // These two instructions split off the fraction and put back the rest, and need no clamp.
    if constexpr (sizeof(T) == 4) {
      using V = Bundle<T, N>;
      const V fraction = V::of(
          [&](int i) { return _mm512_maskz_reduce_ps(0xffff, x.part[i], _MM_FROUND_NO_EXC); });
      const V series = Power<N>::template series<0, Degree>(fraction), whole = x - fraction;
      return V::of(
          [&](int i) { return _mm512_maskz_scalef_ps(0xffff, series.part[i], whole.part[i]); });
    }
#endif
    const Power<N> power(clamp(x, -kBias, kBias + 1));
    return Power<N>::template series<0, Degree>(power.fraction) * power.whole;
  }

  template <int N>
  static DSTL_SHARED Bundle<T, N> clamp(const Bundle<T, N>& x, T least, T most) {
    return Bundle<T, N>::of([&](int i) { return at_most(most, at_least(least, x.part[i])); });
  }
};

}  // namespace dstl::DSTL_ISA
