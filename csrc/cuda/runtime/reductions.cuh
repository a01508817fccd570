// Sums within a thread, a warp, a block and a grid. Each has a fixed order, so results repeat.
#pragma once

#include "cuda/runtime/device.cuh"

namespace dstl::cuda {

template <class T>
using Quad = Pack<T, 4>;

// Moves `part` into `total`, and leaves in it what that rounds away. The gradients from the two
// domains cancel when they are alike, which magnifies the rounding of a long sum.
template <class T>
DSTL_DEVICE void kahan_add(T& total, T& part) {
  const T before = total;
  total += part;
  part -= total - before;
}

// The whole warp calls these, and every lane gets the result.
template <class T, class Combine>
DSTL_DEVICE T warp_reduce(T value, Combine combine) {
  DSTL_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
template <class T>
DSTL_DEVICE T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

// The whole block calls these, and every thread gets the result.
template <int N>
DSTL_DEVICE void block_sums(double (&values)[N]) {
  __shared__ double of_warp[kWarp][N];
  __syncthreads();  // the last sums have been read
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) {
    const double sum = warp_sum(values[i]);
    if (lane() == 0) of_warp[warp()][i] = sum;
    values[i] = 0;
  }
  __syncthreads();
  DSTL_NO_UNROLL
  for (int w = 0; w < warps(); ++w) {
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) values[i] += of_warp[w][i];
  }
}
DSTL_DEVICE double block_sum(double value) {
  double values[] = {value};
  block_sums(values);
  return values[0];
}

// True in the last of `blocks` to get here, which may then read what the others have written. This
// saves a launch per reduction, and no block waits. `ticket` starts at 0 and returns to 0.
DSTL_DEVICE bool is_last_block(unsigned* ticket, unsigned blocks) {
  __threadfence();
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Every thread of `blocks` blocks brings its values. True in the last block, where they are then
// the totals. `partials` has room for N values of each block.
template <int N>
DSTL_DEVICE bool grid_sums(double (&values)[N], double* partials, unsigned* ticket, int block,
                           int blocks) {
  block_sums(values);
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) {
    if (threadIdx.x == 0) partials[block * N + i] = values[i];
    values[i] = 0;
  }
  if (!is_last_block(ticket, blocks)) return false;
  DSTL_NO_UNROLL
  for (int b = threadIdx.x; b < blocks; b += blockDim.x) {
    DSTL_UNROLL
    for (int i = 0; i < N; ++i) values[i] += partials[b * N + i];
  }
  block_sums(values);
  return true;
}

// Where too few long sums would leave the GPU idle, each is split between `count` blocks.
template <class T>
struct SplitK {
  static constexpr int kMaxSplits = 32;  // since one block adds them up

  int count;
  unsigned* tickets;  // [sum]
  Quad<T>* partials;  // [sum][split][quad][thread]

  // For that many sums, on a GPU that is filled by `slots` blocks.
  static int count_for(Index sums, Index slots, Index most) {
    return int(greater<Index>(1, lesser(slots / sums, lesser<Index>(most, kMaxSplits))));
  }

  // The whole block brings its partial sums. True in the block that finishes last, where `own` then
  // holds the totals.
  template <int Count, int N>
  DSTL_DEVICE bool gather(int sum, int split, Pack<T, N> (&own)[Count]) const {
    if (count == 1) return true;
    constexpr int kQuads = Count * N / 4;
    const auto entry = [&](int q, int i) -> T& { return own[q / (N / 4)][q % (N / 4) * 4 + i]; };
    Quad<T>* const first = partials + sum * count * kQuads * kThreads + threadIdx.x;
    DSTL_UNROLL
    for (int q = 0; q < kQuads; ++q)
      first[(split * kQuads + q) * kThreads] = {entry(q, 0), entry(q, 1), entry(q, 2), entry(q, 3)};
    if (!is_last_block(tickets + sum, count)) return false;
    for (Pack<T, N>& pack : own) pack = {};
    DSTL_NO_UNROLL
    for (int other = 0; other < count; ++other) {
      DSTL_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const Quad<T> partial = first[(other * kQuads + q) * kThreads];
        DSTL_UNROLL
        for (int i = 0; i < 4; ++i) entry(q, i) += partial[i];
      }
    }
    return true;
  }
};

}  // namespace dstl::cuda
