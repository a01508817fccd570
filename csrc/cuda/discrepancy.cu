// From a plan to the algorithm that it names, in the format that its precision and the GPU allow.
#include "cuda/covariance/tiled.cuh"
#include "cuda/pairs/blocks.cuh"
#include "cuda/pairs/differences/small.cuh"
#include "cuda/pairs/pass.cuh"
#include "cuda/pairs/planes/sum.cuh"
#include "cuda/pairs/products/narrow.cuh"
#include "cuda/pairs/products/sum.cuh"
#include "cuda/pairs/products/wide.cuh"

namespace dstl::cuda {
namespace {

// Calls visit(a format that has the full precision of the plan).
template <class Visit>
void with_full_format(const Plan& plan, bool on_tensor_cores, Visit visit) {
  if (plan.precision == FLOAT64) return visit(Fma<double>{});
  on_tensor_cores ? visit(Split{}) : visit(Fma<float>{});
}

// Runs the pass and returns true, if the rows are narrow enough for that many steps.
template <class F, int Steps>
bool try_narrow(const LossArgs& args, const Allocate& allocate, const Stream& stream) {
  if (!NarrowRegions<F, Steps>::suit(args, stream.device)) return false;
  run_pass<ProductSum<NarrowRegions<F, Steps>>>(args, allocate, stream);
  return true;
}

// Only tensor cores have the registers for narrow rows and for large tiles.
template <class F>
void sum_by_products(const LossArgs& args, const Allocate& allocate, const Stream& stream) {
  if constexpr (F::kUsesTensorCores) {
    if (try_narrow<F, 2>(args, allocate, stream) || try_narrow<F, 5>(args, allocate, stream) ||
        try_narrow<F, 8>(args, allocate, stream))
      return;
    if (!stream.device.is_sm_75 && suits_large_tiles<F>(args.batch, stream))
      return run_pass<ProductSum<TiledRegions<F, kLargeTile>>>(args, allocate, stream);
  }
  run_pass<ProductSum<TiledRegions<F, kSmallTile>>>(args, allocate, stream);
}

}  // namespace

Device::Device(int index) : index(index) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(index));
  check(cudaFuncGetAttributes(&attributes, survey_batch<float>));
  // The code's own target counts, since a later GPU may be running code that was built for sm_75.
  is_sm_75 = attributes.ptxVersion < 80;
  overlaps_launches = attributes.ptxVersion >= 90;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
  check(cudaDeviceGetAttribute(&float64_slowdown, cudaDevAttrSingleToDoublePrecisionPerfRatio,
                               index));
}

void Device::reserve_shared_memory(const void* kernel, int bytes) const {
  const std::lock_guard lock(mutex_);
  if (reserved_.count(kernel)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  reserved_.insert(kernel);
}

void discrepancy(const Device& device, LossArgs args, bool on_tensor_cores,
                 const Multiply& multiply, const Allocate& allocate, std::uintptr_t handle) {
  const Plan& plan = args.plan;
  if (plan.algorithm == SETS) return sum_sets(device, args, allocate, handle);
  const Stream stream(device, handle);
  // The rule for smooth kernels relies on source and target rows that alternate.
  if (args.problem.weighting == BY_GROUP) args.problem.kernel[0].traits.is_smooth = false;
  if (plan.algorithm == PLANES) return run_pass<PlaneSum>(args, allocate, stream);
  if (on_tensor_cores && plan.algorithm == TILES && plan.precision == HALF_PRODUCTS)
    return multiply ? run_pass<ProductSum<WideRegions>>(args, allocate, stream, multiply)
                    : sum_by_products<Half>(args, allocate, stream);
  with_full_format(plan, on_tensor_cores, [&](auto format) {
    using F = decltype(format);
    if (plan.algorithm == DIFFERENCES)
      return run_pass<RowSum<typename F::Scalar>>(args, allocate, stream);
    if (plan.algorithm == COVARIANCES) return run_pass<CovarianceSum<F>>(args, allocate, stream);
    sum_by_products<F>(args, allocate, stream);
  });
}

void sum_blocks(const Device& device, LossArgs args, const Bins& bins, bool on_tensor_cores,
                const Allocate& allocate, std::uintptr_t handle) {
  const Stream stream(device, handle);
  // Each scale is summed by itself, however narrow. So near pairs need their distances right, as
  // they do under a kernel that is not smooth.
  args.problem.kernel[0].traits.is_smooth = false;
  with_full_format(args.plan, on_tensor_cores && !device.is_sm_75, [&](auto format) {
    using F = decltype(format);
    run_pass<BlockSums<F, F::kUsesTensorCores ? kLargeTile : kSmallTile>>(args, allocate, stream,
                                                                          bins);
  });
}

}  // namespace dstl::cuda
