"""bfloat16 and fp8 in Triton's interpreter, rounded as a GPU rounds them.

NumPy has neither, so the interpreter keeps their bits in integers. It truncates its casts to them, and does integer
arithmetic on the bits. Here each operation is done in float32, and its result is rounded once, to nearest even.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

Dtype = Any  # Triton's
_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_BITS = {1: torch.uint8, 2: torch.uint16}
_ARITHMETIC = ("binary_op", "unary_op", "create_fma", "create_rsqrt", "create_erf", "create_clampf")


def _is_narrow(value: Any) -> bool:
    return type(value) is TensorHandle and value.dtype.scalar.name in _NARROW


def _widened(handle: TensorHandle) -> TensorHandle:
    bits = torch.from_numpy(np.array(handle.data))
    return TensorHandle(bits.view(_NARROW[handle.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrowed(values: np.ndarray, dtype: Dtype, toward_zero: bool = False) -> TensorHandle:
    target, wide = _NARROW[dtype.name], torch.from_numpy(np.array(values, dtype=np.float32))
    if target.itemsize == 1:  # a GPU's cast to fp8 saturates
        wide = wide.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    narrow = wide.to(target)
    bits = narrow.view(_BITS[target.itemsize]).numpy()
    if toward_zero:
        bits = bits - (narrow.float().abs() > wide.abs()).numpy()
    return TensorHandle(bits, dtype)


def _cast(builder: InterpreterBuilder, source: TensorHandle, to: Dtype, rounding: object = None) -> TensorHandle:
    values = _widened(source).data if _is_narrow(source) else source.data
    if to.scalar.name in _NARROW:
        return _narrowed(values, to.scalar, rounding == interpreter._ir.ROUNDING_MODE.RTZ)
    return TensorHandle(values.astype(interpreter._get_np_dtype(to)), to.scalar)


def _in_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    @wraps(operation)
    def rounded_once(builder: InterpreterBuilder, first: TensorHandle, *others: object) -> TensorHandle:
        if not _is_narrow(first):
            return operation(builder, first, *others)
        result = operation(builder, *(_widened(each) if _is_narrow(each) else each for each in (first, *others)))
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result.data, first.dtype.scalar)

    return rounded_once


def _dot(
    builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, total: TensorHandle, *_: object
) -> TensorHandle:
    a, b = (_widened(each) if _is_narrow(each) else each for each in (a, b))
    return TensorHandle(np.matmul(a.data, b.data, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def _reducing_in_float32(apply: Callable[..., tuple]) -> Callable[..., tuple]:
    def reduce(reduction: object, tensors: Any) -> tuple:
        if not (isinstance(tensors, tuple) and _is_narrow(tensors[0].handle)):
            return apply(reduction, tensors)
        first, *others = apply(reduction, (tensors[0].to(tl.float32), *tensors[1:]))
        return first.to(tensors[0].dtype), *others

    return reduce


def install() -> None:
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_dot = _dot
    for name in _NARROW:
        dtype = tl.dtype(name)
        setattr(InterpreterBuilder, f"get_{name}", lambda _, value, dtype=dtype: _narrowed(np.array([value]), dtype))
    for name in _ARITHMETIC:
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    reductions = interpreter.ReduceScanOpInterface
    reductions.apply = _reducing_in_float32(reductions.apply)
