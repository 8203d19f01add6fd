"""What a verdict covers: what was compared, what was dropped and why, and what the run really did."""

from dataclasses import dataclass, field, fields


@dataclass(frozen=True)
class Coverage:
    comparisons: int = 0
    requests: int = 0
    tokens: int = 0
    decoded_tokens: int = 0
    cached_tokens: int = 0  # never computed, since the prefix cache had them
    split_prefills: int = 0  # prompts that were read in more than one step
    shared_steps: int = 0  # steps that held more than one request
    dropped: dict[str, str] = field(default_factory=dict)  # what was handed in and not compared, and why
    not_exercised: list[str] = field(default_factory=list)
    mixed_steps: int = 0  # that read one request's prompt and decoded another's
    reused_blocks: int = 0  # cache blocks and state slots that passed from one request to another
    preemptions: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    images: int = 0
    adapters: int = 0
    workloads_left_out: dict[str, str] = field(default_factory=dict)  # those skipped or crashed, and why
    draftless_steps: int = 0  # in which a request had no draft, just after it had accepted one

    def __add__(self, other: "Coverage") -> "Coverage":
        names = [count.name for count in fields(self) if count.type is int]
        counts = {name: getattr(self, name) + getattr(other, name) for name in names}
        not_exercised = list(dict.fromkeys(self.not_exercised + other.not_exercised))
        dropped = self.dropped | other.dropped
        left_out = self.workloads_left_out | other.workloads_left_out
        return Coverage(**counts, dropped=dropped, not_exercised=not_exercised, workloads_left_out=left_out)
