// The gradient through a live bandwidth: see radial_factor in common/calibration.h.
#pragma once

#include "common/calibration.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

// With `splits_features` each thread keeps to the features whose gradient it has just written.
template <class T>
void remove_radial_part(const LayerConstants<T>& layer, const Features<T>& features,
                        bool splits_features, ThreadTeam team, Scratch& scratch) {
  const Span all_rows{0, features.batch->total_rows()}, all_columns{0, features.width};
  team = team.for_work(kPassOperations * all_rows.size() * all_columns.size());
  // Calls visit(a row's gradient, its features, the thread's columns, the thread).
  const auto each_row = [&](auto visit) {
    team.each(team.threads, [&](Index, int thread) {
      const Span rows = splits_features ? all_rows : all_rows.part(thread, team.threads, 1);
      const Span columns =
          splits_features ? all_columns.part(thread, team.threads, kFeatureStep) : all_columns;
      for (Index i = rows.begin; i < rows.end; ++i)
        features.with_row(i, [&](auto* row) { visit(features.gradient(i), row, columns, thread); });
    });
  };
  const Centre<T> mean = features.pooled_mean;
  const T scale = layer.scale;

  struct alignas(kCacheLine) Partial {
    WideSum<T> along;
  };
  Partial* const partials = scratch.zeros<Partial>(team.threads);
  each_row([=](const T* gradient, auto* row, Span columns, int thread) {
    // Two sums take turns, so that neither waits for its last addition.
    Vector<T> sum{}, other{};
    each_vector<T>(columns, [&](Index k, auto count) {
      sum += load(gradient + k, count) * (mean.offset_of(row, k, count) * scale);
      std::swap(sum, other);
    });
    partials[thread].along.add(sum + other);
  });
  double along = 0;
  for (int thread = 0; thread < team.threads; ++thread) along += partials[thread].along.total();

  each_row([=, factor = radial_factor(layer, along)](T* gradient, auto* row, Span columns, int) {
    each_vector<T>(columns, [=](Index k, auto count) {
      const Vector<T> z = mean.offset_of(row, k, count) * scale;
      store(gradient + k, load(gradient + k, count) - factor * z, count);
    });
  });
}

}  // namespace dstl::DSTL_ISA
