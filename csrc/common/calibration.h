// Turns a problem and the moments of the data into the constants of the inner loops, and turns the
// loops' sums into the loss.
//
// The loops work on z = scale · (x − centre), whose rows have a norm near 1, and on kernels whose
// weights sum to 1. That keeps them inside float32's range whatever the input. Its real
// magnitude stays here, in float64 "units" that multiply the results at the end.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/kernels.h"

namespace dstl {

// What one pass over a layer's features finds.
struct Moments {
  double scatter[2];   // Σ‖x − mean‖² of each domain, about its own mean
  double gap;          // ‖source mean − target mean‖²
  double mean_square;  // ‖mean of all rows‖²

  DSTL_SHARED void add(const Moments& other) {
    scatter[kSource] += other.scatter[kSource];
    scatter[kTarget] += other.scatter[kTarget];
    gap += other.gap;
    mean_square += other.mean_square;
  }
};

template <class T>
struct alignas(4 * sizeof(T)) ComponentConstants {
  T rate;          // 1 / bandwidth, for distances between rows of z
  T value;         // the factor of f in K
  T slope;         // the factor of −f′ in the slope G, in multiples of the layer's gradient_unit
  bool is_halved;  // whether its bandwidth is half that of the component before
};

// The papers' kernel has so many Gaussians, each with half the bandwidth of the one before.
constexpr int kUsualScales = 5;

template <class T>
struct LayerConstants {
  int family;
  KernelShape<T> shape;
  bool is_radial, is_smooth, has_usual_scales;
  int first, count;  // its span of KernelConstants::component, widest first
  T scale;           // a power of two, so that scaling rounds nothing
  T narrowest;       // the least bandwidth, as a distance between rows of z
  T reach;           // the distance past which K is 0
  T mean_distance;   // between two different rows
  T gradient_unit;
  double bandwidth, inverse_bandwidth;  // for rows of z
  double scatter;                       // Σ‖z‖²
};

template <class T>
struct KernelConstants {
  bool gives_nan;  // the input holds a NaN or an infinity, and so must every result
  bool has_mmd, has_coral;
  bool is_wide;  // whether K at the mean distance is a fair part of K(0)
  int layers, components;
  T at_zero;      // K(0), with the inner loop's rounding
  T shift;        // what the sums take from K: that, or 0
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

// Σ‖x − centre‖² over all rows of a layer. CORAL alone centres each domain on its own mean, which
// closes the gap, and a kernel that is not radial centres nothing.
DSTL_SHARED double total_scatter(const Problem& problem, const Batch& batch, int l,
                                 const Moments& moments) {
  const double rows = batch.total_rows(), gap = problem.kernels > 0 ? moments.gap : 0;
  return moments.scatter[kSource] + moments.scatter[kTarget] +
         gap * (batch.per_total_row * batch.rows[kSource] * batch.rows[kTarget]) +
         (problem.is_radial(l) ? 0 : rows * moments.mean_square);
}

// The power of two that brings rows of this total scatter to a norm near 1.
template <class T>
DSTL_SHARED T scale_for(const Batch& batch, double scatter) {
  int exponent = 0;
  if (std::isfinite(scatter)) std::frexp(scatter * batch.per_total_row, &exponent);
  const int limit = sizeof(T) == 4 ? 120 : 500;
  return T(std::ldexp(1.0, greater(-limit, lesser(-exponent / 2, limit))));
}

namespace detail {

// Each squaring doubles the relative error, so a fresh exponential follows this many.
constexpr int kMaxSquarings = 4;

// Stays well below infinity, because an infinite factor would turn an exact zero into NaN.
template <class T>
DSTL_SHARED T saturate(double value) {
  const double limit = (sizeof(T) == 4 ? FLT_MAX : DBL_MAX) / 2;
  return T(greater(-limit, lesser(value, limit)));
}

// Fills in a layer's kernel. `slope_factor` converts a slope
// per bandwidth into the layer's gradient unit.
template <class T>
DSTL_SHARED void build_components(const Kernel& kernel, const Component* components,
                                  double slope_factor, LayerConstants<T>& layer,
                                  ComponentConstants<T>* built) {
  const double bandwidth = layer.bandwidth, inverse = layer.inverse_bandwidth;
  int squarings = 0;
  DSTL_NO_UNROLL
  for (int u = kernel.first; u < kernel.first + kernel.count; ++u) {
    const auto [rate, weight] = components[u];
    const bool is_halved = u > kernel.first && 2 * components[u - 1].rate == rate;
    squarings = is_halved && squarings < kMaxSquarings ? squarings + 1 : 0;
    built[u] = {saturate<T>(inverse * rate), T(weight), T(weight * rate * slope_factor),
                squarings > 0};
  }
  layer.has_usual_scales =
      kernel.family == GAUSSIAN && kernel.count == kUsualScales && squarings == kUsualScales - 1;
  layer.family = kernel.family;
  layer.first = kernel.first;
  layer.count = kernel.count;
  layer.shape = {T(kernel.power), T(kernel.offset)};
  layer.is_smooth = kernel.traits.is_smooth;
  const bool has_width = kernel.traits.has_width && inverse > 0;
  layer.narrowest = saturate<T>(has_width ? kernel.least_scale * bandwidth : HUGE_VAL);
  const bool fades_out = has_width && sizeof(T) == 4;
  layer.reach =
      saturate<T>(fades_out ? kernel.traits.reach * kernel.most_scale * bandwidth : HUGE_VAL);
}

// A layer's kernel at one distance, summed in the order of the inner loop.
template <class T>
DSTL_SHARED T kernel_at(const KernelConstants<T>& constants, int l, T distance) {
  const LayerConstants<T>& layer = constants.layer[l];
  T sum = 0;
  with_family(layer.family, [&](auto family) {
    DSTL_NO_UNROLL
    for (int u = layer.first; u < layer.first + layer.count; ++u) {
      const ComponentConstants<T> component = constants.component[u];
      sum += component.value *
             family.template at<ScalarMath<T>>(distance, component.rate, layer.shape).value;
    }
  });
  return sum;
}

// Pair weights sum to zero, so a constant may be taken from K. See MIN_SHIFTED_KERNEL.
template <class T>
DSTL_SHARED void choose_shift(const Problem& problem, KernelConstants<T>& constants) {
  // A loss by class has neither of the cases that `is_wide` decides.
  const bool measures = problem.weighting == BY_DOMAIN || problem.pairs != ALL_PAIRS;
  T at_zero = 1, at_mean = measures;
  DSTL_NO_UNROLL
  for (int l = 0; l < problem.kernels; ++l) {
    const LayerConstants<T>& layer = constants.layer[l];
    at_zero *= layer.is_radial ? kernel_at(constants, l, T(0)) : 0;
    if (measures) at_mean *= layer.is_radial ? kernel_at(constants, l, layer.mean_distance) : 0;
  }
  constants.at_zero = at_zero;
  constants.is_wide = at_mean >= T(MIN_SHIFTED_KERNEL);
  constants.shift = constants.is_wide || problem.pairs == ALL_PAIRS ? at_zero : 0;
}

}  // namespace detail

// A value near the mean of one scale's f, for the block sums to take from it. The test's statistics
// are small differences of large sums, which keep their digits if the terms are centred.
template <class T>
DSTL_SHARED T typical_term(const KernelConstants<T>& constants, int u) {
  const LayerConstants<T>& layer = constants.layer[0];
  T value = 0;
  with_family(layer.family, [&](auto family) {
    value = family
                .template at<ScalarMath<T>>(layer.mean_distance, constants.component[u].rate,
                                            layer.shape)
                .value;
  });
  return magnitude(value) < T(FLT_MIN) ? 0 : value;
}

// `divisor` is the number that LMMD's sum over classes is divided by, and otherwise 1.
template <class T>
DSTL_SHARED void calibrate(const Problem& problem, const Plan& plan, const Component* components,
                           const Batch& batch, const Moments* of_layer, double divisor,
                           KernelConstants<T>& constants) {
  const double rows = batch.total_rows();
  constants.gives_nan = false;
  constants.has_mmd = problem.kernels > 0;
  constants.has_coral = problem.coral_weight != 0;
  constants.layers = batch.layers;
  constants.components = problem.components;
  bool is_a_norm = problem.pairs == ALL_PAIRS && plan.ranks == 1;
  constants.mmd_unit = problem.mmd_weight / divisor;

  DSTL_NO_UNROLL
  for (int l = 0; l < batch.layers; ++l) {
    const Moments& moments = of_layer[l];
    const Kernel& kernel = problem.kernel[l];
    LayerConstants<T>& layer = constants.layer[l];
    layer.is_radial = problem.is_radial(l);
    const double scatter = total_scatter(problem, batch, l, moments);
    layer.scale = scale_for<T>(batch, scatter);
    const double square = double(layer.scale) * layer.scale;
    layer.scatter = scatter * square;
    const double mean_distance = 2 * layer.scatter / (rows - 1);
    // A row's product with itself is left out, since an outlier's would dwarf all the others.
    const double mean_product = (moments.mean_square * rows - scatter / rows) * square / (rows - 1);
    layer.mean_distance = T(layer.is_radial ? mean_distance : -2 * mean_product);

    const double given =
        kernel.bandwidth == TENSOR_BANDWIDTH ? batch.bandwidths[l] : kernel.bandwidth;
    constants.gives_nan |= !std::isfinite(scatter) || !std::isfinite(given) || given < 0;
    layer.bandwidth = given > 0 ? given * square : mean_distance;
    // When all rows are equal, K is constant.
    layer.inverse_bandwidth = scatter > 0 ? detail::saturate<double>(1 / layer.bandwidth) : 0;
    if (!constants.has_mmd) continue;
    constants.mmd_unit *= kernel.total_weight;
    // −√D has no bandwidth. It is taken as √b · −√(D / b), which keeps it in range.
    if (kernel.family == ENERGY) constants.mmd_unit *= std::sqrt(layer.bandwidth / square);
    // A product with the energy kernel is not positive definite, nor need a polynomial be.
    is_a_norm &= kernel.family == ENERGY ? batch.layers == 1 : kernel.offset >= 0;
  }
  constants.mmd_floor = is_a_norm ? 0 : -HUGE_VAL;
  constants.coral_unit = 0;

  DSTL_NO_UNROLL
  for (int l = 0; l < batch.layers; ++l) {
    LayerConstants<T>& layer = constants.layer[l];
    const double scale = layer.scale, square = scale * scale, width = batch.layer[l].width;
    const double inverse = constants.has_mmd ? layer.inverse_bandwidth : 0;
    // The two terms share one matrix of slopes, so they share a unit: the larger of theirs.
    double coral_gradient = 0;
    if (constants.has_coral) {
      const double factor = problem.coral_weight / (4 * width * width);
      coral_gradient = -4 * factor / square / scale;
      constants.coral_unit = factor / square / square;
    }
    const double mmd_gradient = detail::saturate<double>(-4 * constants.mmd_unit * scale * inverse);
    const double unit = greater(magnitude(mmd_gradient), magnitude(coral_gradient));
    layer.gradient_unit = detail::saturate<T>(unit);
    constants.coral_slope = T(coral_gradient != 0 ? coral_gradient / unit : 0);
    if (constants.has_mmd)
      detail::build_components(problem.kernel[l], components, unit > 0 ? mmd_gradient / unit : 0,
                               layer, constants.component);
  }
  detail::choose_shift(problem, constants);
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
  return constants.mmd_unit * greater(constants.mmd_floor, sums.mmd) +
         constants.coral_unit * greater(sums.coral, 0.0);
}

// A bandwidth that follows the data makes the MMD blind to the scale of z, the rows about their
// mean. So its gradient is g, that for a fixed bandwidth, less the projection of g on z. Given
// Σ g · z, this is the multiple of z to take away.
template <class T>
DSTL_SHARED T radial_factor(const LayerConstants<T>& layer, double along_z) {
  return layer.scatter > 0 ? T(along_z / layer.scatter) : 0;
}

// Whether float32 has lost CORAL, because it is small beside its terms.
DSTL_SHARED bool has_cancelled(int algorithm, const Sums& sums) {
  const double least = algorithm == COVARIANCES ? COVARIANCES_CANCELLATION : PAIRS_CANCELLATION;
  return sums.coral < least * sums.coral_magnitude;
}

// Whether a pass with 16-bit products must be redone in float32. Rounding the operands gives each
// term G_ij r_j of the gradient an independent error of `rounding` times its size. `terms` is
// Σ G_ij² ‖r_j‖² in units of the gradient, and `gradient` is that gradient's squared norm. A narrow
// kernel magnifies the error of the distances instead. `mean_norm` is the mean of ‖r‖².
template <class T>
DSTL_SHARED bool needs_full_products(const LayerConstants<T>& layer, double rounding, double terms,
                                     double gradient, double mean_norm) {
  // Both operands are rounded, and so are those of the distances that G comes from.
  const double error = 2 * rounding * std::sqrt(terms);
  return !(error <= HALF_PRODUCTS_TOLERANCE * std::sqrt(gradient)) ||
         2 * mean_norm > WIDE_KERNEL_RATIO * layer.narrowest;
}

}  // namespace dstl
