"""A real fault of vLLM's, as a file in `fault_cases/` describes it. `book/real_faults.md` lists the fields."""

import hashlib
import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aria_tiny_lab.course.bench import stand_in_config

FOLDER = Path(__file__).with_name("fault_cases")
SIDES = ("faulty", "fixed")

Fields = dict[str, Any]


@dataclass(frozen=True)
class Side:
    """A release, and the edits to make in a copy of it."""

    vllm: str
    edits: list[dict[str, str]] = field(default_factory=list)  # each has a `file` under vllm/, `old` and `new`


@dataclass(frozen=True)
class Case:
    name: str
    fault: str
    trigger: str
    model: str  # a model type that has a plain config in aria_tiny_lab/data/survey
    faulty: Side
    fixed: Side
    check: Fields  # arguments of `check`
    thread: int | None = None  # vLLM's pull request or issue. With none, the fix was read in the two releases
    config: Fields = field(default_factory=dict)  # changes to the model's config
    claims: Fields = field(default_factory=dict)  # changes to config.json once the weights are saved
    adapter: Fields = field(default_factory=dict)  # settings of a LoRA adapter, where the fault needs certain ones
    # A fault after the logits needs a request, and a model with a tokenizer that answers it with certain tokens.
    request: Fields = field(default_factory=dict)
    says: list[str] = field(default_factory=list)
    adapter_prefix: list[str] = field(default_factory=list)  # how its keys would start, and how they do

    @property
    def is_in_wheels(self) -> bool:
        return not self.faulty.edits and not self.fixed.edits

    @property
    def engine_args(self) -> Fields:
        return self.check.get("engine_args", {})

    @property
    def model_config(self) -> Fields:
        return stand_in_config(self.model) | self.config

    def digest(self, side: str) -> str:
        """Of all that decides a side's result, so that a result goes stale when its case changes."""
        inputs = [vars(getattr(self, side)), self.check, self.model_config, self.claims, self.adapter]
        inputs += [self.request, self.says] if self.request else []
        inputs += self.adapter_prefix
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]


def _read(path: Path) -> Case:
    fields = tomllib.loads(path.read_text())
    for side in SIDES:
        fields[side] = Side(**fields[side])
    return Case(path.stem, **fields)


def all_cases() -> dict[str, Case]:
    return {path.stem: _read(path) for path in sorted(FOLDER.glob("*.toml"))}
