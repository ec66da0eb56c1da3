"""The logs of servers, compilers and profilers, and quantised GEMMs in every log."""

import pytest

from cktune import InputError, Problem
from cktune.ops.moe.problem import MoeProblem
from cktune.workloads.reader import read_workloads

BF16 = "torch.bfloat16"
E4M3 = "torch.float8_e4m3fn"
HIPBLASLT = "hipblaslt-bench -m 256 -n 24 -k 512 --transA T"
CK_SIZES = "1 2 0 1 24 256 512 -1 -1"


def gemm(dtype="bf16", layout="rcr", **fields):
    return Problem(24, 256, 512, dtype, layout, **fields)


def scaled(scale, dtype="fp8", out_dtype="bf16", **fields):
    return gemm(dtype, scale=scale, out_dtype=out_dtype, **fields)


def aiter(middle, table):
    return f"[aiter] shape is M:24, N:256, K:512{middle}, not found tuned config in {table}, will"


def inductor(call, strides, dtypes=f"{BF16}, {BF16}"):
    return f"AUTOTUNE {call}\nstrides: {strides}\ndtypes: {dtypes}\n  triton_mm_1 0.01 ms 100.0%"


def trace(library="hip", dtype="R_16BF", out="R_16BF", settings="", batch=("", "", "")):
    head = "[HIPBLASLT][1][Trace][rocblaslt_matmul]"
    if library == "cu":
        head = "[cublasLt][1][Trace][cublasLtMatmul]"
    return (
        f"{head} Adesc=[type={dtype} rows=512 cols=256 ld=512 {batch[0]}] "
        f"Bdesc=[type={dtype} rows=512 cols=24 ld=512 {batch[1]}] "
        f"Ddesc=[type={out} rows=256 cols=24 ld=256 {batch[2]}] "
        f"computeDesc=[transA=OP_T {settings}] beta=0"
    )


def cutlass(cells, columns="m,n,k,A,B,C,D", kind="gemm"):
    return f"Problem,OperationKind,Disposition,{columns}\n1,{kind},passed,{cells}"


def fmoe(act="Silu", weights=BF16, blocks="No", switches="1,0"):
    return (
        "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
        "use_g1u1,doweight_stage1,block_m,kernelName1,total_us\n"
        f"256,24,512,256,8,2,ActivationType.{act},{BF16},{weights},{weights},QuantType.{blocks},"
        f"{switches},32,made_up,12.5"
    )


def experts(**fields):
    return MoeProblem(24, 8, 2, 512, 256, **fields)


def read(folder, text, name="w.log", **options):
    (folder / name).write_text(text)
    return read_workloads([str(folder / name)], **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (aiter("", "/a/a8w8_blockscale_tuned_gemm.csv"), scaled("block", scale_order="kk")),
        (aiter("", "/a4w4/a8w8_blockscale_bpreshuffle_tuned_gemm.csv"), scaled("block")),
        (aiter(", q_dtype_w:torch.int8", "a8w8_tuned_gemm.csv"), scaled("row", "int8")),
        (
            f"(Worker pid=7) [aiter] shape is M:24, N:256, K:512 dtype='{BF16}' "
            "otype='torch.float32' bias=True, scaleAB=False found padded_M: 32, N:256, K:512",
            gemm(out_dtype="fp32", epilogue="acc + bias"),
        ),
        (
            "M,N,K,kernelName\n24,256,512,a8w8_blockscale_1x128x128_256x16x128",
            scaled("block", scale_order="kk"),
        ),
        (fmoe(), experts()),
        (fmoe().replace("model_dim,inter_dim", "Model Dim,Inter Dim"), experts()),
        (
            aiter("", "a8w8_blockscale_bpreshuffle_tuned_gemm.csv").replace(" ", "\xa0"),
            scaled("block"),
        ),
        (
            cutlass("24,256,512,bf16:t,bf16:n,bf16:t,3", "M,N,K,A,B,C,Batch Count").replace(
                "OperationKind", "Operation Kind"
            ),
            gemm(batch=3),
        ),
        (fmoe("Gelu", f"{E4M3}uz", "per_1x128"), experts(gate="geglu", b_dtype="fp8")),
        (
            fmoe("Swiglu", "torch.float4_e2m1fn_x2", "per_1x32"),
            experts(gate="clamped", interleaved=True, bias=True, b_dtype="mxfp4"),
        ),
        (
            "[aiter] [fused_moe] using 2stage (kernelName1='a', kernelName2='b') for ('gfx950', "
            f"256, 24, 512, 256, 8, 2, <ActivationType.Silu: 0>, '{BF16}', '{E4M3}', '{E4M3}', "
            "'QuantType.per_1x128', True, False)",
            experts(b_dtype="fp8"),
        ),
        (inductor("mm(24x512, 512x256)", "[1, 24], [256, 1]"), gemm(layout="crr")),
        (inductor("mm(24x512, 512x256)", "[s3, 1], [1, s3]"), gemm()),
        (
            inductor("bmm(3x24x512, 3x512x256)", "[512*s0, 512, 1], [0, 1, 512]"),
            gemm(batch=3, broadcast="b"),
        ),
        *(
            (
                inductor(
                    f"addmm({shape}, 24x512, 512x256)",
                    f"{strides}, [512, 1], [1, 512]",
                    ", ".join([BF16] * 3),
                ),
                wanted,
            )
            for shape, strides, wanted in (
                ("24x256", "[0, 1]", gemm(epilogue="acc + bias")),
                ("256", "[1]", gemm(epilogue="acc + bias")),
                ("24x256", "[256, 1]", gemm(beta=1)),
            )
        ),
        (
            inductor(
                "scaled_mm(24x512, 512x256, , )",
                "[512, 1], [1, 512], [], []",
                f"{E4M3}, {E4M3}, torch.float32, torch.float32",
            ),
            scaled("tensor"),
        ),
        (
            "[rank0]: AUTOTUNE mm(24x512, 512x256)\n[rank1]: AUTOTUNE mm(24x512, 512x256)\n"
            + f"strides: [512, 1], [1, 512]\ndtypes: {BF16}, {BF16}\n" * 2,
            gemm(),
        ),
        (trace(settings="epilogue=EPILOGUE_SWISH_BIAS_EXT"), gemm(epilogue="silu(acc + bias)")),
        (trace(dtype="R_32F", out="R_32F", settings="computeType=COMPUTE_32XF"), gemm("tf32")),
        (
            trace(batch=[f"batch_count=3 batch_stride={size}" for size in (0, 12288, 6144)]),
            gemm(batch=3, broadcast="b"),
        ),
        (
            trace("cu", "R_8F_E4M3", settings="aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F"),
            scaled("block"),
        ),
        (
            trace("cu", "R_8F_E4M3", "R_8F_E4M3", "dScalePointer=0x10"),
            scaled("tensor", out_dtype="fp8"),
        ),
        (f"{HIPBLASLT} -r f8_r --scaleA 2 --scaleB 2 --scaleD", scaled("row", out_dtype="fp8")),
        (f"{HIPBLASLT} -r bf16_r --a_type f4_r --scaleA 3", gemm(b_dtype="mxfp4")),
        (
            "- M: 24\n  N: 256\n  K: 512\n  rowMajorA: N\n  rowMajorB: T\n  dtype: bf16\n"
            "  BLOCK_SIZE_M: 16\n  GROUP_SIZE_M: 4\n  SPLIT_K: 2\n  num_warps: 4\n",
            gemm(layout="crr"),
        ),
        (cutlass("24,256,512,bf16:row,bf16:column,void:row,bf16:row"), gemm()),
        (
            cutlass("256,24,512,e4m3:column,e5m2:column,f32:column", "m,n,k,A,B,C"),
            gemm("bf8", "rrr", b_dtype="fp8", out_dtype="fp32"),
        ),
        (f"ckProfiler gemm_universal_streamk 2 1 {CK_SIZES} -1 1 -1", gemm()),
        (f"ckProfiler gemm_universal_reduce 0 0 {CK_SIZES} -1 4", gemm(layout="rrr")),
        (f"ckProfiler gemm_universal_preshuffle 0 1 {CK_SIZES} -1 1", gemm("fp8")),
        (f"ckProfiler gemm_universal_batched 0 1 {CK_SIZES} -1 -1 -1 -1 3", gemm(batch=3)),
        (f"ckProfiler gemm_multiply_multiply 8 1 {CK_SIZES} 0 0 -1", scaled("row", "int8")),
        (
            f"ckProfiler gemm_multiply_multiply_weight_preshuffle 1 0 {CK_SIZES} 0 0 264",
            scaled("row", ldc=264),
        ),
        (f"ckProfiler gemm_ab_scale 7 1 1 {CK_SIZES} -1", scaled("block", scale_order="kk")),
        (f"ckProfiler gemm_blockscale_wp 7 1 1 {CK_SIZES} -1", scaled("block")),
        (
            f"ckProfiler gemm_b_scale 8 1 0 {CK_SIZES} -1 1",
            gemm("fp16", b_dtype="int4", group_size=64),
        ),
    ],
)
def test_a_line_runs_as_the_problem_that_it_states(tmp_path, text, wanted):
    assert [(item.problem, item.count) for item in read(tmp_path, text)] == [(wanted, 1)]


@pytest.mark.filterwarnings("ignore:.*Skipping line")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (aiter("", "a4w4_blockscale_tuned_gemm.csv"), "a4w4"),
        (aiter("", "a8w8_blockscale_mxscale_tuned_gemm.csv"), "mxscale"),
        (aiter("", "CKGEMM"), "names no type"),
        (aiter("", "bf16_tuned_gemm.csv")[:34], "cut short"),
        (fmoe(weights=E4M3, blocks="per_Token"), "q_type per_token"),
        (fmoe(weights="torch.int8", blocks="per_1x128"), "torch.int8"),
        (fmoe(switches="0,0"), "use_g1u1"),
        (fmoe(switches="1,1"), "doweight_stage1"),
        ("AUTOTUNE convolution(8x3x9x9, 4x3x3x3)", "stride and padding"),
        ("AUTOTUNE flex_attention(1x2x8x16, 1x2x8x16)", "flex_attention"),
        (inductor("mm(24x512, 64x256)", "[512, 1], [1, 64]"), "cannot be multiplied"),
        (
            "AUTOTUNE mm(8x512, 512x256)\n" + inductor("mm(24x512, 512x256)", "[1, 8], [1, 512]"),
            "several processes",
        ),
        (trace(dtype="R_8F_E4M3_FNUZ"), "which scales"),
        (trace("cu", "R_8F_E4M3", settings="aScaleMode=VEC128_32F"), "VEC128_32F"),
        (f"{HIPBLASLT} -r f8_r --scaleA 3 --scaleB 3", "Block_32_UE8M0"),
        (cutlass("8,8,8,f16:row,f16:row,f16:row,f16:row", kind="spgemm"), "spgemm"),
        (cutlass("8,8,8,s4:row,s4:column,s32:row,s32:row"), "s4:row"),
        (cutlass("8,8,8,f16:row,f16:row,f16:row,f16", "m,n,k,A,B,C,accum"), "sums in f16"),
        (cutlass("1,9,9,8,8", "n,h,w,c,k", "conv2d"), "conv2d"),
        (f"ckProfiler gemm_multiply_multiply 7 1 {CK_SIZES} -1 -1 -1", "whole matrices"),
        (f"ckProfiler gemm_ab_scale 7 1 0 {CK_SIZES} -1", "1x128"),
        (f"ckProfiler gemm_mx 1 1 {CK_SIZES} -1", "each 32 elements"),
        ("I! cuBLAS (v12.8) function cublasStatus_t cublasGemmEx(", "CUBLASLT_LOG_LEVEL=2"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("text", ["AUTOTUNE mm(24x512, 512x256)", "- {M: 24, N: 256, K: 512}"])
def test_options_supply_the_type_and_layout_that_a_log_omits(tmp_path, text):
    (item,) = read(tmp_path, text, dtype="fp16", layout="rrr")
    assert item.problem == gemm("fp16", "rrr")


def test_a_line_that_each_rank_logs_once_is_not_a_count(tmp_path):
    line = aiter(f", q_dtype_w:{E4M3}", "a8w8_tuned_gemm.csv")
    assert [item.count for item in read(tmp_path, f"{line}\n" * 8)] == [1]


def test_ckprofilers_summary_does_not_repeat_its_command(tmp_path):
    text = (
        f"ckProfiler gemm_ab_scale 7 1 1 {CK_SIZES} -1\nBest Perf for datatype = bf16 ALayout = "
        "RowMajor BLayout = ColumnMajor M = 24 N = 256 K = 512 StrideA = 512 StrideB = 512 "
        "StrideC = 256 : 0.01 ms, 0.629146 TFlops, 29.9008 GB/s, Instance<64>"
    )
    assert [item.problem.scale for item in read(tmp_path, text)] == ["block"]
