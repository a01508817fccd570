"""The codes, limits and thresholds that all back ends share.

The build writes every upper-case name here into the C++ header `constants.h`, so this file imports
nothing and holds only numbers. Codes are plain integers, which torch.compile traces at no cost.
"""

MAX_LAYERS = 8
MAX_COMPONENTS = 256  # bandwidths, counted over all layers' kernels

# Dtypes, and the precision of a pass.
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = range(4)
# How rows are weighted. LMMD counts a class that some target row predicts, or any that has weight.
BY_DOMAIN, BY_PREDICTED_CLASS, BY_ANY_CLASS = range(3)
# Which pairs are summed: all, all but a row with itself, or each row with the next.
ALL_PAIRS, DISTINCT_PAIRS, RING_PAIRS = range(3)
# Families of kernels.
GAUSSIAN = 0
# Algorithms: matrix products over tiles of pairs, differences of rows, or CORAL's d × d matrices.
TILES, DIFFERENCES, COVARIANCES = range(3)

# A row of probabilities may miss a sum of 1 by this much, which allows for bfloat16.
PROBABILITY_TOLERANCE = 0.02

# A distance found as ‖a‖² + ‖b‖² − 2a·b has an error in proportion to ‖a‖² + ‖b‖². A pair whose
# distance is below this fraction of that sum is "close", and is redone from its rows' difference.
CLOSE_FRACTION = 1 / 256
# A narrow kernel magnifies the error. It counts as narrow if that sum exceeds its least bandwidth
# by this factor, and more pairs are then close.
NARROW_KERNEL_RATIO = 16.0
NARROW_CLOSE_FRACTION = 1 / 4

# CORAL is a difference. Float32 has lost it if it is below this fraction of the terms that cancel.
# Covariances cancel before they are squared, and so keep their accuracy much longer than pairs.
PAIRS_CANCELLATION = 4e-3
COVARIANCES_CANCELLATION = 4e-6

# The most rows for which CUDA can sum all pairs from differences: it has a thread for each.
MAX_DIFFERENCE_ROWS = 128
