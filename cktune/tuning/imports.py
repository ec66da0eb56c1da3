"""Making records of times that were measured elsewhere."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from cktune.errors import InputError
from cktune.model.arch import DeviceModel, architecture, architectures
from cktune.model.cells import UnsupportedError
from cktune.model.problems import AnyProblem
from cktune.model.records import Environment, Measurement, Record, Stage, Status, now
from cktune.providers.registry import origin_of
from cktune.version import __version__
from cktune.workloads.timings import Reading, Timing


def keep_one_device(readings: Iterable[Reading], arch: str | None, units: int | None) -> None:
    """AITER's tables hold many devices' times. This skips those that the options rule out."""
    for reading in readings:
        if len({(_arch_of(t), t.compute_units) for t in reading.timings if t.compute_units}) < 2:
            continue
        every, reading.timings = reading.timings, []
        for timing in every:
            has_arch = not arch or _arch_of(timing) in (None, architecture(arch).name)
            if has_arch and (not units or timing.compute_units in (None, units)):
                reading.timings.append(timing)
            else:
                device = f"{_arch_of(timing) or 'a GPU'} with {timing.compute_units} compute units"
                reading.skip(timing.line, UnsupportedError(f"its time is from {device}."))
        reading.skipped.sort()


def _arch_of(timing: Timing) -> str | None:
    return timing.device and timing.device.partition(":")[0].lower()


def device_of(
    timings: Sequence[Timing], arch: str | None, name: str | None, units: int | None
) -> DeviceModel:
    """tile_engine gives the architecture as the device's name."""
    stated = sorted({timing.device.partition(":")[0] for timing in timings if timing.device})
    counts = sorted({timing.compute_units for timing in timings if timing.compute_units})
    if len(stated) > 1:
        hint = " Choose one with --arch." if counts else " Import them apart."
        raise InputError(f"These times are from {' and '.join(stated)}.{hint}")
    if len(counts) > 1:
        raise InputError(
            f"These times are from GPUs of {' and '.join(map(str, counts))} compute units. "
            "Choose one with --compute-units."
        )
    if counts and units not in (None, counts[0]):
        raise InputError(
            f"These times are from a GPU of {counts[0]} compute units, and --compute-units says "
            f"{units}."
        )
    found = next((device for device in stated if device.lower() in architectures()), None)
    if not (chosen := arch or found):
        raise InputError("The files do not say which architecture was measured. Pass --arch.")
    target = architecture(chosen)
    if found and architecture(found) is not target:
        raise InputError(f"These times are from {found}, and --arch says {arch}.")
    label = name or next(iter(stated), target.name)
    return DeviceModel(
        label, target.name, units or next(iter(counts), target.typical.compute_units)
    )


def records_of(
    timings: Sequence[Timing], device: DeviceModel, earlier: Iterable[Record]
) -> list[Record]:
    """A kernel's repeated rows are its samples. An id says whether it is a library's.

    Files often come a batch of kernels at a time, so an earlier import's other kernels are kept,
    unless they were timed with other versions of the libraries.
    """
    known = {
        (record.problem, record.method): record
        for record in sorted(earlier, key=lambda record: record.timestamp)
        if record.environment.device == device
    }
    groups: dict[tuple[AnyProblem, str], list[Timing]] = {}
    for timing in timings:
        groups.setdefault((timing.item.problem, timing.method), []).append(timing)
    records, timestamp = [], now()
    for (problem, method), rows in groups.items():
        versions = _one_set_of_versions(rows)
        by_kernel: dict[str, list[Timing]] = {}
        for row in rows:
            by_kernel.setdefault(row.kernel, []).append(row)
        measured = {name: _measurement(name, own) for name, own in by_kernel.items()}
        if (old := known.get((problem, method))) and old.versions == versions:
            measured = {m.kernel: m for m in (*old.measurements, *old.vendor)} | measured
        ordered = sorted(measured.values(), key=Measurement.sort_key)
        vendor = tuple(m for m in ordered if origin_of(m.kernel).is_library)
        own = tuple(m for m in ordered if not origin_of(m.kernel).is_library)
        environment, item = Environment(device, "", "", None, __version__), rows[0].item
        head = item.name, item.count, problem, environment, timestamp
        records.append(Record(*head, own, vendor, bool(vendor), method, versions=versions))
    return records


def _one_set_of_versions(rows: Sequence[Timing]) -> dict[str, Mapping[str, str]]:
    if any(row.versions != rows[0].versions for row in rows):
        raise InputError(
            f"{rows[0].item.problem} was timed with different versions of the libraries, whose "
            "kernels may share a name. Import those files apart."
        )
    return dict(rows[0].versions)


def _measurement(kernel: str, rows: Sequence[Timing]) -> Measurement:
    times, origin = [row.time_us for row in rows], origin_of(kernel)
    return Measurement(
        kernel,
        Status.OK,
        stage=Stage.FINAL,
        samples_us=tuple(times) if len(times) > 1 else (),
        time_us=statistics.median(times),
        provider=origin.provider if origin.is_library else None,
        imported_rows=tuple(dict.fromkeys(row.row for row in rows if row.row)),
    )
