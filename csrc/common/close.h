// Which pairs are close: so near that the products have lost too many of their digits. Such a pair
// is redone from the difference of its rows. dstl_ops/backends/constants.py explains the fractions.
#pragma once

#include "common/calibration.h"

namespace dstl {

template <class T>
struct CloseRule {
  T narrowest, reach;  // as in LayerConstants
  // Whether the kernel is smooth, and source and target rows alternate in the gradient's sum.
  bool is_smooth = false;
  bool far_pairs_count = false;  // whether they weigh as much as near ones, and K has not faded
  T mean_distance = 0;

  // The distance below which a pair is close. `norms` is the sum of its rows' squared distances
  // from their centres.
  template <class V>
  DSTL_SHARED V limit(V norms) const {
    V usual = norms * T(CLOSE_FRACTION);
    if (is_smooth) {
      // Where far pairs make up the gradient, a near one has no more error than they. But a small
      // norm may mean that all the scatter is that of a few outliers, and so proves nothing.
      V of_wide = norms * T(SMOOTH_CLOSE_FRACTION);
      if (far_pairs_count) of_wide = 8 * norms > mean_distance ? V{} - T(HUGE_VAL) : of_wide;
      usual = norms * T(1 / WIDE_KERNEL_RATIO) > narrowest ? usual : of_wide;
    }
    // Past the kernel's reach no digit counts.
    const V of_narrow =
        lesser(norms * T(NARROW_CLOSE_FRACTION), norms * T(SMOOTH_CLOSE_FRACTION) + reach);
    return norms * T(1 / NARROW_KERNEL_RATIO) > narrowest ? of_narrow : usual;
  }
};

}  // namespace dstl
