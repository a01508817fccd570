// The second kernel of a panel, which multiplies its slopes into the gradient.
//
// A block owns 128 rows and a strip of their features. Its warps read their slopes straight into
// registers, and share the partners' residuals. Off the diagonal a panel serves twice: its rows
// have its columns for partners, and its columns its rows.
#pragma once

#include "cuda/pairs/gradient/strip.cuh"
#include "cuda/pairs/tiling.cuh"

namespace dstl::cuda {

// The grid's axes are the strips of features, the blocks of rows, and the splits of the partners.
template <class F, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    pair_gradient(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                  const __grid_constant__ Panel<F> panel, int l) {
  if (call.is_idle()) return;
  auto& memory = ptx::shared_memory<GradientMemory<F>>();
  const int past_rows = int(blockIdx.y) - panel.rows.parts(kStripBlockRows);
  const int first = past_rows < 0 ? panel.rows.begin + blockIdx.y * kStripBlockRows
                                  : panel.columns.begin + past_rows * kStripBlockRows;
  const Span partners =
      (past_rows < 0 ? panel.columns : panel.rows).part(blockIdx.z, gridDim.z, kPatchColumns);
  const int row = first + warp() * kPatchRows, feature = blockIdx.x * kStripColumns<F>;
  const bool has_rows = row < packed.rows;

  GradientStrip<F> gradient(call, packed, l, blockIdx.z, row, feature, memory);
  const Matrix<F> residuals = packed.layer[l].residuals.from(partners.begin, feature);
  memory.stream(residuals, partners.size(), [&](int offset, const Matrix<F>& slab) {
    const int partner = partners.begin + offset;
    if (has_rows) gradient.add(panel.load_symmetric(l, row, partner), partner, slab);
  });
  if (has_rows) gradient.flush();
}

}  // namespace dstl::cuda
