#include "cpu/convlstm/gate.h"

#include "cpu/entry_points.h"

namespace dstl::DSTL_ISA {
namespace {

// The size of `cell` past which the step's dozen such tensors have to come from memory.
constexpr Index kMaxCachedBytes = 1 << 20;

template <class T>
void run(const GateStepArgs& step, ThreadTeam team) {
  const Index plane = step.channels * step.length;
  team = team.for_work(step.batch * plane * GateStep<T>::kCellOperations);
  // Threads take whole samples, unless there are too few to share out evenly.
  const bool splits_samples = step.batch < 4 * team.threads && step.batch % team.threads &&
                              team.for_work(plane * GateStep<T>::kCellOperations / 4).threads > 1;
  const ThreadTeam across = splits_samples ? ThreadTeam::alone() : team;
  const ThreadTeam within = splits_samples ? team : ThreadTeam::alone();

  Scratch scratch;
  std::vector<GateStep<T>> workers;
  for (int thread = 0; thread < across.threads; ++thread)
    workers.emplace_back(step.channels, step.length, step.taps, (const T*)step.value.weight, within,
                         scratch);

  const StepTensors &value = step.value, &gradient = step.gradient;
  const Index bytes = step.batch * plane * sizeof(T);
  if (step.is_backward())
    prefer_huge_pages(gradient.gates, kGates * bytes), prefer_huge_pages(gradient.cell, bytes);
  else
    prefer_huge_pages(value.hidden, bytes), prefer_huge_pages(value.next_cell, bytes);

  const bool outgrows_cache = bytes > kMaxCachedBytes;
  across.each_run(step.batch, 1, [&](Span sample, int thread) {
    Prefetcher<T> ahead;
    const auto of = [&](void* tensor, Index planes = 1) -> T* {
      if (!tensor) return nullptr;
      T* const own = static_cast<T*>(tensor) + sample.begin * planes * plane;
      // The next sample's gates are pooled before any of its cells is reached. The rest is first
      // touched row by row.
      const Index distance = tensor == value.gates ? planes * plane : step.length;
      if (outgrows_cache && sample.end < step.batch) ahead.add(own + distance, planes, plane);
      return own;
    };
    if (step.is_backward())
      workers[thread].backward(of(value.gates, kGates), of(value.cell), of(gradient.hidden),
                               of(gradient.next_cell), of(gradient.gates, kGates),
                               of(gradient.cell), ahead);
    else
      workers[thread].forward(of(value.gates, kGates), of(value.cell), of(value.hidden),
                              of(value.next_cell), ahead);
  });

  if (step.is_backward())
    sum_partials<T>(workers, gradient.weight, kGates * kPools * step.taps,
                    [](const auto& worker, Index i) { return worker.weight_gradient(i); });
}

}  // namespace

void step(const GateStepArgs& step, ThreadTeam team) {
  step.dtype == DType::kFloat64 ? run<double>(step, team) : run<float>(step, team);
}

}  // namespace dstl::DSTL_ISA
