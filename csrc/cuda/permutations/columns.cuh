// The sums of a permutation test: aᵀKa and aᵀK1, for many columns a of zeros and ones.
//
// With U the part of K above its diagonal, aᵀKa = 2 aᵀ(Ua) and aᵀK1 = aᵀ(U1) + 1ᵀ(Ua). So
// pair_forward writes a panel of U, and a second kernel multiplies it by the columns, just as a
// loss multiplies its slopes by the residuals. Zeros and ones need only one float16 piece.
#pragma once

#include "cuda/pairs/forward.cuh"

namespace dstl::cuda {

// The reduction that leaves U in the panel.
struct KernelReduction {
  template <class F, class T>
  DSTL_DEVICE void add(const Epilogue<F>& epilogue, const Panel<F>& panel, int,
                       const Fragment<T>& products) const {
    const Fragment<T> distances = epilogue.distances(0, products).value;
    Fragment<T> kernel = evaluate_kernel<ThreadMath<T>>(epilogue.constants, 0, distances).value;
    const int rows = int(epilogue.call.batch.total_rows());
    each_entry(kernel, [&](int e, int r, int c) {
      const int i = epilogue.row + r, j = epilogue.column + c;
      kernel[e] = i < j && j < rows ? kernel[e] - epilogue.constants.shift : 0;
    });
    panel.store(0, epilogue.row, epilogue.column, {kernel, 0});
  }

  template <class T>
  DSTL_DEVICE void finish(const Call<T>&, bool, int, int) const {}
};

template <class F>
struct Columns : ColumnArgs {
  Matrix<typename F::Coarse> packed;  // the members among the columns of the current panel
  int row_blocks;
  Pack<double, 2>* totals;  // [block of rows within a panel][column]: its part of the two sums

  DSTL_DEVICE bool is_member(Index rows, int i, int column) const {
    return i < rows && column < count && members[i * count + column];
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
    pack_members(const __grid_constant__ Columns<F> columns, Index rows, int first) {
  for (int c = threadIdx.x; c < columns.packed.columns; c += kThreads)
    F::Coarse::store(columns.packed, blockIdx.x, c, columns.is_member(rows, first + blockIdx.x, c));
}

template <class F>
using ColumnMemory = StripMemory<F, typename F::Coarse>;

// A block owns 128 rows of a panel, and a strip of the columns a.
template <class F, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    multiply_columns(const __grid_constant__ Panel<F> panel,
                     const __grid_constant__ Columns<F> columns, Index rows) {
  using Coarse = typename F::Coarse;
  auto& memory = ptx::shared_memory<ColumnMemory<F>>();
  const int first_row = panel.rows.begin + blockIdx.y * kStripBlockRows;
  const int row = first_row + warp() * kPatchRows, first_column = blockIdx.x * kStripColumns<F>;
  const int width = lesser(int(kStripColumns<F>), columns.packed.columns - first_column);
  const Span partners{greater(first_row, panel.columns.begin), panel.columns.end};

  StripProduct<F> ua;
  T u1[2] = {};  // by row_slot. It is taken as a product too, so that it has the same bias as Ua
  const Matrix<Coarse> members =
      columns.packed.from(partners.begin - panel.columns.begin, first_column);
  memory.stream(members, partners.size(), [&](int offset, const Matrix<Coarse>& slab) {
    const int partner = partners.begin + offset;
    if (partner + kPatchColumns <= row) return;  // below the diagonal
    const auto u =
        F::as_operand(panel.template load<16>(0, row, partner).value, memory.scratch[warp()]);
    Fragment<T> by_ones{};
    add_patch_product<F>(by_ones, u, [](int) {
      return Coarse::template gather<kRight>([](int, int) { return Coarse::pair_of(true, true); });
    });
    u1[0] += by_ones[0];
    u1[1] += by_ones[2];
    ua.add(u, slab, width);
  });

  // Two fragments at a time go through shared memory, where a thread sums a column in float64.
  __shared__ T row_sums[kStripBlockRows];
  each_entry(Fragment<T>{}, [&](int e, int r, int c) {
    if (c == 0) row_sums[warp() * kPatchRows + r] = u1[row_slot(e)];
  });
  DSTL_UNROLL
  for (int f = 0; f < kStripColumns<F> / kStep; f += 2) {
    if (f * kStep >= width) break;
    Patch<T> patch;
    each_entry(patch, [&](int e, int, int) { patch[e] = ua.total[f + e / 8][e % 8]; });
    memory.scratch[warp()].fill(patch);
    const int column = first_column + f * kStep + lane();
    Pack<double, 2> sums{};
#pragma unroll 4
    for (int r = 0; r < kPatchRows; ++r) {
      const double entry = memory.scratch[warp()].entry[r][lane()];
      const bool is_member = columns.is_member(rows, row + r, column);
      sums[0] += is_member ? 2 * entry : 0;
      sums[1] += entry + (is_member ? row_sums[warp() * kPatchRows + r] : 0);
    }
    __shared__ Pack<double, 2> of_warp[kWarps][kWarp];
    __syncthreads();  // the last columns have been read
    of_warp[warp()][lane()] = sums;
    __syncthreads();
    if (warp() >= 2 || column >= columns.count) continue;
    double& total = columns.totals[blockIdx.y * columns.count + column][warp()];
    for (int w = 0; w < kWarps; ++w) total += of_warp[w][lane()][warp()];
  }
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

template <class F>
class ColumnSum {
 public:
  using T = typename F::Scalar;

  ColumnSum(const Call<T>& call, const ColumnArgs& args, const Stream& stream, Arena& arena)
      : packed_(call, true, false, arena),
        panels_(call, packed_.rows, stream, arena),
        columns_{args, {}, 0, nullptr} {
    columns_.packed = columns_.packed.take(
        arena, lesser<Index>(panels_.edge(), call.batch.total_rows()), args.count);
    columns_.row_blocks = panels_.edge() / kStripBlockRows;
    columns_.totals = arena.take<Pack<double, 2>>(columns_.row_blocks * args.count);
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    const Index rows = call.batch.total_rows();
    const auto blocks_for = [](Index threads) { return unsigned(ceil_div(threads, kThreads)); };
    stream.launch(start_columns<F, T>, blocks_for(columns_.row_blocks * columns_.count), kThreads,
                  call, columns_);
    packed_.launch(call, stream);
    int packed_from = -1;
    panels_.template launch<KernelReduction>(call, packed_, stream, [&](const Panel<F>& panel) {
      if (packed_from != panel.columns.begin)
        stream.launch(pack_members<F>, columns_.packed.rows, kThreads, columns_, rows,
                      panel.columns.begin);
      packed_from = panel.columns.begin;
      const dim3 grid(unsigned(ceil_div(columns_.count, kStripColumns<F>)),
                      panel.rows.parts(kStripBlockRows));
      stream.launch_with<ColumnMemory<F>>(multiply_columns<F, T>, grid, panel, columns_, rows);
    });
    stream.launch(finish_columns<F, T>, blocks_for(columns_.count), kThreads, call, columns_);
  }

 private:
  Packed<F> packed_;
  Panels<F> panels_;
  Columns<F> columns_;
};

}  // namespace dstl::cuda
