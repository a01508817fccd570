// The linear-time estimator. A thread owns a run of rows, and takes them a vector at a time: their
// distances to their four partners, the kernels of those, and then their gradients.
#pragma once

#include <numeric>

#include "common/pair.h"
#include "cpu/pairs/differences.h"
#include "cpu/pairs/moments.h"
#include "cpu/runtime/exponential.h"

namespace dstl::DSTL_ISA {

template <class T>
Sums sum_ring(const Batch& batch, const KernelConstants<T>& constants, const Features<T>& features,
              ThreadTeam team, Scratch& scratch) {
  using Partners = Pack<Vector<T>, kRingPartners>;
  const Index width = features.width;
  const T scale = constants.layer[0].scale, unit = constants.layer[0].gradient_unit;
  team = team.for_work(4 * kPassOperations * batch.total_rows() * width);
  double* const partials = scratch.take<double>(team.threads);

  team.split(batch.total_rows(), 1, [&](Span rows, int thread) {
    WideSum<T> sum;
    for (Index first = rows.begin; first < rows.end; first += kLanes<T>) {
      const Index count = lesser<Index>(kLanes<T>, rows.end - first);
      Neighbour<T> neighbours[kLanes<T>][kRingPartners];
      Partners weight{}, slot{};
      for (Index r = 0; r < count; ++r)
        for (int p = 0; p < kRingPartners; ++p) {
          const Partner partner = ring_partner(batch, first + r, p);
          neighbours[r][p].row = features.row(partner.row);
          weight[p][r] = T(partner.weight);
          slot[p][r] = exact_distance(features.row(first + r), neighbours[r][p].row, width, scale);
        }
      sum.add(mmd_term<SimdMath<T>>(
          constants, weight, [&](int) { return slot; },
          [&](int, const Partners& slopes) { slot = slopes; }));

      for (Index r = 0; batch.wants_gradient() && r < count; ++r) {
        for (int p = 0; p < kRingPartners; ++p) neighbours[r][p].slope = slot[p][r];
        T* const gradient = features.gradient(first + r);
        exact_gradient(
            features.row(first + r), neighbours[r], kRingPartners, width, scale,
            [=](Index k, Index lanes, Vector<T> sum) { store(gradient + k, sum * unit, lanes); });
      }
    }
    partials[thread] = sum.total();
  });
  return {std::accumulate(partials, partials + team.threads, 0.0), 0, 0};
}

}  // namespace dstl::DSTL_ISA
