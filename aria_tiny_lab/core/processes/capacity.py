"""Which TP sizes divide a model, and which fit this machine. Both are settled before any rank starts."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Config
from aria_tiny_lab.core.models.features import attention_heads
from aria_tiny_lab.core.processes.ranks import CALLERS_THREADS

GIB = 2**30
_MAX_THREADS = 16
_ADVICE = "Free some, or use another TP, a shorter text, a 16-bit dtype or a smaller model."
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def dividing_sizes(config: Config, also: tuple[int, ...] = ()) -> list[int]:
    """The TP sizes that divide the heads and the MLP's width, and each number in `also`."""
    heads = attention_heads(config)
    # Where layers have settings of their own, transformers refuses to give one as an attribute.
    kv_heads = config.to_dict().get("num_key_value_heads") or getattr(config, "num_key_value_heads", None) or heads
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    lengths = [heads, *(width for width in widths if isinstance(width, int)), *also]
    sizes = range(1, heads + 1)
    return [tp for tp in sizes if all(n % tp == 0 for n in lengths) and (kv_heads % tp == 0 or tp % kv_heads == 0)]


def require_division(name: str, sizes: list[int], tps: Iterable[int]) -> None:
    for tp in tps:
        if tp not in sizes:
            raise LabError(f"TP={tp} does not divide {name}. These sizes do: {', '.join(map(str, sizes))}.")


def free_memory() -> int:
    """Bytes of main memory that new processes can take, within a container's limit if there is one."""
    free = psutil.virtual_memory().available
    for folder, limit, used in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or no limit
            usage = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            free = min(free, int(Path(folder, limit).read_text()) - int(usage[used]))
    return free


def require_memory(name: str, tp: int, device: str, shared_out: float, each: float, advice: str = _ADVICE) -> None:
    """`shared_out` bytes are divided among the ranks, and every rank needs `each` bytes more."""
    if device == "cpu":
        need, free, where = shared_out + tp * each, free_memory(), "of memory"
    else:
        need, where = shared_out / tp + each, "of memory on each GPU"
        free = min(torch.cuda.mem_get_info(index)[0] for index in range(tp))
    if need > free:
        raise LabError(
            f"{name} at TP={tp} needs about {need / GIB:.1f} GiB {where}, and {free / GIB:.1f} GiB is free. {advice}"
        )


def share_cores(ranks: int) -> int:
    """The threads that each rank may use. Threads beyond the free cores spend their time waiting for each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = os.environ.get(CALLERS_THREADS, "")
    return max(1, min(cores // ranks, _MAX_THREADS, int(allowed) if allowed.isdecimal() else cores))
