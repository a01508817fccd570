// Small batches and the linear estimator, in one launch after the survey. A block owns a row at a
// time. Each block finds the constants for itself, in one thread, while its other warps are already
// reading the partners.
#pragma once

#include "cuda/pairs/differences/row.cuh"
#include "cuda/pairs/gradient/whole.cuh"

namespace dstl::cuda {

DSTL_SHARED int partners_of_row(int pairs, const Batch& batch) {
  return pairs == RING_PAIRS ? kRingPartners : int(batch.total_rows());
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    sum_rows(const __grid_constant__ Call<T> call, const __grid_constant__ Survey survey) {
  if (call.is_idle()) return;
  __shared__ typename RowPairs<T>::Memory memory;
  __shared__ Findings<T> findings;
  __shared__ KernelConstants<T> constants;
  const Problem& problem = survey.problem;
  const bool is_ring = call.pairs == RING_PAIRS;
  const int partners = partners_of_row(call.pairs, call.batch), p = threadIdx.x;
  if (!is_ring && p < partners) memory.partner[p] = call.interleaved_row(p);
  findings.gather(call, survey, true);
  if (threadIdx.x == blockDim.x - 1) findings.find_constants(call, survey, constants);

  SumsPack sums{};
  for (int row = blockIdx.x; row < call.batch.total_rows(); row += gridDim.x) {
    const RowPairs<T> pairs(call, memory, row, partners);
    if (is_ring) {
      __syncthreads();  // the last row is done
      if (p < partners) {
        const Partner partner = ring_partner(call.batch, row, p);
        memory.partner[p] = int(partner.row);
        memory.weight[p] = T(partner.weight);
      }
      __syncthreads();
    } else if (problem.kernels > 0) {
      pairs.find_weights();
    }
    for (int l = 0; l < problem.kernels; ++l) pairs.find_distances(l, findings.scale[l], true);
    if (problem.coral_weight != 0) pairs.find_coral_products(findings.scale[0]);
    __syncthreads();
    pairs.find_slopes(constants, sums);
    __syncthreads();
    for (int l = 0; call.batch.wants_gradient() && l < call.batch.layers; ++l) pairs.write_gradient(constants, l, false);
    __syncthreads();
  }

  if (blockIdx.x == 0) publish_constants(call, constants);
  if (!grid_sums(sums, call.sums_of_block, &call.counters->ticket, gridDim.x)) return;
  write_loss(call, constants, *call.sums = {sums[0], sums[1], sums[2]});
}

template <class Scalar>
class RowSum {
 public:
  using T = Scalar;

  RowSum(Call<T>& call, const Survey&, const Stream& stream, Arena& arena)
      : blocks_(stream.resident_blocks(call.batch.total_rows())), whole_(call.batch, stream, arena) {
    call.sums_of_block = arena.take<SumsPack>(blocks_);
  }

  void launch(const Call<T>& call, const Survey& survey, const Stream& stream) const {
    const int ring_threads = greater(Team::covering(call.batch.layer[0].width / 4, kThreads).size, 2 * kWarp);
    stream.launch(sum_rows<T>, blocks_, call.pairs == RING_PAIRS ? ring_threads : kMostRowThreads, call, survey);
    for (int l = 0; l < call.batch.layers; ++l) whole_.launch(call, survey.problem, l, {}, stream);
  }

 private:
  int blocks_;
  WholeGradient<T> whole_;
};

}  // namespace dstl::cuda
