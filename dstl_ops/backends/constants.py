"""The codes, limits and thresholds that all back ends share.

The build writes every upper-case name here into the C++ header `constants.h`, so this file imports
nothing and holds only numbers. Codes are plain integers, which torch.compile traces at no cost.
Exported programs store those of weightings, pairs, families and bandwidths, so only append there.
"""

MAX_LAYERS = 8
MAX_COMPONENTS = 256  # bandwidths, counted over all layers' kernels

# Dtypes. A pass has the precision FLOAT32 or FLOAT64, or else HALF_PRODUCTS: float32, except that
# the operands of its two large matrix products have 16 bits.
FLOAT32, FLOAT64, FLOAT16, BFLOAT16, HALF_PRODUCTS = range(5)
# How rows are weighted. LMMD counts a class that some target row predicts, or any that has weight.
BY_DOMAIN, BY_PREDICTED_CLASS, BY_ANY_CLASS, BY_ROW, BY_GROUP = range(5)
# Which pairs are summed: all, all but a row with itself, or each row with the next.
ALL_PAIRS, DISTINCT_PAIRS, RING_PAIRS = range(3)
# Families of kernels. Their order means nothing: csrc/common/kernels.h gives each its traits.
GAUSSIAN, LAPLACE, RATIONAL_QUADRATIC, ENERGY, POLYNOMIAL = range(5)
# A kernel's bandwidth is a positive number, or one of these.
MEAN_BANDWIDTH, TENSOR_BANDWIDTH, MEDIAN_BANDWIDTH = 0.0, -1.0, -2.0
# Algorithms: matrix products over tiles of pairs, differences of rows, or CORAL's d × d matrices.
# PLANES takes differences too, but writes all distances out before it sums them. SETS takes a batch
# of sets, in whichever way suits their size.
TILES, DIFFERENCES, COVARIANCES, PLANES, SETS = range(5)

# A row of probabilities may miss a sum of 1 by this much, which allows for bfloat16.
PROBABILITY_TOLERANCE = 0.02

# A distance found as ‖a‖² + ‖b‖² − 2a·b has an error in proportion to ‖a‖² + ‖b‖². A pair whose
# distance is below this fraction of that sum is "close", and is redone from its rows' difference.
CLOSE_FRACTION = 1 / 256
# A kernel is wide while that sum is at most this many times its least bandwidth. If it is also
# smooth at distance 0, the error is harmless and only the gradient cancels. A GPU sums that in an
# order which keeps its digits down to this fraction.
WIDE_KERNEL_RATIO = 16.0
SMOOTH_CLOSE_FRACTION = 1 / 8192
# From this ratio on a kernel is narrow. It magnifies the error, so more pairs are close. Trained
# features have some rows of several times the usual norm, which lie between the two ratios.
NARROW_KERNEL_RATIO = 64.0
NARROW_CLOSE_FRACTION = 1 / 4

# Trained features collapse by class, and most pairs of a class would then be close. So rows join
# groups, and each is centred on its group's pivot row. Group 0 is centred on the mean of all rows.
MAX_GROUPS = 16
# Pivots are sought among this many evenly spaced rows, and compared in this many features.
GROUP_SAMPLE_ROWS = 64
GROUP_SAMPLE_FEATURES = 64
# A pivot needs this many other sampled rows within this fraction of their mean squared norm.
GROUP_MIN_NEIGHBOURS = 2
GROUP_RADIUS = 1 / 16
# Two centres must be at least this fraction of their squared norms apart, or their offset cancels.
GROUP_SEPARATION = 1 / 64

# The loss sums K − K(0), which is exactly 0 for equal rows. But under a narrow kernel K is tiny
# beside K(0), and loses its digits in that difference. Without the diagonal, those digits are the
# whole loss. So if K at the mean distance is below this fraction of K(0), it sums K itself.
MIN_SHIFTED_KERNEL = 1 / 16

# A pass with HALF_PRODUCTS is redone in float32 if it estimates a larger error of its gradient.
HALF_PRODUCTS_TOLERANCE = 1e-3

# CORAL is a difference. Float32 has lost it if it is below this fraction of the terms that cancel.
# Covariances cancel before they are squared, and so keep their accuracy much longer than pairs.
PAIRS_CANCELLATION = 4e-3
COVARIANCES_CANCELLATION = 4e-6

# The most rows for which CUDA can sum all pairs from differences: it has a thread for each.
MAX_DIFFERENCE_ROWS = 256
# And the most for PLANES, whose blocks keep their rows' slopes in shared memory.
MAX_PLANE_ROWS = 512
# The most rows and bandwidths of a set that CUDA takes by SETS. One block finds all its slopes.
MAX_SET_ROWS, MAX_SET_COMPONENTS = 512, 48

# The shuffle of the rows for a median's draw: a hash's multiplier, and its rounds.
MEDIAN_HASH, MEDIAN_SHUFFLE_ROUNDS = 0x45D9F3B, 2
# The most bins of rows that the two-sample test permutes. It is a power of two.
MOST_MOVING_BINS = 128
# The two-sample test compares neighbours in so many rows, and takes the typical spread from so many
# steps between others. CUDA finds these facts for bands of so many columns.
NEIGHBOUR_ROWS, SAMPLED_STEPS, FACTS_BAND = 1024, 32, 32
