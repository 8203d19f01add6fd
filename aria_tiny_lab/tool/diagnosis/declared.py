"""Roundings that a run says it makes, besides those of its dtype. The baseline makes them too, so they are noise."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.torch_modes import MATMUL_PRECISION
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.formats import BFLOAT16, E4M3, E5M2, INT8, TF32, Format, Sharing
from aria_tiny_lab.tool.diagnosis.inputs import cache_dtype
from aria_tiny_lab.tool.diagnosis.rounding import Rounded

PRODUCTS = ("linear", "matmul", "bmm", "mm", "addmm", "baddbmm")
_ALLOWED_BITS = {"high": TF32.bits, "medium": BFLOAT16.bits}  # under each of torch's lower precisions
_ATTENTION = "eager_attention_forward"


class _RoundingProducts(TorchFunctionMode):
    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format

    def _rounded(self, value: object) -> object:
        is_matrix = isinstance(value, Tensor) and value.dtype == torch.float32 and value.dim() > 1
        return self.format.round(value) if is_matrix else value  # type: ignore[arg-type]

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if getattr(func, "__name__", "").strip("_") in PRODUCTS:
            args = tuple(map(self._rounded, args))
        return func(*args, **(kwargs or {}))


def _attend(own: Any, format: Format, module: nn.Module, *args: Any, **kwargs: object) -> object:
    return own(module, *map(format.round, args[:3]), *args[3:], **kwargs)


@dataclass(frozen=True)
class DeclaredRounding:
    attention: Format | None = None  # of queries, keys and values, as with a quantised KV cache
    products: Format | None = None  # of the operands of float32 matrix products, as with TF32

    @classmethod
    def of(cls, trace: Trace) -> "DeclaredRounding":
        in_cache = cache_dtype(trace)
        return cls({torch.float8_e5m2: E5M2, torch.float8_e4m3fn: E4M3}[in_cache] if in_cache else None)

    def allowing(self, found: Sequence[Rounded], trace: Trace, is_quantised: bool) -> "DeclaredRounding | None":
        """With these roundings too, if the run has said that it may make them."""
        if not found or any(each.operation not in PRODUCTS for each in found):
            return None
        format, allowed = found[0].format, _ALLOWED_BITS.get(trace.provenance.get(MATMUL_PRECISION, ""), math.inf)
        if self.products is None and all(each.format.bits >= allowed and not each.format.sharing for each in found):
            return replace(self, products=format)
        is_in_attention = all(each.operation == "matmul" for each in found)
        if self.attention is None and is_quantised and is_in_attention and format.bits <= INT8.bits:
            return replace(self, attention=replace(format, sharing=format.sharing and Sharing.ROW))
        return None

    def __str__(self) -> str:
        parts = [f"the operands of matrix products in {self.products}"] * bool(self.products)
        parts += [f"queries, keys and values in {self.attention}"] * bool(self.attention)
        return f"The run declares {' and '.join(parts)}, so the noise floor includes that rounding."

    @contextmanager
    def applied_to(self, model: Model) -> Iterator[None]:
        with ExitStack() as stack:
            if self.attention:
                for source in {sys.modules[type(module).__module__] for module in model.modules()}:
                    if own := getattr(source, _ATTENTION, None):
                        stack.enter_context(patch.object(source, _ATTENTION, partial(_attend, own, self.attention)))
            if self.products:
                stack.enter_context(_RoundingProducts(self.products))
            yield
