"""Matrix products."""

GEMM = "gemm"
