import pytest

from cktune import CompileError
from cktune.compile import cache
from cktune.model.source import Source
from tests.support import CPU

SOURCE = Source("int answer = 42;", CPU)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKTUNE_CACHE_DIR", str(tmp_path))


def test_an_entry_is_found_only_for_the_same_text_and_target():
    code = cache.compiled(SOURCE)
    assert cache.lookup(SOURCE) == code
    assert cache.lookup(Source("int answer = 43;", CPU)) is None
    assert cache.lookup(Source(SOURCE.text, "sse2" if CPU != "sse2" else "avx2")) is None


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"[]\n" + data]
)
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    code = cache.compiled(SOURCE)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.lookup(SOURCE) is None
    assert cache.compiled(SOURCE) == code == cache.lookup(SOURCE)


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CKTUNE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="CKTUNE_CACHE_DIR"):
        assert cache.compiled(SOURCE).binary


def test_an_error_names_the_real_file_and_line():
    with pytest.raises(CompileError, match=r"cpu/vectors\.h:\d+.*kLanes"):
        cache.compiled(Source.assemble("cpu/gemm.cpp", CPU))
