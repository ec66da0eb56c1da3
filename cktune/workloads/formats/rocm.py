"""hipBLASLt and rocBLAS. Their commands, profiles and result tables use the same names."""

import math
import re

from cktune.errors import InputError
from cktune.model.cells import GROUPED, Fields, UnsupportedError, duration, whole
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats.blas import (
    OTHER_BLOCKS,
    Operand,
    activation_name,
    from_column_major,
    has_output_scale,
    is_same_storage,
    is_transposed,
    scale_of,
)
from cktune.workloads.formats.commands import arguments, flags
from cktune.workloads.formats.unread import unread_work
from cktune.workloads.readings import NoiseError, Prior, WorkloadCall

_SHORT = {"m": "m", "n": "n", "k": "k", "r": "precision", "f": "function"}
_SYNONYMS = {
    **{f"size{name}": name for name in "mnk"},
    "transposea": "transa",
    "transposeb": "transb",
    "rocblas_function": "function",
    "swizzle_a": "swizzlea",
    "swizzle_b": "swizzleb",
    "activation": "activation_type",
    "dtype": "precision",
    "batch": "batch_count",
    "count": "call_count",
    "bias": "bias_vector",
    "out_dtype": "d_type",
}
COLUMNS = (
    "transa",
    "transb",
    "grouped_gemm",
    "bias_vector",
    "activation_type",
    "compute_type",
    *(name for operand in "abcd" for name in (f"{operand}_type", f"stride_{operand}")),
    "scalea",
    "scaleb",
    "solution_index",
    "gcnarchname",
    "rocblas_function",
)
"""Those whose names people write in several ways."""
_SIZES = dict.fromkeys("mnk", "128")
_ROCBLAS_GEMM = re.compile(r"(?:rocblas_)?([sdhcz]?)gemm((?:_strided)?_batched)?(_ex3?)?(?:_64)?")
_SCALE_MODES = {"false": "0", "none": "0", "s": "1", "true": "1", "v": "2"}
_BLOCK_MODES = {
    3: "Block_32_UE8M0",
    4: "Block_16_UE8M0",
    5: "Block_32_UE4M3",
    6: "Block_16_UE4M3",
    7: "Block_32_UE5M3",
    8: "Block_16_UE5M3",
    1001: "Block_32_UE8M0_32_8_EXT",
}
_MX_MODE = 3
_EXTRA_WORK = (
    "scaleC",
    "scaleAlpha_vector",
    "amaxScaleA",
    "amaxScaleB",
    "amaxD",
    "use_e",
    "swizzleB",
)
# What is read below, and what matters only together with something that is.
_KNOWN = {
    *COLUMNS,
    *(name.lower() for name in _EXTRA_WORK),
    "scaled",
    "precision",
    "alpha",
    "beta",
    "batch_count",
    "batch_mode",
    "swizzlea",
    "any_stride",
    "lda",
    "ldb",
    "ldc",
    "ldd",
    "lde",
    "stride_e",
    "aux_type",
    "scale_type",
    "bias_type",
    "bias_source",
    "bias_stride",
    "activation_arg1",
    "activation_arg2",
    "compute_input_typea",
    "compute_input_typeb",
    "device_scalar_alpha",
}
_PLAIN_COMPUTE = ("s", "f32", "i32")
_TF32_COMPUTE = ("x", "xf32")
# rocBLAS's other flags round or pack the operands. These only choose among solutions.
_PLAIN_FLAGS = ("0", "2", "8", "10", "none", "use_cu_efficiency", "check_solution_index")


def read_hipblaslt_command(command: str) -> list[WorkloadCall]:
    pairs = _flags(command)
    names = [name for name, _ in pairs]
    if all(names.count(name) > 1 for name in "mnk"):
        raise UnsupportedError(GROUPED)
    # The library's own lines end with their types, and the defaults would hide their loss.
    is_logged = names[0] == "api_method" and ("lda" in names or "k" not in names)
    if is_logged and not {"compute_type", "precision"} & {*names}:
        raise InputError("the line is cut short: it has no --compute_type.")
    return [WorkloadCall(_gemm(Fields(_SIZES | {"precision": "f16_r"} | dict(pairs))))]


def read_rocblas_command(command: str) -> list[WorkloadCall]:
    defaults = _SIZES | dict.fromkeys(("lda", "ldb", "ldc"), "128") | {"precision": "f32_r"}
    return [WorkloadCall(_rocblas_gemm(Fields(defaults | dict(_flags(command)))))]


def read_entry(keys: Fields) -> list[WorkloadCall]:
    """Of either library's profile."""
    fields = Fields(_SIZES | _renamed(keys))
    return [WorkloadCall(_either_gemm(fields), fields.count("call_count"))]


def read_row(cells: Fields) -> list[WorkloadCall]:
    """Of hipblaslt-bench's results, or of any table that has transA and transB."""
    fields, prior = Fields(_renamed(cells)), None
    if "us" in fields:
        arch = fields.get("gcnarchname", "").partition(":")[0] or None
        kernel, time = fields.get("solution_index"), duration(fields["us"])
        prior = Prior(arch, fields.optional("cus"), kernel, us=time)
    return [
        WorkloadCall(_either_gemm(fields), fields.count("call_count"), fields.get("name"), prior)
    ]


def _renamed(fields: Fields) -> dict[str, str]:
    return {_SYNONYMS.get(name, name): value for name, value in fields.items()}


def _flags(command: str) -> list[tuple[str, str]]:
    short = _SHORT | {letter.upper(): name for letter, name in _SHORT.items()}
    pairs = [(_SYNONYMS.get(name, name), value) for name, value in flags(arguments(command), short)]
    if not any(name in ("m", "n", "k", "function", "api_method") for name, _ in pairs):
        raise NoiseError("the command states no size.")
    return pairs


def _either_gemm(fields: Fields) -> Gemm:
    is_hipblaslt = fields.get("function", "matmul").lower() == "matmul"
    return _gemm(fields) if is_hipblaslt else _rocblas_gemm(fields)


def _rocblas_gemm(fields: Fields) -> Gemm:
    if "function" not in fields:
        raise InputError("it names no function. Add -f gemm.")
    if not (parts := _ROCBLAS_GEMM.fullmatch(function := fields.word("function", ""))):
        if "grouped" in function:
            raise UnsupportedError(GROUPED)
        raise UnsupportedError(f"{function} is not a GEMM.")
    letter, batched, _ = parts.groups()
    fields |= {"precision": letter} if letter else {}
    fields |= {} if batched else {"batch_count": "1"}
    return _gemm(fields)


def _gemm(fields: Fields) -> Gemm:
    if fields.get("grouped_gemm", "0").lower() not in ("0", "0.0", "false"):
        raise UnsupportedError(GROUPED)
    bias, activation = fields.switch("bias_vector"), fields.word("activation_type", "none")
    if fields.switch("gradient") and (bias or activation != "none"):
        raise UnsupportedError("the gradient of a bias or an activation is not supported.")
    if _has_mxfp4_weights(fields):
        fields = Fields(fields | {"a_type": "mxfp4", "scalea": "0"})
    scale = _scale(fields)
    a, b, d = (_operand(fields, name) for name in "abd")
    other_work = _other_work(fields, d)
    if fields.switch("scaled"):
        if has_output_scale(a, b, d):
            scale = scale or "tensor"
        else:
            other_work.append("scaleD")
    epilogue = _clamp(fields, bias) if activation == "clamp" else None
    is_tf32 = _compute_type(fields) in _TF32_COMPUTE or fields.get("math_mode") == "1"
    m, n, k = map(fields.whole, "mnk")
    return from_column_major(
        m,
        n,
        k,
        a,
        b,
        d,
        fields.whole("batch_count", 1),
        alpha=fields.real("alpha", 1.0),
        beta=fields.real("beta", 0.0),
        bias=bias and not epilogue,
        activation="none" if epilogue else activation_name(activation),
        epilogue=epilogue,
        scale=scale,
        compute="tf32" if is_tf32 else None,
        b_preshuffled=fields.switch("swizzlea") or None,
        ignored=" ".join(other_work) or None,
    )


def _compute_type(fields: Fields) -> str:
    return fields.word("compute_type", "f32_r").removeprefix("c_").removesuffix("_r")


def _clamp(fields: Fields, bias: bool) -> str | None:
    """The epilogue, or None without bounds: the library's log does not record them."""
    if "activation_arg1" not in fields and "activation_arg2" not in fields:
        return None
    lowest = _bound(fields, "activation_arg1", 0)
    highest = _bound(fields, "activation_arg2", math.inf)
    total = "acc + bias" if bias else "acc"
    if math.isfinite(lowest) and math.isfinite(highest):
        return f"clamp({total}, {lowest}, {highest})"
    if lowest != -math.inf:
        total = f"max({total}, {lowest})"
    if highest != math.inf:
        total = f"min({total}, {highest})"
    return total


def _bound(fields: Fields, name: str, default: float) -> float:
    text = fields.get(name, "").lower()
    if re.fullmatch(r"[-+]?\.?inf(inity)?", text):
        return -math.inf if text[0] == "-" else math.inf
    return fields.real(name, default)


def _other_work(fields: Fields, d: Operand) -> list[str]:
    """The names of the settings that change the work, and that a reading has no field for."""
    names = [name for name in _EXTRA_WORK if fields.switch(name.lower())]
    if _compute_type(fields) not in (*_PLAIN_COMPUTE, *_TF32_COMPUTE):
        names.append("compute_type")
    if fields.get("composite_compute_type", "f32").lower() not in ("f32", "invalid"):
        names.append("composite_compute_type")
    for operand in "ab":
        # The operand is converted to this type before it is multiplied.
        name = f"compute_input_type{operand}"
        is_stated = fields.get(name, "").lower().endswith("_r")
        if is_stated and fields.type(name) != _operand(fields, operand).dtype:
            names.append(f"compute_input_type{operand.upper()}")
    if fields.get("flags", "0").lower() not in _PLAIN_FLAGS:
        names.append("flags")
    batch = fields.whole("batch_count", 1)
    if batch > 1 and fields.switch("bias_vector") and fields.whole("bias_stride", 0):
        names.append("bias_stride")
    if fields.real("beta", 0.0):
        c = Operand(
            fields.type("c_type") or d.dtype,
            ld=fields.whole("ldc", 0),
            batch_stride=fields.optional("stride_c"),
        )
        if c.dtype != d.dtype:
            names.append("c_type")
        elif not is_same_storage(c, d, fields.whole("m"), fields.whole("n"), batch):
            names.append("C's own strides")
    return names + unread_work(fields, _KNOWN)


def _operand(fields: Fields, name: str) -> Operand:
    """What is not said of D is taken from C."""
    other = "c" if name == "d" else name
    return Operand(
        fields.type(f"{name}_type", f"{other}_type", "precision"),
        is_transposed(f"trans{name.upper()}", fields.get(f"trans{name}", "N")),
        fields.whole(f"ld{name}", fields.whole(f"ld{other}", 0)),
        fields.optional(f"stride_{name if f'stride_{name}' in fields else other}"),
    )


def _scale_mode(fields: Fields, name: str) -> int:
    """Modes were once letters, and before that switches."""
    word = fields.get(name, "0").lower()
    return whole(name, _SCALE_MODES.get(word, word))


def _has_mxfp4_weights(fields: Fields) -> bool:
    modes = _scale_mode(fields, "scalea"), _scale_mode(fields, "scaleb")
    return fields.get("a_type", "").lower() == "f4_r" and modes == (_MX_MODE, 0)


def _scale(fields: Fields) -> str | None:
    kinds = []
    for name in ("scalea", "scaleb"):
        if (mode := _scale_mode(fields, name)) > 2:
            described = _BLOCK_MODES.get(mode, f"the scale mode {mode}")
            raise UnsupportedError(f"it has {described}, and {OTHER_BLOCKS}")
        kinds.append((None, "tensor", "rowwise")[max(0, mode)])
    return scale_of(*kinds)
