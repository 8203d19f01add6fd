"""Models and hooks overwrite tensors in place, so a recorder keeps a copy: one, however many modules see the tensor."""

import weakref
from typing import NamedTuple

from torch import Tensor

from aria_tiny_lab.core.traces.rows import copy_of


class _Copy(NamedTuple):
    original: weakref.ref[Tensor]
    version: int  # how often the original had been written to
    values: Tensor


class Copies:
    def __init__(self) -> None:
        self._known: dict[int, _Copy] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.is_inference():  # it does not count its writes
            return copy_of(tensor)
        known = self._known.get(id(tensor))
        if not known or known.original() is not tensor or known.version != tensor._version:
            known = _Copy(weakref.ref(tensor), tensor._version, copy_of(tensor))
            self._known[id(tensor)] = known
        return known.values
