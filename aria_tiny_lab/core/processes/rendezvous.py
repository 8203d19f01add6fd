"""Where ranks meet, and the log that each keeps there of its collectives, so that a hang leaves a record."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aria_tiny_lab.core.errors import positive_seconds


def timeout_seconds() -> float:
    return positive_seconds(os.environ.get("ARIA_LAB_TIMEOUT", "60"), "ARIA_LAB_TIMEOUT")


@dataclass(frozen=True)
class Rendezvous:
    size: int
    folder: Path  # private: it holds the ranks' store, their logs and their traces
    timeout: float

    def trace_file(self, rank: int) -> Path:
        return self.folder / f"trace-{rank}.safetensors"

    @property
    def logits_file(self) -> Path:
        return self.folder / "logits.safetensors"


class Collective(NamedTuple):
    rank: int
    op: str
    module: str
    size: int  # elements
    site: str = ""  # the calling function, where the module alone does not say


class Log:
    def __init__(self, folder: Path, rank: int) -> None:
        self.rank, self.file = rank, (folder / f"collectives-{rank:04}.jsonl").open("a", buffering=1)

    def add(self, op: str, module: str, size: int, site: str = "") -> None:
        self.file.write(json.dumps([self.rank, op, module, size, site]) + "\n")


def read_log(folder: Path) -> list[Collective]:
    files = sorted(folder.glob("collectives-*.jsonl"))
    return [Collective(*json.loads(line)) for file in files for line in file.read_text().split("\n")[:-1]]


def disagreement(log: list[Collective], size: int) -> str:
    """Each rank's last collective, and the first on which the ranks differ."""
    calls = [[f"{c.op} of {c.size} in {c.module}" for c in log if c.rank == rank] for rank in range(size)]
    last = "; ".join(f"rank {r}: #{len(c)} {c[-1]}" if c else f"rank {r}: none" for r, c in enumerate(calls))
    for number, together in enumerate(zip(*calls, strict=False), 1):
        if len(set(together)) > 1:
            return f"Last collectives: {last}. They first disagree at #{number}: {' | '.join(together)}."
    return f"Last collectives: {last}."
