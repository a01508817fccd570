// A block's squared distances for a tile of the upper triangle, from the differences of the rows.
// Nothing cancels, so equal rows give exactly 0 and no pair needs mending.
#pragma once

#include "cuda/runtime/rows.cuh"

namespace dstl::cuda {

// A thread takes 4 × 4 of the pairs, in a quarter of each slab's features.
template <class T>
class DifferenceTile {
 public:
  static constexpr int kEdge = 32, kDepth = 64, kQuads = kDepth / 4, kParts = 4;
  union Memory {
    Quad<T> slab[2 * kEdge][kQuads + 1];
    T parts[kParts][kEdge][kEdge + 1];
  };

  static DSTL_SHARED int count_for(Index rows) {
    const Index across = ceil_div(rows, kEdge);
    return int(across * (across + 1) / 2);
  }

  // row_at(place) gives the row at each place along the triangle's side.
  template <class RowAt>
  DSTL_DEVICE DifferenceTile(Memory& memory, int number, RowAt row_at) : memory_(memory) {
    const int across = int((std::sqrt(8.0f * number + 1) - 1) / 2);
    corner_ = {(number - across * (across + 1) / 2) * kEdge, across * kEdge};
    DSTL_UNROLL
    for (int e = 0; e < 4; ++e) rows_[e] = row_at(corner_[e / 2] + own_row(e) % kEdge);
  }

  // Sums the squared differences, or else the products, of the features from `begin` to `end`.
  // `rows` is a reader as in runtime/rows.cuh, or one that takes four rows together. The rows are
  // multiplied by find_scale(), which is called once the first loads are under way. Returns the
  // largest value that this thread has loaded.
  template <bool Multiplies, class Rows, class FindScale>
  DSTL_DEVICE T sum(const Rows& rows, int begin, int end, FindScale find_scale) {
    const int quad = threadIdx.x % kQuads;
    const auto own = of_each(rows_, [&](int i) { return rows.row(i); });
    const auto load = [&](int k) {
      if (k >= end) return Quad<Quad<T>>{};
      if constexpr (std::is_invocable_v<Rows, decltype(own), int>)
        return rows(own, k);
      else
        return of_each(own, [&](auto row) { return rows(row, k); });
    };
    Quad<Quad<T>> next = load(begin + 4 * quad);
    const T scale = find_scale();
    T largest = 0;
    total_ = {};
    DSTL_NO_UNROLL
    for (int first = begin; first < end; first += kDepth) {
      __syncthreads();  // the last slab has been read
      DSTL_UNROLL
      for (int e = 0; e < 4; ++e) {
        for (const T x : next[e].item) largest = std::fmax(largest, std::fabs(x));
        memory_.slab[own_row(e)][quad] = next[e] * scale;
      }
      next = load(first + kDepth + 4 * quad);
      __syncthreads();
      add_slab<Multiplies>(end - first);
    }
    return largest;
  }

  // Calls use(place, other place, sum) for each pair of the tile, and if asked for its mirror
  // image. Neighbouring lanes get neighbouring other places.
  template <class Use>
  DSTL_DEVICE void each_sum(bool with_mirror, Use use) const {
    __syncthreads();  // the last slab has been read
    DSTL_UNROLL
    for (int e = 0; e < 16; ++e) memory_.parts[part()][down(e / 4)][across(e % 4)] = total_[e];
    __syncthreads();
    const auto sum_at = [&](int i, int j) {
      T sum = 0;
      for (const auto& of_part : memory_.parts) sum += of_part[i][j];
      return sum;
    };
    // All are read first, since `use` may branch, and the reads would then wait for each other.
    constexpr int kOwn = kEdge / kWarps;
    const bool is_mirrored = with_mirror && corner_[0] != corner_[1];
    T sums[kOwn], mirrored[kOwn];
    DSTL_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      sums[e] = sum_at(e * kWarps + warp(), lane());
      mirrored[e] = with_mirror ? sum_at(lane(), e * kWarps + warp()) : 0;
    }
    DSTL_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      const int i = e * kWarps + warp(), j = lane();
      use(corner_[0] + i, corner_[1] + j, sums[e]);
      if (is_mirrored) use(corner_[1] + i, corner_[0] + j, mirrored[e]);
    }
  }

 private:
  static_assert(2 * kEdge * kQuads == 4 * kThreads, "a thread loads a quad of four rows");

  static DSTL_DEVICE int own_row(int e) { return threadIdx.x / kQuads + e * (kThreads / kQuads); }
  static DSTL_DEVICE int part() { return threadIdx.x / 64; }
  static DSTL_DEVICE int down(int i) { return threadIdx.x / 8 % 8 + 8 * i; }
  static DSTL_DEVICE int across(int j) { return threadIdx.x % 8 + 8 * j; }

  template <bool Multiplies>
  DSTL_DEVICE void add_slab(int depth) {
    Pack<T, 16> sums{};
#pragma unroll 2
    for (int quad = part(); quad < lesser(kQuads, (depth + 3) / 4); quad += kParts) {
      Quad<T> others[4];
      DSTL_UNROLL
      for (int j = 0; j < 4; ++j) others[j] = memory_.slab[kEdge + across(j)][quad];
      DSTL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Quad<T> own = memory_.slab[down(i)][quad];
        DSTL_UNROLL
        for (int e = 0; e < 16; ++e) {
          const T a = own[e / 4], b = others[e % 4][e / 4];
          sums[4 * i + e % 4] += Multiplies ? a * b : (a - b) * (a - b);
        }
      }
    }
    total_ += sums;
  }

  Memory& memory_;
  Pack<int, 2> corner_;
  Quad<int> rows_;  // that this thread loads
  Pack<T, 16> total_;
};

}  // namespace dstl::cuda
