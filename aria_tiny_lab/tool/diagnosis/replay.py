"""Run the reference over a trace's requests, each put back together, with the candidate's values forced into it.

The reference runs in another dtype without being changed or copied: each weight is cast at the op that uses it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.core.traces.contents import Weight
from aria_tiny_lab.core.traces.hooks import Watcher, evaluating, watching
from aria_tiny_lab.core.traces.sites import Pairing, Site
from aria_tiny_lab.core.traces.torch_modes import full_float32_products
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.declared import DeclaredRounding
from aria_tiny_lab.tool.diagnosis.forcing import ModuleForcing, StreamForcing
from aria_tiny_lab.tool.diagnosis.inputs import image_arguments
from aria_tiny_lab.tool.diagnosis.point import Point
from aria_tiny_lab.tool.diagnosis.routing import Steering
from aria_tiny_lab.tool.diagnosis.tape import Tape, TapeRecorder

_VIEWS = (Tensor.T, Tensor.mT, Tensor.data)  # the properties that give a tensor's values
_SCALINGS = ("mul", "mul_", "div", "div_")


class Listener(Protocol):
    def on_top_k(self, scores: Tensor, chosen: Tensor) -> Tensor | None:
        """May return other indices to choose."""

    def on_factor(self, factor: float) -> None:
        """A value was multiplied or divided by this constant."""


class _Casting(TorchFunctionMode):
    """`casts` has, for each weight's id, the dtypes that it goes through in turn."""

    def __init__(self, casts: dict[int, tuple[torch.dtype, ...]], in_float64: bool, listener: Listener) -> None:
        super().__init__()
        self.casts, self.in_float64, self.listener = casts, in_float64, listener

    def _cast_like(self, tensor: Tensor, weight: Tensor) -> Tensor:
        for dtype in self.casts[id(weight)]:
            tensor = tensor.to(dtype)
        return tensor

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        if id(value) in self.casts:
            return self._cast_like(value, value)
        # Models drop to float32 on purpose, in norms and softmaxes. In a float64 pass that must not lose bits.
        if self.in_float64 and value is torch.float32:
            return torch.float64
        return value

    def _property(self, getter: Any, tensor: Tensor) -> object:
        if getter.__self__ is Tensor.dtype and id(tensor) in self.casts:
            return self.casts[id(tensor)][-1]
        return getter(tensor)

    def _top_k(self, scores: Tensor, result: tuple[Tensor, Tensor]) -> object:
        with torch._C.DisableTorchFunction():
            chosen = self.listener.on_top_k(scores, result[1])
        return result if chosen is None else torch.return_types.topk((scores.gather(-1, chosen), chosen))

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ not in _VIEWS:
            return self._property(func, args[0])
        # Rows are picked before they are cast: a vocabulary, or a stack of experts, is large.
        if func is F.embedding and id(args[1]) in self.casts:
            return self._cast_like(func(*args, **kwargs), args[1])
        if name == "__getitem__" and id(args[0]) in self.casts:
            return self._cast_like(func(*args, **kwargs), args[0])
        if self.in_float64 and func is Tensor.float:
            func = Tensor.double
        args = self._cast(args)
        result = func(*args, **{key: self._cast(value) for key, value in kwargs.items()})
        if name == "topk" and result[0].shape[:-1] == args[0].shape[:-1]:
            return self._top_k(args[0], result)
        if name in _SCALINGS and isinstance(args[-1], float):
            self.listener.on_factor(args[-1])
        if self.in_float64 and isinstance(result, Tensor) and result.dtype == torch.float32:
            return result.double()
        return result


def _use_plain_kernels(model: Model, keep_sdpa: bool, stack: ExitStack) -> None:
    """Eager attention and experts round most often, so their noise covers that of fused kernels. They take float64."""
    for part in model.modules():
        if not hasattr(part, "_can_set_attn_implementation"):
            continue
        config = part.config
        if part._can_set_attn_implementation() and not (keep_sdpa and config._attn_implementation == "sdpa"):
            stack.enter_context(patch.object(config, "_attn_implementation_internal", "eager", create=True))
        stack.enter_context(patch.object(config, "_experts_implementation_internal", "eager", create=True))


def _stored_dtypes(model: Model, trace: Trace) -> Iterator[tuple[Tensor, torch.dtype]]:
    """Each weight and buffer, with the dtype in which the candidate keeps it."""
    usual = model.get_input_embeddings().weight.dtype
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if not tensor.is_floating_point():
            continue
        recorded = trace.weights.get(name, Weight()).dtype
        if recorded:
            yield tensor, getattr(torch, recorded)
        elif isinstance(tensor, nn.Parameter) and tensor.dtype == usual:
            yield tensor, trace.dtype
        else:
            yield tensor, tensor.dtype


@contextmanager
def running_in(
    model: Model, trace: Trace, dtype: torch.dtype, exact: bool, eager: bool, listener: Listener
) -> Iterator[None]:
    """Weights are first rounded as the candidate stores them, so that storage is never counted as an error.

    In an `exact` pass everything is `dtype`. Otherwise whatever the candidate keeps in float32 stays so.
    """
    casts: dict[int, tuple[torch.dtype, ...]] = {}
    for tensor, stored in _stored_dtypes(model, trace):
        takes_dtype = exact or (dtype != trace.dtype and isinstance(tensor, nn.Parameter))
        casts[id(tensor)] = (stored, dtype) if takes_dtype else (stored,)
    embedding = model.get_input_embeddings().weight
    was_autocast = casts[id(embedding)][0] != trace.dtype
    with ExitStack() as stack:
        stack.enter_context(full_float32_products())
        _use_plain_kernels(model, exact and not eager, stack)  # in an exact pass, sdpa only saves time
        for module in model.modules():
            if module._buffers:  # some rotary embeddings replace their buffers as they run
                stack.callback(module._buffers.update, dict(module._buffers))
        if was_autocast and not exact:
            stack.enter_context(torch.autocast(embedding.device.type, dtype))
        stack.enter_context(_Casting(casts, dtype == torch.float64, listener))
        yield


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
