// The families of kernels. Each is a function f of u = squared distance / bandwidth.
//
// A family gives f and −f′ at u = distance · rate. Those two come apart so that constant factors
// can go into the scalar. `Math` supplies exp2, log2 and rsqrt for V, which is one number on a GPU
// and a vector of them on a CPU. To add a family, define its struct with its traits, and name it in
// with_family.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/problem.h"

namespace dstl {

template <class V>
struct ValueAndSlope {
  V value, slope;  // f(u) and −f′(u)
};

constexpr double kLog2E = 1.4426950408889634;
constexpr double kMostExponent = 88;  // exp(−88) is below float32's least normal number

template <class T>
struct KernelShape {
  T power, offset;
};

// exp(−u)
struct Gaussian {
  static constexpr int kCode = GAUSSIAN;
  static constexpr FamilyTraits kTraits{/*is_radial=*/true, /*has_width=*/true, /*is_smooth=*/true,
                                        /*reach=*/kMostExponent};

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T>) {
    const V value = Math::exp2(distance * (rate * T(-kLog2E)));
    return {value, value};
  }
};

// −√u. Rows that coincide get the slope 0 in place of an infinite one.
struct Energy {
  static constexpr int kCode = ENERGY;
  static constexpr FamilyTraits kTraits{/*is_radial=*/true, /*has_width=*/false,
                                        /*is_smooth=*/false, /*reach=*/HUGE_VAL};

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T>) {
    constexpr T kLeast = sizeof(T) == 4 ? FLT_MIN : DBL_MIN, kMost = 1 / kLeast;
    const V u = lesser(distance * rate, V{} + kMost);
    const V inverse_root = u > kLeast ? Math::rsqrt(u) : V{};
    return {-u * inverse_root, inverse_root * T(0.5)};
  }
};

// exp(−√u)
struct Laplace {
  static constexpr int kCode = LAPLACE;
  static constexpr FamilyTraits kTraits{/*is_radial=*/true, /*has_width=*/true, /*is_smooth=*/false,
                                        /*reach=*/kMostExponent * kMostExponent};

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T> shape) {
    const auto exponent = Energy::at<Math>(distance, rate, shape);
    const V value = Math::exp2(exponent.value * T(kLog2E));
    return {value, value * exponent.slope};
  }
};

// (1 + u / power)^−power
struct RationalQuadratic {
  static constexpr int kCode = RATIONAL_QUADRATIC;
  static constexpr FamilyTraits kTraits{/*is_radial=*/true, /*has_width=*/true, /*is_smooth=*/true,
                                        /*reach=*/HUGE_VAL};

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T> shape) {
    constexpr T kMost = sizeof(T) == 4 ? 1e37 : 1e307;
    const V x = lesser(distance * rate * (1 / shape.power), V{} + kMost);
    const V base = 1 + x, inverse = 1 / base;
    if (shape.power == 1) return {inverse, inverse * inverse};
    // A large power magnifies the rounding of 1 + x, so the second term puts that back.
    const V logarithm = Math::log2(base) + (x - (base - 1)) * inverse * T(kLog2E);
    const V value = Math::exp2(logarithm * -shape.power);
    return {value, value * inverse};
  }
};

// (x · y / bandwidth + offset)^power. This one is not radial. Its rows are not centred, and their
// norms are left out of the "distance", which is thus −2 x · y.
struct Polynomial {
  static constexpr int kCode = POLYNOMIAL;
  static constexpr FamilyTraits kTraits{/*is_radial=*/false, /*has_width=*/false,
                                        /*is_smooth=*/true, /*reach=*/HUGE_VAL};

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T> shape) {
    const V base = distance * (rate * T(-0.5)) + shape.offset;
    V lower = V{} + 1;  // base^(power − 1)
    DSTL_NO_UNROLL
    for (int i = int(shape.power); i > 1; --i) lower *= base;
    return {lower * base, lower * (shape.power / 2)};
  }
};

// Calls visit(the family's struct), so that the loop inside is compiled for each family. The
// bindings refuse a code that is not named here.
template <class Visit>
DSTL_SHARED void with_family(int family, Visit visit) {
  if (family == GAUSSIAN) return visit(Gaussian{});
  if (family == LAPLACE) return visit(Laplace{});
  if (family == RATIONAL_QUADRATIC) return visit(RationalQuadratic{});
  if (family == ENERGY) return visit(Energy{});
  visit(Polynomial{});
}

// The `Math` of one number at a time, from the standard library.
template <class T>
struct ScalarMath {
  static constexpr bool kPrefersSquaring = false;
  static DSTL_SHARED T exp2(T x) { return std::exp2(x); }
  static DSTL_SHARED T log2(T x) { return std::log2(x); }
  static DSTL_SHARED T rsqrt(T x) { return 1 / std::sqrt(x); }
};

}  // namespace dstl
