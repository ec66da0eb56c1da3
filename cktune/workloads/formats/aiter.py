"""AITER's GEMM tables. Each kind of quantisation has a table of its own, with the same columns
as the others, so often only the name of the file or of a kernel tells which it is."""

import re
from typing import NamedTuple, Self

from cktune.errors import InputError
from cktune.model.cells import BLOCK_SCALED, FOUR_BIT, Fields, UnsupportedError, duration
from cktune.model.records import VENDOR
from cktune.ops.gemm.reading import Gemm, plain_type
from cktune.workloads.readings import Prior

COLUMNS = {
    "gfx",
    "cu_num",
    "q_dtype_w",
    "scaleab",
    "bpreshuffle",
    "libtype",
    "kernelid",
    "solidx",
    "kernelname",
}
_BLOCK_SCALED = re.compile(r"block_?scale|per_?1x128")
_MICROSCALED = re.compile(r"mxscale|mxfp\d|fp4|f4gemm|per_?1x(?!128)\d+|group32")
_WIDTHS = re.compile(r"(?<![a-z0-9])(a\d\d?w\d\d?|w\d\d?a\d\d?)(?!\d)")
_INT4 = re.compile(r"(?<![a-z0-9])u?int4(?!\d)")
_EIGHT_BIT = re.compile(r"(?<![a-z0-9])(fp8|f8|int8|i8)(?!\d)")
_SOLUTION_ID = re.compile(r"aiter:(\w+):(-?[0-9]{1,18}):(-?[0-9]{1,18}):([^,\"]*)")


class Solution(NamedTuple):
    """A kernel as the table of 16-bit GEMMs names it: libtype, solidx, splitK and kernelName."""

    library: str
    number: int
    split_k: int = 0
    name: str = ""

    @property
    def id(self) -> str:
        """A hipBLASLt index stays AITER's, since the table does not say which build it is from."""
        return VENDOR if self.library == "torch" else ":".join(["aiter", *map(str, self)])

    @classmethod
    def parse(cls, kernel_id: str) -> Self | None:
        if kernel_id == VENDOR:
            return cls("torch", 0)
        match = _SOLUTION_ID.fullmatch(kernel_id)
        return cls(match[1], int(match[2]), int(match[3]), match[4]) if match else None


def scale_shown_by(names: str) -> str | None:
    """The scales of the 8-bit GEMM that the names of a file or a kernel show, if they show one.

    Raises if they show any other quantisation.
    """
    names = names.lower()
    if found := _MICROSCALED.search(names):
        raise _shown_by(found[0], BLOCK_SCALED)
    if found := _INT4.search(names):
        raise _shown_by(found[0], FOUR_BIT)
    widths = {found[0] for found in _WIDTHS.finditer(names)} - {"a16w16", "w16a16"}
    if others := widths - {"a8w8", "w8a8"}:
        raise _shown_by(min(others), "that quantisation is not supported.")
    if _BLOCK_SCALED.search(names):
        return "block"
    return "rowwise" if widths else None


def _shown_by(word: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"the kernel's or the file's name says {word}, and {reason}")


def with_quantisation(gemm: Gemm, row: Fields, names: str) -> Gemm:
    """Adds what AITER's columns and these names say. A `scale` that the row states stands."""
    scale = scale_shown_by(names) or ("rowwise" if "q_dtype_w" in row else None)
    names_8_bits = _EIGHT_BIT.search(row.get("kernelname", "").lower())
    if scale:
        gemm = _with_8_bit_operands(gemm, row.type("q_dtype_w"), scale)
    elif row.switch("scaleab") or (not gemm.dtype and names_8_bits):
        scale = "unspecified"
    is_preshuffled = row.switch("bpreshuffle") or "preshuffle" in names.lower()
    if "scale" not in row:
        # A's block scales are row-major, and transposed for the kernels with preshuffled weights.
        gemm = gemm._replace(scale=scale, scale_order="mk" if is_preshuffled else "kk")
    return gemm._replace(b_preshuffled=gemm.b_preshuffled or is_preshuffled or None).checked()


def _with_8_bit_operands(gemm: Gemm, stated: str | None, scale: str) -> Gemm:
    """A wider `dtype` is the output's, which is bf16 in AITER's tuners. Block scales mean fp8."""
    is_narrow = gemm.dtype is not None and plain_type(gemm.dtype).size == 1
    operands = stated or (gemm.dtype if is_narrow or scale != "block" else "fp8")
    output = None if is_narrow or gemm.dtype == operands else gemm.dtype
    return gemm._replace(dtype=operands, out_dtype=gemm.out_dtype or output or "bf16")


def result(row: Fields) -> Prior | None:
    """The tuners of CK's kernels write split-K's logarithm, and the others the number itself."""
    if "us" not in row:
        return None
    if (split := row.optional("split_k")) is not None:
        is_logarithm = "kernelid" in row and row.get("libtype", "ck").lower().startswith("ck")
        split = 2**split if is_logarithm and 0 <= split < 32 else max(1, split)
    arch, kernel = row.get("gfx"), row.get("kernelname")
    return Prior(arch, row.optional("cu_num"), kernel, split, duration(row["us"]))


def kernel_of(row: Fields) -> str:
    """The id of a tuned row's kernel. One of CK's goes by its own name."""
    name = row.get("kernelname", "")
    if "solidx" in row and "libtype" in row:
        numbers = row.whole("solidx"), row.whole("split_k", 0)
        kernel = Solution(row["libtype"].lower(), *numbers, name).id
        if not (Solution.parse(kernel) and kernel.isprintable()):
            raise InputError("libtype or kernelName holds a character that no name of AITER's has.")
        return kernel
    if not (name and name.isprintable()):
        raise InputError("kernelName is empty, or holds a control character.")
    prior = result(row)
    slices = prior.split_k if prior else None
    return f"{name}_splitk{slices}" if slices and slices > 1 else name
