"""A check in two halves: record where the model runs, and diagnose anywhere."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.given_text import Text, text_fault, with_text_check
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.files import require_file_writable
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.mapped import load_mapped
from aria_tiny_lab.models.tiny import VERSION, tiny_checkpoint
from aria_tiny_lab.runs import scope
from aria_tiny_lab.runs.loop import judge_workloads
from aria_tiny_lab.runs.model_coverage import with_model_coverage
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.runs.quantised import require_original, with_original
from aria_tiny_lab.runs.setup import Setup, engine_for, set_up
from aria_tiny_lab.runs.starts import Recording
from aria_tiny_lab.tracing import rank_files
from aria_tiny_lab.tracing.regroup import by_workload, joined
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.vllm_engine import launcher


def _whole_trace(setup: Setup, recording: Recording) -> Trace:
    trace = joined(list(recording.traces.values()))
    run = setup.config.as_json() | {"check": scope.account_of(setup, recording)}
    return replace(trace, run=run, provenance=trace.provenance | scope.provenance_of(setup, recording))


def save_recording(setup: Setup, recording: Recording, path: str | Path) -> Trace:
    trace = _whole_trace(setup, recording)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    launcher.save(trace, Path(path))
    return trace


def record_to_file(options: Options, path: Path) -> Trace:
    require_file_writable(path)
    with (
        launcher.meeting(path, options.tp * options.pp),
        engine_for(options) as engine,
        set_up(engine, options) as setup,
    ):
        return save_recording(setup, setup.record(), path)


def _text_fault(checkpoint: Checkpoint, trace: Trace, text: Text) -> Finding | None:
    if "check" in (trace.run or {}):
        raise LabError("`aria-lab record` gives vLLM token ids, so this trace has no text to check. Use `compare`.")
    if checkpoint.tokenizer is None:
        raise LabError(f"{checkpoint.name} has no tokenizer, so it cannot read a text.")
    return text_fault(trace, text, checkpoint.tokenizer)


def _tiny_again(checkpoint: Checkpoint, run: dict[str, Any], folder: Path) -> Checkpoint:
    version, gains = run.get("tiny_version") or 1, run.get("tiny_gains") or {}
    if version not in range(1, VERSION + 1):
        raise LabError("A later release of the lab shrank this trace's model. Upgrade aria-tiny-lab to diagnose it.")
    return tiny_checkpoint(checkpoint, run["tp"], folder, run.get("pp", 1), version=version, gains=gains)[0]


def diagnose_file(
    model: str | Path,
    path: Path,
    original: str | Path | None = None,
    quantised: bool = False,
    text: Text | None = None,
) -> Report:
    """A tiny model is made again, from its config and its seed."""
    trace = rank_files.load(path)
    run = trace.run or {}
    is_tiny = run.get("tiny_seed") is not None
    if original is not None:
        Options(model, tiny=is_tiny, original=original)  # which refuses the two together
        require_original(resolve(model, weights=False), original)
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
        checkpoint = _tiny_again(resolve(model, weights=False), run, Path(folder)) if is_tiny else resolve(model)
        fault = _text_fault(checkpoint, trace, text) if text else None
        reference = load_mapped(checkpoint, trace.dtype)
        if "check" in run:
            traces = by_workload(trace)
            report, simplest = judge_workloads(reference, traces, run["check"]["asked"]), next(iter(traces.values()))
            report = with_model_coverage(report, checkpoint, reference, traces)
        else:
            report, simplest = diagnose(reference, trace, quantised=quantised), trace
        if not is_tiny:
            report = with_original(report, reference, original, simplest)
    if "check" in run:
        report = scope.with_scope(report, run["check"], trace.provenance, trace)
    return with_text_check(report, fault) if text else report
