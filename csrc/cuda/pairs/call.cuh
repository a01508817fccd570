// What every kernel of a loss receives. The host never reads any of it back: whatever depends on
// the data is found by one kernel and left in device memory for the next.
#pragma once

#include "common/pair.h"
#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {

// The first launch zeroes these.
struct Counters {
  unsigned ticket;
  int close_panel;  // the last panel that had a close pair, counted from 1
};

// The means of a layer's features. The pooled one is 0 under a kernel that is not radial.
constexpr int kPooled = 2, kMeans = 3;  // after those of kSource and kTarget
template <class T>
struct alignas(2 * sizeof(T)) Mean {
  T rounded, rest;  // the rounding error alone can exceed the spread of distant features
};

// LMMD's classes: see prepare/weights.cuh.
template <class T>
struct Classes {
  T* weights;  // W, [row][class], in which the classes that do not count are not yet 0
  ClassTally* tally;
  int* likeliest;  // the class of each target row
  int* witness;    // a target row whose likeliest class this is. If there is none, it is garbage
};

// The call's Sums, as the reductions take them.
using SumsPack = Pack<double, 3>;

template <class T>
struct Call {
  Batch batch;
  Plan plan;
  int weighting, pairs, components;
  T domain_weights[2][3];  // the rows of W for BY_DOMAIN
  T coral_weights[2];

  Counters* counters;
  unsigned* tickets;  // for SplitK, and zeroed too
  Classes<T> classes;
  Mean<T>* means[MAX_LAYERS];  // [kMeans][feature]
  KernelConstants<T>* constants;
  Sums* sums;
  SumsPack* sums_of_block;  // for finish_loss

  DSTL_DEVICE bool is_idle() const { return plan.is_retry && !*plan.cancelled; }

  template <class Input>
  DSTL_DEVICE const Input* row(const Input*, int l, Index i) const {
    return static_cast<const Input*>(batch.layer[l].features[batch.domain_of(i)]) +
           batch.within_domain(i) * batch.layer[l].width;
  }

  // The row at a position of the order in which gradients are summed. It alternates between the
  // domains, whose terms nearly cancel. A running sum thus stays small, and so does its rounding.
  DSTL_DEVICE int interleaved_row(int position) const {
    const Index n = batch.rows[kSource], sources_before = position * n / batch.total_rows();
    const bool is_source = (position + 1) * n >= (sources_before + 1) * batch.total_rows();
    return int(is_source ? sources_before : n + position - sources_before);
  }

  DSTL_DEVICE T feature(int l, Index i, Index k) const {
    const FeaturePair& layer = batch.layer[l];
    return read<T>(layer.features[batch.domain_of(i)], layer.dtype,
                   batch.within_domain(i) * layer.width + k);
  }

  DSTL_DEVICE Mean<T>& mean(int l, int which, Index k) const {
    return means[l][which * batch.layer[l].width + k];
  }
  DSTL_DEVICE T about_mean(int l, int which, Index k, T x) const {
    const Mean<T> centre = mean(l, which, k);
    return x - centre.rounded - centre.rest;
  }

  // Calls visit(the gradient of row i), which may be float32 even if T is not.
  template <class Visit>
  DSTL_DEVICE void gradient(int l, Index i, Visit visit) const {
    void* const matrix = batch.layer[l].gradient[batch.domain_of(i)];
    const Index first = batch.within_domain(i) * batch.layer[l].width;
    if constexpr (sizeof(T) == 8)
      if (batch.is_float64()) return visit(static_cast<double*>(matrix) + first);
    visit(static_cast<float*>(matrix) + first);
  }

  DSTL_SHARED Index weight_columns() const {
    return weighting == BY_DOMAIN ? domain_columns(pairs) : batch.columns;
  }

  // W[i, column], unless that column does not count.
  DSTL_DEVICE T weight(Index i, int column) const {
    if (batch.labels) return classes.weights[i * batch.columns + column];
    if (weighting == BY_ROW) return T(batch.row_weights[i * batch.columns + column]);
    return domain_weights[batch.domain_of(i)][column];
  }

  DSTL_DEVICE bool counts(int column) const {
    if (!batch.labels) return true;
    ClassTally tally = classes.tally[column];
    const unsigned witness = classes.witness[column], last = unsigned(batch.rows[kTarget] - 1);
    tally.predicted = classes.likeliest[lesser(witness, last)] == column;
    return tally.counts(weighting);
  }
};

// From the sums so far. One thread calls this.
template <class T>
DSTL_DEVICE void write_loss(const Call<T>& call, const KernelConstants<T>& constants, const Sums& sums) {
  if (!call.batch.loss) return;  // a permutation test has none
  const double loss = total_loss(constants, sums);
  if (call.batch.is_float64())
    *static_cast<double*>(call.batch.loss) = loss;
  else
    *static_cast<float*>(call.batch.loss) = float(loss);
  if (call.plan.cancelled && !call.plan.is_retry)
    *call.plan.cancelled =
        constants.has_coral && has_cancelled(call.plan.algorithm, call.batch, constants, sums);
}

// Every thread of the grid's first `blocks` blocks brings its sums. They are added to the call's, and
// the loss is written.
template <class T>
DSTL_DEVICE void finish_loss(const Call<T>& call, SumsPack own, int blocks) {
  if (!grid_sums(own, call.sums_of_block, &call.counters->ticket, blocks)) return;
  Sums sums = *call.sums;
  sums.add({own[0], own[1], own[2]});
  write_loss(call, *call.constants, *call.sums = sums);
}

}  // namespace dstl::cuda
