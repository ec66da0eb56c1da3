"""What a gate concludes, and the rule that turns an interval into a verdict."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import Status
from cktune.model.types import Choice

Interval = tuple[float, float]


class Verdict(Choice):
    """From the mildest to the gravest. `better` and `worse` are the static gate's."""

    FASTER = "faster"
    BETTER = "better"
    SAME = "same"
    NEW = "new"
    UNSURE = "unsure"
    WORSE = "worse"
    SLOWER = "slower"
    MISSING = "missing"
    BROKEN = "broken"
    WRONG = "wrong"

    @property
    def gravity(self) -> int:
        return list(Verdict).index(self)

    @classmethod
    def of_failure(cls, status: Status) -> "Verdict":
        return {Status.WRONG: cls.WRONG, Status.UNSUPPORTED: cls.MISSING}.get(status, cls.BROKEN)

    @classmethod
    def of_interval(cls, interval: Interval | None, threshold: float) -> "Verdict":
        """The interval is of today's time over the baseline's."""
        if interval is None:
            return cls.UNSURE
        (low, high), limit = interval, 1 + threshold
        if high <= limit:
            return cls.FASTER if high < 1 / limit else cls.SAME
        return cls.SLOWER if low > limit else cls.UNSURE


_ACCEPTABLE = Verdict.UNSURE, Verdict.WORSE, Verdict.SLOWER


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Verdict
    problem: AnyProblem | None = None
    """None where the name is a kernel's id, and it was only compiled."""
    reason: str | None = None
    ratio: float | None = None
    interval: Interval | None = None
    kernel: str | None = None
    baseline_kernel: str | None = None
    digest: str | None = None
    """Of the kernel's machine code and plan. A library's kernel has none."""
    baseline_digest: str | None = None
    time_us: float | None = None
    baseline_time_us: float | None = None
    drift: float | None = None
    """How the machine has changed: the baseline's kernel, or the vendor's, now over then."""
    rounds: int = 0
    throttled: bool = False
    accepted: bool = False


@dataclass(frozen=True)
class Outcome:
    title: str
    arch: str
    findings: tuple[Finding, ...]
    threshold: float | None = None
    """None in the static gate."""
    notes: tuple[str, ...] = ()
    """What the reader should know, and what never decides."""
    drift: float | None = None
    advisory: bool = False
    strict: bool = False
    device: DeviceModel | None = None
    """This and the method are those of a timed check."""
    method: str | None = None
    timestamp: str | None = None
    commit: str | None = None

    def under(self, accept: Sequence[str], strict: bool) -> Self:
        """`accept` are names or patterns whose slowdown is allowed. No fault ever is."""

        names, named = [finding.name for finding in self.findings], set()
        for pattern in accept:
            if not (matches := [n for n in names if n == pattern or fnmatchcase(n, pattern)]):
                warnings.warn(f"--accept {pattern} matches nothing.", stacklevel=1)
            named.update(matches)
        findings = tuple(
            replace(f, accepted=f.name in named and f.verdict in _ACCEPTABLE) for f in self.findings
        )
        return replace(self, findings=findings, strict=strict)

    def fails(self, finding: Finding) -> bool:
        mildest = Verdict.UNSURE if self.strict else Verdict.WORSE
        return finding.verdict.gravity >= mildest.gravity and not finding.accepted

    @property
    def passed(self) -> bool:
        return not any(map(self.fails, self.findings))

    @property
    def verdict(self) -> Verdict:
        """The gravest, except that one gain among no losses is a gain."""
        verdicts = {finding.verdict for finding in self.findings}
        return max(verdicts - {Verdict.SAME}, key=lambda v: v.gravity, default=Verdict.SAME)
