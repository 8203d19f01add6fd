"""Who is at fault in each known disagreement of the newest release. blame.toml describes the fields."""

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


def control_of(architecture: str) -> dict[str, Any]:
    """The changes to its language model's config that put all its known causes out of play."""
    known = [blame for blame in BLAMES if architecture in blame.architectures]
    return {name: value for blame in known for name, value in blame.control.items()}
