"""The lengths at which a config changes a model's behaviour, and how a tiny model brings them within reach."""

from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]

TINY_LENGTH = 128
_ORIGINAL, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
_SPANS = ("sliding_window", "sliding_window_size", "window_size", "attention_window_size", "attention_chunk_size")
_BUDGETS = ("index_topk", "indexer_budget")  # of sparse attention. They are never cut, since its kernels fix them
WINDOWS = (*_SPANS, *_BUDGETS)  # each limits how many tokens a token sees
_LENGTHS = (_ORIGINAL, *_SPANS, "floor_scale", "chunk_size", "mamba_chunk_size")


def _tables(fields: Fields) -> Iterator[Fields]:
    """The config itself and its rotary settings, of which each type of layer may have its own."""
    yield fields
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := fields.get(name), dict):
            yield rope
            yield from (table for table in rope.values() if isinstance(table, dict))


def _rope_types(fields: Fields) -> set[object]:
    return {table.get("rope_type", table.get("type")) for table in _tables(fields)}


def thresholds(fields: Fields) -> dict[str, int]:
    """Those that a sequence can pass, by the name of their setting."""
    names = (*_LENGTHS, *_BUDGETS)
    found = {name: table[name] for table in _tables(fields) for name in names if type(table.get(name)) is int}
    if "dynamic" in _rope_types(fields):
        found[_LONGEST] = fields[_LONGEST]
    return {name: length for name, length in found.items() if 0 < length < longest(fields)}


def longest(fields: Fields) -> float:
    """The longest sequence that the model takes."""
    spellings = (_LONGEST, "n_positions", "max_seq_len", "seq_length")
    limit = next((fields[name] for name in spellings if fields.get(name)), float("inf"))
    if "dynamic" in _rope_types(fields):
        return int(limit * max(table.get("factor") or 1 for table in _tables(fields)))
    return limit


def rope_depends_on_length(fields: Fields) -> bool:
    """vLLM then chooses its frequencies once, by max_model_len, and transformers by each sequence's length."""
    return bool(_rope_types(fields) & {"longrope", "su", "dynamic"})


def shorten(saved: Fields, defaults: Fields) -> None:
    """Cut each length to TINY_LENGTH, in place. `defaults` has the settings that the file leaves out."""
    original = thresholds(defaults).get(_ORIGINAL) or thresholds(defaults).get(_LONGEST) or 0
    for name in {"rope_parameters", *_LENGTHS} & defaults.keys() - saved.keys():
        has_other_spelling = name == "rope_parameters" and "rope_scaling" in saved
        if thresholds({name: defaults[name], _LONGEST: float("inf")}) and not has_other_spelling:
            saved[name] = defaults[name]
    for table in _tables(saved):
        table |= {name: min(table[name], TINY_LENGTH) for name in _LENGTHS if type(table.get(name)) is int}
    if original > TINY_LENGTH and _LONGEST in defaults:  # the ratio of the two sets RoPE's scale
        saved[_LONGEST] = defaults[_LONGEST] * TINY_LENGTH // original
