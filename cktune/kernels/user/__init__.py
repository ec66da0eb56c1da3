"""Kernels from the user's own HIP, CUDA or host source."""
