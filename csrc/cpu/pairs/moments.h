// The first pass over a layer: its means and its scatter about them, in float64.
#pragma once

#include "common/calibration.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/simd.h"
#include "cpu/runtime/threads.h"

namespace dstl::DSTL_ISA {

// Threads share out features in whole cache lines.
constexpr Index kFeatureStep = 16;

// A layer's rows as the caller gave them, and what centres them.
template <class T>
struct Features {
  const Batch* batch;
  const FeaturePair* layer;
  Index width;
  // Each domain's centre, as a rounded value and the rest. The rounding error alone can be larger
  // than the spread of features that lie far from the origin.
  T* centre[2];
  T* centre_rest[2];
  T* gap;  // source mean − target mean

  DSTL_SHARED const T* row(Index i) const {
    return static_cast<const T*>(layer->features[batch->domain_of(i)]) + offset(i);
  }
  DSTL_SHARED T* gradient(Index i) const {
    return static_cast<T*>(layer->gradient[batch->domain_of(i)]) + offset(i);
  }
  DSTL_SHARED Index offset(Index i) const { return batch->within_domain(i) * width; }

  // `count` features from k on of a row of this domain, less its centre. Other lanes are 0.
  DSTL_SHARED Vector<T> centred(const T* row, Domain domain, Index k, Index count) const {
    return load(row + k, count) - load(centre[domain] + k) - load(centre_rest[domain] + k);
  }
};

namespace detail {

// Adds Σ(x − origin) over `Count` rows to `sums`, and returns the lanes of Σ‖x − origin‖².
template <int Count, class T>
DSTL_SHARED Vector<double> add_offsets(const T* rows, const T* origin, Index width, Span columns,
                                       double* sums) {
  Vector<double> squares[Count] = {};
  each_vector<double>(columns, [&](Index k, auto count) {
    const Vector<double> base = load_as_double(origin + k, count);
    Vector<double> sum = load(sums + k);
    DSTL_UNROLL
    for (int r = 0; r < Count; ++r) {
      const Vector<double> offset = load_as_double(rows + r * width + k, count) - base;
      sum += offset;
      squares[r] += offset * offset;
    }
    store(sums + k, sum);
  });
  DSTL_UNROLL
  for (int r = 1; r < Count; ++r) squares[0] += squares[r];
  return squares[0];
}

// One thread's part of the sums.
struct alignas(64) PartialMoments {
  double* sums[2];  // Σ(x − origin) for each domain and feature
  Moments moments;  // first with Σ‖x − origin‖² in place of the scatter
};

template <class T>
void sum_offsets(const Features<T>& features, Span rows, Span columns, PartialMoments& partial) {
  partial.moments = {};
  for (const Domain domain : {kSource, kTarget}) {
    double* const sums = partial.sums[domain];
    std::fill_n(sums + columns.begin, round_up(columns.size(), kFeatureStep), 0.0);
    const Index first = domain * features.batch->rows[kSource];
    const Index end = lesser(rows.end, first + features.batch->rows[domain]);
    const T* const origin = features.row(first);
    Vector<double> squares{};
    Index i = greater(rows.begin, first);
    for (; i + 8 <= end; i += 8)
      squares += add_offsets<8>(features.row(i), origin, features.width, columns, sums);
    for (; i < end; ++i)
      squares += add_offsets<1>(features.row(i), origin, features.width, columns, sums);
    partial.moments.scatter[domain] = sum_lanes<double>(squares);
  }
}

// From the sums over all rows to the centres of these columns, and their part of the moments.
template <class T>
void find_centres(const Features<T>& features, bool has_mmd, Span columns,
                  PartialMoments& partial) {
  const Batch& batch = *features.batch;
  const Index padded = round_up(columns.size(), kFeatureStep);
  for (const Domain domain : {kSource, kTarget}) {
    const T* const origin = features.row(domain * batch.rows[kSource]);
    const double inverse_rows = 1.0 / batch.rows[domain];
    double* const sums = partial.sums[domain];
    Vector<double> shift{};
    each_vector<double>(columns, [&](Index k, Index count) {
      const Vector<double> sum = load(sums + k);
      shift += sum * sum * inverse_rows;
      store(sums + k, load_as_double(origin + k, count) + sum * inverse_rows);
    });
    partial.moments.scatter[domain] -= sum_lanes<double>(shift);
  }

  const double *const source_mean = partial.sums[kSource], *const target_mean =
                                                               partial.sums[kTarget];
  Vector<double> gap{};
  each_vector<double>(columns, [&](Index k, Index) {
    const Vector<double> difference = load(source_mean + k) - load(target_mean + k);
    gap += difference * difference;
  });
  partial.moments.gap = sum_lanes<double>(gap);
  for (Index k = columns.begin; k < columns.begin + padded; ++k)
    features.gap[k] = T(source_mean[k] - target_mean[k]);

  for (const Domain domain : {kSource, kTarget}) {
    T *const rounded = features.centre[domain], *const rest = features.centre_rest[domain];
    const double target_fraction = fraction_of_target_mean(batch, has_mmd, domain);
    for (Index k = columns.begin; k < columns.begin + padded; ++k) {
      const double centre = blend(source_mean[k], target_mean[k], target_fraction);
      rounded[k] = T(centre);
      rest[k] = T(centre - T(centre));
    }
  }
}

}  // namespace detail

// Sums are taken relative to each domain's first row. That needs no second pass, loses nothing to
// a distant mean, and gives exactly 0 for equal rows. A NaN or an infinity ends up in the scatter.
template <class T>
Moments find_moments(const Batch& batch, int l, bool has_mmd, bool split_features, ThreadTeam team,
                     Scratch& scratch, Features<T>& result) {
  const Index width = batch.layer[l].width, padded = round_up(width, kFeatureStep);
  const Span rows{0, batch.total_rows()}, columns{0, width};
  const auto vector = [&] { return scratch.take<T>(padded); };
  const Features<T> features = result = {
      &batch, &batch.layer[l], width, {vector(), vector()}, {vector(), vector()}, vector()};

  team = team.for_work(kPassOperations * rows.size() * width);
  const int copies = split_features ? 1 : team.threads;
  double* const sums = scratch.take<double>(copies * 2 * padded);
  detail::PartialMoments* const partials = scratch.take<detail::PartialMoments>(team.threads);
  team.split(split_features ? width : rows.size(), kFeatureStep, [=](Span own, int thread) {
    double* const first = sums + thread % copies * 2 * padded;
    detail::PartialMoments& partial = partials[thread] = {{first, first + padded}, {}};
    detail::sum_offsets(features, split_features ? rows : own, split_features ? own : columns,
                        partial);
    if (split_features) detail::find_centres(features, has_mmd, own, partial);
  });

  for (int thread = 1; thread < team.threads; ++thread)
    partials[0].moments.add(partials[thread].moments);
  if (!split_features) {
    for (int copy = 1; copy < copies; ++copy)
      for (Index k = 0; k < 2 * padded; ++k) sums[k] += sums[copy * 2 * padded + k];
    detail::find_centres(features, has_mmd, columns, partials[0]);
  }
  return partials[0].moments;
}

}  // namespace dstl::DSTL_ISA
