// CORAL through the d × d matrix M = C_source − C_target, for batches with more rows than features.
//
// A block sums one upper tile of M over some of the rows. A second kernel adds up these partials
// and mirrors them, and a third takes the gradient, a · M.
#pragma once

#include "cuda/gemm/pack.cuh"

namespace dstl::cuda {

constexpr int kCovarianceRun = 256;  // rows that are summed before float64 takes over

template <class T>
struct Covariances {
  Packed<T> z;
  int tiles, splits;
  double* partials;      // [split][row][column], padded to whole tiles
  Matrix<T> difference;  // M

  DSTL_DEVICE double& at(Index split, Index row, Index column) const {
    const Index padded = Index(tiles) * kSquare;
    return partials[(split * padded + row) * padded + column];
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_covariances(const __grid_constant__ Call<T> call,
                    const __grid_constant__ Covariances<T> m) {
  const Index row = blockIdx.x / m.tiles * kSquare;
  const Index column = blockIdx.x % m.tiles * kSquare;
  if (call.is_idle() || column < row) return;
  __shared__ Stage<T, 1, 1> stage;
  Square<double> total{};
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double weight = covariance_weight(call.batch, Domain(domain));
    const Index rows = call.batch.rows[domain];
    for (Index i = blockIdx.y * kCovarianceRun; i < rows; i += m.splits * kCovarianceRun) {
      const Matrix<T> z = m.z.by_feature.from(domain * call.batch.rows[kSource] + i, 0);
      const auto run = multiply<T, 1, 1>(stage, z.from(0, row), z.from(0, column),
                                         lesser<Index>(kCovarianceRun, rows - i));
      each_entry([&](int e, int, int) { total[e] += weight * run.square[0][e]; });
    }
  }
  each_entry([&](int e, int r, int c) { m.at(blockIdx.y, row + r, column + c) = total[e]; });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_partials(const __grid_constant__ Call<T> call, const __grid_constant__ Covariances<T> m) {
  if (call.is_idle()) return;
  const Index width = m.difference.width;
  Sums sums{};
  for (Index at = Index(blockIdx.x) * kThreads + threadIdx.x; at < width * width;
       at += Index(gridDim.x) * kThreads) {
    const Index row = at / width, column = at % width;
    if (column < row) continue;
    double entry = 0;
    for (int split = 0; split < m.splits; ++split) entry += m.at(split, row, column);
    m.difference.at(row, column) = m.difference.at(column, row) = T(entry);
    sums.coral += entry * entry * (column == row ? 1 : 2);
  }
  finish_loss(call, sums, blockIdx.x, gridDim.x);
}

template <class T, int Edge>
__global__ void __launch_bounds__(kThreads)
    covariance_gradient(const __grid_constant__ Call<T> call,
                        const __grid_constant__ Covariances<T> m) {
  if (call.is_idle()) return;
  __shared__ Stage<T, Edge, 1> stage;
  const Index width = call.batch.layer[0].width;
  const Index row = Index(blockIdx.x) * Edge * kSquare, feature = blockIdx.y * kSquare;
  const auto product =
      multiply<T, Edge, 1>(stage, m.z.by_row.from(0, row), m.difference.from(0, feature), width);
  const T factor[2] = {covariance_factor(call.batch, *call.constants, kSource),
                       covariance_factor(call.batch, *call.constants, kTarget)};
  const T unit = call.constants->layer[0].gradient_unit;
  product.each([&](int s, int e, int r, int c) {
    const Index i = row + r, k = feature + c;
    if (i >= call.batch.total_rows() || k >= width) return;
    const T own = call.batch.domain_of(i) == kSource ? factor[kSource] : factor[kTarget];
    call.gradient(0, i, k, [&](auto& out) { out = product.square[s][e] * own * unit; });
  });
}

template <class T>
class CovarianceSum {
 public:
  CovarianceSum(Call<T>& call, const Stream& stream, Arena& arena) : m_{} {
    const Batch& batch = call.batch;
    const Index width = batch.layer[0].width, padded = round_up(width, kSquare);
    rows_ = round_up(batch.total_rows(), kWarp);
    m_.z.by_feature = Matrix<T>::take(arena, rows_, width);
    if (batch.wants_gradient()) m_.z.by_row = Matrix<T>::take(arena, width, rows_);
    m_.tiles = int(padded / kSquare);
    const Index runs = ceil_div(greater(batch.rows[kSource], batch.rows[kTarget]), kCovarianceRun);
    m_.splits = int(lesser(runs, ceil_div(4 * stream.multiprocessors, m_.tiles * (m_.tiles + 1))));
    m_.partials = arena.take<double>(m_.splits * padded * padded);
    m_.difference = Matrix<T>::take(arena, round_up(width, 4), width);
    adding_blocks_ = stream.resident_blocks(ceil_div(width * width, kThreads));
    call.sums_of_block = arena.take<Sums>(adding_blocks_);
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    launch_pack(call, 0, m_.z, rows_, stream);
    stream.launch(sum_covariances<T>, dim3(m_.tiles * m_.tiles, m_.splits), kThreads, call, m_);
    stream.launch(add_partials<T>, adding_blocks_, kThreads, call, m_);
    if (!call.batch.wants_gradient()) return;
    constexpr int kEdge = sizeof(T) == 4 ? 2 : 1;
    const dim3 grid(unsigned(ceil_div(rows_, kEdge * kSquare)), m_.tiles);
    stream.launch(covariance_gradient<T, kEdge>, grid, kThreads, call, m_);
  }

 private:
  Covariances<T> m_;
  Index rows_;
  int adding_blocks_;
};

}  // namespace dstl::cuda
