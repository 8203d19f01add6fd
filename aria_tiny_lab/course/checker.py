"""Check a reader's function: against the right answer first, then against the usual mistakes, so as to name one."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import one_line


@dataclass(frozen=True, repr=False)
class Feedback:
    """Returned and never raised, so that a notebook with unsolved exercises still runs to its end."""

    right: bool
    message: str

    def __bool__(self) -> bool:
        return self.right

    def __repr__(self) -> str:
        return f"{'Right.' if self.right else 'Not yet.'} {self.message}"


def _difference(got: Any, wanted: Any) -> str | None:
    if isinstance(wanted, Tensor):
        if not isinstance(got, Tensor):
            return f"it returns {type(got).__name__}, where a tensor is wanted"
        if got.shape != wanted.shape:
            return f"it returns the shape {list(got.shape)}, where {list(wanted.shape)} is wanted"
        if got.dtype != wanted.dtype:
            return f"it returns {got.dtype}, where {wanted.dtype} is wanted"
        wrong = ~torch.isclose(got, wanted, rtol=1e-5, atol=1e-5 * (wanted.dtype == torch.float32))
        if wrong.float().mean() <= 0.002 * (wanted.dtype == torch.bfloat16):  # another sum order moves a few
            return None
        first = f"the first is {got[wrong][0]:.6g}, where {wanted[wrong][0]:.6g} is wanted"
        return f"{int(wrong.sum())} of {wrong.numel()} values are off; {first}"
    got = got.item() if getattr(got, "ndim", None) == 0 else got
    if isinstance(wanted, float) and isinstance(got, int | float):
        return (
            None if abs(got - wanted) <= 1e-3 * abs(wanted) else f"it returns {got:.6g}, where {wanted:.6g} is wanted"
        )
    same = isinstance(got, type(wanted) | float) and got == wanted
    return None if same else f"it returns {one_line(repr(got), 80)}, where {wanted!r} is wanted"


def _brief(value: Any) -> str:
    return f"<tensor {list(value.shape)}>" if isinstance(value, Tensor) else one_line(repr(value), 70)


@dataclass(frozen=True)
class Exercise:
    inputs: Sequence[tuple[Any, ...]]
    answer: Callable[..., Any]
    mistakes: dict[str, Callable[..., Any]]  # what to tell the reader whose function behaves like this one
    # For a function that writes code: it turns that into a function of `inputs` which runs the code.
    run: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function

    def _first_difference(self, results: list[Any], function: Callable[..., Any]) -> str | None:
        for arguments, got in zip(self.inputs, results, strict=True):
            if difference := _difference(got, self.run(function)(*arguments)):
                return f"Given ({', '.join(map(_brief, arguments))}), {difference}."
        return None

    def check(self, function: Callable[..., Any]) -> Feedback:
        try:
            results = [self.run(function)(*copy.deepcopy(arguments)) for arguments in self.inputs]
        except NotImplementedError:
            return Feedback(False, "In a notebook, write the function's body and run this cell again.")
        except Exception as error:
            return Feedback(False, f"Your function raises {one_line(error, 200)}")
        if not (difference := self._first_difference(results, self.answer)):
            return Feedback(True, f"It gives the wanted answer on all {len(results)} inputs.")
        named = (text for text, mistake in self.mistakes.items() if not self._first_difference(results, mistake))
        return Feedback(False, next(named, difference))
