"""DeepGEMM 2.5 as a Python kernel. It compiles each new shape with nvcc, in a few seconds."""

import deep_gemm
from torch import Tensor

deep_gemm.set_pdl(True)


def deepgemm(a: Tensor, b: Tensor, c: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    """Unless A's scales have M contiguous and M divides by 4, DeepGEMM copies them first."""
    deep_gemm.fp8_gemm_nt((a, scale_a), (b.T, scale_b), c)
