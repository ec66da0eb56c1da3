"""The YAML list of sizes that Triton's `tune_gemm.py` takes, and writes back with its results.

The sizes are row-major, so nothing is swapped.
"""

import re

from cktune.errors import InputError
from cktune.model.cells import Fields
from cktune.workloads.formats import profiles, tables
from cktune.workloads.readings import WorkloadCall

START = re.compile(
    r"^\s*-\s" + "".join(rf"""(?=.*?(?<!\w)["']?{size}["']?\s*:)""" for size in "mnk"),
    re.IGNORECASE | re.DOTALL,
)

_ORDERS = {"t": "r", "true": "r", "n": "c", "false": "c"}
_KERNEL_SETTINGS = re.compile(r"(block|group)_size_[mnk]|split_k")


def read(entry: str, layout: str) -> list[WorkloadCall]:
    """`layout` serves where the entry has no rowMajorA or rowMajorB."""
    keys = profiles.fields_of(entry)
    orders = list(layout)
    for place, name in enumerate(("rowmajora", "rowmajorb")):
        if (stated := keys.pop(name, None)) is not None:
            if stated.lower() not in _ORDERS:
                raise InputError(f"rowMajor{name[-1].upper()} is {stated!r}. Write T or N.")
            orders[place] = _ORDERS[stated.lower()]
    cells = Fields(
        (tables.column_name(name), value)
        for name, value in keys.items()
        if not _KERNEL_SETTINGS.fullmatch(name)
    )
    return tables.read(cells, cells, "".join(orders))
