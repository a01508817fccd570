// Just enough of CUDA to run the kernels' real source on a CPU.
//
// Blocks run one after another, and a block's threads run as fibers, each as far as it can before
// the next has a turn. A barrier that not all threads reach is an error. This cannot show a missing
// fence, or anything about speed.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
struct Stream {
  bool falling;  // the order of blocks and threads
  bool dry;      // whether launches are only checked and counted
  int launches;
};

// False if the block deadlocked.
bool run_grid(const std::function<void()>& thread, bool falling);
bool block_barrier(bool vote);
std::uint64_t exchange_in_warp(std::uint64_t value, int from_lane);
}  // namespace emulation

inline void __syncthreads() { emulation::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulation::block_barrier(vote); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned, T value, int from_lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::exchange_in_warp(bits, from_lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ step);
}

#define __expf std::exp  // glibc declares that name
inline float __fdividef(float x, float y) { return x / y; }

inline void atomicOr(int* at, int bits) { *at |= bits; }
inline unsigned atomicInc(unsigned* at, unsigned last) {
  const unsigned before = *at;
  *at = before >= last ? 0 : before + 1;
  return before;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrSingleToDoublePrecisionPerfRatio };
using cudaStream_t = emulation::Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "threads wait at different barriers" : "bad launch size";
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}
// Device k has k multiprocessors. Small GPUs are slow in float64, and large ones are not.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? device : device < 100 ? 64 : 2;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (gridDim.x < 1 || gridDim.x > INT32_MAX || gridDim.y < 1 || gridDim.y > 65535 ||
      gridDim.z < 1 || gridDim.z > 65535 || blockDim.x < 1 || blockDim.x > 1024 || blockDim.x % 32)
    return cudaErrorInvalidConfiguration;
  ++config->stream->launches;
  if (config->stream->dry) return cudaSuccess;
  const bool finished = emulation::run_grid([&] { kernel(arguments...); }, config->stream->falling);
  return finished ? cudaSuccess : cudaErrorLaunchFailure;
}
