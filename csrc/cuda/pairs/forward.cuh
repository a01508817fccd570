// The first kernel of a panel. A block owns a tile of pairs, and writes a value for each.
//
// It multiplies the whole tile, parks the products in shared memory, and hands them to a reduction
// one fragment at a time. That loop is not unrolled, so that it fits the instruction cache with
// every family of kernels in it. What the reduction leaves becomes an operand for the next kernel.
// Where tiles are few and features many, the first layer's product is split along its depth.
#pragma once

#include "cuda/pairs/epilogue.cuh"
#include "cuda/pairs/panel.cuh"

namespace dstl::cuda {

// What a block of pair_forward works on.
template <class F, int Edge>
struct Tile {
  using T = typename F::Scalar;

  const Call<T>& call;
  const KernelConstants<T>& constants;
  const Packed<F>& packed;
  const Panel<F, Edge>& panel;
  int number, row, column;
  PlainTile<T> parked;

  // A tile on the diagonal holds both (i, j) and (j, i). Any other stands for its mirror image too.
  DSTL_DEVICE bool is_mirrored() const { return row != column; }

  // Leaves the pairs of these bits to close.cuh. `i` and `j` are their fragment's corner.
  DSTL_DEVICE void mark_close(unsigned close, int i, int j, bool both_ways) const {
    atomicExch(&call.counters->close_panel, panel.number);
    DSTL_NO_UNROLL
    for (; close != 0; close &= close - 1) {
      const int e = __ffs(close) - 1;
      panel.mark_close(i + row_of(e), j + column_of(e));
      if (both_ways) panel.mark_close(j + column_of(e), i + row_of(e));
    }
  }

  // The whole block turns layer l's values into an operand. Slopes have no bound that is known in
  // advance, so the tile's largest sets the unit. Returns this thread's part of
  // Σ value² · (‖r_i‖² + ‖r_j‖²), if the format needs that judged.
  DSTL_DEVICE double write(int l, const PlainTile<T>& values) const {
    using Quads = TileQuads<Edge>;
    Quad<T> own[Quads::kPerThread];
    T largest = 0;
    DSTL_UNROLL
    for (int q = 0; q < Quads::kPerThread; ++q) {
      own[q] = values.quad(Quads::row(q), Quads::column());
      for (const T value : own[q].item) largest = std::fmax(largest, std::fabs(value));
    }
    // The barriers in here also let the operand overwrite values that wait in the panel.
    const auto [scale, unit] = operand_scale<F>(block_reduce(largest, Max{}));
    if (threadIdx.x == 0) panel.units[l][number] = unit;

    const Matrix<F> operand = panel.operand(l, number);
    const T* const norms = packed.layer[l].error_norms;
    T terms = 0;
    DSTL_UNROLL
    for (int q = 0; q < Quads::kPerThread; ++q) {
      const Quad<T> scaled = own[q] * Quad<T>{scale, scale, scale, scale};
      F::store_quad(operand, Quads::row(q), Quads::column(), scaled);
      if constexpr (!F::kHasFullPrecision) own[q] = scaled;
    }
    if constexpr (!F::kHasFullPrecision) {
      const Quad<T> of_columns = *reinterpret_cast<const Quad<T>*>(norms + column + Quads::column());
      DSTL_UNROLL
      for (int q = 0; q < Quads::kPerThread; ++q) {
        const T of_row = norms[row + Quads::row(q)];
        DSTL_UNROLL
        for (int i = 0; i < 4; ++i) terms += own[q][i] * own[q][i] * (of_row + of_columns[i]);
      }
    }
    return F::kHasFullPrecision ? 0 : double(terms) * unit * unit;
  }
};

// Where the blocks of pair_forward leave their sums.
struct TileSums {
  SumsPack* of_loss;  // [tile]
  Pack<double, 1>* terms;  // [layer][tile], for needs_full_products
};

// The reduction of a loss: it sums the pairs, and leaves their slopes. JMMD's earlier layers wait in
// the panel as distances, so the registers hold one layer however many there are.
template <class F, int Edge>
struct LossReduction {
  using T = typename F::Scalar;
  using Output = TileSums;

  T mmd = 0;
  CoralSums<T> coral{};

  // `i` and `j` are the corner of fragment f within the tile.
  DSTL_DEVICE void add(const Tile<F, Edge>& tile, const Epilogue<F>& epilogue, int l, int f, int i, int j) {
    const KernelConstants<T>& constants = tile.constants;
    const int column = tile.column + j;
    if (!constants.has_mmd) return add_coral(tile, epilogue, i, j);

    // A pair that is close in one layer is redone in all.
    __shared__ std::uint8_t was_close[TileProduct<F, Edge>::kFragments][kThreads];
    Pairs<T> pairs = epilogue.distances(column, tile.parked.load(i, j));
    if (l > 0) pairs.close |= was_close[f][threadIdx.x];
    if (l < constants.layers - 1) {
      was_close[f][threadIdx.x] = pairs.close;
      return tile.panel.waiting(l, tile.number).store(i, j, pairs.value);
    }

    Fragment<T> weight = epilogue.weights(column);
    if (tile.call.pairs == DISTINCT_PAIRS && epilogue.row() == column)
      each_entry([&](int e, int r, int c) { weight[e] = r == c ? 0 : weight[e]; });
    if (pairs.close) {
      each_entry([&](int e, int, int) { weight[e] = pairs.close >> e & 1 ? 0 : weight[e]; });
      tile.mark_close(pairs.close, epilogue.row(), column, tile.is_mirrored());
    }
    __syncwarp();

    const auto load = [&](int layer) {
      return layer == l ? pairs.value : tile.panel.waiting(layer, tile.number).load(i, j);
    };
    const auto store = [&](int layer, const Fragment<T>& slopes) {
      // Rows that coincide keep the slope 0. It would add nothing to their gradient but rounding, and
      // could dwarf the tile's other slopes.
      const T coincident = constants.layer[layer].is_radial ? 0 : NAN;  // which nothing equals
      Fragment<T> values = load(layer);
      each_entry([&](int e, int, int) { values[e] = values[e] == coincident ? 0 : slopes[e]; });
      if (layer == l)
        pairs.value = values;
      else
        tile.panel.waiting(layer, tile.number).store(i, j, values);
    };
    mmd += constants.layers == 1
        ? mmd_term<ThreadMath<T>, 1>(constants, weight, [&](int) { return load(l); }, [&](int, const Fragment<T>& slopes) { store(l, slopes); })
        : mmd_term<ThreadMath<T>>(constants, weight, load, store);
    tile.parked.store(i, j, pairs.value);
  }

  DSTL_DEVICE void finish(const Tile<F, Edge>& tile, const TileSums& sums) const {
    const T copies = tile.is_mirrored() ? 2 : 1;
    SumsPack own{copies * mmd, copies * coral.sum, copies * coral.magnitude};
    block_sums(own);  // after whose barriers all slopes are in place
    if (threadIdx.x == 0) sums.of_loss[tile.number] = own;

    const int layers = tile.call.batch.wants_gradient() ? tile.constants.layers : 0;
    DSTL_NO_UNROLL
    for (int l = 0; l < layers; ++l) {
      Pack<double, 1> terms{tile.write(l, l == layers - 1 ? tile.parked : tile.panel.waiting(l, tile.number))};
      if constexpr (!F::kHasFullPrecision) {
        block_sums(terms);
        if (threadIdx.x == 0) sums.terms[l * gridDim.x + tile.number] = {terms[0] * copies / 2};
      }
    }
  }

 private:
  DSTL_DEVICE void add_coral(const Tile<F, Edge>& tile, const Epilogue<F>& epilogue, int i, int j) {
    const Fragment<T> weight = epilogue.weights(tile.column + j);
    Fragment<T> values = tile.parked.load(i, j);
    each_entry([&](int e, int, int) {
      values[e] = coral_pair(tile.constants, values[e] * epilogue.product_unit(), weight[e], coral);
    });
    tile.parked.store(i, j, values);
  }
};

template <class F, int Edge>
union ForwardMemory {
  typename TileProduct<F, Edge>::template Stages<false> stages;
  ParkedTile<typename F::Scalar, Edge> parked;
};

// The grid's axes are the tiles and the splits of the depth.
template <class F, int Edge, class Reduction, class T>
__global__ void __launch_bounds__(kThreads, TileProduct<F, Edge>::kResidentBlocks)
    pair_forward(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                 const __grid_constant__ Panel<F, Edge> panel, const SplitK<T> split, const typename Reduction::Output output) {
  using Product = TileProduct<F, Edge>;
  if (call.is_idle()) return;
  auto& memory = ptx::shared_memory<ForwardMemory<F, Edge>>();
  // They arrive with the first slab.
  __shared__ KernelConstants<T> constants;
  copy_constants(constants, *call.constants, call.components, [](auto* to, auto* from) { ptx::copy_async(to, from, true); });
  const Pack<int, 2> corner = panel.corner_of(blockIdx.x);
  const Tile<F, Edge> tile{call, constants, packed, panel, int(blockIdx.x), corner[0], corner[1], memory.parked.view()};

  DSTL_NO_UNROLL
  for (int l = 0;; ++l) {
    const Matrix<F>& residuals = packed.layer[l].residuals;
    Span depth{0, residuals.columns};
    if (l == 0) depth = depth.part(blockIdx.y, split.count, Product::kDepth);
    Fragment<T> products[Product::kFragments] = {};
    Product::add(products, memory.stages, residuals.from(tile.row, depth.begin), residuals.from(tile.column, depth.begin), depth.size());
    if (l == 0 && !split.gather(tile.number, blockIdx.y, products)) return;
    Product::park(products, tile.parked);

    Reduction reduction;
    DSTL_NO_UNROLL
    for (int first = 0; first < Product::kFragments; first += Product::kAcross) {
      const Epilogue<F> epilogue(packed, constants, l, tile.row + Product::row(first));
      DSTL_NO_UNROLL
      for (int f = first; f < first + Product::kAcross; ++f)
        reduction.add(tile, epilogue, l, f, Product::row(first), Product::column(f));
    }
    if (l == call.batch.layers - 1) return reduction.finish(tile, output);
  }
}

template <class Reduction, class F, int Edge, class T>
void launch_forward(const Call<T>& call, const Packed<F>& packed, const Panels<F, Edge>& panels,
                    const Panel<F, Edge>& panel, const typename Reduction::Output& output, const Stream& stream) {
  const int kLeastSplitDepth = knob("FDEPTH", 256);  // below which adding up the parts takes longer than they save
  const SplitK<T> split = panels.split(panel.tile_count(), call.batch.layer[0].width / kLeastSplitDepth);
  stream.launch_with<ForwardMemory<F, Edge>>(pair_forward<F, Edge, Reduction, T>,
      dim3(panel.tile_count(), split.count), call, packed, panel, split, output);
}

}  // namespace dstl::cuda
