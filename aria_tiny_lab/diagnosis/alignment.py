"""Line up two runs' logprobs, whole or top-k, and measure each position that had the same context in both."""

import math
from collections.abc import Iterator
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.engines import replies
from aria_tiny_lab.engines.replies import UNKNOWN, Reply, Token
from aria_tiny_lab.errors import LabError, one_line

Known = dict[Token, float]
TOP = 20
_TRAINED_STEP = 2**-4  # bfloat16's at logits from 8 to 16, which is where trained models put their first choices
_NAN = "The reference's logprobs hold NaN, so nothing can be judged against them."
_STEPS = 2.0 ** np.arange(0, -13, -1)


def _grid(known: Known) -> float:
    """The coarsest power of two that all gaps between the logprobs are multiples of; 0 if there is none."""
    values = np.array([value for value in known.values() if math.isfinite(value)])
    gaps = values[values != values[:1]] - values[:1] if len(values) else values
    fits = np.abs(gaps[:, None] - np.round(gaps[:, None] / _STEPS) * _STEPS).max(0, initial=0) < 1e-5
    return float(_STEPS[fits.argmax()]) if fits.any() and len(gaps) else 0.0


def _at_most(known: Known) -> float:
    """A bound for a token that is not listed. The lowest entry may be the text's own token, from outside the top k."""
    return sorted(known.values())[1] if len(known) > 1 else 0.0


def _measure(a: Known, b: Known) -> dict[str, Any] | None:
    errors = [0.0 if a[token] == b[token] else a[token] - b[token] for token in a.keys() & b.keys()]
    for ours, theirs in ((a, b), (b, a)):
        errors += [gap for token in ours.keys() - theirs.keys() if (gap := ours[token] - _at_most(theirs)) > 0]
    if not errors:
        return None
    first, second = (max(known, key=known.__getitem__) for known in (a, b))
    moved = a[first] - a.get(second, _at_most(a)) + b[second] - b.get(first, _at_most(b))
    finite = [value for value in a.values() if math.isfinite(value)] or [0.0]
    return {
        "error": math.hypot(*errors) / len(errors) ** 0.5,
        "reference_top": first,
        "candidate_top": first if b.get(first) == b[second] else second,
        "margin": a[first] - a.get(second, -math.inf),
        "gap_moved": 0.0 if first == second else moved,
        "grid": max(_grid(a), _grid(b)),
        "spread": max(finite) - sorted(finite)[len(finite) > 2],
    }


def _as_logprobs(values: Any, side: str) -> Tensor:
    """[sequences, positions, vocabulary]. Logprobs stay as they are, since a wrong normalisation is a fault too."""
    try:
        whole = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"The {side} is neither an array of logprobs nor a reply: {one_line(error)}") from error
    if not whole.is_floating_point() or not whole.numel() or not whole.dim() or whole.shape[-1] < 2:
        raise LabError(f"The {side} must be floats of shape [..., vocabulary], not {whole.dtype} {list(whole.shape)}.")
    whole = torch.atleast_2d(whole).float()
    whole = whole.reshape(-1, *whole.shape[-2:])
    total = whole.logsumexp(-1, keepdim=True)
    return whole if ((total > -3) & (total < 0.05) | total.isnan()).all() else whole.log_softmax(-1)


def _from_arrays(reference: Any, candidate: Any) -> Iterator[dict[str, Any]]:
    a, b = _as_logprobs(reference, "reference"), _as_logprobs(candidate, "candidate")
    if a.shape != b.shape:
        raise LabError(f"The shapes differ, {list(a.shape)} and {list(b.shape)}. Score the same tokens on both sides.")
    if a.isnan().any():
        raise LabError(_NAN)
    # Logprobs that were themselves rounded to 16 bits hide the logits' grid, but show that 16 bits were used.
    rounded = any(
        torch.equal(side, side.to(dtype).float()) for side in (a, b) for dtype in (torch.bfloat16, torch.half)
    )
    tokens = torch.cat([side.topk(min(TOP, side.shape[-1])).indices for side in (a, b)], -1)
    # Where no grid shows, take the step that bfloat16 would have if the typical logit were zero.
    steps = ((a.amax(-1) - a.masked_fill(a < -1e3, math.nan).nanmean(-1)) * 2**-7).nan_to_num(0).clamp_min(1e-3)
    lists = [t.tolist() for t in (tokens, a.gather(-1, tokens), b.gather(-1, tokens), steps)]
    for sequence, rows in enumerate(zip(*lists, strict=True)):
        for position, (ids, ours, theirs, step) in enumerate(zip(*rows, strict=True)):
            row = _measure(dict(zip(ids, ours, strict=True)), dict(zip(ids, theirs, strict=True))) or {}
            row |= {"grid": max(row["grid"], step)} if rounded else {}
            yield {"sequence": sequence, "position": position, "assumed_step": step, "sure": True} | row


def _as_replies(value: Any, side: str) -> list[Reply] | None:
    if isinstance(value, str | PathLike):
        return replies.load(value)  # type: ignore[arg-type]
    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, dict | Reply) for item in items):
        return None
    return [reply for item in items for reply in ([item] if isinstance(item, Reply) else replies.parse(item, side))]


def _comparable(a: Known, b: Known) -> tuple[Known, Known]:
    """Without the tokens whose value one side lacks, and the parts of characters, which all decode alike."""
    lost = {t for known in (a, b) for t, value in known.items() if value == -math.inf or t == "" or "\ufffd" in str(t)}
    return {t: a[t] for t in a if t not in lost}, {t: b[t] for t in b if t not in lost}


def _shared_positions(a: Reply, b: Reply, sequence: int) -> int:
    if a.tokens and b.tokens and type(a.tokens[-1]) is not type(b.tokens[-1]):
        raise LabError("One side names tokens by id and the other by text. Send both the same requests.")
    for at, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=False)):
        if x != y and UNKNOWN not in (x, y):
            if at < max(a.given, b.given) or not a.logprobs[at]:
                raise LabError(f"The two sides scored different texts: sequence {sequence} differs at token {at}.")
            return at + 1
    if a.given and b.given and a.given != b.given:
        raise LabError(f"The two sides scored different texts: sequence {sequence} has {a.given} and {b.given} tokens.")
    return min(len(a.tokens), len(b.tokens))


def _from_replies(ours: list[Reply], theirs: list[Reply]) -> Iterator[dict[str, Any]]:
    if len(ours) != len(theirs):
        raise LabError(f"One side has {len(ours)} sequences and the other {len(theirs)}. Send both the same requests.")
    for sequence, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        for position in range(_shared_positions(a, b, sequence)):
            x, y = _comparable(a.logprobs[position], b.logprobs[position])
            if any(map(math.isnan, x.values())):
                raise LabError(_NAN)
            if x and y and (row := _measure(x, y)):
                # In a list keyed by text, a token that decodes like another overwrites it and shortens the list.
                row["sure"] = len(x) == len(y) or isinstance(a.tokens[position], int)
                yield {"sequence": sequence, "position": position, "assumed_step": _TRAINED_STEP} | row


def align(reference: Any, candidate: Any) -> pd.DataFrame:
    """One row for each comparable position. Its `error` is the rms difference, in nats, over both sides' top tokens."""
    ours, theirs = _as_replies(reference, "The reference"), _as_replies(candidate, "The candidate")
    if (ours is None) != (theirs is None):
        raise LabError("Give both sides in the same form: two arrays, or two replies.")
    return pd.DataFrame(
        _from_arrays(reference, candidate) if ours is None or theirs is None else _from_replies(ours, theirs)
    )
