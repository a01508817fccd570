// How the upper triangle of the pairs is cut into panels, and how a panel is kept in memory.
#pragma once

#include "cuda/pairs/epilogue.cuh"

namespace dstl::cuda {

constexpr int kPanelUnit = 128;  // every tile and every block of strips divides this

struct Span {
  int begin, end;

  DSTL_SHARED int size() const { return end - begin; }
  DSTL_SHARED int parts(int unit) const { return (size() + unit - 1) / unit; }
  // One of `count` nearly equal parts, in whole multiples of `unit`. It may be empty.
  DSTL_DEVICE Span part(int index, int count, int unit) const {
    const int step = (parts(unit) + count - 1) / count * unit;
    return {lesser(begin + index * step, end), lesser(begin + (index + 1) * step, end)};
  }
};

// A larger panel takes fewer launches, until it outgrows the cache, which the layers share. The
// count of spans is a multiple of `multiple` where the rows allow it.
inline int panel_edge(int rows, int layers, int multiple, const Stream& stream) {
  const Index limit = Index(3072 / std::sqrt(layers));
  const Index most = greater<Index>(512, lesser<Index>(24 * stream.multiprocessors, limit));
  return int(round_up(ceil_div(rows, round_up(ceil_div(rows, most), multiple)), kPanelUnit));
}

// A value for each pair of `rows` and `columns`. Tiles below the diagonal are left out.
template <class F>
struct Panel {
  using T = typename F::Scalar;
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  static constexpr int kTile = kTileEdge<F>;

  Span rows, columns;
  int edge;
  T* values[MAX_LAYERS];  // [row][column]

  DSTL_SHARED bool is_on_diagonal() const { return rows.begin == columns.begin; }
  DSTL_SHARED int tiles() const {
    const int across = columns.parts(kTile);
    return is_on_diagonal() ? across * (across + 1) / 2 : across * rows.parts(kTile);
  }
  DSTL_DEVICE int number_of_tile(int down, int across) const {
    return is_on_diagonal() ? across * (across + 1) / 2 + down
                            : down * columns.parts(kTile) + across;
  }

  // Each value gives up its last bit, to say whether its pair is close.
  DSTL_DEVICE void store(int l, int row, int column, const Pairs<T>& pairs) const {
    const auto marked = [&](int e) {
      return bit_cast<T>((bit_cast<Bits>(pairs.value[e]) & ~Bits(1)) | (pairs.close >> e & 1));
    };
    T* const to = corner(l, row, column);
    each_entry(pairs.value, [&](int e, int r, int c) {
      if (e % 2 == 0) reinterpret_cast<Pack<T, 2>&>(to[r * edge + c]) = {marked(e), marked(e + 1)};
    });
  }

  template <int N = 8>
  DSTL_DEVICE Pairs<T, N> load(int l, int row, int column) const {
    const T* const from = corner(l, row, column);
    return decode<N>([&](int e, int r, int c) {
      return reinterpret_cast<const Pack<T, 2>&>(from[r * edge + c - e % 2])[e % 2];
    });
  }

  // For a patch in the panel or in its mirror image. Either way a warp reads whole sectors.
  DSTL_DEVICE Pairs<T, 16> load_symmetric(int l, int row, int column) const {
    if (column / kTile >= row / kTile) return load<16>(l, row, column);
    const T* const from = corner(l, column, row);
    return decode<16>([&](int, int r, int c) { return from[c * edge + r]; });
  }

 private:
  DSTL_DEVICE T* corner(int l, int row, int column) const {
    return values[l] + (row - rows.begin) * edge + (column - columns.begin);
  }

  template <int N, class Read>
  static DSTL_DEVICE Pairs<T, N> decode(Read read) {
    Pairs<T, N> pairs{};
    Bits any = 0;
    each_entry(pairs.value,
               [&](int e, int r, int c) { any |= bit_cast<Bits>(pairs.value[e] = read(e, r, c)); });
    if (any & 1)
      each_entry(pairs.value, [&](int e, int, int) {
        const Bits bits = bit_cast<Bits>(pairs.value[e]);
        pairs.close |= (bits & 1) << e;
        pairs.value[e] = bit_cast<T>(bits & ~Bits(1));
      });
    return pairs;
  }
};

}  // namespace dstl::cuda
