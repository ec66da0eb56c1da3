"""Whatever changes the arithmetic or the bytes moved is run exactly, or its line is named."""

import json
from dataclasses import replace

import pytest

from cktune import ConvProblem, InputError, Problem
from cktune.workloads.reader import read_workloads
from tests.support import cli
from tests.workloads.samples import imported

HIPBLASLT = "hipblaslt-bench -m 8 -n 6 -k 4"
ROCBLAS = "rocblas-bench -f gemm_ex -m 8 -n 6 -k 4 --lda 8 --ldb 4 --ldc 8"
CLAMP = f"{HIPBLASLT} --bias_vector --activation_type clamp"
MIOPEN = "MIOpenDriver convfp16 -n 6 -c 24 -k 40 -H 18 -W 18 -p 1 -q 1 -F 1"
CK_SIZES = "1 1 0 1 2 1 6 40 24 3 3 18 18"
CONVOLUTION_ROW = "n,c,k,input,filter,pad,dtype,{}\n6,24,40,18x18,3,1,fp16,{}"
TUNABLEOP = "GemmAndBiasTunableOp_Half_NN,nn_8_6_4,BLAS_PARAMS: - { function: matmul, "


def gemm(dtype="fp16", layout="rrr", **fields):
    return Problem(6, 8, 4, dtype, layout, **fields)


def convolution(**fields):
    return replace(ConvProblem(6, 24, 40, (18, 18), 3, pad=1), **fields)


def row(columns, cells):
    return f"m,n,k,{columns}\n6,8,4,{cells}"


def cublaslt(settings="", c="type=R_16F rows=8 cols=6 ld=8", d="ld=8", beta=0):
    return (
        "[cublasLt][1][Trace][cublasLtMatmul] Adesc=[type=R_16F rows=8 cols=4 ld=8] "
        f"Bdesc=[type=R_16F rows=4 cols=6 ld=4] Cdesc=[{c}] Ddesc=[type=R_16F rows=8 cols=6 {d}] "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F {settings}] beta={beta}"
    )


def problems(folder, text, name="w.log", **options):
    (folder / name).write_text(text)
    return [item.problem for item in read_workloads([str(folder / name)], **options)]


A8W8 = gemm("fp8", "rcr", scale="row", out_dtype="bf16")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"{HIPBLASLT} --activation_type gelu", gemm(epilogue="fast_gelu(acc)")),
        (cublaslt("epilogue=EPILOGUE_GELU_BIAS"), gemm(epilogue="fast_gelu(acc + bias)")),
        (TUNABLEOP + "activation_type: gelu }", gemm(epilogue="fast_gelu(acc + bias)")),
        (row("dtype,layout,activation", "fp16,rrr,gelu"), gemm(epilogue="gelu(acc)")),
        (
            f"{CLAMP} --activation_arg1 -1.5 --activation_arg2 6",
            gemm(epilogue="clamp(acc + bias, -1.5, 6)"),
        ),
        (f"{CLAMP} --activation_arg2 6", gemm(epilogue="clamp(acc + bias, 0, 6)")),
        (f"{CLAMP} --activation_arg1 2", gemm(epilogue="max(acc + bias, 2)")),
        (
            f"{CLAMP} --activation_arg1=-inf --activation_arg2 6",
            gemm(epilogue="min(acc + bias, 6)"),
        ),
        (f"{HIPBLASLT} -r f32_r --compute_type x", gemm("tf32")),
        (f"{ROCBLAS} --math_mode 1", gemm("tf32")),
        (f"{HIPBLASLT} --ldc 16 --ldd 8 --alphai 0.000000 --rotating 512 --swizzleA", gemm()),
        (f"{HIPBLASLT} --ldc 16 --ldd 16 --beta 1", gemm(beta=1, ldc=16)),
        (cublaslt("fastAccumulationMode=0 smCountTarget=80", beta=1), gemm(beta=1)),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_8_6_4",
            gemm("fp8", "rcr", scale="tensor"),
        ),
        (
            "GemmStridedBatchedTunableOp_Half_NN,nn_8_6_4_B_3,BLAS_PARAMS: - { stride_a: 0 }",
            gemm(batch=3, broadcast="b"),
        ),
        (row("q_dtype_w", "torch.float8_e4m3fn"), A8W8),
        (row("q_dtype_w,dtype", "torch.float8_e4m3fn,half"), replace(A8W8, out_dtype="fp16")),
        (row("dtype,kernelName", "fp8,a8w8_rowwise_64x16x16"), A8W8),
        (row("dtype,outdtype,scaleAB,scale", "fp8,bf16,True,rowwise"), A8W8),
        (row("dtype,gfx,layout,beta", "fp16,gfx942,rrr,1"), gemm(beta=1)),
        (row("dtype,layout,g,group_size,weight_dtype", "fp16,rrr,1,0,half"), gemm()),
        ("m,n,k,dtype,out_dtype,transA,transB\n8,6,4,half,float,N,N", gemm(out_dtype="fp32")),
        (
            CONVOLUTION_ROW.format("bias,activation", "1,relu"),
            convolution(epilogue="relu(acc+bias)"),
        ),
        (
            f"{MIOPEN} -y 1 -x 1 -I NHWC -O NHWC -U -1 -Z 0 --trans_output_pad_h 0",
            convolution(filter=1),
        ),
        (
            f"ckProfiler grouped_conv_bwd_weight 5 2 {CK_SIZES} 1 1 1 1 1 1 1 1 1",
            convolution(direction="bwd_weight", dtype="bf16"),
        ),
        (
            f"ckProfiler grouped_conv_bwd_weight 1 2 {CK_SIZES} 1 1 1 1 1 1 1 1 all",
            convolution(direction="bwd_weight"),
        ),
        (
            f"ckProfiler grouped_conv_bwd_weight 1 2 {CK_SIZES} 2 2 1 1 0 0 1 1 1",
            convolution(direction="bwd_weight", stride=2, pad=0, pad_right=1),
        ),
        (
            f"ckProfiler grouped_conv_bwd_data_tile 1 1 {CK_SIZES} 1 1 1 1 1 1 1 1 1 --instance 3",
            convolution(direction="bwd_data"),
        ),
    ],
)
def test_a_line_runs_as_the_problem_that_it_states(tmp_path, text, wanted):
    assert problems(tmp_path, text) == [wanted]


NOT_RUNNABLE = [
    (CLAMP, "activation clamp"),
    *(
        (f"{HIPBLASLT} --{flag}", flag)
        for flag in ("use_e", "amaxD", "scaleD", "scaleAlpha_vector", "amaxScaleA", "swizzleB")
    ),
    (f"{HIPBLASLT} --sparse_b", "sparse_b"),
    (f"{HIPBLASLT} --compute_type f32_bf16_r", "compute_type"),
    (f"{HIPBLASLT} --compute_input_typeA f8_r", "compute_input_typeA"),
    (f"{HIPBLASLT} --scaleA 1 --scaleB 1", "scales on fp16"),
    (f"{HIPBLASLT} -r f8_r --d_type f16_r --scaleA 2 --scaleB 1", "only one operand"),
    (f"{HIPBLASLT} --a_type f8_fnuz_r --b_type fp8_ocp", "encodings"),
    (f"{HIPBLASLT} --beta 1 --ldc 16 --ldd 8", "C's own strides"),
    (f"{HIPBLASLT} --beta 1 --batch_count 2 --stride_c 0 --stride_d 48", "C's own strides"),
    (f"{HIPBLASLT} --beta 1 --c_type f32_r --d_type f16_r", "c_type"),
    (f"{HIPBLASLT} --batch_count 2 --stride_a 64", "B's batch"),
    (f"{HIPBLASLT} --batch_count 2 --stride_a 0 --stride_b 0", "A's batch"),
    (f"{HIPBLASLT} --batch_count 2 --bias_vector --bias_stride 8", "bias_stride"),
    (f"{HIPBLASLT} -r i8_r --d_type i32_r --compute_type i32_r --bias_vector", "int32 output"),
    (f"{ROCBLAS} -r f16_r --flags 4", "flags"),
    (f"{ROCBLAS} -r f16_r --composite_compute_type f8_bf8_f32", "composite_compute_type"),
    (cublaslt("epilogue=EPILOGUE_GELU_AUX_BIAS"), "AUX"),
    (cublaslt("fastAccumulationMode=1"), "fastaccumulationmode"),
    (cublaslt("pointerMode=POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO"), "pointerMode"),
    (cublaslt("fillMode=FILL_MODE_UPPER"), "fillMode"),
    (cublaslt(c="type=R_32F rows=8 cols=6 ld=8", beta=1), "C's own type"),
    (cublaslt("epilogue=EPILOGUE_BIAS", d="ld=6 order=ORDER_ROW"), "row-major D"),
    (f"{MIOPEN} --in_cast_type fp8", "in_cast_type"),
    (f"{MIOPEN} -r 3", "pad_val"),
    (f"{MIOPEN} -Z 1 -L 4", "tensor_vect vector_length"),
    (f"{MIOPEN} -O NHWC", "NCHW and the output NHWC"),
    (f"{MIOPEN} -I NHWC -O NHWC", "NHWC and the filter NCHW"),
    (MIOPEN.replace("fp16", "int8"), "no kernel has int8"),
    (f"ckProfiler grouped_conv_bwd_weight 2 2 {CK_SIZES} 1 1 1 1 1 1 1 1 1", "fp32 weight"),
    (f"ckProfiler grouped_conv_bwd_data 3 1 {CK_SIZES} 1 1 1 1 1 1 1 1", "no kernel has tf32"),
    (row("dtype,scaleAB", "torch.float8_e4m3fnuz,True"), "which scales"),
    (row("cu_num,kernelName", "256,made_up_f4gemm_bf16_per1x32Fp4_64x128"), "block-scaled"),
    (row("cu_num,kernelName", "256,made_up_a16w8_64x128"), "a16w8"),
    (row("cu_num,kernelName", "256,made_up_fp8gemm_bf16_64x128"), "scales on bf16"),
    (row("dtype,kernel", "fp8,a8w8_rowwise"), "which scales"),
    (row("q_dtype_w,q_type", "torch.float8_e4m3fn,per_1x128"), "q_type"),
    (row("dtype,b_dtype", "bf16,uint4"), "4-bit"),
    (row("dtype,weight_bits", "bf16,4"), "weight_bits"),
    (row("precision", "fp8"), "precision"),
    (row("dtype,g", "bf16,4"), "column 'g'"),
    (row("dtype,activation", "bf16,leaky_relu"), "activation leaky_relu"),
    (row("dtype,transA,epilogue", "bf16,N,relu(acc)"), "epilogue"),
    (CONVOLUTION_ROW.format("out_dtype", "fp32"), "out_dtype"),
    (CONVOLUTION_ROW.format("groups", "4"), "groups"),
    (CONVOLUTION_ROW.format("padding", "2x2"), "padding"),
    ("expression,shape,dtype,epilogue\na + b,4x4,fp32,relu(acc)", "epilogue"),
]


@pytest.mark.filterwarnings("ignore:.*unknown column")
@pytest.mark.parametrize(("text", "cause"), NOT_RUNNABLE)
def test_a_line_that_cannot_run_as_it_is_stated_is_skipped_by_name(tmp_path, text, cause):
    line = 2 + text.count("\n")
    with pytest.warns(UserWarning, match=f"w.log: Skipping line {line}: .*{cause}"):
        found = problems(tmp_path, f"hipblaslt-bench -m 3 -n 2 -k 1\n{text}", dtype="bf16")
    assert found == [Problem(2, 3, 1, "fp16", "rrr")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("output", ["saved.csv", "saved.json"])
def test_saving_a_line_does_not_make_it_a_simpler_problem(capsys, tmp_path, output):
    text = "\n".join(text for text, _ in NOT_RUNNABLE)
    done = imported(capsys, tmp_path, text, "--dtype=bf16", "-o", tmp_path / "saved.csv")
    (tmp_path / "saved.json").write_text(done.out)
    with pytest.raises(InputError, match="Nothing can run"):
        read_workloads([str(tmp_path / output)])


def test_import_says_which_readings_the_other_commands_skip(capsys, tmp_path):
    done = imported(capsys, tmp_path, f"{HIPBLASLT}\n{HIPBLASLT} --use_e\n{HIPBLASLT} --use_e")
    (note,) = done.json["not_runnable"]
    assert (note["lines"], note["reason"]) == ([2, 3], "cktune cannot run it with use_e.")
    assert "skip 1 of the problems" in done.err
    assert f"(unsupported: {note['reason']})" in cli(capsys, "import", tmp_path / "w.log").out


def test_a_table_with_only_sizes_is_as_quantised_as_its_name(tmp_path):
    sizes = "M,N,K\n6,8,4"
    assert problems(tmp_path, sizes, "a8w8_untuned_gemm.csv", dtype="fp8") == [A8W8]
    assert problems(tmp_path, sizes, "a16w16.csv", dtype="fp16") == [gemm(layout="rcr")]
    for name in ("a4w4_tuned.csv", "a8w8_mxfp8_untuned_gemm.csv", "llama_w4a16.csv"):
        with pytest.raises(InputError, match="name says"):
            problems(tmp_path, sizes, name, dtype="bf16")
    assert read_workloads(["6x8x4,name=a4w4"])[0].problem == gemm(layout="rcr")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (row("dtype,bacth", "fp16,8"), {}, "'bacth' is unknown. Rename it batch"),
        (row("dtype,bais", "fp16,1"), {}, "Rename it bias"),
        (json.dumps([{"m": 1, "n": 1, "k": 1, "dtype": "half", "layuot": "rrr"}]), {}, "layout"),
        (CONVOLUTION_ROW.format("output", "9x9"), {}, "the other sizes give 18x18"),
        ("function,m,n,k,dtype\nmatmul,,6,4,half", {}, "m is empty"),
        ("n,k,dtype,transA\n6,4,half,T", {"m": "2"}, "m is empty"),
    ],
)
def test_a_row_that_would_be_guessed_at_is_refused(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        problems(tmp_path, text, **options)


def test_labels_and_results_beside_a_problem_do_not_stop_it(tmp_path):
    text = row("dtype,layer_type,group,duration,best,bias_time_us", "fp16,mlp,ffn,3,yes,4")
    with pytest.warns(UserWarning, match="unknown column"):
        assert problems(tmp_path, text) == [gemm(layout="rcr")]


def test_an_argument_that_cannot_run_as_it_is_stated_is_refused():
    with pytest.raises(InputError, match="scales on fp16"):
        read_workloads(["2x3x4", "6x8x4,scale=row"])


TILE_ENGINE = (
    "m,n,k,dtype_a,dtype_b,dtype_c,dtype_acc,layout_a,layout_b,layout_c,name,latency(ms),{}\n"
    "6,8,4,fp16,fp16,fp16,{},RowMajor,ColumnMajor,RowMajor,{},0.5,{}"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TILE_ENGINE.format("metric", "fp16", "gemm_a", "latency"), "sums in fp16"),
        (TILE_ENGINE.format("metric", "fp32", "gemm_multi_d_a", "latency"), "not a plain GEMM"),
        (TILE_ENGINE.format("batch_count", "fp32", "gemm_a", "4"), "'batch'"),
        (row("dtype,group_size,kernel,time_us", "bf16,128,a,5"), "group_size"),
        (row("dtype,kernel,time_us", "bf16,gemm_mxfp4,5"), "block-scaled"),
        (CONVOLUTION_ROW.format("kernel,time_us", "a,5"), "needs its direction"),
    ],
)
def test_a_time_for_another_problem_is_not_imported(capsys, tmp_path, text, cause):
    done = imported(capsys, tmp_path, text)
    (skipped,) = done.json["skipped"]
    assert (done.code, done.json["problems"], cause in skipped["reason"]) == (2, [], True)
