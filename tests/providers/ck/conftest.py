import pytest

from tests.providers.ck.installation import forget_installation


@pytest.fixture(autouse=True)
def _no_installation_is_named(monkeypatch):
    monkeypatch.delenv("CK_DIR", raising=False)
    monkeypatch.delenv("HIP_CLANG_PATH", raising=False)
    forget_installation()
    yield
    forget_installation()
