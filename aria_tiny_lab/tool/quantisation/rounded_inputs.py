"""Replay a model whose linear layers round their inputs to 8 bits.

Rounding is not continuous, so the reference cannot just round its own input: a difference in the last bit would now
and then become a whole step. There are two ways round that.

- *Follow* the candidate: round the input that it recorded, shard by shard, and add that error to the reference's input.
  The floor stays that of the dtype. Inputs on a tie go one way in each pass, so their floor covers both.
  No trace holds the inputs of routed experts, so in float32 they round their own, and count more of them as ties.
- Count it as *noise*: round in the baseline alone, so that the floor holds it. This fits any kernel, and is blunter.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import first_fused_part
from aria_tiny_lab.core.traces.rows import Key
from aria_tiny_lab.core.traces.sites import Pairing, inner_label, sites_by_role
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.quantisation.declared import Scheme
from aria_tiny_lab.tool.quantisation.grid import PER_TENSOR


def rounding_error(values: Tensor, scheme: Scheme, nudge: Tensor | float = 0) -> Tensor:
    """What rounding adds to [tokens, width], in float64. `nudge` is added first, and decides the ties."""
    assert scheme.inputs
    values = values.double().nan_to_num(0, 0, 0)
    rounded = scheme.inputs.quantise(values)
    scales, zeros = rounded.blocks.spread(rounded.scales), rounded.blocks.spread(rounded.zeros)
    if scheme.input_scale is not None and scheme.inputs.symmetric:
        scales = torch.full_like(scales, scheme.input_scale)
    codes = scheme.inputs.nearest_code((values + nudge) / scales + zeros)
    return ((codes - zeros) * scales - values).nan_to_num(0, 0, 0)  # a recorded NaN must not spoil the reference


def _can_be_repeated(scheme: Scheme) -> bool:
    """One dynamic scale depends on what else was in the step, and a static zero point is not kept."""
    assert scheme.inputs
    if scheme.input_scale is not None:
        return scheme.inputs.symmetric
    return scheme.inputs.block != PER_TENSOR


def _is_baseline(given: Tensor, trace: Trace) -> bool:
    return given.dtype.itemsize <= trace.dtype.itemsize


@dataclass
class _Rounding:
    """Of one product's input."""

    scheme: Scheme
    trace: Trace
    recorded: list[Tensor]  # each rank's shard of the candidate's input, if that is followed
    own_shards: int = 0  # or else the shards in which both passes round their own

    def _error(self, rows: Tensor) -> Tensor | None:
        is_baseline = _is_baseline(rows, self.trace)
        side = 1 if is_baseline else -1
        if self.recorded and sum(shard.numel() for shard in self.recorded) == rows.numel():
            shards = [shard.reshape(len(rows), -1).double() for shard in self.recorded]
            ties = [t.RECORDED_INPUT_TIE * shard.abs() for shard in shards]
        elif self.own_shards:
            shards = list(rows.double().chunk(self.own_shards, -1))
            sizes = [shard.abs() + shard.square().mean(-1, keepdim=True).sqrt() for shard in shards]
            ties = [t.COMPUTED_INPUT_TIE * size for size in sizes]
        else:
            return rounding_error(rows, self.scheme) if is_baseline else None
        errors = [rounding_error(shard, self.scheme, side * tie) for shard, tie in zip(shards, ties, strict=True)]
        return torch.cat(errors, -1)

    def __call__(self, given: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            error = self._error(given.flatten(0, -2)) if given.numel() else None
            if error is None:
                return given
            return (given + error.to(given.device).view(given.shape)).to(given.dtype)


def _round_first(rounding: _Rounding, _: nn.Module, args: tuple) -> tuple:
    return rounding(args[0]), *args[1:]


class _RoundingProducts(TorchFunctionMode):
    """Eager experts make two products each, in turn."""

    def __init__(self, roundings: list[_Rounding]) -> None:
        super().__init__()
        self.roundings = itertools.cycle(roundings)

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is F.linear:
            args = next(self.roundings)(args[0]), *args[1:]
        return func(*args, **kwargs or {})


def _run_experts(forward: Callable[..., Tensor], roundings: list[_Rounding], *args: object, **kwargs: object) -> Tensor:
    with _RoundingProducts(roundings):
        return forward(*args, **kwargs)


def expert_shards(trace: Trace) -> int:
    """The ranks that share each routed expert."""
    run = trace.run or {}
    return 1 if run.get("ep") else run.get("tp", 1)


def _experts_keep_float32(trace: Trace) -> bool:
    """vLLM's own kernel rounds its 8-bit products to bfloat16, whatever the model's dtype."""
    is_own_kernel = trace.run is not None and (trace.run.get("device"), trace.run.get("kernels")) != ("cpu", "torch")
    return trace.dtype == torch.float32 and not is_own_kernel


def _expert_roundings(trace: Trace, products: list[Scheme], follow: bool) -> list[_Rounding]:
    follow = follow and _experts_keep_float32(trace) and all(map(_can_be_repeated, products))
    shards = (1, expert_shards(trace)) if follow else (0, 0)
    return [_Rounding(scheme, trace, [], count) for scheme, count in zip(products, shards, strict=True)]


def labels_of(reference: Model, trace: Trace, modules: list[str]) -> dict[str, str]:
    """What the trace calls those of the reference's modules that it could hold."""
    if trace.pairing == Pairing.BY_NAME:
        return {name: name for name in modules}
    blocks = sites_by_role(reference)
    inside = [(name, block) for name in modules for block in blocks if name.startswith(f"{block.module}.")]
    paths = {name: (block, name.removeprefix(f"{block.module}.")) for name, block in inside}
    return {name: inner_label(block, first_fused_part(path)) for name, (block, path) in paths.items()}


def recorded_input(trace: Trace, label: str) -> list[Tensor]:
    """Each rank's shard, [batch, tokens, width]. Nothing, if some of the tokens have no row."""
    shards = [rows.as_batch(*trace.input_ids.shape) for rows in trace.rows.get(Key(label, 0, "in"), [])]
    is_whole = all(present is None or present[trace.attention_mask.bool()].all() for _, present in shards)
    return [values for values, _ in shards] if is_whole else []


@contextmanager
def rounding_inputs(reference: Model, trace: Trace, schemes: dict[str, Scheme], follow: bool) -> Iterator[None]:
    """While it is open, a replay of the reference rounds as these modules' schemes say."""
    modules = dict(reference.named_modules())
    rounding = {name: scheme for name, scheme in schemes.items() if scheme.inputs and name in modules}
    labels = labels_of(reference, trace, list(rounding)) if follow else {}
    with ExitStack() as hooks:
        for name, scheme in rounding.items():
            module = modules[name]
            if name.endswith("experts"):
                roundings = _expert_roundings(trace, [scheme, schemes.get(f"{name}.down_proj", scheme)], follow)
                hooks.enter_context(patch.object(module, "forward", partial(_run_experts, module.forward, roundings)))
                continue
            recorded = recorded_input(trace, labels[name]) if name in labels and _can_be_repeated(scheme) else []
            hook = partial(_round_first, _Rounding(scheme, trace, recorded))
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield
