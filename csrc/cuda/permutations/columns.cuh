// The sums of a permutation test: aᵀKa and aᵀK1, for many columns a of zeros and ones.
//
// With U the part of K above its diagonal, aᵀKa = 2 aᵀ(Ua) and aᵀK1 = aᵀ(U1) + 1ᵀ(Ua). So
// pair_forward writes a panel of U, and a second kernel multiplies it by the columns, just as a
// loss multiplies its slopes by the residuals. Zeros and ones need only one float16 piece.
#pragma once

#include "cuda/pairs/differences/close.cuh"
#include "cuda/pairs/forward.cuh"
#include "cuda/pairs/gradient/product.cuh"

namespace dstl::cuda {

// The reduction that leaves U in the panel, less a typical value.
template <class F, int Edge>
struct KernelReduction {
  using T = typename F::Scalar;
  struct Output {};

  DSTL_DEVICE void add(const Tile<F, Edge>& tile, const Epilogue<F, Edge>& epilogue, int, int,
                       int i, int j) const {
    const int column = tile.column + j, rows = int(tile.call.batch.total_rows());
    Pairs<T> pairs = epilogue.distances(i, j);
    Fragment<T> kernel = evaluate_kernel<ThreadMath<T>>(tile.constants, 0, pairs.value).value;
    const T shift = tile.constants.shift;
    each_entry([&](int e, int r, int c) {
      const bool is_above = tile.row + i + r < column + c && column + c < rows;
      // A close pair holds a bound for now, so that the tile's unit leaves room for its value.
      const T value =
          pairs.close >> e & 1 ? magnitude(kernel[e]) + magnitude(shift) : kernel[e] - shift;
      kernel[e] = is_above ? value : 0;
      pairs.close &= ~(unsigned(!is_above) << e);
    });
    if (pairs.close) tile.mark_close(pairs.close, tile.row + i, column, false);
    __syncwarp();
    tile.parked.store(i, j, kernel);
  }

  DSTL_DEVICE void finish(const Tile<F, Edge>& tile, Output) const {
    __syncthreads();
    tile.write(0, tile.parked);
  }
};

template <class F, int Edge, class T>
__global__ void __launch_bounds__(kCloseThreads, 4)
    mend_close_pairs(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                     const __grid_constant__ Panel<F, Edge> panel) {
  if (!has_close_pairs(call, panel)) return;
  each_close_run(call, packed, panel, [&](const RowPairs<T>&, auto& memory, int i, int j) {
    __syncthreads();
    if (j < 0) return;
    const Pack<T, 1> distance{memory.slot[0][threadIdx.x]};
    const T kernel = evaluate_kernel<ThreadMath<T>>(*call.constants, 0, distance).value[0];
    const int tile = panel.tile_at(i, j);
    F::store(panel.operand(0, tile), i % Edge, j % Edge,
             (kernel - call.constants->shift) / panel.units[0][tile]);
  });
}

template <class F>
struct Columns : ColumnArgs {
  Matrix<typename F::Coarse> packed;  // the members among the columns of the current panel
  const int* row_at;
  int row_blocks;
  Pack<double, 2>* totals;  // [block of rows within a panel][column]: its part of the two sums

  DSTL_DEVICE bool is_member(int position, int column) const {
    const int row = row_at[position];
    return row >= 0 && column < count && members[row * count + column];
  }
};

// Clears the totals, and chooses the constant that is taken from K.
template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    start_columns(const __grid_constant__ Call<T> call,
                  const __grid_constant__ Columns<F> columns) {
  const Index at = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (at < columns.row_blocks * columns.count) columns.totals[at] = {};
  if (at == 0) call.constants->shift = typical_kernel(*call.constants);
}

// A block packs a row.
template <class F>
__global__ void __launch_bounds__(kThreads)
    pack_members(const __grid_constant__ Columns<F> columns, int first) {
  for (int c = threadIdx.x; c < columns.packed.columns; c += kThreads)
    F::Coarse::store(columns.packed, blockIdx.x, c, columns.is_member(first + blockIdx.x, c));
}

template <class F, int Edge>
using ColumnProduct = PanelProduct<F, Edge, typename F::Coarse>;

// A block owns a row of a panel's tiles, and a strip of the columns a. U1 is the product's S, and
// so has the same rounding bias as Ua.
template <class F, int Edge, class T>
__global__ void __launch_bounds__(kThreads, TileProduct<F, Edge>::kResidentBlocks)
    multiply_columns(const __grid_constant__ Panel<F, Edge> panel,
                     const __grid_constant__ Columns<F> columns) {
  auto& memory = ptx::shared_memory<typename ColumnProduct<F, Edge>::Memory>();
  const int row = panel.rows.begin + blockIdx.y * Edge, first_column = blockIdx.x * Edge;
  const Span partners{greater(row, panel.columns.begin), panel.columns.end};
  ColumnProduct<F, Edge> product;
  product.add(memory, panel, 0, row, partners,
              columns.packed.from(partners.begin - panel.columns.begin, first_column), nullptr);
  product.park(memory.results);

  // A team of threads sums a column in float64.
  const Team team{kThreads / Edge};
  const int column = first_column + team.index();
  Pack<double, 2> sums{};
  each_loaded<8>(
      team.rank(), Edge, team.size, [&](int r) { return columns.is_member(row + r, column); },
      [&](int r, bool is_member) {
        const double ua = memory.results.products.view().at(r, team.index());
        sums += {is_member ? 2 * ua : 0, ua + (is_member ? memory.results.sums[r][0] : 0)};
      });
  team.reduce(sums);
  if (team.rank() == 0 && column < columns.count)
    columns.totals[blockIdx.y * columns.count + column] += sums;
}

// A thread owns a column.
template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    finish_columns(const __grid_constant__ Call<T> call,
                   const __grid_constant__ Columns<F> columns) {
  const Index column = Index(blockIdx.x) * kThreads + threadIdx.x;
  const double unit = call.constants->gives_nan ? NAN : call.constants->mmd_unit;
  for (int which = 0; which < 2 && column < columns.count; ++which) {
    double sum = 0;
    for (int b = 0; b < columns.row_blocks; ++b)
      sum += columns.totals[b * columns.count + column][which];
    columns.sums[which * columns.count + column] = sum * unit;
  }
}

template <class F, int Edge>
class ColumnSum {
 public:
  using T = typename F::Scalar;

  ColumnSum(const Call<T>& call, const Survey& survey, const ColumnArgs& args, const Stream& stream,
            Arena& arena)
      : packed_(call, survey.problem, Edge, false, arena),
        panels_(call, packed_, stream, arena),
        columns_{args, {}, packed_.row_at, panels_.edge() / Edge, nullptr} {
    columns_.packed = columns_.packed.take(arena, panels_.edge(), args.count);
    columns_.totals = arena.take<Pack<double, 2>>(columns_.row_blocks * args.count);
  }

  void launch(const Call<T>& call, const Survey& survey, const Stream& stream) const {
    const auto blocks_for = [](Index threads) { return unsigned(ceil_div(threads, kThreads)); };
    packed_.launch(call, survey, stream);
    stream.launch(start_columns<F, T>, blocks_for(columns_.row_blocks * columns_.count), kThreads,
                  call, columns_);
    int packed_from = -1;
    panels_.each(call.plan, [&](const Panel<F, Edge>& panel) {
      if (packed_from != panel.columns.begin)
        stream.launch(pack_members<F>, panel.columns.size(), kThreads, columns_,
                      panel.columns.begin);
      packed_from = panel.columns.begin;
      launch_forward<KernelReduction<F, Edge>>(call, packed_, panels_, panel, {}, stream);
      stream.launch(mend_close_pairs<F, Edge, T>, close_blocks(packed_.rows, stream), kCloseThreads,
                    call, packed_, panel);
      const dim3 grid(unsigned(ceil_div(columns_.count, Edge)), panel.rows.size() / Edge);
      stream.launch_with<typename ColumnProduct<F, Edge>::Memory>(multiply_columns<F, Edge, T>,
                                                                  grid, panel, columns_);
    });
    stream.launch(finish_columns<F, T>, blocks_for(columns_.count), kThreads, call, columns_);
  }

 private:
  Packed<F> packed_;
  Panels<F, Edge> panels_;
  Columns<F> columns_;
};

}  // namespace dstl::cuda
