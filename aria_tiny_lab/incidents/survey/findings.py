"""The survey's configs, and the causes of its disagreements, each followed to its line of vLLM's source.

One cause can hide another, so an architecture with several has a further config for each, named for its fix.
"""

import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from aria_tiny_lab.files import DATA

CONFIGS = DATA / "survey"
CONTROL = "aria"
KINDS = ("upstream bug", "deliberate difference", "cannot tell", "ignored option")  # gravest first


@dataclass(frozen=True)
class Finding:
    """A cause, followed to its source. findings.toml describes the fields."""

    title: str
    kind: str
    undo: str
    code: str
    story: str
    published: str
    places: dict[str, tuple[str, int, str]]

    def config(self, architecture: str) -> str:
        """The name of the config in which this is the only cause."""
        return f"{architecture}/{self.undo}" if len(findings_of(architecture)) > 1 else architecture

    def source_line(self, architecture: str) -> str:
        """The cited line as the installed vLLM has it, read without importing vLLM. Empty if there is none."""
        file, line, _ = self.places[architecture]
        path = Path(str(metadata.distribution("vllm").locate_file(f"vllm/model_executor/{file}")))
        return "".join(path.read_text("utf-8").splitlines()[line - 1 : line]).strip() if path.exists() else ""


_KNOWN = tomllib.loads((CONFIGS / "findings.toml").read_text("utf-8"))
NAMES: dict[str, str] = tomllib.loads((CONFIGS / "names.toml").read_text("utf-8"))
NEWEST: str = _KNOWN["newest"]
FINDINGS = [Finding(**fields) for fields in _KNOWN["finding"]]


def architectures() -> list[str]:
    return sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))


def single_causes() -> list[str]:
    """The further configs, such as "olmoe/clip_qkv"."""
    return sorted(path.parent.relative_to(CONFIGS).as_posix() for path in CONFIGS.glob("*/*/config.json"))


def findings_of(name: str) -> list[Finding]:
    architecture, _, only = name.partition("/")
    return [finding for finding in FINDINGS if architecture in finding.places and only in ("", finding.undo)]
