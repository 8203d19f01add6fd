"""Give the reference the experts that the candidate chose, so that no token has to be set aside.

Where two experts score almost alike, rounding decides between them, and the token's output changes by far more than any
noise floor. So the baseline is replayed with the next nearest choices for such tokens, until it gives what the
candidate gave. Every later pass keeps those choices, and `Evidence` checks that each was really within a tie.
"""

import itertools
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.point import Choice, Point

_NEIGHBOURS = 6  # on each side of the cut between the chosen experts and the rest
_MOST_TRIALS = 32
OWN = -1  # in place of an expert: the reference chooses for itself
Steering = dict[int, Tensor]  # for a call of top-k, by its serial number: the experts of each token, [batch, tokens, k]


class _Seen(NamedTuple):
    """What one pass showed of one router."""

    choices: list[Choice]  # a router with groups makes two: of groups, and then of experts in them
    errors: list[Tensor]  # [batch, tokens], for each value that follows from them
    recorded: Tensor | None  # the candidate's experts, if the trace holds them


def _errors(point: Point) -> Tensor:
    if not point.reference.is_floating_point():
        is_missing = (point.reference[..., None] != point.candidate[..., None, :]).all(-1)
        return is_missing.sum(-1).float()
    width = min(point.reference.shape[-1], point.candidate.shape[-1])
    reference, candidate = point.reference[..., :width].float(), point.candidate[..., :width].float()
    return (vector_norm(candidate - reference, dim=-1) / vector_norm(reference, dim=-1)).nan_to_num(0, 0, 0)


def _alternatives(choice: Choice) -> list[tuple[Tensor, Tensor]]:
    """Other choices, the nearest first: each token's experts, and whether they are near enough to be worth a trial."""
    k, scores = choice.chosen.shape[-1], choice.scores.float()
    lifted = scores.scatter(-1, choice.chosen, scores.gather(-1, choice.chosen).nextafter(torch.tensor(torch.inf)))
    ranked = lifted.topk(min(k + _NEIGHBOURS, scores.shape[-1]))
    sure, places = max(k - _NEIGHBOURS, 0), range(ranked.indices.shape[-1])
    others = list(itertools.combinations(places[sure:], k - sure))[1:]
    taken = torch.tensor([[*places[:sure], *each] for each in others], device=scores.device)
    best_left = torch.tensor([min(set(places) - set(each)) for each in taken.tolist()], device=scores.device)
    margins = ranked.values[..., best_left] - ranked.values[..., taken[:, -1]]
    margins, order = margins.nan_to_num(torch.inf).sort(stable=True)
    trials = []
    for number in range(min(len(others), _MOST_TRIALS)):
        experts = ranked.indices.gather(-1, taken[order[..., number]])
        trials.append((experts, margins[..., number] <= choice.narrow_margin))
    return trials


def _limit(errors: Tensor, first: Choice, real: Tensor, eps: float) -> float:
    """The error from which a token may have had other experts. Tokens with a clear choice show what is usual."""
    margins = -first.overturned_by
    is_clear = real & (margins > 0) & (margins >= margins[real].median())
    usual = errors[is_clear].median().item() if is_clear.any() else 0
    return max(t.FLIP_EPS * eps, t.FLIP_OVER_USUAL * usual)


def _trials(choice: Choice, recorded: Tensor | None, is_final: bool) -> list[tuple[Tensor, Tensor]]:
    """Where the trace holds the candidate's experts, they are the one trial. In the end they are taken, tied or not."""
    if recorded is None:
        return _alternatives(choice)
    exists = ((recorded >= 0) & (recorded < choice.scores.shape[-1])).all(-1)
    theirs = replace(choice, chosen=torch.where(exists[..., None], recorded, choice.chosen))
    return [(theirs.chosen, exists if is_final else theirs.overturned_by <= choice.narrow_margin)]


def _search(seen: _Seen, real: Tensor, eps: float) -> Generator[Steering, _Seen, None]:
    """Yields the choices to try in the next pass, and is sent what that pass showed."""
    limits = [_limit(errors, seen.choices[-1], real, eps) for errors in seen.errors]

    def distance_in(seen: _Seen) -> Tensor:
        """Above 1 for a token that does not yet give what the candidate gave."""
        return torch.stack([errors / limit for errors, limit in zip(seen.errors, limits, strict=True)]).amax(0) * real

    steering = {choice.serial: torch.full_like(choice.chosen, OWN) for choice in seen.choices}
    distance, last = distance_in(seen), len(seen.choices) - 1
    # Another group can hide a tie between experts, so a router with groups has its experts tried before them too.
    order = [last] * bool(last) + list(range(last + 1))
    for turn, number in enumerate(order):
        if not (distance > 1).any():
            return
        choice, is_stale, is_final = seen.choices[number], False, turn == len(order) - 1
        adopted = steering[choice.serial]
        for experts, is_near in _trials(choice, seen.recorded if number == last else None, is_final):
            trying = (distance > 1) & is_near
            if not trying.any():
                break
            seen = yield steering | {choice.serial: torch.where(trying[..., None], experts, adopted)}
            to_beat = 1 if number == last and not is_final else distance
            is_nearer = trying & (distance_in(seen) < to_beat)
            adopted[is_nearer] = experts[is_nearer]
            distance = torch.where(is_nearer, distance_in(seen), distance)
            is_stale = bool((trying & ~is_nearer).any())
        if is_stale:
            seen = yield steering


class Routing:
    """Observes baseline passes. All the layers are searched in the same passes, since each is fed its own input."""

    def __init__(self, trace: Trace) -> None:
        self.mask, self.eps = trace.attention_mask.bool(), max(torch.finfo(trace.dtype).eps, t.LEAST_EPS)
        self.steering: Steering = {}
        self._seen: dict[int, _Seen] = {}  # by the serial number of a router's first choice
        self._real: dict[int, Tensor] = {}
        self._searches: dict[int, Generator[Steering, _Seen, None]] | None = None

    def observe(self, point: Point) -> None:
        if not point.choices or point.reference.shape[:2] != self.mask.shape:
            return
        router = point.choices[0].serial
        _, errors, recorded = self._seen.get(router, _Seen([], [], None))
        if point.candidate.shape == point.choices[-1].chosen.shape and not point.candidate.is_floating_point():
            recorded = point.candidate.long()
        self._seen[router] = _Seen(point.choices, [*errors, _errors(point)], recorded)
        real = self.mask if point.present is None else self.mask & point.present
        self._real[router] = real.to(point.reference.device)

    def needs_another_pass(self) -> bool:
        """Once it does not, `steering` holds every choice of the last pass."""
        seen, self._seen = self._seen, {}
        is_first = self._searches is None
        searches = self._searches or {router: _search(seen[router], self._real[router], self.eps) for router in seen}
        self._searches = {}
        for router, search in searches.items():
            with suppress(StopIteration):
                self.steering |= next(search) if is_first else search.send(seen[router])
                self._searches[router] = search
        if not self._searches:
            self.steering = {choice.serial: choice.chosen for each in seen.values() for choice in each.choices}
        return bool(self._searches)
