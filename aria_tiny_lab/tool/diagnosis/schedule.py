"""How a run was scheduled, and what it sampled, read from the tags of its rows."""

from itertools import groupby, pairwise

import torch

from aria_tiny_lab.core.traces.rows import LOGITS, POSITION, REQUEST, STEP
from aria_tiny_lab.core.traces.sites import Pairing
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds
from aria_tiny_lab.tool.diagnosis.evidence import Evidence
from aria_tiny_lab.tool.findings import Coverage, Finding, logic_bug

NO_ROWS = "the trace has no rows for them"


def prompt_lengths(trace: Trace) -> torch.Tensor:
    return torch.tensor([request.prompt_length for request in trace.requests])


def decoded_tokens(trace: Trace, evidence: Evidence) -> torch.Tensor:
    """Which of the judged tokens came after their prompt."""
    return evidence.position >= prompt_lengths(trace).to(evidence.request.device)[evidence.request]


def _spans(tags: torch.Tensor) -> dict[int, list[range]]:
    """For each request, the positions that each of its steps computed, in order."""
    spans: dict[int, list[range]] = {}
    for (request, _), rows in groupby(tags[:, [REQUEST, STEP, POSITION]].tolist(), lambda row: row[:2]):
        positions = [row[-1] for row in rows]
        spans.setdefault(request, []).append(range(positions[0], positions[-1] + 1))
    return spans


def _recomputed(trace: Trace, tags: torch.Tensor) -> Coverage:
    """A request that goes back to or before its last step's start was preempted. Within that step, drafts failed."""
    preemptions = accepted = rejected = draftless = 0
    for request, spans in _spans(tags).items():
        for span, following in pairwise(spans):
            if following.start <= span.start:
                preemptions += 1
            elif span.start >= trace.requests[request].prompt_length:
                accepted += following.start - span.start - 1
                rejected += span.stop - following.start
                is_last = following is spans[-1]  # whose drafts lie past the request's end, and have no rows
                draftless += following.start > span.start + 1 and len(following) == 1 and not is_last
    return Coverage(
        preemptions=preemptions, accepted_drafts=accepted, rejected_drafts=rejected, draftless_steps=draftless
    )


def coverage_of(trace: Trace) -> Coverage:
    tags = trace.rows[LOGITS][0].tags.long()
    if trace.pairing == Pairing.BY_WEIGHTS:  # A port may compute every token, and return the last one's logits alone.
        tags = max((shards[0].tags for shards in trace.rows.values()), key=len).long()
    real = trace.attention_mask.bool()
    computed = torch.zeros_like(real)
    computed[tags[:, REQUEST], tags[:, POSITION]] = True
    in_prompt = tags[:, POSITION] < prompt_lengths(trace)[tags[:, REQUEST]]
    request_steps = tags[:, [REQUEST, STEP]].unique(dim=0)
    cached = real & (computed.cumsum(1) == 0) & computed.any(1, keepdim=True)  # a hit is always a prefix
    lost = int((real & ~computed & ~cached).sum())
    prefill_steps_run, decode_steps_run = (set(tags[rows, STEP].tolist()) for rows in (in_prompt, ~in_prompt))
    shared = set((request_steps[:, 1].bincount() > 1).nonzero()[:, 0].tolist())
    split = [len(spans) for spans in _spans(tags[in_prompt]).values() if spans[0].stop <= spans[-1].start]
    return _recomputed(trace, tags) + Coverage(
        dropped={f"{lost} of the tokens": NO_ROWS} if lost else {},
        requests=len(trace.requests),
        tokens=int((real & computed).sum()),
        decoded_tokens=len(tags[~in_prompt][:, [REQUEST, POSITION]].unique(dim=0)),
        cached_tokens=int(cached.sum()),
        split_prefills=len(split),
        shared_steps=len(shared),
        mixed_steps=len(shared & prefill_steps_run & decode_steps_run),
        reused_blocks=sum(request.reused_blocks for request in trace.requests),
        images=sum(request.has_image for request in trace.requests),
        adapters=len({request.adapter for request in trace.requests} - {None}),
    )


def wrong_sample(trace: Trace) -> Finding | None:
    """An engine's greedy token must be the best of its own logits. It may have sampled from the wrong row."""
    for index, request in enumerate(trace.requests):
        if not request.sampled:
            continue
        first = request.prompt_length - 1
        logits = trace.as_batch(LOGITS)[0][index, first : first + len(request.sampled)].float()
        best = logits[:, request.allowed_tokens or slice(None)].amax(-1)
        gaps = best - logits[range(len(logits)), request.sampled]
        if request.allowed_tokens:
            gaps[[token not in request.allowed_tokens for token in request.sampled]] = torch.inf
        eps = max(torch.finfo(trace.dtype).eps, thresholds.LEAST_EPS)
        for offset in (gaps > thresholds.SAMPLER_MARGIN * eps * best.abs()).nonzero()[:1, 0].tolist():
            gap = gaps[offset].item()
            where = f"after position {first + offset} of request {index}"
            return logic_bug("sampler", f"the greedy token {where} is {gap:.2g} below the best logit.", gap=gap)
    return None
