"""The workloads that `check` runs. Each says how to build its requests, and how the engine's record shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.models.prompts import own_or_random
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.processes.run_config import EngineArguments
from aria_tiny_lab.processes.workload import Workload

MAX_TOKENS = 64  # no workload has a longer sequence
_PROMPT_TOKENS, _DECODE_STEPS = 40, 4
_CHUNK_TOKENS = 13  # so the last chunk is one token, and no edge falls on a block's


@dataclass(frozen=True)
class Recipe:
    build: Callable[[Checkpoint], Workload]
    happened: Callable[[Coverage], bool]
    conflicts: EngineArguments = field(default_factory=dict)  # engine arguments under which it cannot run


def _prompt(checkpoint: Checkpoint, passage: int) -> list[int]:
    return own_or_random(checkpoint, [PASSAGES[passage]], _PROMPT_TOKENS, seed=passage)[0][:_PROMPT_TOKENS]


RECIPES = {
    "single": Recipe(
        lambda checkpoint: Workload("single", [_prompt(checkpoint, 0)], _DECODE_STEPS),
        happened=lambda coverage: coverage.decoded_tokens > 0,
    ),
    "chunked": Recipe(
        lambda checkpoint: Workload("chunked", [_prompt(checkpoint, 1)], _DECODE_STEPS, _CHUNK_TOKENS),
        happened=lambda coverage: coverage.split_prefills > 0,
        conflicts={"enable_chunked_prefill": False},
    ),
}


def _conflict(name: str, engine_args: EngineArguments) -> str | None:
    for argument, value in RECIPES[name].conflicts.items():
        if argument in engine_args and engine_args[argument] == value:
            return f"The workload {name} cannot run with {argument}={value}."
    return None


def choose(asked: Sequence[str] | None, engine_args: EngineArguments) -> tuple[list[str], list[str]]:
    """The workloads to run, and why any of the default ones is skipped. One that was asked for is never skipped."""
    names, skipped = [], []
    for name in dict.fromkeys(asked or RECIPES):
        if name not in RECIPES:
            raise LabError(f"Unknown workload {name!r}. Use one of {', '.join(RECIPES)}.")
        conflict = _conflict(name, engine_args)
        if conflict and asked:
            raise LabError(conflict)
        if conflict:
            skipped.append(f"{conflict} It was skipped.")
        else:
            names.append(name)
    return names, skipped
