"""Reads version 1 of the trace file, whose values were [batch, tokens] rectangles, into rows."""

from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.tracing.contents import Contents, Weight
from aria_tiny_lab.tracing.layout import token_axis, tokens_second
from aria_tiny_lab.tracing.rows import LOGITS, Key, Request, Rows, tags_of_batch
from aria_tiny_lab.tracing.sites import Pairing, Role, Site


def _key(text: str) -> Key:
    """From "label#call:part"."""
    if text == LOGITS.label:
        return LOGITS
    label, _, rest = text.rpartition("#")
    call, _, part = rest.partition(":")
    return Key(label, int(call), part)


def _rows(tensor: Tensor, batch: int, step_lengths: list[int]) -> Rows:
    axis = token_axis([tensor.shape], batch, [sum(step_lengths)])
    if axis is None:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no row for each token")
    tensor = tokens_second(tensor, axis, batch)
    return Rows(tensor.flatten(0, 1), tags_of_batch(batch, step_lengths, shared=len(tensor) < batch), axis)


def _sites(roles: dict[str, int] | None, keys: list[Key]) -> list[Site]:
    """An engine's trace held only how many modules had each role, and not their names."""
    if roles is None:
        labels = dict.fromkeys(key.label for key in keys if key != LOGITS)
        return [Site(label, label, Role.MODULE) for label in labels]
    return [Site(label, "", Role(label.rpartition("/")[2])) for label, count in roles.items() for _ in range(count)]


def decode(header: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    batch, tokens = tensors["input_ids"].shape
    step_lengths = [header["prefill"]] + [1] * (tokens - header["prefill"])
    stored = {name: _rows(tensors[name], batch, step_lengths) for name in set(header["keys"].values())}
    rows = {_key(text): [stored[name]] for text, name in header["keys"].items()}
    dtypes, samples = header["storage"], {name: [row] for name, row in header["samples"].items()}
    return Contents(
        input_ids=tensors["input_ids"],
        attention_mask=tensors["attention_mask"],
        dtype=getattr(torch, header["dtype"]),
        provenance=header["provenance"],
        model=header["model"],
        requests=[Request(header["prefill"])] * batch,
        pairing=Pairing.BY_NAME if header["roles"] is None else Pairing.BY_ROLE,
        sites=_sites(header["roles"], list(rows)),
        rows=rows,
        weights={name: Weight(dtypes.get(name), samples.get(name)) for name in dtypes | samples},
        rank_gaps={_key(text): gap for text, gap in header["rank_gaps"].items()},
    )
