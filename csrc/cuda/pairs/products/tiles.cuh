// The sum over pairs of rows of any width, whose slopes G go through memory.
//
// The upper triangle of G is visited one bounded panel at a time. pair_forward writes it, and
// pair_gradient multiplies it into the gradient.
#pragma once

#include "cuda/pairs/forward.cuh"
#include "cuda/pairs/gradient/panel.cuh"

namespace dstl::cuda {

// Large tiles take over once there are two for each multiprocessor, or one with 16-bit products,
// which wait longer for their loads. Wide rows count several times, since their depth can be split
// and their gradient has more strips.
template <class F>
bool suits_large_tiles(const Batch& batch, const Stream& stream) {
  const Index across = ceil_div(batch.total_rows(), kLargeTile), tiles = across * (across + 1) / 2;
  const Index copies = greater<Index>(1, lesser<Index>(batch.layer[0].width / 256, 4));
  return tiles * copies >= (F::kHasFullPrecision ? 2 : 1) * stream.multiprocessors;
}

// The regions of a pass, for ProductSum.
template <class F, int Edge>
class TiledRegions : public Panels<F, Edge> {
  using T = typename F::Scalar;

 public:
  using Format = F;

  static RowLayout layout() { return {Edge}; }

  TiledRegions(const Call<T>& call, Packed<F>& packed, const Stream& stream, Arena& arena)
      : Panels<F, Edge>(call, packed, stream, arena),
        sums_(RegionSums::take(this->most_tiles(), call.batch.layers, arena)) {}

  RegionSums launch(const Call<T>& call, const Packed<F>& packed, const Panel<F, Edge>& panel,
                    int written, const Stream& stream) const {
    const RegionSums sums = launch_loss(call, packed, panel, stream);
    if (call.batch.wants_gradient()) launch_gradient(call, packed, panel, 0, written, stream);
    return sums;
  }

 protected:
  RegionSums launch_loss(const Call<T>& call, const Packed<F>& packed, const Panel<F, Edge>& panel,
                         const Stream& stream) const {
    RegionSums sums = sums_;
    sums.blocks = panel.tile_count();
    launch_forward<LossReduction<F, Edge>>(call, packed, *this, panel, sums, stream);
    return sums;
  }

  void launch_gradient(const Call<T>& call, const Packed<F>& packed, const Panel<F, Edge>& panel,
                       int first_layer, int written, const Stream& stream) const {
    constexpr int kLeastSplitPartners = 256;
    int strips = 0;
    for (int l = first_layer; l < call.batch.layers; ++l)
      strips += strips_of<Edge>(call.batch.layer[l]);
    const int blocks = panel.owners() / Edge;
    const SplitK<T> split =
        this->split(Index(strips) * blocks, panel.columns.size() / kLeastSplitPartners,
                    TileProduct<F, Edge>::kResidentBlocks);
    using Product = PanelProduct<F, Edge>;
    stream.launch_with<typename Product::Memory, typename Product::template MemoryOf<1>>(
        pair_gradient<F, Edge, T>, dim3(strips, blocks, split.count), call, packed, panel, split,
        first_layer, written);
  }

 private:
  RegionSums sums_;
};

}  // namespace dstl::cuda
