"""What surrounds the printed statements in each language: helpers, signature and work items."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cktune.model.formula import Formula
from cktune.model.plan import ceil_div
from cktune.model.source import prelude
from cktune.model.types import Choice
from cktune.writer.arguments import Argument, StorageArgument
from cktune.writer.draft import checked_name
from cktune.writer.ir import ElementType, Literal, Node, Statement, Variable
from cktune.writer.library import helpers_for
from cktune.writer.printer import Printer, indented, nested
from cktune.writer.tiles import Tile, compute

ITEM = "item"
_INLINE = "CKTUNE_INLINE"


class Language(Choice):
    HIP = "hip"
    CUDA = "cuda"
    OPENCL = "opencl"
    CPP = "cpp"

    def items_per_block(self, threads: int) -> int:
        """CPU threads take blocks from a shared counter, so larger blocks reduce contention."""
        return 16 * threads if self is Language.CPP else threads


@dataclass(frozen=True)
class Program:
    name: str
    arguments: tuple[Argument, ...]
    threads: int
    items: Node
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class _Dialect:
    helper_files: tuple[str, ...]
    inline: str
    head: str
    item: str | None
    """None where a block is a loop over its items."""
    pointer: str = "{}* __restrict__"


_GPU_HEAD = 'extern "C" __global__ void __launch_bounds__({threads}) {name}('
_DIALECTS: Mapping[Language, _Dialect] = {
    Language.HIP: _Dialect(
        ("hip.h", "built_ins.h", "vectors.h", "functions.h"),
        "__device__ inline",
        _GPU_HEAD,
        "__builtin_amdgcn_workgroup_id_x() * {threads} + __builtin_amdgcn_workitem_id_x()",
    ),
    Language.CUDA: _Dialect(
        ("cuda.h", "vectors.h", "functions.h"),
        "__device__ inline",
        _GPU_HEAD,
        "blockIdx.x * {threads} + threadIdx.x",
    ),
    Language.OPENCL: _Dialect(
        ("opencl.h", "functions.h"),
        "static inline",
        "__kernel void {name}(",
        "get_global_id(0)",
        "__global {}* restrict",
    ),
    Language.CPP: _Dialect(
        ("host.h", "built_ins.h", "vectors.h", "functions.h"),
        "static inline",
        'extern "C" __attribute__((flatten)) void {name}(',
        None,
    ),
}


def translation_unit(program: Program, language: Language) -> str:
    return _translation_unit(program, language, _DIALECTS[language])


def runnable(program: Program, language: Language, emulated: bool) -> str:
    """The same code, with what cktune's own compilers and devices need around it."""
    dialect, name = _DIALECTS[language], program.name
    if emulated:
        files = ("emulator.h", *_DIALECTS[Language.CPP].helper_files)
        dialect = replace(dialect, helper_files=files)
    code = _translation_unit(program, language, dialect)
    if language is Language.CPP:
        call = ", ".join([*(a.name for a in program.arguments), "host::this_block.index"])
        parameters = ", ".join(_parameters(program, dialect, Printer()))
        code += f"namespace entry {{\nstatic void {name}({parameters}) {{ ::{name}({call}); }}\n"
        code += f"CKTUNE_EXPORT({name})\n}}\n"
    else:
        code += f"CKTUNE_EXPORT({name})\n"
    return f'{prelude("writer/keywords.h")}\n#line 1 "{name}"\n{code}'


def scalar_function(formula: Formula, name: str) -> str:
    """`float name(float, ...)`, with a parameter for each of `formula.names`.

    It follows common/platform.h in a source for any GPU, the emulator or the host.
    """
    operands = {
        operand: Variable(f"{operand.lower()}_{index}", ElementType.FP32)
        for index, operand in enumerate(formula.names)
    }
    result = compute(formula, {operand: Tile(variable) for operand, variable in operands.items()})
    parameters = ", ".join(f"float {variable.name}" for variable in operands.values())
    body = f"  return {Printer().expression(result.node)};"
    lines = [f"// {formula}", f"namespace {checked_name(name)}_parts {{"]
    for directive, language in (
        ("#if defined(__CUDA_ARCH__)", Language.CUDA),
        ("#elif defined(__HIP__)", Language.HIP),
        ("#else", Language.CPP),
    ):
        lines += [directive, *helpers_for(body, _DIALECTS[language].helper_files)]
    lines += ["#endif", f"{_INLINE} float {name}({parameters}) {{", body, "}", "}"]
    return "\n".join([*lines, f"using {name}_parts::{name};", ""])


def _translation_unit(program: Program, language: Language, dialect: _Dialect) -> str:
    printer = Printer(opencl=language is Language.OPENCL)
    threads, items = language.items_per_block(program.threads), printer.expression(program.items)
    parameters, body = _parameters(program, dialect, printer), printer.lines(program.body)
    if dialect.item is None:
        parameters.append("int block")
        end = f"const int end = min_whole((block + 1) * {threads}, {items});"
        body = [end, *nested(f"for (int {ITEM} = block * {threads}; {ITEM} < end; ++{ITEM})", body)]
    else:
        start = [f"const unsigned {ITEM} = {dialect.item.format(threads=threads)};"]
        if not isinstance(program.items, Literal) or program.items.value % threads:
            start.append(f"if ({ITEM} >= {items}) return;")
        body = [*start, *body]
    head = dialect.head.format(name=program.name, threads=threads)
    signature = ",\n".join(f"    {parameter}" for parameter in parameters)
    kernel = "\n".join([head, f"{signature}) {{", *indented(body), "}\n"])
    helpers = [
        h.replace(_INLINE, dialect.inline) for h in helpers_for(kernel, dialect.helper_files)
    ]
    return "\n\n".join([_instructions(program, language, items), *helpers, kernel])


def _parameters(program: Program, dialect: _Dialect, printer: Printer) -> list[str]:
    def spelt(argument: Argument) -> str:
        kind = printer.type_name(argument.dtype)
        if isinstance(argument, StorageArgument):
            kind = dialect.pointer.format(kind if argument.written else f"const {kind}")
        return f"{kind} {argument.name}"

    return list(map(spelt, program.arguments))


def _instructions(program: Program, language: Language, items: str) -> str:
    width = max((len(argument.name) for argument in program.arguments), default=0)
    lines = ["Arguments:", *(f"  {a.name:{width}}  id {a.id}: {a}" for a in program.arguments)]
    threads = language.items_per_block(program.threads)
    blocks = f"ceil(({items}) / {threads})"
    if isinstance(program.items, Literal):
        blocks = str(ceil_div(int(program.items.value), threads))
    if language is Language.CPP:
        lines.append(f"Launch: one call, on any thread, for each block below {blocks}.")
    elif language is Language.OPENCL:
        lines.append(f"Launch: a global size of {blocks} * {threads}, in one dimension.")
    else:
        lines.append(f"Launch: <<<{blocks}, {threads}>>>")
    return "\n".join(f"// {line}" for line in lines)
