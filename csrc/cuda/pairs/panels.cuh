// The sum over all pairs of a large batch, with its gradient, in 3N²d operations.
//
// The N × N matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a
// time: pair_forward writes the panel's slopes and their mirror image, and pair_gradient multiplies
// them into the gradient. Memory is O(Nd) plus the panel.
#pragma once

#include "cuda/pairs/forward.cuh"
#include "cuda/pairs/gradient.cuh"

namespace dstl::cuda {

template <class T>
class PairSum {
 public:
  PairSum(Call<T>& call, const Problem& problem, const Stream& stream, Arena& arena) : panel_{} {
    const Batch& batch = call.batch;
    const Index rows = batch.total_rows(), width = batch.layer[0].width;
    // A larger panel takes fewer launches, until it outgrows the cache, which the layers share.
    const Index limit = Index(3072 / std::sqrt(batch.layers));
    const Index most = greater<Index>(512, lesser<Index>(24 * stream.multiprocessors, limit));
    const Index even = ceil_div(rows, ceil_div(rows, most));
    // Large tiles halve the reads of shared memory, but only small ones run two at a time, which
    // hides the time between their products.
    tile_ = sizeof(T) == 4 && width >= 256 && even >= most / 2 ? 128 : 64;
    rows_ = round_up(rows, tile_);
    edge_ = round_up(even, tile_);
    slots_ = stream.multiprocessors * resident_tiles<T>(int(tile_ / kSquare));
    partials_ = arena.take<Quad<T>>(kGradientWaves * slots_ * tile_ * kSquare / 4);

    const Index tiles = edge_ / tile_;
    call.sums_of_block = arena.take<Sums>(tiles * tiles);
    for (int l = 0; l < batch.layers; ++l) {
      auto& layer = panel_.layer[l];
      const auto take = [&](Layouts<T>& layouts) {
        layouts.by_row = Matrix<T>::take(arena, batch.layer[l].width, rows_);
        if (batch.wants_gradient())
          layouts.by_feature = Matrix<T>::take(arena, rows_, batch.layer[l].width);
      };
      take(layer.z);
      if (problem.kernels > 0) take(layer.z.given);
      layer.z.norm = arena.take<T>(rows_);
      layer.has_close_pair = arena.take<int>(tiles * tiles);
      layer.slopes[0] = Matrix<T>::take(arena, edge_, edge_);
      if (batch.wants_gradient() && rows_ > edge_)
        layer.slopes[1] = Matrix<T>::take(arena, edge_, edge_);
    }
    Packed<T>& first = panel_.layer[0].z;
    if (problem.kernels > 0) first.weights = Matrix<T>::take(arena, call.weight_columns(), rows_);
    if (problem.coral_weight != 0) first.coral = arena.take<CoralRow<T>>(rows_);
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    for (int l = 0; l < call.batch.layers; ++l)
      launch_pack(call, l, panel_.layer[l].z, rows_, stream);
    if constexpr (sizeof(T) == 4)
      if (tile_ == 128) return launch_panels<2>(call, stream);
    launch_panels<1>(call, stream);
  }

 private:
  // A gradient tile has half the entries of the largest forward tile, so twice as many fit in
  // partials_.
  static constexpr int kGradientWaves = 2;
  static constexpr int kMinSplitDepth = 8 * kSlab;

  template <int Edge>
  void launch_panels(const Call<T>& call, const Stream& stream) const {
    const auto split_for = [&](Index sums, Index slots, Index depth) {
      return SplitK<T>{SplitK<T>::count_for(sums, slots, depth / kMinSplitDepth), call.tickets,
                       partials_};
    };
    Panel<T> panel = panel_;
    for (panel.begin[1] = 0; panel.begin[1] < rows_; panel.begin[1] += edge_)
      for (panel.begin[0] = panel.begin[1]; panel.begin[0] < rows_; panel.begin[0] += edge_) {
        for (int side = 0; side < 2; ++side)
          panel.tiles[side] = int(lesser(edge_, rows_ - panel.begin[side]) / tile_);
        SplitK<T> split = split_for(panel.computed_tiles(), slots_, call.batch.layer[0].width);
        stream.launch(pair_forward<T, Edge>, dim3(panel.tiles[0], panel.tiles[1], split.count),
                      kThreads, call, panel, split);

        const int row_tiles = panel.tiles[0] + (panel.sides() - 1) * panel.tiles[1];
        for (int l = 0; call.batch.wants_gradient() && l < call.batch.layers; ++l) {
          const Index across = ceil_div(call.batch.layer[l].width, kSquare);
          split = split_for(across * row_tiles, kGradientWaves * slots_, panel.tiles[1] * tile_);
          stream.launch(pair_gradient<T, Edge>, dim3(unsigned(across), row_tiles, split.count),
                        kThreads, call, panel, l, split);
        }
      }
  }

  Panel<T> panel_;
  Index tile_, rows_, edge_;
  Index slots_;  // the blocks that fill the GPU
  Quad<T>* partials_;
};

}  // namespace dstl::cuda
