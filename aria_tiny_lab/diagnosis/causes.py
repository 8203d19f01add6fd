"""Name a fault by fitting its error. Each function tests one hypothesis, and the first that fits is the cause."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.diagnosis import sums
from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import FAULT, rms
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.findings import Finding, Gravity, logic_bug, precision_defect
from aria_tiny_lab.diagnosis.misread import misread_matrix
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.kernels.casts import mantissa_bits
from aria_tiny_lab.quantisation.grid import PER_ROW, PER_TENSOR, Grid

_FLOAT16_MAX = torch.finfo(torch.float16).max
INPUT_GRIDS = [Grid(kind, 8, block) for kind in ("int", "e4m3") for block in (PER_ROW, (1, 128), PER_TENSOR)]
Hypothesis = Callable[[Fault], Finding | None]
_HYPOTHESES: list[Hypothesis] = []


def hypothesis(test: Hypothesis) -> Hypothesis:
    """They are tried in the order of this file, so the most telling come first."""
    _HYPOTHESES.append(test)
    return test


def _from_weights(fault: Fault) -> Finding | None:
    for sample in fault.weights:
        if sample.name.rpartition(".")[0] == fault.evidence.point.place and not sample.gap <= t.WEIGHTS_DIFFER:
            return sample.cause()
    return None


def cause_inside(fault: Fault) -> Finding | None:
    """For a site inside an engine's block, whose own output may show plainly what the block's does not."""
    cause = gain(fault) or added_bias(fault) or misread_matrix(fault) or channel_scale(fault)
    if cause is None or cause.kind == "dropped bias":
        return cause
    return replace(cause, sentence=f"in {fault.evidence.point.place.rpartition('.')[2]}, {cause.sentence}")


def cause_of(fault: Fault) -> Finding | None:
    """What the error looks like, and after that how the module's weights differ, if they do."""
    fitted, weights = next(filter(None, (test(fault) for test in _HYPOTHESES)), None), _from_weights(fault)
    if fitted and weights and fitted.kind != weights.kind and Gravity.WRONG_RESULT == fitted.gravity == weights.gravity:
        return replace(fitted, sentence=f"{fitted.sentence} It has {weights.sentence}")
    return weights or fitted


def _times(excess: float) -> str:
    """1 + excess, with enough digits to show the excess."""
    digits = max(2, 1 - math.floor(math.log10(abs(excess) or 1)))
    return f"{1 + excess:z.{digits}f}"


def _span(excess: Tensor) -> str:
    return f"from {_times(excess.min().item())} to {_times(excess.max().item())}"


def _is_same_error(predicted: Tensor, found: Tensor) -> bool:
    """In direction, and roughly in size."""
    correlation = torch.cosine_similarity(predicted.flatten(), found.flatten(), 0, 1e-30)
    return bool(correlation > t.SAME_SUM and 1 / 2 < found.norm() / predicted.norm() < 2)


def _scales(excess: Tensor) -> dict[str, float]:
    return {"smallest": 1 + excess.min().item(), "largest": 1 + excess.max().item()}


@hypothesis
def missing_vocabulary(fault: Fault) -> Finding | None:
    missing, width = fault.evidence.missing_columns, fault.evidence.point.reference.shape[-1]
    if not missing:
        return None
    return logic_bug(
        "missing vocabulary", f"{missing} of the vocabulary's {width} logits are missing.", columns=missing
    )


@hypothesis
def vocabulary_padding(fault: Fault) -> Finding | None:
    if not fault.evidence.has_live_padding:
        return None
    columns = fault.evidence.extra_columns
    sentence = f"{columns} columns of vocabulary padding are left in the softmax."
    return logic_bug("vocabulary padding", sentence, columns=columns)


@hypothesis
def not_finite(fault: Fault) -> Finding | None:
    e = fault.evidence
    count, largest = int((~e.candidate.isfinite()).sum()), e.exact.abs().max().item()
    if not count:
        return None
    if e.candidate.isinf().any() or e.candidate.dtype == torch.float16 or not e.baseline.isfinite().all():
        sentence = f"overflow: {count} values are infinite or NaN, where the exact ones reach {largest:.3g}."
        return precision_defect("overflow", sentence, values=count, largest=largest)
    return logic_bug("NaN", f"{count} values are NaN, though the exact ones reach only {largest:.3g}.", values=count)


@hypothesis
def clamped(fault: Fault) -> Finding | None:
    largest = fault.evidence.exact.abs().max().item()
    if not largest > _FLOAT16_MAX >= fault.evidence.candidate.abs().max() > t.CLAMPED * _FLOAT16_MAX:
        return None
    sentence = f"overflow: values that reach {largest:.3g} are clamped to float16's range."
    return precision_defect("overflow", sentence, largest=largest)


@hypothesis
def squares_overflow(fault: Fault) -> Finding | None:
    e = fault.evidence
    if e.point.norm_input is None or not e.wrong.any() or e.candidate[e.wrong].any():
        return None
    if not (e.pick(e.point.norm_input)[e.wrong].square().sum(-1) > _FLOAT16_MAX).all():
        return None
    count = int(e.wrong.sum())
    sentence = f"overflow: {count} tokens are zeroed, as their squares exceed float16's range."
    return precision_defect("overflow", sentence, tokens=count)


@hypothesis
def ranks_disagree(fault: Fault) -> Finding | None:
    gap = fault.evidence.rank_gap
    if gap == math.inf:
        return logic_bug("ranks disagree", "ranks disagree: a value is NaN, infinite or missing on only some of them.")
    if gap > t.TOO_LARGE * fault.evidence.floor:
        return logic_bug("ranks disagree", f"ranks disagree, by {gap:.1%}: a partial sum is never reduced.", gap=gap)
    return None


@hypothesis
def routing(fault: Fault) -> Finding | None:
    e = fault.evidence
    changed, tokens = int(e.wrong.sum()), len(e.wrong)
    if 0 < changed < tokens / 2 and (e.margins[e.wrong] < t.SMALL_MARGIN).all():
        sentence = f"too few bits in a router: {changed} tokens change experts, all of them on small margins."
        return precision_defect("too few bits", sentence, tokens=changed)
    if e.is_choice:
        sentence = f"{changed} of {tokens} tokens choose differently, on margins that rounding cannot cross."
        return logic_bug("other choice", sentence, tokens=changed)
    return None


@hypothesis
def truncation(fault: Fault) -> Finding | None:
    e = fault.evidence
    bits = mantissa_bits(e.candidate)
    if not (e.truncates(2.0**-bits) or e.truncates(e.eps)):
        return None
    sentence = f"truncation: the cast to {bits + 1} significant bits errs toward zero, a bias of {e.gain:+.2%}."
    return precision_defect("truncation", sentence, bits=bits + 1, bias=e.gain)


@hypothesis
def coarse_values(fault: Fault) -> Finding | None:
    e = fault.evidence
    bits, full = mantissa_bits(e.candidate), mantissa_bits(e.baseline)
    if bits >= full or e.error >= min(t.FEW_BITS_ERROR * 2.0**-bits, t.MAX_PRECISION_ERROR):
        return None
    sentence = f"too few bits: values keep {bits + 1} significant bits, where the reference keeps {full + 1}."
    return precision_defect("too few bits", sentence, bits=bits + 1)


@hypothesis
def coarse_product(fault: Fault) -> Finding | None:
    weight, given, e = fault.parameter("weight"), fault.module_input, fault.evidence
    if weight is None or given is None or weight.shape != (e.exact.shape[-1], given.shape[-1]):
        return None
    terms = given[: sums.TOKENS, None] * weight[: sums.OUTPUTS]
    error = (e.candidate - e.exact)[: sums.TOKENS, : sums.OUTPUTS]
    for dtype, total in sums.coarse_sums(terms):
        if _is_same_error(total - terms.sum(-1), error):
            return precision_defect("coarse sum", f"too few bits: the error is that of a running total in {dtype}.")
    return None


@hypothesis
def rounded_input(fault: Fault) -> Finding | None:
    weight, given = fault.parameter("weight"), fault.module_input
    if weight is None or given is None or weight.shape != (fault.exact.shape[-1], given.shape[-1]):
        return None
    for index, grid in enumerate(INPUT_GRIDS):
        predicted = (grid.quantise(given).values() - given) @ weight.T
        if _is_same_error(fault.scaled(predicted), fault.error):
            sentence = f"too few bits: its input is rounded to {str(grid).replace('channel', 'token')}."
            return precision_defect("rounded input", sentence, bits=grid.bits, grid=index)
    return None


@hypothesis
def coarse_statistic(fault: Fault) -> Finding | None:
    """A running total of squares loses its later terms, so the norm scales every token up."""
    excess = fault.fit(fault.exact, -1)
    if excess is None or fault.module_input is None or not fault.evidence.point.is_norm:
        return None
    squares = fault.module_input[: sums.TOKENS].square()
    for dtype, total in sums.coarse_sums(squares):
        predicted, found = (squares.sum(-1) / total).sqrt() - 1, excess[: sums.TOKENS, 0]
        if _is_same_error(predicted, found) and _is_same_error(predicted - predicted.mean(), found - found.mean()):
            sentence = f"too few bits in the norm's statistic: it is summed in {dtype}, a scale {_span(excess)}."
            return precision_defect("coarse sum", sentence, **_scales(excess))
    return None


@hypothesis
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


@hypothesis
def only_in_decoding(fault: Fault) -> Finding | None:
    e, decoded = fault.evidence, fault.decoded
    if not decoded.any() or not fault.prefill_is_right:
        return None
    late = replace(fault, evidence=e.among(decoded))
    excess = late.fit(late.exact)
    if excess is None and e.wrong[decoded].float().mean() < t.MOST_DECODED_TOKENS:
        return None
    sentence = "dependence on position: the prefill is right, and decoding from the cache is wrong"
    if excess is not None:
        return logic_bug("decoding", f"{sentence}, by a gain of {_times(excess.item())}.", factor=1 + excess.item())
    return narrower_inside(fault) or logic_bug("decoding", f"{sentence}.")


@hypothesis
def gain(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact)
    if excess is None:
        return None
    sentence = f"a gain: the value is {_times(excess.item())} times what it should be."
    return logic_bug("gain", sentence, factor=1 + excess.item())


@hypothesis
def branch_counted_wrongly(fault: Fault) -> Finding | None:
    for name, branch in fault.branches.items():
        excess = fault.fit(branch)
        if excess is not None:
            sentence = f"{name} counted {_times(excess.item())} times."
            return replace(logic_bug("branch gain", sentence, factor=1 + excess.item()), branch=name)
    return None


@hypothesis
def branch_scaled_by_token(fault: Fault) -> Finding | None:
    if len(fault.branches) < 2 or fault.fit(fault.exact, -1) is not None:
        return None
    for name, branch in fault.branches.items():
        excess = fault.fit(branch, -1)
        if excess is not None:
            sentence = f"a per-token scale on {name}, {_span(excess)}."
            return replace(logic_bug("branch scale", sentence, **_scales(excess)), branch=name)
    return None


@hypothesis
def added_bias(fault: Fault) -> Finding | None:
    bias = fault.fit(1 / fault.evidence.size[:, None], 0)
    if bias is None or len(fault.exact) < t.TOKENS_FOR_A_FIT:
        return None
    sentence = f"an added bias: the same vector, of rms {rms(bias):.3g}, on every token."
    own = fault.parameter("bias")
    if own is not None and own.shape == bias.shape[1:] and fault.is_explained_by(fault.scaled(-own[None])):
        sentence = f"an added bias that cancels {fault.evidence.point.place}.bias: in other words, a dropped bias."
        return logic_bug("dropped bias", sentence)
    return logic_bug("bias", sentence, rms=rms(bias))


@hypothesis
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


@hypothesis
def token_shift(fault: Fault) -> Finding | None:
    shift = fault.error.mean(-1, keepdim=True)
    if fault.exact.shape[-1] < t.CHANNELS_FOR_A_FIT or not fault.is_explained_by(shift):
        return None
    low, high = (value.item() for value in (shift[:, 0] * fault.evidence.size).aminmax())
    sentence = f"all values of a token move equally, by {low:+.3g} to {high:+.3g}."
    return logic_bug("token shift", sentence, smallest=low, largest=high)


def _norm_statistic(fault: Fault, excess: Tensor) -> Finding | None:
    """A wrong formula scales tokens by a smooth function of their size. Rounding does so erratically."""
    e = fault.evidence
    if e.point.norm_input is None or len(excess) < t.TOKENS_FOR_A_TREND:
        return None
    sizes = vector_norm(e.pick(e.point.norm_input), dim=-1)
    ranks = torch.stack([sizes, excess]).argsort().argsort().float()
    steps = excess[sizes.argsort()].diff()
    if torch.corrcoef(ranks)[0, 1].abs() > t.FOLLOWS_SIZE and rms(steps) < t.SMOOTH * excess.std():
        sentence = f"a per-token scale, {_span(excess)}, that follows the input's size as a different eps would."
        return logic_bug("eps", sentence, **_scales(excess))
    is_erratic = steps.abs().median() > t.ERRATIC * e.floor / e.exact.shape[-1] ** 0.5
    if is_erratic and excess.abs().max() < t.MAX_PRECISION_ERROR and e.wrong.float().mean() > t.ERRATIC_TOKENS:
        sentence = f"too few bits in the norm's statistic: an erratic per-token scale, {_span(excess)}."
        return precision_defect("too few bits", sentence, **_scales(excess))
    return None


@hypothesis
def token_scale(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact, -1)
    if excess is None or fault.exact.shape[-1] == 1:
        return None
    plain = logic_bug("token scale", f"a per-token scale, {_span(excess)}.", **_scales(excess))
    return _norm_statistic(fault, excess[:, 0]) or plain


@hypothesis
def channel_scale(fault: Fault) -> Finding | None:
    excess = fault.fit(fault.exact, 0)
    if excess is None or len(fault.exact) < t.TOKENS_FOR_A_FIT:
        return None
    return logic_bug("channel scale", f"a per-channel scale, {_span(excess)}.", **_scales(excess))


@hypothesis
def shard_scale(fault: Fault) -> Finding | None:
    width = fault.exact.shape[-1]
    for shards in range(2, t.MAX_SHARDS + 1):
        if width % shards or width < t.CHANNELS_FOR_A_FIT * shards:
            continue
        exact, error = fault.exact.unflatten(-1, (shards, -1)), fault.error.unflatten(-1, (shards, -1))
        excess = vecdot(error, exact) / vecdot(exact, exact).clamp_min(1e-30)
        if fault.is_explained_by((excess[..., None] * exact).flatten(1)):
            sentence = f"one scale for each token and each of {shards} shards, {_span(excess)}."
            return logic_bug("shard scale", sentence, shards=shards, **_scales(excess))
    return None


@hypothesis
def narrower_inside(fault: Fault) -> Finding | None:
    """Rounding is repeatable: if the candidate rounds inside as a narrower dtype does, the two errors correlate."""
    e, (least, most) = fault.evidence, t.NARROWER_ERROR
    for dtype in (torch.bfloat16, torch.float16):
        eps = torch.finfo(dtype).eps
        if eps <= e.eps or not least * eps < e.error < most * eps:
            continue
        its_error = fault.scaled(fault.run_in(dtype) - e.exact).nan_to_num(0, 0, 0)
        correlation = torch.cosine_similarity(its_error.flatten(), fault.error.flatten(), 0, 1e-30).item()
        if correlation > max(t.CORRELATES, t.CORRELATION_SIGMAS / its_error.numel() ** 0.5):
            sentence = f"too few bits: the error correlates {correlation:.2f} with that of a {dtype_name(dtype)} run."
            return precision_defect("too few bits", sentence, correlation=correlation)
    return None


@hypothesis
def evenly_spaced_levels(fault: Fault) -> Finding | None:
    e, (least, most) = fault.evidence, t.UNIFORM_PEAK
    if e.exact.shape[-1] < t.NARROW or e.error >= t.MAX_PRECISION_ERROR or abs(e.gain) >= t.UNIFORM_MAX_GAIN * e.error:
        return None
    peaks = fault.error.abs().amax(-1) / fault.error.square().mean(-1).sqrt()
    if not least < peaks.median() < most:
        return None
    sentence = "too few bits: the error is uniform, as from rounding to evenly spaced levels."
    return precision_defect("too few bits", sentence)


def _attention_misfit(fault: Fault, output: Tensor) -> float:
    """How far the candidate's attention is from that output."""
    assert fault.attention
    expected, candidate = fault.evidence.pick(output), fault.evidence.pick(fault.attention.candidate)
    return rms(vector_norm(candidate - expected, dim=-1) / vector_norm(expected, dim=-1).clamp_min(1e-15))


def _explains_attention(fault: Fault, output: Tensor) -> bool:
    assert fault.attention
    error = _attention_misfit(fault, fault.attention.with_scale(1))
    allowed = min(max(t.FIT_FLOORS * fault.evidence.floor, t.SCALE_FIT_SHARE * error), error / 2)
    return _attention_misfit(fault, output) < allowed


@hypothesis
def kv_heads_tiled(fault: Fault) -> Finding | None:
    output = fault.attention.with_tiled_kv_heads() if fault.attention else None
    if output is None or not _explains_attention(fault, output):
        return None
    return logic_bug("KV repeat", "a wrong GQA repeat: KV heads are tiled (0, 1, 0, 1) and not grouped (0, 0, 1, 1).")


@hypothesis
def softmax_scale(fault: Fault) -> Finding | None:
    if fault.attention is None:
        return None
    factor = fault.attention.best_scale(partial(_attention_misfit, fault))
    if not _explains_attention(fault, fault.attention.with_scale(factor)):
        return None
    sentence = f"a wrong softmax scale: attention's scores are {_times(factor - 1)} times what they should be."
    return logic_bug("softmax scale", sentence, factor=factor)


@hypothesis
def position(fault: Fault) -> Finding | None:
    e = fault.evidence
    if e.wrong.all() or not e.wrong.any():
        return None
    first = int(e.depth[e.wrong].min())
    if first and e.wrong[e.depth >= first].float().mean() > t.MOST_LATER_TOKENS:
        right = "position 0 is" if first == 1 else f"positions 0 to {first - 1} are"
        return logic_bug("position", f"dependence on position: {right} right, and later ones are wrong.", first=first)
    if (e.position > e.depth)[e.wrong].all():
        return logic_bug("padding", "only sequences with padding are wrong: look at the mask and the positions.")
    last_is_right = not e.wrong[e.position == e.position.max()].any()
    if last_is_right and e.wrong.float().mean() > t.NEARLY_ALL_TOKENS:
        sentence = "dependence on position: only the last is right, as when tokens can see later ones."
        return logic_bug("not causal", sentence)
    return None
