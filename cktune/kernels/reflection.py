"""What a compiled kernel says about itself: its instance string, resources and occupancy."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from cktune.compile import cache
from cktune.compile.amd_schedule import MainLoop, main_loop
from cktune.errors import CompileError, InputError
from cktune.kernels.common import spell_instance
from cktune.kernels.families import space_of
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey, read_field
from cktune.kernels.user.key import UserKey
from cktune.model.arch import SIMDS, architecture
from cktune.model.plan import ceil_div
from cktune.model.source import CodeObject, Resources

_INSTANCE = r"cktune::(\w+)<arch=(\w+)((?:,\w+=\w+)+)>"


def instance_of(key: KernelKey) -> str:
    """The string that the key's C++ must spell: every parameter of its family, by name."""
    space = space_of(key)
    omitted = [name for name in space.family.optional_knobs if not key.fields[name]]
    knobs = [name for name in space.knobs if name not in omitted]
    return spell_instance(space.family.name, key, knobs)


def read_instance(code: CodeObject) -> str:
    """The string is constant data, so it stands in any code object as it is."""
    if (found := re.search(_INSTANCE.encode() + b"\0", code.binary)) is None:
        raise CompileError("The code object holds no instance string.")
    return found[0][:-1].decode()


def parse_instance(text: str) -> KernelKey:
    try:
        if (parts := re.fullmatch(_INSTANCE, text)) is None:
            raise InputError("it must read cktune::FAMILY<arch=ARCH,NAME=VALUE,...>")
        pairs = (pair.split("=") for pair in parts[3].split(",")[1:])
        key = KernelKey.from_fields(
            {name: read_field(name, value) for name, value in pairs}, parts[2]
        )
        if instance_of(key) != text:
            raise InputError(f"it is spelled {instance_of(key)}")
    except KeyError as error:
        raise InputError(
            f"{text!r} is not an instance string: {error} is missing or unknown."
        ) from None
    except InputError as error:
        raise InputError(f"{text!r} is not an instance string: {str(error).rstrip('.')}.") from None
    return key


class Occupancy(NamedTuple):
    blocks_per_unit: int
    waves_per_simd: float
    limited_by: tuple[str, ...]


@dataclass(frozen=True)
class Description:
    kernel: Kernel
    instance: str
    compiler: str
    threads: int
    shared_bytes: int
    """Static and dynamic together. On a CPU, each thread's scratch memory."""
    resources: Resources | None
    occupancy: Occupancy | None
    main_loop: MainLoop | None
    """Of a kernel with MFMAs, where LLVM's tools are installed."""
    lds_read_conflicts: int | None
    """How many ways, by the family's model of the banks. 1 is free of conflicts."""


def describe(kernel: Kernel) -> Description:
    """Compiles the kernel, which needs no device."""
    return describe_code(kernel, cache.compiled(kernel.source()))


def describe_code(kernel: Kernel, code: CodeObject) -> Description:
    launch, arch, resources = kernel._nominal_launch(), architecture(kernel.arch), code.resources
    shared_bytes = launch.shared_bytes + (resources.shared_bytes if resources else 0)
    occupancy = None
    if resources and arch.unit:
        waves = ceil_div(launch.block_size, arch.wave_size)
        limits = arch.unit.resident_blocks(waves, max(resources.registers, 1), shared_bytes)
        blocks = min(limits.values())
        occupancy = Occupancy(
            blocks, blocks * waves / SIMDS, tuple(name for name in limits if limits[name] == blocks)
        )
    instance = kernel.key.entry if isinstance(kernel.key, UserKey) else read_instance(code)
    version = cache.compiler_of(kernel.source()).version
    has_mfma = resources is not None and resources.matrix_instruction == "MFMA"
    return Description(
        kernel,
        instance,
        version,
        launch.block_size,
        shared_bytes,
        resources,
        occupancy,
        main_loop(code.binary, kernel.arch) if has_mfma else None,
        kernel._family.lds_read_conflicts(kernel.key),
    )
