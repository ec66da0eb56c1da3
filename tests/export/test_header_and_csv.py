"""A ranking as a C++ header and as CSV."""

import csv
import random
import subprocess

import pytest

from cktune import Problem, Ranking
from tests.support import cli

_PROGRAM = """
#include <functional>
#include <iostream>
#include "heuristic.hpp"
struct Problem { std::int64_t M, N, K; };
int main(int, char** words) {
  using Ids = std::vector<std::string>;
  const std::function<Ids(const Problem&)> f = cktune::Heuristic{words[1], "rcr"};
  for (Problem p; std::cin >> p.M >> p.N >> p.K; std::cout << "\\n")
    for (const std::string& id : f(p)) std::cout << id << " ";
}
"""


@pytest.mark.parametrize(
    ("source", "dtype", "warns"), [("imported", "fp16", False), ("h100", "bf16", True)]
)
def test_the_header_compiles_and_picks_what_python_does(
    fitted_import, fitted_h100_ranking, tmp_path, capsys, source, dtype, warns
):
    path = fitted_h100_ranking if source == "h100" else fitted_import[0] / "ck.json"
    done = cli(capsys, "export", path, "-o", tmp_path / "heuristic.hpp")
    assert (done.code, "not from CK's own kernels" in done.err) == (0, warns)
    (tmp_path / "main.cpp").write_text(_PROGRAM)
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror"
    subprocess.run(["c++", *flags, "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    ranking, pick = Ranking.load(path), random.Random(0).randint
    gemms = [p for p in ranking.problems if isinstance(p, Problem)]
    problems = [p for p in gemms if p == Problem(p.m, p.n, p.k, dtype)][:10]
    problems += [Problem(*(pick(1, 1 << pick(1, 14)) for _ in "mnk"), dtype) for _ in range(40)]
    shapes = "".join(f"{p.m} {p.n} {p.k}\n" for p in problems)
    printed = subprocess.run(
        [tmp_path / "main", dtype], input=shapes, capture_output=True, text=True
    )
    expected = [[name for name in ranking(p) if name != "vendor"][:5] for p in problems]
    assert [line.split()[:5] for line in printed.stdout.splitlines()] == expected


def test_users_names_stay_text_and_the_csv_reads_back(tmp_path, capsys):
    kernel = '=cmd("x")\\*/é'
    with (table := tmp_path / "times.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [
                ["Name", "M", "N", "K", "Kernel", "Time (ms)"],
                *(["@one", 8, 16, 32, kernel, time] for time in ("0,25", "0.75", "0.5")),
                ["@one", 8, 16, 32, "vendor", "0.6"],
                ["bad", 8, 16, 32, "k", "inf"],
            ]
        )
    ranking, options = tmp_path / "r.json", ("--dtype=fp16", "--arch=gfx942", "--json")
    done = cli(capsys, "import", table, "-o", ranking, *options)
    assert [(row["line"], row["kind"]) for row in done.json["skipped"]] == [(6, "error")]
    assert Ranking.load(ranking).entries[Problem(8, 16, 32)].times_us == {
        kernel: 500,
        "vendor": 600,
    }
    assert cli(capsys, "export", ranking, "-o", tmp_path / "out.csv").code == 0
    first, _ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (first["name"], first["kernel"]) == ("'@one", f"'{kernel}")
    again = cli(capsys, "import", tmp_path / "out.csv", *options).json
    assert (again["problems"][0]["time_us"], again["skipped"]) == (500, [])
    cli(capsys, "export", ranking, "-o", tmp_path / "heuristic.hpp")
    (tmp_path / "main.cpp").write_text(_PROGRAM)
    subprocess.run(["c++", "-std=c++17", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main", "fp16"], input=b"8 16 32", capture_output=True)
    assert printed.stdout.decode().split() == [kernel]
