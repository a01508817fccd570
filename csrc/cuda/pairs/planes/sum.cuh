// Batches of a few hundred rows, in two launches after the survey.
//
// Tensor cores would need their rows packed first and their close pairs mended after, and at this
// size each launch costs more than its arithmetic. So one launch writes all distances, and the next
// turns them into the gradient. Both work on the caller's own rows, in blocks that are small enough
// to fill the GPU and that wait for no other.
#pragma once

#include "cuda/pairs/gradient/live_bandwidth.cuh"
#include "cuda/pairs/planes/rows.cuh"

namespace dstl::cuda {

class PlaneSum {
 public:
  using T = float;

  PlaneSum(Call<T>& call, const Survey&, const Stream& stream, Arena& arena)
      : planes_{}, radial_(RadialParts::take(call, radial_blocks(call.batch, stream), arena)) {
    const Batch& batch = call.batch;
    if (batch.total_rows() > MAX_PLANE_ROWS) throw std::length_error("too many rows for planes");
    planes_.edge = int(round_up(batch.total_rows(), Tile::kEdge));
    for (int l = 0; l < batch.layers; ++l) {
      planes_.depth[l] = depth_for(batch.layer[l].width, stream);
      planes_.first[l + 1] =
          planes_.first[l] + int(ceil_div(batch.layer[l].width, planes_.depth[l]));
    }
    planes_.values = arena.take<T>((planes_.first[batch.layers] + 1) * planes_.edge * planes_.edge);
    planes_.units = arena.take<T>(batch.layers);
    losses_ = arena.take<Pack<double, 1>>(planes_.edge / kPlaneOwners);
  }

  void launch(const Call<T>& call, const Survey& survey, const Stream& stream) const {
    const int tiles = Tile::count_for(planes_.edge) * (planes_.first[call.batch.layers] + 1);
    stream.launch(write_planes<T>, 1 + tiles, kThreads, call, survey, planes_);
    if (planes_.edge <= 128)
      launch_sums<128>(call, stream);
    else if (planes_.edge <= 256)
      launch_sums<256>(call, stream);
    else
      launch_sums<MAX_PLANE_ROWS>(call, stream);
    launch_live_bandwidths(call, radial_, false, stream);
  }

 private:
  using Tile = DifferenceTile<T>;

  // The blocks of the same rows all find the same slopes, so they are no more than fill the GPU.
  template <int Partners>
  void launch_sums(const Call<T>& call, const Stream& stream) const {
    const Batch& batch = call.batch;
    const int blocks = int(ceil_div(batch.total_rows(), kPlaneOwners));
    const int most = batch.wants_gradient() ? greater(stream.multiprocessors / blocks, 1) : 1;
    const auto count = [&](Strips strips) {
      int total = 0;
      for (int l = 0; l < batch.layers; ++l) total += strips.count(batch.layer[l]);
      return total;
    };
    // The costs are in the time that a block takes for 128 partners in one band.
    const auto strips_of = [](int choice) { return Strips{1 << (choice - 1)}; };
    const Strips strips = strips_of(cheapest(1 + highest_bit(Strips::kMostBands), [&](int choice) {
      const Strips own = strips_of(choice);
      return ceil_div(count(own), most) * (own.bands * planes_.edge / 128.0 + 1);
    }));
    stream.launch_with<typename PlaneRows<Partners>::Memory>(
        sum_planes<Partners>, dim3(blocks, lesser(count(strips), most)), call, planes_, strips,
        losses_);
  }

  // More planes fill the GPU more evenly, but each block of the next launch must add them up. The
  // costs are in the time that a block takes for a slab.
  int depth_for(Index width, const Stream& stream) const {
    constexpr int kMostPlanes = 16;
    const Index slabs = ceil_div(width, Tile::kDepth), tiles = Tile::count_for(planes_.edge);
    const int planes = cheapest(kMostPlanes, [&](int count) {
      // A block that has a multiprocessor to itself leaves it idle for a third of the time.
      const double waves = greater<double>(ceil_div(tiles * count, stream.multiprocessors), 1.5);
      return waves * (ceil_div(slabs, count) + 1) + count * planes_.edge / 300.0;
    });
    return int(ceil_div(slabs, planes)) * Tile::kDepth;
  }

  Planes planes_;
  Pack<double, 1>* losses_;
  RadialParts radial_;
};

}  // namespace dstl::cuda
