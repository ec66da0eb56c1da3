"""A tiled GEMM in Triton, for any sizes and strides. triton_gemm.toml lists what to search."""

import triton
import triton.language as tl

GROUP_M = tl.constexpr(8)


@triton.jit
def gemm_kernel(
    a, b, c, m, n, k,
    stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
):  # fmt: skip
    # Blocks go down GROUP_M rows of tiles before they go across, so that they share B in L2.
    group_size = GROUP_M * tl.cdiv(n, tile_n)
    group, place = tl.program_id(0) // group_size, tl.program_id(0) % group_size
    height = tl.minimum(tl.cdiv(m, tile_m) - group * GROUP_M, GROUP_M)
    # Indices are 64-bit, since an operand may have over 2^31 elements.
    rows = (group * GROUP_M + place % height).to(tl.int64) * tile_m + tl.arange(0, tile_m)
    columns = (place // height).to(tl.int64) * tile_n + tl.arange(0, tile_n)
    rows, columns = rows[:, None], columns[None, :]

    total = tl.zeros((tile_m, tile_n), tl.float32)
    for start in range(0, k, tile_k):
        depths = start + tl.arange(0, tile_k).to(tl.int64)
        across, down = depths[None, :], depths[:, None]
        a_tile = tl.load(a + rows * stride_am + across * stride_ak, (rows < m) & (across < k), 0)
        b_tile = tl.load(b + down * stride_bk + columns * stride_bn, (down < k) & (columns < n), 0)
        total = tl.dot(a_tile, b_tile, total)

    inside = (rows < m) & (columns < n)
    tl.store(c + rows * stride_cm + columns * stride_cn, total.to(c.dtype.element_ty), inside)


def product(a, b, c, tile_m, tile_n, tile_k, warps, stages):
    """Writes `a @ b` into `c`."""
    (m, k), n = a.shape, b.shape[1]
    blocks = triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n)
    strides = *a.stride(), *b.stride(), *c.stride()
    gemm_kernel[(blocks,)](
        a, b, c, m, n, k, *strides, tile_m, tile_n, tile_k, num_warps=warps, num_stages=stages
    )
