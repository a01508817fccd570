// The gradients of the layer's parameters, once backward has left those of the gates.
//
// Read with its own pitch but as wide as all taps, a signal is its own unfolded matrix. The
// gradient of a filter is then that matrix, transposed, times the gates' gradient, summed over all
// frames. A block takes a tile of it and a share of the frames, and a last launch adds up the
// shares.
#pragma once

#include "cuda/convlstm/recurrence.cuh"

namespace dstl::cuda {

struct FilterGradients {
  int tiles[kSources];  // down each filter's taps and channels
  int across, shares;
  float* parts;  // [share][tile][tile across][edge][edge]

  DSTL_SHARED int all_tiles() const { return tiles[kFromInput] + tiles[kFromHidden]; }
  template <int Edge>
  DSTL_DEVICE PlainTile<float> part(int share, int tile, int tile_across) const {
    return {parts + ((Index(share) * all_tiles() + tile) * across + tile_across) * Edge * Edge,
            Edge};
  }
};

// The grid's axes are the tiles down, those across, and the shares.
template <class F, int Edge>
__global__ void __launch_bounds__(kThreads, TileProduct<F, Edge>::kResidentBlocks)
    multiply_frames(const __grid_constant__ LayerPlan<F> plan, const FilterGradients out) {
  ptx::follow_previous_launch();
  using Product = TileProduct<F, Edge, true>;
  using Slab = typename Product::template SlabOf<true>;
  constexpr int kDepth = Product::kDepth;
  auto& stages = ptx::shared_memory<typename Product::template Stages<true>>();
  const int source = int(blockIdx.x) < out.tiles[kFromInput] ? kFromInput : kFromHidden;
  const int top = (blockIdx.x - (source == kFromInput ? 0 : out.tiles[kFromInput])) * Edge;
  const Signals<F>& signals = plan.signals[source];
  const Signals<F>& gradients = plan.gates_gradients;
  const int unfolded = plan.convolution[source].folded_taps * signals.columns;
  const int of_sample = plan.signals_of_sample(source),
            slabs = (gradients.rows + kDepth - 1) / kDepth;
  const Index count = plan.args.batch * of_sample, begin = count * blockIdx.z / out.shares;
  const int frames = int(count * (blockIdx.z + 1) / out.shares - begin);

  // The copies run a slab ahead of the products, and each has its own place among the frames.
  struct Cursor {
    int signal, step, frame, row;
  };
  const int first_step = plan.first_step(source);
  const auto advance = [&](Cursor& at) {
    if ((at.row += kDepth) < gradients.rows) return;
    const bool ends_sample = ++at.step == of_sample;
    at = {at.signal + 1, ends_sample ? 0 : at.step, at.frame + 1 + ends_sample * first_step, 0};
  };
  const int sample = int(begin) / greater(of_sample, 1), step = int(begin) - sample * of_sample;
  Cursor fetched{int(begin), step, sample * plan.steps + step + first_step, 0}, used = fetched;
  const auto units_at = [&](const Cursor& at) {
    return Pack<float, 2>{signals.units[at.signal], gradients.units[at.frame]};
  };
  Pack<float, 2> units = frames > 0 ? units_at(used) : Pack<float, 2>{};

  const auto fetch = [&](int, int stage) {
    const auto fetch_side = [&](auto side, const Matrix<F>& matrix, int columns) {
      const char* const own = matrix.row(Slab::own_row()) + Slab::own_offset();
      // The rows of the unfolded matrix overlap.
      stages.slab[stage][side].template fetch<side == kLeft>(
          [&](int i) { return own + i * matrix.pitch; }, Slab::own_offset() < columns * F::kBytes);
    };
    fetch_side(std::integral_constant<Side, kLeft>{},
               signals[fetched.signal].from(fetched.row, top), unfolded - top);
    fetch_side(std::integral_constant<Side, kRight>{},
               gradients[fetched.frame].from(fetched.row, blockIdx.y * Edge),
               gradients.columns - blockIdx.y * Edge);
    advance(fetched);
  };
  Fragment<float> total[Product::kFragments] = {};
  pipeline(frames * slabs, fetch, [&](int slab, int stage) {
    const auto left = [&](int across, int depth) {
      return F::template load<kLeft, true>(stages.slab[stage][kLeft].matrix().from(depth, across));
    };
    const float unit = units[0] * units[1];
    const int depth = gradients.rows - used.row;
    advance(used);
    if (slab + 1 < frames * slabs) units = units_at(used);
    if (top + Product::row(0) < unfolded)
      Product::template add_slab<true>(total, left, stages.slab[stage][kRight].matrix(), depth,
                                       gradients.columns - blockIdx.y * Edge, unit);
  });
  DSTL_UNROLL
  for (int f = 0; f < Product::kFragments; ++f)
    if (top + Product::row(f) < unfolded &&
        int(blockIdx.y) * Edge + Product::column(f) < gradients.columns)
      out.part<Edge>(blockIdx.z, blockIdx.x, blockIdx.y)
          .store(Product::row(f), Product::column(f), total[f]);
}

// The first blocks give a warp to each weight of the attention and to each bias. In the others, a
// thread owns a weight of a filter.
template <class F, int Edge>
__global__ void __launch_bounds__(kThreads)
    finish_layer(const __grid_constant__ LayerPlan<F> plan, const FilterGradients filters,
                 const BlockGradients of_blocks, int blocks) {
  ptx::follow_previous_launch();
  const ConvLstmTensors& gradient = plan.args.gradient;
  const int attention = plan.attention_weights();
  const int first_blocks = (attention + plan.gates() + kWarps - 1) / kWarps;
  if (int(blockIdx.x) < first_blocks) {
    const int w = blockIdx.x * kWarps + warp(), gate = w - attention;
    if (gate >= plan.gates()) return;
    const double sum = gate < 0 ? sum_in_warp(of_blocks.attention + w * blocks, blocks)
                                : sum_in_warp(of_blocks.bias + gate * blocks, blocks);
    if (lane() == 0 && gate < 0) static_cast<float*>(gradient.attention)[w] = float(sum);
    if (lane() == 0 && gate >= 0) write(gradient.bias, plan.args.dtype, gate, float(sum));
    return;
  }
  const Index item = Index(blockIdx.x - first_blocks) * kThreads + threadIdx.x;
  const int row = int(item / plan.gates()), gate = int(item % plan.gates());
  const int source = row < filters.tiles[kFromInput] * Edge ? kFromInput : kFromHidden;
  const Convolution& convolution = plan.convolution[source];
  const int own_row = row - (source == kFromInput ? 0 : filters.tiles[kFromInput] * Edge);
  const int at =
      convolution.in_weights(own_row / convolution.columns(), own_row % convolution.columns());
  if (at < 0) return;
  float sum = 0;
  each_loaded<8>(
      0, filters.shares, 1,
      [&](int share) {
        return filters.part<Edge>(share, row / Edge, gate / Edge).at(row % Edge, gate % Edge);
      },
      [&](int, float part) { sum += part; });
  write(source == kFromInput ? gradient.weight_ih : gradient.weight_hh, plan.args.dtype,
        Index(gate) * convolution.inputs * convolution.taps + at, sum);
}

template <class F, int Edge>
class WeightGradients {
 public:
  WeightGradients(const LayerPlan<F>& plan, const Stream& stream, Arena& arena) : filters_{} {
    // Writing and adding up a share takes about as long as multiplying so many positions.
    constexpr Index kLeastSharePositions = 256;
    for (const Source source : {kFromInput, kFromHidden}) {
      const Convolution& convolution = plan.convolution[source];
      filters_.tiles[source] = int(ceil_div(convolution.folded_taps * convolution.columns(), Edge));
    }
    filters_.across = int(ceil_div(plan.gates(), Edge));
    const Index tiles = filters_.all_tiles() * filters_.across,
                frames = plan.args.batch * plan.steps;
    const Index most = lesser(frames, frames * plan.gates_gradients.rows / kLeastSharePositions);
    filters_.shares = int(greater<Index>(1, lesser(2 * stream.multiprocessors / tiles, most)));
    filters_.parts = arena.take<float>(filters_.shares * tiles * Edge * Edge);
  }

  void launch(const LayerPlan<F>& plan, const BlockGradients& of_blocks, int blocks,
              const Stream& stream) const {
    stream.launch_with<typename TileProduct<F, Edge, true>::template Stages<true>>(
        multiply_frames<F, Edge>, dim3(filters_.all_tiles(), filters_.across, filters_.shares),
        plan, filters_);
    const Index sums = plan.attention_weights() + plan.gates();
    const Index weights = Index(filters_.all_tiles()) * Edge * plan.gates();
    stream.launch(finish_layer<F, Edge>,
                  unsigned(ceil_div(sums, kWarps) + ceil_div(weights, kThreads)), kThreads, plan,
                  filters_, of_blocks, blocks);
  }

 private:
  FilterGradients filters_;
};

}  // namespace dstl::cuda
