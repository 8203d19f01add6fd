"""How a run was scheduled, and what it sampled, read from the tags of its rows."""

import torch

from aria_tiny_lab.diagnosis import thresholds
from aria_tiny_lab.diagnosis.cause import Cause, logic_bug
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.evidence import Evidence
from aria_tiny_lab.tracing.rows import LOGITS, POSITION, REQUEST, STEP
from aria_tiny_lab.tracing.trace import Trace

NO_ROWS = "the trace has no rows for them"


def prompt_lengths(trace: Trace) -> torch.Tensor:
    return torch.tensor([request.prompt_length for request in trace.requests])


def decoded_tokens(trace: Trace, evidence: Evidence) -> torch.Tensor:
    """Which of the judged tokens came after their prompt."""
    return evidence.position >= prompt_lengths(trace).to(evidence.request.device)[evidence.request]


def coverage_of(trace: Trace) -> Coverage:
    tags = trace.rows[LOGITS][0].tags.long()
    real = trace.attention_mask.bool()
    computed = torch.zeros_like(real)
    computed[tags[:, REQUEST], tags[:, POSITION]] = True
    in_prompt = tags[:, POSITION] < prompt_lengths(trace)[tags[:, REQUEST]]
    prefill_steps = tags[in_prompt][:, [REQUEST, STEP]].unique(dim=0)
    request_steps = tags[:, [REQUEST, STEP]].unique(dim=0)
    cached = real & (computed.cumsum(1) == 0) & computed.any(1, keepdim=True)  # a hit is always a prefix
    lost = int((real & ~computed & ~cached).sum())
    return Coverage(
        dropped={f"{lost} of the tokens": NO_ROWS} if lost else {},
        requests=len(trace.requests),
        tokens=int((real & computed).sum()),
        decoded_tokens=int((~in_prompt).sum()),
        cached_tokens=int(cached.sum()),
        split_prefills=int((prefill_steps[:, 0].bincount() > 1).sum()),
        shared_steps=int((request_steps[:, 1].bincount() > 1).sum()),
    )


def wrong_sample(trace: Trace) -> Cause | None:
    """An engine's greedy token must be the best of its own logits. It may have sampled from the wrong row."""
    for index, request in enumerate(trace.requests):
        if not request.sampled:
            continue
        first = request.prompt_length - 1
        logits = trace.as_batch(LOGITS)[0][index, first : first + len(request.sampled)].float()
        best = logits.amax(-1)
        gaps = best - logits[range(len(logits)), request.sampled]
        eps = max(torch.finfo(trace.dtype).eps, thresholds.LEAST_EPS)
        for offset in (gaps > thresholds.SAMPLER_MARGIN * eps * best.abs()).nonzero()[:1, 0].tolist():
            gap = gaps[offset].item()
            where = f"after position {first + offset} of request {index}"
            return logic_bug("sampler", f"the greedy token {where} is {gap:.2g} below the best logit.", gap=gap)
    return None
