// The sum over all pairs of a large batch, with its gradient, by matrix products.
//
// The upper triangle of the slopes G is visited one bounded panel at a time. pair_forward writes
// it, pair_gradient multiplies it into the gradient, and finish_panel adds the close pairs and sums
// the loss. Memory is O(Nd) plus the panel.
#pragma once

#include "cuda/pairs/differences/close.cuh"
#include "cuda/pairs/forward.cuh"
#include "cuda/pairs/gradient/live_bandwidth.cuh"
#include "cuda/pairs/gradient/panel.cuh"
#include "cuda/pairs/gradient/verdict.cuh"

namespace dstl::cuda {

// `terms` gets each layer's sum of TileSums::terms, over this panel and the earlier ones. Without
// close pairs, one block has all the work.
template <class F, int Edge, class T>
__global__ void __launch_bounds__(kCloseThreads, 4)
    finish_panel(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                 const __grid_constant__ Panel<F, Edge> panel, const TileSums of_tiles,
                 double* terms, bool is_first) {
  if (call.is_idle()) return;
  const int tiles = blockIdx.x == 0 ? panel.tile_count() : 0;
  const bool has_close = has_close_pairs(call, panel), wants_gradient = call.batch.wants_gradient();
  SumsPack sums = share_of_sum(of_tiles.of_loss, tiles, threadIdx.x, kCloseThreads);
  if (!has_close && blockIdx.x > 0) return;

  for (int l = 0; !F::kHasFullPrecision && wants_gradient && tiles > 0 && l < call.batch.layers;
       ++l) {
    Pack<double, 1> own =
        share_of_sum(of_tiles.terms + l * tiles, tiles, threadIdx.x, kCloseThreads);
    block_sums(own);
    if (threadIdx.x == 0) terms[l] = (is_first ? 0 : terms[l]) + own[0];
  }
  if (has_close)
    each_close_run(call, packed, panel, [&](const RowPairs<T>& pairs, auto&, int, int) {
      pairs.find_weights();
      __syncthreads();
      pairs.find_slopes(*call.constants, sums);
      __syncthreads();
      DSTL_NO_UNROLL
      for (int l = 0; wants_gradient && l < call.batch.layers; ++l)
        pairs.write_gradient(*call.constants, l, true);
    });
  finish_loss(call, sums, has_close ? gridDim.x : 1);
}

// Large tiles take over once there are two for each multiprocessor. Wide rows count several times,
// since their depth can be split and their gradient has more strips.
inline bool suits_large_tiles(const Batch& batch, const Stream& stream) {
  const Index across = ceil_div(batch.total_rows(), kLargeTile), tiles = across * (across + 1) / 2;
  const Index copies = greater<Index>(1, lesser<Index>(batch.layer[0].width / 256, 4));
  return tiles * copies >= 2 * stream.multiprocessors;
}

template <class F, int Edge>
class TileSum {
 public:
  using T = typename F::Scalar;

  TileSum(Call<T>& call, const Survey& survey, const Stream& stream, Arena& arena)
      : packed_(call, survey.problem, Edge, true, arena),
        panels_(call, packed_, stream, arena),
        finishing_blocks_(close_blocks(packed_.rows, stream)),
        of_tiles_{arena.take<SumsPack>(panels_.most_tiles()),
                  arena.take<Pack<double, 1>>(call.batch.layers * panels_.most_tiles())},
        terms_(arena.take<double>(call.batch.layers)),
        measuring_blocks_(stream.resident_blocks(
            ceil_div(call.batch.total_rows() * call.batch.layer[0].width, 8 * kThreads))),
        measures_(arena.take<Measures>(measuring_blocks_)),
        radial_(RadialParts::take(call, radial_blocks(call.batch, stream), arena)) {
    call.sums_of_block = arena.take<SumsPack>(finishing_blocks_);
  }

  void launch(const Call<T>& call, const Survey& survey, const Stream& stream) const {
    packed_.launch(call, survey, stream);
    // A rank that skips panels is given gradients of zero.
    int written = call.plan.ranks > 1 ? packed_.rows : 0;
    panels_.each(call.plan, [&](const Panel<F, Edge>& panel) {
      launch_forward<LossReduction<F, Edge>>(call, packed_, panels_, panel, of_tiles_, stream);
      if (call.batch.wants_gradient()) launch_gradient(call, panel, written, stream);
      stream.launch(finish_panel<F, Edge, T>, finishing_blocks_, kCloseThreads, call, packed_,
                    panel, of_tiles_, terms_, written == 0);
      written = greater(written, panel.columns.end);
    });
    launch_live_bandwidths(call, radial_, false, stream);
    // 16-bit products are judged even without a gradient.
    if constexpr (!F::kHasFullPrecision)
      for (int l = 0; call.plan.cancelled && l < call.batch.layers; ++l)
        stream.launch(measure_gradient<T>, measuring_blocks_, kThreads, call, l, terms_,
                      packed_.layer[l].error_norms, measures_);
  }

 private:
  void launch_gradient(const Call<T>& call, const Panel<F, Edge>& panel, int written,
                       const Stream& stream) const {
    constexpr int kLeastSplitPartners = 256;
    int strips = 0;
    for (int l = 0; l < call.batch.layers; ++l) strips += strips_of<Edge>(call.batch.layer[l]);
    const int blocks = panel.owners() / Edge;
    const SplitK<T> split =
        panels_.split(Index(strips) * blocks, panel.columns.size() / kLeastSplitPartners,
                      TileProduct<F, Edge>::kResidentBlocks);
    using Product = PanelProduct<F, Edge>;
    stream.launch_with<typename Product::Memory, typename Product::template MemoryOf<1>>(
        pair_gradient<F, Edge, T>, dim3(strips, blocks, split.count), call, packed_, panel, split,
        written);
  }

  Packed<F> packed_;
  Panels<F, Edge> panels_;
  int finishing_blocks_;
  TileSums of_tiles_;
  double* terms_;
  int measuring_blocks_;
  Measures* measures_;
  RadialParts radial_;
};

}  // namespace dstl::cuda
