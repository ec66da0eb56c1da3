"""Devices, buffers, operands and the vendor libraries."""
