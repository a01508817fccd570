// The host twins of cp.async, ldmatrix and mma. tests/test_cuda_twins.py checks the last two
// against CuTe's tables.
#include <algorithm>
#include <bitset>
#include <vector>

#include "cuda/runtime/ptx.cuh"

namespace dstl::cuda::ptx {
namespace {

using emulation::kWarp;

// Shared memory serves 16-byte accesses eight lanes at a time, in one pass if they differ in bank.
constexpr int kPhaseLanes = 8;
struct Phase {
  std::bitset<8> banks;  // in runs of four

  void access(const void* address) {
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    if (at % 16) emulation::fail("a 16-byte access is misaligned");
    ++emulation::stream->shared_accesses;
    emulation::stream->bank_conflicts += banks[at / 16 % 8];
    banks[at / 16 % 8] = true;
  }
};

struct Copy {
  void* to;
  const void* from;  // null for zeros
  unsigned group;
};
struct Copies {
  std::vector<Copy> pending;
  unsigned started = 0, committed = 0;
};
Copies copies_of_thread[emulation::kMostThreads];

// The lanes of a phase run one after another, and may be many copies apart.
struct CopyPhase : Phase {
  int arrived = 0;
};
constexpr int kMostLead = 64;
CopyPhase copy_phases[emulation::kMostThreads / kPhaseLanes][kMostLead];

struct MatrixLoad {
  const void* row;
  Matrices result;
};

template <bool Transposes>
void load_in_warp(MatrixLoad* const* lanes) {
  for (int m = 0; m < 4; ++m) {
    std::uint16_t matrix[8][8];
    Phase phase;
    for (int r = 0; r < 8; ++r) {
      phase.access(lanes[8 * m + r]->row);
      std::memcpy(matrix[r], lanes[8 * m + r]->row, sizeof matrix[r]);
    }
    const auto at = [&](int r, int c) -> unsigned {
      return Transposes ? matrix[c][r] : matrix[r][c];
    };
    for (int l = 0; l < kWarp; ++l)
      lanes[l]->result[m] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
  }
}

struct Product {
  float* c;
  Matrices a;
  unsigned b[2];
};

template <class To, class From>
To cast_bits(From value) {
  To bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// A model of the accumulator: it takes eight exact products at a time, cuts every term off one bit
// below float32's last bit of the largest, and truncates their sum. The PTX manual leaves all of
// this open, so the model is meant to err on the imprecise side. It has no branches, so that the
// compiler can vectorise the loop around it.
inline float add_truncating(const float (&terms)[9]) {
  constexpr int kExponent = 0x7f800000, kKeptBits = 24 << 23;
  float rounded = 0;
  int exponent = 0, sum = 0;
  DSTL_UNROLL
  for (const float term : terms) {
    rounded += term;
    exponent = greater(exponent, cast_bits<int>(term) & kExponent);
  }
  const bool is_ordinary = (exponent != kExponent) & (exponent > kKeptBits);
  const float last_bit = is_ordinary ? cast_bits<float>(exponent - kKeptBits) : 1;
  const float inverse = 1 / last_bit;
  DSTL_UNROLL
  for (const float term : terms) sum += int(term * inverse);
  const float nearest = float(sum);
  const int is_too_large = std::abs(int(nearest)) > std::abs(sum);
  return is_ordinary ? cast_bits<float>(cast_bits<int>(nearest) - is_too_large) * last_bit
                     : rounded;
}

void multiply_in_warp(Product* const* lanes) {
  // Lane l has row l / 4 of each 8 × 8 matrix, and in it the pair of columns l % 4.
  constexpr int kRows = 16 + 8;  // those of a, and then those of b
  unsigned pairs[8 * kRows];     // [pair of columns][row]
  float c[8][16];                // [column][row]
  for (int l = 0; l < kWarp; ++l) {
    for (int m = 0; m < 4; ++m)
      pairs[(m / 2 * 4 + l % 4) * kRows + m % 2 * 8 + l / 4] = lanes[l]->a[m];
    for (int m = 0; m < 2; ++m) pairs[(m * 4 + l % 4) * kRows + 16 + l / 4] = lanes[l]->b[m];
    for (int i = 0; i < 4; ++i) c[l % 4 * 2 + i % 2][l / 4 + i / 2 * 8] = lanes[l]->c[i];
  }
  float values[2][8 * kRows];  // [the first or second of a pair]
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < 8 * kRows; ++i)
      values[half][i] = emulation::half_value(pairs[i] >> 16 * half & 0xffff);

  for (int depth = 0; depth < 16; depth += 8)
    for (int column = 0; column < 8; ++column) {
#pragma GCC unroll 1
      for (int row = 0; row < 16; ++row) {
        float terms[9];
        terms[8] = c[column][row];
        DSTL_UNROLL
        for (int k = 0; k < 8; ++k) {
          const float* const at_depth = values[k % 2] + (depth + k) / 2 * kRows;
          terms[k] = at_depth[row] * at_depth[16 + column];
        }
        c[column][row] = add_truncating(terms);
      }
    }
  for (int l = 0; l < kWarp; ++l)
    for (int i = 0; i < 4; ++i) lanes[l]->c[i] = c[l % 4 * 2 + i % 2][l / 4 + i / 2 * 8];
  ++emulation::stream->matrix_products;
}

}  // namespace

// A copy may land at any time until it is waited for. So its target holds NaN until then, which
// shows both a stage that is read too early and one that is refilled too early.
void copy_async(void* to, const void* from, bool is_inside) {
  Copies& own = copies_of_thread[threadIdx.x];
  CopyPhase& phase = copy_phases[threadIdx.x / kPhaseLanes][own.started++ % kMostLead];
  phase.access(to);
  if (++phase.arrived == kPhaseLanes) phase = {};
  if (reinterpret_cast<std::uintptr_t>(from) % 16) emulation::fail("a copy is misaligned");
  std::memset(to, 0xff, 16);
  own.pending.push_back({to, is_inside ? from : nullptr, own.committed});
}

void commit_copies() { ++copies_of_thread[threadIdx.x].committed; }

void wait_for_copies(int pending) {
  Copies& own = copies_of_thread[threadIdx.x];
  auto copy = own.pending.begin();
  for (; copy != own.pending.end() && int(own.committed - copy->group) > pending; ++copy)
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  own.pending.erase(own.pending.begin(), copy);
}

template <bool Transposes>
Matrices load_matrices(const void* row) {
  MatrixLoad own{row, {}};
  emulation::in_warp<MatrixLoad, load_in_warp<Transposes>>(own);
  return own.result;
}
template Matrices load_matrices<false>(const void*);
template Matrices load_matrices<true>(const void*);

void mma(float* c, const Matrices& a, unsigned b0, unsigned b1) {
  Product own{c, a, {b0, emulation::stream->loses_a_register ? 0 : b1}};
  emulation::in_warp<Product, multiply_in_warp>(own);
}

}  // namespace dstl::cuda::ptx

void emulation::restart_copy_phases() {
  using namespace dstl::cuda::ptx;
  for (unsigned t = 0; t < blockDim.x; ++t) {
    const unsigned used = std::min<unsigned>(copies_of_thread[t].started, kMostLead);
    std::fill_n(&copy_phases[t / kPhaseLanes][0], used, CopyPhase{});
    copies_of_thread[t].started = 0;
  }
}
