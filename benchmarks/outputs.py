"""Measure the limits of the comparison by outputs, on harmless runs and on planted faults."""

import random
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from subjects import harmless_runs
from torch import Tensor

from aria_tiny_lab import Report
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.core.models.features import has_experts
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.incidents.rms_norm.upstream_test import greedy_replies
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs

TRAINED = (DONOR, "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct")
TINY_RUNS, DRAWS = 940, 10


def logits_of(checkpoint: Checkpoint, dtype: torch.dtype, attention: str) -> Tensor:
    rows = checkpoint.tokenizer(PASSAGES)["input_ids"]
    ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
    model = checkpoint.load(dtype, attn_implementation=attention)
    model.config._experts_implementation = "eager"  # the one that Float32Products reaches
    with Float32Products(keep=False):
        return model(ids).logits


def as_a_server_lists(logits: Tensor, top: int) -> list[Reply]:
    return [Reply([0] * len(reply.tokens), reply.logprobs, len(reply.tokens)) for reply in greedy_replies(logits, top)]


def in_each_form(reference: Tensor, candidate: Tensor, moe: bool) -> Iterator[tuple[str, Report]]:
    yield "arrays", compare_logprobs(reference, candidate, moe=moe)
    for top in (20, 5):
        sides = as_a_server_lists(reference, top), as_a_server_lists(candidate, top)
        yield f"top {top}", compare_logprobs(*sides, moe=moe)


def extremes(report: Report) -> str:
    table = report.table
    step = table["floor"].iloc[0]
    outlier = (table["outlier"] / table["scatter"].clip(lower=step)).max()
    return (
        f"typical {table['error'].median() / step:.1f} steps, worst entry {table['largest_error'].max() / step:.1f}, "
        f"outlier {outlier:.1f}, largest lead overturned {table['lead'].max():.2f} nats"
    )


def _swap(row: Tensor) -> None:
    best = row.topk(2)
    row[best.indices] = best.values.flip(0)


def _moving(rank: int, nats: float) -> Callable[[Tensor], None]:
    def move(row: Tensor) -> None:
        row[row.topk(rank + 1).indices[-1]] += nats

    return move


FAULTS = {
    "the best two swapped": _swap,
    "the best 3 nats down": _moving(0, -3),
    "the second 3 nats up": _moving(1, 3),
    "the fourth 3 nats up": _moving(3, 3),
    "the best masked": _moving(0, -torch.inf),
}


def planted(reference: Tensor, sound: Tensor, moe: bool) -> None:
    """Each fault spoils one position of one sequence, at which the first choice leads by 1.5 nats or more."""
    best = reference.topk(2).values
    places = (best[..., 0] - best[..., 1] >= 1.5).nonzero().tolist()
    for name, spoil in FAULTS.items():
        verdicts: Counter[str] = Counter()
        for sequence, position in random.Random(name).sample(places, DRAWS):
            candidate = sound[sequence].clone()
            spoil(candidate[position])
            for form, report in in_each_form(reference[sequence, None], candidate[None], moe):
                verdicts[f"{form}: {report.verdict}"] += 1
        print(f"  {name}: {dict(sorted(verdicts.items()))}", flush=True)


def sampled(logits: Tensor, temperature: float, pairs: int = 300, length: int = 24) -> Counter[str]:
    """Pairs of sound replies that were both sampled. Each position keeps its logits, whatever was drawn before it."""
    generator, verdicts = torch.Generator().manual_seed(0), Counter[str]()
    best = logits[:, -length:].log_softmax(-1).topk(20)
    for pair in range(pairs):
        logprobs, tokens = best.values[pair % len(logits)], best.indices[pair % len(logits)].tolist()
        sides = []
        for _ in range(2):
            ranks = torch.multinomial((logprobs / temperature).softmax(-1), 1, generator=generator)[:, 0].tolist()
            content = []
            for ids, values, rank in zip(tokens, logprobs.tolist(), ranks, strict=True):
                listed = [{"token": f"token_id:{id}", "logprob": value} for id, value in zip(ids, values, strict=True)]
                content.append(listed[rank] | {"top_logprobs": listed[:5]})
            sides.append({"choices": [{"logprobs": {"content": content}}]})
        verdicts[str(compare_logprobs(*sides).verdict)] += 1
    return verdicts


def trained(name: str) -> None:
    checkpoint = resolve(name)
    moe = has_experts(checkpoint.text_config)
    exact, narrow = logits_of(checkpoint, torch.float32, "sdpa"), logits_of(checkpoint, torch.bfloat16, "sdpa")
    runs = {
        "bfloat16": (exact, narrow),
        "float16": (exact, logits_of(checkpoint, torch.float16, "sdpa")),
        "two attention kernels in bfloat16": (narrow, logits_of(checkpoint, torch.bfloat16, "eager")),
    }
    print(name)
    for about, sides in runs.items():
        for form, report in in_each_form(*sides, moe):
            print(f"  {about}, {form}: {report.verdict}; {extremes(report)}", flush=True)
    planted(exact, narrow, moe)
    for temperature in (0.2, 0.7):
        print(f"  sampled at {temperature}: {dict(sampled(exact, temperature))}", flush=True)


def tiny() -> None:
    verdicts: Counter[str] = Counter()
    for run in harmless_runs(TINY_RUNS):
        sides = run.reference(run.ids).logits, run.candidate(run.ids).logits
        report = compare_logprobs(*sides, moe=has_experts(run.reference.config))
        verdicts[str(report.verdict)] += 1
        if report.decision.finding:
            print(
                f"  {run.about}: {report.verdict}; {extremes(report)}. {report.decision.finding.sentence}", flush=True
            )
    print(f"tiny models: {dict(verdicts)}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    tiny()
    for name in TRAINED:
        trained(name)
