"""Run the reference over a trace's requests, each put back together, with the candidate's values forced into it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.declared import DeclaredRounding
from aria_tiny_lab.diagnosis.inputs import image_arguments
from aria_tiny_lab.diagnosis.module_forcing import ModuleForcing
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.precision import running_in
from aria_tiny_lab.diagnosis.routing import Steering
from aria_tiny_lab.diagnosis.stream_forcing import StreamForcing
from aria_tiny_lab.diagnosis.tape import Tape, TapeRecorder
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.tracing.hooks import Watcher, evaluating, watching
from aria_tiny_lab.tracing.sites import Pairing, Site
from aria_tiny_lab.tracing.trace import Trace


class Pass(Enum):
    BASELINE = auto()  # a sound run in the candidate's dtype
    EXACT = auto()  # in higher precision


class Taped(NamedTuple):
    tape: Tape
    arrange: Callable[[Tensor], Tensor]  # makes [batch, tokens, width] of its result
    is_exact: bool


class _Stop(Exception):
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


class Replay:
    """Each pass is over whole sequences, so decoded and chunked tokens are held to what one prefill gives."""

    def __init__(self, reference: Model, trace: Trace, declared: DeclaredRounding) -> None:
        self.reference, self.trace, self.declared = reference, trace, declared
        self.steering: Steering = {}

    def _dtype(self, kind: Pass) -> torch.dtype:
        if kind == Pass.BASELINE:
            return self.trace.dtype
        return torch.float32 if self.trace.dtype.itemsize < 4 else torch.float64

    def run(
        self,
        kind: Pass,
        observe: Callable[[Point], None],
        eager: bool = False,
        *,
        under: AbstractContextManager | None = None,
    ) -> dict[str, str]:
        """Returns what could not be compared, and why. A mode `under` the pass sees each operation after the casts."""
        model, trace, dtype = self.reference, self.trace, self._dtype(kind)
        way = ModuleForcing if trace.pairing == Pairing.BY_NAME else StreamForcing
        forcing = way(model, trace, observe, self.steering)
        device = model.get_input_embeddings().weight.device
        ids = trace.input_ids.to(device)
        mask = None if trace.attention_mask.all() else trace.attention_mask.to(device)
        image = image_arguments(trace, dtype, device)
        try:
            with suppress(_Stop), torch.inference_mode(False), evaluating(model), ExitStack() as stack:
                stack.enter_context(quiet_transformers())
                stack.enter_context(watching(model, forcing.sites, Uncast(forcing)))
                if under:
                    stack.enter_context(under)
                if kind == Pass.BASELINE:
                    stack.enter_context(self.declared.applied_to(model))
                with running_in(model, trace, dtype, kind == Pass.EXACT, eager, forcing):
                    output = model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True, **image)
                with torch._C.DisableTorchFunction():
                    forcing.compare_logits(output.logits)
        except (RuntimeError, TypeError, IndexError, KeyError, ValueError) as error:
            raise LabError(f"The reference cannot replay this trace in {dtype}: {one_line(error)}") from error
        return forcing.dropped

    def unforced_logits(self) -> Tensor:
        """Those of an exact run, in which nothing is replaced."""
        model, trace = self.reference, self.trace
        device = model.get_input_embeddings().weight.device
        ids, mask = trace.input_ids.to(device), trace.attention_mask.to(device)
        listener = ModuleForcing(model, trace, lambda _: None, self.steering)
        with evaluating(model), running_in(model, trace, self._dtype(Pass.EXACT), True, False, listener):
            return model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits

    def until(self, kind: Pass, point: Point, under: AbstractContextManager | None = None) -> Point:
        """Stops at the same point of this pass. Attention is eager, so that what it does can be watched."""
        found = []

        def stop_there(other: Point) -> None:
            if other.key == point.key:
                found.append(other)
                raise _Stop

        self.run(kind, stop_there, eager=True, under=under)
        return found[0]

    def tape(self, kind: Pass, point: Point) -> Taped:
        """The code that makes the point's value from forced ones."""
        recorder = TapeRecorder(self.reference)
        there = self.until(kind, point, recorder)
        assert there.made is not None and there.arrange
        return Taped(recorder.tape_of(there.made), there.arrange, kind == Pass.EXACT)
