"""One kernel by meaning: as a line, a tree, a JSON document, or beside another."""

from typing import Any

from rich.text import Text
from rich.tree import Tree

from cktune.compile.amd_schedule import LEGEND, llvm_tool
from cktune.kernels.reflection import Description
from cktune.model.arch import Architecture, architecture
from cktune.model.operation_registry import operation_named
from cktune.model.problem_base import Variant
from cktune.report.terminal import Table

Traits = dict[str, dict[str, str]]


def traits(described: Description) -> Traits:
    kernel, signature = described.kernel, described.kernel.key.signature
    arch = architecture(kernel.arch)
    return {
        "Signature": {
            "Operation": _operation(kernel.variant),
            **_operands(kernel.variant, arch),
            "Accumulator": signature.acc_dtype.array_name,
            "Slices of K": str(signature.split_k),
        },
        "Algorithm": {
            "Architecture": f"{arch.name} ({arch.description})",
            **(
                {} if kernel.origin.is_user_code else {"Block tile": str(kernel.key.algorithm.tile)}
            ),
            **kernel._family.traits(kernel.key),
        },
        "Resources": _resources(described),
        **({"Main loop": facts} if (facts := _main_loop(described)) else {}),
    }


def _operation(variant: Variant) -> str:
    return operation_named(variant.op).describe(variant)


def _operands(variant: Variant, arch: Architecture) -> dict[str, str]:
    operands = operation_named(variant.op).describe_operands(variant)
    return {name: f"{arch.array_name(dtype)}, {role}" for name, (dtype, role) in operands.items()}


def _resources(described: Description) -> dict[str, str]:
    if described.kernel._family.needs_python:  # What it launches is known only once it runs.
        return {"Compiler": described.compiler}
    memory = f"{described.shared_bytes:,} bytes"
    if not (described.resources and described.occupancy):
        return {"Compiler": described.compiler, "Scratch memory": f"{memory} for each thread"}
    blocks, waves, limits = described.occupancy
    rdna = architecture(described.kernel.arch).instruction_family == "WMMA"
    unit = "workgroup processor" if rdna else "compute unit"
    return {
        "Compiler": described.compiler,
        "Threads": str(described.threads),
        "Registers": str(described.resources.registers),
        "Spilled registers": str(described.resources.spills),
        "Matrix instruction": described.resources.matrix_instruction or "none",
        "Shared memory (LDS)": memory,
        "Occupancy": f"{blocks} block{'' if blocks == 1 else 's'} a {unit}, {waves:g} waves a SIMD",
        "Limited by": " and ".join(limits),
    }


def _main_loop(described: Description) -> dict[str, str]:
    facts, loop, arch = {}, described.main_loop, described.kernel.arch
    if loop:
        facts["Pattern"] = loop.pattern
        facts["Legend"] = LEGEND
        facts["Longest run of MFMAs"] = f"{loop.longest_run} of {loop.mfmas}"
        facts["Matrix units busy (estimate)"] = f"needs an llvm-mca that can read this {arch} code"
        if estimate := loop.estimate:
            facts["Matrix units busy (estimate)"] = (
                f"{estimate.matrix_busy:.0%} of {estimate.cycles} cycles, by llvm-mca for one wave"
            )
    elif described.resources and described.resources.matrix_instruction == "MFMA":
        readable = llvm_tool("llvm-objdump", arch)
        facts["Pattern"] = "none found" if readable else f"needs an llvm-objdump that knows {arch}"
    if ways := described.lds_read_conflicts:
        verdict = "none" if ways == 1 else f"{ways}-way"
        facts["LDS read conflicts"] = (
            f"{verdict}, by a model of {architecture(arch).lds_banks} banks"
        )
    return facts


def brief(described: Description) -> str:
    key, resources = described.kernel.key, described.resources
    split = f", K in {key.signature.split_k} slices" if key.signature.split_k > 1 else ""
    used = f", {resources.registers} registers, {resources.spills} spilled" if resources else ""
    how = f"{key.algorithm.tile} tile, {key.algorithm.pipeline} pipeline"
    if not described.kernel._family.needs_python:
        used += f", {described.shared_bytes / 1024:.3g} KiB shared"
    return (
        f"{key.signature.dtype} {key.signature.layout} {_operation(key.variant)} for {key.arch}: "
        f"{described.instance if described.kernel.origin.is_user_code else how}{split}{used}"
    )


def tree(described: Description) -> Tree:
    root = Tree(Text(brief(described), "bold"))
    for group, facts in traits(described).items():
        branch = root.add(Text(group, "bold"))
        for name, fact in facts.items():
            branch.add(Text(f"{name}: {fact}"))
    return root


def document(described: Description) -> dict[str, Any]:
    resources, occupancy, loop = described.resources, described.occupancy, described.main_loop
    return {
        "id": described.kernel.id,
        "arch": described.kernel.arch,
        "instance": described.instance,
        "brief": brief(described),
        "traits": traits(described),
        "resources": {
            "registers": resources and resources.registers,
            "shared_bytes": described.shared_bytes,
            "spills": resources and resources.spills,
            "matrix_instruction": resources and resources.matrix_instruction,
            "threads": described.threads,
            "occupancy": occupancy and occupancy._asdict(),
            "lds_read_conflicts": described.lds_read_conflicts,
        },
        "main_loop": loop
        and {
            "pattern": loop.pattern,
            "mfmas": loop.mfmas,
            "longest_mfma_run": loop.longest_run,
            "estimate": loop.estimate and loop.estimate._asdict(),
        },
    }


def differences(first: Description, second: Description) -> dict[str, list[str | None]]:
    left, right = (
        {n: fact for group in traits(d).values() for n, fact in group.items()}
        for d in (first, second)
    )
    return {
        name: [left.get(name), right.get(name)]
        for name in left | right
        if left.get(name) != right.get(name)
    }


def difference_table(first: Description, second: Description) -> Table:
    rows = [
        (name, left or "-", right or "-")
        for name, (left, right) in differences(first, second).items()
    ]
    return Table("Differs in", "First", "Second", rows=rows)
