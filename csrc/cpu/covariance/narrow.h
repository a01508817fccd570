// What tiled.h computes, for rows of so few features that a vector would be mostly padding.
// The whole of M lives in scalar registers, and each pass streams through the rows once.
#pragma once

#include <array>

#include "common/pair.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

constexpr int kMaxNarrowWidth = 4;

template <class T, int Width = kMaxNarrowWidth>
Sums sum_narrow_covariance(const Batch& batch, const KernelConstants<T>& constants,
                           const Features<T>& features, ThreadTeam team, Scratch& scratch) {
  if constexpr (Width > 1)
    if (features.width < Width)
      return sum_narrow_covariance<T, Width - 1>(batch, constants, features, team, scratch);
  using Row = std::array<double, Width>;
  using Matrix = std::array<Row, Width>;
  team = team.for_work(4 * kPassOperations * batch.total_rows() * Width);

  // Calls visit(index of the row's first feature, the centred row) for a thread's rows of a domain.
  const auto each_row = [&](Domain domain, int thread, auto visit) {
    const double scale = constants.layer[0].scale;
    Row centre, row;
    for (int k = 0; k < Width; ++k)
      centre[k] = double(features.mean[domain].rounded[k]) + features.mean[domain].rest[k];
    const Span own = Span{0, batch.rows[domain]}.part(thread, team.threads, kFeatureStep);
    features.with_row(domain * batch.rows[kSource], [&](auto* rows) {
      for (Index at = own.begin * Width; at < own.end * Width; at += Width) {
        for (int k = 0; k < Width; ++k)
          row[k] = (read_as<double>(rows + at + k) - centre[k]) * scale;
        visit(at, row);
      }
    });
  };
  const auto each_entry = [](auto visit) {
    DSTL_UNROLL
    for (int entry = 0; entry < Width * Width; ++entry) visit(entry / Width, entry % Width);
  };

  Matrix* const partials = scratch.zeros<Matrix>(team.threads);
  team.each(team.threads, [&](Index, int thread) {
    for (const Domain domain : {kSource, kTarget}) {
      Matrix sum{};
      each_row(domain, thread, [&](Index, const Row& row) {
        each_entry([&](int i, int j) { sum[i][j] += row[i] * row[j]; });
      });
      const double weight = covariance_weight(batch, domain);
      each_entry([&](int i, int j) { partials[thread][i][j] += weight * sum[i][j]; });
    }
  });
  Matrix difference{};
  double square = 0;
  each_entry([&](int i, int j) {
    for (int thread = 0; thread < team.threads; ++thread)
      difference[i][j] += partials[thread][i][j];
    square += difference[i][j] * difference[i][j];
  });

  team.each(batch.wants_gradient() ? team.threads : 0, [&](Index, int thread) {
    for (const Domain domain : {kSource, kTarget}) {
      T* const out = features.gradient(domain * batch.rows[kSource]);
      const double factor =
          double(covariance_factor(batch, constants, domain)) * constants.layer[0].gradient_unit;
      each_row(domain, thread, [=](Index at, const Row& row) {
        Row product{};
        each_entry([&](int i, int j) { product[j] += row[i] * difference[i][j]; });
        for (int k = 0; k < Width; ++k) out[at + k] = T(product[k] * factor);
      });
    }
  });
  return {0, square, 0};
}

}  // namespace dstl::DSTL_ISA
