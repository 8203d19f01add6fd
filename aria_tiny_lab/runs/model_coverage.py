"""How much of the model a check covered, measured on the reference and on the tokens that the engine really ran."""

import re
from dataclasses import replace

from torch import Tensor

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.models import lengths
from aria_tiny_lab.models.checkpoint import Checkpoint, Model, unused_tensors
from aria_tiny_lab.models.dequantised import TOWER
from aria_tiny_lab.models.limits import Limit, idle_limits
from aria_tiny_lab.runs.honoured import not_honoured
from aria_tiny_lab.tracing.trace import Trace

# Tensors that no plain forward pass uses: a draft model's, and constants that old releases of transformers saved.
_NOT_WEIGHTS = re.compile(r"(^|\.)mtp|inv_freq$|masked_bias$|(attn|attention)\.bias$|position_ids$")
_LAYER = re.compile(r"layers\.(\d+)\.")


def _is_of_the_model(name: str, checkpoint: Checkpoint) -> bool:
    """Layers for multi-token prediction are numbered on from the last one."""
    text, layer = checkpoint.text_config, _LAYER.search(name)
    is_draft = layer and int(layer[1]) >= text.num_hidden_layers and getattr(text, "num_nextn_predict_layers", 0)
    is_other_tower = checkpoint.config is text and TOWER.search(name)
    return not (is_draft or is_other_tower or _NOT_WEIGHTS.search(name))


def _unused(checkpoint: Checkpoint, reference: Model) -> list[Finding]:
    names = [name for name in unused_tensors(reference) if _is_of_the_model(name, checkpoint)]
    sentence = f"The reference has no use for {len(names)} of the checkpoint's tensors, such as {names and names[0]}."
    return [not_honoured(f"{sentence} So config.json may not describe the model that was trained.")] if names else []


def _sequences(traces: dict[str, Trace]) -> list[Tensor]:
    """The first sequence without an image, and the longest."""
    rows = [
        ids[is_token.bool()][None]
        for trace in traces.values()
        for ids, is_token, request in zip(trace.input_ids, trace.attention_mask, trace.requests, strict=True)
        if not request.has_image
    ]
    longest = max(rows, key=Tensor.numel, default=None)
    return rows[:1] if longest is None or longest is rows[0] else [rows[0], longest]


def _idle(checkpoint: Checkpoint, reference: Model, traces: dict[str, Trace]) -> list[Limit]:
    """A window that is as long as the model's longest sequence cannot bind in production either."""
    longest, dtype = lengths.longest(checkpoint.text_config.to_dict()), next(iter(traces.values())).dtype
    idle = idle_limits(reference, _sequences(traces), dtype)
    return [limit for limit in idle if not limit.is_window or limit.value < longest]


def with_model_coverage(report: Report, checkpoint: Checkpoint, reference: Model, traces: dict[str, Trace]) -> Report:
    """A real model's limits bind as its weights make them, so an idle one is only named. A tiny model's must bind."""
    doubts = _unused(checkpoint, reference)
    idle = [] if report.verdict.is_fault else _idle(checkpoint, reference, traces)
    if checkpoint.shrunken:
        doubts += [not_honoured(f"The shrunken model lacks {lost}.") for lost in checkpoint.shrunken.lost]
        required = [limit for limit in idle if ("long" in traces if limit.is_window else _sequences(traces))]
        sentence = "The shrunken model gives nearly the same output without {}, so vLLM could ignore it unseen."
        doubts += [not_honoured(sentence.format(limit.name)) for limit in required]
    never_reached = [f"{limit.name}, which these tokens do not reach" for limit in idle]
    return replace(report.adding(*doubts), coverage=report.coverage + Coverage(not_exercised=never_reached))
