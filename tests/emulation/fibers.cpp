// The scheduler behind cuda_runtime.h.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <memory>

namespace emulation {
namespace {

constexpr int kStackBytes = 64 << 10;

// Opens when `size` threads have arrived. A thread is at most one opening ahead of the slowest.
struct Barrier {
  unsigned arrived = 0, openings = 0;
};

struct Warp : Barrier {
  void* operands[kWarp];
  WarpInstruction instruction;
};

using Context = void* [5];

struct Fiber {
  Context resume;
  const Barrier* waits_at;
  unsigned waits_for;
  bool finished;
  std::unique_ptr<char[]> stack;
};

Fiber fibers[kMostThreads];
Context launcher;
const std::function<void()>* thread_body;
Barrier block;
Warp warps[kMostThreads / kWarp];
bool votes[2];
alignas(128) char shared_memory[kMostSharedBytes];
std::size_t shared_bytes;

// ucontext only sets a stack up: its switches make a system call, and the compiler's own do not.
[[noreturn]] __attribute__((noinline)) void jump(Context to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

bool can_run(const Fiber& fiber) {
  return !fiber.finished && (!fiber.waits_at || fiber.waits_at->openings >= fiber.waits_for);
}

// A warp runs until it is stuck before the next one starts, which is the most that warps can drift.
// When no thread can run, the launcher goes on.
void yield() {
  const unsigned own = threadIdx.x, step = stream->falling ? -1 : 1;
  const auto try_thread = [&](unsigned t) {
    if (!can_run(fibers[t])) return false;
    threadIdx.x = t;
    switch_context(fibers[own].resume, fibers[t].resume);
    return true;
  };
  for (unsigned i = 1; i <= kWarp; ++i)
    if (try_thread(own / kWarp * kWarp + (own + i * step) % kWarp)) return;
  const unsigned threads = blockDim.x,
                 edge = stream->falling ? own / kWarp * kWarp : own | (kWarp - 1);
  for (unsigned i = 1; i <= threads; ++i)
    if (try_thread((edge + threads + i * step) % threads)) return;
  switch_context(fibers[own].resume, launcher);
}

[[noreturn]] void fiber_main() {
  switch_context(fibers[threadIdx.x].resume, launcher);
  for (;;) {
    (*thread_body)();
    fibers[threadIdx.x].finished = true;
    yield();
  }
}

__attribute__((noinline)) void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  fiber.stack.reset(new char[kStackBytes]);
  context.uc_stack.ss_sp = fiber.stack.get();
  // Stacks whose tops lie a power of two apart would all compete for the same lines of the cache.
  context.uc_stack.ss_size = kStackBytes - (&fiber - fibers) % kWarp * 384;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(launcher)) setcontext(&context);
}

// Returns whether this thread opens the barrier. It must then yield too, so that the order holds.
bool arrive(Barrier& barrier, unsigned size) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waits_at = &barrier;
  fiber.waits_for = barrier.openings + 1;
  if (++barrier.arrived < size) return false;
  barrier = {0, fiber.waits_for};
  return true;
}

void run_block() {
  const int threads = blockDim.x;
  for (int t = 0; t < threads; ++t) {
    threadIdx.x = t;
    if (!fibers[t].stack) create(fibers[t]);
    fibers[t].finished = false;
    fibers[t].waits_at = nullptr;
  }
  restart_copy_phases();
  std::memset(shared_memory, 0xff, shared_bytes);  // NaN as any float
  threadIdx.x = stream->falling ? threads - 1 : 0;
  switch_context(launcher, fibers[threadIdx.x].resume);

  bool finished = true;
  for (int t = 0; t < threads; ++t) finished &= fibers[t].finished;
  if (finished) return;
  fail("threads wait at different barriers");
  for (Fiber& fiber : fibers) fiber.stack.reset();
  for (Warp& warp : warps) warp = {};
  block = {};
}

}  // namespace

bool run_grid(const std::function<void()>& thread, std::size_t dynamic_shared_bytes) {
  thread_body = &thread;
  shared_bytes = dynamic_shared_bytes;
  failure = nullptr;
  const std::uint64_t blocks = std::uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  for (std::uint64_t i = 0; i < blocks && !failure; ++i) {
    const std::uint64_t b = stream->falling ? blocks - 1 - i : i;
    blockIdx = {unsigned(b % gridDim.x), unsigned(b / gridDim.x % gridDim.y),
                unsigned(b / gridDim.x / gridDim.y)};
    run_block();
  }
  return !failure;
}

void* dynamic_shared_memory(std::size_t bytes) {
  if (bytes > shared_bytes) fail("the launch has too little shared memory");
  return shared_memory;
}

bool block_barrier(bool vote) {
  bool& any = votes[block.openings % 2];
  any = vote || (block.arrived > 0 && any);
  arrive(block, blockDim.x);
  yield();
  return any;
}

void run_in_warp(WarpInstruction instruction, void* operands) {
  Warp& warp = warps[threadIdx.x / kWarp];
  if (warp.arrived > 0 && warp.instruction != instruction) {
    fail("the lanes of a warp are at different instructions");
    switch_context(fibers[threadIdx.x].resume, launcher);
  }
  warp.instruction = instruction;
  warp.operands[threadIdx.x % kWarp] = operands;
  if (arrive(warp, kWarp)) instruction(warp.operands);
  yield();
}

}  // namespace emulation
