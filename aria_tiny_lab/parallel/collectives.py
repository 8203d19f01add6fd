"""Collectives over torch.distributed, each logged before it starts so that a hang leaves a record."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from aria_tiny_lab.errors import positive_seconds


@dataclass(frozen=True)
class Place:
    """Where ranks meet: a private folder that holds their rendezvous file and their logs."""

    size: int
    folder: Path
    timeout: float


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


def timeout_seconds() -> float:
    return positive_seconds(os.environ.get("ARIA_LAB_TIMEOUT", "60"), "ARIA_LAB_TIMEOUT")


def share_cores(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // ranks, 16))


class Group:
    """One rank's view of its tensor-parallel group. Like vLLM's, it skips collectives when it is alone."""

    def __init__(self, rank: int, place: Place, device: str = "cpu") -> None:
        self.rank, self.size, self.log = rank, place.size, Log(place.folder, rank)
        self.device = torch.device("cpu") if device == "cpu" else torch.device("cuda", rank)
        torch.set_num_threads(share_cores(self.size))
        if device != "cpu":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "gloo" if device == "cpu" else "nccl",  # on ROCm, "nccl" is RCCL
            init_method=f"file://{place.folder / 'store'}",
            rank=rank,
            world_size=self.size,
            timeout=timedelta(seconds=place.timeout),
        )

    def all_reduce(self, x: Tensor, module: str) -> Tensor:
        """Every rank gets the sum of every rank's `x`."""
        if self.size > 1:
            self.log.add("all_reduce", module, x.numel())
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, module: str) -> Tensor:
        """Every rank gets every rank's `x`, side by side on the last axis."""
        if self.size == 1:
            return x
        self.log.add("all_gather", module, x.numel())
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    def my_part(self, length: int, parts: int | None = None) -> slice:
        """This rank's share of an axis. With fewer `parts` than ranks, neighbouring ranks hold the same part."""
        parts = min(parts or self.size, self.size)
        index, width = self.rank * parts // self.size, length // parts
        return slice(index * width, (index + 1) * width)
