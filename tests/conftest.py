import gzip
import os

import pytest
from hypothesis import HealthCheck, settings

from cktune import Registry, host
from cktune.measure.rounds import WARM_UP_SECONDS
from cktune.model.records import Stage
from cktune.runtime.discovery import open_device
from tests.support import RELEASED, python
from tests.tile_engine_results import HEADER, tile_engine_row

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.pop("COLUMNS", None)  # Tables and help follow it.


def _is_xdist_worker(config):
    return hasattr(config, "workerinput")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Runs the whole suite on every core, unless `-n` says otherwise or pytest-xdist is missing.

    Tests must not share a GPU, so where there is one that takes `-m "not gpu"`.
    """
    if not config.pluginmanager.hasplugin("xdist") or _is_xdist_worker(config):
        return
    names_tests = config.args_source is pytest.Config.ArgsSource.ARGS
    if names_tests or config.option.numprocesses is not None:
        return
    if config.option.markexpr == "not gpu" or open_device().backend == "cpu":
        config.option.numprocesses = "auto"
        if config.option.dist == "no":
            config.option.dist = "loadfile"  # A file's tests share fixtures that are slow to make.
            # By default the files with the fewest tests go last, and some of those are the slowest.
            config.option.loadscopereorder = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Unlike pytest-xdist's own count, this respects a container's CPU quota."""
    return host.threads()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(request, tmp_path_factory):
    """One cache of compiled code for the whole run, which its workers share."""
    folder = tmp_path_factory.getbasetemp()
    if _is_xdist_worker(request.config):
        folder = folder.parent
    os.environ.setdefault("CKTUNE_CACHE_DIR", str(folder / "cache"))


@pytest.fixture(autouse=True)
def _short_warm_up(request, monkeypatch):
    """A final's long warm-up is for a GPU to reach its power limit."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setitem(WARM_UP_SECONDS, Stage.FINAL, WARM_UP_SECONDS[Stage.HEAT])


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


@pytest.fixture(scope="session")
def fitted_import(tmp_path_factory):
    """A folder with a ranking fitted to imported times, and the output of that `fit`."""
    pytest.importorskip("sklearn", reason="needs the fit extra")
    folder, sizes = tmp_path_factory.mktemp("fit"), (16, 128, 512, 2048, 8192)
    rows = [
        tile_engine_row(m, n, k, side, pipeline)
        for m in sizes
        for n, k in ((1024, 4096), (4096, 4096), (8192, 2048))
        for side in (64, 128, 256)
        for pipeline in ("mem", "compv3")
    ]
    (folder / "gemm.csv").write_text("\n".join([HEADER, *rows]))
    assert python("-m", "cktune", "import", folder / "gemm.csv", "-o", folder / "ck.json").code == 0
    return folder, python(
        "-m", "cktune", "fit", folder / "ck.records", "-o", folder / "ck.json", "--json"
    )
