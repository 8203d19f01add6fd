"""What the judges find, and the one function that turns their findings into a verdict.

A judge looks at one thing, such as a module's output, the prompt or the weights, and returns frozen findings. No judge
gives a verdict. `decide` does, from the findings and the coverage alone, and it never reads a sentence.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    from aria_tiny_lab.diagnosis.rounding import Rounded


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
