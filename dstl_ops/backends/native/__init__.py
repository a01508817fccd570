"""The back ends on the C++ and CUDA extensions, which take addresses and sizes."""
