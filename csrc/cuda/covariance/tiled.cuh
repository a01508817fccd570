// CORAL through the d × d matrix M = C_source − C_target, for batches with more rows than features.
//
// A block sums one upper tile of M over some of the rows. A second kernel adds up these partials
// and mirrors them, and a third takes the gradient, a · M.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

constexpr int kCovarianceRun = 256;  // rows that are summed before float64 takes over
constexpr int kCovarianceTile = 64;  // one patch for each warp, which leaves registers for that

template <class F>
using CovarianceProduct = TileProduct<F, kCovarianceTile, true>;
template <class F>
using CovarianceGradientProduct = TileProduct<F, kTileEdge<F>>;

template <class F>
struct Covariances {
  Matrix<F> rows;  // a, the residuals about each domain's mean
  int tiles, splits;
  double* partials;      // [split][row][column], padded to whole tiles
  Matrix<F> difference;  // M, times difference_scale

  DSTL_DEVICE double& at(Index split, Index row, Index column) const {
    const Index padded = Index(tiles) * kCovarianceTile;
    return partials[(split * padded + row) * padded + column];
  }
};

// No entry of M exceeds the larger trace, and so the root of coral_magnitude: see initial_sums.
template <class T>
DSTL_DEVICE T difference_scale(const Call<T>& call) {
  return operand_scale<T>(std::sqrt(call.sums->coral_magnitude));
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    sum_covariances(const __grid_constant__ Call<T> call,
                    const __grid_constant__ Covariances<F> m) {
  using Product = CovarianceProduct<F>;
  const int row = blockIdx.x / m.tiles * kCovarianceTile;
  const int column = blockIdx.x % m.tiles * kCovarianceTile;
  if (call.is_idle() || column < row) return;
  auto& stages = ptx::shared_memory<typename Product::Stages>();
  const double unit = call.groups[0].operand_unit;
  Patch<double> total{};
  DSTL_NO_UNROLL
  for (int domain = kSource; domain <= kTarget; ++domain) {
    const double weight = covariance_weight(call.batch, Domain(domain)) * unit * unit;
    const int rows = int(call.batch.rows[domain]);
    for (int i = blockIdx.y * kCovarianceRun; i < rows; i += m.splits * kCovarianceRun) {
      Matrix<F> run = m.rows.from(domain * int(call.batch.rows[kSource]) + i, 0);
      run.rows = lesser(int(kCovarianceRun), rows - i);
      Patch<T> part[1] = {};
      Product::add(part, stages, run.from(0, row), run.from(0, column), run.rows);
      each_entry(total, [&](int e, int, int) { total[e] += weight * part[0][e]; });
    }
  }
  each_entry(total, [&](int e, int r, int c) {
    m.at(blockIdx.y, row + Product::row(0) + r, column + Product::column(0) + c) = total[e];
  });
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    add_partials(const __grid_constant__ Call<T> call, const __grid_constant__ Covariances<F> m) {
  if (call.is_idle()) return;
  const Index width = m.difference.columns;
  const T scale = difference_scale(call);
  Sums sums{};
  for (Index at = Index(blockIdx.x) * kThreads + threadIdx.x; at < width * width;
       at += Index(gridDim.x) * kThreads) {
    const int row = int(at / width), column = int(at % width);
    if (column < row) continue;
    double entry = 0;
    for (int split = 0; split < m.splits; ++split) entry += m.at(split, row, column);
    F::store(m.difference, row, column, T(entry * scale));
    F::store(m.difference, column, row, T(entry * scale));
    sums.coral += entry * entry * (column == row ? 1 : 2);
  }
  finish_loss(call, sums, blockIdx.x, gridDim.x);
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<F>)
    covariance_gradient(const __grid_constant__ Call<T> call,
                        const __grid_constant__ Covariances<F> m) {
  using Product = CovarianceGradientProduct<F>;
  if (call.is_idle()) return;
  const int row = blockIdx.x * kTileEdge<F>, feature = blockIdx.y * kTileEdge<F>;
  Patch<T> product[Product::kPatches] = {};
  Product::add(product, ptx::shared_memory<typename Product::Stages>(), m.rows.from(row, 0),
               m.difference.from(feature, 0), m.rows.columns);

  const T operand_units = call.groups[0].operand_unit / difference_scale(call);
  const T factor[2] = {covariance_factor(call.batch, *call.constants, kSource) * operand_units,
                       covariance_factor(call.batch, *call.constants, kTarget) * operand_units};
  const T unit = call.constants->layer[0].gradient_unit;
  DSTL_UNROLL
  for (int p = 0; p < Product::kPatches; ++p)
    each_entry(product[p], [&](int e, int r, int c) {
      const int i = row + Product::row(p) + r, k = feature + Product::column(p) + c;
      if (i >= call.batch.total_rows() || k >= call.batch.layer[0].width) return;
      const T own = call.batch.domain_of(i) == kSource ? factor[kSource] : factor[kTarget];
      call.gradient(0, i, k, [&](auto& out) { out = product[p][e] * own * unit; });
    });
}

template <class F>
class CovarianceSum {
 public:
  using T = typename F::Scalar;

  CovarianceSum(Call<T>& call, const Stream& stream, Arena& arena)
      : packed_(call, false, false, arena), m_{} {
    const Batch& batch = call.batch;
    m_.rows = packed_.layer[0].residuals;
    const Index width = m_.rows.columns, padded = round_up(width, kCovarianceTile);
    m_.tiles = int(padded / kCovarianceTile);
    const Index runs = ceil_div(greater(batch.rows[kSource], batch.rows[kTarget]), kCovarianceRun);
    m_.splits = int(lesser(runs, ceil_div(4 * stream.multiprocessors, m_.tiles * (m_.tiles + 1))));
    m_.partials = arena.take<double>(m_.splits * padded * padded);
    m_.difference = Matrix<F>::take(arena, width, width);
    adding_blocks_ = stream.resident_blocks(ceil_div(width * width, kThreads));
    call.sums_of_block = arena.take<double>(adding_blocks_ * kSums);
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    packed_.launch(call, stream);
    stream.launch_with<typename CovarianceProduct<F>::Stages>(
        sum_covariances<F, T>, dim3(m_.tiles * m_.tiles, m_.splits), call, m_);
    stream.launch(add_partials<F, T>, adding_blocks_, kThreads, call, m_);
    if (!call.batch.wants_gradient()) return;
    const dim3 grid(unsigned(ceil_div(m_.rows.rows, kTileEdge<F>)),
                    unsigned(ceil_div(m_.rows.columns, kTileEdge<F>)));
    stream.launch_with<typename CovarianceGradientProduct<F>::Stages>(covariance_gradient<F, T>,
                                                                      grid, call, m_);
  }

 private:
  Packed<F> packed_;
  Covariances<F> m_;
  int adding_blocks_;
};

}  // namespace dstl::cuda
