"""The user's own kernels: HIP, CUDA or host source, and Python functions."""
