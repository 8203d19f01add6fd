"""The known causes of the survey's disagreements, and what puts each of them out of play."""

import tomllib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from aria_tiny_lab.tool.survey.architectures import CONFIGS

CONTROL = "aria"  # the survey's positive control
KINDS = ("upstream bug", "deliberate difference", "cannot tell", "ignored option")  # gravest first


@dataclass(frozen=True)
class KnownCause:
    """findings.toml describes the fields."""

    title: str
    at_fault: str
    story: str
    kind: str | None = None
    published: str | None = None
    fix: str | None = None
    control: dict[str, Any] = field(default_factory=dict)
    architectures: list[str] = field(default_factory=list)
    code: str = ""
    places: dict[str, tuple[str, int, str]] = field(default_factory=dict)

    def config(self, architecture: str) -> str:
        """The stored config in which this is the only cause. One cause can hide another, so each has its own."""
        return f"{architecture}/{self.fix}" if len(cited_in(architecture)) > 1 else architecture

    def source_line(self, architecture: str) -> str:
        """The cited line as the installed vLLM has it, read without importing vLLM. Empty if there is none."""
        file, line, _ = self.places[architecture]
        path = Path(str(metadata.distribution("vllm").locate_file(f"vllm/model_executor/{file}")))
        return "".join(path.read_text("utf-8").splitlines()[line - 1 : line]).strip() if path.exists() else ""


FINDINGS = [KnownCause(**fields) for fields in tomllib.loads((CONFIGS / "findings.toml").read_text("utf-8"))["finding"]]


def cited_in(config: str) -> list[KnownCause]:
    """The causes that the book's own release of vLLM has in that stored config."""
    architecture, _, only = config.partition("/")
    return [cause for cause in FINDINGS if architecture in cause.places and only in ("", cause.fix)]


def seen_in(architecture: str) -> list[KnownCause]:
    """The causes that the saved survey of a later release shows."""
    return [cause for cause in FINDINGS if architecture in cause.architectures]


def single_causes() -> list[str]:
    """The further configs, such as "olmoe/clip_qkv"."""
    configs = {cause.config(architecture) for cause in FINDINGS for architecture in cause.places}
    return sorted(config for config in configs if "/" in config)


@dataclass(frozen=True)
class Control:
    """What puts all of an architecture's known causes out of play."""

    changes: dict[str, Any]  # to its language model's config
    fixes: list[str]


def control_of(config: str, is_the_books_release: bool) -> Control | None:
    """Most fixes are written for the book's release, so in a later one a change of config is preferred."""
    if is_the_books_release and (cited := cited_in(config)):
        return Control({}, [str(cause.fix) for cause in cited])
    causes = seen_in(config)
    changes = {name: value for cause in causes for name, value in cause.control.items()}
    fixes = [cause.fix for cause in causes if cause.fix and not cause.control]
    return Control(changes, fixes) if changes or fixes else None
