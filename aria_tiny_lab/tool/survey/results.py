"""A survey's results file. It is whole after every architecture, so an interrupted survey goes on from it."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import DATA, atomic_path, checked, read_text
from aria_tiny_lab.tool.findings import Verdict

Row = dict[str, Any]

VERSION = 1
_MAX_BYTES = 2**24
# Each field of a row, with its value for an architecture that did not run.
_BLANK: Row = dict.fromkeys(("architecture", "kind", "verdict", "location", "cause", "error", "reason", "vllm_class"))
_BLANK |= {"transformers_backend": None, "workloads": {}, "left_out": {}, "control": None}
_BLANK |= {"seconds": 0, "cpu_seconds": 0, "date": None}


def group_of(row: Row) -> str:
    """Those that are counted together."""
    if row["vllm_class"] is None:
        return f"{row['kind']}, did not run"
    return f"{row['kind']}, " + ("Transformers backend" if row["transformers_backend"] else "vLLM's own code")


@dataclass
class _File:
    format_version: Literal[1]
    settings: dict[str, Any]
    rows: list[Row]


@dataclass
class Results:
    path: Path
    settings: dict[str, Any]  # all that a verdict depends on: the options, the versions and the device
    rows: dict[str, Row] = field(default_factory=dict)  # by architecture

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path, _MAX_BYTES)
        try:
            saved = checked(_File, json.loads(text))
            rows = {row["architecture"]: _BLANK | row | {"verdict": Verdict(row["verdict"])} for row in saved.rows}
            return cls(path, saved.settings, rows)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise LabError(f"{path} does not hold a survey's results: {one_line(error)}. Name another file.") from error

    @classmethod
    def resume(cls, path: Path, settings: dict[str, Any]) -> Self:
        """Rows that were measured in another way are never mixed in."""
        if not path.exists():
            return cls(path, settings)
        results = cls.read(path)
        for name, wanted in json.loads(json.dumps(settings)).items():
            if results.settings.get(name) != wanted:
                was = f"{name} was {results.settings.get(name)!r}, and is now {wanted!r}"
                raise LabError(f"{path} is from another survey: {was}. Name another file.")
        return results

    def add(self, row: Row) -> None:
        self.rows[row["architecture"]] = _BLANK | row | {"date": datetime.now(UTC).date().isoformat()}
        self.save()

    def save(self) -> None:
        """A row a line."""
        rows = ",\n".join(map(json.dumps, self.rows.values()))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(self.path) as partial:
            head = f'"format_version": {VERSION},\n"settings": {json.dumps(self.settings)}'
            partial.write_text(f'{{{head},\n"rows": [\n{rows}\n]}}\n', "utf-8")


def recorded_run(name: str) -> Results:
    """A survey that ships with the book.

    "single" and "all" cover a later release, with one workload and with every one. "book" covers the stored configs in
    the book's own release, at TP=2.
    """
    return Results.read(DATA / "survey" / "runs" / f"{name}.json")
