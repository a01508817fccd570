// From a plan to the algorithm that it names, in the format that its precision and the GPU allow.
#include "cuda/covariance/tiled.cuh"
#include "cuda/pairs/differences.cuh"
#include "cuda/pairs/pass.cuh"
#include "cuda/pairs/tile_sum.cuh"
#include "cuda/permutations/columns.cuh"

namespace dstl::cuda {
namespace {

// Calls visit(a format that has the full precision of the plan).
template <class Visit>
void with_full_format(const Plan& plan, bool on_tensor_cores, Visit visit) {
  if (plan.precision == FLOAT64) return visit(Fma<double>{});
  on_tensor_cores ? visit(Split{}) : visit(Fma<float>{});
}

}  // namespace

Device::Device(int index) : index(index) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(index));
  check(cudaFuncGetAttributes(&attributes, find_moments<float>));
  // The code's own target counts, since a later GPU may be running code that was built for sm_75.
  has_tensor_cores = attributes.ptxVersion >= 80;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  check(cudaDeviceGetAttribute(&float64_slowdown, cudaDevAttrSingleToDoublePrecisionPerfRatio,
                               index));
}

void Device::reserve_shared_memory(const void* kernel, int bytes) const {
  const std::lock_guard lock(mutex_);
  if (reserved_.count(kernel)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  reserved_.insert(kernel);
}

void discrepancy(const Device& device, const LossArgs& args, bool on_tensor_cores,
                 const Allocate& allocate, std::uintptr_t stream) {
  const Plan& plan = args.plan;
  if (on_tensor_cores && plan.algorithm == TILES && plan.precision == HALF_PRODUCTS)
    return run_pass<TileSum<Half>>(device, args, allocate, stream, args.problem);
  with_full_format(plan, on_tensor_cores, [&](auto format) {
    using F = decltype(format);
    if (plan.algorithm == DIFFERENCES)
      run_pass<RowSum<typename F::Scalar>>(device, args, allocate, stream);
    else if (plan.algorithm == COVARIANCES)
      run_pass<CovarianceSum<F>>(device, args, allocate, stream);
    else
      run_pass<TileSum<F>>(device, args, allocate, stream, args.problem);
  });
}

void sum_columns(const Device& device, const LossArgs& args, const ColumnArgs& columns,
                 bool on_tensor_cores, const Allocate& allocate, std::uintptr_t stream) {
  with_full_format(args.plan, on_tensor_cores, [&](auto format) {
    run_pass<ColumnSum<decltype(format)>>(device, args, allocate, stream, columns);
  });
}

}  // namespace dstl::cuda
