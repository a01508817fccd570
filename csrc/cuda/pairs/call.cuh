// What every kernel of a loss receives. The host never reads any of it back: whatever depends on
// the data is found by one kernel and left in device memory for the next.
#pragma once

#include <cstddef>

#include "common/pair.h"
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

// Group 0 is centred on the mean of all rows, or under the polynomial kernel on 0. With a CORAL
// term it is empty, and each domain is a group about its own mean. Otherwise see
// prepare/groups.cuh.
DSTL_SHARED constexpr int group_of(Domain domain) { return 1 + domain; }
constexpr int kDomainGroups = 3;

template <class T>
struct Groups {
  int count;
  T operand_scale, operand_unit;         // from a residual to its value as an operand, and back
  T separation[MAX_GROUPS][MAX_GROUPS];  // the squared distances between centres, in units of z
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
  Moments* moments;  // [layer]
  KernelConstants<T>* constants;
  Sums* sums;
  double* sums_of_block;           // for finish_loss: kSums for each block
  Groups<T>* groups;               // [layer]
  Centre<T>* centres[MAX_LAYERS];  // [group][feature]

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

  DSTL_DEVICE Centre<T>& centre(int l, int group, Index k) const {
    return centres[l][group * batch.layer[l].width + k];
  }

  // The residual of the value x of feature k about a group's centre. That of group 0 is z.
  DSTL_DEVICE T residual(int l, int group, Index k, T x) const {
    const Centre<T> on = centre(l, group, k);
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

// From the sums so far. One thread calls this.
template <class T>
DSTL_DEVICE void write_loss(const Call<T>& call) {
  const double loss = total_loss(*call.constants, *call.sums);
  if (!call.batch.loss) return;  // a permutation test has none
  if (call.batch.is_float64())
    *static_cast<double*>(call.batch.loss) = loss;
  else
    *static_cast<float*>(call.batch.loss) = float(loss);
  if (call.plan.cancelled && !call.plan.is_retry)
    *call.plan.cancelled =
        call.constants->has_coral &&
        has_cancelled(call.plan.algorithm, call.batch, *call.constants, *call.sums);
}

constexpr int kSums = sizeof(Sums) / sizeof(double);

// Every thread of `blocks` blocks brings its sums. They are added to the call's, and the loss is
// written.
template <class T>
DSTL_DEVICE void finish_loss(const Call<T>& call, const Sums& own, int block, int blocks) {
  double sums[kSums] = {own.mmd, own.coral, own.coral_magnitude};
  const bool is_last = grid_sums(sums, call.sums_of_block, &call.control->ticket, block, blocks);
  if (!is_last || threadIdx.x != 0) return;
  call.sums->add({sums[0], sums[1], sums[2]});
  write_loss(call);
}

}  // namespace dstl::cuda
