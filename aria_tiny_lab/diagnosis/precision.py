"""Run a model in another dtype without changing or copying it: each weight is cast at the op that uses it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.contents import Weight
from aria_tiny_lab.tracing.matmul import full_float32_products
from aria_tiny_lab.tracing.trace import Trace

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
