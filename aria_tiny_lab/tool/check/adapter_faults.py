"""Judge what became of a trace's adapters: was each part applied, and did its requests get only their own cache?"""

from dataclasses import replace

import torch

from aria_tiny_lab.core.models.adapter_keys import EMBEDDING, LINEAR, OWN_COPY, meant_modules, parse_key
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.rows import LOGITS
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnose import diagnose
from aria_tiny_lab.tool.diagnosis.evidence import NOISE
from aria_tiny_lab.tool.diagnosis.inputs import ADAPTER, adapter_weights
from aria_tiny_lab.tool.diagnosis.wording import listed
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.report import Report

NOT_APPLIED, STALE = "adapter not applied", "stale adapter"
_RETRAINED = 0.01  # a row's relative change. Saving it in bfloat16 changes it by 0.4% at most


def _modules(reference: Model, trace: Trace) -> dict[str, str]:
    """The reference's module for each of the trace's attachments that is a part of an adapter."""
    return {
        f"{ADAPTER}{name}/{key}": module
        for name in trace.adapters
        for key, module in meant_modules(reference, list(adapter_weights(trace, name))).items()
    }


def _without(trace: Trace, modules: dict[str, str], left_out: set[str]) -> Trace:
    """The same run, with the claim that its adapters add nothing in those modules."""
    keys = [key for key in modules if modules[key] in left_out and key.endswith((LINEAR[1], EMBEDDING[1]))]
    zeros = {key: torch.zeros_like(trace.attachments[key]) for key in keys}
    return replace(trace, attachments=trace.attachments | zeros)


def _not_applied(reference: Model, trace: Trace, fault: Finding) -> Finding | None:
    """Leave the adapter out of the wrong modules, one after another, until the reference gives the faulty block."""
    modules = _modules(reference, trace)
    left_out: set[str] = set()
    remaining: Finding | None = fault
    while remaining and remaining.place == fault.place:
        suspects = {name for name in modules.values() if f"{name}.".startswith(f"{remaining.site}.")}
        if suspects <= left_out:
            return None
        left_out |= suspects
        trial = diagnose(reference, _without(trace, modules, left_out))
        if all(row["status"] == NOISE for row in trial.rows if row["place"] == fault.place):
            names = listed(sorted(name.rpartition(".")[2] for name in left_out))
            sentence = (
                f"the adapter is not applied: at {names}, vLLM gives what the base model gives. "
                "Its keys may bind to no module of vLLM's, or the engine's LoRA settings may leave that module out."
            )
            return replace(logic_bug(NOT_APPLIED, sentence), place=fault.place, site=fault.site)
        remaining = trial.fault
    return None


def _stale_cache(trace: Trace, fault: Finding) -> Finding | None:
    """A request's first token came from the cache, though no earlier one with its adapter started with that token."""
    computed = trace.as_batch(LOGITS)[1]
    seen = set()
    for number, request in enumerate(trace.requests):
        start = request.adapter, int(trace.input_ids[number, 0])
        if computed is not None and not computed[number, 0] and start not in seen:
            sentence = f"a stale cache: request {number} was given a prefix that another adapter's weights computed."
            return replace(logic_bug(STALE, sentence), place=fault.place, site=fault.place)
        seen.add(start)
    return None


def _retrained(reference: Model, trace: Trace) -> list[Finding]:
    """peft loads an adapter's own embedding or head. The run was judged with the base model's, and agreed with it."""
    findings = []
    for key, module in _modules(reference, trace).items():
        if key.endswith(OWN_COPY):
            base = reference.get_submodule(module).weight.detach().cpu().float()
            change = (trace.attachments[key].float() - base).norm(dim=-1)
            if rows := int((change > _RETRAINED * base.norm(dim=-1)).sum()):
                sentence = (
                    f"the adapter is not applied: it has its own {module}, of which {rows} rows differ from the "
                    "base model's, and vLLM uses the base model's. Merge the adapter into the model."
                )
                findings.append(logic_bug(NOT_APPLIED, sentence, rows=rows).at(module))
    return findings


def _in_towers(trace: Trace) -> list[Finding]:
    keys = [parse_key(key) for name in trace.adapters for key in adapter_weights(trace, name)]
    for module in [key.module for key in keys if key and key.is_in_a_tower]:
        sentence = f"The adapter's weights outside the decoder, as on {module}, were not run. vLLM may ignore them."
        return [doubt("not exercised", sentence)]
    return []


def with_adapter_findings(report: Report, reference: Model, trace: Trace) -> Report:
    """`report` is the diagnosis of `trace`. A fault in it stays a fault, and may get a better cause."""
    if not any(request.adapter for request in trace.requests):
        return report
    fault = report.fault
    if fault is None:
        return report.adding(*_retrained(reference, trace), *_in_towers(trace))
    cause = _not_applied(reference, trace, fault) or _stale_cache(trace, fault) or fault
    return replace(report, findings=[cause if each is fault else each for each in report.findings])
