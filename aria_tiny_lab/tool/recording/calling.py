"""Call a *port*: any module from token ids to logits. Its signature says what it takes, and a trial says the shapes."""

import inspect
import re
from collections.abc import Mapping
from enum import StrEnum

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError

WRAP_IT = "Wrap it in a module whose forward takes [batch, tokens] ids and returns the logits."
_POSITIONS = re.compile(r"(.*_)?(pos|positions?)(_ids?)?")
_FIRST_POSITION = re.compile(r"start_pos(ition)?|(pos_|position_)?offset")


class Layout(StrEnum):
    BATCH = "on the whole batch"
    FLAT = "on one sequence at a time, with flat [tokens] ids"
    POSITIONS_BY_ROW = "on the whole batch, with [batch, tokens] positions"
    NO_POSITIONS = "on the whole batch, with no positions"  # A port may take positions to mean that it has a cache.


class Caller:
    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        names = [each.name for each in named]
        self.start = next(filter(_FIRST_POSITION.fullmatch, names), None)
        self.positions = None if self.start else next(filter(_POSITIONS.fullmatch, names), None)
        self.positions_are_optional = any(each.name == self.positions and each.default is None for each in named)
        others = [each for each in named if each.name not in (self.start, self.positions)]
        self.ids = others[0].name if others and others[0] is not named[0] else None  # None if they come first
        if unknown := [each.name for each in others[1:] if each.default is each.empty]:
            raise LabError(f"record cannot supply {', '.join(unknown)} to {type(model).__name__}.forward. {WRAP_IT}")

    def layouts(self, decodes: bool) -> list[Layout]:
        """In the order to try them. A batch comes first, since one sequence cannot show a leak between sequences."""
        layouts = [Layout.BATCH, Layout.FLAT]
        if self.positions == "position_ids":  # Under transformers' name they are most likely [batch, tokens].
            layouts.insert(0, Layout.POSITIONS_BY_ROW)
        elif self.positions:
            layouts.append(Layout.POSITIONS_BY_ROW)
        if self.positions_are_optional and not decodes:
            layouts.append(Layout.NO_POSITIONS)
        return layouts

    def call(self, model: nn.Module, layout: Layout, ids: Tensor, start: int) -> object:
        """`ids` is [batch, tokens], and its first column is at the position `start`."""
        positions = torch.arange(start, start + ids.shape[1], device=ids.device)
        keywords: dict[str, object] = {}
        if self.start:
            keywords[self.start] = start
        if self.positions and layout != Layout.NO_POSITIONS:
            keywords[self.positions] = positions.repeat(len(ids), 1) if layout == Layout.POSITIONS_BY_ROW else positions
        ids = (ids[0] if layout == Layout.FLAT else ids).clone()
        return model(**{self.ids: ids}, **keywords) if self.ids else model(ids, **keywords)


def as_rows(tensor: Tensor, batch: int, tokens: int) -> Tensor | None:
    """[batch, tokens, width], or [batch, 1, width] for a value of the last position alone. None for any other shape."""
    leading = tuple(tensor.shape[:-1]) or (1,)
    if not tensor.is_floating_point() or not tensor.dim():
        return None
    if leading in ((batch, tokens), (batch * tokens,), (batch, 1), (batch,)):
        return tensor.reshape(batch, -1, tensor.shape[-1])
    return tensor.transpose(0, 1) if leading in ((tokens, batch), (1, batch)) else None


def logits_in(output: object, model: nn.Module, shape: torch.Size, hidden_size: int | None) -> Tensor:
    """They may come with a loss, a cache or hidden states. A port in vLLM's style leaves them to `compute_logits`."""
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    parts = output if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor) and as_rows(part, *shape) is not None]
    if not tensors:
        raise ValueError("it returned no logits, either for each token or for the last")
    logits = next((tensor for tensor in tensors if tensor.shape[-1] != hidden_size), tensors[0])
    compute_logits = getattr(model, "compute_logits", None)
    return compute_logits(logits) if compute_logits and logits.shape[-1] == hidden_size else logits
