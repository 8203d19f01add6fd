"""Did the sampler return the token that its own logprobs put first?

A saved reply does not say at which temperature it was asked. So a worse token is a fault only if no temperature makes
it plausible beside the first choices that were taken everywhere else.
"""

import math

import numpy as np

from aria_tiny_lab.core.reply import Known, Reply
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.logprobs.evidence import nats
from aria_tiny_lab.tool.logprobs.thresholds import FLOAT32_STEP, UNLIKELY

PLACE = "sampler"
_TEMPERATURES = np.linspace(0.05, 2, 40)[:, None]  # up to the highest that OpenAI's API takes


def shortfall(reply: Reply, position: int) -> float:
    """How far the returned token is below the reply's own best, in nats. 0 for a tie, or if it has no value."""
    known = reply.logprobs[position]
    own = known.get(reply.tokens[position], math.nan)
    gap = max(known.values(), default=0) - own
    return gap if FLOAT32_STEP < gap < math.inf else 0.0


def not_first_choices(reply: Reply) -> list[int]:
    return [position for position in reply.generated if shortfall(reply, position)]


def _chance_of_sampling(greedy: list[Known], gap: float) -> float:
    """At the most favourable temperature: that all these take their first choice, and a rerun falls `gap` short."""
    all_first = np.ones(len(_TEMPERATURES))
    falls_short = np.exp(-gap / _TEMPERATURES[:, 0])  # the token that was returned, which the lists may lack
    for known in greedy:
        logprobs = np.array([value for value in known.values() if math.isfinite(value)] or [0.0])
        gaps = logprobs.max() - logprobs
        weights = np.exp(-gaps / _TEMPERATURES)
        probabilities = weights / weights.sum(-1, keepdims=True)
        all_first *= probabilities[:, gaps == 0].sum(-1)
        falls_short += probabilities[:, gaps >= gap].sum(-1)
    return float((all_first * np.minimum(falls_short, 1)).max())


def _described(reply: Reply, position: int, what: str) -> str:
    known = reply.logprobs[position]
    tokens = reply.tokens[position], max(known, key=known.__getitem__)
    returned, best = (reply.names.get(token) or token for token in tokens)
    return (
        f"at position {position} of {what}, the token {returned!r} is returned, though the reply's own logprobs "
        f"put {best!r} ahead of it by {nats(shortfall(reply, position))}."
    )


def wrong_token(reply: Reply, position: int, what: str) -> Finding:
    """For a reply that is known to be greedy."""
    sentence = f"{_described(reply, position, what)} Look for a penalty, a bias or a temperature that the server adds."
    return logic_bug("wrong token", sentence, position=position, gap=shortfall(reply, position)).at(PLACE)


def judge_worse_token(reply: Reply, position: int, witness: Reply, what: str) -> Finding:
    """`witness` answers the same request, and shows whether it was greedy. It may be `reply` itself."""
    others = [at for at in witness.generated if witness is not reply or at != position]
    is_greedy = not any(shortfall(witness, at) for at in others)
    lists = [witness.logprobs[at] for at in others]
    if is_greedy and _chance_of_sampling(lists, shortfall(reply, position)) < UNLIKELY:
        return wrong_token(reply, position, what)
    advice = "That is right only if it was sampled or steered. To have the tokens judged, ask at temperature 0."
    return doubt("sampled", f"The tokens are not all first choices: {_described(reply, position, what)} {advice}")


def judge_returned_ids(reply: Reply, what: str) -> Finding | None:
    """vLLM can return the ids twice: as `token_ids`, and beside their logprobs."""
    returned = reply.answer.token_ids if reply.answer else ()
    if not reply.is_by_id or len(returned) != len(reply.generated):
        return None
    for position, token in zip(reply.generated, returned, strict=True):
        if token != reply.tokens[position]:
            sentence = f"at position {position} of {what}, token {token} is returned with the logprob of "
            return logic_bug("wrong token", f"{sentence}token {reply.tokens[position]}.", position=position).at(PLACE)
    return None
