"""The parts of a permutation test that `mmd_test` and the drift monitor share."""
