"""vLLM's pass rule for a model against transformers, written from its description."""

from torch import Tensor

from aria_tiny_lab.servers.replies import Reply

TOP = 5


def greedy_replies(logits: Tensor, top: int = TOP) -> list[Reply]:
    """[sequences, positions, vocabulary] as a greedy sampler would report it."""
    values, tokens = logits.float().log_softmax(-1).topk(top)
    replies = []
    for chosen, row_tokens, row_values in zip(
        logits.argmax(-1).tolist(), tokens.tolist(), values.tolist(), strict=True
    ):
        known = [dict(zip(*at, strict=True)) for at in zip(row_tokens, row_values, strict=True)]
        replies.append(Reply(chosen, known))
    return replies


def first_difference(a: Reply, b: Reply) -> int | None:
    return next((at for at, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=False)) if x != y), None)


def passes_top5(a: Reply, b: Reply) -> bool:
    """At the first differing token, each side's token must be in the other's top 5. Nothing else is looked at."""
    at = first_difference(a, b)
    return at is None or (a.tokens[at] in b.logprobs[at] and b.tokens[at] in a.logprobs[at])
