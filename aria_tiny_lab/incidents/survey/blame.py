"""Who is at fault in each known disagreement of the recorded survey. blame.toml describes the fields."""

import tomllib
from dataclasses import dataclass, field
from typing import Any

from aria_tiny_lab.incidents.survey.findings import CONFIGS


@dataclass(frozen=True)
class Blame:
    title: str
    at_fault: str
    how: str
    architectures: list[str]
    control: dict[str, Any] = field(default_factory=dict)
    fix: str | None = None


BLAMES = [Blame(**fields) for fields in tomllib.loads((CONFIGS / "blame.toml").read_text("utf-8"))["cause"]]


@dataclass(frozen=True)
class Control:
    """What puts all of an architecture's known causes out of play."""

    changes: dict[str, Any] = field(default_factory=dict)  # to its language model's config
    fixes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.changes or self.fixes)


def blames_of(architecture: str) -> list[Blame]:
    return [blame for blame in BLAMES if architecture in blame.architectures]


def control_of(architecture: str) -> Control:
    known = blames_of(architecture)
    changes = {name: value for blame in known for name, value in blame.control.items()}
    return Control(changes, [blame.fix for blame in known if blame.fix])
