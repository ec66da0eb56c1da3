import os

import pytest
from hypothesis import HealthCheck, settings

from cktune import DeviceError, Registry
from cktune.runtime.discovery import open_device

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
    os.environ["CKTUNE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _empty_default_registry():
    yield
    Registry.default().clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            open_device("cuda:0")
        except DeviceError as error:
            pytest.skip(f"needs an sm90 GPU: {error}")
