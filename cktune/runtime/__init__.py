"""Devices, compilers and their cache, buffers, operands and the vendor libraries."""
