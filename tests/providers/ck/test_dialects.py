"""Finding CK's headers and compiler, and probing headers that declare other releases' templates."""

import pytest

from cktune import DeviceError, Problem
from cktune.providers.ck.instance import dialect_for, why_not_installed
from cktune.providers.ck.toolchain import find_toolchain
from cktune.providers.registry import resolve
from tests.providers.ck.installation import link_installation

_COMMON = """
namespace ck_tile {
using half_t = _Float16;
template <class...> struct tuple {};
template <int...> struct sequence {};
namespace tensor_layout::gemm { struct RowMajor; struct ColumnMajor; }
namespace element_wise { struct PassThrough; }
enum struct memory_operation_enum { set, atomic_add };
using Store = memory_operation_enum;
enum struct GemmPipelineScheduler { Intrawave };
enum struct TailNumber { Full };
template <class, class, class> struct TileGemmShape;
template <class, int, int> struct GemmSpatiallyLocalTilePartitioner;
template <bool, bool, bool, bool, class, class, class, bool, bool, bool>
struct TileGemmUniversalTraits;
template <class> struct GemmPipelineAgBgCrCompV3;
template <class> struct BaseGemmPipelineAgBgCrCompV3 {
  static constexpr bool BlockHasHotloop(int) { return true; }
  static constexpr TailNumber GetBlockLoopTailNum(int) { return {}; }
};
"""
_FIVE, _EIGHT = "class, " * 5, "class, " * 8
_SCHEDULER = "GemmPipelineScheduler = GemmPipelineScheduler::Intrawave"
_WITH_TAIL = f"{_FIVE} {_SCHEDULER}, bool = true, TailNumber = TailNumber::Full"
_PLAIN_ARGUMENTS = (
    "struct GemmHostArgs { GemmHostArgs(const void*, const void*, void*, int, int, int, int, "
    "int, int, int); };"
)
_ARGUMENTS_WITH_D = (
    "struct None {}; template <int> struct GemmHostArgs { GemmHostArgs(const void*, const void*, "
    "None, void*, int, int, int, int, int, int, None, int); };"
)
_DEFAULT_WITHOUT_D = f"{_FIVE} bool, bool, int, int, int, bool, bool = true, Store = Store::set"

# The kinds of the parameters of the pipeline's problem and the two epilogues', and the arguments.
_RELEASES = {
    "May 2025": (
        _WITH_TAIL,
        f"{_FIVE} {'int, ' * 8} bool, Store",
        _DEFAULT_WITHOUT_D,
        _PLAIN_ARGUMENTS,
    ),
    "July 2025": (
        _WITH_TAIL,
        f"{_EIGHT} {'int, ' * 8} bool, Store, int = 1, bool = false, int = 1",
        _DEFAULT_WITHOUT_D,
        _ARGUMENTS_WITH_D,
    ),
    "2026": (
        f"{_FIVE} {_SCHEDULER}, class = void, class = void",
        f"{_EIGHT} {'int, ' * 7} bool, int = 1, bool = false, int = 1",
        f"{_EIGHT} int, int, bool, bool, int, int, int, bool, bool = true",
        _PLAIN_ARGUMENTS,
    ),
}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Writes a checkout of CK that only declares these templates, and names it in CK_DIR."""

    def write(pipeline, cshuffle, default, arguments):
        (tmp_path / "rocm").mkdir()
        monkeypatch.setenv("ROCM_PATH", str(link_installation(tmp_path / "rocm")))
        monkeypatch.setenv("CK_DIR", str(tmp_path / "ck"))
        (headers := tmp_path / "ck/include/ck_tile/ops").mkdir(parents=True)
        (headers / "gemm.hpp").touch()
        (headers / "epilogue.hpp").touch()
        (headers.parent / "core.hpp").write_text(
            f"{_COMMON} template <{pipeline}> struct UniversalGemmPipelineProblem;"
            f"template <{cshuffle}> struct CShuffleEpilogueProblem;"
            f"template <{default}> struct DefaultGemm2DEpilogueProblem; {arguments} }}"
        )

    return write


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("May 2025", {"loop end", "block size", "store"}),
        ("July 2025", {"loop end", "block size", "store", "D tensors", "D arguments"}),
        ("2026", {"D tensors"}),
    ],
)
def test_the_probe_finds_each_releases_spelling(checkout, release, expected):
    checkout(*_RELEASES[release])
    dialect = dialect_for("gfx942")
    found = {
        "loop end": dialect.compiles_loop_end,
        "block size": "kThreads" in dialect.cshuffle_problem,
        "store": "kStore" in dialect.cshuffle_problem,
        "D tensors": "NoTensors" in dialect.cshuffle_problem,
        "D arguments": "<0>" in dialect.host_arguments,
    }
    assert {name for name, is_there in found.items() if is_there} == expected
    assert ("kStore" in dialect.default_problem) == ("store" in expected)

    name = "ck:fp16_rcr_compv4_cshuffle_intrawave_True_True_True_False_128x128x32_2x2x1_32x32x16"
    depths = 32, 64, 1024, 4096, 4128, 14336
    sources = {resolve(name, "gfx942").source(Problem(8, 8, k)) for k in depths}
    assert len(sources) == (4 if dialect.compiles_loop_end else 1)


def test_an_unknown_spelling_is_named(checkout):
    pipeline, _, default, arguments = _RELEASES["2026"]
    checkout(pipeline, "class, class, bool, bool", default, arguments)
    assert "The ck_tile::CShuffleEpilogueProblem in " in why_not_installed("gfx942")


def test_headers_that_do_not_compile_give_the_compilers_error(checkout):
    checkout(*_RELEASES["2026"][:3], "nonsense;")
    assert "core.hpp" in why_not_installed("gfx942")
    assert "ROCm 7.0 or later" in why_not_installed("gfx942")


def _fake_rocm(folder):
    for name in ("include/ck_tile/ops/gemm.hpp", "include/hip/x", "bin/hipcc", "llvm/bin/clang++"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(
            '#!/bin/sh\necho "AMD clang version 20.0 (https://host/llvm roc-7.0)"\n'
            'case "$*" in *coerce*) exit 1;; esac\n'
        )
        (folder / name).chmod(0o755)


def test_an_installation_is_found_by_its_hipcc_with_no_variable_set(tmp_path, monkeypatch):
    _fake_rocm(tmp_path / "rocm-7.0")
    (tmp_path / "hipcc").symlink_to(tmp_path / "rocm-7.0/bin/hipcc")
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    toolchain = find_toolchain()
    assert (toolchain.rocm, toolchain.clang_version) == (
        tmp_path / "rocm-7.0",
        "AMD clang version 20.0 (roc-7.0)",
    )
    flags = " ".join(toolchain.tuning_flags)
    assert ("early-inline-all" in flags, "coerce" in flags) == (True, False)

    (toolchain.include / "ck_tile/ops/gemm.hpp").write_text("// An edit.")
    find_toolchain.cache_clear()
    assert find_toolchain().version != toolchain.version


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("ROCM_PATH", "composablekernel-dev"),
        ("CK_DIR", "CK_DIR is .*empty, which has no"),
        ("HIP_CLANG_PATH", r"clang\+\+, which compiles CK's instances, is not in .*empty"),
    ],
)
def test_a_named_folder_that_lacks_its_part_is_not_passed_over(
    tmp_path, monkeypatch, variable, advice
):
    _fake_rocm(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "empty"))
    with pytest.raises(DeviceError, match=advice):
        find_toolchain()
