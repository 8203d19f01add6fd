"""Collectives over torch.distributed, each logged before it starts."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from aria_tiny_lab.core.processes import small_sums
from aria_tiny_lab.core.processes.capacity import share_cores
from aria_tiny_lab.core.processes.rendezvous import Log, Rendezvous


class Group:
    """One rank's view of its tensor-parallel group. Like vLLM's, it skips collectives when it is alone."""

    def __init__(self, rank: int, rendezvous: Rendezvous, device: str = "cpu") -> None:
        self.rank, self.size, self.log = rank, rendezvous.size, Log(rendezvous.folder, rank)
        self.device = torch.device("cpu") if device == "cpu" else torch.device("cuda", rank)
        torch.set_num_threads(share_cores(self.size))
        if device != "cpu":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "gloo" if device == "cpu" else "nccl",  # on ROCm, "nccl" is RCCL
            init_method=f"file://{rendezvous.folder / 'store'}",
            rank=rank,
            world_size=self.size,
            timeout=timedelta(seconds=rendezvous.timeout),
        )

    def all_reduce(self, x: Tensor, module: str) -> Tensor:
        """Every rank gets the sum of every rank's `x`."""
        if self.size > 1:
            self.log.add("all_reduce", module, x.numel())
            x = x.clone(memory_format=torch.contiguous_format)
            small_sums.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, module: str) -> Tensor:
        """Every rank gets every rank's `x`, side by side on the last axis."""
        if self.size == 1:
            return x
        self.log.add("all_gather", module, x.numel())
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    def gather(self, x: Tensor, module: str) -> Tensor | None:
        """As `all_gather`, for when only the first rank needs the result. The others get None."""
        if self.size == 1:
            return x
        self.log.add("gather", module, x.numel())
        parts = [x.new_empty(x.shape) for _ in range(self.size)] if self.rank == 0 else None
        dist.gather(x.contiguous(), parts, dst=0)
        return torch.cat(parts, -1) if parts else None

    def my_part(self, length: int, parts: int | None = None) -> slice:
        """This rank's share of an axis. With fewer `parts` than ranks, neighbouring ranks hold the same part."""
        parts = min(parts or self.size, self.size)
        index, width = self.rank * parts // self.size, length // parts
        return slice(index * width, (index + 1) * width)
