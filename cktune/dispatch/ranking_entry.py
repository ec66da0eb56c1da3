"""One problem's entry in a ranking: how a record makes it, and how a later record changes it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from cktune.model.problems import AnyProblem
from cktune.model.records import Measurement, Record, Stage, Status
from cktune.model.statistics import median_interval
from cktune.providers.registry import origin_of, provider_of, why_unusable
from cktune.runtime.device import Device

_MOST_KERNELS = 8


@dataclass(frozen=True)
class RankingEntry:
    name: str
    problem: AnyProblem
    method: str
    times_us: dict[str, float]
    """By kernel id, best first. Zero stands for one that this method has not timed."""
    partial: bool = False
    """From a search that its budget cut short."""
    versions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By provider, where its ids name these kernels only in that version of its library."""

    @classmethod
    def of(cls, record: Record) -> Self | None:
        finalists = finalists_of(record)
        if not finalists or not record.method:
            return None
        times = {m.kernel: round(m.time_us or 0.0, 3) for m in finalists}
        cut_short = bool(record.search and record.search.partial)
        versions = _needed_versions(times, record.versions)
        return cls(record.name, record.problem, record.method, times, cut_short, versions)

    @property
    def without_libraries(self) -> dict[str, float]:
        return {name: t for name, t in self.times_us.items() if not origin_of(name).is_library}

    @property
    def baseline_us(self) -> float | None:
        """The default call's time, if it is listed."""
        return next((t for name, t in self.times_us.items() if origin_of(name).is_baseline), None)

    @property
    def leading_library(self) -> str | None:
        """The id of its first kernel, if that is a library's."""
        first = next(iter(self.times_us), None)
        return first if first and origin_of(first).is_library else None

    def why_stale(self, kernel_id: str, device: Device) -> str | None:
        """Whether the id may have come to name another kernel."""
        provider = provider_of(kernel_id)
        if provider.origin.ids_outlive_upgrades or why_unusable(provider, device):
            return None
        if self.versions.get(provider.name, {}) == provider.versions(device):
            return None
        return f"it was ranked with another version of {provider.name}, so tune it again"


def finalists_of(record: Record) -> list[Measurement]:
    """In the order of a ranking. The default call goes ahead of the first not clearly faster."""
    finalists = [m for m in record.measurements if m.stage is Stage.FINAL and m.time_us]
    del finalists[_MOST_KERNELS:]
    libraries = [m for m in record.library_results if m.stage is Stage.FINAL and m.time_us]
    baseline_last = sorted(filter(record.is_dispatchable, libraries), key=lambda m: m.is_baseline)
    for library in baseline_last:
        not_faster = (i for i, other in enumerate(finalists) if not _beats(other, library))
        finalists.insert(next(not_faster, len(finalists)), library)
    return finalists


def _beats(kernel: Measurement, library: Measurement) -> bool:
    """Against the default call the whole interval must say so, or noise would displace it."""
    if library.is_baseline:
        rounds = zip(library.samples_us, kernel.samples_us, strict=False)
        ratios = [(theirs + library.copy_us) / (own + kernel.copy_us) for theirs, own in rounds]
        if interval := median_interval(ratios):
            return interval[0] > 1
    return (kernel.time_us or 0) + kernel.copy_us < (library.time_us or 0) + library.copy_us


def _needed_versions(
    times_us: Mapping[str, float], versions: Mapping[str, Mapping[str, str]]
) -> dict[str, Mapping[str, str]]:
    if not versions:
        return {}
    tied = {
        origin.provider for origin in map(origin_of, times_us) if not origin.ids_outlive_upgrades
    }
    return {provider: lines for provider, lines in versions.items() if provider in tied}


def updated(old: RankingEntry | None, record: Record) -> RankingEntry | None:
    """A kernel leaves the top of a ranking only when it is beaten, or proven faulty.

    The top is the leader and, behind leading library kernels, the one that serves in their absence.
    """
    new = RankingEntry.of(record)
    if old is None:
        return new
    faulty = record.proven_faulty
    sound = {name: time for name, time in old.times_us.items() if name not in faulty}
    if new is None:
        return dataclasses.replace(old, times_us=sound) if sound else None
    times, place = list(new.times_us.items()), 0
    for name in sound:
        if _did_not_race(name, record):
            times.insert(place, (name, sound[name] if old.method == new.method else 0.0))
            place += 1
        elif name in new.times_us:
            place = [ranked for ranked, _ in times].index(name) + 1
        if not origin_of(name).is_library:
            break
    versions = _needed_versions(dict(times), {**old.versions, **new.versions})
    return dataclasses.replace(new, times_us=dict(times), versions=versions)


def _did_not_race(name: str, record: Record) -> bool:
    """Whether the run could not time a kernel, through no fault of the kernel's."""
    origin = origin_of(name)
    if origin.is_library:  # A library that was there put its best in the final.
        finalists = (m for m in record.vendor if m.stage is Stage.FINAL)
        rivals = (m for m in finalists if m.provider or m.is_baseline)
        return all(origin_of(m.kernel) != origin for m in rivals)
    measurement = next((m for m in record.measurements if m.kernel == name), None)
    if measurement is None:  # Any other can be made from its id, so the run chose to leave it out.
        return origin.is_user_code
    # A user can mend their own source. One of cktune's that stayed would fail every dispatch.
    is_mendable = origin.is_user_code and measurement.status is Status.COMPILE_ERROR
    return measurement.excused or is_mendable
