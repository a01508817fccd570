// Runs single twins on one warp, for tests/test_cuda_twins.py to call through ctypes.
#include "cuda/runtime/ptx.cuh"

using namespace dstl::cuda;

template <class Thread>
static void on_a_warp(emulation::Stream* stream, Thread thread) {
  emulation::stream = stream;
  gridDim = 1;
  blockDim = emulation::kWarp;
  emulation::run_grid([&] { thread(threadIdx.x); }, 0);
}

#pragma GCC visibility push(default)
extern "C" {

// Each argument holds the registers of all lanes.
void probe_mma(emulation::Stream* stream, float (*c)[4], const ptx::Matrices* a,
               const unsigned (*b)[2]) {
  on_a_warp(stream, [&](int l) { ptx::mma(c[l], a[l], b[l][0], b[l][1]); });
}

void probe_ldmatrix(emulation::Stream* stream, ptx::Matrices* to, const char* const* rows,
                    bool transposes) {
  on_a_warp(stream, [&](int l) {
    to[l] = transposes ? ptx::load_matrices<true>(rows[l]) : ptx::load_matrices<false>(rows[l]);
  });
}

void probe_copy(emulation::Stream* stream, char* const* to, const char* from, int pending) {
  on_a_warp(stream, [&](int l) {
    ptx::copy_async(to[l], from, true);
    ptx::commit_copies();
    ptx::wait_for_copies(pending);
  });
}

void probe_wait(emulation::Stream* stream) {
  on_a_warp(stream, [](int) { ptx::wait_for_copies(0); });
}
}
#pragma GCC visibility pop
