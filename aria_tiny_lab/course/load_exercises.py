"""The exercises of the part "Under load"."""

import math

import torch
from torch import Tensor

from aria_tiny_lab.course.checker import Exercise

_A, _B = torch.randn(2, 6, 40, generator=torch.Generator().manual_seed(1))
_TEXT = list(range(100, 160))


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


UNDER_LOAD = {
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
        [(_A,), (_B * torch.logspace(-2, 1, 6)[:, None],)],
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
}
