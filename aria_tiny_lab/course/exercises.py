"""The exercises' inputs, answers and usual mistakes, under the name of the function that the reader writes.

Each exercise's text, hint and worked solution are in its chapter.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.core.casts import Rounding, to_bfloat16
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.course.checker import Exercise, Feedback
from aria_tiny_lab.incidents.rms_norm.cast import Mend, cast_after
from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import NATIVE, TRANSFORMERS

_WEIGHT, _OTHER_WEIGHT = torch.randn(2, 6, 40, generator=torch.Generator().manual_seed(1))
_TEXT = list(range(100, 160))

_draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
_A, _B, _C = _draw(3, 9, 24)
_TIES = 1 + (torch.arange(64) + 0.5) / 128  # each lies halfway between two bfloat16s
_SHARDS = ((0, 2), (1, 2), (2, 3))
_LOGS = (
    (["0.attn.o_proj", "0.mlp.shared.down_proj", "0.mlp", "1.attn.o_proj", "1.mlp"],),
    (["0.attn.o_proj", "0.mlp", "0.mlp_extra.down_proj"],),
)
_RUNS = (
    ([1, 2], [{1, 7}, {2, 8}], [1, 8], [{1, 7}, {8, 2}]),
    ([1, 2, 3], [{1, 7}, {2, 8}, {3, 9}], [1, 2, 3], [{1, 7}, {2, 8}, {3, 9}]),
    ([1, 2, 3], [{1, 7}, {2, 8}, {3, 9}], [1, 8, 5], [{1, 7}, {8, 2}, {5, 6}]),
    ([1, 2], [{1, 7}, {2, 8}], [1, 8], [{1, 7}, {8, 4}]),
    ([1, 2], [{1, 7}, {2, 4}], [1, 8], [{1, 7}, {8, 2}]),
)


def _one_bos(ids: list[int], bos: int) -> list[int]:
    return _one_bos(ids[1:], bos) if ids[:1] == [bos] else [bos, *ids]


def _shares(wanted: list[int], budget: int) -> list[int]:
    return [min(count, max(budget - sum(wanted[:before]), 0)) for before, count in enumerate(wanted)]


def _shared(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _on_grid(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight / scales).round() * scales


def _row_peaks(weight: Tensor) -> Tensor:
    return weight.abs().amax(1, keepdim=True)


def _merged(a: float, b: float, weight_a: float, weight_b: float) -> float:
    return (a * weight_a + b * weight_b) / (weight_a + weight_b)


def _changes(verdicts: list[str | None]) -> int:
    return sum(before != after for before, after in zip(verdicts, verdicts[1:], strict=False))


def _first_over(errors: dict[int, float], limit: float) -> int:
    return min((position for position, error in errors.items() if not error <= limit), default=-1)


def _adding(constant: str) -> Mend:
    return lambda value, spare: f"v_add_u32 {value}, {constant}, {value}"


def _round_first(value: str, spare: str) -> str:
    return f"""v_bfe_u32 {spare}, {value}, 16, 1
               v_add_u32 {value}, {spare}, {value}
               v_add_u32 {value}, 0x7fff, {value}"""


def _surprise(logprobs: Tensor, ids: Tensor) -> Tensor:
    return -logprobs.gather(1, ids[:, None])


def _picked(logprobs: Tensor, ids: Tensor) -> Tensor:
    return logprobs.gather(1, ids[:, None])[:, 0]


def _along(error: Tensor, direction: Tensor) -> float:
    return ((error * direction).sum() / direction.square().sum()).item()


def _gaps(logits: Tensor) -> Tensor:
    return -logits.topk(2).values.diff()[:, 0]


def _rms(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().mean(-1).sqrt()


def _verdicts(a: list[int], a_top: list[set[int]], b: list[int], b_top: list[set[int]]) -> list[tuple[bool, bool]]:
    """At each differing token, whether each side's token is in the other's list."""
    return [(x in y_top, y in x_top) for x, x_top, y, y_top in zip(a, a_top, b, b_top, strict=True) if x != y]


def _common(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), len(a))


EXERCISES = {
    "partial_sum": Exercise(
        [(_A, _B, *shard) for shard in _SHARDS],
        lambda x, w, rank, tp: x.chunk(tp, 1)[rank] @ w.chunk(tp, 1)[rank].T,
        {
            "That is a column split: some outputs, in full. Cut the inputs instead.": (
                lambda x, w, rank, tp: x @ w.chunk(tp)[rank].T
            ),
            "That is the whole product, which no rank can compute alone.": lambda x, w, rank, tp: x @ w.T,
        },
    ),
    "shard_gate_up": Exercise(
        [(_A.T, *shard) for shard in _SHARDS],
        lambda fused, rank, tp: torch.cat([half.chunk(tp)[rank] for half in fused.chunk(2)]),
        {
            "One contiguous cut gives rank 0 gate rows alone. Cut the gate and the up half separately.": (
                lambda fused, rank, tp: fused.chunk(tp)[rank]
            ),
        },
    ),
    "perplexity": Exercise(
        [(values.log_softmax(-1), torch.arange(9)) for values in (_A, _B)],
        lambda *given: _surprise(*given).mean().exp().item(),
        {
            "That is the mean surprise, in nats. Exponentiate it.": lambda *given: _surprise(*given).mean().item(),
            "Take the mean first, and exponentiate after.": lambda *given: _surprise(*given).exp().mean().item(),
            "A minus sign is missing: perplexity is never below 1.": lambda *g: (-_surprise(*g)).mean().exp().item(),
        },
    ),
    "expert_weights": Exercise(
        [(_A, 2), (_B, 6)],
        lambda logits, k: logits.topk(k).values.softmax(-1),
        {
            "These do not add up to 1: that is renormalize=False. Divide by their sum.": (
                lambda logits, k: logits.softmax(-1).topk(k).values
            ),
        },
    ),
    "read_tp": Exercise(
        [(_A + (tp - 1) * _B + 0.01 * _C, _A, _B) for tp in (2, 4, 8)],
        lambda wrong, right, shared: 1 + _along(wrong - right, shared),
        {
            "That counts the extra copies. The right output holds one already.": lambda w, r, s: _along(w - r, s),
            "Subtract the right output first, so that only the error is fitted.": lambda w, r, s: _along(w, s),
        },
    ),
    "reduced_twice": Exercise(
        _LOGS,
        lambda log: [outer for outer in log if any(inner.startswith(f"{outer}.") for inner in log)],
        {
            "Those are the inner modules. Return the blocks that contain them.": (
                lambda log: [inner for inner in log if any(inner.startswith(f"{outer}.") for outer in log)]
            ),
            "'0.mlp_extra' is not inside '0.mlp'. Match the dot too.": (
                lambda log: [outer for outer in log if any(i != outer and i.startswith(outer) for i in log)]
            ),
        },
    ),
    "block_error": Exercise(
        [(_A, _B / 3, tp) for tp in (1, 2, 4)],
        lambda routed, shared, tp: ((tp - 1) * shared.norm() / (routed + shared).norm()).item(),
        {
            "That is not zero at TP=1. One copy of the shared output belongs there.": (
                lambda routed, shared, tp: (tp * shared.norm() / (routed + shared).norm()).item()
            ),
            "Divide by the block's whole right output, shared part included.": (
                lambda routed, shared, tp: ((tp - 1) * shared.norm() / routed.norm()).item()
            ),
        },
    ),
    "rms_norm": Exercise(
        [((scale * _draw(8, 256)).bfloat16(), _draw(256).bfloat16(), 1e-5) for scale in (1, 0.003)],
        NATIVE,
        {
            "You cast before the weight and again after it, as transformers does. Cast once, last.": TRANSFORMERS,
            "eps is missing, which shows on small inputs.": lambda x, weight, eps: NATIVE(x, weight, 0),
            "Every step is rounded to bfloat16. Convert x to float32 first.": (
                lambda x, weight, eps: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight
            ),
        },
    ),
    "spacing": Exercise(
        [(1.0,), (3.0,), (-20.0,), (0.3,)],
        lambda value: math.ldexp(1, math.frexp(value)[1] - 8),
        {
            "That is half the spacing: the largest error of rounding to nearest.": (
                lambda value: math.ldexp(1, math.frexp(value)[1] - 9)
            ),
            "The spacing is constant between powers of two. Round the exponent down.": lambda value: abs(value) / 128,
        },
    ),
    "nearest_even": Exercise(
        [(0x3F800000 + low,) for low in (0x7FFF, 0x8000, 0x8001, 0x18000, 0x7FFFFF)],
        lambda bits: round(bits / 2**16),
        {
            "That drops the lower half, which is truncation.": lambda bits: bits >> 16,
            "Exact ties always go up here. They should go to the even neighbour.": lambda bits: (bits + 0x8000) >> 16,
            "Exact ties always go down here. They should go to the even neighbour.": lambda bits: (bits + 0x7FFF) >> 16,
        },
    ),
    "near_tie_share": Exercise(
        [(_draw(200, 50), limit) for limit in (0.1, 0.5)],
        lambda logits, limit: (_gaps(logits) < limit).float().mean().item(),
        {
            "That is a count. Divide it by the number of rows.": lambda x, limit: float((_gaps(x) < limit).sum()),
            "That is the gap between probabilities. Nats are gaps between logits.": (
                lambda logits, limit: (_gaps(logits.softmax(-1)) < limit).float().mean().item()
            ),
        },
    ),
    "share_toward_zero": Exercise(
        [(to_bfloat16(_A, rounding).float(), _A) for rounding in Rounding]
        + [(_A.bfloat16().float().where(_B > 0, _A), _A)],
        lambda got, exact: (got.abs() < exact.abs())[got != exact].float().mean().item(),
        {
            "That counts errors downward. For a negative value, toward zero is upward.": (
                lambda got, exact: (got < exact)[got != exact].float().mean().item()
            ),
            "Leave out the values that have no error.": lambda got, exact: (
                (got.abs() < exact.abs()).float().mean().item()
            ),
        },
    ),
    "truncate": Exercise(
        [(_A,), (100 * _B,)],
        partial(to_bfloat16, rounding=Rounding.TRUNCATE),
        {
            "torch's own cast rounds to nearest. Clear the lower 16 bits before it.": to_bfloat16,
            "That drops the fraction of the number. Drop the lower 16 bits instead.": lambda x: x.trunc().bfloat16(),
        },
    ),
    "round_first": Exercise(
        [(_A.flatten()[:64],), (_TIES,)],
        _round_first,
        {
            "The cast still truncates. Add to the value first, so that a large lower half carries.": _adding("0"),
            "Exact ties always go down here. Add the last kept bit too.": _adding("0x7fff"),
            "Exact ties always go up here. Add 0x7fff and the last kept bit.": _adding("0x8000"),
        },
        run=lambda mend: partial(cast_after, mend),
    ),
    "passes": Exercise(
        _RUNS,
        lambda *run: all(map(all, _verdicts(*run)[:1])),
        {
            "You go on past the first difference, where the contexts differ.": lambda *r: all(map(all, _verdicts(*r))),
            "That asks for equal tokens. The rule forgives a near miss.": lambda *run: not _verdicts(*run),
            "Check b's token in a's list too.": lambda *run: all(pair[0] for pair in _verdicts(*run)[:1]),
            "Check a's token in b's list too.": lambda *run: all(pair[1] for pair in _verdicts(*run)[:1]),
        },
    ),
    "typical_error": Exercise(
        [(_A, _A + _B * torch.tensor([0.01] * 8 + [spike])[:, None]) for spike in (0.02, 3)],
        lambda a, b: _rms(a, b).median().item(),
        {
            "A mean lets one router flip outweigh every sound position.": lambda a, b: _rms(a, b).mean().item(),
            "The worst position is the router flip, not the typical error.": lambda a, b: _rms(a, b).max().item(),
        },
    ),
    "noise_ratio": Exercise(
        [(_A + size * _B, _A + 0.01 * _C, _A) for size in (0.01, 0.2)],
        lambda candidate, baseline, exact: ((candidate - exact).norm() / (baseline - exact).norm()).item(),
        {
            "That measures the candidate from the baseline, which adds two noises. Measure it from the exact one.": (
                lambda candidate, baseline, exact: ((candidate - baseline).norm() / (baseline - exact).norm()).item()
            ),
            "That is the relative error. Divide by the baseline's error instead.": (
                lambda candidate, baseline, exact: ((candidate - exact).norm() / exact.norm()).item()
            ),
        },
    ),
    "gain": Exercise(
        [(factor * _A + 0.3 * _B, _A) for factor in (0.9, 1.05)],
        lambda candidate, exact: _along(candidate - exact, exact),
        {
            "A ratio of lengths counts noise as gain. Project the error onto the exact value.": (
                lambda candidate, exact: (candidate.norm() / exact.norm() - 1).item()
            ),
            "That is the factor. Subtract 1.": _along,
        },
    ),
    "comparable": Exercise(
        [([5, 6, 7, 8], [5, 6, 9, 8]), ([1, 2, 4], [3, 2, 4]), ([4, 4, 4], [4, 4, 4])],
        lambda a, b: min(_common(a, b) + 1, len(a)),
        {
            "The first differing position counts too: both sides reached it with the same context.": _common,
            "With no difference there is no extra position.": lambda a, b: _common(a, b) + 1,
            "Tokens that happen to match later had different contexts.": (
                lambda a, b: sum(x == y for x, y in zip(a, b, strict=True))
            ),
        },
    ),
    "one_bos": Exercise(
        [([2, 2, 7, 8], 2), ([7, 8], 2), ([2, 7, 2, 8], 2), ([2, 2, 2, 7], 2)],
        _one_bos,
        {
            "A later BOS may begin another turn. Touch only those at the start.": (
                lambda ids, bos: [bos, *(token for token in ids if token != bos)]
            ),
            "That adds a missing BOS, and leaves a doubled one.": lambda ids, bos: [bos] * (ids[0] != bos) + ids,
        },
    ),
    "nucleus_size": Exercise(
        [(torch.tensor([0.5, 0.3, 0.15, 0.05]), p) for p in (0.3, 0.7, 0.9)],
        lambda probs, p: int((probs.cumsum(0) - probs < p).sum()),
        {
            "That drops the token that crosses p, so a small p keeps nothing.": (
                lambda probs, p: int((probs.cumsum(0) <= p).sum())
            ),
        },
    ),
    "share_budget": Exercise(
        [([1, 1, 40], 24), ([30, 5], 24), ([1, 10], 24)],
        _shares,
        {
            "The budget is for the whole step. Subtract what each request takes.": (
                lambda wanted, budget: [min(count, budget) for count in wanted]
            ),
        },
    ),
    "cache_hit": Exercise(
        [(_TEXT[:40], _TEXT), (_TEXT[:32], _TEXT), (_TEXT[:21] + _TEXT[:19], _TEXT), (_TEXT[16:], _TEXT)],
        lambda prompt, earlier: _shared(prompt[:-1], earlier) // 16 * 16,
        {
            "If the whole prompt is cached, no logits are computed. Leave out its last token.": (
                lambda prompt, earlier: _shared(prompt, earlier) // 16 * 16
            ),
            "Only whole blocks are cached.": lambda prompt, earlier: _shared(prompt[:-1], earlier),
        },
    ),
    "expected_error": Exercise(
        [(8, 4.0), (4, 2.5), (6, 20.0)],
        lambda bits, peak: peak / (2 ** (bits - 1) - 1) / math.sqrt(12),
        {
            "That is half a step, the largest error. The rms is a step over the root of 12.": (
                lambda bits, peak: peak / (2 ** (bits - 1) - 1) / 2
            ),
            "One bit is the sign: int8's largest code is 127.": lambda bits, peak: peak / (2**bits - 1) / math.sqrt(12),
        },
    ),
    "to_int8": Exercise(
        [(_WEIGHT,), (_OTHER_WEIGHT * torch.logspace(-2, 1, 6)[:, None],)],
        lambda weight: _on_grid(weight, _row_peaks(weight) / 127),
        {
            "That is one scale for the whole matrix, which wipes out its small rows.": (
                lambda weight: _on_grid(weight, weight.abs().max() / 127)
            ),
            "Those are the codes. Multiply them by the scales again.": lambda w: (w / (_row_peaks(w) / 127)).round(),
        },
    ),
    "merge_tiles": Exercise(
        [((1.0, 2.0, 5.0), (3.0, 1.5, -1.0)), ((2.0, 1.0, 0.5), (-1.0, 4.0, 8.0))],
        lambda a, b: _merged(a[2], b[2], a[1] * math.exp(a[0]), b[1] * math.exp(b[0])),
        {
            "Each sum is relative to its own maximum. Bring both to the same one first.": (
                lambda a, b: _merged(a[2], b[2], a[1], b[1])
            ),
        },
    ),
    "local_experts": Exercise(
        [(8, 1, 2), (7, 0, 3), (7, 1, 3), (7, 2, 3)],
        lambda experts, rank, ranks: torch.arange(experts).tensor_split(ranks)[rank].tolist(),
        {
            "When the experts do not divide evenly, the last ones belong to no rank.": (
                lambda experts, rank, ranks: list(range(rank * (experts // ranks), (rank + 1) * (experts // ranks)))
            ),
        },
    ),
    "most_checks": Exercise(
        [(2,), (3,), (14,), (17,), (18,)],
        lambda releases: 2 + math.ceil(math.log2(releases - 1)),
        {
            "Count the two ends too: without them you do not know that anything changed.": (
                lambda releases: math.ceil(math.log2(releases - 1))
            ),
            "You search the gaps between releases, and there is one fewer.": lambda n: 2 + math.ceil(math.log2(n)),
        },
    ),
    "count_changes": Exercise(
        [(["fine", "bug", "bug"],), (["fine", None, "fine", "bug"],), (["fine", "bug", None, "fine"],)],
        lambda verdicts: _changes([verdict for verdict in verdicts if verdict]),
        {
            "A release that cannot run is neither good nor bad. Leave it out.": _changes,
            "Equal ends can hide a fault that came and went.": lambda verdicts: int(verdicts[0] != verdicts[-1]),
        },
    ),
    "first_wrong": Exercise(
        [({16: 1e-7, 17: 0.2, 18: 0.5}, 1e-3), ({0: 1e-7, 1: math.nan, 2: 0.3}, 1e-3), ({0: 1e-7, 1: 2e-7}, 1e-3)],
        _first_over,
        {
            "NaN is greater than nothing, so it passes your test. Ask whether the error is within the limit.": (
                lambda errors, limit: min((at for at, error in errors.items() if error > limit), default=-1)
            ),
        },
    ),
    "always_needed": Exercise(
        [([{"batch", "tp", "long"}, {"batch", "long"}, {"lora", "long", "batch"}],), ([{"tp", "lora"}, {"ep", "tp"}],)],
        lambda runs: set.intersection(*runs),
        {
            "That is all that any faulty run had. Keep what every one had.": lambda runs: set.union(*runs),
            "Even the smallest faulty run may hold something that the fault does not need.": lambda r: min(r, key=len),
        },
    ),
    "token_logprobs": Exercise(
        [(_A, torch.arange(9), 1.0), (_B, 2 * torch.arange(9), 0.7)],
        lambda logits, ids, temperature: _picked((logits[:-1] / temperature).log_softmax(-1), ids[1:]),
        {
            "That scores each token with its own position's logits. Use those of the position before it.": (
                lambda logits, ids, temperature: _picked((logits[1:] / temperature).log_softmax(-1), ids[1:])
            ),
            "The temperature is missing. Divide the logits by it.": (
                lambda logits, ids, temperature: _picked(logits[:-1].log_softmax(-1), ids[1:])
            ),
            "Divide by the temperature before the softmax, so that the probabilities still add up to 1.": (
                lambda logits, ids, temperature: _picked(logits[:-1].log_softmax(-1), ids[1:]) / temperature
            ),
        },
    ),
}


def check(function: Callable[..., Any]) -> Feedback:
    """Check an exercise, which is known by its function's name."""
    name = getattr(function, "__name__", "")
    if name not in EXERCISES:
        raise LabError(f"No exercise is called {name!r}. Keep the name that the stub has.")
    return EXERCISES[name].check(function)
