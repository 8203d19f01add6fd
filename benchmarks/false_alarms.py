"""Harmless runs must get no fault verdict, and at most 1% may be inconclusive.

They are random models in transformers, the trained SmolLM2, and sound architectures in real vLLM in bfloat16.
It also prints how near they come to each limit, which is the measurement beside it in tool/diagnosis/thresholds.py.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import torch
from margins import Margins
from subjects import HARMLESS, harmless_runs

from aria_tiny_lab import Report, diagnose, record
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.parts import Target
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.tool.check.run import prepared
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.verdicts import judge_workloads
from aria_tiny_lab.tool.diagnosis import computation as judge
from aria_tiny_lab.tool.survey.architectures import CONFIGS, stored_types
from aria_tiny_lab.tool.survey.findings import cited_in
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
    sound = [name for name in stored_types() if not cited_in(name) and name not in (*_CANNOT_RUN, _NARROW_ROUTER)]
    with VllmEngine() as engine:
        for name in sound:
            settings = Settings(CONFIGS / name, 2, dtype="bfloat16", tiny=True, workloads=["single", "chunked"])
            with prepared(engine, settings) as run:
                for tp in (1, 2):
                    recording = replace(run, config=replace(run.config, tp=tp)).record()
                    yield f"{name} at TP={tp}", judge_workloads(run.reference(), recording.traces)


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
