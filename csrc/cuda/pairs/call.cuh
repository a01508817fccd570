// What every kernel of a loss receives. The host never reads any of it back: whatever depends on
// the data is found by one kernel and left in device memory for the next.
#pragma once

#include <cstddef>

#include "common/calibration.h"
#include "common/weights.h"
#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {

// Zeroed at the start of a call.
struct Control {
  unsigned ticket;
  int bad_probabilities;
};

template <class T>
struct Centre {
  T rounded, rest;  // the rounding error alone can exceed the spread of distant features
};

template <class T>
struct Call {
  Batch batch;
  Plan plan;
  int weighting, pairs;

  Control* control;
  unsigned* tickets;  // for SplitK, and zeroed too
  ClassTally* tally;
  double* class_factor[2];  // what a label, or a probability, is multiplied by in W
  Component* components;
  KernelConstants<T>* constants;
  Sums* sums;
  Sums* sums_of_block;
  Centre<T>* centre[MAX_LAYERS][2];
  T* gap;  // source mean − target mean, in layer 0

  DSTL_DEVICE bool is_idle() const { return plan.is_retry && !*plan.cancelled; }

  template <class Input>
  DSTL_DEVICE const Input* row(const Input*, int l, Index i) const {
    return static_cast<const Input*>(batch.layer[l].features[batch.domain_of(i)]) +
           batch.within_domain(i) * batch.layer[l].width;
  }

  DSTL_DEVICE T feature(int l, Index i, Index k) const {
    const FeaturePair& layer = batch.layer[l];
    return read<T>(layer.features[batch.domain_of(i)], layer.dtype,
                   batch.within_domain(i) * layer.width + k);
  }

  // z, for the value x of feature k in row i.
  DSTL_DEVICE T centred(int l, Index i, Index k, T x) const {
    const Centre<T> on = centre[l][batch.domain_of(i)][k];
    return (x - on.rounded - on.rest) * constants->layer[l].scale;
  }

  // Calls visit(a reference to that gradient), which may be float32 even if T is not.
  template <class Visit>
  DSTL_DEVICE void gradient(int l, Index i, Index k, Visit visit) const {
    void* const matrix = batch.layer[l].gradient[batch.domain_of(i)];
    const Index index = batch.within_domain(i) * batch.layer[l].width + k;
    batch.is_float64() ? visit(static_cast<T*>(matrix)[index])
                       : visit(static_cast<float*>(matrix)[index]);
  }

  DSTL_SHARED Index weight_columns() const {
    return weighting == BY_DOMAIN ? domain_columns(pairs) : batch.columns;
  }

  // W[i, column]
  DSTL_DEVICE T weight(Index i, Index column) const {
    const Domain domain = batch.domain_of(i);
    if (weighting == BY_ROW) return T(batch.row_weights[i * batch.columns + column]);
    if (!batch.labels) return T(domain_weight(batch, domain, column));
    const double entry =
        domain == kSource ? batch.labels[i] == column : probability(batch.within_domain(i), column);
    return T(entry * class_factor[domain][column]);
  }

  DSTL_DEVICE double probability(Index target_row, Index column) const {
    return read<double>(batch.probabilities, batch.probability_dtype,
                        target_row * batch.classes() + column);
  }
};

// A copy of the constants in shared memory, for the inner loops. The whole block calls this.
template <class T>
DSTL_DEVICE const KernelConstants<T>& share_constants(const Call<T>& call) {
  __shared__ KernelConstants<T> copy;
  const int bytes = offsetof(KernelConstants<T>, component) +
                    call.constants->components * sizeof(ComponentConstants<T>);
  DSTL_NO_UNROLL
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x)
    reinterpret_cast<Quad<int>*>(&copy)[i] = reinterpret_cast<const Quad<int>*>(call.constants)[i];
  __syncthreads();
  return copy;
}

DSTL_DEVICE Sums block_sum(const Sums& own) {
  double values[] = {own.mmd, own.coral, own.coral_magnitude};
  block_sums(values);
  return {values[0], values[1], values[2]};
}

// Every thread of `blocks` blocks brings its sums. They are added to the call's, and the loss is
// written.
template <class T>
DSTL_DEVICE void finish_loss(const Call<T>& call, const Sums& own, int block, int blocks) {
  const Sums of_block = block_sum(own);
  if (threadIdx.x == 0) call.sums_of_block[block] = of_block;
  if (!is_last_block(&call.control->ticket, blocks)) return;

  Sums partial{};
  for (int b = threadIdx.x; b < blocks; b += blockDim.x) partial.add(call.sums_of_block[b]);
  const Sums of_grid = block_sum(partial);
  if (threadIdx.x != 0) return;
  call.sums->add(of_grid);
  const double loss = total_loss(*call.constants, *call.sums);
  if (call.batch.is_float64())
    *static_cast<double*>(call.batch.loss) = loss;
  else
    *static_cast<float*>(call.batch.loss) = float(loss);
  if (call.plan.cancelled && !call.plan.is_retry)
    *call.plan.cancelled =
        has_cancelled(call.plan.algorithm, call.batch, *call.constants, *call.sums);
}

}  // namespace dstl::cuda
