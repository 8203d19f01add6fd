"""Run the reference with the candidate's values forced into it, so that each module is judged on the candidate's input.

At every watched input and output the reference's own value is handed to an observer, and then replaced by the
candidate's. Two values can therefore differ only through the code that ran since the previous replacement.

An engine's trace pairs modules by role, and an engine may reduce or scale a branch just outside its module. So there
only the norms are forced. Their input is overwritten in place, which forces the residual stream with it.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.precision import running_in
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.tracing.recorder import token_axis
from aria_tiny_lab.tracing.sites import LOGITS, Site, evaluating, find_sites, is_norm, watching
from aria_tiny_lab.tracing.trace import Trace

STREAM = "the residual stream"
_IN_LAYER = re.compile(r".*?\.\d+(?=\.|$)")


@dataclass
class Point:
    """One comparison. Tensors are [batch, tokens, width]."""

    key: str
    place: str  # the module whose code made this value
    what: str
    ours: Tensor  # the reference's value
    theirs: Tensor  # the candidate's
    branches: dict[str, Tensor]  # values that may have been added up to give it
    choices: list[tuple[int, Tensor, int]]  # top-k choices that it depends on: serial number, scores, k
    norm_input: Tensor | None = None  # set when the value is a norm's output
    forced: bool = True


class Stop(Exception):
    """An observer has seen enough."""


def paired_sites(model: Any, trace: Trace) -> tuple[list[Site], list[str]]:
    """The sites to watch, and the roles that the two models do not have equally many of."""
    if trace._roles is None:
        return find_sites(model, by_role=False), []
    sites = find_sites(model, by_role=True)
    ours = Counter(site.label for site in sites)
    unpaired = [label for label in ours if ours[label] != trace._roles.get(label)]
    sites = [site for site in sites if site.label not in unpaired]
    parts = [Site("part", f"{s.name}.{n}", m) for s in sites if "mlp" in s.label for n, m in s.module.named_children()]
    return sites + parts, unpaired


def _nearest(target: Tensor, *values: Tensor) -> Tensor:
    return min(values, key=lambda value: (value.flatten() - target.to(value.device).flatten()).float().norm().item())


class _Forcing:
    def __init__(self, trace: Trace, observe: Callable[[Point], None]) -> None:
        self.trace, self.observe, self.by_role = trace, observe, trace._roles is not None
        self.batch, self.tokens = trace.input_ids.shape
        self.frames: list[tuple[str, dict[str, Tensor]]] = [("", {})]  # the open modules, each with its branches
        self.choices: list[tuple[int, Tensor, int]] = []
        self.serial, self.previous = 0, ""
        self.residuals: dict[str, Tensor] = {}  # for branches that are handed the stream, to add it themselves
        self.latest: tuple[Tensor, int, int] | None = None  # the last forced value, its version, and its source

    def on_top_k(self, scores: Tensor, k: int) -> None:
        self.serial += 1
        if scores.numel() == self.batch * self.tokens * scores.shape[-1] and k < scores.shape[-1]:
            self.choices.append((self.serial, scores.reshape(self.batch, self.tokens, -1).clone(), k))

    def rows(self, tensor: Tensor) -> Tensor | None:
        axis = token_axis([tensor.shape], self.batch, [self.tokens])
        if axis is None:
            return None
        return (tensor.movedim(axis, 1) if axis else tensor.unflatten(0, (self.batch, -1))).flatten(2)

    def recorded(self, key: str, ours: Tensor) -> Tensor | None:
        theirs = self.trace._tensors.get(key)
        if theirs is None or theirs.numel() != ours.numel() or theirs.shape[-1] != ours.shape[-1]:
            return None
        return (
            theirs if theirs.is_floating_point() == ours.is_floating_point() and self.rows(ours) is not None else None
        )

    def compare(self, key: str, place: str, what: str, ours: Tensor, theirs: Tensor, **more: Any) -> None:
        if self.latest and self.latest[0] is ours and self.latest[1:] == (ours._version, theirs.data_ptr()):
            return  # both sides handed the value on untouched
        rows: Any = self.rows(ours), self.rows(theirs.to(ours.device).reshape(*ours.shape[:-1], -1))
        branches = {name: self.rows(b) for name, b in self.frames[-1][1].items() if b.numel() == ours.numel()}
        usable = {name: b for name, b in branches.items() if b is not None and b.shape == rows[0].shape}
        self.observe(Point(key, place, what, rows[0], rows[1], usable, list(self.choices), **more))

    def force(self, ours: Tensor, theirs: Tensor) -> Tensor:
        new = theirs.to(ours.device, ours.dtype, copy=True).reshape(ours.shape)
        if not self.trace.attention_mask.all() and new.is_floating_point():
            new = new.nan_to_num(0, 0, 0)  # padding may hold anything
        self.latest = new, new._version, theirs.data_ptr()
        return new

    def enter(self, site: Site, key: str, floats: list[Tensor]) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            parent, branches = self.frames[-1]
            new = None
            if floats and (theirs := self.recorded(f"{key}:in", floats[0])) is not None:
                maker = _IN_LAYER.match(self.previous if self.by_role else parent)
                place = site.name if not maker else maker[0] if self.by_role else parent
                self.compare(f"{key}:in", place, f"input of {site.name}", floats[0], theirs)
                new = self.force(floats[0], theirs)
                new = floats[0].copy_(new) if self.by_role else new
            for name in [name for name, b in branches.items() if floats and b is floats[0] and name != STREAM]:
                del branches[name]  # it feeds this module, so it is no term of the sum
            own = {STREAM: floats[0] if new is None else new} if floats else {}
            if self.by_role and new is not None:
                self.frames[-1] = (parent, {STREAM: new.clone()})
            elif self.by_role and len(floats) > 1 and floats[1].shape == floats[0].shape:
                self.residuals[key] = floats[1].clone()
            self.frames.append((site.name, own))
            return new

    def leave(self, site: Site, key: str, outputs: list[Tensor]) -> list[Tensor] | None:
        with torch._C.DisableTorchFunction():
            norm, new = is_norm(site.module), list(outputs)
            forced, source = norm or not self.by_role, self.frames[-1][1].get(STREAM)
            norm_input = self.rows(source) if norm and source is not None else None
            found = {i: t for i, o in enumerate(outputs) if (t := self.recorded(f"{key}:out{i}", o)) is not None}
            chosen = next((i for i in found if not outputs[i].is_floating_point()), None)
            # A router's choice is judged before its weights, and both in the order of the experts' numbers.
            for index in sorted(
                found,
                key=lambda i: (
                    chosen is not None and outputs[i].shape == outputs[chosen].shape,
                    i != chosen and chosen is not None,
                ),
            ):
                ours, theirs = outputs[index], found[index]
                if chosen is not None and ours.shape == outputs[chosen].shape:
                    ours, theirs = (
                        ours.gather(-1, outputs[chosen].argsort()),
                        theirs.gather(-1, found[chosen].argsort()),
                    )
                if not forced and (residual := self.residuals.pop(key, None)) is not None:
                    ours = _nearest(theirs, ours, ours - residual)
                what = f"output {index}" if index else "output"
                self.compare(f"{key}:out{index}", site.name, what, ours, theirs, norm_input=norm_input, forced=forced)
                new[index] = self.force(outputs[index], found[index]) if forced else outputs[index]
            if found and (norm or chosen is not None):
                self.choices.clear()
            self.frames.pop()
            if new and new[0].is_floating_point():
                self.frames[-1][1][site.name.rpartition(".")[2]] = new[0]
            self.previous = site.name
            return new if found and forced else None


def replay(model: Any, trace: Trace, dtype: torch.dtype, observe: Callable[[Point], None], exact: bool = False) -> None:
    """One pass over the whole sequence. Decoded tokens are so held to what a prefill would have given."""
    forcing, device = _Forcing(trace, observe), model.get_input_embeddings().weight.device
    mask = None if trace.attention_mask.all() else trace.attention_mask.to(device)
    head = next((name for name, module in model.named_modules() if module is model.get_output_embeddings()), LOGITS)
    try:
        with torch.inference_mode(False), evaluating(model), watching(paired_sites(model, trace)[0], forcing):
            with running_in(model, trace, dtype, exact, forcing.on_top_k):
                logits = model(
                    input_ids=trace.input_ids.to(device), attention_mask=mask, use_cache=False, return_dict=True
                ).logits
            forcing.frames = [("", {})]
            forcing.compare(LOGITS, head, LOGITS, logits, trace._tensors[LOGITS])
    except Stop:
        pass
    except (RuntimeError, TypeError, IndexError, KeyError) as error:
        raise LabError(f"The reference cannot replay this trace in {dtype}: {one_line(error)}") from error
