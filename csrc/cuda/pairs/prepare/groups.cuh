// Finds centres for the groups of a layer whose classes have collapsed. A block serves a layer.
//
// It compares a sample of the rows in a sample of the features. A row with enough near neighbours
// becomes a pivot, unless an earlier pivot covers it. The pivots are then compared in all features,
// and those that stand apart become centres. Spread-out features have none, and keep only group 0.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

template <class T>
class PivotSearch {
  static constexpr int kRows = GROUP_SAMPLE_ROWS, kFeatures = GROUP_SAMPLE_FEATURES;
  static_assert(kRows == 2 * kWarp, "a row's neighbours are the bits of two ballots");

 public:
  struct Memory {
    float sample[kRows][kFeatures + 1];  // the padding spreads a column over the banks
    std::uint64_t neighbours[kRows];
    Index pivot[MAX_GROUPS];  // the row of each candidate but 0, which is the mean
    T separation[MAX_GROUPS][MAX_GROUPS];
    int candidates, groups, candidate_of[MAX_GROUPS];
  };

  DSTL_DEVICE PivotSearch(const Call<T>& call, Memory& memory, int l)
      : call_(call),
        memory_(memory),
        l_(l),
        width_(call.batch.layer[l].width),
        rows_(int(lesser<Index>(kRows, call.batch.total_rows()))),
        features_(int(lesser<Index>(kFeatures, width_))) {}

  DSTL_DEVICE void take_sample() const {
#pragma unroll 4
    for (int at = threadIdx.x; at < kRows * kFeatures; at += kThreads) {
      const int s = at / kFeatures, f = at % kFeatures;
      const Index k = f * width_ / features_;
      const bool is_real = s < rows_ && f < features_;
      memory_.sample[s][f] = is_real ? call_.residual(l_, 0, k, call_.feature(l_, row(s), k)) : 0;
    }
  }

  DSTL_DEVICE void find_neighbours() const {
    for (int s = warp(); s < rows_; s += kWarps) {
      std::uint64_t near = 0;
      for (int first = 0; first < kRows; first += kWarp) {
        float distance = 0, norms = 0;
        for (int f = 0; f < features_; ++f) {
          const float a = memory_.sample[s][f], b = memory_.sample[first + lane()][f];
          distance += (a - b) * (a - b);
          norms += a * a + b * b;
        }
        near |= std::uint64_t(__ballot_sync(~0u, distance < float(GROUP_RADIUS / 2) * norms))
                << first;
      }
      if (lane() == 0) memory_.neighbours[s] = near;
    }
  }

  // One thread. A row is among its own neighbours.
  DSTL_DEVICE void choose_pivots() const {
    std::uint64_t covered = 0;
    int count = 1;
    for (int s = 0; s < rows_ && count < MAX_GROUPS; ++s) {
      if (covered >> s & 1 || __popcll(memory_.neighbours[s]) <= GROUP_MIN_NEIGHBOURS) continue;
      covered |= memory_.neighbours[s];
      memory_.pivot[count++] = row(s);
    }
    memory_.candidates = count;
  }

  // A warp takes a pair of candidates.
  DSTL_DEVICE void measure_separations() const {
    for (int a = 0, pair = 0; a < memory_.candidates; ++a)
      for (int b = 0; b <= a; ++b) {
        if (pair++ % kWarps != warp()) continue;
        T sum = 0;
        for (Index k = lane(); b < a && k < width_; k += kWarp) {
          const T x = call_.feature(l_, memory_.pivot[a], k);
          const T offset = b == 0 ? call_.residual(l_, 0, k, x)
                                  : (x - call_.feature(l_, memory_.pivot[b], k)) *
                                        call_.constants->layer[l_].scale;
          sum += offset * offset;
        }
        sum = warp_sum(sum);
        if (lane() == 0) memory_.separation[a][b] = memory_.separation[b][a] = sum;
      }
  }

  // One thread.
  DSTL_DEVICE void drop_crowded_pivots() const {
    const auto& separation = memory_.separation;
    int count = 0;
    for (int a = 0; a < memory_.candidates; ++a) {
      bool stands_apart = true;
      for (int g = 0; g < count; ++g) {
        const int b = memory_.candidate_of[g];
        stands_apart &=
            separation[a][b] > T(GROUP_SEPARATION) * (separation[a][0] + separation[b][0]);
      }
      if (stands_apart) memory_.candidate_of[count++] = a;
    }
    call_.groups[l_].count = memory_.groups = count;
  }

  DSTL_DEVICE void write_centres() const {
    for (int g = 1; g < memory_.groups; ++g)
      for (Index k = threadIdx.x; k < width_; k += kThreads)
        call_.centre(l_, g, k) = {call_.feature(l_, memory_.pivot[memory_.candidate_of[g]], k), 0};
    static_assert(MAX_GROUPS * MAX_GROUPS <= kThreads);
    const int g = threadIdx.x / MAX_GROUPS, h = threadIdx.x % MAX_GROUPS;
    if (g < memory_.groups && h < memory_.groups)
      call_.groups[l_].separation[g][h] =
          memory_.separation[memory_.candidate_of[g]][memory_.candidate_of[h]];
  }

 private:
  DSTL_DEVICE Index row(int s) const { return s * call_.batch.total_rows() / rows_; }

  const Call<T>& call_;
  Memory& memory_;
  const int l_;
  const Index width_;
  const int rows_, features_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) find_groups(const __grid_constant__ Call<T> call) {
  if (call.is_idle() || !call.constants->layer[blockIdx.x].is_radial) return;
  __shared__ typename PivotSearch<T>::Memory memory;
  const PivotSearch<T> search(call, memory, blockIdx.x);
  search.take_sample();
  __syncthreads();
  search.find_neighbours();
  __syncthreads();
  if (threadIdx.x == 0) search.choose_pivots();
  __syncthreads();
  search.measure_separations();
  __syncthreads();
  if (threadIdx.x == 0) search.drop_crowded_pivots();
  __syncthreads();
  search.write_centres();
}

}  // namespace dstl::cuda
