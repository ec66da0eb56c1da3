"""What a run learned about one problem: every candidate's verdict and raw samples."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self

from cktune.errors import InputError
from cktune.files import check_format
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Clocks, DeviceModel, Roofline, architecture
from cktune.model.origin import USERS_KERNELS
from cktune.model.problems import AnyProblem, read_problem
from cktune.model.statistics import median_interval
from cktune.model.types import Choice

VENDOR = "vendor"
"""The id of the vendor library's default call, which is the baseline."""

METHOD = "between-kernels-1"
"""Names cktune's timing method in what is stored. Times from two methods are never compared."""
BACK_TO_BACK = "graph-rotating-1"
"""The method of cktune 0.1, which ran no other kernel between launches."""
OWN_METHODS = frozenset({METHOD, BACK_TO_BACK})
TILE_ENGINE, IMPORTED = "tile_engine", "imported"
"""The methods of times from elsewhere, whose kernels are not cktune's."""

_FORMAT, _VERSION = "cktune-record", 2


class Status(Choice):
    OK = "ok"
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    COMPILE_ERROR = "compile_error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    NOT_STARTED = "not_started"
    """Of a problem that the budget did not reach. It is reported, and never stored."""


class Stage(Choice):
    """How far a candidate got. Times compare only within a stage."""

    FINAL = "final"
    HEAT = "heat"
    SCREEN = "screen"


_ORDER = {member: place for place, member in enumerate([*Status, *Stage, None])}


@dataclass(frozen=True)
class Environment:
    device: DeviceModel
    driver: str
    compiler: str
    vendor: str | None
    cktune: str

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Environment":
        device = document["device"]
        versions = (document[name] for name in ("driver", "compiler", "vendor", "cktune"))
        return _environment(device["name"], device["arch"], device["compute_units"], *versions)


@lru_cache(64)
def _environment(name: str, arch: str, units: int, *versions: Any) -> Environment:
    """Records share theirs, which saves time and memory."""
    if not all(isinstance(text, str | None) for text in (name, *versions)):
        raise InputError("its device's name and its versions must be strings.")
    return Environment(DeviceModel(name, architecture(arch).name, int(units)), *versions)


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
    excused: bool = False
    """A failure that was not shown to be the kernel's own fault. It costs no place in a ranking."""
    provider: str | None = None
    """None for cktune's own kernels, and in what cktune 0.1 stored."""
    accuracy: Accuracy = Accuracy.FULL
    """What it declared, and so was held to."""
    copy_us: float = 0.0
    """What a dispatcher adds to its time, where the library's result must be copied into C."""
    imported_rows: tuple[str, ...] = ()
    """The rows of another tuner's file that it came from, where an export must give those back."""

    @property
    def is_baseline(self) -> bool:
        return self.kernel == VENDOR

    def sort_key(self) -> tuple[int, int, float, str]:
        return _ORDER[self.status], _ORDER[self.stage], self.time_us or 0.0, self.kernel


class SearchState(NamedTuple):
    """Where `tune` stood, so that it can resume."""

    space: str
    vendor: str
    """The versions of the providers that were timed beside the search, joined by semicolons."""
    timeout: float | None = None
    partial: bool = False
    stalled: int = 0
    """How many kernels in a row had brought no gain."""
    patience: int = 0
    """How many it had been told to allow, if it had."""

    def satisfies(self, patience: int) -> bool:
        return not self.partial and patience <= max(self.patience, self.stalled)


@dataclass(frozen=True)
class Record:
    name: str
    count: int
    problem: AnyProblem
    environment: Environment
    timestamp: str
    measurements: tuple[Measurement, ...]
    """The kernels that are no library's, best first."""
    vendor: tuple[Measurement, ...] = ()
    """The libraries' kernels, each at every stage that it reached, or its failure. Of those that
    are screened in bulk, only the verified are here."""
    vendor_is_exact: bool = False
    """False where the vendor ran a stand-in, such as fp32 for fp16, and cannot be dispatched."""
    method: str | None = None
    rotation_bytes: int = 0
    clocks: Clocks | None = None
    roofline: Roofline | None = None
    search: SearchState | None = None
    versions: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    """The version lines of each provider's library, by provider."""

    @property
    def best(self) -> Measurement | None:
        return next((m for m in self.measurements if m.status is Status.OK), None)

    @property
    def library_results(self) -> list[Measurement]:
        """Each library kernel at the last stage that it reached, best first."""
        latest: dict[str, Measurement] = {}
        for measurement in sorted(self.vendor, key=Measurement.sort_key):
            latest.setdefault(measurement.kernel, measurement)
        return list(latest.values())

    @property
    def best_library(self) -> Measurement | None:
        """The best of those that a dispatcher can run."""
        sound = (m for m in self.library_results if m.status is Status.OK)
        return next(filter(self.is_dispatchable, sound), None)

    @property
    def is_served(self) -> bool:
        """Whether any provider has a working kernel."""
        return bool(self.best or self.best_library)

    def is_dispatchable(self, library_kernel: Measurement) -> bool:
        if library_kernel.provider is None:  # cktune 0.1 could name only this one call.
            is_callable = library_kernel.is_baseline and self.problem.is_one_blas_call
            return is_callable and self.vendor_is_exact
        return self.vendor_is_exact or not library_kernel.is_baseline

    @property
    def failures(self) -> list[Measurement]:
        """Declining a problem is not a failure."""
        return [m for m in self.measurements if m.status not in (Status.OK, Status.UNSUPPORTED)]

    @property
    def library_failures(self) -> list[Measurement]:
        return [m for m in self.vendor if m.status not in (Status.OK, Status.UNSUPPORTED)]

    @property
    def proven_faulty(self) -> set[str]:
        """The kernels that must not be dispatched again. Not compiling here proves nothing."""
        libraries = [m for m in self.vendor if m.provider or m.is_baseline]
        blameless = Status.OK, Status.UNSUPPORTED, Status.COMPILE_ERROR
        ran = (m for m in (*self.measurements, *libraries) if m.status not in blameless)
        return {m.kernel for m in ran if not m.excused}

    @property
    def clean(self) -> bool:
        return self.best is not None and not self.failures

    def vendor_at(self, stage: Stage | None) -> Measurement | None:
        """The fastest library kernel."""
        timed = (m for m in self.vendor if m.stage is stage and m.time_us)
        return min(timed, key=Measurement.sort_key, default=None)

    def default_call(self, stage: Stage | None) -> Measurement | None:
        """What the user gets from the vendor untuned."""
        return next((m for m in self.vendor if m.is_baseline and m.stage is stage), None)

    def default_call_us(self, stage: Stage | None) -> float | None:
        return call.time_us if (call := self.default_call(stage)) else None

    def beside_the_default_call(self) -> Self:
        """Without the vendor's other kernels, for judging what a user who never tunes it gets."""
        label = self.environment.vendor and self.environment.vendor.partition(" or ")[0]
        return dataclasses.replace(
            self,
            environment=dataclasses.replace(self.environment, vendor=label),
            vendor=tuple(m for m in self.vendor if m.is_baseline),
        )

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
        document = {"format": _FORMAT, "version": self._version(), **dataclasses.asdict(self)}
        document["problem"] = self.problem.to_json()
        document["roofline"] = self.roofline and self.roofline._asdict()
        document["search"] = self.search and self.search._asdict()
        document["measurements"] = list(map(_written, self.measurements))
        document["vendor"] = list(map(_written, self.vendor))
        if not self.versions:
            del document["versions"]
        return document

    def _version(self) -> int:
        """Version 1 has cktune's kernels, the user's and the default call."""
        others = (m for m in (*self.measurements, *self.vendor) if not m.is_baseline)
        is_own = all(m.provider in (None, USERS_KERNELS.provider) for m in others)
        return self.problem.format_version if is_own else 2

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        check_format(document, _FORMAT, _VERSION)
        clocks, roofline, search = document["clocks"], document["roofline"], document.get("search")
        return cls(
            str(document["name"]),
            document["count"],
            read_problem(document["problem"]),
            Environment.from_json(document["environment"]),
            str(document["timestamp"]),
            tuple(map(_read_measurement, document["measurements"])),
            tuple(map(_read_measurement, document["vendor"])),
            document["vendor_is_exact"],
            document["method"],
            document["rotation_bytes"],
            clocks and Clocks(**clocks),
            roofline and Roofline(**roofline),
            search and SearchState(**search),
            read_versions(document.get("versions", {})),
        )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def read_versions(stored: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, str]]:
    return {
        provider: {name: str(value) for name, value in lines.items()}
        for provider, lines in stored.items()
    }


def _written(measurement: Measurement) -> dict[str, Any]:
    fields = vars(measurement) | {"accuracy": measurement.accuracy.to_json()}
    return {name: value for name, value in fields.items() if value}


def _read_measurement(fields: dict[str, Any]) -> Measurement:
    get, stage = fields.get, fields.get("stage")
    time, screened = get("time_us"), get("screen_us")
    provider, accuracy, copy_us = get("provider"), get("accuracy"), get("copy_us", 0.0)
    is_time = 0 < (1 if time is None else time) < 1e15 and 0 < (screened or 1) < 1e15
    if not (is_time and 0 <= copy_us < 1e15):
        raise InputError(f"{get('kernel')} has a time that is not positive and finite.")
    return Measurement(
        str(fields["kernel"]),
        Status.of(fields["status"]),
        get("reason"),
        get("digest"),
        stage and Stage.of(stage),
        get("launches", 0),
        tuple(get("samples_us", ())),
        time,
        screened,
        bool(get("excused")),
        provider and str(provider),
        Accuracy.from_json(accuracy) if accuracy else Accuracy.FULL,
        copy_us,
        tuple(map(str, get("imported_rows", ()))),
    )
