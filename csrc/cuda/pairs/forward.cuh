// The first kernel of a panel. A block owns a tile of pairs, of Edge × Edge squares.
//
// It multiplies the whole tile at once, and then loops over the squares to turn products into
// distances, kernels and slopes. That loop is not unrolled, so that the kernel fits the instruction
// cache. Where tiles are few and features many, the first layer's product is split along its depth.
//
// JMMD leaves the distances of its earlier layers in their panels of slopes, and finishes them with
// the last layer. The registers thus hold one product, however many layers there are.
#pragma once

#include "cuda/pairs/tiling.cuh"

namespace dstl::cuda {

// One square of pairs, whose rows begin at `down` and whose columns begin at `across`.
template <class T, int Edge>
struct PairSquare {
  const Call<T>& call;
  const KernelConstants<T>& constants;
  const Panel<T>& panel;
  Stage<T, Edge, Edge>& stage;
  const Index down, across;

  DSTL_DEVICE Matrix<T> slopes(int l) const {
    return panel.layer[l].slopes[0].from(down - panel.begin[1], across - panel.begin[0]);
  }
  DSTL_DEVICE bool is_diagonal(int row, int column) const {
    return down == across && row == column;
  }

  // Turns products into distances, and returns whether any pair is close.
  DSTL_DEVICE bool find_distances(int l, Square<T>& pairs) const {
    const Packed<T>& z = panel.layer[l].z;
    unsigned close = 0;
    each_entry([&](int i, int row, int column) {
      const T norms = z.norm[down + row] + z.norm[across + column];
      pairs[i] = is_diagonal(row, column) ? 0 : greater<T>(norms - 2 * pairs[i], 0);
      if (!is_diagonal(row, column) && pairs[i] < close_limit(norms, constants.layer[l]))
        close |= 1 << i;
    });
    if (!__syncthreads_or(close)) return false;

    Square<T> exact{};
    sweep<1, 1>(
        stage, z.given.by_row.from(0, down), z.given.by_row.from(0, across),
        call.batch.layer[l].width, [&](int, int i, T a, T b) { exact[i] += (a - b) * (a - b); },
        [](const auto&) {});
    // The other pairs keep the Gram form: a long sum of squares rounds more than one of products.
    each_entry([&](int i, int, int) { pairs[i] = close >> i & 1 ? exact[i] : pairs[i]; });
    return true;
  }

  // Turns the last layer's distances into slopes, and those that wait in the panels too.
  DSTL_DEVICE T mmd_slopes(Square<T>& pairs) const {
    const Matrix<T> w = panel.layer[0].z.weights;
    auto weights =
        multiply<T, 1, 1>(stage, w.from(0, down), w.from(0, across), call.weight_columns());
    each_entry([&](int i, int row, int column) {
      if (call.pairs == DISTINCT_PAIRS && is_diagonal(row, column)) weights.square[0][i] = 0;
    });
    // Only the larger tile has the registers for a thread's 16 pairs at once.
    constexpr int kRun = 8 * Edge;
    T sum = 0;
    DSTL_UNROLL
    for (int first = 0; first < 16; first += kRun) {
      const auto run_of = [&](const Square<T>& square) {
        Pack<T, kRun> run;
        DSTL_UNROLL
        for (int i = 0; i < kRun; ++i) run[i] = square[first + i];
        return run;
      };
      const auto load = [&](int l) {
        return run_of(l == constants.layers - 1 ? pairs : load_square(slopes(l)));
      };
      const auto store = [&](int l, const Pack<T, kRun>& run) {
        each_entry([&](int i, int row, int column) {
          if (i < first || i >= first + kRun) return;
          if (l == constants.layers - 1)
            pairs[i] = run[i - first];
          else
            slopes(l).at(row, column) = run[i - first];
        });
      };
      sum += mmd_term<ThreadMath<T>>(constants, run_of(weights.square[0]), load, store);
    }
    return sum;
  }

  // Leaves CORAL's slopes in the panel, which frees their registers until the MMD's are added.
  DSTL_DEVICE void coral_slopes(Square<T> products, CoralSums<T>& sums) const {
    const CoralRow<T>* const rows = panel.layer[0].z.coral;
    each_entry([&](int i, int row, int column) {
      products[i] =
          coral_term(constants, products[i], rows[down + row], rows[across + column], sums);
    });
    store_square(slopes(0), products);
  }

  DSTL_DEVICE void write_slopes(int l, Square<T> values, bool mirrors) const {
    // z_i − z_i is 0, but the product would leave the rounding error of its large slope.
    each_entry(
        [&](int i, int row, int column) { values[i] = is_diagonal(row, column) ? 0 : values[i]; });
    store_square(slopes(l), values);
    const Matrix<T> mirror = panel.layer[l].slopes[panel.sides() - 1];
    if (mirrors)
      store_transposed(mirror.from(across - panel.begin[0], down - panel.begin[1]), values);
  }

  // From the last layer's distances to the slopes of all layers. Returns the MMD term.
  DSTL_DEVICE T finish(Square<T> pairs, bool mirrors) const {
    const T mmd = constants.has_mmd ? mmd_slopes(pairs) : 0;
    if (constants.has_coral) {
      const Square<T> coral = load_square(slopes(0));
      each_entry(
          [&](int i, int, int) { pairs[i] = (constants.has_mmd ? pairs[i] : 0) + coral[i]; });
    }
    DSTL_NO_UNROLL
    for (int l = 0; call.batch.wants_gradient() && l < constants.layers; ++l)
      write_slopes(l, l == constants.layers - 1 ? pairs : load_square(slopes(l)), mirrors);
    return mmd;
  }
};

template <class T, int Edge>
__global__ void __launch_bounds__(kThreads, resident_tiles<T>(Edge))
    pair_forward(const __grid_constant__ Call<T> call, const __grid_constant__ Panel<T> panel,
                 const SplitK<T> split) {
  const Index across = panel.begin[0] + blockIdx.x * Edge * kSquare;
  const Index down = panel.begin[1] + blockIdx.y * Edge * kSquare;
  if (call.is_idle() || across < down) return;
  __shared__ Stage<T, Edge, Edge> stage;
  const KernelConstants<T>& constants = share_constants(call);
  const int tile = panel.number_of_tile(blockIdx.x, blockIdx.y);
  // A tile on the diagonal holds both (i, j) and (j, i). Any other stands for its mirror image too.
  const bool mirrors = across != down;

  T mmd = 0;
  CoralSums<T> coral{};
  DSTL_NO_UNROLL
  for (int l = 0; l < constants.layers; ++l) {
    const Matrix<T> z = panel.layer[l].z.by_row;
    const Index width = call.batch.layer[l].width;
    const Index depth = l > 0 ? width : round_up(ceil_div(width, split.count), kSlab);
    const Index first = l > 0 ? 0 : blockIdx.z * depth;
    auto products = multiply<T, Edge, Edge>(stage, z.from(first, down), z.from(first, across),
                                            lesser(depth, width - first));
    if (l == 0 && !split.gather(tile, blockIdx.z, products.square)) return;

    bool has_close_pair = false;
    DSTL_NO_UNROLL
    for (int s = 0; s < Edge * Edge; ++s) {
      const PairSquare<T, Edge> square{
          call, constants, panel, stage, down + s / Edge * kSquare, across + s % Edge * kSquare};
      Square<T> pairs = products.select(s);
      if (constants.has_coral) square.coral_slopes(pairs, coral);
      if (constants.has_mmd) has_close_pair |= square.find_distances(l, pairs);
      if (l < constants.layers - 1)
        store_square(square.slopes(l), pairs);
      else
        mmd += square.finish(pairs, mirrors);
    }
    if (threadIdx.x == 0) panel.has_close_pair(l, 0, blockIdx.x, blockIdx.y) = has_close_pair;
  }
  Sums sums{};
  sums.add({mmd, coral.sum, coral.magnitude}, mirrors ? 2 : 1);
  finish_loss(call, sums, tile, panel.computed_tiles());
}

}  // namespace dstl::cuda
