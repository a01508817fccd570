// The multiply-add rates of this CPU, from independent chains that never leave registers.
#include <chrono>

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));

volatile float sink;  // Results go here, so that the compiler keeps the work.

// `multiply_add(sum, operand)` does `products` multiplications and additions per 32-bit lane.
template <class MultiplyAdd>
double operations_per_second(int threads, float seed, int products, MultiplyAdd multiply_add) {
  constexpr int kChains = 14, kSteps = 500'000, kLanes = kBytes / 4;
  const auto start = std::chrono::steady_clock::now();
#pragma omp parallel num_threads(threads)
  {
    const Vector operand = Vector{} + seed;
    Vector chain[kChains];
    for (int c = 0; c < kChains; ++c) chain[c] = operand * float(c);
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 14
      for (int c = 0; c < kChains; ++c) chain[c] = multiply_add(chain[c], operand);
    }
    for (int c = 1; c < kChains; ++c) chain[0] += chain[c];
    for (int lane = 0; lane < kLanes; ++lane) sink = sink + chain[0][lane];
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return 2.0 * products * kChains * kSteps * kLanes * threads / elapsed.count();
}

}  // namespace

// Each function is compiled only where the CPU has its instruction. The 16-bit ones are written in
// assembly because GCC copies the sums between registers around their intrinsics.
extern "C" {

double fma_rate(int threads, float seed) {
  return operations_per_second(threads, seed, 1, [](Vector sum, Vector x) { return sum * x + x; });
}

#if defined(__AVX512BF16__)
double vdpbf16ps_rate(int threads, float seed) {
  return operations_per_second(threads, seed, 2, [](Vector sum, Vector x) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x));
    return sum;
  });
}
#endif

#if defined(__AVX512VNNI__)
double vpdpwssd_rate(int threads, float seed) {
  return operations_per_second(threads, seed, 2, [](Vector sum, Vector x) {
    asm("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(x));
    return sum;
  });
}
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
double vpmaddwd_rate(int threads, float seed) {
  return operations_per_second(threads, seed, 2, [](Vector sum, Vector x) {
    Vector products;
    asm("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x));
    return sum;
  });
}
#endif
}
