// The sum over all pairs of a large batch, with its gradient, by matrix products.
//
// One layer of narrow rows takes the fused pass. Otherwise the upper triangle of the slopes G is
// visited one bounded panel at a time: pair_forward writes it, and pair_gradient multiplies it into
// the gradient. Memory is O(Nd) plus the panel.
#pragma once

#include <optional>

#include "cuda/pairs/forward.cuh"
#include "cuda/pairs/fused.cuh"
#include "cuda/pairs/gradient/finish.cuh"
#include "cuda/pairs/gradient/panel.cuh"

namespace dstl::cuda {

template <class F>
class TileSum {
 public:
  using T = typename F::Scalar;

  TileSum(Call<T>& call, const Problem& problem, const Stream& stream, Arena& arena)
      : packed_(call, true, problem.kernels > 0, arena),
        finishing_blocks_(stream.resident_blocks(packed_.rows / kWarps)),
        measures_(arena.take<double>(finishing_blocks_ * kMeasures)) {
    const Batch& batch = call.batch;
    if (F::kUsesTensorCores && batch.layers == 1 && batch.layer[0].width <= kStripColumns<F>) {
      // Each launch takes a span of partners, which bounds the length of the sums in registers.
      edge_ = panel_edge(packed_.rows, 1, call.plan.ranks, stream);
      splits_ = count_splits(batch, row_blocks(), stream.multiprocessors);
      call.sums_of_block = arena.take<double>(row_blocks() * splits_ * kSums);
    } else {
      panels_.emplace(call, packed_.rows, stream, arena);
      edge_ = panels_->edge();
      const int row_blocks =
          lesser(packed_.rows + kStripBlockRows - 1, 2 * edge_) / kStripBlockRows;
      splits_ = count_splits(batch, Index(row_blocks) * strips(0),
                             stream.multiprocessors * kResidentBlocks<F>);
      call.sums_of_block = arena.take<double>(panels_->most_tiles() * kSums);
    }
    for (int l = 0; batch.wants_gradient() && l < batch.layers; ++l) {
      auto& layer = packed_.layer[l];
      layer.gradient = GradientSums<T>::take(arena, splits_, packed_.rows, layer.residuals.columns);
    }
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    packed_.launch(call, stream);
    panels_ ? launch_panels(call, stream) : launch_fused(call, stream);
    // 16-bit products are judged even without a gradient.
    if (F::kHasFullPrecision && !call.batch.wants_gradient()) return;
    for (int l = 0; l < call.batch.layers; ++l)
      stream.launch(finish_gradient<F, T>, finishing_blocks_, kThreads, call, packed_, l,
                    measures_);
  }

 private:
  int row_blocks() const { return int(ceil_div(packed_.rows, kStripBlockRows)); }
  int strips(int l) const {
    return int(ceil_div(packed_.layer[l].residuals.columns, kStripColumns<F>));
  }

  // Between how many blocks a row's partners are split, so that `blocks` become up to `slots`.
  int count_splits(const Batch& batch, Index blocks, Index slots) const {
    constexpr Index kMinPartners = 2 * kPatchColumns, kMostBytes = 128 << 20;
    Index bytes = 0;
    for (int l = 0; l < batch.layers; ++l)
      bytes += GradientSums<T>::bytes_per_split(packed_.rows, packed_.layer[l].residuals.columns);
    const Index partners = lesser(edge_, packed_.rows);
    return SplitK<T>::count_for(blocks, slots, lesser(partners / kMinPartners, kMostBytes / bytes));
  }

  void launch_fused(const Call<T>& call, const Stream& stream) const {
    if constexpr (F::kUsesTensorCores) {
      const Index width = call.batch.layer[0].width;
      const auto kernel = width <= 32   ? pair_fused<F, 2, T>
                          : width <= 64 ? pair_fused<F, 4, T>
                                        : pair_fused<F, 8, T>;
      for (int begin = 0; begin < packed_.rows; begin += edge_)
        if (call.plan.covers(begin / edge_))
          stream.launch_with<GradientMemory<F>>(kernel, dim3(row_blocks(), splits_), call, packed_,
                                                Span{begin, lesser(begin + edge_, packed_.rows)});
    }
  }

  void launch_panels(const Call<T>& call, const Stream& stream) const {
    panels_->template launch<LossReduction<F>>(call, packed_, stream, [&](const Panel<F>& panel) {
      const int row_blocks = panel.rows.parts(kStripBlockRows) +
                             (panel.is_on_diagonal() ? 0 : panel.columns.parts(kStripBlockRows));
      for (int l = 0; call.batch.wants_gradient() && l < call.batch.layers; ++l)
        stream.launch_with<GradientMemory<F>>(
            pair_gradient<F, T>, dim3(strips(l), row_blocks, splits_), call, packed_, panel, l);
    });
  }

  Packed<F> packed_;
  int finishing_blocks_;
  double* measures_;
  std::optional<Panels<F>> panels_;  // none for the fused pass
  int edge_, splits_;
};

}  // namespace dstl::cuda
