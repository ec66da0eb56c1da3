"""The CPU family's kernels for 8-bit and 4-bit operands. See native/cpu/quantised.cpp."""

from collections.abc import Mapping

from cktune.kernels.common import b_types
from cktune.kernels.cpu import Cpu
from cktune.kernels.family import Fields, Knob, SelfTest
from cktune.kernels.key import KernelKey
from cktune.kernels.specialising import assemble
from cktune.kernels.window import MatrixProblem
from cktune.model.arch import Architecture
from cktune.model.plan import Argument, Group, Pointer, Slot, int64
from cktune.model.source import Source
from cktune.model.types import DataType, Layout, Scale
from cktune.model.weights import ACTIVATION_TYPES, SCALE_BLOCK
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem

_FLOAT_OUTPUTS = DataType.FP16, DataType.BF16, DataType.FP32


class CpuQuantised(Cpu):
    name = "cpu_quantised"
    operations = (GEMM,)
    pipelines = ("dequantise",)

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        plain = super().knobs(arch, op)
        return {
            "dtype": (DataType.FP8, DataType.BF8, DataType.INT8, *ACTIVATION_TYPES),
            "layout": plain["layout"],
            "pipeline": self.pipelines,
            "b_dtype": _b_types,
            "out_dtype": _output_types,
            **{name: plain[name] for name in ("tile", "wave", "warp", "split_k")},
        }

    def violation(self, key: KernelKey) -> str | None:
        if key.signature.b_dtype.is_four_bit and key.signature.layout is not Layout.RCR:
            return "4-bit weights have only layout rcr"
        return super().violation(key)

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(self.name, 3)

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        pipeline = "dequantise: both operands are scaled into fp32 panels for each step of K"
        return {**super().traits(key), "Pipeline": pipeline}

    def source(self, key: KernelKey, problem: MatrixProblem | None) -> Source:
        dtype, b_dtype = key.signature.dtype, key.signature.b_dtype
        constants: dict[str, int | DataType] = {
            **self.constants(key),
            "BElement": b_dtype,
            "BScale": dtype if b_dtype.is_four_bit else DataType.FP32,
            "kFourBit": b_dtype.is_four_bit,
            "kMxfp4": b_dtype is DataType.MXFP4,
        }
        return assemble("cpu/quantised.cpp", key, problem, constants)

    def _inputs(self, problem: MatrixProblem) -> list[Argument]:
        assert isinstance(problem, Problem)
        sizes = map(int64, (problem.m, problem.n, problem.k))
        return [_operand(problem, "a"), _operand(problem, "b"), Pointer(Slot.WORKSPACE), *sizes]


def _b_types(fields: Fields) -> list[DataType]:
    is_activation = fields["dtype"] in ACTIVATION_TYPES
    return [DataType.INT4, DataType.MXFP4] if is_activation else b_types(fields)


def _output_types(fields: Fields) -> tuple[DataType, ...]:
    """Sums are in fp32, which does not hold every int32."""
    dtype = fields["dtype"]
    if dtype in ACTIVATION_TYPES:
        return dtype, DataType.FP32
    return (*_FLOAT_OUTPUTS, DataType.FP8, DataType.BF8) if dtype.is_float8 else _FLOAT_OUTPUTS


def _operand(problem: Problem, name: str) -> Group:
    """An Operand of native/cpu/operand.h."""
    operands = {operand.name: operand for operand in problem.operands}
    values, scales = operands[name], operands.get(f"scale_{name}")
    is_weights = name == "b" and problem.weight_format is not None
    steps = values.tensor.strides[1:]
    if name == "b" and not is_weights:  # It is K x N, and its lines are its columns.
        steps = steps[::-1]

    scale_steps, lines_per_scale, group_size = (0, 0), 1, SCALE_BLOCK
    if scales and is_weights:
        scale_steps, group_size = scales.tensor.strides[1:], problem.group_size
    elif scales and problem.scale is Scale.BLOCK:
        scale_steps = scales.tensor.strides[1:]
        lines_per_scale = SCALE_BLOCK if name == "b" else 1
    elif problem.scale is Scale.ROW:
        scale_steps = 1, 0
    zeros = operands.get(f"zero_{name}")
    return Group(
        (
            values.pointer,
            *map(int64, (values.tensor.batch_step, *steps)),
            scales.pointer if scales else int64(0),
            *map(int64, (scales.tensor.batch_step if scales else 0, *scale_steps)),
            *map(int64, (lines_per_scale, group_size)),
            zeros.pointer if zeros else int64(0),
        )
    )
