"""The time and memory that `cktune import --json` takes for large profiler traces.

Usage: python -m benchmarks.trace_import [CASE...]

PyTorch's profiler records a few training steps of a small transformer, at several lengths. Those
events are then repeated, with later times, until the file has the size wanted.
"""

import gzip
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks.log_import import measure_file
from cktune.workloads.formats.trace import LARGEST_TRACE

_SIZE = 500_000_000
_CASES = {
    "plain": ("trace.json", _SIZE),
    "gzipped": ("trace.json.gz", _SIZE),
    "too-large": ("trace.json", LARGEST_TRACE),
    "too-large-gzipped": ("trace.json.gz", LARGEST_TRACE),
}
_TIME = '"ts": '


def record_steps(path: Path) -> None:
    import torch

    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for length in range(2, 10):
            model(torch.ones(2, length, 32)).sum().backward()
    profiler.export_chrome_trace(str(path))


def write_trace(path: Path, steps: Path, size: int) -> None:
    """Slightly over `size` bytes. Each repeat puts its own digits ahead of every time."""
    events = json.loads(steps.read_text())["traceEvents"]
    start = min(event["ts"] for event in events)
    for event in events:
        event["ts"] = round(10**7 + event["ts"] - start, 3)
    text = ",\n".join(map(json.dumps, events))
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        file.write(f'{{"schemaVersion": 1, "traceEvents": [\n{text}')
        for repeat in range(1, size // len(text) + 1):
            file.write(",\n" + text.replace(_TIME, f"{_TIME}{repeat}"))
        file.write("]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory includes its parent's, so PyTorch stays out of this process.
        recorder = multiprocessing.Process(target=record_steps, args=[Path(folder, "steps.json")])
        recorder.start()
        recorder.join()
        for case in sys.argv[1:] or _CASES:
            name, size = _CASES[case]
            write_trace(Path(folder, name), Path(folder, "steps.json"), size)
            measure_file(case, Path(folder, name))
            Path(folder, name).unlink()
