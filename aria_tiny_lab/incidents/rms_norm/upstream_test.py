"""vLLM's test of a model against transformers, re-enacted in transformers alone with one thing changed at a time.

The reference decodes greedily. A candidate is teacher-forced on those tokens, which is what it would have decoded
itself up to its first different token. vLLM's top-5 rule, written here from its description, looks no further.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model, resolve
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.parts import Target
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.incidents.rms_norm.kernels import get_kernel
from aria_tiny_lab.incidents.rms_norm.wiring import swapped_norms

TOP = 5

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 8, 12, 32  # one run of the test
_Z = NormalDist().inv_cdf(0.975)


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


@dataclass(frozen=True)
class Candidate:
    plain: str = "native"
    fused: str = "native"
    attention: str = "sdpa"  # the reference's; "eager" stands for another engine's attention kernel
    held: bool = False  # is every token sent to the experts that the reference chose?
    fault: Callable[[Target], Any] | None = None  # injected into the first layer


@dataclass
class Outcome:
    logits: Tensor  # [prompts, new tokens, vocabulary]
    experts: Tensor  # [routers, prompts, all tokens, top k], sorted


def _watch_routers(model: Model, batch: int, stack: ExitStack, held: Tensor | None = None) -> list[list[Tensor]]:
    routers = [layer.mlp.gate for layer in model.get_decoder().layers if hasattr(layer.mlp, "gate")]
    seen: list[list[Tensor]] = [[] for _ in routers]

    def hook(router: Any, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        (scores, weights, chosen), index = output, routers.index(router)
        seen[index].append(chosen.sort().values.unflatten(0, (batch, -1)))
        if held is not None:  # only the choice is imposed: its weights are still this run's own
            chosen = held[index].flatten(0, 1)
            logits = F.linear(args[0].flatten(0, -2), router.weight)  # in some releases `scores` are probabilities
            weights = logits.float().gather(1, chosen).softmax(-1).to(weights.dtype)
        return scores, weights, chosen

    for router in routers:
        stack.enter_context(router.register_forward_hook(hook))
    return seen


def _outcome(logits: Tensor, seen: list[list[Tensor]]) -> Outcome:
    none = logits.new_zeros(1, *logits.shape[:2], 1)
    return Outcome(logits, torch.stack([torch.cat(steps, 1) for steps in seen]) if seen else none)


def _sharing_weights(model: Model) -> Model:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if twin.device.type == "cpu":
        twin.config._experts_implementation = "eager"  # the one that Float32Products reaches
    return twin


@torch.no_grad()
def decode_greedily(model: Model, prompts: Tensor, products: Float32Products | None = None) -> tuple[Tensor, Outcome]:
    """The reference's run: every token that it read, and its outcome."""
    model, ids = _sharing_weights(model), prompts.to(model.device)
    with ExitStack() as stack, products or Float32Products():
        seen = _watch_routers(model, len(ids), stack)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        made = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, eos_token_id=[], **options)
    return made.sequences[:, :-1], _outcome(torch.stack(made.logits, 1).to(model.dtype), seen)


@torch.no_grad()
def enact(model: Model, prompts: Tensor, candidates: dict[str, Candidate]) -> Iterator[tuple[str, Outcome, Outcome]]:
    """Each candidate's name, the reference's outcome and its own."""
    ids, reference = decode_greedily(model, prompts, products := Float32Products())
    for name, candidate in candidates.items():
        changed = _sharing_weights(model)
        changed.set_attn_implementation(candidate.attention)
        if candidate.fault:
            candidate.fault(Target(changed, 0))
        with ExitStack() as stack, products:
            stack.enter_context(swapped_norms(changed, get_kernel(candidate.plain), get_kernel(candidate.fused)))
            seen = _watch_routers(changed, len(prompts), stack, reference.experts if candidate.held else None)
            logits = changed(ids, use_cache=False, logits_to_keep=NEW_TOKENS).logits
        yield name, reference, _outcome(logits, seen)


def trained_control() -> tuple[Model, Tensor]:
    """SmolLM2 in bfloat16, and the prompts for one run of the test."""
    checkpoint = resolve(DONOR)
    prompts = [ids[:PROMPT_TOKENS] for ids in checkpoint.tokenizer(PASSAGES)["input_ids"]]
    return checkpoint.load(torch.bfloat16), torch.tensor(prompts)


def failing_prompts(reference: Tensor, candidate: Tensor) -> list[bool]:
    """The rule reads only each prompt's first differing token, so no other position's logprobs are worked out."""
    differs = reference.argmax(-1) != candidate.argmax(-1)
    first = torch.arange(len(differs), device=differs.device)[:, None], differs.int().argmax(1, keepdim=True)
    pairs = zip(greedy_replies(reference[first]), greedy_replies(candidate[first]), strict=True)
    return [not passes_top5(a, b) for a, b in pairs]


def token_table(reference: Outcome, candidate: Outcome) -> pd.DataFrame:
    """A row for each new token. `breaks`: the rule would fail here, if this were its prompt's first difference."""
    a, b = reference.logits.float(), candidate.logits.float()
    flips = a.argmax(-1) != b.argmax(-1)
    breaks = torch.zeros_like(flips)
    if flips.any():
        breaks[flips] = breaks.new_tensor(failing_prompts(a[flips][:, None], b[flips][:, None]))
    prompt_fails = breaks.gather(1, flips.int().argmax(1, keepdim=True))  # at each prompt's first flip
    prompt = torch.arange(len(a))[:, None].expand(a.shape[:2])
    columns = {
        "run": prompt // PROMPTS,
        "prompt": prompt,
        "router_flip": (reference.experts != candidate.experts).any(-1).any(0)[:, -NEW_TOKENS:],
        "argmax_flip": flips,
        "breaks": breaks,
        "logit_error": (a - b).norm(dim=-1) / math.sqrt(a.shape[-1]),
        "prompt_fails": prompt_fails.expand_as(flips),
    }
    return pd.DataFrame({name: column.flatten().cpu().numpy() for name, column in columns.items()})


def rate(events: pd.Series) -> str:
    """A count, with its share and that share's 95% Wilson interval."""
    if events.empty:
        return "none occurred"
    hits, total = int(events.sum()), len(events)
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    half_width = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = max(0.0, centre - half_width), centre + half_width
    digits = 0 if total < 500 else 1
    return f"{hits}/{total} = {hits / total:.{digits}%} ({100 * low:.{digits}f}–{100 * high:.{digits}f})"
