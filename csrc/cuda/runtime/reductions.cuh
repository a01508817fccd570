// Reductions within a warp, a team of threads, a block and a grid. Each has a fixed order, so
// results repeat.
#pragma once

#include "cuda/runtime/device.cuh"

namespace dstl::cuda {

template <class T>
using Quad = Pack<T, 4>;

struct Plus {
  template <class T>
  DSTL_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  DSTL_DEVICE T operator()(T a, T b) const {
    return greater(a, b);
  }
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

// Of this lane and those before it.
template <class T>
DSTL_DEVICE T warp_prefix_sum(T value) {
  DSTL_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_sync(~0u, value, (lane() - step) & (kWarp - 1));
    if (lane() >= step) value += earlier;
  }
  return value;
}

// Of an array, in float64.
template <class T>
DSTL_DEVICE double sum_in_warp(const T* terms, int count) {
  double sum = 0;
  each_loaded<8>(
      lane(), count, kWarp, [&](int i) { return terms[i]; }, [&](int, T term) { sum += term; });
  return warp_sum(sum);
}

DSTL_SHARED int highest_bit(unsigned bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(bits);
#else
  return 31 - __builtin_clz(bits);
#endif
}

// Teams fill the largest power of two of a block's threads. A warp past those is free for other
// work.
DSTL_DEVICE int team_threads() { return 1 << highest_bit(blockDim.x); }

// Neighbouring threads that share a job, such as one row. A team may be a few lanes or several
// warps, so that neither narrow nor wide rows leave threads idle.
struct Team {
  int size;  // a power of two

  // The least team with a thread for each of `items`, but of at most `most` threads.
  static DSTL_SHARED Team covering(Index items, int most) {
    const unsigned count = unsigned(lesser<Index>(greater<Index>(items, 1), most));
    return {1 << highest_bit(2 * count - 1)};
  }
  DSTL_DEVICE int rank() const { return threadIdx.x & (size - 1); }
  DSTL_DEVICE int index() const { return threadIdx.x >> highest_bit(size); }
  DSTL_DEVICE int teams() const { return team_threads() >> highest_bit(size); }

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
    __shared__ Pack<T, N> of_warp[kWarp];
    const int own_warps = size / kWarp;
    __syncthreads();  // the last results have been read
    if (lane() == 0) of_warp[warp()] = values;
    __syncthreads();
    if (index() >= teams()) return;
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

// The whole block calls this, but only one warp gets the totals. Most GPUs are slow in float64, so
// the other warps do as little as they can.
template <int N>
DSTL_DEVICE void block_sums(Pack<double, N>& values, int receiver = 0) {
  __shared__ double of_warp[N][kWarp];
  __syncthreads();  // the last sums have been read
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) {
    const double sum = __ballot_sync(~0u, values[i] != 0) ? warp_sum(values[i]) : 0;
    if (lane() == 0) of_warp[i][warp()] = sum;
  }
  __syncthreads();
  if (warp() != receiver) return;
  DSTL_UNROLL
  for (int i = 0; i < N; ++i) values[i] = warp_sum(lane() < warps() ? of_warp[i][lane()] : 0);
}

// One thread's share of the sum of an array, if `threads` share it.
template <int N>
DSTL_DEVICE Pack<double, N> share_of_sum(const Pack<double, N>* terms, int count, int thread,
                                         int threads) {
  Pack<double, N> sums{};
  each_loaded<4>(
      thread, count, threads, [&](int i) { return terms[i]; },
      [&](int, const Pack<double, N>& term) { sums += term; });
  return sums;
}

// One thread of each of `blocks` blocks calls this, after a barrier behind its block's writes. True
// in the last to get here, which may then read what the others have written. This saves a launch
// per reduction, and no block waits. `ticket` starts at 0 and returns to 0.
DSTL_DEVICE bool is_last_block(unsigned* ticket, unsigned blocks) {
  __threadfence();
  const bool is_last = atomicInc(ticket, blocks - 1) == blocks - 1;
  if (is_last) __threadfence();
  return is_last;
}

// Every thread of the grid's first `blocks` blocks brings its values. True in one thread, where
// they are then the totals. Only one warp of each block is held up. `partials` has room for each
// block's.
template <int N>
DSTL_DEVICE bool grid_sums(Pack<double, N>& values, Pack<double, N>* partials, unsigned* ticket,
                           int blocks, int receiver = 0) {
  block_sums(values, receiver);
  if (warp() != receiver) return false;
  if (blocks > 1) {
    if (lane() == 0) partials[blockIdx.x] = values;
    if (!__ballot_sync(~0u, lane() == 0 && is_last_block(ticket, blocks))) return false;
    __syncwarp();  // orders the other lanes' loads behind the first lane's fence
    values = share_of_sum(partials, blocks, lane(), kWarp);
    for (double& value : values.item) value = warp_sum(value);
  }
  return lane() == 0;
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
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && is_last_block(tickets + sum, count))) return false;
    for (Pack<T, N>& pack : own) pack = {};
    each_loaded<kInFlight>(
        0, count, 1,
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
