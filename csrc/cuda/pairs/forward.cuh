// The first kernel of a panel. A block owns a tile of pairs, and writes a value for each.
//
// It multiplies the whole tile, parks the products in shared memory, and then hands them to a
// reduction one fragment at a time. The epilogue thus has all the registers, and two blocks fit a
// multiprocessor. Where tiles are few and features many, the first layer's product is split along
// its depth.
#pragma once

#include "cuda/pairs/tiling.cuh"

namespace dstl::cuda {

// The reduction of a loss: it sums the pairs, and leaves their slopes in the panel. JMMD's earlier
// layers wait there as distances, so the registers hold one layer however many there are.
template <class F>
struct LossReduction {
  using T = typename F::Scalar;
  ThreadSums<T> sums{};

  DSTL_DEVICE void add(const Epilogue<F>& epilogue, const Panel<F>& panel, int l,
                       const Fragment<T>& products) {
    const KernelConstants<T>& constants = epilogue.constants;
    Pairs<T> pairs = constants.has_mmd ? epilogue.distances(l, products) : Pairs<T>{};
    if (constants.has_mmd && l == constants.layers - 1) {
      const auto load = [&](int layer) {
        return layer == l ? pairs : panel.load(layer, epilogue.row, epilogue.column);
      };
      const auto store = [&](int layer, const Fragment<T>& slopes) {
        Pairs<T> updated = load(layer);
        epilogue.set_slopes(layer, updated.value, slopes);
        if (layer == l)
          pairs = updated;
        else
          panel.store(layer, epilogue.row, epilogue.column, updated);
      };
      sums.mmd += mmd_term<ThreadMath<T>>(
          constants, epilogue.weights(), [&](int layer) { return load(layer).value; }, store);
    }
    if (constants.has_coral) epilogue.add_coral(pairs.value, products, sums.coral);
    if (epilogue.call.batch.wants_gradient() || l < constants.layers - 1)
      panel.store(l, epilogue.row, epilogue.column, pairs);
  }

  // A tile on the diagonal holds both (i, j) and (j, i). Any other stands for its mirror image too.
  DSTL_DEVICE void finish(const Call<T>& call, bool is_on_diagonal, int tile, int tiles) const {
    finish_loss(call, sums.times(is_on_diagonal ? 1 : 2), tile, tiles);
  }
};

template <class F>
union ForwardMemory {
  using Product = TileProduct<F, kTileEdge<F>>;

  typename Product::Stages stages;
  ParkedFragment<typename F::Scalar> parked[2 * Product::kPatches];
};

template <class F, class Reduction, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    pair_forward(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                 const __grid_constant__ Panel<F> panel, const SplitK<T> split) {
  using Memory = ForwardMemory<F>;
  using Product = typename Memory::Product;
  const int row = panel.rows.begin + blockIdx.y * panel.kTile;
  const int column = panel.columns.begin + blockIdx.x * panel.kTile;
  if (call.is_idle() || column < row) return;
  Memory& memory = ptx::shared_memory<Memory>();
  const KernelConstants<T>& constants = share_constants(call);
  const int tile = panel.number_of_tile(blockIdx.y, blockIdx.x);

  DSTL_NO_UNROLL
  for (int l = 0; l < constants.layers; ++l) {
    const Matrix<F>& residuals = packed.layer[l].residuals;
    Span depth{0, residuals.columns};
    if (l == 0) depth = depth.part(blockIdx.z, split.count, Product::kDepth);
    Patch<T> products[Product::kPatches] = {};
    Product::add(products, memory.stages, residuals.from(row, depth.begin),
                 residuals.from(column, depth.begin), depth.size());
    if (l == 0 && !split.gather(tile, blockIdx.z, products)) return;

    __syncthreads();  // all have left the stages
    DSTL_UNROLL
    for (int f = 0; f < 2 * Product::kPatches; ++f)
      memory.parked[f].store(&products[f / 2][f % 2 * 8]);
    Reduction reduction;
    DSTL_NO_UNROLL
    for (int f = 0; f < 2 * Product::kPatches; ++f) {
      const Epilogue<F> epilogue{call, constants, packed, row + Product::row(f / 2),
                                 column + Product::column(f / 2) + f % 2 * kStep};
      if (greater(epilogue.row, epilogue.column) >= packed.rows) continue;
      reduction.add(epilogue, panel, l, memory.parked[f].load());
    }
    if (l == constants.layers - 1)
      return reduction.finish(call, row == column, tile, panel.tiles());
  }
}

// The memory of a pass's panels, and the launches of pair_forward.
template <class F>
class Panels {
  using T = typename F::Scalar;

 public:
  Panels(const Call<T>& call, int rows, const Stream& stream, Arena& arena)
      : panel_{}, rows_(rows), slots_(stream.multiprocessors * kResidentBlocks<F>) {
    panel_.edge = panel_edge(rows, call.batch.layers, 1, stream);
    for (int l = 0; l < call.batch.layers; ++l)
      panel_.values[l] = arena.take<T>(panel_.edge * panel_.edge);
    partials_ = arena.take<Quad<T>>(slots_ * panel_.kTile * panel_.kTile / 4);
  }

  int edge() const { return panel_.edge; }
  int most_tiles() const { return (edge() / panel_.kTile) * (edge() / panel_.kTile); }

  // Fills each panel that the plan covers, and calls use(panel). They come column by column.
  template <class Reduction, class Use>
  void launch(const Call<T>& call, const Packed<F>& packed, const Stream& stream, Use use) const {
    constexpr int kMinSplitDepth = 128;
    const auto span_from = [&](int begin) { return Span{begin, lesser(begin + edge(), rows_)}; };
    Panel<F> panel = panel_;
    Index number = 0;
    for (int column = 0; column < rows_; column += edge())
      for (int row = 0; row <= column; row += edge()) {
        if (!call.plan.covers(number++)) continue;
        panel.rows = span_from(row);
        panel.columns = span_from(column);
        const SplitK<T> split{
            SplitK<T>::count_for(panel.tiles(), slots_, call.batch.layer[0].width / kMinSplitDepth),
            call.tickets, partials_};
        const dim3 grid(panel.columns.parts(panel.kTile), panel.rows.parts(panel.kTile),
                        split.count);
        stream.launch_with<ForwardMemory<F>>(pair_forward<F, Reduction, T>, grid, call, packed,
                                             panel, split);
        use(panel);
      }
  }

 private:
  Panel<F> panel_;
  int rows_;
  int slots_;  // the blocks that fill the GPU
  Quad<T>* partials_;
};

}  // namespace dstl::cuda
