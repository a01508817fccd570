// What every kernel of a loss receives. The host never reads any of it back: whatever depends on
// the data is found by one kernel and left in device memory for the next.
#pragma once

#include "common/pair.h"
#include "cuda/runtime/rows.cuh"

namespace dstl::cuda {

// The first launch zeroes these.
struct Counters {
  unsigned ticket;
  int close_region;  // the last region that had a close pair, counted from 1
};

// The means of a layer's features. The pooled one is 0 under a kernel that is not radial.
constexpr int kPooled = 2, kMeans = 3;  // after those of kSource and kTarget
// Each comes in two parts, since its rounding error alone can exceed the spread of distant
// features.
enum MeanPart { kRounded, kRest, kMeanParts };

// LMMD's classes: see prepare/weights.cuh.
template <class T>
struct Classes {
  T* weights;  // W, [row][class], in which the classes that do not count are not yet 0
  ClassTally* tally;
  int* likeliest;  // the class of each target row
  int* voter;  // for each class, a target row whose likeliest it is, or garbage if there is none
};

// The call's Sums, as the reductions take them.
using SumsPack = Pack<double, 3>;

template <class T>
struct Call {
  Batch batch;
  Plan plan;
  int weighting, pairs, components;
  unsigned live_layers;  // a bit for each whose gradient is wanted, and flows through its bandwidth
  T domain_weights[2][3];  // the rows of W for BY_DOMAIN
  T coral_weights[2];
  bool keeps_order;       // or else interleaves the rows
  unsigned source_share;  // of all rows, in units of 2⁻³², rounded up

  Counters* counters;
  unsigned* tickets;  // for SplitK, and zeroed too
  Classes<T> classes;
  T* means[MAX_LAYERS];  // see `mean`
  KernelConstants<T>* constants;
  Sums* sums;
  SumsPack* sums_of_block;  // for finish_loss

  DSTL_DEVICE bool is_idle() const { return plan.is_retry && !*plan.cancelled; }
  DSTL_DEVICE bool is_live(int l) const { return live_layers >> l & 1; }

  DSTL_DEVICE CloseRule<T> close_rule(const KernelConstants<T>& found, int l) const {
    const LayerConstants<T>& layer = found.layer[l];
    return {layer.narrowest, layer.reach, layer.is_smooth, weighting == BY_DOMAIN && found.is_wide,
            layer.mean_distance};
  }

  // The row at a position of the order in which gradients are summed. It alternates between the
  // domains, whose terms nearly cancel. A running sum thus stays small, and so does its rounding.
  DSTL_DEVICE int interleaved_row(int position) const {
    if (keeps_order) return position;
    const auto sources_before = [&](unsigned p) {
      return int(std::uint64_t(p) * source_share >> 32);
    };
    const int before = sources_before(position);
    return sources_before(position + 1) > before ? before
                                                 : int(batch.rows[kSource]) + position - before;
  }

  // A zero pads it to whole quads.
  DSTL_DEVICE T* mean(int l, int which, MeanPart part) const {
    return means[l] + (which * kMeanParts + part) * ((batch.layer[l].width + 3) & -4);
  }
  // For the quad x from feature k on.
  DSTL_DEVICE Quad<T> about_mean(int l, int which, int k, const Quad<T>& x) const {
    return x - quad_at(mean(l, which, kRounded), k) - quad_at(mean(l, which, kRest), k);
  }

  // The quad of row i's gradient from feature k on. Past the row's end it is 0.
  DSTL_DEVICE Quad<T> load_gradient(int l, int i, int k) const {
    Quad<T> quad{};
    with_gradient(l, i, k, [&](auto* at, bool is_aligned, int count) {
      if (is_aligned) return void(quad = of_each(quad_at(at, 0), [](auto x) { return T(x); }));
      DSTL_UNROLL
      for (int e = 0; e < 4; ++e)
        if (e < count) quad[e] = at[e];
    });
    return quad;
  }
  DSTL_DEVICE void store_gradient(int l, int i, int k, Quad<T> quad, bool adds) const {
    if (adds) quad += load_gradient(l, i, k);
    with_gradient(l, i, k, [&](auto* at, bool is_aligned, int count) {
      using Out = std::remove_pointer_t<decltype(at)>;
      if (is_aligned)
        return void(*reinterpret_cast<Quad<Out>*>(at) = of_each(quad, [](T x) { return Out(x); }));
      DSTL_UNROLL
      for (int e = 0; e < 4; ++e)
        if (e < count) at[e] = Out(quad[e]);
    });
  }

  DSTL_SHARED Index weight_columns() const {
    return weighting == BY_DOMAIN  ? domain_columns(pairs)
           : weighting == BY_GROUP ? 1
                                   : batch.columns;
  }

  // W[i, column], unless that column does not count.
  DSTL_DEVICE T weight(Index i, int column) const {
    if (batch.labels) return classes.weights[i * batch.columns + column];
    if (batch.row_weights) return T(batch.row_weights[i * batch.columns + column]);
    return domain_weights[batch.domain_of(i)][column];
  }

  // For BY_GROUP, what multiplies (WWᵀ)_ij. Padding may come as row −1.
  DSTL_DEVICE T group_factor(int i, int j) const {
    const double* const w = batch.row_weights;
    const auto group = [=](int row) { return T(w[greater(row, 0) * kGroupColumns + kGroup]); };
    return dstl::group_factor(group(i), group(j), T(w[kAcrossGroups]));
  }

  DSTL_DEVICE bool counts(int column) const {
    if (!batch.labels) return true;
    ClassTally tally = classes.tally[column];
    // Nothing clears `voter`, so the row that it names must have this class as its likeliest too.
    const unsigned voter = classes.voter[column], last = unsigned(batch.rows[kTarget] - 1);
    tally.predicted = classes.likeliest[lesser(voter, last)] == column;
    return tally.counts(weighting);
  }

 private:
  // Calls visit(the entry's address, whether it begins an aligned quad, the entries left in its
  // row). The gradient may be float32 even if T is not.
  template <class Visit>
  DSTL_DEVICE void with_gradient(int l, int i, int k, Visit visit) const {
    const FeaturePair& layer = batch.layer[l];
    const int width = int(layer.width), n = int(batch.rows[kSource]);
    void* const matrix = i < n ? layer.gradient[kSource] : layer.gradient[kTarget];
    const Index index = Index(i < n ? i : i - n) * width + k;
    const bool is_aligned = width % 4 == 0 && reinterpret_cast<std::uintptr_t>(matrix) % 16 == 0;
    if constexpr (sizeof(T) == 8)
      if (batch.is_float64())
        return visit(static_cast<double*>(matrix) + index, is_aligned, width - k);
    visit(static_cast<float*>(matrix) + index, is_aligned, width - k);
  }
};

// Reads W, for a DifferenceTile. The classes that do not count are 0.
template <class T>
struct WeightRows {
  const Call<T>& call;

  DSTL_DEVICE int row(int i) const { return i; }
  DSTL_DEVICE Quad<Quad<T>> operator()(const Quad<int>& rows, int k) const {
    const int count = int(call.weight_columns());
    const Quad<int> columns =
        of_each(Quad<int>{0, 1, 2, 3}, [&](int e) { return lesser(k + e, count - 1); });
    const auto all_weights = [&] {
      return of_each(
          rows, [&](int i) { return of_each(columns, [&](int c) { return call.weight(i, c); }); });
    };
    // Choosing first lets all chains of loads overlap.
    Quad<Quad<T>> weights;
    Quad<int> counts{1, 1, 1, 1};
    if (call.batch.labels)
      weights = all_weights(),
      counts = of_each(columns, [&](int c) { return int(call.counts(c)); });
    else
      weights = all_weights();
    DSTL_UNROLL
    for (int e = 0; e < 16; ++e)
      if (k + e % 4 >= count || !counts[e % 4]) weights[e / 4][e % 4] = 0;
    return weights;
  }
};

// From the sums so far. One thread calls this.
template <class T>
DSTL_DEVICE void write_loss(const Call<T>& call, const KernelConstants<T>& constants,
                            const Sums& sums) {
  if (!call.batch.loss) return;  // block sums have none
  const double loss = total_loss(constants, sums);
  if (call.batch.is_float64())
    *static_cast<double*>(call.batch.loss) = loss;
  else
    *static_cast<float*>(call.batch.loss) = float(loss);
  if (call.plan.cancelled && !call.plan.is_retry)
    *call.plan.cancelled = constants.has_coral && has_cancelled(call.plan.algorithm, sums);
}

// Every thread of the grid's first `blocks` blocks brings its sums. They are added to the call's,
// and the loss is written.
template <class T>
DSTL_DEVICE void finish_loss(const Call<T>& call, SumsPack own, int blocks) {
  if (!grid_sums(own, call.sums_of_block, &call.counters->ticket, blocks)) return;
  Sums sums = *call.sums;
  sums.add({own[0], own[1], own[2]});
  write_loss(call, *call.constants, *call.sums = sums);
}

}  // namespace dstl::cuda
