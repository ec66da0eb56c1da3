"""`describe`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cktune.cli import options
from cktune.cli.console import show, show_json
from cktune.cli.running import kernel_choice
from cktune.errors import InputError

if TYPE_CHECKING:
    from cktune.kernels.kernel import Kernel


def describe(
    name: Annotated[str, Argument(metavar="ID", help="A kernel's id, or its instance string.")],
    arch: Annotated[
        str | None,
        Option(
            "--arch",
            metavar="ARCH",
            help="By default the best device's, or else one that has the kernel.",
        ),
    ] = None,
    sets: options.SetNames = None,
    diff: Annotated[
        str | None, Option(metavar="ID", help="Show only how this other kernel differs.")
    ] = None,
    brief: Annotated[bool, Option("--brief", help="One line instead of the tree.")] = False,
    source: Annotated[
        bool, Option("--source", help="Print the complete source that is compiled.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show a kernel's parameters and compiled resources.

    It needs a compiler, but no GPU.
    """
    from cktune.kernels import reflection
    from cktune.report import description

    if sum(map(bool, (diff, brief, source))) > 1:
        raise InputError("--diff, --brief and --source each choose what is shown. Give only one.")
    kernel = _find(name, arch, sets)
    if source and not as_json:
        return print(kernel.source().text, end="")
    described = reflection.describe(kernel)
    other = (
        reflection.describe(_find(diff, arch if diff.startswith("cktune::") else kernel.arch, sets))
        if diff
        else None
    )
    if as_json:
        extra: dict[str, object] = {"source": kernel.source().text} if source else {}
        if other:
            extra = {
                "other": description.document(other),
                "differences": description.differences(described, other),
            }
        return show_json(description.document(described) | extra)
    if other:
        print(f"First:  {kernel.id}\nSecond: {other.kernel.id}\n")
        return show(description.difference_table(described, other))
    if brief:
        return print(description.brief(described))
    print(f"{kernel.id}\n{described.instance}\n")
    return show(description.tree(described))


def _find(name: str, arch: str | None, sets: list[str] | None) -> Kernel:
    from cktune.kernels.families import served_archs, space_of
    from cktune.kernels.kernel import Kernel
    from cktune.kernels.key import KernelKey
    from cktune.kernels.reflection import parse_instance
    from cktune.providers.registry import origin_of
    from cktune.runtime.discovery import resolve_arch
    from cktune.tuning.candidates import bare_id

    if name.startswith("cktune::"):
        key = parse_instance(name)
        if arch and resolve_arch(arch) != key.arch:
            raise InputError(f"That instance string is for {key.arch}, not {arch}.")
        return Kernel(key)
    archs = [resolve_arch(arch)] if arch else [resolve_arch(None), options.CK_ARCH, *served_archs()]
    origin = origin_of(bare_id(name))
    if origin.is_user_code or origin.is_library:
        served = [one.archs for one in kernel_choice(archs[0], sets, None, None).loaded_sets]
        first = next((a for a in archs if all(a in own for own in served)), archs[0])
        return kernel_choice(first, sets, None, None).named_kernel(name)
    keys = [KernelKey.parse(bare_id(name), candidate) for candidate in archs]
    keys = [key for key in keys if key.arch in served_archs(key.signature.op)] or keys

    def unfitness(key: KernelKey) -> tuple[bool, bool]:
        space = space_of(key)
        return key.algorithm.pipeline not in space.choices("pipeline", {}), bool(
            space.violation(key)
        )

    return Kernel(min(keys, key=unfitness))
