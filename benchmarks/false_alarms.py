"""Harmless runs must get no fault verdict, and at most 1% may be inconclusive.

They are random models in transformers, the trained SmolLM2, and sound architectures in real vLLM in bfloat16.
It also prints how near they come to each limit, which is the measurement beside it in diagnosis/thresholds.py.
"""

import copy
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from margins import Margins
from subjects import HARMLESS, harmless_runs

from aria_tiny_lab import Report, diagnose, record
from aria_tiny_lab.diagnosis import judge
from aria_tiny_lab.incidents.survey.findings import CONFIGS, architectures, findings_of
from aria_tiny_lab.models.checkpoint import resolve
from aria_tiny_lab.models.hub import DONOR
from aria_tiny_lab.models.parts import Target
from aria_tiny_lab.models.products import Float32Products
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.models.tiny import tiny_checkpoint
from aria_tiny_lab.runs.loop import judge_workloads, load_reference, record_workloads
from aria_tiny_lab.runs.workloads import MAX_TOKENS
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_CANNOT_RUN = ("dbrx", "gemma4_text", "gpt_oss", "granitemoeshared", "jamba", "olmo3")
# A true precision defect in 16 bits: transformers keeps its router in float32, and vLLM does not.
_NARROW_ROUTER = "hunyuan_v1_moe"
Reports = Iterator[tuple[str, Report]]


def in_transformers() -> Reports:
    for run in harmless_runs(940):
        yield run.about, diagnose(run.reference, run.trace())


def trained() -> Reports:
    checkpoint = resolve(DONOR)
    reference = checkpoint.load()
    for number in range(10):
        candidate, change = copy.deepcopy(reference).bfloat16(), HARMLESS[number % len(HARMLESS)]
        change(Target(candidate, number))
        ids = [checkpoint.tokenizer.encode(PASSAGES[number % len(PASSAGES)])]
        with Float32Products(keep=False):
            yield f"SmolLM2, {change.__name__}", diagnose(reference, record(candidate, ids, decode_steps=2))


def in_vllm() -> Reports:
    sound = [name for name in architectures() if not findings_of(name) and name not in (*_CANNOT_RUN, _NARROW_ROUTER)]
    with VllmEngine() as engine:
        for name in sound:
            with tempfile.TemporaryDirectory() as folder:
                checkpoint, _ = tiny_checkpoint(resolve(CONFIGS / name), 2, Path(folder))
                for tp in (1, 2):
                    config = engine.configure(checkpoint, tp, torch.bfloat16, MAX_TOKENS)
                    with engine.launch(config) as live:
                        traces = record_workloads(live, ["single", "chunked"])
                    yield f"{name} at TP={tp}", judge_workloads(load_reference(config), traces)


if __name__ == "__main__":
    torch.set_num_threads(1)
    margins = Margins()
    for group in (trained, in_transformers, in_vllm):
        verdicts: Counter[str] = Counter()
        with patch.object(judge, "Evidence", margins.watch):
            for about, report in group():
                verdicts[str(report.verdict)] += 1
                if report.verdict != "rounding noise":
                    print(f"{about}: {report}", flush=True)
        print(f"{group.__name__}: {dict(verdicts)}\n{margins}", flush=True)
