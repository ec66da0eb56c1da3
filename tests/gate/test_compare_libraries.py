"""`compare` and `report`, where a library's kernel is the winner."""

import json

import pytest

from cktune import Problem
from cktune.dispatch.ranking import merge_into
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD, Environment, Measurement, Record, Stage, Status
from cktune.report import results
from cktune.tuning.records import RecordWriter
from tests.support import cli

H100 = Environment(DeviceModel("H100", "sm90", 132), "CUDA 13.0", "NVRTC 13.0", "cuBLAS 13", "0.2")
ALGORITHM = "cublaslt:algo66_tile23_splitk1_reduction0_swizzle0_custom1_stages35_inner0_cluster3"


def stored(path, form, own_us=None, algorithm_us=None):
    """One problem, on which the default call takes 30 us."""

    def timed(name, time_us, provider=None):
        if time_us is None:
            return ()
        times = {"samples_us": (time_us,) * 15, "time_us": time_us}
        return (Measurement(name, Status.OK, stage=Stage.FINAL, provider=provider, **times),)

    libraries = timed("vendor", 30.0, "torch") + timed(ALGORITHM, algorithm_us, "cublaslt")
    record = Record("p", 1, Problem(8, 8, 8), H100, "", timed("k", own_us), libraries, True, METHOD)
    if form == "ranking":
        merge_into(path, record)
    elif form == "records":
        RecordWriter(path).append(record)
    else:
        path.write_text(json.dumps(results.document(H100.device, [record])))
    return path


@pytest.mark.parametrize("form", ["ranking", "records", "json"])
@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ((20.0, 10.0), (20.0, 10.0), "same"),
        ((20.0, 10.0), (20.0, 15.0), "slower"),
        ((20.0, 10.0), (20.0, None), "slower"),
        ((20.0, 10.0), (25.0, 10.0), "slower"),
        ((None, 10.0), (None, 15.0), "slower"),
        ((None, None), (None, None), "same"),
        ((None, None), (20.0, None), "faster"),
        ((20.0, None), (None, None), "slower"),
    ],
)
def test_the_winner_is_judged_beside_our_best(capsys, tmp_path, form, before, after, verdict):
    first, second = stored(tmp_path / "a", form, *before), stored(tmp_path / "b", form, *after)
    outcome = cli(capsys, "compare", first, second, "--json")
    assert [row["verdict"] for row in outcome.json["results"]] == [verdict]


def test_a_report_of_libraries_alone_does_not_say_that_they_were_not_timed(capsys, tmp_path):
    outcome = cli(capsys, "report", stored(tmp_path / "ranking.json", "ranking"))
    assert "No kernel of cktune's was timed" in outcome.out
