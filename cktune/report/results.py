"""A run's records as the JSON document of `bench` and `verify`."""

from collections.abc import Sequence
from typing import Any

from cktune.dispatch.ranking_entry import finalists_of
from cktune.dispatch.selection import unserved
from cktune.model.arch import DeviceModel
from cktune.model.records import Measurement, Record, Status
from cktune.model.statistics import median_interval
from cktune.providers.registry import author_of
from cktune.report.speedups import Speedup, SpeedupSummary


def rows(record: Record) -> list[dict[str, Any]]:
    """Of the kernels that are no library's, best first.

    A problem with no candidate at all still gets a row, with no kernel.
    """
    measurements = record.measurements
    if not (measurements or record.best_library):
        refusals = (m.reason for m in record.library_results if m.status is Status.UNSUPPORTED)
        reason = next(refusals, None) or unserved(record.problem, record.environment.device.arch)
        measurements = (Measurement("", Status.UNSUPPORTED, reason),)
    return [_row(record, measurement) for measurement in measurements]


def library_rows(record: Record) -> list[dict[str, Any]]:
    """Best first. They have no speed-up, since that is a figure of cktune's kernels."""
    no_speedup = dict.fromkeys(("vendor_ratio", "vendor_ratio_interval", "vendor_result"))
    return [_row(record, measurement) | no_speedup for measurement in record.library_results]


def provider_name(measurement: Measurement) -> str:
    return measurement.provider or author_of(measurement.kernel)


def winner(record: Record) -> Measurement | None:
    """The kernel that leads the ranking's entry, whoever wrote it."""
    return next(iter(finalists_of(record)), None)


def _row(record: Record, measurement: Measurement) -> dict[str, Any]:
    problem, time = record.problem, measurement.time_us
    floor = record.roofline and record.roofline.floor_us(problem.flops, problem.bytes_moved)
    speedup = _speedup(record, measurement)
    return {
        "name": record.name,
        "problem": problem.to_json() | {"count": record.count},
        "kernel": measurement.kernel or None,
        "provider": provider_name(measurement) if measurement.kernel else None,
        "accuracy": measurement.accuracy.to_json(),
        "status": measurement.status,
        "reason": measurement.reason,
        "stage": measurement.stage,
        "time_us": time,
        "interval_us": median_interval(measurement.samples_us),
        "vendor_time_us": time and record.vendor_time_us(measurement.stage),
        "vendor_default_time_us": time and record.default_call_us(measurement.stage),
        "vendor_ratio": record.speedup(measurement),
        "vendor_ratio_interval": record.speedup_interval(measurement),
        "vendor_result": speedup and speedup.result,
        "tflops": time and problem.flops / time / 1e6,
        "gb_per_s": time and problem.bytes_moved / time / 1e3,
        "roofline_share": floor / time if floor and time else None,
        "partial": bool(record.search and record.search.partial),
        "throttled": record.clocks.throttled if record.clocks and time else None,
    }


def _speedup(record: Record, measurement: Measurement) -> Speedup | None:
    ratio = record.speedup(measurement)
    return Speedup(ratio, record.speedup_interval(measurement)) if ratio else None


def speedups(records: Sequence[Record]) -> SpeedupSummary:
    """Of each problem's best kernel, where the vendor library was timed too."""
    found = [_speedup(record, record.best) for record in records if record.best]
    return SpeedupSummary([speedup for speedup in found if speedup])


def was_started(record: Record) -> bool:
    """False if this stands for a problem that `tune` never got to. Its row has no kernel."""
    return all(m.status is not Status.NOT_STARTED for m in record.measurements)


def vendor_label(records: Sequence[Record]) -> str | None:
    labels = dict.fromkeys(record.environment.vendor for record in records)
    return "; ".join(filter(None, labels)) or None


def _winner_row(record: Record) -> dict[str, Any]:
    first = winner(record)
    return {
        "name": record.name,
        "kernel": first and first.kernel,
        "provider": first and provider_name(first),
        "time_us": first and first.time_us,
    }


def document(device: DeviceModel, records: Sequence[Record]) -> dict[str, Any]:
    summary = speedups(records)
    return {
        "device": vars(device),
        "vendor": vendor_label(records),
        "method": next(filter(None, (record.method for record in records)), None),
        "vendor_ratio_geomean": summary.geomean,
        "vendor_ratio_geomean_range": summary.geomean_range,
        "winners": [_winner_row(record) for record in records],
        "results": [
            *(row for record in records for row in rows(record)),
            *(row for record in records for row in library_rows(record)),
        ],
    }
