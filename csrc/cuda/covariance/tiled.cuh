// CORAL through the d × d matrix M = C_source − C_target, for batches with more rows than features.
//
// A block sums one upper tile of M over some of the rows. A second kernel adds up these partials
// and mirrors them, and a third takes the gradient, a · M.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

constexpr int kMostRun = 256;  // rows that are summed before float64 takes over

// A small tile leaves registers for that.
template <class F>
using CovarianceProduct = TileProduct<F, kSmallTile, true>;

template <class F>
struct Covariances {
  using T = typename F::Scalar;

  Matrix<F> rows;  // a, the residuals about each domain's mean
  const Groups<T>* of_rows;
  int tiles, splits, run;
  double* partials;      // [split][row][column], padded to whole tiles
  Matrix<F> difference;  // M, scaled as an operand

  DSTL_DEVICE double& at(Index split, Index row, Index column) const {
    const Index padded = Index(tiles) * kSmallTile;
    return partials[(split * padded + row) * padded + column];
  }
};

// No entry of M exceeds the larger trace, and so the root of coral_magnitude: see initial_sums.
template <class F, class T>
DSTL_DEVICE OperandScale<T> difference_scale(const Call<T>& call) {
  return operand_scale<F>(T(std::sqrt(greater(call.sums->coral_magnitude, 1e-20))));
}

// The grid's axes are the tiles and the splits of the rows.
template <class F, class T>
__global__ void __launch_bounds__(kThreads, 2)
    sum_covariances(const __grid_constant__ Call<T> call,
                    const __grid_constant__ Covariances<F> m) {
  ptx::follow_previous_launch();
  using Product = CovarianceProduct<F>;
  const int row = blockIdx.x / m.tiles * kSmallTile, column = blockIdx.x % m.tiles * kSmallTile;
  if (call.is_idle() || column < row) return;
  auto& stages = ptx::shared_memory<typename Product::template Stages<true>>();
  const int source_runs = int(ceil_div(call.batch.rows[kSource], m.run));
  const int runs = source_runs + int(ceil_div(call.batch.rows[kTarget], m.run));
  const double unit = m.of_rows->operand_unit;
  Fragment<double> total[Product::kFragments] = {};
  DSTL_NO_UNROLL
  for (int number = blockIdx.y; number < runs; number += m.splits) {
    const Domain domain = number < source_runs ? kSource : kTarget;
    const int first = (number - domain * source_runs) * m.run;
    const Matrix<F> run = m.rows.from(domain * target_start(call.batch) + first, 0);
    const int depth = lesser(m.run, int(call.batch.rows[domain]) - first);
    Fragment<T> part[Product::kFragments] = {};
    Product::add(part, stages, run.from(0, row), run.from(0, column), depth);
    const double weight = covariance_weight(call.batch, domain) * unit * unit;
    DSTL_UNROLL
    for (int f = 0; f < Product::kFragments; ++f)
      each_entry([&](int e, int, int) { total[f][e] += weight * part[f][e]; });
  }
  DSTL_UNROLL
  for (int f = 0; f < Product::kFragments; ++f)
    PlainTile<double>{&m.at(blockIdx.y, row, column), m.tiles * kSmallTile}.store(
        Product::row(f), Product::column(f), total[f]);
}

// A team of threads owns an entry, and each adds up about this many of its splits.
constexpr int kOwnSplits = 8;

template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    add_partials(const __grid_constant__ Call<T> call, const __grid_constant__ Covariances<F> m) {
  ptx::follow_previous_launch();
  if (call.is_idle()) return;
  const Team team = Team::covering(m.splits / kOwnSplits, kWarp);
  const Index width = m.difference.columns;
  const T scale = difference_scale<F>(call).scale;
  SumsPack sums{};
  // The entries come in whole blocks, since the width is in whole steps.
  for (Index at = Index(blockIdx.x) * team.teams() + team.index(); at < width * width;
       at += Index(gridDim.x) * team.teams()) {
    const int row = int(at / width), column = int(at % width);
    Pack<double, 1> entry{};
    each_loaded<kOwnSplits>(
        team.rank(), column < row ? 0 : m.splits, team.size,
        [&](int split) { return m.at(split, row, column); },
        [&](int, double part) { entry[0] += part; });
    team.reduce(entry);
    if (column < row || team.rank() != 0) continue;
    F::store(m.difference, row, column, T(entry[0] * scale));
    F::store(m.difference, column, row, T(entry[0] * scale));
    sums[1] += entry[0] * entry[0] * (column == row ? 1 : 2);
  }
  finish_loss(call, sums, gridDim.x);
}

template <class F, int Stages = kStages>
union CovarianceGradientMemory {
  typename CovarianceProduct<F>::template Stages<false, Stages> stages;
  ParkedTile<typename F::Scalar, kSmallTile> parked;
};

template <class F, class T>
__global__ void __launch_bounds__(kThreads, CovarianceProduct<F>::kResidentBlocks)
    covariance_gradient(const __grid_constant__ Call<T> call,
                        const __grid_constant__ Covariances<F> m) {
  ptx::follow_previous_launch();
  using Product = CovarianceProduct<F>;
  using Quads = TileQuads<kSmallTile>;
  if (call.is_idle()) return;
  auto& memory = ptx::shared_memory<CovarianceGradientMemory<F>>();
  // Neighbouring blocks share their rows, which then come from the cache.
  const int row = blockIdx.x / m.tiles * kSmallTile, feature = blockIdx.x % m.tiles * kSmallTile;
  Fragment<T> products[Product::kFragments] = {};
  Product::add(products, memory.stages, m.rows.from(row, 0), m.difference.from(feature, 0),
               m.rows.columns);
  Product::park(products, memory.parked.view());
  __syncthreads();

  const T operand_units = m.of_rows->operand_unit * difference_scale<F>(call).unit;
  const T factors[] = {covariance_factor(call.batch, *call.constants, kSource) * operand_units,
                       covariance_factor(call.batch, *call.constants, kTarget) * operand_units};
  const T unit = call.constants->layer[0].gradient_unit;
  const int k = feature + Quads::column();
  DSTL_UNROLL
  for (int q = 0; q < Quads::kPerThread; ++q) {
    const int i = row_in_order(call.batch, row + Quads::row(q));
    if (i < 0 || k >= call.batch.layer[0].width) return;
    const T factor = call.batch.domain_of(i) == kSource ? factors[kSource] : factors[kTarget];
    call.store_gradient(
        0, i, k, memory.parked.view().quad(Quads::row(q), Quads::column()) * factor * unit, false);
  }
}

template <class F>
class CovarianceSum {
 public:
  using T = typename F::Scalar;

  CovarianceSum(Call<T>& call, const Survey& survey, const Stream& stream, Arena& arena)
      : packed_(call, survey.problem, {kSmallTile}, false, arena), m_{} {
    const Batch& batch = call.batch;
    m_.rows = packed_.layer[0].residuals;
    m_.of_rows = packed_.layer[0].groups;
    const Index width = m_.rows.columns, padded = round_up(width, kSmallTile);
    m_.tiles = int(padded / kSmallTile);
    const Index most_splits =
        greater<Index>(1, 4 * stream.multiprocessors / (m_.tiles * (m_.tiles + 1)));
    m_.run = int(lesser<Index>(round_up(ceil_div(batch.total_rows(), most_splits), 2 * kSmallTile),
                               kMostRun));
    const Index runs =
        ceil_div(batch.rows[kSource], m_.run) + ceil_div(batch.rows[kTarget], m_.run);
    m_.splits = int(lesser(runs, most_splits));
    m_.partials = arena.take<double>(m_.splits * padded * padded);
    m_.difference = Matrix<F>::take(arena, padded, width);
    const Index adders = width * width * Team::covering(m_.splits / kOwnSplits, kWarp).size;
    adding_blocks_ = stream.resident_blocks(adders / kThreads);
    call.sums_of_block = arena.take<SumsPack>(adding_blocks_);
  }

  void launch(const Call<T>& call, const Survey& survey, const Stream& stream) const {
    packed_.launch(call, survey, stream);
    stream.launch_with<typename CovarianceProduct<F>::template Stages<true>,
                       typename CovarianceProduct<F>::template Stages<true, 1>>(
        sum_covariances<F, T>, dim3(m_.tiles * m_.tiles, m_.splits), call, m_);
    stream.launch(add_partials<F, T>, adding_blocks_, kThreads, call, m_);
    if (!call.batch.wants_gradient()) return;
    stream.launch_with<CovarianceGradientMemory<F>, CovarianceGradientMemory<F, 1>>(
        covariance_gradient<F, T>, unsigned(packed_.rows / kSmallTile * m_.tiles), call, m_);
  }

 private:
  Packed<F> packed_;
  Covariances<F> m_;
  int adding_blocks_;
};

}  // namespace dstl::cuda
