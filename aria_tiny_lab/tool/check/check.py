"""Run a model in real vLLM, record every rank, and diagnose it against transformers."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from aria_tiny_lab.core.files import require_file_writable
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.tool.check.flags import with_flags
from aria_tiny_lab.tool.check.run import engine_for, prepared
from aria_tiny_lab.tool.check.saved import save
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.trigger import least_trigger
from aria_tiny_lab.tool.check.verdicts import Recorded, report_on
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.request.reading import read_requests
from aria_tiny_lab.vllm_engine.engine import VllmEngine


def check_in(
    engine: VllmEngine, settings: Settings, find_trigger: bool = True, keep_trace: str | Path | None = None
) -> Report:
    """`check`, in an engine that may serve many."""
    with prepared(engine, settings) as run:
        recorded = Recorded.of(run, run.record())
        if keep_trace:
            save(recorded, Path(keep_trace))
        narrow = partial(least_trigger, run) if find_trigger else None
        return report_on(recorded, run.reference(), narrow)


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
    request: str | Path | None = None,
    flags: Sequence[str] = (),
) -> Report:
    """Check `model` in vLLM at tensor-parallel size `tp`. Raises LabError, with the reason, if it cannot run.

    `dtype` defaults to float32 on a CPU and to the checkpoint's own on a GPU. With `tiny`, only the config is
    fetched, and a shrunken model with random weights is checked. `engine_args` go to `vllm.LLM`. `workloads` are
    names; by default, all that can run. `vllm` names a release to fetch, and `python` another interpreter. With
    `kernels="triton"` a CPU interprets vLLM's own kernels. `ep` and `pp` add expert and pipeline parallelism, and
    `lora` is an adapter's folder. `original` is the model that a quantised one was made from. `keep_trace` is a file
    to save the trace in. `request` is a file of your own requests, and `flags` are those of your `vllm serve` line.
    """
    settings = Settings(
        model,
        tp,
        dtype=dtype,
        tiny=tiny,
        engine_args=engine_args or {},
        workloads=[workloads] if isinstance(workloads, str) else workloads or (),
        vllm=vllm,
        python=python,
        kernels=kernels,
        ep=ep,
        pp=pp,
        lora=lora,
        original=original,
        requests=read_requests(request) if request else (),
    )
    if keep_trace:
        require_file_writable(Path(keep_trace))
    with engine_for(settings) as engine:
        return check_in(
            engine,
            with_flags(engine, settings, shlex.split(flags) if isinstance(flags, str) else flags),
            find_trigger,
            keep_trace,
        )
