"""Runs each command of commands.md, and reads each key that its JSON is documented to have.

Usage: python running_commands.py FILES, in an empty folder on a machine that shows no GPU.
"""

import json
import subprocess
import sys
from pathlib import Path

FILES = Path(sys.argv[1])
ON_CPU = "--dtype", "fp32", "--device", "cpu"
SET = "--set", FILES / "sets/declared.toml"


def cktune(*arguments, codes=(0,)):
    command = [sys.executable, "-m", "cktune", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in codes, (arguments, done.returncode, done.stderr)
    return json.loads(done.stdout) if done.stdout else None


def has(document, keys):
    missing = set(keys.split()) - document.keys()
    assert not missing, missing


def has_the_keys_of_a_run(document):
    has(document, "device method vendor vendor_ratio_geomean results")
    has(
        document["results"][0],
        """name problem kernel status reason stage time_us interval_us vendor_time_us
        vendor_default_time_us vendor_ratio vendor_ratio_interval tflops gb_per_s roofline_share
        partial throttled""",
    )


def has_the_keys_of_a_verdict(document):
    has(document, "verdict passed threshold advisory drift notes results")
    has(
        document["results"][0],
        """name problem verdict reason ratio interval kernel baseline_kernel time_us
        baseline_time_us drift rounds throttled accepted""",
    )


def measuring():
    has_the_keys_of_a_run(cktune("bench", "24x32x16,count=2", *ON_CPU, *SET, "-o", "bench.json"))
    tune = "tune", "48x32x16", *ON_CPU, *SET, "-o", "ranking.json", "--budget", "1m"
    plan = cktune(*tune, "--dry-run")["plan"]
    has(plan[0], "name problem state candidates estimate_us budget_s")
    tuned = cktune(*tune)
    has_the_keys_of_a_run(tuned)
    has(tuned, "partial unchanged")
    verified = cktune("verify", "24x32x16", *ON_CPU, "--set", FILES / "sets/source.toml", codes=[1])
    has_the_keys_of_a_run(verified)
    has(verified["results"][0], "offset repeat reproduce")
    assert [row["status"] for row in verified["results"]] == ["ok", "wrong"]


def stored_results():
    has(cktune("merge", "bench.json", "-o", "ranking.json"), "path problems replaced")
    fitted = cktune("fit", "ranking.json", "-o", "fitted.json")
    has(fitted, "path device problems kernels held_out")
    has(cktune("export", "ranking.json", "-o", "times.csv"), "path format bytes")
    report = cktune("report", "ranking.json", "-o", "report.md")
    has(report, "path device weighted vendor_time_us saved_us vendor_ratio_geomean results")
    has(report["results"][0], "name problem kernel time_us vendor_time_us saved_us")
    Path("theirs.csv").write_text("m,n,k,kernel,time_us\n8,8,8,theirs,1.5\n8,8,8,broken,inf\n")
    imported = cktune("import", "theirs.csv", "--dtype", "fp16", "--arch", "gfx942")
    has(imported["problems"][0], "lines kernel time_us")
    has(imported["skipped"][0], "file line kind reason")
    cktune("report", "absent.json", codes=[2])
    cktune("merge", FILES / "h100.json", "-o", "ranking.json", codes=[4])


def gating():
    recorded = cktune("gate", "record", "24x32x16", *ON_CPU, *SET, "-o", "baseline.json")
    has(recorded, "path arch kernels results")
    has(recorded["results"][0], "name problem kernel time_us")
    outputs = "--markdown", "gate.md", "--junit", "gate.xml"
    lenient = "--accept", "*", "--threshold", "90%"
    has_the_keys_of_a_verdict(cktune("gate", "check", "baseline.json", *lenient, *outputs))
    has_the_keys_of_a_verdict(cktune("compare", FILES / "h100.json", FILES / "h100.records"))


def looking_up():
    ranking = "--ranking", FILES / "h100.json"
    selections = cktune("select", "16x4096x4096,dtype=bf16", *ranking, "--explain")["selections"]
    has(selections[0], "name problem kernel source shipped reason skipped rivals")
    listed = cktune("list", *SET, "--problem", "24x32x16")["kernels"][0]
    has(listed, "id name supported reason")
    described = cktune("describe", listed["id"])
    has(described, "id arch instance brief traits resources")
    has(
        described["resources"], "registers shared_bytes spills matrix_instruction threads occupancy"
    )
    cktune("export-json", *SET, "--output", "registry.json")
    has(json.loads(Path("registry.json").read_text()), "metadata statistics kernels cktune")
    written = cktune("write", "exp(a + b)", "--shape", "20x10x3", "--language", "opencl")
    has(written, "expression language name arguments geometry code")
    has(cktune("doctor"), "version usable checks")
    cktune("bench", "8x8x8", "--device", "cuda:0", codes=[3])


measuring()
stored_results()
gating()
looking_up()
