"""Making records of times that were measured elsewhere."""

import statistics
from collections.abc import Iterable, Sequence

from cktune.errors import InputError
from cktune.model.arch import DeviceModel, architecture, architectures
from cktune.model.problems import AnyProblem
from cktune.model.records import Environment, Measurement, Record, Stage, Status, now
from cktune.providers.registry import origin_of
from cktune.version import __version__
from cktune.workloads.measurements import Timing


def device_of(
    timings: Sequence[Timing], arch: str | None, name: str | None, units: int | None
) -> DeviceModel:
    """tile_engine gives the architecture as the device's name."""
    stated = sorted({timing.device.partition(":")[0] for timing in timings if timing.device})
    if len(stated) > 1:
        raise InputError(f"These times are from {' and '.join(stated)}. Import them apart.")
    found = next((device for device in stated if device.lower() in architectures()), None)
    if not (chosen := arch or found):
        raise InputError("The files do not say which architecture was measured. Pass --arch.")
    target = architecture(chosen)
    if found and architecture(found) is not target:
        raise InputError(f"These times are from {found}, and --arch says {arch}.")
    label = name or next(iter(stated), target.name)
    return DeviceModel(label, target.name, units or target.typical.compute_units)


def records_of(
    timings: Sequence[Timing], device: DeviceModel, earlier: Iterable[Record]
) -> list[Record]:
    """A kernel's repeated rows are its samples. An id says whether it is a library's.

    Files often come a batch of kernels at a time, so an earlier import's other kernels are kept.
    """
    known = {
        (r.problem, r.method): {m.kernel: m for m in (*r.measurements, *r.vendor)}
        for r in sorted(earlier, key=lambda record: record.timestamp)
        if r.environment.device == device
    }
    groups: dict[tuple[AnyProblem, str], list[Timing]] = {}
    for timing in timings:
        groups.setdefault((timing.item.problem, timing.method), []).append(timing)
    records, timestamp = [], now()
    for (problem, method), rows in groups.items():
        samples: dict[str, list[float]] = {}
        for row in rows:
            samples.setdefault(row.kernel, []).append(row.time_us)
        measured = {name: _measurement(name, times) for name, times in samples.items()}
        measured = known.get((problem, method), {}) | measured
        ordered = sorted(measured.values(), key=Measurement.sort_key)
        vendor = tuple(m for m in ordered if origin_of(m.kernel).is_library)
        own = tuple(m for m in ordered if not origin_of(m.kernel).is_library)
        environment, item = Environment(device, "", "", None, __version__), rows[0].item
        head = item.name, item.count, problem, environment, timestamp
        records.append(Record(*head, own, vendor, bool(vendor), method))
    return records


def _measurement(kernel: str, times: list[float]) -> Measurement:
    samples, time = tuple(times) if len(times) > 1 else (), statistics.median(times)
    origin = origin_of(kernel)
    return Measurement(
        kernel,
        Status.OK,
        stage=Stage.FINAL,
        samples_us=samples,
        time_us=time,
        provider=origin.provider if origin.is_library else None,
    )
