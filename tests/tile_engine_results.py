"""Made-up rows of tile_engine's result CSV."""

import math

HEADER = (
    "rocm_version,device_name,split_k,m,n,k,stride_a,stride_b,stride_c,dtype_a,dtype_b,dtype_acc,"
    "dtype_c,layout_a,layout_b,layout_c,structured_sparsity,name,latency(ms),tflops(TFlops),"
    "bandwidth(GB/s),metric"
)


def tile_engine_row(m, n, k, side, pipeline, split_k=1):
    """A made-up machine on which `mem` wins below 256 rows, as no analytic term could know."""
    waves = math.ceil(math.ceil(m / side) * math.ceil(n / side) / 304)
    ms = (
        (5 + waves * k * side * (side + 64) / 1e6)
        * (1 if (pipeline == "mem") == (m < 256) else 1.4)
        / 1e3
    )
    traits = f"{pipeline}_cshuffle_intrawave_False_False_False_False"
    name = f"gemm_universal_fp16_rcr_{traits}_{side}x{side}x32_2x2x1_32x32x16"
    types = "fp16,fp16,fp32,fp16,RowMajor,ColumnMajor,RowMajor,0"
    return f"7.0,gfx942,{split_k},{m},{n},{k},0,0,0,{types},{name},{ms:.4f},1,1,latency"
