"""What really ran in this process: which of vLLM's Triton kernels, and which of the lab's stand-ins."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

interpreted: set[str] = set()
stood_in: set[str] = set()


def clear() -> None:
    interpreted.clear()
    stood_in.clear()


def entries() -> dict[str, list[str]]:
    return {"interpreted": sorted(interpreted), "stood_in": sorted(stood_in)}


def stand_in(name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, entered under `name` whenever it is called."""

    @wraps(function)
    def entered(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        stood_in.add(name)
        return function(*args, **kwargs)

    return entered
