"""One build of the library, and of the programs on it, for every test here."""

import shutil

import pytest

from cktune.model.records import VENDOR
from cktune.runtime.discovery import open_device
from tests.amd import unavailable
from tests.export.bundle.programs import (
    BATCHED,
    DEEP,
    FLAGS,
    HERE,
    PLAIN,
    SPLIT,
    SQUARE,
    TRANSPOSED,
    build,
    export,
    ranking_of,
    run,
)
from tests.support import ROOT


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bundles")


@pytest.fixture(scope="session")
def cpu_ranking():
    winners = {SQUARE: [VENDOR, SPLIT.id], DEEP: [SPLIT.id, PLAIN.id], BATCHED: [TRANSPOSED.id]}
    return ranking_of(open_device("cpu").model, winners, [PLAIN, SPLIT, TRANSPOSED])


@pytest.fixture(scope="session")
def cpu_bundle(folder, cpu_ranking):
    return export(cpu_ranking, folder / "a bundle's folder")


@pytest.fixture(scope="session")
def example(folder, cpu_bundle):
    """The library is the same for every bundle, so one build serves all."""
    if not shutil.which("cmake"):
        unavailable("needs CMake")
    options = f"-DBUNDLE={cpu_bundle}", f"-DCMAKE_CXX_FLAGS={' '.join(FLAGS)}"
    unoptimised = "-DCMAKE_BUILD_TYPE=None"
    build("cmake", "-S", ROOT / "examples/bundle", "-B", folder / "build", *options, unoptimised)
    build("cmake", "--build", folder / "build")
    return folder / "build/multiply"


@pytest.fixture(scope="session")
def prober(folder, cpu_bundle, example):
    """Builds a program that answers requests, and gives the function that asks it."""

    def built(name):
        library = example.parent / "cktune/libcktune_dispatcher.a"
        inputs = f"-I{ROOT}", f"-I{cpu_bundle}/include", HERE / f"{name}.cpp", library
        build("c++", *FLAGS, *inputs, "-ldl", "-pthread", "-o", folder / name)

        def answers(bundle, requests=(), device=0, **environment):
            done = run(folder / name, bundle, device, text="\n".join(requests), **environment)
            assert done.returncode == 0, done.stderr
            return done.stdout.splitlines()

        return answers

    return built


@pytest.fixture(scope="session")
def ask(prober):
    return prober("probe")


@pytest.fixture(scope="session")
def ask_by_name(prober):
    return prober("named_probe")
