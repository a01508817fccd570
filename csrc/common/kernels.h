// The families of kernels. Each is a function f of u = squared distance / bandwidth.
//
// A family gives f and −f′ at u = distance · rate. Those two come apart so that constant factors
// can go into the scalar. `Math` supplies exp2, log2 and rsqrt for V, which is one number on a GPU
// and a vector of them on a CPU. To add a family, define its struct and name it in with_family.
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

template <class T>
struct KernelShape {
  T power, offset;
};

// exp(−u)
struct Gaussian {
  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T>) {
    const V value = Math::exp2(distance * (rate * T(-kLog2E)));
    return {value, value};
  }
};

// −√u. Rows that coincide get the slope 0 in place of an infinite one.
struct Energy {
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
  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T> shape) {
    const auto exponent = Energy::at<Math>(distance, rate, shape);
    const V value = Math::exp2(exponent.value * T(kLog2E));
    return {value, value * exponent.slope};
  }
};

// (1 + u / power)^−power
struct RationalQuadratic {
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
  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate, KernelShape<T> shape) {
    const V base = distance * (rate * T(-0.5)) + shape.offset;
    V lower = V{} + 1;  // base^(power − 1)
    DSTL_NO_UNROLL
    for (int i = int(shape.power); i > 1; --i) lower *= base;
    return {lower * base, lower * (shape.power / 2)};
  }
};

// Calls visit(the family's struct), so that the loop inside is compiled for each family.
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
