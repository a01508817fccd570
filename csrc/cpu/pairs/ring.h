// The linear-time estimator. A thread owns a run of rows, and takes them a vector at a time: their
// distances to their four partners, the kernels of those, and then their gradients.
#pragma once

#include <numeric>

#include "common/pair.h"
#include "cpu/pairs/differences.h"
#include "cpu/runtime/exponential.h"

namespace dstl::DSTL_ISA {

template <class T>
Sums sum_ring(const Batch& batch, const KernelConstants<T>& constants, const Features<T>* features,
              ThreadTeam team, Scratch& scratch) {
  using Partners = Pack<Vector<T>, kRingPartners>;
  team = team.for_work(4 * kPassOperations * batch.total_rows() * features[0].width);
  double* const partials = scratch.take<double>(team.threads);

  team.split(batch.total_rows(), 1, [&](Span rows, int thread) {
    WideSum<T> sum;
    for (Index first = rows.begin; first < rows.end; first += kLanes<T>) {
      const Index count = lesser<Index>(kLanes<T>, rows.end - first);
      Partners weight{}, slot[MAX_LAYERS];
      std::fill_n(slot, batch.layers, Partners{});
      for (Index r = 0; r < count; ++r)
        for (int p = 0; p < kRingPartners; ++p) {
          const Partner partner = ring_partner(batch, first + r, p);
          weight[p][r] = T(partner.weight);
          for (int l = 0; l < batch.layers; ++l)
            slot[l][p][r] =
                exact_distance(features[l], first + r, partner.row, constants.layer[l].scale);
        }
      sum.add(mmd_term<SimdMath<T>>(
          constants, weight, [&](int l) { return slot[l]; },
          [&](int l, const Partners& slopes) { slot[l] = slopes; }));

      for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l)
        for (Index r = 0; r < count; ++r) {
          Neighbour<T> neighbours[kRingPartners];
          for (int p = 0; p < kRingPartners; ++p)
            neighbours[p] = {features[l].row(ring_partner(batch, first + r, p).row), slot[l][p][r]};
          std::fill_n(features[l].gradient(first + r), features[l].width, 0);
          add_exact_gradient(features[l], first + r, neighbours, kRingPartners,
                             {0, features[l].width}, constants.layer[l]);
        }
    }
    partials[thread] = sum.total();
  });
  return {std::accumulate(partials, partials + team.threads, 0.0), 0, 0};
}

}  // namespace dstl::DSTL_ISA
