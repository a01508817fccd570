"""Sums over pairs of rows. csrc/common/pair.h explains their terms."""
