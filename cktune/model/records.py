"""What a run learned about one problem: every candidate's verdict and raw samples."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from cktune.files import check_format
from cktune.model.arch import DeviceModel, Roofline
from cktune.model.problem import Problem
from cktune.model.statistics import median_interval
from cktune.model.types import Choice

VENDOR = "vendor"
"""The id of the vendor library, in records and rankings."""

_FORMAT, _VERSION = "cktune-record", 1


class Status(Choice):
    OK = "ok"
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    COMPILE_ERROR = "compile_error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


class Stage(Choice):
    """How far a candidate got. Times compare only within a stage."""

    FINAL = "final"
    HEAT = "heat"
    SCREEN = "screen"


@dataclass(frozen=True)
class Clocks:
    core_mhz: int
    memory_mhz: int
    throttled: bool


@dataclass(frozen=True)
class Environment:
    device: DeviceModel
    driver: str
    compiler: str
    vendor: str | None
    cktune: str

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(**{**document, "device": DeviceModel(**document["device"])})


@dataclass(frozen=True)
class Measurement:
    kernel: str
    status: Status
    reason: str | None = None
    digest: str | None = None
    """A hash of the machine code and the plan. When it changes, the measurement is stale."""
    stage: Stage | None = None
    launches: int = 0
    """How many launches each sample averages."""
    samples_us: tuple[float, ...] = ()
    """Raw, one for each round."""
    time_us: float | None = None
    """Their median, corrected for what the whole round had in common."""
    screen_us: float | None = None
    """Its time in the screening, if it went further. That is the stage which all kernels share."""

    def sort_key(self) -> tuple[int, int, float, str]:
        stage = list(Stage).index(self.stage) if self.stage else len(Stage)
        return list(Status).index(self.status), stage, self.time_us or 0.0, self.kernel


@dataclass(frozen=True)
class Record:
    name: str
    count: int
    problem: Problem
    environment: Environment
    timestamp: str
    measurements: tuple[Measurement, ...]
    """cktune's own kernels, best first."""
    vendor: tuple[Measurement, ...] = ()
    """The vendor library at each stage, or its failure."""
    vendor_is_exact: bool = False
    """False where the vendor ran a stand-in, such as fp32 for fp16, and cannot be dispatched."""
    method: str | None = None
    rotation_bytes: int = 0
    clocks: Clocks | None = None
    roofline: Roofline | None = None

    @property
    def best(self) -> Measurement | None:
        return next((m for m in self.measurements if m.status is Status.OK), None)

    @property
    def failures(self) -> list[Measurement]:
        """Declining a problem is not a failure."""
        return [m for m in self.measurements if m.status not in (Status.OK, Status.UNSUPPORTED)]

    @property
    def clean(self) -> bool:
        return self.best is not None and not self.failures

    def vendor_at(self, stage: Stage | None) -> Measurement | None:
        return next((m for m in self.vendor if m.stage is stage and m.time_us), None)

    def vendor_time_us(self, stage: Stage | None) -> float | None:
        return vendor.time_us if (vendor := self.vendor_at(stage)) else None

    def speedup_interval(self, measurement: Measurement) -> tuple[float, float] | None:
        """From the ratios round by round. Screening has no rounds."""
        vendor = self.vendor_at(measurement.stage)
        if vendor is None or measurement.stage is Stage.SCREEN:
            return None
        return median_interval(
            [
                theirs / ours
                for theirs, ours in zip(vendor.samples_us, measurement.samples_us, strict=False)
            ]
        )

    def speedup(self, measurement: Measurement) -> float | None:
        """The vendor's time over this kernel's, in the same rounds."""
        vendor, ours = self.vendor_time_us(measurement.stage), measurement.time_us
        return vendor / ours if vendor and ours else None

    def to_json(self) -> dict[str, Any]:
        document = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        document["problem"] = self.problem.to_json()
        document["roofline"] = self.roofline and self.roofline._asdict()
        for group in ("measurements", "vendor"):
            document[group] = [{k: v for k, v in m.items() if v} for m in document[group]]
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        check_format(document, _FORMAT, _VERSION)
        fields = {field.name: document[field.name] for field in dataclasses.fields(cls)}
        fields.update(
            problem=Problem.from_json(fields["problem"]).checked(),
            environment=Environment.from_json(fields["environment"]),
            measurements=tuple(map(_read_measurement, fields["measurements"])),
            vendor=tuple(map(_read_measurement, fields["vendor"])),
            clocks=fields["clocks"] and Clocks(**fields["clocks"]),
            roofline=fields["roofline"] and Roofline(**fields["roofline"]),
        )
        return cls(**fields)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _read_measurement(fields: dict[str, Any]) -> Measurement:
    typed: dict[str, Any] = {
        "status": Status(fields["status"]),
        "stage": Stage(fields["stage"]) if "stage" in fields else None,
        "samples_us": tuple(fields.get("samples_us", ())),
    }
    return Measurement(**fields | typed)
