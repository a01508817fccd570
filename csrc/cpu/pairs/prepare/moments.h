// The first pass over a layer: its means and its scatter about them, in float64.
#pragma once

#include "common/calibration.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {
namespace detail {

// Adds Σ(x − origin) over `Count` rows to `sums`, and returns the lanes of Σ‖x − origin‖².
template <int Count, class Input>
DSTL_SHARED Vector<double> add_offsets(const Input* rows, const Input* origin, Index width,
                                       Span columns, double* sums) {
  Vector<double> squares[Count] = {};
  each_vector<double>(columns, [&](Index k, auto count) {
    const Vector<double> base = load_as<double>(origin + k, count);
    Vector<double> sum = load(sums + k);
    DSTL_UNROLL
    for (int r = 0; r < Count; ++r) {
      const Vector<double> offset = load_as<double>(rows + r * width + k, count) - base;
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
    Vector<double> squares{};
    features.with_row(first, [&](auto* origin) {
      Index i = greater(rows.begin, first);
      for (; i + 8 <= end; i += 8)
        squares += add_offsets<8>(origin + (i - first) * features.width, origin, features.width,
                                  columns, sums);
      for (; i < end; ++i)
        squares += add_offsets<1>(origin + (i - first) * features.width, origin, features.width,
                                  columns, sums);
    });
    partial.moments.scatter[domain] = sum_lanes<double>(squares);
  }
}

// One huge cell drags the mean far from all other rows, whose pairs would then all be close. Any
// centre serves an MMD, so it is held near three of the rows: the tighter of two such samples.
template <class T>
DSTL_SHARED Vector<double> near_the_rows(const Features<T>& features, const Index* sampled, Index k,
                                         Vector<double> mean) {
  constexpr double kMostRanges = 8;
  Vector<double> x[6], low[2], range[2];
  for (int s = 0; s < 6; ++s)
    features.with_row(sampled[s], [&](auto* row) {
      x[s] = load_as<double>(row + k, greater<Index>(0, features.width - k));
    });
  for (int s = 0; s < 2; ++s) {
    low[s] = lesser(lesser(x[s], x[s + 2]), x[s + 4]);
    range[s] = greater(greater(x[s], x[s + 2]), x[s + 4]) - low[s];
  }
  const Vector<double> row = range[0] < range[1] ? low[0] : low[1],
                       reach = kMostRanges * lesser(range[0], range[1]);
  return greater(row - reach, lesser(mean, row + reach));
}

// From the sums over all rows to the centres of these columns, and their part of the moments.
template <class T>
void find_centres(const Features<T>& features, bool is_radial, Span columns,
                  PartialMoments& partial) {
  const Batch& batch = *features.batch;
  const Index padded = round_up(columns.size(), kFeatureStep);
  for (const Domain domain : {kSource, kTarget}) {
    const double inverse_rows = 1.0 / batch.rows[domain];
    double* const sums = partial.sums[domain];
    Vector<double> shift{};
    features.with_row(domain * batch.rows[kSource], [&](auto* origin) {
      each_vector<double>(columns, [&](Index k, auto count) {
        const Vector<double> sum = load(sums + k);
        shift += sum * sum * inverse_rows;
        store(sums + k, load_as<double>(origin + k, count) + sum * inverse_rows);
      });
    });
    partial.moments.scatter[domain] -= sum_lanes<double>(shift);
  }

  const auto set = [](Centre<T> centre, Index k, Vector<double> value) {
    using Narrow = Vector<T, kLanes<double>>;
    const Narrow rounded = __builtin_convertvector(value, Narrow);
    std::memcpy(centre.rounded + k, &rounded, sizeof rounded);
    const Narrow rest =
        __builtin_convertvector(value - load_as<double>(centre.rounded + k), Narrow);
    std::memcpy(centre.rest + k, &rest, sizeof rest);
  };
  const double target_fraction = double(batch.rows[kTarget]) / batch.total_rows();
  Index sampled[6];
  for (int s = 0; s < 6; ++s) sampled[s] = s * batch.total_rows() / 6;
  Vector<double> gap{}, mean_square{};
  for (Index k = columns.begin; k < columns.begin + padded; k += kLanes<double>) {
    const Vector<double> source = load(partial.sums[kSource] + k),
                         target = load(partial.sums[kTarget] + k);
    const Vector<double> pooled = source + (target - source) * target_fraction;
    gap += (source - target) * (source - target);
    mean_square += pooled * pooled;
    set(features.pooled, k,
        is_radial ? near_the_rows(features, sampled, k, pooled) : Vector<double>{});
    if (features.pooled_mean.rounded) set(features.pooled_mean, k, pooled);
    if (features.mean[kSource].rounded)
      set(features.mean[kSource], k, source), set(features.mean[kTarget], k, target);
  }
  partial.moments.gap = sum_lanes<double>(gap);
  partial.moments.mean_square = sum_lanes<double>(mean_square);
}

}  // namespace detail

// Sums are taken relative to each domain's first row. That needs no second pass, loses nothing to
// a distant mean, and gives exactly 0 for equal rows. A NaN or an infinity ends up in the scatter.
template <class T>
Moments find_moments(const Problem& problem, const Batch& batch, int l, bool split_features,
                     ThreadTeam team, Scratch& scratch, Features<T>& result) {
  const Index width = batch.layer[l].width, padded = round_up(width, kFeatureStep);
  const Span rows{0, batch.total_rows()}, columns{0, width};
  const auto centre = [&](bool is_needed) {
    return is_needed ? Centre<T>{scratch.take<T>(padded), scratch.take<T>(padded)} : Centre<T>{};
  };
  const bool has_coral = problem.coral_weight != 0, is_radial = problem.is_radial(l);
  const Features<T> features = result = {&batch,
                                         &batch.layer[l],
                                         width,
                                         centre(true),
                                         centre(problem.is_live(l)),
                                         {centre(has_coral), centre(has_coral)}};

  team = team.for_work(kPassOperations * rows.size() * width);
  const int copies = split_features ? 1 : team.threads;
  double* const sums = scratch.take<double>(copies * 2 * padded);
  detail::PartialMoments* const partials = scratch.take<detail::PartialMoments>(team.threads);
  team.split(split_features ? width : rows.size(), kFeatureStep, [=](Span own, int thread) {
    double* const first = sums + thread % copies * 2 * padded;
    detail::PartialMoments& partial = partials[thread] = {{first, first + padded}, {}};
    detail::sum_offsets(features, split_features ? rows : own, split_features ? own : columns,
                        partial);
    if (split_features) detail::find_centres(features, is_radial, own, partial);
  });

  for (int thread = 1; thread < team.threads; ++thread)
    partials[0].moments.add(partials[thread].moments);
  if (!split_features) {
    for (int copy = 1; copy < copies; ++copy)
      for (Index k = 0; k < 2 * padded; ++k) sums[k] += sums[copy * 2 * padded + k];
    detail::find_centres(features, is_radial, columns, partials[0]);
  }
  return partials[0].moments;
}

}  // namespace dstl::DSTL_ISA
