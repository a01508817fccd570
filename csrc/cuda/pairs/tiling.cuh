// What the two kernels of panels.cuh share.
#pragma once

#include "cuda/gemm/pack.cuh"

namespace dstl::cuda {

// How many blocks the registers of a multiprocessor hold, for tiles of `edge` × `edge` squares.
template <class T>
DSTL_SHARED constexpr int resident_tiles(int edge) {
  return sizeof(T) * edge <= 4 ? 2 : 1;
}

// Side 0 of a panel holds the slopes of the rows from begin[0] on against those from begin[1] on,
// and side 1 their mirror image. On the diagonal the two coincide.
template <class T>
struct Panel {
  Index begin[2];
  int tiles[2];
  struct OfLayer {
    Packed<T> z;
    Matrix<T> slopes[2];  // a side's own rows across, their partners in depth
    int* has_close_pair;  // for each computed tile
  } layer[MAX_LAYERS];

  DSTL_SHARED int sides() const { return begin[0] == begin[1] ? 1 : 2; }

  // On the diagonal only the upper tiles are computed.
  DSTL_SHARED int computed_tiles() const {
    return sides() == 1 ? tiles[0] * (tiles[0] + 1) / 2 : tiles[0] * tiles[1];
  }
  DSTL_DEVICE int number_of_tile(int across, int down) const {
    return sides() == 1 ? across * (across + 1) / 2 + down : down * tiles[0] + across;
  }

  DSTL_DEVICE int& has_close_pair(int l, int side, int own, int partner) const {
    const bool is_across = sides() == 1 ? own >= partner : side == 0;
    return layer[l]
        .has_close_pair[is_across ? number_of_tile(own, partner) : number_of_tile(partner, own)];
  }
};

}  // namespace dstl::cuda
