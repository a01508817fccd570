// Moving values between lanes: table look-ups, and transposes built from one perfect shuffle.
#pragma once

#include <utility>

#include "cpu/runtime/simd.h"

namespace dstl::DSTL_ISA {

// table[index % kLanes] in each lane.
template <class T>
DSTL_SHARED Vector<T> permute(Vector<T> table, Bits<T> index) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, table);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_permutexvar_pd(0xff, (__m512i)index, table);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_permutevar8x32_ps(table, (__m256i)index);
#endif
#if defined(__clang__)
  Vector<T> found;
  DSTL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) found[i] = table[index[i] & (kLanes<T> - 1)];
  return found;
#else
  return __builtin_shuffle(table, index);
#endif
}

// table[index] in each lane, for a table of Size entries.
template <int Size, class T>
DSTL_SHARED Vector<T> look_up(const T* table, Bits<T> index) {
  if constexpr (Size == kLanes<T>) return permute<T>(load(table), index);
  if constexpr (Size == 2 * kLanes<T>)
    return index < kLanes<T> ? permute<T>(load(table), index)
                             : permute<T>(load(table + kLanes<T>), index);
  Vector<T> found;
  DSTL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) found[i] = table[index[i]];
  return found;
}

// Shuffles that stay within four lanes are the cheapest on every instruction set.
template <class T>
constexpr int kQuad = lesser(4, kLanes<T>);

namespace detail {

// Within each block of lanes, interleaves the lower or upper halves of a and b, a unit at a time.
template <class T, int Unit, int Block, int Half, int... I>
DSTL_SHARED Vector<T> zip(Vector<T> a, Vector<T> b, std::integer_sequence<int, I...>) {
  constexpr auto source = [](int lane) {
    const int unit = lane % Block / Unit;
    return unit % 2 * kLanes<T> + lane / Block * Block + Half * Block / 2 + unit / 2 * Unit +
           lane % Unit;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(I)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{source(I)...});
#endif
}

// Number each unit by its vector and then its place in its block. A stage rotates those bits left.
template <class T, int Unit, int Block, int Stages, int Count>
DSTL_SHARED Pack<Vector<T>, Count> shuffle(const Pack<Vector<T>, Count>& from) {
  if constexpr (Stages == 0) {
    return from;
  } else {
    constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>{};
    Pack<Vector<T>, Count> to;
    DSTL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      to[2 * i] = zip<T, Unit, Block, 0>(from[i], from[i + Count / 2], kEachLane);
      to[2 * i + 1] = zip<T, Unit, Block, 1>(from[i], from[i + Count / 2], kEachLane);
    }
    return shuffle<T, Unit, Block, Stages - 1>(to);
  }
}

}  // namespace detail

// Takes kLanes runs of four neighbouring values, and gives vector j the j-th value of every run.
// The runs come out in a fixed order of their own, which `interleave` undoes.
template <class T>
DSTL_SHARED Pack<Vector<T>, 4> deinterleave(const Pack<Vector<T>, 4>& runs) {
  return detail::shuffle<T, 1, kQuad<T>, __builtin_ctz(kQuad<T>)>(runs);
}
template <class T>
DSTL_SHARED Pack<Vector<T>, 4> interleave(const Pack<Vector<T>, 4>& places) {
  return detail::shuffle<T, 1, kQuad<T>, 2>(places);
}

// Transposes a square of kLanes vectors: first each quad by quad block, then the grid of blocks.
template <class T>
DSTL_SHARED void transpose(const Vector<T>* from, Vector<T>* to) {
  constexpr int kSide = kQuad<T>, kBlocks = kLanes<T> / kSide;
  Pack<Vector<T>, kSide> bands[kBlocks];
  DSTL_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    DSTL_UNROLL
    for (int i = 0; i < kSide; ++i) bands[block][i] = from[block * kSide + i];
    bands[block] = detail::shuffle<T, 1, kSide, __builtin_ctz(kSide)>(bands[block]);
  }
  DSTL_UNROLL
  for (int i = 0; i < kSide; ++i) {
    Pack<Vector<T>, kBlocks> rows;
    DSTL_UNROLL
    for (int block = 0; block < kBlocks; ++block) rows[block] = bands[block][i];
    rows = detail::shuffle<T, kSide, kLanes<T>, __builtin_ctz(kBlocks)>(rows);
    DSTL_UNROLL
    for (int block = 0; block < kBlocks; ++block) to[block * kSide + i] = rows[block];
  }
}

}  // namespace dstl::DSTL_ISA
