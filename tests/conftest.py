import gzip
import os

import pytest
from hypothesis import HealthCheck, settings

from cktune import Registry
from cktune.runtime.discovery import open_device
from tests.support import RELEASED

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("CKTUNE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _empty_default_registry():
    yield
    Registry.default().clear()


@pytest.fixture(scope="session")
def fitted_h100_ranking(tmp_path_factory):
    """The path of a ranking with a fitted heuristic, which is stored compressed."""
    path = tmp_path_factory.mktemp("released") / "fitted.json"
    path.write_bytes(gzip.decompress((RELEASED / "fitted.json.gz").read_bytes()))
    return path


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        device, (wanted,) = open_device(), marker.args
        if device.backend == "cpu" or wanted not in ("any", device.model.arch):
            pytest.skip(f"needs a GPU ({wanted}), and the best device here is {device.spec}")
