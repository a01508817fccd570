// The sum over pairs of narrow rows in one kernel, which writes no slopes to memory.
//
// As in flash attention, a warp keeps 16 rows and their gradient in registers, while the block
// streams their partners through shared memory. Each slab of partners serves twice: for the patch's
// distances, and transposed for its gradient. Every pair is met from both ends, so that a row's
// gradient has one owner.
#pragma once

#include "cuda/pairs/gradient/strip.cuh"
#include "cuda/pairs/tiling.cuh"

namespace dstl::cuda {

// From the products of a patch of pairs to their slopes.
template <class F, class T>
DSTL_DEVICE Pairs<T, 16> slopes_of_patch(const Call<T>& call, const KernelConstants<T>& constants,
                                         const Packed<F>& packed, int row, int column,
                                         const Patch<T>& products, ThreadSums<T>& sums) {
  // Registers cannot be indexed by a loop's counter, so the two fragments pass through a queue.
  Pairs<T, 16> queue{products, 0};
  DSTL_NO_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Epilogue<F> epilogue{call, constants, packed, row, column + half * kStep};
    Fragment<T> own;
    each_entry(own, [&](int e, int, int) { own[e] = queue.value[e]; });
    Pairs<T> pairs{};
    if (constants.has_mmd) {
      pairs = epilogue.distances(0, own);
      sums.mmd += mmd_term<ThreadMath<T>, 1>(
          constants, epilogue.weights(), [&](int) { return pairs.value; },
          [&](int, const Fragment<T>& slopes) { epilogue.set_slopes(0, pairs.value, slopes); });
    }
    if (constants.has_coral) epilogue.add_coral(pairs.value, own, sums.coral);
    each_entry(own, [&](int e, int, int) {
      queue.value[e] = queue.value[8 + e];
      queue.value[8 + e] = pairs.value[e];
    });
    queue.close = queue.close >> 8 | pairs.close << 8;
  }
  return queue;
}

// Pairs all rows, of up to `Steps` · 16 features, with those of `columns`. The grid's second axis
// splits the columns.
template <class F, int Steps, class T>
__global__ void __launch_bounds__(kThreads, 1)
    pair_fused(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
               const Span columns) {
  using Product = StripProduct<F, Steps, Steps / 2>;
  if (call.is_idle()) return;
  auto& memory = ptx::shared_memory<GradientMemory<F>>();
  const KernelConstants<T>& constants = share_constants(call);
  const Matrix<F>& residuals = packed.layer[0].residuals;
  const Span partners = columns.part(blockIdx.y, gridDim.y, kPatchColumns);
  const int row = blockIdx.x * kStripBlockRows + warp() * kPatchRows;
  const bool has_rows = row < packed.rows;

  typename F::Operand own[Steps] = {};
  DSTL_UNROLL
  for (int s = 0; s < Steps; ++s)
    if (has_rows && s * kStep < residuals.columns)
      own[s] = F::template gather<kLeft>(
          [&](int i, int k) { return F::pair_at(residuals.from(row, s * kStep), i, k); });

  ThreadSums<T> sums{};
  GradientStrip<F, Product> gradient(call, packed, 0, blockIdx.y, row, 0, memory);
  memory.stream(
      residuals.from(partners.begin, 0), partners.size(), [&](int offset, const Matrix<F>& slab) {
        if (!has_rows) return;
        Patch<T> products{};
        DSTL_UNROLL
        for (int s = 0; s < Steps; ++s) {
          if (!Product::reaches(s, residuals.columns)) break;
          DSTL_UNROLL
          for (int half = 0; half < 2; ++half)
            add_step<F>(&products[8 * half], own[s],
                        F::template load<kRight, false>(slab.from(half * kStep, s * kStep)));
        }
        const int partner = partners.begin + offset;
        const auto slopes = slopes_of_patch(call, constants, packed, row, partner, products, sums);
        if (call.batch.wants_gradient()) gradient.add(slopes, partner, slab);
      });
  if (has_rows && call.batch.wants_gradient()) gradient.flush();
  finish_loss(call, sums.times(1), blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
}

}  // namespace dstl::cuda
