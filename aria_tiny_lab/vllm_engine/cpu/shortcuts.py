"""Shortcuts past the interpreter's bookkeeping, which costs far more than the arithmetic of a small block.

Triton works out types and shapes again at every operation. Here it does so once for each kind of operand.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, TensorHandle

Triton = Any  # one of Triton's objects
Operation = Callable[[Any, Any], np.ndarray]

_INT32 = range(-(2**31), 2**31)
# The pairs of element types that NumPy promotes as Triton does. "int" is Python's.
_INTEGERS = {(a, b) for a in ("int32", "int64") for b in ("int32", "int64", "int")}
_NUMBERS = _INTEGERS | {("fp32", "fp32")}
_MASKS = {("int1", "int1")}


def _divide_toward_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


OPERATORS: dict[str, tuple[Operation, Collection[tuple[str, str]]]] = {
    "__add__": (np.add, _NUMBERS),
    "__radd__": (np.add, _INTEGERS),
    "__sub__": (np.subtract, _NUMBERS),
    "__mul__": (np.multiply, _NUMBERS),
    "__rmul__": (np.multiply, _INTEGERS),
    "__floordiv__": (_divide_toward_zero, _INTEGERS),
    "__mod__": (np.fmod, _INTEGERS),
    "__lt__": (np.less, _INTEGERS),
    "__le__": (np.less_equal, _INTEGERS),
    "__gt__": (np.greater, _INTEGERS),
    "__ge__": (np.greater_equal, _INTEGERS),
    "__eq__": (np.equal, _INTEGERS),
    "__and__": (np.bitwise_and, _MASKS),
}


def _operand(value: object) -> tuple[Any, str, str]:
    """Its data, the name of its type, and that of its element type."""
    if isinstance(value, tl.tensor):
        return value.handle.data, value.type.name, value.dtype.name
    if isinstance(value, tl.constexpr):
        value = value.value
    kind = "int" if type(value) is int and value in _INT32 else "other"
    return value, kind, kind


def _move_pointer(pointer: Triton) -> Operation:
    width = max(1, pointer.dtype.element_ty.primitive_bitwidth // 8)
    return lambda address, offset: address + (width * np.asarray(offset, np.int64)).astype(np.uint64)


def _remembering(name: str) -> Callable[..., Triton]:
    own, (operation, pairs) = getattr(tl.tensor, name), OPERATORS[name]
    known: dict[tuple[str, str], tuple[Operation, Triton]] = {}  # by the operands' types: how, and the result's type

    def operator(self: Triton, other: object, **_: object) -> Triton:
        data, type_name, element = _operand(other)
        if found := known.get((self.type.name, type_name)):
            compute, result_type = found
            return tl.tensor(TensorHandle(compute(self.handle.data, data), result_type.scalar), result_type)
        result = own(self, other)
        if (self.dtype.name, element) in pairs:
            known[self.type.name, type_name] = operation, result.type
        elif name == "__add__" and self.dtype.is_ptr() and ("int64", element) in _INTEGERS:
            known[self.type.name, type_name] = _move_pointer(self), result.type
        return result

    operator.__wrapped__ = own  # type: ignore[attr-defined]
    return operator


def _remember_shapes() -> None:
    own, known = tl.tensor.__init__, {}

    def init(self: Triton, handle: TensorHandle, type: Triton) -> None:
        shape = type.shape if type.is_block() else ()
        key = tuple(shape)
        if key not in known:
            own(self, handle, type)
            known[key] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = known[key]

    tl.tensor.__init__ = init


def install() -> None:
    """Call it after the interpreter has patched the language."""
    _remember_shapes()
    for name in OPERATORS:
        setattr(tl.tensor, name, _remembering(name))
    # A launch would copy its tensors to the CPU and back, and they are there already.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
