"""Look inside a faulty attention block or MLP, for the first site whose inputs are right and whose output is not.

The block's input is forced, so whatever runs before the fault is right without any further forcing. This never
changes a verdict. Where the two models are built too differently to tell, the place stays the block. The reference's
attention is also kept, so that it can be run again with one thing changed.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.hooks import watching
from aria_tiny_lab.core.traces.merge import join_of
from aria_tiny_lab.core.traces.rows import Key, by_token, input_part
from aria_tiny_lab.core.traces.sites import (
    ATTENTION_KERNEL,
    INSIDE_EXPERTS,
    ROTARY,
    ROUTER,
    Join,
    Role,
    Site,
    inner_label,
)
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, Evidence
from aria_tiny_lab.tool.diagnosis.point import Point
from aria_tiny_lab.tool.diagnosis.replay import Pass, Replay, Uncast

# transformers' functions that do the work of an engine's modules, and how many of their tensors the engine's take.
_FUNCTIONS = {ROTARY: ("apply_rotary_pos_emb", 2), ATTENTION_KERNEL: ("eager_attention_forward", 3)}

_FUNCTION = "eager_attention_forward"
_LOG_FACTORS = (-4.0, 4.0)  # a scale is searched for from 1/55 to 55 times the right one
_GRID_POINTS, _REFINEMENTS = 9, 11


class _Collector:
    """The reference's values inside one block, as [batch, tokens, width]."""

    def __init__(self, trace: Trace) -> None:
        self.shape = trace.input_ids.shape
        self.values: dict[Key, Tensor] = {}

    def _keep(self, key: Key, tensor: Tensor) -> None:
        rows = by_token(tensor, *self.shape)
        if rows is not None and rows.is_floating_point():
            self.values[key] = rows.clone()

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        for index, tensor in enumerate(inputs):
            self._keep(Key(site.label, 0, input_part(index)), tensor)

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        if site.label.endswith(f"/{ROUTER}"):  # an engine's gives the logits alone; weights are never negative
            outputs = [tensor for tensor in outputs if (tensor < 0).any()][:1]
        for index, tensor in enumerate(outputs):
            self._keep(Key(site.label, 0, f"out{index}"), tensor)


def _watched(function: Callable[..., object], site: Site, inputs: int, watcher: Uncast) -> Callable[..., object]:
    def watched(*args: object, **kwargs: object) -> object:
        watcher.enter(site, 0, [value for value in args if isinstance(value, Tensor)][:inputs])
        result = function(*args, **kwargs)
        if isinstance(result, tuple):
            watcher.leave(site, 0, [value for value in result if isinstance(value, Tensor)])
        return result

    return watched


@contextmanager
def _watching_inside(reference: Model, block: Site, collector: _Collector) -> Iterator[dict[str, str]]:
    """Yields each label's name in the reference. Earlier layers call the functions too, and are overwritten."""
    module, watcher = reference.get_submodule(block.module), Uncast(collector)
    paths = [path for path, _ in module.named_modules() if path and not INSIDE_EXPERTS.search(path)]
    sites = [Site(inner_label(block, path), f"{block.module}.{path}", Role.INNER) for path in paths]
    source = sys.modules[type(module).__module__]
    with ExitStack() as stack:
        stack.enter_context(watching(reference, sites, watcher))
        for path, (name, inputs) in _FUNCTIONS.items():
            if hasattr(source, name):
                site = Site(inner_label(block, path), f"{block.module}.{path}", Role.INNER)
                stack.enter_context(patch.object(source, name, _watched(getattr(source, name), site, inputs, watcher)))
                sites.append(site)
        yield {site.label: site.module for site in sites}


def _joined(trace: Trace, site: Site, key: Key, width: int) -> Tensor | None:
    """The ranks' shards as one value of that width, if they make one."""
    shards = [rows.as_batch(*trace.input_ids.shape)[0] for rows in trace.rows[key]]
    if join_of(site, key) == Join.SUM:
        shards = [torch.stack(shards).sum(0)]
    copies, rest = divmod(sum(shard.shape[-1] for shard in shards), width)
    if rest or not copies or len(shards) % copies:
        return None
    return torch.cat(shards[::copies], -1)


def attention_output(trace: Trace, block: Point, width: int) -> Tensor | None:
    """What an engine's attention kernel gave, which is the input of the block's row-parallel layer."""
    for site in trace.sites:
        is_row_parallel = site.input_join == Join.CONCATENATE != site.output_join
        if is_row_parallel and site.label.startswith(f"{block.key.label}/"):
            key = Key(site.label, 0, "in")
            return _joined(trace, site, key, width) if key in trace.rows else None
    return None


class _Inside:
    def __init__(self, replay: Replay, fault: Point) -> None:
        self.trace, self.fault = replay.trace, fault
        self.wrong_outputs: dict[str, Evidence] = {}
        self.block = Site(fault.key.label, fault.place, Role.MODULE)
        self.baseline = self._collect(replay, Pass.BASELINE)
        self.exact = self._collect(replay, Pass.EXACT)

    def _collect(self, replay: Replay, kind: Pass) -> dict[Key, Tensor]:
        collector = _Collector(self.trace)
        with _watching_inside(replay.reference, self.block, collector) as self.names:
            replay.until(kind, self.fault)
        return collector.values

    def _evidence(self, key: Key, exact: Tensor, candidate: Tensor, baseline: Tensor) -> Evidence:
        point = Point(key, self.names[key.label], "output", exact, candidate, self.fault.present)
        point.module_input = self.exact.get(Key(key.label, 0, "in"))
        return Evidence(point, baseline, self.trace.attention_mask)

    def is_right(self, site: Site, key: Key) -> bool | None:
        """None if it cannot be told."""
        if key not in self.exact or key not in self.baseline:
            return None
        exact = self.exact[key]
        candidate = _joined(self.trace, site, key, exact.shape[-1])
        if candidate is None:
            return None
        values = exact, candidate.to(exact.device), self.baseline[key]
        evidence = self._evidence(key, *values)
        if evidence.status != FAULT:
            return True
        if self._evidence(key, *(each.sort().values for each in values)).status != FAULT:
            return None  # the same values in another order, which an engine is free to choose
        if key.part.startswith("out"):
            self.wrong_outputs.setdefault(site.label, evidence)
        return False

    def findings(self) -> Iterator[tuple[Site, list[bool | None], list[bool | None]]]:
        """Each site in the order of execution, with whether each input and each output is right."""
        sites = {site.label: site for site in self.trace.sites if site.label.startswith(f"{self.block.label}/")}
        for label in dict.fromkeys(key.label for key in self.trace.rows if key.label in sites and key.part == "out0"):
            right = {key.part: self.is_right(sites[label], key) for key in self.trace.rows if key.label == label}
            inputs = [value for part, value in right.items() if part.startswith("in")]
            yield sites[label], inputs, [value for part, value in right.items() if part.startswith("out")]


class Located(NamedTuple):
    site: str
    evidence: Evidence | None = None  # of that site's own output


def site_inside(replay: Replay, fault: Point, branch: str | None) -> Located:
    """`fault` is a block's output. `branch` is the part of it that the cause names, if it names one."""
    parts = dict(replay.reference.get_submodule(fault.place).named_children())
    all_right, saw_router = True, False
    if any(site.label.startswith(f"{fault.key.label}/") for site in replay.trace.sites):
        inside = _Inside(replay, fault)
        for site, inputs, outputs in inside.findings():
            if all(inputs) and False in outputs:
                return Located(inside.names[site.label], inside.wrong_outputs[site.label])
            all_right &= False not in inputs + outputs
            saw_router |= site.label.endswith(f"/{ROUTER}") and all(outputs)
    if branch in parts:
        return Located(f"{fault.place}.{branch}")
    if all_right and saw_router and "experts" in parts:  # in an engine, they also make the top-k choice
        return Located(f"{fault.place}.experts")
    return Located(fault.place)


@dataclass
class Attention:
    function: Callable[..., tuple[Tensor, ...]]
    module: torch.nn.Module
    tensors: tuple[Tensor, ...]  # queries, keys and values as [batch, heads, tokens, head_dim], then the mask
    options: dict[str, object]
    candidate: Tensor  # its output, [batch, tokens, width]

    @torch.no_grad()
    def with_queries_and_keys(self, query: Tensor, key: Tensor) -> Tensor:
        return self.function(self.module, query, key, *self.tensors[2:], **self.options)[0].flatten(2)

    def with_scale(self, factor: float) -> Tensor:
        return self.with_queries_and_keys(self.tensors[0] * factor, self.tensors[1])

    @torch.no_grad()
    def with_tiled_kv_heads(self) -> Tensor | None:
        """KV heads repeated as 0, 1, 0, 1, where the weights expect 0, 0, 1, 1."""
        query, key, value, *others = self.tensors
        groups = query.shape[1] // key.shape[1]
        if groups == 1 or not hasattr(self.module, "num_key_value_groups"):
            return None
        key, value = key.repeat(1, groups, 1, 1), value.repeat(1, groups, 1, 1)
        with patch.object(self.module, "num_key_value_groups", 1):
            return self.function(self.module, query, key, value, *others, **self.options)[0].flatten(2)

    def best_scale(self, misfit: Callable[[Tensor], float]) -> float:
        """The factor whose output has the least misfit."""
        return math.exp(minimum(lambda x: misfit(self.with_scale(math.exp(x))), *_LOG_FACTORS, _GRID_POINTS))


def minimum(misfit: Callable[[float], float], low: float, high: float, points: int) -> float:
    """Where the misfit is least: from a grid, and then by halving the step."""
    misfits = {x: misfit(x) for x in torch.linspace(low, high, points).tolist()}
    step = (high - low) / (points - 1)
    for _ in range(_REFINEMENTS):
        best, step = min(misfits, key=misfits.__getitem__), step / 2
        misfits |= {x: misfit(x) for x in (best - step, best + step)}
    return min(misfits, key=misfits.__getitem__)


def attention_at(replay: Replay, point: Point) -> Attention | None:
    """None unless the point is the output of an attention that goes through transformers' usual function."""
    module = dict(replay.reference.named_modules()).get(point.place)
    source = sys.modules[type(module).__module__]
    if module is None or not hasattr(source, _FUNCTION) or "attention" not in type(module).__name__.lower():
        return None
    function, calls = getattr(source, _FUNCTION), []

    def keep_call(caller: torch.nn.Module, *tensors: Tensor, **options: object) -> tuple[Tensor, ...]:
        if caller is module:
            calls.append((tensors, options))
        return function(caller, *tensors, **options)

    with patch.object(source, _FUNCTION, keep_call):
        replay.until(Pass.EXACT, point)
    if len(calls) != 1:
        return None
    attention = Attention(function, module, *calls[0], point.candidate)
    shape = attention.with_scale(1).shape
    candidate = point.candidate if point.forced else attention_output(replay.trace, point, shape[-1])
    if candidate is None or candidate.shape != shape:
        return None
    attention.candidate = candidate.to(point.candidate.device)
    return attention
