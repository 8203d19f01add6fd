"""What a check's report says of its own reach: what ran, what stood in, and what was never exercised."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from aria_tiny_lab.core.devices import device_name
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.models import lengths
from aria_tiny_lab.core.processes.ranks import reason_of
from aria_tiny_lab.core.traces.merge import ran_in
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.tool.check.honoured import doubts_about, not_honoured
from aria_tiny_lab.tool.check.run import Run
from aria_tiny_lab.tool.check.tokenizer import TOKENIZER, tokenizer_fault
from aria_tiny_lab.tool.diagnosis.inputs import cache_dtype
from aria_tiny_lab.tool.diagnosis.wording import listed
from aria_tiny_lab.tool.findings import Coverage, Finding, doubt, logic_bug
from aria_tiny_lab.tool.prompt import with_prompt_fault
from aria_tiny_lab.tool.quantisation.checking import quantisation_notes
from aria_tiny_lab.tool.report import Report, WorkloadVerdict
from aria_tiny_lab.tool.request.reading import image_parts
from aria_tiny_lab.tool.tiny.images import sees_images
from aria_tiny_lab.tool.tiny.tiny import SEED
from aria_tiny_lab.vllm_engine import platforms
from aria_tiny_lab.vllm_engine.engine import llm_arguments
from aria_tiny_lab.vllm_engine.recording import Recording

_BACKEND = (
    " That is its Transformers backend, not a model file of its own: transformers' code is partly compared with itself."
)


def is_fallback(vllm_class: str) -> bool:
    """Whether vLLM ran transformers' code through its Transformers backend, which it does without being asked."""
    return ".transformers." in vllm_class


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


def _not_run(run: Run, traces: Iterable[Trace]) -> list[str]:
    traces, config = list(traces), run.config.checkpoint.config
    left_out = [*run.dropped, *platforms.not_exercised(run.config, run.engine.local)]
    if sees_images(config) and not any(request.has_image for trace in traces for request in trace.requests):
        is_asked_for = any(any(image_parts(body)) for body in run.settings.requests)
        left_out.append("the modules under an image (--workload image)" if is_asked_for else "images")
    if config is not run.config.checkpoint.text_config:
        left_out.append("video and audio inputs")
    ran = {request.workload for trace in traces for request in trace.requests}
    if run.settings.lora is not None:
        left_out += [
            f"adapters that change (--workload {name})" for name in ("reload", "overwrite") if name not in ran
        ][:1]
        left_out += ["the prompt's logprobs under the adapter (--request)"] * (not run.settings.requests)
    longest = max(trace.input_ids.shape[1] for trace in traces)
    beyond = [f"{name} is {at}" for name, at in lengths.thresholds(run.inputs.fields).items() if at >= longest]
    positions = "the modules at positions" if run.settings.requests else "positions"  # logprobs cover a whole request
    left_out.append(f"{positions} past {longest}" + (f" ({', '.join(beyond)})" if beyond else ""))
    if not quantisation_notes(run.config):
        left_out.append("quantisation")
    return [*left_out, "compiled graphs"]


def _tokenizer_fault(run: Run) -> Finding | None:
    """`--tiny` fetches no tokenizer, but tries one that lies in the user's folder."""
    checkpoint = run.given if run.settings.tiny else run.config.checkpoint
    if (run.settings.tiny and not checkpoint.is_local) or checkpoint.tokenizer is None:
        return None
    return tokenizer_fault(checkpoint.tokenizer, checkpoint.folder)


def _switched_off(recording: Recording) -> list[str]:
    """The settings that were off in every start of the engine."""
    return sorted(set.intersection(*(set(trace.provenance["switched_off"]) for trace in recording.traces.values())))


def _loading_notes(run: Run) -> list[str]:
    if llm_arguments(run.config)["load_format"] != "mistral":
        return []
    return ["vLLM loaded the weights in Mistral's own format, as in production. The reference has the other copy."]


def run_summary(run: Run, recording: Recording) -> dict[str, Any]:
    """What was asked for and what was left out. It is JSON, since a trace carries it to wherever it is judged."""
    text_fault = _tokenizer_fault(run)
    other_kernels = platforms.other_kernels(run.config, run.given.default_dtype("cuda"))
    return {
        "asked": run.settings.required,
        "not_honoured": [each.sentence for each in doubts_about(run.given, run.settings, _switched_off(recording))],
        "tokenizer_fault": text_fault and text_fault.sentence,
        "skipped": {name: reason_of(error) for name, error in recording.skipped.items()},
        "block_tokens": run.inputs.block_tokens,
        "crashed": {name: reason_of(error) for name, error in recording.crashed.items()},
        "not_exercised": _not_run(run, recording.traces.values()),
        "notes": [*other_kernels, *_loading_notes(run), *quantisation_notes(run.config), *run.engine.notes],
    }


def run_provenance(run: Run, recording: Recording) -> dict[str, Any]:
    config, theirs = run.config, next(iter(recording.traces.values())).provenance
    ran = ran_in(recording.traces.values())
    kernels = run.engine.kernels | dict.fromkeys(ran["stood_in"], "emulated")
    kernels |= dict.fromkeys(ran["interpreted"], "interpreted")
    about = provenance(device_name(config.device), config.checkpoint.label, dtype_name(config.dtype), SEED, kernels)
    about["versions"] |= {name: theirs["versions"][name] for name in ("python", "torch", "vllm", "triton")}
    sizes = {"tp": config.tp, "ep": config.ep, "pp": config.pp, "tiny": run.settings.tiny}
    starts = [trace.provenance for trace in recording.traces.values()]
    about["attention_backends"] = sorted({name for start in starts for name in start["attention_backends"]})
    about["model_runners"] = sorted({start["model_runner"] for start in starts})
    pins = run.engine.runtime.unmet_pins()
    return about | sizes | ran | {"vllm_class": theirs["vllm_class"], "kernel_kind": config.kernels, "unmet_pins": pins}


def _what_ran(about: dict, trace: Trace) -> list[str]:
    """A trace from before the lab asked for the attention backend does not name one."""
    shape = f"TP={about['tp']}" + f", PP={about['pp']}" * (about["pp"] > 1) + ", with expert parallelism" * about["ep"]
    backend = _BACKEND if is_fallback(about["vllm_class"]) else ""
    notes = [f"vLLM ran {about['vllm_class']} at {shape}, in release {about['versions']['vllm']}.{backend}"]
    if backends := about.get("attention_backends"):
        runners = listed(about["model_runners"])
        notes.append(f"Its attention backend was {listed(backends)}, and its model runner was {runners}.")
    if about["interpreted"] or about["stood_in"]:
        notes.append(
            f"This CPU interpreted {len(about['interpreted'])} of vLLM's Triton kernels, and plain PyTorch stood in "
            f"for {len(about['stood_in'])} of its ops. --json lists them."
        )
    if cache_dtype(trace):
        notes.append("The KV cache is in fp8, so attention's noise floor is that of queries, keys and values in fp8.")
    return notes


def with_scope(report: Report, summary: dict, about: dict, trace: Trace) -> Report:
    """A workload that crashed, or that was asked for and skipped, leaves a clean verdict in doubt."""
    unjudged: dict[str, Finding] = {}
    remarks = []
    for name, reason in summary["crashed"].items():
        unjudged[name] = doubt("crashed", f"vLLM failed in the workload {name}: {reason}.")
    for name, reason in summary["skipped"].items():
        sentence = f"The workload {name} was skipped: {reason}."
        if name in summary["asked"]:
            unjudged[name] = doubt("skipped", sentence)
        else:
            remarks.append(sentence)
    workloads = [WorkloadVerdict(name, Report([finding]).verdict, None) for name, finding in unjudged.items()]
    left_out = [*summary["not_exercised"], *_not_scheduled(report.coverage)]
    workloads_left_out = summary["crashed"] | summary["skipped"]
    coverage = Coverage(not_exercised=left_out, workloads_left_out=workloads_left_out) + report.coverage
    remarks += [*_what_ran(about, trace), *summary["notes"]]
    remarks.append(f"Not exercised, so the verdict says nothing of them: {'; '.join(coverage.not_exercised)}.")
    doubts = [*unjudged.values(), *map(not_honoured, summary.get("not_honoured", []))]
    report = report.preceded_by(*doubts).adding(remarks=remarks)
    if loss := summary.get("tokenizer_fault"):  # it comes first, and any trigger was found for a later fault
        report = replace(with_prompt_fault(report, logic_bug(TOKENIZER, loss)), trigger=None)
    return replace(report, coverage=coverage, provenance=about, workloads=[*report.workloads, *workloads])
