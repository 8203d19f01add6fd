"""The operations that made one value of the reference, kept so that they can be run again with something changed.

A tape starts at the values that were forced in from the candidate, so it holds only the code that is under suspicion:
a few dozen operations, and not the whole model.
"""

import inspect
import os
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from aria_tiny_lab.core.models.products import Float32Products

# These move or copy values, and compute nothing.
_MOVES = frozenset(
    """
    get getitem view view_as reshape flatten unflatten transpose t permute movedim unsqueeze squeeze expand expand_as
    repeat repeat_interleave contiguous clone detach cat stack chunk split unbind gather embedding pad neg dropout
    to type type_as float double zeros_like empty_like new_zeros
    """.split()  # noqa: SIM905
)
_ARITHMETIC = ("mul", "div", "add", "sub")  # a number that these take is a constant of the model's
_NOT_THE_MODEL = (os.path.dirname(torch.__file__), os.path.dirname(__file__))


class Operand(NamedTuple):
    """One argument of one operation in the source. A loop, such as that over the experts, passes it many times."""

    call_stack: int  # a hash
    argument: int | str


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    arguments: dict[int | str, Any]  # by position or keyword, with a `Result` in place of each computed tensor
    call_stack: int
    names: dict[int | str, str]  # what the model's code calls the arguments
    is_in_place: bool = False
    computes: bool = True  # or else it only moves values
    is_constant: bool = False  # it works on weights and single numbers alone, so every input gets the same from it
    sources: list["Step"] = field(default_factory=list)

    @property
    def operation(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    def maker_of(self, argument: int | str) -> "Step | None":
        """The step that computed an argument, whatever has moved it since."""
        value = self.arguments.get(argument)
        if type(value) in (list, tuple):  # the parts of a concatenation
            value = value[0]  # type: ignore[index]
        if not isinstance(value, Result):
            return None
        return value.step if value.step.operation not in _MOVES else value.step.maker_of(0)

    def call(self, arguments: dict[int | str, Any]) -> Any:
        if self.is_in_place:
            arguments = arguments | {0: arguments[0].clone()}
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with Float32Products(keep=False) if self.operation == "linear" else nullcontext():  # which only saves time
            result = self.function(*positional, **keywords)
        return arguments[0] if self.is_in_place else result


class Result(NamedTuple):
    step: Step
    part: int | None  # of a tuple
    version: int  # how often the tensor had been written to
    name: str | None


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_map(function, each) for each in value) if type(value) in (list, tuple) else function(value)


def _version(value: object) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _is_constant(step: Step) -> bool:
    given = [value for value in step.arguments.values() if isinstance(value, Tensor)]
    are_constants = all(isinstance(value, nn.Parameter) or value.numel() == 1 for value in given)
    return are_constants and all(source.is_constant for source in step.sources)


def _caller() -> tuple[int, dict[int, str]]:
    """A hash of the call stack, and the name of each of the model's local variables by its id."""
    frame, stack, names = inspect.currentframe(), [], None
    while frame:
        stack.append((id(frame.f_code), frame.f_lasti))
        if names is None and not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            names = {id(value): name for name, value in frame.f_locals.items()}
        frame = frame.f_back
    return hash(tuple(stack)), names or {}


class TapeRecorder(TorchFunctionMode):
    """Remembers how each live tensor was made. One that it did not see being made, or changed, counts as given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._results = WeakIdKeyDictionary()
        self._weights = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        self._weight_names = set(self._weights.values())

    def _result(self, value: object) -> Result | None:
        result = self._results.get(value) if isinstance(value, Tensor) else None
        return result if result and result.version == _version(value) else None

    def _stored(self, value: Any, step: Step) -> Any:
        if result := self._result(value):
            step.sources.append(result.step)
            return result
        return value.clone() if isinstance(value, Tensor) and id(value) not in self._weights else value

    def _name(self, value: object, variables: dict[int, str]) -> str | None:
        result = self._result(value)
        inherited = result.name if result else None
        if inherited in self._weight_names:
            return inherited
        return self._weights.get(id(value)) or variables.get(id(value)) or inherited

    def _narrows(self, given: object, made: object) -> bool:
        """A cast down to 16 bits is a rounding, which a kernel may make in another way."""
        if not isinstance(given, Tensor) or not isinstance(made, Tensor) or id(given) in self._weights:
            return False
        return made.is_floating_point() and made.dtype.itemsize < given.dtype.itemsize

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        given: dict[Any, Any] = dict(enumerate(args)) | (kwargs or {})
        call_stack, variables = _caller()
        names = {key: name for key, value in given.items() if (name := self._name(value, variables))}
        step = Step(func, {}, call_stack, names)
        step.arguments = {key: _map(lambda each: self._stored(each, step), value) for key, value in given.items()}
        step.is_constant = _is_constant(step)
        version = _version(given.get(0))
        output = func(*args, **(kwargs or {}))
        step.is_in_place = _version(given.get(0)) != version
        made = args[0] if step.is_in_place else output
        name = names.get(0) if step.operation in _MOVES else None
        step.computes = step.operation not in _MOVES or self._narrows(given.get(0), made)
        for part, tensor in enumerate(made) if isinstance(made, tuple | list) else [(None, made)]:
            if isinstance(tensor, Tensor) and id(tensor) not in self._weights:
                self._results[tensor] = Result(step, part, _version(tensor), name)
        return output

    def tape_of(self, tensor: Tensor) -> "Tape":
        end = Step(_result, {}, 0, {})
        end.arguments[0] = self._stored(tensor, end)
        return Tape(end)


Change = Callable[[Operand, Step, Any], Any]  # given an operand's value, returns the one to use
Compute = Callable[[Step, dict[int | str, Any]], Any]


def _steps_before(last: Step) -> list[Step]:
    sources, waiting = {}, [last]
    while waiting:
        step = waiting.pop()
        if step not in sources:
            sources[step] = step.sources
            waiting += step.sources
    return list(TopologicalSorter(sources).static_order())


def _is_operand(value: object, step: Step) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() > 0
    return isinstance(value, float) and step.operation in _ARITHMETIC


def _result(value: Tensor) -> Tensor:
    """The last step of every tape, so that what the module returns is an operand like any other."""
    return value


class Tape:
    def __init__(self, end: Step) -> None:
        self.end = end
        self.steps = _steps_before(end)
        self._last_reader = {source: step for step in self.steps for source in step.sources}
        self.kept: dict[Step, Any] = {}

    def visit(self, look: Callable[[Operand, Step, Any], None]) -> Tensor:
        """Run it unchanged, and show `look` each operand on the way."""

        def unchanged(operand: Operand, step: Step, value: Any) -> Any:
            look(operand, step, value)
            return value

        return self.run(unchanged)

    def keep_results(self) -> None:
        """Spend memory on them, so that later runs repeat only what they change."""

        def keep(step: Step, arguments: dict[int | str, Any]) -> Any:
            self.kept[step] = step.call(arguments)
            return self.kept[step]

        self.run(compute=keep)

    def run(
        self, change: Change | None = None, compute: Compute = Step.call, only: Collection[int] | None = None
    ) -> Tensor:
        """`only` has the call stacks of the steps that are changed, if not all of them may be."""
        results: dict[Step, Any] = {}
        repeated: set[Step] = set()

        def fetch(value: Any) -> Any:
            if not isinstance(value, Result):
                return value
            return results[value.step] if value.part is None else results[value.step][value.part]

        for step in self.steps:
            is_the_same = only is not None and step.call_stack not in only and repeated.isdisjoint(step.sources)
            if is_the_same and step in self.kept:
                results[step] = self.kept[step]
                continue
            repeated.add(step)
            arguments = {key: _map(fetch, value) for key, value in step.arguments.items()}
            for key, value in arguments.items():
                if change and step.computes and _is_operand(value, step):
                    arguments[key] = change(Operand(step.call_stack, key), step, value)
            results[step] = compute(step, arguments)
            for source in step.sources:
                if self._last_reader[source] is step:
                    results.pop(source, None)
        return results[self.end]
