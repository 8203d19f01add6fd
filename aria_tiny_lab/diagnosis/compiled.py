"""Judge a compiled graph, of which a trace holds only the logits, against the same model's eager run."""

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import NOISE, Evidence
from aria_tiny_lab.diagnosis.findings import Finding, doubt, logic_bug
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.replay import Replay
from aria_tiny_lab.diagnosis.wording import percent
from aria_tiny_lab.tracing.compiled import COMPILED_LOGITS
from aria_tiny_lab.tracing.rows import LOGITS

PLACE = "compiled graph"


def _before_the_first_flip(evidence: Evidence) -> Tensor:
    """Once a token has had other experts, all the later ones of its sequence see that."""
    is_off = torch.zeros_like(evidence.judged)
    is_off[evidence.request, evidence.position] = evidence.errors > t.DOUBTFUL * evidence.floors.median()
    return evidence.pick(is_off.cumsum(1) == 0)


def compiled_findings(replay: Replay) -> list[Finding]:
    """The eager run was judged module by module. Its distance from an exact run, end to end, is the graph's floor."""
    trace = replay.trace
    compiled, eager = trace.attachments.get(COMPILED_LOGITS), trace.as_batch(LOGITS)[0]
    if compiled is None or torch.equal(compiled, eager):
        return []
    exact = replay.unforced_logits().cpu()
    evidence = Evidence(Point(LOGITS, PLACE, "logits", exact, compiled, is_logits=True), eager, trace.attention_mask)
    if evidence.status == NOISE:
        return []
    sizes = f"off by {percent(evidence.error)} when compiled, and by {percent(evidence.floor)} in eager mode"
    if replay.steering and _before_the_first_flip(evidence).any():
        sentence = f"The logits are {sizes}. A tie at a router could do that, and so could a bug. Record in float32."
        return [doubt("compiled", sentence).at(PLACE)]
    return [
        logic_bug("compiled", f"the model is right in eager mode, and wrong when compiled: its logits are {sizes}.").at(
            PLACE
        )
    ]
