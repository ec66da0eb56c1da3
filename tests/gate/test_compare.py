"""`compare`, on made-up runs and on the published ones."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cktune import Problem
from cktune.dispatch.ranking import merge_into
from cktune.gate.compare import compare
from cktune.model.arch import DeviceModel
from cktune.model.records import Environment, Measurement, Record, Stage, Status
from cktune.report import results
from cktune.tuning.records import RecordWriter
from tests.support import RELEASED, ROOT, cli

H100 = Environment(DeviceModel("H100", "sm90", 132), "CUDA 13.0", "NVRTC 13.0", "cuBLAS 13", "0.1")


def run(seed, problems=3, level=1.0, slowed=0, noise=0.0, between_runs=0.0):
    """Problem number `slowed` takes a tenth longer."""
    random = np.random.default_rng(seed)

    def timed(name, time_us):
        samples = level * time_us * random.normal(1, between_runs) * random.normal(1, noise, 31)
        return (
            Measurement(
                name,
                Status.OK,
                None,
                None,
                Stage.FINAL,
                1,
                tuple(samples.tolist()),
                float(np.median(samples)),
            ),
        )

    records = [
        Record(
            name=f"p{m}",
            count=1,
            problem=Problem(m, 8, 8),
            environment=H100,
            timestamp="",
            measurements=timed("k", 11 if m == slowed else 10),
            vendor=timed("vendor", 12),
            vendor_is_exact=True,
            method="graph-rotating-1",
        )
        for m in range(1, problems + 1)
    ]
    return {record.problem: record for record in records}


def store(path, records):
    writer = RecordWriter(path)
    for record in records.values():
        writer.append(record)
    return path


@pytest.mark.parametrize("kind", ["noise", "between_runs"])
def test_200_unchanged_problems_with_noise_and_drift_pass(kind):
    runs = [run(seed, 200, 0.9 + seed % 3 / 10, **{kind: 0.03}) for seed in range(21)]
    assert all(compare(runs[0], later, 0.03).passed for later in runs[1:])


def test_the_control_tells_a_slower_kernel_from_a_slower_machine():
    outcome = compare(run(0, 200, noise=0.01), run(1, 200, 1.2, slowed=77, noise=0.01), 0.03)
    assert [finding.name for finding in outcome.findings if outcome.fails(finding)] == ["p77"]
    assert outcome.drift == pytest.approx(1.2, rel=0.01)


def test_another_vendor_library_is_no_control():
    newer = replace(H100, vendor="cuBLAS 14")
    later = {p: replace(record, environment=newer) for p, record in run(1, slowed=2).items()}
    outcome = compare(run(0), later, 0.03)
    assert (outcome.verdict, "no control" in " ".join(outcome.notes)) == ("unsure", True)


def test_records_rankings_and_json_output_all_serve(tmp_path, capsys):
    old, new = store(tmp_path / "old", run(0)), run(1, level=1.3, slowed=2)
    for record in new.values():
        merge_into(tmp_path / "ranking.json", record)
    printed = results.document(H100.device, list(new.values()))
    (tmp_path / "printed.json").write_text(json.dumps(printed))
    for later in (
        store(tmp_path / "new", new),
        tmp_path / "ranking.json",
        tmp_path / "printed.json",
    ):
        done = cli(capsys, "compare", old, later, "--json")
        assert [result["verdict"] for result in done.json["results"]] == ["same", "slower", "same"]
        assert (done.code, done.json["advisory"]) == (1, True)


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [
        ({"problem": Problem(9, 9, 9)}, 1, "missing"),
        ({"measurements": (Measurement("k", Status.WRONG, "why"),)}, 1, "wrong"),
        ({"method": "hot"}, 4, "two methods"),
        ({"environment": replace(H100, device=DeviceModel("H200", "sm90", 132))}, 2, "mixes"),
    ],
)
def test_what_is_never_a_pass(tmp_path, capsys, change, code, word):
    later = run(1)
    later[Problem(2, 8, 8)] = replace(later[Problem(2, 8, 8)], **change)
    done = cli(capsys, "compare", store(tmp_path / "old", run(0)), store(tmp_path / "new", later))
    assert (done.code, word in done.out + done.err) == (code, True)


def test_stored_runs_of_an_h100(capsys):
    plain, tuned = RELEASED / "h100_no_pdl.json", RELEASED / "h100.json"
    done = cli(capsys, "compare", plain, tuned, "--json")
    verdicts = {result["name"]: result["verdict"] for result in done.json["results"]}
    assert (verdicts["square_512"], "slower" in verdicts.values()) == ("faster", False)
    same = cli(capsys, "compare", plain, plain.with_suffix(".records"))
    assert (same.code, "Advisory only" in same.out) == (0, True)
    assert cli(capsys, "compare", plain, RELEASED / "cpu.json").code == 4
    assert cli(capsys, "compare", plain, ROOT / "README.md").code == 2
