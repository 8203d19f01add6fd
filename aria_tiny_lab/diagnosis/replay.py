"""Run the reference over a trace's requests, each put back together, with the candidate's values forced into it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from enum import Enum, auto

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.inputs import cache_dtype, image_arguments, rounding_attention
from aria_tiny_lab.diagnosis.module_forcing import ModuleForcing
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.precision import running_in
from aria_tiny_lab.diagnosis.stream_forcing import StreamForcing
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.tracing.hooks import Watcher, evaluating, watching
from aria_tiny_lab.tracing.sites import Pairing, Site
from aria_tiny_lab.tracing.trace import Trace


class Pass(Enum):
    BASELINE = auto()  # a sound run in the candidate's dtype
    EXACT = auto()  # in higher precision


class Stop(Exception):
    """An observer has seen enough."""


class Uncast:
    """Keeps a watcher's own arithmetic out of the casts that a replay applies to the model's."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            return self.watcher.enter(site, call, inputs)

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> list[Tensor] | None:
        with torch._C.DisableTorchFunction():
            return self.watcher.leave(site, call, outputs)


def _head_name(model: Model) -> str:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), "logits")


def replay(
    model: Model,
    trace: Trace,
    kind: Pass,
    observe: Callable[[Point], None],
    dtype: torch.dtype | None = None,
    eager: bool = False,
) -> ModuleForcing | StreamForcing:
    """One pass over whole sequences, so decoded and chunked tokens are held to what one prefill would have given.

    `dtype` asks for a baseline in another dtype than the trace's.
    """
    wider = torch.float32 if trace.dtype.itemsize < 4 else torch.float64
    dtype = wider if kind == Pass.EXACT else dtype or trace.dtype
    forcing: ModuleForcing | StreamForcing
    if trace.pairing == Pairing.BY_NAME:
        forcing = ModuleForcing(model, trace, observe)
    else:
        forcing = StreamForcing(model, trace, observe)
    device = model.get_input_embeddings().weight.device
    ids = trace.input_ids.to(device)
    mask = None if trace.attention_mask.all() else trace.attention_mask.to(device)
    image, in_cache = image_arguments(trace, dtype, device), cache_dtype(trace)
    cache = rounding_attention(model, in_cache) if in_cache and kind == Pass.BASELINE else nullcontext()
    try:
        with suppress(Stop), torch.inference_mode(False), evaluating(model), quiet_transformers():
            casting = running_in(model, trace, dtype, kind == Pass.EXACT, eager, forcing.on_top_k)
            with watching(model, forcing.sites, Uncast(forcing)), casting, cache:
                logits = model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True, **image).logits
            forcing.compare_logits(_head_name(model), logits)
    except (RuntimeError, TypeError, IndexError, KeyError, ValueError) as error:
        raise LabError(f"The reference cannot replay this trace in {dtype}: {one_line(error)}") from error
    return forcing


def replay_until(model: Model, trace: Trace, kind: Pass, point: Point, dtype: torch.dtype | None = None) -> Tensor:
    """The reference's value at that point. Attention is eager, so that its function can be watched."""
    found = []

    def stop_there(other: Point) -> None:
        if other.key == point.key:
            found.append(other.reference)
            raise Stop

    replay(model, trace, kind, stop_there, dtype, eager=True)
    return found[0]
