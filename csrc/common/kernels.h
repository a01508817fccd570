// The families of kernels. Each is a function f of u = squared distance / bandwidth.
//
// `Math` supplies the elementary functions for V, which is one number on a GPU and a vector of them
// on a CPU. To add a family, define its struct and name it in with_family.
#pragma once

#include "common/problem.h"

namespace dstl {

template <class V>
struct ValueAndSlope {
  V value, slope;  // f(u) and −f′(u)
};

constexpr double kLog2E = 1.4426950408889634;

// u = distance · rate. The two come apart so that constant factors can go into the scalar.
struct Gaussian {
  static constexpr bool kSquaresWhenHalved = true;  // half the bandwidth gives f²

  template <class Math, class V, class T>
  static DSTL_SHARED ValueAndSlope<V> at(V distance, T rate) {
    const V value = Math::exp2(distance * (rate * T(-kLog2E)));
    return {value, value};
  }
};

// Calls visit(the family's struct), so that the loop inside is compiled for each family.
template <class Visit>
DSTL_SHARED void with_family([[maybe_unused]] int family, Visit visit) {
  visit(Gaussian{});
}

}  // namespace dstl
