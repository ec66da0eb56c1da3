"""The order in which the compilers take their sources."""

import threading
from contextlib import closing

import pytest

from cktune import InputError, host
from cktune.measure.compiler_pool import CompilerPool
from cktune.model.source import CodeObject, Source
from tests.support import CPU


def test_what_a_search_waits_for_goes_ahead_of_what_was_only_foreseen(monkeypatch):
    order, all_submitted = [], threading.Event()

    def compile_in_turn(pool, source):
        all_submitted.wait(10)
        order.append(source.text)
        if source.text == "refused":
            raise InputError("no compiler takes it")
        return CodeObject(source.text.encode())

    monkeypatch.setattr(host, "cores", lambda: 1)
    monkeypatch.setattr(CompilerPool, "_compile", compile_in_turn)
    with closing(CompilerPool()) as pool:
        pool.submit(Source("first", CPU))
        last = pool.submit(Source("foreseen", CPU), urgent=False)
        pool.submit(Source("foreseen, then wanted", CPU), urgent=False)
        refused = pool.submit(Source("refused", CPU))
        pool.submit(Source("foreseen, then wanted", CPU))
        all_submitted.set()
        assert last.result().binary == b"foreseen"
    assert order == ["first", "refused", "foreseen, then wanted", "foreseen"]
    with pytest.raises(InputError):
        refused.result()
