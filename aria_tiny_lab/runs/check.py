"""Run a model in real vLLM, record every rank, and diagnose it against transformers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from aria_tiny_lab.devices import device_name, parse_dtype
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.shrink import parameter_count
from aria_tiny_lab.models.tiny import SEED, tiny_checkpoint
from aria_tiny_lab.processes.capacity import require_memory
from aria_tiny_lab.processes.run_config import EngineArguments, RunConfig
from aria_tiny_lab.runs import workloads as recipes
from aria_tiny_lab.runs.loop import is_fallback, judge_workloads, load_reference, record_workloads
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.versions import provenance
from aria_tiny_lab.vllm_engine import platforms
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_REFERENCE_OVERHEAD, _REFERENCE_BYTES = 1.2, 2**29  # what a replay takes besides the weights


def run_check(engine: VllmEngine, config: RunConfig, workloads: Sequence[str], required: bool = True) -> Report:
    with engine.launch(config) as live:
        traces = record_workloads(live, workloads)
    report = judge_workloads(load_reference(config), traces, required)
    longest = max(trace.input_ids.shape[1] for trace in traces.values())
    report.coverage += Coverage(not_exercised=[*_not_scheduled(report.coverage), f"positions past {longest}"])
    return report


def _not_scheduled(coverage: Coverage) -> list[str]:
    happened = {
        "batches": coverage.shared_steps,
        "chunked prefill": coverage.split_prefills,
        "the prefix cache": coverage.cached_tokens,
    }
    return [name for name, count in happened.items() if not count]


def _not_run(config: RunConfig, local: bool) -> list[str]:
    left_out = platforms.not_exercised(config, local)
    if config.device == "cpu" and getattr(config.checkpoint.text_config, "kv_lora_rank", None):
        left_out.append("the latent KV cache (plain attention ran in its place)")
    if config.checkpoint.config is not config.checkpoint.text_config:
        left_out.append("image and audio inputs")
    return [*left_out, "quantisation", "compiled graphs"]


@contextmanager
def _with_weights(config: RunConfig, tiny: bool) -> Iterator[tuple[Checkpoint, list[str]]]:
    """The checkpoint to run, and what it leaves unexercised. Nothing large is fetched in vain."""
    checkpoint = config.checkpoint
    if tiny:
        with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
            small, dropped = tiny_checkpoint(checkpoint, config.tp, Path(folder))
            yield small, ["the real weights and sizes (a shrunken stand-in with random weights ran)", *dropped]
        return
    if getattr(checkpoint.config, "quantization_config", None):
        raise LabError(f"{checkpoint.name} is quantised, so it has no exact reference. Check its code with --tiny.")
    # The reference is loaded on the CPU once the ranks have gone.
    needed = _REFERENCE_OVERHEAD * parameter_count(checkpoint.config) * config.dtype.itemsize + _REFERENCE_BYTES
    require_memory(checkpoint.name, config.tp, "cpu", needed, 0, "Check its code with --tiny.")
    yield resolve(checkpoint.name), []


def _try_tp_1(engine: VllmEngine, config: RunConfig, report: Report) -> Verdict | None:
    """The control for a fault: the same run on the same device, unsharded. Adds its note to the report."""
    faulty = [workload.name for workload in report.workloads if workload.verdict.is_fault]
    try:
        control = run_check(engine, replace(config, tp=1), faulty)
    except LabError as error:
        report.notes.append(f"TP=1 could not be tried: {error}")
        return None
    shows = "also shows" if control.verdict.is_fault else "does not show"
    place = f" at {control.location}" if control.location else ""
    report.notes.append(f"A fault {shows} at TP=1, which gives: {control.verdict}{place}.")
    return control.verdict


def check(
    model: str | Path,
    tp: int = 1,
    *,
    dtype: str | torch.dtype | None = None,
    tiny: bool = False,
    engine_args: EngineArguments | None = None,
    workloads: Sequence[str] | None = None,
) -> Report:
    """Check `model` in vLLM at tensor-parallel size `tp`. Raises LabError, with the reason, if it cannot run.

    `dtype` defaults to float32 on a CPU and to the checkpoint's own on a GPU. With `tiny`, only config.json is
    fetched, and a shrunken model with random weights is checked. `engine_args` go to `vllm.LLM`. `workloads` are
    names; by default, all that can run.
    """
    names, skipped = recipes.choose([workloads] if isinstance(workloads, str) else workloads, engine_args or {})
    with VllmEngine(engine_args) as engine:
        asked_dtype = parse_dtype(dtype) if dtype else None
        config = engine.configure(resolve(model, weights=False), tp, asked_dtype, recipes.MAX_TOKENS)
        engine.require_division(config.checkpoint, tp)
        engine.host(config.device, config.dtype)  # it imports vLLM meanwhile
        with _with_weights(config, tiny) as (checkpoint, dropped):
            config = replace(config, checkpoint=checkpoint)
            report = run_check(engine, config, names, required=bool(workloads))
            at_tp_1 = report.verdict if tp == 1 else None
            if report.verdict.is_fault and tp > 1:
                at_tp_1 = _try_tp_1(engine, config, report)

    vllm_class = report.provenance["vllm_class"]
    backend = " That is its Transformers backend, not a model file of its own." if is_fallback(vllm_class) else ""
    report.coverage = Coverage(not_exercised=dropped + _not_run(config, engine.local)) + report.coverage
    report.notes += [*skipped, f"vLLM ran {vllm_class} at TP={tp}.{backend}"]
    report.notes += [f"Not exercised: {'; '.join(report.coverage.not_exercised)}.", *engine.notes]
    about = provenance(device_name(config.device), checkpoint.label, dtype_name(config.dtype), SEED, engine.kernels)
    report.provenance = about | {"tp": tp, "tiny": tiny, "vllm_class": vllm_class, "verdict_at_tp_1": at_tp_1}
    return report
