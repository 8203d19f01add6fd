"""Name a mistake in RoPE, by repeating it: another base, or other channels paired.

RoPE turns pairs of a head's channels, each by the position times a frequency of its own. Here a *pairing* is an order
of the channels in which the two halves are partners. The reference's own is not known, so both usual ones are tried:
a wrong guess explains nothing.
"""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.fault import Fault
from aria_tiny_lab.tool.diagnosis.inside import minimum
from aria_tiny_lab.tool.findings import Finding, logic_bug

_HALVES, _NEIGHBOURS = "the two halves of a head", "neighbouring channels"
_PERMUTED = "other channels, as when the weights of the queries and keys are permuted once too often"


def _pairings(pairs: int) -> dict[str, Tensor]:
    channels = torch.arange(2 * pairs)
    neighbours = torch.cat([channels[::2], channels[1::2]])
    return {_HALVES: channels, _NEIGHBOURS: neighbours, _PERMUTED: neighbours.argsort()}


def _tables(model: torch.nn.Module | None) -> Iterator[Tensor]:
    """A model may have one table of frequencies for each kind of layer."""
    buffers = model.named_buffers() if model else ()
    tables = {tuple(each.tolist()) for name, each in buffers if name.endswith("inv_freq") and each.dim() == 1}
    yield from (torch.tensor(table, dtype=torch.float64) for table in sorted(tables) if len(table) > 1 and table[1])


def _frequencies(log_base: float, pairs: int) -> Tensor:
    return torch.exp(-log_base * torch.arange(pairs, dtype=torch.float64) / pairs)


def _turned(heads: Tensor, frequencies: Tensor, pairing: Tensor) -> Tensor:
    """`heads` is [batch, heads, tokens, head_dim]. Channels beyond the pairs stay as they are."""
    angles = torch.arange(heads.shape[-2])[:, None] * frequencies
    cos, sin = angles.cos().to(heads), angles.sin().to(heads)
    first, second = heads[..., pairing].chunk(2, -1)
    turned = heads.clone()
    turned[..., pairing] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    return turned


def _wrong_base(log_base: float, table: Tensor) -> Finding | None:
    """None if the base is the reference's own, as when it is only a scaling of the frequencies that differs."""
    base, expected = math.exp(log_base), (table[0] / table[1]).item() ** len(table)
    if abs(base / expected - 1) < t.SAME_BASE:
        return None
    shown = [f"{float(f'{each:.3g}'):,.0f}" for each in (base, expected)]
    sentence = f"a wrong RoPE base (rope_theta): it is about {shown[0]}, and the reference's is {shown[1]}."
    return logic_bug("RoPE base", sentence, base=base, expected=expected)


def _wrong_pairing(theirs: str, own: str) -> Finding:
    return logic_bug("RoPE pairing", f"a wrong RoPE pairing: these weights need {own} paired, and it pairs {theirs}.")


def _in_attention(fault: Fault, table: Tensor, own: str) -> Finding | None:
    attention, pairings = fault.attention, _pairings(len(table))
    assert attention
    unturned = [_turned(heads, -table, pairings[own]) for heads in attention.tensors[:2]]

    def output(frequencies: Tensor, pairing: str) -> Tensor:
        return attention.with_queries_and_keys(*(_turned(heads, frequencies, pairings[pairing]) for heads in unturned))

    for theirs in pairings:
        if theirs != own and fault.explains_attention(output(table, theirs)):
            return _wrong_pairing(theirs, own)
    best = minimum(lambda x: fault.attention_misfit(output(_frequencies(x, len(table)), own)), *t.LOG_BASES)
    return _wrong_base(best, table) if fault.explains_attention(output(_frequencies(best, len(table)), own)) else None


def in_attention(fault: Fault) -> Finding | None:
    """For a port or an engine, whose RoPE shows in what its attention gives."""
    if fault.attention is None or fault.evidence.wrong[fault.evidence.depth == 0].any():
        return None  # The first token attends only to itself, so no mistake in RoPE can change it.
    tables = [table for table in _tables(fault.reference) if 2 * len(table) <= fault.attention.tensors[0].shape[-1]]
    found = (_in_attention(fault, table, own) for table, own in product(tables, (_HALVES, _NEIGHBOURS)))
    return next(filter(None, found), None)


def _in_cosines(fault: Fault, table: Tensor, own: str) -> Finding | None:
    e, pairings = fault.evidence, _pairings(len(table))

    def error(frequencies: Tensor, pairing: str) -> Tensor:
        by_channel = frequencies.repeat(2)[pairings[pairing].argsort()][: e.exact.shape[-1]]
        cosines = (e.position.cpu()[:, None] * by_channel).cos().to(e.exact)
        return fault.scaled(cosines * e.exact.max()) - fault.exact  # YaRN scales them all.

    theirs = _NEIGHBOURS if own == _HALVES else _HALVES
    if fault.is_explained_by(error(table, theirs)):
        return _wrong_pairing(theirs, own)
    best = minimum(lambda x: torch.dist(error(_frequencies(x, len(table)), own), fault.error).item(), *t.LOG_BASES)
    return _wrong_base(best, table) if fault.is_explained_by(error(_frequencies(best, len(table)), own)) else None


def in_cosines(fault: Fault) -> Finding | None:
    """For a transformers model, in which a module of its own makes the cosines and the sines."""
    if "rotary" not in type(fault.module).__name__.lower():
        return None
    tables = [table for table in _tables(fault.module) if fault.exact.shape[-1] in (len(table), 2 * len(table))]
    found = (_in_cosines(fault, table, own) for table, own in product(tables, (_HALVES, _NEIGHBOURS)))
    return next(filter(None, found), None)
