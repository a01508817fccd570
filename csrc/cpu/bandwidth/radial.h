// The gradient through a live bandwidth: see radial_part in common/calibration.h.
#pragma once

#include <numeric>

#include "common/calibration.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

template <class T>
void remove_radial_part(const KernelConstants<T>& constants, int l, const Sums& sums,
                        const Features<T>& features, ThreadTeam team, Scratch& scratch) {
  const Index rows = features.batch->total_rows(), width = features.width;
  const T scale = constants.layer[l].scale;
  const auto each_vector_of = [=](Span own, auto visit) {
    for (Index i = own.begin; i < own.end; ++i) {
      features.with_row(i, [&, gradient = features.gradient(i)](auto* row) {
        each_vector<T>({0, width}, [&](Index k, auto count) {
          visit(gradient + k, count, features.pooled.offset_of(row, k, count) * scale);
        });
      });
    }
  };

  team = team.for_work(kPassOperations * rows * width);
  double* const partials = scratch.take<double>(team.threads);
  team.split(rows, 1, [&](Span own, int thread) {
    WideSum<T> dot;
    each_vector_of(
        own, [&](T* gradient, Index count, Vector<T> z) { dot.add(load(gradient, count) * z); });
    partials[thread] = dot.total();
  });
  const T radial =
      radial_part(constants, l, std::accumulate(partials, partials + team.threads, 0.0), sums);
  team.split(rows, 1, [&](Span own, int) {
    each_vector_of(own, [=](T* gradient, Index count, Vector<T> z) {
      store(gradient, load(gradient, count) - radial * z, count);
    });
  });
}

}  // namespace dstl::DSTL_ISA
