"""Is a clean report as sensitive as it says? Plant a fault of twice the stated size in a random module and stretch."""

import random
import re
from collections import Counter

import torch
from subjects import Run, harmless_runs
from torch import Tensor

from aria_tiny_lab import diagnose, record

RUNS = 150


def is_found(run: Run, ids: Tensor, module: str, kind: str, size: float, draw: random.Random) -> bool:
    row, start = draw.randrange(len(ids)), draw.randrange(ids.shape[1])
    chosen = torch.zeros(ids.shape, dtype=torch.bool)
    chosen[row, start : start + draw.choice([1, 1, 2, 4, 10, 100])] = True

    def spoil(_: object, args: object, output: Tensor | tuple) -> None:
        values = output[0] if isinstance(output, tuple) else output
        rows = values.view(*ids.shape, -1)
        direction = rows.float()
        if kind == "other error":
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
            direction = noise * direction.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
        rows[chosen] = (rows + draw.choice([-size, size]) * direction).to(rows.dtype)[chosen]

    with run.candidate.get_submodule(module).register_forward_hook(spoil):
        return diagnose(run.reference, record(run.candidate, ids)).verdict.is_fault


if __name__ == "__main__":
    torch.set_num_threads(1)
    tries: Counter[tuple[str, bool]] = Counter()
    stated: list[float] = []
    for seed, run in enumerate(harmless_runs(RUNS)):
        trace, draw = record(run.candidate, run.ids), random.Random(seed)
        limits = diagnose(run.reference, trace).table[["token_gain_limit", "token_error_limit"]].max()
        if trace.dtype == torch.bfloat16:
            stated.append(100 * limits["token_gain_limit"])
        by_token = [name for name in trace.modules if trace.output(name).shape[:2] == run.ids.shape]
        for kind, size in zip(("gain", "other error"), limits, strict=True):
            module = draw.choice([name for name in by_token if not re.search("rotary|[qk]_(layer)?norm", name)])
            tries[kind, is_found(run, run.ids, module, kind, 2 * size, draw)] += 1
    for kind in ("gain", "other error"):
        print(f"{kind}: {tries[kind, True]} of {tries[kind, True] + tries[kind, False]} found")
    print(f"the median stated gain in bfloat16: {torch.tensor(stated).median():.1f}%")
