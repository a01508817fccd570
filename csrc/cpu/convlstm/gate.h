// The gate step on one sample, which stays in cache from the pooling to the update.
//
// The attention looks at neighbouring positions, so a pass is cut into phases, each of which
// finishes before the next begins. Backward recomputes the masks and the activations.
#pragma once

#include "cpu/convlstm/attention.h"
#include "cpu/convlstm/prefetch.h"

namespace dstl::DSTL_ISA {

template <class T>
class GateStep {
 public:
  // `team` shares out the positions of the sample.
  GateStep(Index channels, Index length, Index taps, const T* weight, ThreadTeam team,
           Scratch& scratch)
      : channels_(channels),
        length_(length),
        weights_(kGates * kPools * taps),
        team_(team),
        attention_(channels, length, taps, weight, scratch),
        weight_gradient_(scratch.zeros<double>(team.threads * weights_)) {}

  // `next_cell` may be `cell`.
  void forward(const T* gates, const T* cell, T* hidden, T* next_cell,
               const Prefetcher<T>& ahead = {}) const {
    phase([&](Span span, int) { attention_.template pool<false>(gates, span); });
    phase([&](Span span, int) {
      find_masks(span);
      each_cell(gates, cell, span, ahead, [=](const auto& update, Index, Index at, auto count) {
        update.next.write(next_cell + at, count);
        update.hidden().write(hidden + at, count);
      });
    });
  }

  // `next_cell_gradient` may be `cell_gradient`, or null.
  void backward(const T* gates, const T* cell, const T* hidden_gradient,
                const T* next_cell_gradient, T* gates_gradient, T* cell_gradient,
                const Prefetcher<T>& ahead = {}) const {
    phase([&](Span span, int) { attention_.template pool<true>(gates, span); });
    phase([&](Span span, int thread) {
      find_masks(span);
      attention_.clear_gradient({span.begin, span.end + (is_flat(span) ? kWrap : 0)});
      each_cell(
          gates, cell, span, ahead, [=, *this](const auto& update, Index l, Index at, auto count) {
            using V = decltype(update.next);
            V carried = next_cell_gradient ? V::read(next_cell_gradient + at, count) : 0;
            const auto masked = update.backward(V::read(hidden_gradient + at, count), carried);
            carried.write(cell_gradient + at, count);
            DSTL_UNROLL
            for (int gate = 0; gate < kGates; ++gate, at += channels_ * length_) {
              T* sum = attention_.mask_gradient(gate) + l;
              (V::read(sum) + masked[gate] * V::read(gates + at, count)).write(sum);
              (masked[gate] * V::read(attention_.mask(gate) + l)).write(gates_gradient + at, count);
            }
          });
      if (is_flat(span)) attention_.fold_gradient();
      attention_.finish_gradient(span, weight_gradient_ + thread * weights_);
    });
    phase([&](Span span, int) { attention_.add_pooled_gradient(gates_gradient, span); });
  }

  // One entry of the weight's gradient, summed over every backward pass so far.
  double weight_gradient(Index entry) const {
    double sum = 0;
    for (int thread = 0; thread < team_.threads; ++thread)
      sum += weight_gradient_[thread * weights_ + entry];
    return sum;
  }

  // What one cell costs, in the operations of a matrix product.
  static constexpr double kCellOperations = 300;

 private:
  static constexpr Index kWrap = Attention<T>::kWrap;
  static constexpr int kBundle = kWrap / kLanes<T>;
  static constexpr Index kSpanVectors = 2048 / kVectorBytes;  // so that the masks stay in L1

  template <class Task>
  void phase(Task task) const {
    team_.each_run(ceil_div(length_, kLanes<T>), kSpanVectors, [&](Span vectors, int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      task(Span{vectors.begin * kLanes<T>, lesser(length_, vectors.end * kLanes<T>)}, thread);
    });
  }

  // Whether to take all rows as one long row. Otherwise each would end in single, partly empty
  // vectors, which for short rows are most of the time.
  bool is_flat(Span span) const {
    return span.size() == length_ && length_ % kWrap != 0 && channels_ * length_ >= 4 * kWrap &&
           channels_ > 2;
  }
  void find_masks(Span span) const {
    attention_.convolve(span);
    if (is_flat(span)) attention_.repeat_masks();
  }

  // visit(update, position, index in a plane of channels, how many cells)
  template <class Visit>
  DSTL_SHARED void each_cell(const T* gates, const T* cell, Span span, const Prefetcher<T>& ahead,
                             Visit visit) const {
    const Attention<T> attention = attention_;
    const Index length = length_, plane = channels_ * length;
    const bool flat = is_flat(span);
    const Index advance = kWrap % length, advance_one = kLanes<T> % length;
    for (Index row = 0, l = span.begin; row < (flat ? 1 : plane); row += length, l = span.begin)
      each_bundle<T, kBundle>(
          flat ? Span{0, plane} : Span{row + span.begin, row + span.end},
          [&](auto kind, Index at, auto count) {
            using V = decltype(kind);
            ahead.fetch(at, lesser<Index>(count, V::kSize));
            Pack<V, kGates> masked;
            DSTL_UNROLL
            for (int gate = 0; gate < kGates; ++gate)
              masked[gate] =
                  V::read(gates + gate * plane + at, count) * V::read(attention.mask(gate) + l);
            const CellUpdate<SimdMath<T>, V> update(masked, V::read(cell + at, count));
            visit(update, l, at, count);
            l += V::kSize == kWrap ? advance : advance_one;
            if (l >= length) l -= length;
          });
  }

  Index channels_, length_, weights_;
  ThreadTeam team_;
  Attention<T> attention_;
  double* weight_gradient_;
};

}  // namespace dstl::DSTL_ISA
