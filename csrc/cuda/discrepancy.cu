// One pass of a loss: the moments of the features, the constants that follow from them, and then
// the algorithm that the plan names.
#include <algorithm>
#include <optional>

#include "cuda/covariance/tiled.cuh"
#include "cuda/pairs/bandwidth.cuh"
#include "cuda/pairs/differences.cuh"
#include "cuda/pairs/moments.cuh"
#include "cuda/pairs/panels.cuh"

namespace dstl::cuda {
namespace {

// As many components as fit among the parameters of a kernel.
constexpr int kComponentRun = 128;
using ComponentRun = Pack<Component, kComponentRun>;

// Zeroes the counters of a call, and brings some of its components into device memory.
template <class T>
__global__ void __launch_bounds__(kThreads)
    start_call(const __grid_constant__ Call<T> call, int tickets,
               const __grid_constant__ ComponentRun run, int first) {
  if (threadIdx.x == 0) *call.control = {};
  for (int i = threadIdx.x; i < tickets; i += kThreads) call.tickets[i] = 0;
  for (Index c = threadIdx.x; c < call.batch.classes(); c += kThreads) call.tally[c] = {};
  if (threadIdx.x < kComponentRun) call.components[first + threadIdx.x] = run[threadIdx.x];
}

// The launches of a loss in one precision, and the memory that they need.
template <class T>
class Pass {
 public:
  Pass(const LossArgs& args, const Stream& stream, Arena arena)
      : args_(args), stream_(stream), call_{} {
    const auto& [problem, plan, batch, components] = args;
    call_.batch = batch;
    call_.plan = plan;
    call_.weighting = problem.weighting;
    call_.pairs = problem.pairs;
    call_.control = arena.take<Control>(1);
    // A sum is split only if the sums are too few to fill half of the GPU, which bounds their
    // count.
    tickets_ = greater(2, batch.layers) * stream.multiprocessors;
    call_.tickets = arena.take<unsigned>(tickets_);
    call_.tally = arena.take<ClassTally>(batch.classes());
    call_.components = arena.take<Component>(MAX_COMPONENTS);
    call_.constants = arena.take<KernelConstants<T>>(1);
    call_.sums = arena.take<Sums>(1);
    call_.gap = arena.take<T>(batch.layer[0].width);
    for (const Domain domain : {kSource, kTarget}) {
      call_.class_factor[domain] = arena.take<double>(batch.classes());
      for (int l = 0; l < batch.layers; ++l)
        call_.centre[l][domain] = arena.take<Centre<T>>(batch.layer[l].width);
    }
    moments_.emplace(batch, call_.tickets, stream, arena);
    if (plan.algorithm == COVARIANCES)
      covariances_.emplace(call_, stream, arena);
    else if (plan.algorithm == DIFFERENCES)
      rows_.emplace(call_, stream, arena);
    else
      pairs_.emplace(call_, problem, stream, arena);
    radial_blocks_ = stream.resident_blocks(ceil_div(batch.total_rows(), kWarps));
    radial_sums_ = arena.take<double>(radial_blocks_);
    bytes_ = arena.used;
  }

  Index bytes() const { return bytes_; }

  void launch() const {
    const Problem& problem = args_.problem;
    for (int first = 0; first < greater(problem.components, 1); first += kComponentRun) {
      ComponentRun run{};
      std::copy_n(args_.component + first, lesser(kComponentRun, problem.components - first),
                  run.item);
      stream_.launch(start_call<T>, 1, kThreads, call_, tickets_, run, first);
    }
    stream_.launch(find_moments<T>, moments_->feature_blocks + moments_->class_blocks, kThreads,
                   call_, problem, *moments_);
    if (covariances_) covariances_->launch(call_, stream_);
    if (rows_) rows_->launch(call_, stream_);
    if (pairs_) pairs_->launch(call_, stream_);
    for (int l = 0; call_.batch.wants_gradient() && l < problem.kernels; ++l) {
      if (!problem.kernel[l].live) continue;
      stream_.launch(sum_radial_part<T>, radial_blocks_, kThreads, call_, l, radial_sums_);
      stream_.launch(remove_radial_part<T>, radial_blocks_, kThreads, call_, l, radial_sums_);
    }
  }

 private:
  const LossArgs& args_;
  const Stream& stream_;
  Call<T> call_;
  std::optional<MomentsPlan> moments_;
  std::optional<CovarianceSum<T>> covariances_;
  std::optional<RowSum<T>> rows_;
  std::optional<PairSum<T>> pairs_;
  int tickets_, radial_blocks_;
  double* radial_sums_;
  Index bytes_;
};

static_assert(sizeof(Call<double>) + sizeof(ComponentRun) + 32 <= 4096,
              "kernel parameters are limited to 4 KB");

template <class T>
void run(const Device& device, const LossArgs& args, const Allocate& allocate,
         const Stream& stream) {
  const Arena arena = device.separates_arrays ? Arena{0, &allocate}
                                              : Arena{allocate(Pass<T>(args, stream, {}).bytes())};
  Pass<T>(args, stream, arena).launch();
}

}  // namespace

Device::Device(int index) : index(index) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(index));
  check(cudaFuncGetAttributes(&attributes, find_moments<float>));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  check(cudaDeviceGetAttribute(&float64_slowdown, cudaDevAttrSingleToDoublePrecisionPerfRatio,
                               index));
}

void discrepancy(const Device& device, const LossArgs& args, const Allocate& allocate,
                 std::uintptr_t handle) {
  const Stream stream(device, handle);
  args.plan.precision == FLOAT64 ? run<double>(device, args, allocate, stream)
                                 : run<float>(device, args, allocate, stream);
}

}  // namespace dstl::cuda
