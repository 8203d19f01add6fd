"""What kind of fault an error is."""

from dataclasses import dataclass, field

from aria_tiny_lab.verdict import Verdict


@dataclass(frozen=True)
class Cause:
    verdict: Verdict
    kind: str  # a short name that programs may rely on, such as "gain"
    sentence: str
    numbers: dict[str, float] = field(default_factory=dict)  # what was fitted
    branch: str | None = None  # the part of the module that the fit singles out


def logic_bug(kind: str, sentence: str, **numbers: float) -> Cause:
    return Cause(Verdict.LOGIC, kind, sentence, numbers)


def precision_defect(kind: str, sentence: str, **numbers: float) -> Cause:
    return Cause(Verdict.PRECISION, kind, sentence, numbers)
