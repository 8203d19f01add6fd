"""The answers to "is it a bug, or is it rounding?"."""

from enum import StrEnum


class Verdict(StrEnum):
    NOISE = "rounding noise"
    PRECISION = "precision defect"
    LOGIC = "logic bug"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_fault(self) -> bool:
        return self in (Verdict.PRECISION, Verdict.LOGIC)
