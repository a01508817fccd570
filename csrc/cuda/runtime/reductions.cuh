// Reductions within a warp, a team of threads, a block and a grid. Each has a fixed order, so
// results repeat.
#pragma once

#include "cuda/runtime/device.cuh"

namespace dstl::cuda {

template <class T>
using Quad = Pack<T, 4>;

struct Plus {
  template <class T>
  DSTL_DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T>
  DSTL_DEVICE T operator()(T a, T b) const { return greater(a, b); }
};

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
  return warp_reduce(value, Plus{});
}

// Neighbouring threads that share a job, such as one row. A team may be a few lanes or several
// warps, so that neither narrow nor wide rows leave threads idle.
struct Team {
  int size;  // a power of two

  // The least team with a thread for each of `items`, but of at most `most` threads.
  static DSTL_SHARED Team covering(Index items, int most) {
    unsigned below = unsigned(lesser<Index>(greater<Index>(items, 1), most)) - 1;
    DSTL_UNROLL
    for (int shift = 1; shift <= 8; shift *= 2) below |= below >> shift;
    return {int(below + 1)};
  }
  DSTL_DEVICE int rank() const { return threadIdx.x & (size - 1); }
  DSTL_DEVICE int index() const { return threadIdx.x >> (31 - __clz(size)); }
  DSTL_DEVICE int teams() const { return blockDim.x >> (31 - __clz(size)); }

  // The whole block calls this, and every thread gets its team's results.
  template <class T, int N, class Combine = Plus>
  DSTL_DEVICE void reduce(Pack<T, N>& values, Combine combine = {}) const {
    const auto across_lanes = [&](int lanes) {
      DSTL_NO_UNROLL
      for (int step = lanes / 2; step > 0; step /= 2) {
        DSTL_UNROLL
        for (int i = 0; i < N; ++i)
          values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], step));
      }
    };
    across_lanes(lesser(size, int(kWarp)));
    if (size <= kWarp) return;
    __shared__ Pack<T, N> of_warp[kMostWarps];
    const int own_warps = size / kWarp;
    __syncthreads();  // the last results have been read
    if (lane() == 0) of_warp[warp()] = values;
    __syncthreads();
    values = of_warp[(warp() & -own_warps) + (lane() & (own_warps - 1))];
    across_lanes(own_warps);
  }
};

// The whole block calls this, and every thread gets the result.
template <class T, class Combine = Plus>
DSTL_DEVICE T block_reduce(T value, Combine combine = {}) {
  Pack<T, 1> values{value};
  Team{int(blockDim.x)}.reduce(values, combine);
  return values[0];
}

// The whole block calls this, but only its first warp gets the totals. Most GPUs are slow in
// float64, so the other warps do as little as they can.
template <int N>
DSTL_DEVICE void block_sums(Pack<double, N>& values) {
  __shared__ double of_warp[N][kMostWarps];
  __syncthreads();  // the last sums have been read
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) {
    const double sum = __ballot_sync(~0u, values[i] != 0) ? warp_sum(values[i]) : 0;
    if (lane() == 0) of_warp[i][warp()] = sum;
  }
  __syncthreads();
  if (warp() != 0) return;
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) values[i] = warp_sum(lane() < warps() ? of_warp[i][lane()] : 0);
}

// This thread's share of the sum of an array, for block_sums.
template <int N>
DSTL_DEVICE Pack<double, N> share_of_sum(const Pack<double, N>* terms, int count) {
  Pack<double, N> sums{};
#pragma unroll 2
  for (int i = threadIdx.x; i < count; i += blockDim.x) sums += terms[i];
  return sums;
}

// True in the last of `blocks` to get here, which may then read what the others have written. This
// saves a launch per reduction, and no block waits. `ticket` starts at 0 and returns to 0.
DSTL_DEVICE bool is_last_block(unsigned* ticket, unsigned blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // which also covers the writes that the barrier has ordered before it
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Every thread of the grid's first `blocks` blocks brings its values. True in one thread, where they
// are then the totals. `partials` has room for each block's.
template <int N>
DSTL_DEVICE bool grid_sums(Pack<double, N>& values, Pack<double, N>* partials, unsigned* ticket,
                           int blocks) {
  block_sums(values);
  if (blocks > 1) {
    if (threadIdx.x == 0) partials[blockIdx.x] = values;
    if (!is_last_block(ticket, blocks)) return false;
    values = share_of_sum(partials, blocks);
    block_sums(values);
  }
  return threadIdx.x == 0;
}

// Where too few long sums would leave the GPU idle, each is split between `count` blocks.
template <class T>
struct SplitK {
  static constexpr int kMaxSplits = 16;  // since one block adds them up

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
    constexpr int kQuads = Count * N / 4, kInFlight = greater(1, 48 / int(sizeof(T)) / kQuads);
    const auto entry = [&](int q, int i) -> T& { return own[q / (N / 4)][q % (N / 4) * 4 + i]; };
    Quad<T>* const first = partials + sum * count * kQuads * kThreads + threadIdx.x;
    DSTL_UNROLL
    for (int q = 0; q < kQuads; ++q)
      first[(split * kQuads + q) * kThreads] = {entry(q, 0), entry(q, 1), entry(q, 2), entry(q, 3)};
    if (!is_last_block(tickets + sum, count)) return false;
    for (Pack<T, N>& pack : own) pack = {};
    each_loaded<kInFlight>(0, count, 1,
        [&](int other) {
          Pack<Quad<T>, kQuads> partial;
          DSTL_UNROLL
          for (int q = 0; q < kQuads; ++q) partial[q] = first[(other * kQuads + q) * kThreads];
          return partial;
        },
        [&](int, const Pack<Quad<T>, kQuads>& partial) {
          DSTL_UNROLL
          for (int i = 0; i < 4 * kQuads; ++i) entry(i / 4, i % 4) += partial[i / 4][i % 4];
        });
    return true;
  }
};

}  // namespace dstl::cuda
