// How the upper triangle of the pairs is cut into panels, and how a panel is kept in memory.
#pragma once

#include "cuda/pairs/prepare/pack.cuh"

namespace dstl::cuda {

// Larger panels take fewer launches and more memory: 64 MB at this edge.
constexpr int kMostPanelEdge = 4096;

struct Span {
  int begin, end;

  DSTL_SHARED int size() const { return end - begin; }
  // One of `count` nearly equal parts, in whole multiples of `unit`.
  DSTL_DEVICE Span part(int index, int count, int unit) const {
    const int units = (size() + unit - 1) / unit;
    return {begin + index * units / count * unit,
            lesser(begin + (index + 1) * units / count * unit, end)};
  }
};

// A value for each pair of `rows` and `columns`, tile by tile. Tiles below the diagonal are left
// out. A tile is stored as an operand in the format F, with a unit of its own.
//
// Close pairs are not in the tiles. They have a bit each, which close.cuh finds and clears.
template <class F, int Edge>
struct Panel {
  using T = typename F::Scalar;

  Span rows, columns;  // of positions, in whole tiles
  int number;          // counted from 1
  int edge;            // the most that a span has
  int tile_bytes;
  char* tiles[MAX_LAYERS];
  T* units[MAX_LAYERS];
  unsigned* close_bits;  // [owner][partner]

  DSTL_SHARED bool is_on_diagonal() const { return rows.begin == columns.begin; }
  DSTL_SHARED int tile_count() const {
    const int across = columns.size() / Edge;
    return is_on_diagonal() ? across * (across + 1) / 2 : across * (rows.size() / Edge);
  }
  DSTL_DEVICE int tile_at(int row, int column) const {
    const int down = (row - rows.begin) / Edge, across = (column - columns.begin) / Edge;
    return down + (is_on_diagonal() ? across * (across + 1) / 2 : across * (rows.size() / Edge));
  }
  // The first row and column of a tile.
  DSTL_DEVICE Pack<int, 2> corner_of(int tile) const {
    const int across =
        is_on_diagonal() ? int((std::sqrt(8.0f * tile + 1) - 1) / 2) : tile / (rows.size() / Edge);
    const int column = columns.begin + across * Edge;
    return {rows.begin + (tile - tile_at(rows.begin, column)) * Edge, column};
  }

  DSTL_DEVICE Matrix<F> operand(int l, int tile) const {
    return {tiles[l] + tile * tile_bytes, Edge * F::kBytes, Edge};
  }
  // The same memory, where JMMD's earlier layers or WWᵀ wait for the last distances.
  DSTL_DEVICE PlainTile<T> waiting(int l, int tile) const {
    return {reinterpret_cast<T*>(tiles[l] + tile * tile_bytes), Edge};
  }

  // Off the diagonal a panel serves twice: its rows have its columns for partners, and its columns
  // its rows. Both are the *owners* of a gradient, numbered through.
  DSTL_SHARED int owners() const { return rows.size() + (is_on_diagonal() ? 0 : columns.size()); }
  DSTL_DEVICE int position_of(int owner) const {
    return owner < rows.size() ? rows.begin + owner : columns.begin + owner - rows.size();
  }
  DSTL_DEVICE Span partners_of(int owner) const { return owner < rows.size() ? columns : rows; }

  DSTL_DEVICE unsigned* close_bits_of(int owner) const { return close_bits + owner * (edge / 32); }
  DSTL_DEVICE void mark_close(int position, int partner) const {
    const int owner =
        position < rows.end ? position - rows.begin : rows.size() + position - columns.begin;
    const int bit = partner - partners_of(owner).begin;
    atomicOr(close_bits_of(owner) + bit / 32, 1u << bit % 32);
  }
};

// The memory of a pass's panels, and their order.
template <class F, int Edge>
class Panels {
  using T = typename F::Scalar;

 public:
  Panels(const Call<T>& call, Packed<F>& packed, const Stream& stream, Arena& arena)
      : panel_{},
        rows_(packed.rows),
        multiprocessors_(stream.multiprocessors),
        slots_(stream.multiprocessors * TileProduct<F, Edge>::kResidentBlocks) {
    // A small GPU is filled by a smaller panel, and the layers share its cache.
    const int layers = call.batch.layers;
    const Index most = greater<Index>(
        512, lesser<Index>(32 * stream.multiprocessors, kMostPanelEdge / std::sqrt(layers)));
    const Index spans = ceil_div(rows_, most / Edge * Edge);
    panel_.edge = int(round_up(ceil_div(rows_, spans), Edge));
    panel_.rows = {0, panel_.edge};
    panel_.columns = spans > 1 ? Span{panel_.edge, 2 * panel_.edge} : panel_.rows;
    panel_.tile_bytes =
        Edge * Edge * (layers > 1 || packed.weights.columns > kStep ? sizeof(T) : F::kBytes);
    for (int l = 0; l < layers; ++l) {
      panel_.tiles[l] = arena.take<char>(Index(most_tiles()) * panel_.tile_bytes);
      panel_.units[l] = arena.take<T>(most_tiles());
    }
    packed.zero_quads = Index(panel_.owners()) * panel_.edge / 128;
    packed.zeros = arena.take<Quad<int>>(packed.zero_quads);
    panel_.close_bits = reinterpret_cast<unsigned*>(packed.zeros);
    tickets_ = call.tickets;
    // A block brings at most one fragment more than its product has.
    partials_ = arena.take<Quad<T>>(slots_ * (TileProduct<F, Edge>::kFragments + 1) * 2 * kThreads);
  }

  int edge() const { return panel_.edge; }
  int most_tiles() const { return panel_.tile_count(); }

  // For that many sums, each of which may be cut into at most `parts`, and up to that many
  // blocks for each multiprocessor.
  SplitK<T> split(Index sums, Index parts, int per_multiprocessor) const {
    return {
        SplitK<T>::count_for(sums, lesser(slots_, per_multiprocessor * multiprocessors_), parts),
        tickets_, partials_};
  }

  // Calls visit(panel) for each that the plan covers. They come column by column.
  template <class Visit>
  void each(const Plan& plan, Visit visit) const {
    const auto span_from = [&](int begin) { return Span{begin, lesser(begin + edge(), rows_)}; };
    Panel<F, Edge> panel = panel_;
    for (int column = 0; column < rows_; column += edge())
      for (int row = 0; row <= column; row += edge()) {
        if (!plan.covers(panel.number++)) continue;
        panel.rows = span_from(row);
        panel.columns = span_from(column);
        visit(panel);
      }
  }

 private:
  Panel<F, Edge> panel_;  // the largest
  int rows_, multiprocessors_;
  int slots_;  // the blocks that fill the GPU
  unsigned* tickets_;
  Quad<T>* partials_;
};

}  // namespace dstl::cuda
