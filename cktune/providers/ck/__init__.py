"""Composable Kernel: CK Tile GEMM instances, compiled from the headers of the user."""
