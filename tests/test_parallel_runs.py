"""How many processes `python -m pytest` uses, tried on a suite of one test with our conftest.py."""

import pytest

from cktune import host
from tests.support import ROOT, python

_TEST = """
import pathlib

def test_notes_the_number_of_workers(request):
    workers = getattr(request.config, "workerinput", {}).get("workercount", 0)
    pathlib.Path(__file__).with_name("workers").write_text(str(workers))
"""
_DEVICE = """
import types

def open_device():
    return types.SimpleNamespace(backend="{backend}")
"""


@pytest.mark.parametrize(
    ("backend", "arguments", "parallel"),
    [
        ("cpu", (), True),
        ("cpu", ("-p", "no:xdist"), False),
        ("cuda", (), False),
        ("cuda", ("-m", "not gpu"), True),
    ],
)
def test_the_suite_uses_every_core_but_never_shares_a_gpu(
    monkeypatch, tmp_path, backend, arguments, parallel
):
    pytest.importorskip("xdist", reason="needs the test extra")
    conftest = (ROOT / "tests/conftest.py").read_text() + _DEVICE.format(backend=backend)
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_one.py").write_text(_TEST)
    monkeypatch.chdir(tmp_path)
    done = python("-m", "pytest", *arguments, PYTEST_ADDOPTS="")
    assert done.code == 0, done.out + done.err
    assert int((tmp_path / "workers").read_text()) == (host.threads() if parallel else 0)
