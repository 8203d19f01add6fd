"""Run a model in another dtype without changing or copying it: each weight is cast at the op that uses it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.tracing.trace import Trace

_FLOAT_GETTERS = (Tensor.T, Tensor.mT, Tensor.data)


class _Casting(TorchFunctionMode):
    def __init__(self, routes: dict[int, tuple[torch.dtype, ...]], wide: bool, on_top_k: Callable[..., None]) -> None:
        super().__init__()
        self.routes, self.wide, self.on_top_k = routes, wide, on_top_k

    def _along(self, tensor: Tensor, weight: Tensor) -> Tensor:
        for dtype in self.routes[id(weight)]:
            tensor = tensor.to(dtype)
        return tensor

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        if id(value) in self.routes:
            return self._along(value, value)
        return torch.float64 if self.wide and value is torch.float32 else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ not in _FLOAT_GETTERS:
            asks_dtype = func.__self__ is Tensor.dtype and id(args[0]) in self.routes
            return self.routes[id(args[0])][-1] if asks_dtype else func(*args)
        # Rows are picked before they are cast: a vocabulary, or a stack of experts, is large.
        table = args[1] if func is F.embedding else args[0] if name == "__getitem__" else None
        if id(table) in self.routes:
            return self._along(func(*args, **kwargs), table)  # type: ignore[arg-type]
        args, kwargs = self._cast(args), {key: self._cast(value) for key, value in kwargs.items()}
        result = (Tensor.double if self.wide and func is Tensor.float else func)(*args, **kwargs)
        if name == "topk" and result[0].shape[:-1] == args[0].shape[:-1]:
            self.on_top_k(args[0], result[0].shape[-1])
        # Models drop to float32 on purpose, in norms and softmaxes. In a float64 pass that must not lose bits.
        return result.double() if self.wide and isinstance(result, Tensor) and result.dtype == torch.float32 else result


def _plain_kernels(model: Any, exact: bool, stack: ExitStack) -> None:
    """Eager attention and experts round most often, so their noise covers that of fused kernels. They take float64."""
    for part in model.modules():
        if hasattr(part, "_can_set_attn_implementation"):
            config = part.config
            if part._can_set_attn_implementation() and not (exact and config._attn_implementation == "sdpa"):
                stack.enter_context(patch.object(config, "_attn_implementation_internal", "eager", create=True))
            stack.enter_context(patch.object(config, "_experts_implementation_internal", "eager", create=True))


@contextmanager
def running_in(
    model: Any, trace: Trace, dtype: torch.dtype, exact: bool, on_top_k: Callable[..., None]
) -> Iterator[None]:
    """Weights are first rounded as the candidate stores them, so that storage is never counted as an error.

    In an `exact` pass everything is `dtype`. Otherwise whatever the candidate keeps in float32 stays so.
    """
    embedding = model.get_input_embeddings().weight
    parameters, autocast = dict(model.named_parameters()), False
    routes: dict[int, tuple[torch.dtype, ...]] = {}
    for name, tensor in itertools.chain(parameters.items(), model.named_buffers()):
        if tensor.is_floating_point():
            usual = trace.dtype if name in parameters and tensor.dtype == embedding.dtype else tensor.dtype
            stored = getattr(torch, trace._storage[name]) if name in trace._storage else usual
            autocast |= tensor is embedding and stored != trace.dtype
            narrowed = exact or (dtype != trace.dtype and name in parameters)
            routes[id(tensor)] = (stored, dtype) if narrowed else (stored,)
    with ExitStack() as stack:
        _plain_kernels(model, exact, stack)
        for module in model.modules():
            if module._buffers:  # some rotary embeddings replace their buffers as they run
                stack.callback(module._buffers.update, dict(module._buffers))
        if autocast and not exact:
            stack.enter_context(torch.autocast(embedding.device.type, dtype))
        stack.enter_context(_Casting(routes, dtype == torch.float64, on_top_k))
        yield
