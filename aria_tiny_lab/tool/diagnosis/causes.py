"""Name a logic bug by fitting a formula to its error. Each function tests one, and the first that fits is the cause.

None of this decides that a fault is a logic bug: it is one because no rounding reproduces it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.tool.diagnosis import rope, thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, rms
from aria_tiny_lab.tool.diagnosis.fault import Fault
from aria_tiny_lab.tool.findings import Finding, Gravity, logic_bug, precision_defect

Hypothesis = Callable[[Fault], Finding | None]


def _times(excess: float) -> str:
    """1 + excess, with enough digits to show the excess."""
    digits = max(2, 1 - math.floor(math.log10(abs(excess) or 1)))
    return f"{1 + excess:z.{digits}f}"


def _span(excess: Tensor) -> str:
    return f"from {_times(excess.min().item())} to {_times(excess.max().item())}"


def _scales(excess: Tensor) -> dict[str, float]:
    return {"smallest": 1 + excess.min().item(), "largest": 1 + excess.max().item()}


def missing_vocabulary(fault: Fault) -> Finding | None:
    missing, width = fault.evidence.missing_columns, fault.evidence.point.reference.shape[-1]
    if not missing:
        return None
    return logic_bug(
        "missing vocabulary", f"{missing} of the vocabulary's {width} logits are missing.", columns=missing
    )


def vocabulary_padding(fault: Fault) -> Finding | None:
    if not fault.evidence.has_live_padding:
        return None
    columns = fault.evidence.extra_columns
    sentence = f"{columns} columns of vocabulary padding are left in the softmax."
    return logic_bug("vocabulary padding", sentence, columns=columns)


def ranks_disagree(fault: Fault) -> Finding | None:
    gap = fault.evidence.rank_gap
    if gap == math.inf:
        return logic_bug("ranks disagree", "ranks disagree: a value is NaN, infinite or missing on only some of them.")
    if gap > t.TOO_LARGE * fault.evidence.floor:
        return logic_bug("ranks disagree", f"ranks disagree, by {gap:.1%}: a partial sum is never reduced.", gap=gap)
    return None


def routing(fault: Fault) -> Finding | None:
    e = fault.evidence
    if e.values_are_wrong and not e.is_choice:
        return None
    changed, tokens = int((e.other_experts | e.wrong).sum()), len(e.wrong)
    if not e.values_are_wrong and e.margins_are_narrow:
        sentence = f"too few bits in a router: {changed} tokens change experts, on margins that bfloat16 can cross."
        return precision_defect("too few bits", sentence, tokens=changed)
    sentence = f"{changed} of {tokens} tokens choose other experts, on margins that rounding cannot cross."
    return logic_bug("other choice", sentence, tokens=changed)


def not_finite(fault: Fault) -> Finding | None:
    e = fault.evidence
    count, largest = int((~e.candidate.isfinite()).sum()), e.exact.abs().max().item()
    if not count:
        return None
    if e.point.is_logits and count == e.candidate.isneginf().sum():
        tokens = e.candidate.isneginf().any(0).nonzero()[:, 0].tolist()
        sentence = f"{len(tokens)} of the vocabulary's tokens are masked with minus infinity, first id {tokens[0]}."
        return logic_bug("masked token", sentence, tokens=len(tokens))
    sentence = f"{count} values are NaN or infinite, though the exact ones reach only {largest:.3g}."
    return logic_bug("NaN", sentence, values=count)


def few_entries(fault: Fault) -> Finding | None:
    e = fault.evidence
    wrong = e.entry_errors > t.WRONG_ENTRY
    wrong[e.other_first_choice, e.exact[e.other_first_choice].argmax(-1)] = True
    wrong[e.other_first_choice, e.candidate[e.other_first_choice].argmax(-1)] = True
    if not wrong.any() or wrong.sum(-1).max() > t.FEW_ENTRIES * wrong.shape[-1]:
        return None
    if rms(vector_norm(fault.error * ~wrong, dim=-1)) > t.FIT_FLOORS * e.floor:
        return None
    token, column = divmod(int(((e.candidate - e.exact).abs() * wrong).argmax()), wrong.shape[-1])
    entries, entry = ("logits", "token id") if e.point.is_logits else ("entries", "channel")
    sentence = (
        f"a few wrong {entries}: {wrong.sum()} in {wrong.any(-1).sum()} of the {len(wrong)} positions. The worst is "
        f"{entry} {column} at sequence {e.request[token]}, position {e.position[token]}, which is "
        f"{e.candidate[token, column]:.4g} and should be {e.exact[token, column]:.4g}."
    )
    if changed := int(e.other_first_choice.sum()):
        sentence += f" The most likely token changes at {changed} of the positions."
    return logic_bug("entries", sentence, entries=int(wrong.sum()), first_choices=changed)


def embedding_as_head(fault: Fault) -> Finding | None:
    if fault.module is None or fault.module is not fault.reference.get_output_embeddings():
        return None
    embedding, given = fault.parameter("weight", fault.reference.get_input_embeddings()), fault.module_input
    if embedding is None or given is None or embedding.shape != (fault.exact.shape[-1], given.shape[-1]):
        return None
    head = fault.parameter("weight")
    if head is not None and torch.equal(head, embedding):  # they are meant to be tied
        return None
    if not fault.is_explained_by(fault.scaled(given @ embedding.T) - fault.exact):
        return None
    return logic_bug("tied head", "the embedding ran in place of the head, as if the two were tied.")


def gain(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact)
    if excess is None:
        return None
    sentence = f"a gain: the value is {_times(excess.item())} times what it should be."
    return logic_bug("gain", sentence, factor=1 + excess.item())


def branch_counted_wrongly(fault: Fault) -> Finding | None:
    for name, branch in fault.branches.items():
        excess = fault.fit(branch)
        if excess is not None:
            sentence = f"{name} counted {_times(excess.item())} times."
            return replace(logic_bug("branch gain", sentence, factor=1 + excess.item()), branch=name)
    return None


def branch_scaled_by_token(fault: Fault) -> Finding | None:
    if len(fault.branches) < 2 or fault.fit(fault.exact, -1) is not None:
        return None
    for name, branch in fault.branches.items():
        excess = fault.fit(branch, -1)
        if excess is not None:
            sentence = f"a per-token scale on {name}, {_span(excess)}."
            return replace(logic_bug("branch scale", sentence, **_scales(excess)), branch=name)
    return None


def added_bias(fault: Fault) -> Finding | None:
    bias = fault.fit(1 / fault.evidence.size[:, None], 0)
    if bias is None or len(fault.exact) < t.FEW_TOKENS:
        return None
    sentence = f"an added bias: the same vector, of rms {rms(bias):.3g}, on every token."
    own = fault.parameter("bias")
    if own is not None and own.shape == bias.shape[1:] and fault.is_explained_by(fault.scaled(-own[None])):
        sentence = f"an added bias that cancels {fault.evidence.point.place}.bias: in other words, a dropped bias."
        return logic_bug("dropped bias", sentence)
    return logic_bug("bias", sentence, rms=rms(bias))


def gain_in_some_tokens(fault: Fault) -> Finding | None:
    e = fault.evidence
    if e.stretch is None:
        return None
    affected = e.gains / e.gains[e.stretch].mean() > 1 / 2
    if affected.all() or not affected.any():
        return None
    part, rest = replace(fault, evidence=e.among(affected)), e.among(~affected)
    excess = part.fit(part.exact)
    if excess is None or rest.status == FAULT:
        return None
    first = f"sequence {e.request[affected][0]}, position {e.position[affected][0]}"
    sentence = f"a gain of {_times(excess.item())} in {affected.sum()} of the {len(affected)} tokens, from {first}."
    return logic_bug("gain", sentence, factor=1 + excess.item(), tokens=int(affected.sum()))


def token_shift(fault: Fault) -> Finding | None:
    shift = fault.error.mean(-1, keepdim=True)
    if fault.exact.shape[-1] < t.FEW_TOKENS or not fault.is_explained_by(shift):
        return None
    low, high = (value.item() for value in (shift[:, 0] * fault.evidence.size).aminmax())
    sentence = f"all values of a token move equally, by {low:+.3g} to {high:+.3g}."
    return logic_bug("token shift", sentence, smallest=low, largest=high)


def _follows_the_input_size(fault: Fault, excess: Tensor) -> bool:
    e = fault.evidence
    if e.point.norm_input is None or len(excess) < t.TOKENS_FOR_A_TREND:
        return False
    sizes = vector_norm(e.pick(e.point.norm_input), dim=-1)
    ranks = torch.stack([sizes, excess]).argsort().argsort().float()
    return bool(torch.corrcoef(ranks)[0, 1].abs() > t.NEARLY_ALL)


def token_scale(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact, -1)
    if excess is None or fault.exact.shape[-1] == 1:
        return None
    if _follows_the_input_size(fault, excess[:, 0]):
        sentence = f"a per-token scale, {_span(excess)}, that follows the input's size as a different eps would."
        return logic_bug("eps", sentence, **_scales(excess))
    return logic_bug("token scale", f"a per-token scale, {_span(excess)}.", **_scales(excess))


def channel_scale(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact, 0)
    if excess is None or len(fault.exact) < t.FEW_TOKENS:
        return None
    return logic_bug("channel scale", f"a per-channel scale, {_span(excess)}.", **_scales(excess))


def shard_scale(fault: Fault) -> Finding | None:
    width = fault.exact.shape[-1]
    for shards in range(2, t.MAX_SHARDS + 1):
        if width % shards or width < t.FEW_TOKENS * shards:
            continue
        exact, error = fault.exact.unflatten(-1, (shards, -1)), fault.error.unflatten(-1, (shards, -1))
        excess = vecdot(error, exact) / vecdot(exact, exact).clamp_min(1e-30)
        if fault.is_explained_by((excess[..., None] * exact).flatten(1)):
            sentence = f"one scale for each token and each of {shards} shards, {_span(excess)}."
            return logic_bug("shard scale", sentence, shards=shards, **_scales(excess))
    return None


def kv_heads_tiled(fault: Fault) -> Finding | None:
    output = fault.attention.with_tiled_kv_heads() if fault.attention else None
    if output is None or not fault.explains_attention(output):
        return None
    return logic_bug("KV repeat", "a wrong GQA repeat: KV heads are tiled (0, 1, 0, 1) and not grouped (0, 0, 1, 1).")


def softmax_scale(fault: Fault) -> Finding | None:
    if fault.attention is None:
        return None
    factor = fault.attention.best_scale(fault.attention_misfit)
    if not fault.explains_attention(fault.attention.with_scale(factor)):
        return None
    sentence = f"a wrong softmax scale: attention's scores are {_times(factor - 1)} times what they should be."
    return logic_bug("softmax scale", sentence, factor=factor)


def symptom(fault: Fault) -> Finding | None:
    """Which positions are wrong, when no formula says how."""
    e = fault.evidence
    if e.wrong.all() or not e.wrong.any():
        return None
    first = int(e.depth[e.wrong].min())
    if first and e.wrong[e.depth >= first].float().mean() > t.MOST:
        right = "position 0 is" if first == 1 else f"positions 0 to {first - 1} are"
        return logic_bug("position", f"dependence on position: {right} right, and later ones are wrong.", first=first)
    if (e.position > e.depth)[e.wrong].all():
        return logic_bug("padding", "only sequences with padding are wrong: look at the mask and the positions.")
    last_is_right = not e.wrong[e.position == e.position.max()].any()
    if last_is_right and e.wrong.float().mean() > t.NEARLY_ALL:
        sentence = "dependence on position: only the last is right, as when tokens can see later ones."
        return logic_bug("not causal", sentence)
    return None


def _first(hypotheses: Iterable[Hypothesis], fault: Fault) -> Finding | None:
    return next(filter(None, (test(fault) for test in hypotheses)), None)


def plain_to_see(fault: Fault) -> Finding | None:
    """Faults that are not in the size of any value."""
    return _first([missing_vocabulary, vocabulary_padding, ranks_disagree, routing], fault)


_FORMULAS = (
    not_finite,
    rope.in_cosines,
    embedding_as_head,
    few_entries,
    gain,
    branch_counted_wrongly,
    branch_scaled_by_token,
    added_bias,
    gain_in_some_tokens,
    token_shift,
    token_scale,
    channel_scale,
    shard_scale,
    kv_heads_tiled,
    softmax_scale,
    rope.in_attention,
)


def formula(fault: Fault) -> Finding | None:
    return _first(_FORMULAS, fault)


def in_decoding(fault: Fault, found: Finding | None) -> Finding | None:
    """That only decoding is wrong says more than most formulas do. `found` is the cause so far."""
    e, decoded = fault.evidence, fault.decoded
    if not decoded.any() or not fault.prefill_is_right:
        return None
    if found and (found.gravity == Gravity.LOST_BITS or found.kind in ("NaN", "masked token", "entries")):
        return None
    late = replace(fault, evidence=e.among(decoded))
    excess = late.fit(late.exact)
    sentence = "dependence on position: the prefill is right, and decoding from the cache is wrong"
    if excess is not None:
        return logic_bug("decoding", f"{sentence}, by a gain of {_times(excess.item())}.", factor=1 + excess.item())
    return logic_bug("decoding", f"{sentence}.") if e.wrong[decoded].float().mean() >= t.MOST else None


def other_weights(fault: Fault, fitted: Finding | None) -> Finding | None:
    """How the faulty module's weights differ from the reference's, if they do, after what its error looks like."""
    own = [sample for sample in fault.weights if sample.name.rpartition(".")[0] == fault.evidence.point.place]
    weights = next((sample.cause() for sample in own if not sample.gap <= t.WEIGHTS_DIFFER), None)
    if fitted and weights and weights.gravity == Gravity.WRONG_RESULT:
        return replace(fitted, sentence=f"{fitted.sentence} It has {weights.sentence}")
    return weights


def cause_inside(fault: Fault) -> Finding | None:
    """For a site inside an engine's block, whose own output may show plainly what the block's does not."""
    cause = _first([gain, added_bias, *fault.more_causes, channel_scale], fault)
    if cause is None or cause.kind == "dropped bias":
        return cause
    return replace(cause, sentence=f"in {fault.evidence.point.place.rpartition('.')[2]}, {cause.sentence}")
