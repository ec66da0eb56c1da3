"""How the user's release of CK Tile spells the parts of an instance.

CK's names are stable, but its positional template arguments move between releases. One compilation
tries every known spelling, and the errors tell which ones these headers refuse.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cktune.compile import cache as code_cache
from cktune.compile.compilers import first_error
from cktune.errors import CompileError, DeviceError
from cktune.model.source import CodeObject, Source, prelude
from cktune.providers.ck.toolchain import Toolchain

_TYPES = "AType, BType, AccType, CType, RowMajor"
_TYPES_WITH_D = (
    "AType, BType, NoTensors, AccType, CType, NoTensors, RowMajor, "
    "ck_tile::element_wise::PassThrough"
)
_WARP = "kWarpM, kWarpN, kWarpK, kTransposeC"
_TILES = f"kTileM, kTileN, kWavesM, kWavesN, {_WARP}"
_PIPELINE = "AType, BType, AccType, Shape, Traits, kScheduler"
_LOOP_END = "Loop::BlockHasHotloop(kLoopSteps), Loop::GetBlockLoopTailNum(kLoopSteps)"
_SIZES = "kSplitK, request.m, request.n, request.k, request.lda, request.ldb"


class Dialect(NamedTuple):
    """C++ for each part that differs between releases."""

    pipeline_problem: str
    cshuffle_problem: str
    default_problem: str
    host_arguments: str

    @property
    def compiles_loop_end(self) -> bool:
        """Whether a kernel is compiled for the way that its main loop ends, which depends on K."""
        return _LOOP_END in self.pipeline_problem


# The first that compiles is taken, so a longer list comes ahead of one that it starts with.
_SPELLINGS = {
    "pipeline_problem": [
        f"ck_tile::UniversalGemmPipelineProblem<{_PIPELINE}, {_LOOP_END}>",  # 2025
        f"ck_tile::UniversalGemmPipelineProblem<{_PIPELINE}>",  # 2026
    ],
    "cshuffle_problem": [
        f"ck_tile::CShuffleEpilogueProblem<{_TYPES}, kThreads, {_TILES}, kStore>",  # May 2025
        f"ck_tile::CShuffleEpilogueProblem<{_TYPES_WITH_D}, kThreads, {_TILES}, kStore>",
        f"ck_tile::CShuffleEpilogueProblem<{_TYPES_WITH_D}, {_TILES}, kStore>",  # November 2025
        f"ck_tile::CShuffleEpilogueProblem<{_TYPES_WITH_D}, {_TILES}>",  # 2026
    ],
    "default_problem": [
        f"ck_tile::DefaultGemm2DEpilogueProblem<{arguments}>"
        for arguments in (
            f"{_TYPES}, kPadM, kPadN, {_WARP}, kRawStore, kStore",
            f"{_TYPES_WITH_D}, kTileM, kTileN, kPadM, kPadN, {_WARP}, kRawStore, kStore",
            f"{_TYPES_WITH_D}, kTileM, kTileN, kPadM, kPadN, {_WARP}",
        )
    ],
    "host_arguments": [
        f"ck_tile::GemmHostArgs(request.a, request.b, request.c, {_SIZES}, request.ldc)",
        f"ck_tile::GemmHostArgs<0>(request.a, request.b, {{}}, request.c, {_SIZES}, {{}}, "
        "request.ldc)",
    ],
}

_PROBE_ERROR = re.compile(r"^(\w+-\d+):\d+:\d+: error", re.MULTILINE)


@dataclass(frozen=True)
class _Probe:
    """Its output is the list of the refused spellings, so that the cache of code keeps that."""

    toolchain: Toolchain
    arch: str

    @property
    def version(self) -> str:
        return self.toolchain.version

    @property
    def flags(self) -> tuple[str, ...]:
        only_parse = "--offload-device-only", "-fsyntax-only", "-ferror-limit=0"
        return *self.toolchain.flags(self.arch), *only_parse

    def compile(self, text: str) -> CodeObject:
        output, log = self.toolchain.run(text, *self.flags)
        refused = _PROBE_ERROR.findall(log)
        others = "\n".join(line for line in log.splitlines() if not _PROBE_ERROR.match(line))
        if (output is None and not refused) or re.search(r"\berror:", others):
            raise CompileError(first_error(others))
        return CodeObject(json.dumps(refused).encode())


def probe_text(example: str) -> str:
    """`example` declares the constants of some instance. Each spelling has its own file name."""
    lines = [prelude("ck/prelude.h"), example, prelude("ck/shape.h"), "namespace cktune {"]
    for part, spellings in _SPELLINGS.items():
        for index, spelling in enumerate(spellings):
            is_value = part == "host_arguments"
            statement = f"{spelling};" if is_value else f"using Type = {spelling};"
            lines.append(f'#line 1 "{part}-{index}"')
            lines.append(f"inline void {part}_{index}(const Request& request) {{ {statement} }}")
    return "\n".join([*lines, "}", ""])


@cache
def probe_dialect(toolchain: Toolchain, arch: str, example: str) -> Dialect:
    """It takes some seconds, once for each set of headers. Raises DeviceError."""
    advice = "Set CK_DIR to a checkout of Composable Kernel from ROCm 7.0 or later."
    source = Source(probe_text(example), arch, compiler=_Probe(toolchain, arch))
    try:
        refused = json.loads(code_cache.compiled(source).binary)
    except CompileError as error:
        raise DeviceError(
            f"{toolchain.clang} cannot compile a CK Tile GEMM with the headers in "
            f"{toolchain.include} ({error}). {advice}"
        ) from None
    chosen = {}
    for part, spellings in _SPELLINGS.items():
        accepted = [text for i, text in enumerate(spellings) if f"{part}-{i}" not in refused]
        if not accepted:
            name = re.split(r"[<(]", spellings[0])[0]
            raise DeviceError(
                f"The {name} in {toolchain.include} takes arguments that this cktune does not "
                f"know. {advice} If yours is newer than cktune, upgrade cktune."
            )
        chosen[part] = accepted[0]
    return Dialect(**chosen)
