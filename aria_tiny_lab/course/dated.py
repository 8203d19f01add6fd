"""Results that ship with the book, since a build cannot make them. `benchmarks/dated.py` measures them again."""

import html
import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import pandas as pd

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import DATA, atomic_path

VERSION = 1


@dataclass(frozen=True)
class Dated:
    date: str
    made_with: str  # the programs and the device
    content: Any

    @property
    def origin(self) -> str:
        """For a caption."""
        return html.escape(f"Measured on {self.date}, and not in this build: {self.made_with}.")

    @classmethod
    def read(cls, name: str) -> Self:
        fields = json.loads((DATA / "dated" / f"{name}.json").read_text("utf-8"))
        if fields.pop("format_version") != VERSION:
            raise LabError(f"The dated result {name} is not of format {VERSION}.")
        return cls(**fields)

    def save(self, name: str) -> None:
        with atomic_path(DATA / "dated" / f"{name}.json") as partial:
            partial.write_text(json.dumps({"format_version": VERSION} | asdict(self), indent=1) + "\n", "utf-8")


def silent_fixes() -> pd.DataFrame:
    """A systematic sample of vLLM's fixes for wrong output with no error. The triggers are model-labelled."""
    return pd.read_csv(DATA / "silent_fixes.csv").set_axis(["pull request", "trigger"], axis=1)
