"""Run a model in real vLLM, record every rank, and diagnose it against transformers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.files import require_file_writable
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.mapped import load_mapped, replay_bytes
from aria_tiny_lab.processes.capacity import free_memory
from aria_tiny_lab.processes.run_config import EngineArguments
from aria_tiny_lab.runs import scope
from aria_tiny_lab.runs.bug_report import bug_report
from aria_tiny_lab.runs.loop import judge_workloads, load_reference
from aria_tiny_lab.runs.model_coverage import with_model_coverage
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.runs.quantised import with_original
from aria_tiny_lab.runs.setup import engine_for, set_up
from aria_tiny_lab.runs.split import save_recording
from aria_tiny_lab.runs.starts import Recording
from aria_tiny_lab.runs.trigger import Search
from aria_tiny_lab.vllm_engine.engine import VllmEngine


def check_in(
    engine: VllmEngine, options: Options, find_trigger: bool = True, keep_trace: str | Path | None = None
) -> Report:
    """`check`, in an engine that may serve many."""
    with set_up(engine, options) as setup:

        @cache
        def reference() -> Model:
            checkpoint, dtype = setup.config.checkpoint, setup.config.dtype
            if replay_bytes(checkpoint, dtype) < free_memory():
                return load_reference(setup.config)
            return load_mapped(checkpoint, dtype)

        def judge(recording: Recording) -> Report:
            return judge_workloads(reference(), recording.traces, options.required)

        if options.tiny:
            reference()  # while vLLM is imported. A large one waits until the ranks have gone
        recording = setup.record()
        if keep_trace:
            save_recording(setup, recording, keep_trace)
        report, about = judge(recording), scope.provenance_of(setup, recording)
        played = next(iter(recording.played.values()))
        about["verdict_at_tp_1"] = report.verdict if options.tp == 1 else None
        if report.verdict.is_fault:
            search = Search(setup, report, recording, judge)
            if find_trigger:
                report = replace(report, trigger=search.run())
            report = report.adding(remarks=search.notes)
            played, about["verdict_at_tp_1"] = search.played, search.verdict_at_tp_1
        simplest = next(iter(recording.traces.values()))
        if not options.tiny:
            report = with_original(report, reference(), options.original, simplest)
        report = with_model_coverage(report, setup.config.checkpoint, reference(), recording.traces)
        report = scope.with_scope(report, scope.account_of(setup, recording), about, simplest)
        return replace(report, markdown=bug_report(report, setup, *played))


def check(
    model: str | Path,
    tp: int = 1,
    *,
    dtype: str | torch.dtype | None = None,
    tiny: bool = False,
    engine_args: EngineArguments | None = None,
    workloads: Sequence[str] | None = None,
    vllm: str | None = None,
    python: str | Path | None = None,
    kernels: str = "torch",
    ep: bool = False,
    pp: int = 1,
    lora: str | Path | None = None,
    original: str | Path | None = None,
    find_trigger: bool = True,
    keep_trace: str | Path | None = None,
) -> Report:
    """Check `model` in vLLM at tensor-parallel size `tp`. Raises LabError, with the reason, if it cannot run.

    `dtype` defaults to float32 on a CPU and to the checkpoint's own on a GPU. With `tiny`, only the config is
    fetched, and a shrunken model with random weights is checked. `engine_args` go to `vllm.LLM`. `workloads` are
    names; by default, all that can run. `vllm` names a release to fetch, and `python` another interpreter. With
    `kernels="triton"` a CPU interprets vLLM's own kernels. `ep` and `pp` add expert and pipeline parallelism, and
    `lora` is an adapter's folder. `original` is the model that a quantised one was made from. `keep_trace` is a file
    to save the trace in.
    """
    names = [workloads] if isinstance(workloads, str) else workloads or ()
    options = Options(model, tp, dtype, tiny, engine_args or {}, names, vllm, python, kernels, ep, pp, lora, original)
    if keep_trace:
        require_file_writable(Path(keep_trace))
    with engine_for(options) as engine:
        return check_in(engine, options, find_trigger, keep_trace)
