"""The JSON schema of CK's registry export."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from cktune.errors import InputError
from cktune.files import check_format
from cktune.kernels import ck_registry
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey, KernelSignature
from cktune.kernels.user.key import UserKey, keys_of, read_recipe
from cktune.model.types import GEMM_LAYOUTS
from cktune.ops.conv import CONV

_FORMAT, _VERSION = "cktune-registry", 1
_LAYOUT_NAMES = {"r": "row_major", "c": "col_major"}
_OWN_FIELDS = (
    "pad_m",
    "pad_n",
    "pad_k",
    "cluster",
    "stages",
    "dependent_launch",
    "prefetch",
    "stream_k",
    "placed",
)

Entries = Sequence[tuple[Kernel, str]]
"""Each kernel with the name of its priority."""


def write(name: str, entries: Entries, statistics: bool) -> dict[str, Any]:
    kernels = [_describe(kernel, priority) for kernel, priority in entries]
    document: dict[str, Any] = {
        "metadata": {
            "timestamp": datetime.now().isoformat(timespec="seconds"),
            "registry_name": name,
            "total_kernels": len(kernels),
            "export_version": "1.0.0",
        }
    }
    if statistics and kernels:
        document["statistics"] = _statistics(kernels)
    return document | {"kernels": kernels, "cktune": {"format": _FORMAT, "version": _VERSION}}


def read(document: Any) -> tuple[str, Entries]:
    """An id holds the whole key. An edit that disagrees with it is refused rather than ignored."""
    if ck_registry.is_ck_export(document):  # It has no priorities.
        kernels = ck_registry.read_kernels(document)
        return document["metadata"]["registry_name"], [(kernel, "normal") for kernel in kernels]
    check_format(document.get("cktune"), _FORMAT, _VERSION)
    entries = []
    for stored in document["kernels"]:
        kernel = Kernel(_read_key(stored), stored["name"])
        priority = stored["cktune"]["priority"]
        expected = _describe(kernel, priority)
        for group in ("signature", "algorithm", "cktune"):
            for field, value in stored[group].items():
                if value != expected[group].get(field, value):
                    raise InputError(f"{field} is {value}, which contradicts the id {kernel.id}.")
        entries.append((kernel, priority))
    return document["metadata"]["registry_name"], entries


def _read_key(stored: dict[str, Any]) -> KernelKey:
    identifier, arch = stored["identifier"], stored["gfx_arch"]
    if "recipe" not in stored["cktune"]:
        return KernelKey.parse(identifier, arch)
    keys = keys_of(read_recipe(stored["cktune"]["recipe"], Path()), arch)
    if [key.id for key in keys] != [identifier]:
        raise InputError(f"the recipe of {identifier} contradicts that id.")
    return keys[0]


def _describe(kernel: Kernel, priority: str) -> dict[str, Any]:
    key = kernel.key
    signature, algorithm, fields = key.signature, key.algorithm, key.fields
    own = {name: fields[name] for name in _OWN_FIELDS} | {"cluster": fields["cluster"]._asdict()}
    if hasattr(algorithm, "footprint"):
        own["footprint"] = fields["footprint"]._asdict()
    if fields["halo"]:
        own["halo"] = fields["halo"]
    if isinstance(key, UserKey):
        constants = {name: [value] for name, value in key.constants}
        own["recipe"] = json.loads(json.dumps({**key.recipe.table, "constants": constants}))
    return {
        "name": kernel.name,
        "identifier": kernel.id,
        "signature": {
            "dtype_a": signature.dtype,
            "dtype_b": signature.b_dtype,
            "dtype_c": signature.out_dtype,
            "dtype_acc": signature.acc_dtype,
            **{f"layout_{o}": name for o, name in zip("abc", _layouts(signature), strict=True)},
            **_convolution(signature),
            "transpose_a": False,
            "transpose_b": False,
            "grouped": signature.op == CONV,
            "split_k": signature.split_k,
            "elementwise_op": "PassThrough",
            "num_d_tensors": 0,
            "structured_sparsity": False,
        },
        "algorithm": {
            "tile_shape": algorithm.tile._asdict(),
            "wave_shape": algorithm.wave._asdict(),
            "warp_tile_shape": algorithm.warp._asdict(),
            "pipeline": algorithm.pipeline,
            "scheduler": fields["scheduler"],
            "epilogue": fields["epilogue"],
            "block_size": kernel._nominal_launch().block_size,
            "double_buffer": algorithm.pipeline == "compv4",
            "persistent": fields["persistent"],
            "preshuffle": False,
            "transpose_c": fields["swap"],
            "num_wave_groups": 2 if algorithm.pipeline == "pingpong" else 1,
        },
        "gfx_arch": key.arch,
        "cktune": {"priority": priority, **own},
    }


def _layouts(signature: KernelSignature) -> list[str]:
    if signature.layout in GEMM_LAYOUTS:
        return [_LAYOUT_NAMES[order] for order in signature.layout]
    return [signature.layout] * 3


def _convolution(signature: KernelSignature) -> dict[str, Any]:
    """What CK's convolution registry calls them."""
    if signature.op != CONV:
        return {}
    types = {f"dtype_{tensor}": signature.dtype for tensor in ("in", "wei", "out")}
    shape = {"layout": signature.layout, "ndim_spatial": signature.layout.rank}
    return types | shape | {"op": signature.direction}


def _statistics(kernels: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    groupings: dict[str, Callable[[dict[str, Any]], str]] = {
        "by_datatype": lambda k: "_".join(k["signature"][f"dtype_{o}"] for o in "abc"),
        "by_pipeline": lambda k: k["algorithm"]["pipeline"],
        "by_scheduler": lambda k: k["algorithm"]["scheduler"],
        "by_layout": lambda k: "_".join(k["signature"][f"layout_{o}"] for o in "abc"),
        "by_gfx_arch": lambda k: k["gfx_arch"],
    }
    return {
        name: dict(sorted(Counter(map(group, kernels)).items()))
        for name, group in groupings.items()
    }
