"""What record and diagnose cost on SmolLM2-135M, as ratios to plain forward passes of the same run."""

import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch

from aria_tiny_lab import diagnose, record
from aria_tiny_lab.core.devices import DTYPES
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.prompts import random_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def extra_memory(work: Callable[[], object]) -> int:
    process, thread = psutil.Process(), threading.Thread(target=work)
    before = peak = process.memory_info().rss
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    return peak - before


def one_dtype(dtype: torch.dtype) -> None:
    model = resolve(MODEL).load(dtype)
    higher = resolve(MODEL).load(torch.float64 if dtype == torch.float32 else torch.float32)
    short = record(model, random_tokens(40000, 1, 16))
    share = extra_memory(lambda: diagnose(model, short)) / (higher.num_parameters() * higher.dtype.itemsize)
    print(f"{dtype}: on 16 tokens, replay's peak memory is {share:.2f} of one higher-precision copy of the model")
    for tokens, repeats in ((128, 3), (1280, 3 if dtype == torch.float32 else 1)):
        ids, traces = random_tokens(40000, 1, tokens), []
        works = (
            lambda ids=ids: model(ids, use_cache=False),
            lambda ids=ids: higher(ids, use_cache=False),
            lambda ids=ids, traces=traces: traces.append(record(model, ids)),
            lambda traces=traces: diagnose(model, traces.pop()),
        )
        plain, wide, recording, judging = map(min, zip(*([*map(seconds, works)] for _ in range(repeats)), strict=True))
        print(f"  {tokens} tokens: record {recording / plain:.2f}, diagnose {judging / (plain + wide):.2f}", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or ("float32", "bfloat16"):
        one_dtype(DTYPES[name])
