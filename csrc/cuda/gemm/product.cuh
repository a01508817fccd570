// The one tiled matrix product of the CUDA kernels.
//
// Both operands are depth-major, so a block stages slabs of them with 16-byte loads and no
// transposition. While it multiplies one slab, the next is on its way into registers.
//
// The result is a Tile of 64 × 64 Squares, spread over the registers of the block. Only this file
// knows which thread holds which entry: epilogues visit entries by their row and column.
#pragma once

#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {

constexpr int kSlab = 16;    // the depth that is staged at a time
constexpr int kSquare = 64;  // the edge of a Square

// A depth-major matrix whose pitch is a multiple of 4, or a window on one.
template <class T>
struct Matrix {
  T* data;
  Index pitch, width;

  static Matrix take(Arena& arena, Index depth, Index width) {
    const Index pitch = round_up(width, 4);
    return {arena.take<T>(depth * pitch), pitch, pitch};
  }
  DSTL_DEVICE Matrix from(Index depth, Index across) const {
    return {data + depth * pitch + across, pitch, width - across};
  }
  DSTL_DEVICE T& at(Index depth, Index across) const { return data[depth * pitch + across]; }
  DSTL_DEVICE Quad<T>& quad(Index depth, Index across) const {
    return reinterpret_cast<Quad<T>&>(at(depth, across));
  }
  // As an operand, which is 0 past its width.
  DSTL_DEVICE Quad<T> operator()(Index depth, int across) const {
    return across < width ? quad(depth, across) : Quad<T>{};
  }
};

namespace detail {

// The 256 threads form a 16 × 16 grid, and each holds 4 × 4 neighbouring entries of a square.
constexpr int kGridEdge = kSquare / 4;
DSTL_DEVICE int first_row() { return threadIdx.x / kGridEdge * 4; }
DSTL_DEVICE int first_column() { return threadIdx.x % kGridEdge * 4; }

}  // namespace detail

// This thread's entries of a square.
template <class T>
using Square = Pack<T, 16>;

// Calls visit(index in the Square, row, column) for each of this thread's entries.
template <class Visit>
DSTL_DEVICE void each_entry(Visit visit) {
  DSTL_UNROLL
  for (int i = 0; i < 16; ++i)
    visit(i, detail::first_row() + i / 4, detail::first_column() + i % 4);
}

// The square at the corner of a matrix, whose depth counts the rows.
template <class T>
DSTL_DEVICE Square<T> load_square(Matrix<T> from) {
  Square<T> square;
  each_entry([&](int i, int row, int column) { square[i] = from(row, column - i % 4)[i % 4]; });
  return square;
}
template <class T>
DSTL_DEVICE void store_square(Matrix<T> to, const Square<T>& s) {
  each_entry([&](int i, int row, int column) {
    if (i % 4 == 0) to.quad(row, column) = {s[i], s[i + 1], s[i + 2], s[i + 3]};
  });
}
template <class T>
DSTL_DEVICE void store_transposed(Matrix<T> to, const Square<T>& s) {
  each_entry([&](int i, int row, int column) {
    if (i < 4) to.quad(column, row) = {s[i], s[i + 4], s[i + 8], s[i + 12]};
  });
}

template <class T, int Down, int Across>
struct Tile {
  Square<T> square[Down * Across];

  // For an index that is known only at run time, which must not send the tile to local memory.
  DSTL_DEVICE Square<T> select(int index) const {
    Square<T> chosen = square[0];
    DSTL_UNROLL
    for (int s = 1; s < Down * Across; ++s)
      if (s == index) chosen = square[s];
    return chosen;
  }

  // Calls visit(index of the square, index in the square, row, column).
  template <class Visit>
  static DSTL_DEVICE void each(Visit visit) {
    DSTL_UNROLL
    for (int s = 0; s < Down * Across; ++s)
      each_entry([&](int i, int row, int column) {
        visit(s, i, s / Across * kSquare + row, s % Across * kSquare + column);
      });
  }
};

// Shared memory for two slabs of each operand, in tiles of up to Down × Across squares.
template <class Operand, int Down, int Across>
struct Stage {
  Quad<Operand> left[2][kSlab][Down][detail::kGridEdge];
  Quad<Operand> right[2][kSlab][Across][detail::kGridEdge];
};

// For each k < depth, calls combine(square, index, left[k, row], right[k, column]) for this
// thread's entries of a tile, and after each slab after_slab(that slab of left). Up to the end of
// the last slab k runs on over zeros. The whole block calls this.
template <int Down, int Across, class Operand, int... Capacity, class Combine, class AfterSlab>
DSTL_DEVICE void sweep(Stage<Operand, Capacity...>& stage, Matrix<Operand> left,
                       Matrix<Operand> right, Index depth, Combine combine, AfterSlab after_slab) {
  // A thread moves one quad of each square's slab from global to shared memory.
  const int own_k = threadIdx.x / detail::kGridEdge, own_quad = threadIdx.x % detail::kGridEdge;
  Quad<Operand> next[Down + Across];
  const auto fetch = [&](Index k) {
    DSTL_UNROLL
    for (int s = 0; s < Down + Across; ++s) {
      const int across = (s < Down ? s : s - Down) * kSquare + 4 * own_quad;
      next[s] = k < depth ? (s < Down ? left : right)(k, across) : Quad<Operand>{};
    }
  };
  fetch(own_k);
  __syncthreads();  // the last sweep has left the stage
  int side = 0;
  DSTL_NO_UNROLL
  for (Index first = 0; first < depth; first += kSlab, side ^= 1) {
    // Slower threads may still read the other side. All have left this one, a barrier ago.
    DSTL_UNROLL
    for (int s = 0; s < Down + Across; ++s)
      (s < Down ? stage.left[side][own_k][s] : stage.right[side][own_k][s - Down])[own_quad] =
          next[s];
    __syncthreads();
    fetch(first + kSlab + own_k);
#pragma unroll 8
    for (int k = 0; k < kSlab; ++k) {
      Quad<Operand> a[Down], b[Across];
      DSTL_UNROLL
      for (int s = 0; s < Down; ++s) a[s] = stage.left[side][k][s][detail::first_row() / 4];
      DSTL_UNROLL
      for (int s = 0; s < Across; ++s) b[s] = stage.right[side][k][s][detail::first_column() / 4];
      Tile<Operand, Down, Across>::each([&](int s, int i, int, int) {
        combine(s, i, a[s / Across][i / 4], b[s % Across][i % 4]);
      });
    }
    after_slab(stage.left[side]);
  }
}

// leftᵀ · right, accumulated as Sum.
template <class Sum, int Down, int Across, class Operand, int... Capacity>
DSTL_DEVICE Tile<Sum, Down, Across> multiply(Stage<Operand, Capacity...>& stage,
                                             Matrix<Operand> left, Matrix<Operand> right,
                                             Index depth) {
  Tile<Sum, Down, Across> sum{};
  sweep<Down, Across>(
      stage, left, right, depth,
      [&](int s, int i, Operand a, Operand b) { sum.square[s][i] += Sum(a) * Sum(b); },
      [](const auto&) {});
  return sum;
}

// leftᵀ · right for a tile that is one square wide. Each entry of `left_sums` receives the sum of
// its row of leftᵀ.
template <class T, int Down>
DSTL_DEVICE Tile<T, Down, 1> multiply_and_sum(Stage<T, Down, 1>& stage, Matrix<T> left,
                                              Matrix<T> right, Index depth,
                                              Tile<T, Down, 1>& left_sums) {
  // The 16 threads that hold the same rows each sum one of them, and swap the sums at the end.
  const int own = threadIdx.x % (4 * Down);
  T sum = 0, part = 0;
  Tile<T, Down, 1> product{};
  sweep<Down, 1>(
      stage, left, right, depth, [&](int s, int i, T a, T b) { product.square[s][i] += a * b; },
      [&](const auto& slab) {
        DSTL_UNROLL
        for (int k = 0; k < kSlab; ++k) part += slab[k][own / 4][detail::first_row() / 4][own % 4];
        kahan_add(sum, part);
      });
  const int first_lane = lane() / detail::kGridEdge * detail::kGridEdge;
  left_sums.each([&](int s, int i, int, int) {
    left_sums.square[s][i] =
        i % 4 ? left_sums.square[s][i - 1] : __shfl_sync(~0u, sum, first_lane + 4 * s + i / 4);
  });
  return product;
}

}  // namespace dstl::cuda
