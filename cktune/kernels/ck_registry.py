"""Reading the registry export of CK's own dispatcher."""

import re
import warnings
from typing import Any

from cktune.errors import InputError
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey, Shape, read_field
from cktune.model.arch import architecture

_LAYOUT_LETTERS = {"row_major": "r", "col_major": "c", "packed_external": "p"}
_TYPES = {"dtype": "a", "b_dtype": "b", "out_dtype": "c", "acc_dtype": "acc"}
_SHAPES = {"tile": "tile_shape", "wave": "wave_shape", "warp": "warp_tile_shape"}
_PADS = re.compile(r"_(True|False)_(True|False)_(True|False)_(?:True|False)_")
_PLAIN_GEMM: dict[str, dict[str, object]] = {
    "signature": {
        "transpose_a": False,
        "transpose_b": False,
        "grouped": False,
        "elementwise_op": "PassThrough",
        "num_d_tensors": 0,
        "structured_sparsity": False,
    },
    "algorithm": {"preshuffle": False, "transpose_c": False, "num_wave_groups": 1},
}
"""The fields that no key has, each with the only value that cktune's kernels can stand for."""


def is_ck_export(document: Any) -> bool:
    """cktune's own exports have the same schema, with `cktune` keys added."""
    if "cktune" in document or not {"metadata", "kernels"} <= document.keys():
        return False
    return not any("cktune" in stored for stored in document["kernels"])


def read_kernels(document: Any) -> list[Kernel]:
    """cktune's kernels of the same keys. Those that it lacks are left out, with a warning."""
    if any("identifier" not in stored for stored in document["kernels"]):
        raise InputError("a kernel has no identifier. Of CK's registries, only GEMMs' can be read.")
    kernels, lacking = [], []
    for stored in document["kernels"]:
        try:
            kernel = Kernel(_read_key(stored), stored["name"])
        except InputError as error:
            lacking.append(f"{stored['identifier']}: {error}")
            continue
        _check_identifier(str(stored["identifier"]), kernel.key)
        kernels.append(kernel)
    if lacking and not kernels:
        raise InputError(f"cktune has none of its kernels. The first is {lacking[0]}")
    if lacking:
        warnings.warn(
            f"Left out {len(lacking)} of CK's kernels, which cktune lacks. "
            f"The first is {lacking[0]}",
            stacklevel=1,
        )
    return kernels


def _read_key(stored: dict[str, Any]) -> KernelKey:
    for group, plain in _PLAIN_GEMM.items():
        for field, value in plain.items():
            if stored[group].get(field, value) not in (value, ""):
                raise InputError(f"its {field} is {stored[group][field]}.")
    signature, algorithm = stored["signature"], stored["algorithm"]
    texts = {name: signature[f"dtype_{operand}"] for name, operand in _TYPES.items()}
    texts |= {name: algorithm[name] for name in ("pipeline", "scheduler", "epilogue", "persistent")}
    texts |= {name: Shape(**algorithm[field]) for name, field in _SHAPES.items()}
    texts["layout"] = "".join(_LAYOUT_LETTERS[signature[f"layout_{x}"]] for x in "abc")
    texts["split_k"] = signature["split_k"]
    # The pads have no field. Early releases left them out of the identifier too, but not the name.
    pads = _PADS.search(stored["identifier"]) or _PADS.search(stored["name"])
    if pads is None:
        raise InputError("neither its identifier nor its name says which sizes it pads.")
    texts |= zip(("pad_m", "pad_n", "pad_k"), pads.groups(), strict=True)
    fields = {name: read_field(name, str(text)) for name, text in texts.items()}
    return KernelKey.from_fields(fields, architecture(stored["gfx_arch"]).name)


def _check_identifier(identifier: str, key: KernelKey) -> None:
    if _PADS.search(identifier) and identifier != key.ck_identifier:
        raise InputError(
            f"the fields of {identifier} contradict it, and spell {key.ck_identifier}."
        )
