// One pass over a batch: the moments of the features, the constants and groups that follow from
// them, the algorithm that the plan names, and the gradient through a live bandwidth.
#pragma once

#include <algorithm>

#include "cuda/pairs/gradient/bandwidth.cuh"
#include "cuda/pairs/prepare/groups.cuh"
#include "cuda/pairs/prepare/moments.cuh"

namespace dstl::cuda {

// As many components as fit among the parameters of a kernel.
constexpr int kComponentRun = 128;
using ComponentRun = Pack<Component, kComponentRun>;
static_assert(sizeof(Call<double>) + sizeof(ComponentRun) + 32 <= 4096,
              "kernel parameters are limited to 4 KB");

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

// The launches before and after an algorithm's own, and the memory that they need.
template <class T>
class Pass {
 public:
  Pass(const LossArgs& args, const Stream& stream, Arena& arena)
      : args_(args),
        stream_(stream),
        seeks_groups_(args.plan.algorithm == TILES && args.problem.kernels > 0 &&
                      args.problem.coral_weight == 0),
        // A sum is split only if the sums are too few to fill half of the GPU, which bounds their
        // count.
        tickets_(greater(2, args.batch.layers) * stream.multiprocessors),
        radial_blocks_(stream.resident_blocks(ceil_div(args.batch.total_rows(), kWarps))),
        radial_sums_(arena.take<double>(radial_blocks_)),
        call_(take_call(arena)),
        moments_(args.problem, args.batch, call_.tickets, stream, arena) {}

  Call<T>& call() { return call_; }

  template <class Algorithm>
  void launch(const Algorithm& algorithm) const {
    const Problem& problem = args_.problem;
    for (int first = 0; first < greater(problem.components, 1); first += kComponentRun) {
      ComponentRun run{};
      std::copy_n(args_.component + first, lesser(kComponentRun, problem.components - first),
                  run.item);
      stream_.launch(start_call<T>, 1, kThreads, call_, tickets_, run, first);
    }
    stream_.launch(find_moments<T>, moments_.feature_blocks + moments_.class_blocks, kThreads,
                   call_, problem, moments_);
    if (seeks_groups_) stream_.launch(find_groups<T>, call_.batch.layers, kThreads, call_);
    algorithm.launch(call_, stream_);
    for (int l = 0; call_.batch.wants_gradient() && l < problem.kernels; ++l) {
      if (!problem.kernel[l].live) continue;
      stream_.launch(sum_radial_part<T>, radial_blocks_, kThreads, call_, l, radial_sums_);
      stream_.launch(remove_radial_part<T>, radial_blocks_, kThreads, call_, l, radial_sums_);
    }
  }

 private:
  Call<T> take_call(Arena& arena) const {
    const Batch& batch = args_.batch;
    Call<T> call{};
    call.batch = batch;
    call.plan = args_.plan;
    call.weighting = args_.problem.weighting;
    call.pairs = args_.problem.pairs;
    call.control = arena.take<Control>(1);
    call.tickets = arena.take<unsigned>(tickets_);
    call.tally = arena.take<ClassTally>(batch.classes());
    for (double*& factor : call.class_factor) factor = arena.take<double>(batch.classes());
    call.components = arena.take<Component>(MAX_COMPONENTS);
    call.moments = arena.take<Moments>(batch.layers);
    call.constants = arena.take<KernelConstants<T>>(1);
    call.sums = arena.take<Sums>(1);
    call.groups = arena.take<Groups<T>>(batch.layers);
    const int groups = seeks_groups_ ? MAX_GROUPS : kDomainGroups;
    for (int l = 0; l < batch.layers; ++l)
      call.centres[l] = arena.take<Centre<T>>(groups * batch.layer[l].width);
    return call;
  }

  const LossArgs& args_;
  const Stream& stream_;
  bool seeks_groups_;
  int tickets_, radial_blocks_;
  double* radial_sums_;
  Call<T> call_;
  MomentsPlan moments_;
};

// Lays out the workspace once to measure it and once for real, and queues the pass. `more` goes to
// the algorithm's constructor.
template <class Algorithm, class... More>
void run_pass(const Device& device, const LossArgs& args, const Allocate& allocate,
              std::uintptr_t handle, const More&... more) {
  const Stream stream(device, handle);
  const auto lay_out = [&](Arena arena, bool launches) {
    Pass<typename Algorithm::T> pass(args, stream, arena);
    const Algorithm algorithm(pass.call(), more..., stream, arena);
    if (launches) pass.launch(algorithm);
    return arena.used;
  };
  lay_out(device.separates_arrays ? Arena{0, &allocate} : Arena{allocate(lay_out({}, false))},
          true);
}

}  // namespace dstl::cuda
