"""What the judges find, what they covered, and the one function that turns those into a verdict.

A judge looks at one thing, such as a module's output, the prompt or the weights, and returns frozen findings. No judge
gives a verdict. `decide` does, from the findings and the coverage alone, and it never reads a sentence.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, StrEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from aria_tiny_lab.tool.diagnosis.rounding import Rounded


class Verdict(StrEnum):
    NOISE = "rounding noise"
    PRECISION = "precision defect"
    LOGIC = "logic bug"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_fault(self) -> bool:
        return self in (Verdict.PRECISION, Verdict.LOGIC)


BY_GRAVITY = (Verdict.NOISE, Verdict.INCONCLUSIVE, Verdict.PRECISION, Verdict.LOGIC)


@dataclass(frozen=True)
class Coverage:
    comparisons: int = 0
    requests: int = 0
    tokens: int = 0
    decoded_tokens: int = 0
    cached_tokens: int = 0  # never computed, since the prefix cache had them
    split_prefills: int = 0  # prompts that were read in more than one step
    shared_steps: int = 0  # steps that held more than one request
    dropped: dict[str, str] = field(default_factory=dict)  # what was handed in and not compared, and why
    not_exercised: list[str] = field(default_factory=list)
    mixed_steps: int = 0  # that read one request's prompt and decoded another's
    reused_blocks: int = 0  # cache blocks and state slots that passed from one request to another
    preemptions: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    images: int = 0
    adapters: int = 0
    workloads_left_out: dict[str, str] = field(default_factory=dict)  # those skipped or crashed, and why
    draftless_steps: int = 0  # in which a request had no draft, just after it had accepted one

    def __add__(self, other: "Coverage") -> "Coverage":
        names = [count.name for count in fields(self) if count.type is int]
        counts = {name: getattr(self, name) + getattr(other, name) for name in names}
        not_exercised = list(dict.fromkeys(self.not_exercised + other.not_exercised))
        dropped = self.dropped | other.dropped
        left_out = self.workloads_left_out | other.workloads_left_out
        return Coverage(**counts, dropped=dropped, not_exercised=not_exercised, workloads_left_out=left_out)


class Gravity(IntEnum):
    DOUBT = 1  # the run can neither show a fault here nor rule one out
    LOST_BITS = 2  # the error is that of a coarser rounding than the run declares
    WRONG_RESULT = 3  # no rounding gives the error


@dataclass(frozen=True)
class Finding:
    gravity: Gravity
    kind: str | None = None  # a short name that programs may rely on, such as "gain". None if no known kind fits
    sentence: str | None = None  # for people only
    numbers: Mapping[str, float] = field(default_factory=dict)  # what was measured or fitted
    place: str | None = None
    site: str | None = None  # the place, or a module inside it
    branch: str | None = None  # the part of the module that a fit singles out
    rounded: tuple["Rounded", ...] = ()  # the roundings that reproduce the error

    @property
    def is_fault(self) -> bool:
        return self.gravity > Gravity.DOUBT

    def at(self, place: str, site: str | None = None) -> "Finding":
        return replace(self, place=place, site=site or place)


def logic_bug(kind: str, sentence: str, **numbers: float) -> Finding:
    return Finding(Gravity.WRONG_RESULT, kind, sentence, numbers)


def precision_defect(kind: str, sentence: str, **numbers: float) -> Finding:
    return Finding(Gravity.LOST_BITS, kind, sentence, numbers)


def doubt(kind: str, sentence: str, **numbers: float) -> Finding:
    return Finding(Gravity.DOUBT, kind, sentence, numbers)


UNEXPLAINED = Finding(Gravity.WRONG_RESULT)
_NOTHING_COMPARED = doubt("nothing compared", "Nothing was compared.")


class Decision(NamedTuple):
    verdict: Verdict
    finding: Finding | None  # the one that settles it; None for a clean run


def decide(findings: Iterable[Finding], coverage: Coverage) -> Decision:
    """The gravest finding settles the verdict, and the earliest of those if there are several.

    A run is clean only if something was compared, and no judge found a fault or a reason to doubt.
    """
    gravest = max(findings, key=lambda finding: finding.gravity, default=None)
    if gravest is None and coverage.comparisons:
        return Decision(Verdict.NOISE, None)
    if gravest is None or gravest.gravity == Gravity.DOUBT:
        return Decision(Verdict.INCONCLUSIVE, gravest or _NOTHING_COMPARED)
    if gravest.gravity == Gravity.LOST_BITS:
        return Decision(Verdict.PRECISION, gravest)
    return Decision(Verdict.LOGIC, gravest)
