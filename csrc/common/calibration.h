// Turns a problem and the moments of the data into the constants of the inner loops, and turns the
// loops' sums into the loss.
//
// The loops work on z = scale · (x − centre), whose rows have a norm near 1, and on kernels that
// are 1 at distance 0. That keeps them inside float32's range whatever the input. Its real
// magnitude stays here, in float64 "units" that multiply the results at the end.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/kernels.h"

namespace dstl {

// What one pass over a layer's features finds.
struct Moments {
  double scatter[2];  // Σ‖x − mean‖² of each domain, about its own mean
  double gap;         // ‖source mean − target mean‖²

  DSTL_SHARED void add(const Moments& other) {
    scatter[kSource] += other.scatter[kSource];
    scatter[kTarget] += other.scatter[kTarget];
    gap += other.gap;
  }
};

template <class T>
struct alignas(4 * sizeof(T)) ComponentConstants {
  T rate;          // 1 / bandwidth, for distances between rows of z
  T value;         // the factor of f in K
  T slope;         // the factor of −f′ in the slope G, in multiples of the layer's gradient_unit
  bool is_halved;  // whether its bandwidth is half that of the component before
};

template <class T>
struct LayerConstants {
  int family;
  int first, count;  // its span of KernelConstants::component, widest first
  T scale;           // a power of two, so that scaling rounds nothing
  T narrowest;       // the least bandwidth, as a distance between rows of z
  T gradient_unit;
  double scatter;  // Σ‖z‖²
  double gap;      // Moments::gap between rows of z
  bool live;
};

template <class T>
struct KernelConstants {
  bool gives_nan;  // the input holds a NaN or an infinity, and so must every result
  bool has_mmd, has_coral;
  int layers, components;
  T origin;       // K(0), with the rounding that the inner loop gives it
  T coral_slope;  // CORAL's factor in the slope G
  double mmd_unit, coral_unit;
  double mmd_floor;  // 0 where the estimate cannot be negative, else −∞
  LayerConstants<T> layer[MAX_LAYERS];
  ComponentConstants<T> component[MAX_COMPONENTS];
};

// Sums over pairs of rows, before their units.
struct Sums {
  double mmd, coral;
  double coral_magnitude;  // what `coral` would be if nothing in it cancelled

  DSTL_SHARED void add(const Sums& other, double factor = 1) {
    mmd += factor * other.mmd;
    coral += factor * other.coral;
    coral_magnitude += factor * other.coral_magnitude;
  }
};

namespace detail {

// Each squaring doubles the relative error, so a fresh exponential follows this many.
constexpr int kMaxSquarings = 4;

// Stays well below infinity, because an infinite factor would turn an exact zero into NaN.
template <class T>
DSTL_SHARED T saturate(double value) {
  const double limit = (sizeof(T) == 4 ? FLT_MAX : DBL_MAX) / 2;
  return T(greater(-limit, lesser(value, limit)));
}

// The power of two that brings rows of this mean squared norm to a norm near 1.
template <class T>
DSTL_SHARED T scale_for(double mean_square) {
  int exponent = 0;
  if (std::isfinite(mean_square)) std::frexp(mean_square, &exponent);
  const int limit = sizeof(T) == 4 ? 120 : 500;
  return T(std::ldexp(1.0, greater(-limit, lesser(-exponent / 2, limit))));
}

DSTL_SHARED double total_weight(const Kernel& kernel, const Component* components) {
  double total = 0;
  for (int u = 0; u < kernel.count; ++u) total += components[kernel.first + u].weight;
  return total;
}

// Fills in a layer's components and returns their sum at distance 0. `inverse` is 1 / bandwidth for
// rows of z, and `slope_factor` converts a slope per bandwidth into the layer's gradient unit.
template <class T>
DSTL_SHARED T build_components(const Kernel& kernel, const Component* components, double inverse,
                               double slope_factor, LayerConstants<T>& layer,
                               ComponentConstants<T>* built) {
  const double total = total_weight(kernel, components);
  T origin = 0;
  int squarings = 0;
  for (int u = kernel.first; u < kernel.first + kernel.count; ++u) {
    const double scale = components[u].scale, weight = components[u].weight / total;
    const bool is_halved = u > kernel.first && components[u - 1].scale == 2 * scale;
    squarings = is_halved && squarings < kMaxSquarings ? squarings + 1 : 0;
    built[u] = {saturate<T>(inverse / scale), T(weight), T(weight / scale * slope_factor),
                squarings > 0};
    origin += built[u].value;
    layer.narrowest = saturate<T>(scale / inverse);
  }
  layer.family = kernel.family;
  layer.first = kernel.first;
  layer.count = kernel.count;
  return origin;
}

}  // namespace detail

// `divisor` is the number that LMMD's sum over classes is divided by, and otherwise 1.
template <class T>
DSTL_SHARED void calibrate(const Problem& problem, const Component* components, const Batch& batch,
                           const Moments* of_layer, double divisor, KernelConstants<T>& constants) {
  const double rows = batch.total_rows();
  constants.gives_nan = false;
  constants.has_mmd = problem.kernels > 0;
  constants.has_coral = problem.coral_weight != 0;
  constants.layers = batch.layers;
  constants.components = problem.components;
  constants.origin = 1;
  constants.mmd_floor = problem.pairs == ALL_PAIRS ? 0 : -HUGE_VAL;
  constants.mmd_unit = problem.mmd_weight / divisor;
  for (int l = 0; l < problem.kernels; ++l)
    constants.mmd_unit *= detail::total_weight(problem.kernel[l], components);

  for (int l = 0; l < batch.layers; ++l) {
    const Moments& moments = of_layer[l];
    LayerConstants<T>& layer = constants.layer[l];
    // CORAL alone centres each domain on its own mean, which closes the gap.
    const double gap = constants.has_mmd ? moments.gap : 0;
    const double scatter = moments.scatter[kSource] + moments.scatter[kTarget] +
                           gap * batch.rows[kSource] * batch.rows[kTarget] / rows;
    constants.gives_nan |= !std::isfinite(scatter);
    layer.scale = detail::scale_for<T>(scatter / rows);
    const double scale = layer.scale, square = scale * scale, width = batch.layer[l].width;
    layer.scatter = scatter * square;
    layer.gap = gap * square;

    double inverse = 0;  // stays 0 when all rows are equal: K is then constant
    layer.live = false;
    if (constants.has_mmd && scatter > 0) {
      const double fixed = problem.kernel[l].bandwidth;
      inverse = detail::saturate<double>(
          1 / (fixed > 0 ? fixed * square : 2 * layer.scatter / (rows - 1)));
      layer.live = problem.kernel[l].live;
    }

    // The two terms share one matrix of slopes, so they share a unit: the larger of theirs.
    const double coral_factor = problem.coral_weight / (4 * width * width);
    const double coral_gradient = constants.has_coral ? -4 * coral_factor / square / scale : 0;
    const double mmd_gradient = detail::saturate<double>(-4 * constants.mmd_unit * scale * inverse);
    const double unit = greater(magnitude(mmd_gradient), magnitude(coral_gradient));
    layer.gradient_unit = detail::saturate<T>(unit);
    constants.coral_unit = constants.has_coral ? coral_factor / square / square : 0;
    constants.coral_slope = T(unit > 0 ? coral_gradient / unit : 0);
    if (constants.has_mmd)
      constants.origin *=
          detail::build_components(problem.kernel[l], components, inverse,
                                   unit > 0 ? mmd_gradient / unit : 0, layer, constants.component);
  }
}

// CORAL by covariances sees only their difference, so their traces stand in for coral_magnitude.
template <class T>
DSTL_SHARED Sums initial_sums(int algorithm, const Batch& batch,
                              const KernelConstants<T>& constants, const Moments& moments) {
  Sums sums{};
  const double scale = constants.layer[0].scale;
  for (int domain = kSource; algorithm == COVARIANCES && domain <= kTarget; ++domain) {
    const double trace = moments.scatter[domain] * scale * scale / (batch.rows[domain] - 1);
    sums.coral_magnitude += trace * trace;
  }
  return sums;
}

template <class T>
DSTL_SHARED double total_loss(const KernelConstants<T>& constants, const Sums& sums) {
  if (constants.gives_nan) return NAN;
  return constants.mmd_unit * greater(sums.mmd, constants.mmd_floor) +
         constants.coral_unit * greater(sums.coral, 0.0);
}

// Whether CORAL is so small beside its terms that float32 has lost it.
DSTL_SHARED bool has_cancelled(int algorithm, const Sums& sums) {
  const double least = algorithm == COVARIANCES ? COVARIANCES_CANCELLATION : PAIRS_CANCELLATION;
  return sums.coral < least * sums.coral_magnitude;
}

// With a bandwidth that follows the data, scaling z does not change the MMD, so its gradient has no
// part along z. It is the gradient g for a fixed bandwidth, less the projection of g on z. Given
// Σ g·z, this returns the multiple of z to take away. CORAL keeps its part of that sum, which is 4
// times its value because it is homogeneous of degree 4.
template <class T>
DSTL_SHARED T radial_part(const KernelConstants<T>& constants, int l, double gradient_dot_z,
                          const Sums& sums) {
  const LayerConstants<T>& layer = constants.layer[l];
  return T((gradient_dot_z - 4 * constants.coral_unit * sums.coral * layer.scale) / layer.scatter);
}

// A domain is centred on blend(source mean, target mean, fraction_of_target_mean(...)).
DSTL_SHARED double fraction_of_target_mean(const Batch& batch, bool has_mmd, Domain domain) {
  return has_mmd ? double(batch.rows[kTarget]) / batch.total_rows() : double(domain == kTarget);
}
DSTL_SHARED double blend(double from, double to, double fraction) {
  return fraction == 1 ? to : from + (to - from) * fraction;
}

}  // namespace dstl
