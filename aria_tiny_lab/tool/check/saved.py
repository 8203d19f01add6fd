"""A check in two halves: record where the model runs, and diagnose anywhere."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import require_file_writable
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.traces.merge import load_ranks
from aria_tiny_lab.core.traces.regroup import by_workload, joined
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.check.adapters import Adapter
from aria_tiny_lab.tool.check.flags import with_flags
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.own_request import own_workload
from aria_tiny_lab.tool.check.run import engine_for, prepared
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.verdicts import Recorded, report_on
from aria_tiny_lab.tool.diagnose import Text, diagnose, text_fault, with_text_check
from aria_tiny_lab.tool.diagnosis.inputs import adapter_weights
from aria_tiny_lab.tool.findings import Finding
from aria_tiny_lab.tool.quantisation.checking import require_original, with_original
from aria_tiny_lab.tool.reference import load_mapped
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.tiny.tiny import VERSION, tiny_checkpoint
from aria_tiny_lab.vllm_engine import launcher, releases
from aria_tiny_lab.vllm_engine.engine import TESTED
from aria_tiny_lab.vllm_engine.platforms import BLOCK_TOKENS


def save(recorded: Recorded, path: Path) -> Trace:
    """One file holds every workload, and all that the report says of the run."""
    trace = joined(list(recorded.traces.values()))
    run = recorded.config.as_json() | {"check": recorded.summary}
    trace = replace(trace, run=run, provenance=trace.provenance | recorded.provenance)
    launcher.save(trace, path)
    return trace


def record_to_file(settings: Settings, path: Path, flags: Sequence[str] = ()) -> Trace:
    require_file_writable(path)
    with launcher.meeting(path, settings.tp * settings.pp), engine_for(settings) as engine:
        if launcher.is_one_rank() and (flags or settings.requests):
            raise LabError("A request and a server's flags need a server, which cannot run under a launcher.")
        with prepared(engine, with_flags(engine, settings, flags)) as run:
            return save(Recorded.of(run, run.record()), path)


def _text_fault(checkpoint: Checkpoint, trace: Trace, text: Text) -> Finding | None:
    if "check" in (trace.run or {}):
        raise LabError("`aria-lab record` gives vLLM token ids, so this trace has no text to check. Use `compare`.")
    if checkpoint.tokenizer is None:
        raise LabError(f"{checkpoint.name} has no tokenizer, so it cannot read a text.")
    return text_fault(trace, text, checkpoint.tokenizer)


def _tiny_again(model: str | Path, run: dict[str, Any], folder: Path) -> Checkpoint:
    version, gains = run.get("tiny_version") or 1, run.get("tiny_gains") or {}
    if version not in range(1, VERSION + 1):
        raise LabError("A later release of the lab shrank this trace's model. Upgrade aria-tiny-lab to diagnose it.")
    own = bool(run.get("tiny_tokenizer"))
    checkpoint = resolve(model, weights=False, tokenizer=own)
    return tiny_checkpoint(
        checkpoint, run["tp"], folder, run.get("pp", 1), version=version, gains=gains, own_tokenizer=own
    )[0]


def _recorded(trace: Trace, settings: Settings, checkpoint: Checkpoint, folder: Path) -> Recorded:
    """What `save` was given."""
    assert trace.run
    run, summary, version = trace.run, trace.run["check"], trace.provenance["versions"]["vllm"]
    sizes = {name: run[name] for name in ("tp", "ep", "pp", "kernels", "engine_args")}
    settings = replace(settings, vllm=None if releases.is_release(version, Version(TESTED)) else version, **sizes)
    config = RunConfig(checkpoint, trace.dtype, device=run["device"], **sizes)
    adapter = next((Adapter(trace.adapters[name], adapter_weights(trace, name)) for name in trace.adapters), None)
    inputs = Inputs(checkpoint, folder, adapter, summary["asked"], summary.get("block_tokens", BLOCK_TOKENS))
    if exchanges := summary.get("exchanges"):
        settings = replace(settings, requests=[exchange["request"] for exchange in exchanges])
        inputs.own_workload = own_workload(checkpoint, settings)
    return Recorded(settings, config, inputs, by_workload(trace), summary, trace.provenance)


def diagnose_file(
    model: str | Path,
    path: Path,
    original: str | Path | None = None,
    quantised: bool = False,
    text: Text | None = None,
) -> Report:
    """A tiny model is made again, from its config and its seed."""
    trace = load_ranks(path)
    run = trace.run or {}
    settings = Settings(model, tiny=run.get("tiny_seed") is not None, original=original)
    if original is not None:
        require_original(resolve(model, weights=False), original)
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as scratch:
        folder = Path(scratch)
        checkpoint = _tiny_again(model, run, folder) if settings.tiny else resolve(model)
        fault = _text_fault(checkpoint, trace, text) if text else None
        reference = load_mapped(checkpoint, trace.dtype)
        if "check" in run:
            return report_on(_recorded(trace, settings, checkpoint, folder), reference)
        report = with_original(diagnose(reference, trace, quantised=quantised), reference, original, trace)
    return with_text_check(report, fault) if text else report
