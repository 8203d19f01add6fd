"""What a check's report says of its own reach: what ran, what stood in, and what was never exercised."""

from collections.abc import Iterable
from dataclasses import replace

from aria_tiny_lab.devices import device_name
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.findings import Finding, doubt
from aria_tiny_lab.diagnosis.inputs import cache_dtype
from aria_tiny_lab.diagnosis.report import Report, WorkloadVerdict
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.models import lengths
from aria_tiny_lab.models.images import sees_images
from aria_tiny_lab.models.tiny import SEED
from aria_tiny_lab.runs.loop import is_fallback
from aria_tiny_lab.runs.quantised import quantisation_notes
from aria_tiny_lab.runs.setup import Setup
from aria_tiny_lab.runs.starts import Recording, first_line
from aria_tiny_lab.tracing.merge import ran_in
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.versions import provenance
from aria_tiny_lab.vllm_engine import platforms

_BACKEND = (
    " That is its Transformers backend, not a model file of its own: transformers' code is partly compared with itself."
)


def _not_scheduled(seen: Coverage) -> list[str]:
    happened = {
        "batches": seen.shared_steps,
        "chunked prefill": seen.split_prefills,
        "the prefix cache": seen.cached_tokens,
        "reused blocks": seen.reused_blocks,
        "speculative decoding": seen.accepted_drafts + seen.rejected_drafts,
        "LoRA": seen.adapters,
    }
    return [name for name, count in happened.items() if not count]


def _not_run(setup: Setup, traces: Iterable[Trace]) -> list[str]:
    traces, config = list(traces), setup.config.checkpoint.config
    left_out = [*setup.dropped, *platforms.not_exercised(setup.config, setup.engine.local)]
    if sees_images(config) and not any(request.has_image for trace in traces for request in trace.requests):
        left_out.append("images")
    if config is not setup.config.checkpoint.text_config:
        left_out.append("video and audio inputs")
    longest = max(trace.input_ids.shape[1] for trace in traces)
    beyond = [f"{name} is {at}" for name, at in lengths.thresholds(setup.material.fields).items() if at >= longest]
    left_out.append(f"positions past {longest}" + (f" ({', '.join(beyond)})" if beyond else ""))
    if not quantisation_notes(setup.config):
        left_out.append("quantisation")
    return [*left_out, "compiled graphs"]


def account_of(setup: Setup, recording: Recording) -> dict[str, object]:
    """As JSON, since a trace carries it to wherever it is judged."""
    return {
        "asked": setup.options.asked,
        "skipped": recording.skipped,
        "crashed": {name: first_line(error) for name, error in recording.crashed.items()},
        "not_exercised": _not_run(setup, recording.traces.values()),
        "notes": [*quantisation_notes(setup.config), *setup.engine.notes],
    }


def provenance_of(setup: Setup, recording: Recording) -> dict[str, object]:
    config, theirs = setup.config, next(iter(recording.traces.values())).provenance
    ran = ran_in(recording.traces.values())
    kernels = setup.engine.kernels | dict.fromkeys(ran["stood_in"], "emulated")
    kernels |= dict.fromkeys(ran["interpreted"], "interpreted")
    about = provenance(device_name(config.device), config.checkpoint.label, dtype_name(config.dtype), SEED, kernels)
    about["versions"] |= {name: theirs["versions"][name] for name in ("python", "torch", "vllm", "triton")}
    sizes = {"tp": config.tp, "ep": config.ep, "pp": config.pp, "tiny": setup.options.tiny}
    pins = setup.engine.runtime.unmet_pins()
    return about | sizes | ran | {"vllm_class": theirs["vllm_class"], "kernel_kind": config.kernels, "unmet_pins": pins}


def _what_ran(about: dict, trace: Trace) -> list[str]:
    shape = f"TP={about['tp']}" + f", PP={about['pp']}" * (about["pp"] > 1) + ", with expert parallelism" * about["ep"]
    backend = _BACKEND if is_fallback(about["vllm_class"]) else ""
    notes = [f"vLLM ran {about['vllm_class']} at {shape}, in release {about['versions']['vllm']}.{backend}"]
    if about["interpreted"]:
        notes.append(f"Its own Triton kernels, interpreted on the CPU: {', '.join(about['interpreted'])}.")
    if about["stood_in"]:
        notes.append(f"Stood in for by plain PyTorch: {', '.join(about['stood_in'])}.")
    if cache_dtype(trace):
        notes.append("The KV cache is in fp8, so attention's noise floor is that of queries, keys and values in fp8.")
    return notes


def with_scope(report: Report, account: dict, about: dict, trace: Trace) -> Report:
    """A workload that crashed, or that was asked for and skipped, leaves a clean verdict in doubt."""
    unjudged: dict[str, Finding] = {}
    remarks = []
    for name, reason in account["crashed"].items():
        unjudged[name] = doubt("crashed", f"vLLM failed in the workload {name}: {reason}.")
    for name, reason in account["skipped"].items():
        sentence = f"The workload {name} was skipped: {reason}."
        if name in account["asked"]:
            unjudged[name] = doubt("skipped", sentence)
        else:
            remarks.append(sentence)
    workloads = [WorkloadVerdict(name, Report([finding]).verdict, None) for name, finding in unjudged.items()]
    left_out = [*account["not_exercised"], *_not_scheduled(report.coverage)]
    workloads_left_out = account["crashed"] | account["skipped"]
    coverage = Coverage(not_exercised=left_out, workloads_left_out=workloads_left_out) + report.coverage
    remarks += [*_what_ran(about, trace), f"Not exercised: {'; '.join(coverage.not_exercised)}.", *account["notes"]]
    report = report.preceded_by(*unjudged.values()).adding(remarks=remarks)
    return replace(report, coverage=coverage, provenance=about, workloads=[*report.workloads, *workloads])
